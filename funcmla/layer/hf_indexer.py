"""Reading a Hugging Face config's indexer settings as transformers does."""

from typing import Any

from funcmla.core import checks
from funcmla.layer.hf_entries import Entries, flag, integer, warn_ignored
from funcmla.layer.hf_models import Indexing

_SHARING = ("indexer_types", "index_topk_pattern", "index_topk_freq")
_LETTERS = {"F": "full", "S": "shared"}


def indexer_arguments(given: Entries, model: Indexing, layer: int) -> dict[str, Any]:
    """Returns the sparse arguments of `LayerConfig` for layer number `layer`."""
    config = {"index_topk": 2048, "index_n_heads": model.heads, "index_head_dim": 128, **given}
    kind, name = config["model_type"], "indexer_rope_interleave"
    adjacent = model.pairing == "adjacent"
    if config.get(name) is not None and flag(config, name, adjacent) != adjacent:
        reason = f"transformers always gives the indexer of {kind} the pairing {model.pairing!r}"
        warn_ignored(name, config[name], reason)
    found: dict[str, Any] = {"top_k": integer(config, "index_topk")}
    if not model.shares:
        for name in _SHARING:
            if config.get(name) not in (None, 1):
                warn_ignored(name, config[name], f"every layer of {kind} runs its own indexer")
    elif _is_shared(config, layer):
        return found
    heads, width = integer(config, "index_n_heads"), integer(config, "index_head_dim")
    return found | {"index_heads": heads, "index_dim": width, "index_pairing": model.pairing}


def _is_shared(config: Entries, layer: int) -> bool:
    name = "indexer_types" if config.get("indexer_types") is not None else "index_topk_pattern"
    if (types := config.get(name)) is None:
        defaults = {"num_hidden_layers": 78, "index_topk_freq": 1, "index_skip_topk_offset": 2}
        layers, period, offset = (integer({**defaults, **config}, x, 0) for x in defaults)
        types = [
            "shared" if i >= offset and (i + 1 - offset) % max(period, 1) else "full"
            for i in range(layers)
        ]
    elif isinstance(types, str):
        types = [_LETTERS.get(letter, letter) for letter in types]
    elif not isinstance(types, list | tuple):
        raise TypeError(f"{name} must be a list, or a string of F and S, got {types!r}")
    # A multi-token predictor follows the last layer, and has an indexer of its own.
    if layer >= len(types):
        return False
    checks.choice(f"{name}[{layer}]", types[layer], ("full", "shared"))
    return bool(types[layer] == "shared")
