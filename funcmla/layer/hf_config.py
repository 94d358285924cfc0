"""Reading a Hugging Face `config.json` as transformers' attention modules do.

An entry that would change the attention is followed or refused. One is warned of if it only seems
to, because transformers passes over it too, or if the result may still be what the caller needs.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from funcmla.core import checks
from funcmla.layer.files import read_json
from funcmla.layer.hf_entries import Entries, flag, integer, required, section, warn_ignored
from funcmla.layer.hf_indexer import indexer_arguments
from funcmla.layer.hf_models import MODELS, type_of_architecture, warn_of_mistral_scale
from funcmla.layer.hf_rope import original_positions, rope_of, rope_settings


class HasToDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


Source = str | os.PathLike[str] | Entries | HasToDict

# Entries with which a model of a known type asks for more than the layer computes.
UNSUPPORTED = {
    "index_topk": "sparse attention",
    "sliding_window": "a sliding window",
    "llama_4_scaling": "queries scaled by position",
    "mla_use_nope": "rope columns that do not turn",
}
# Entries that change the attention of other models, and that transformers reads for none of these.
FOREIGN = (
    "attention_chunk_size", "attention_multiplier", "attn_logit_softcapping", "clip_qkv",
    "no_rope_layers", "query_pre_attn_scalar", "softmax_scale",
)  # fmt: skip
LONGCAT_SCALES = ("mla_scale_q_lora", "mla_scale_kv_lora")
# transformers has had two names for a sparse layer.
_LAYER_TYPES = {
    "full": ("full_attention",),
    "sparse": ("indexed_attention", "deepseek_sparse_attention"),
}
_OF_ATTENTION = ("rope", "attention", "head", "lora_rank", "hidden_size", "position", "causal")


def layer_arguments(source: Source, layer: int) -> dict[str, Any]:
    """Returns the arguments of `LayerConfig`.

    `rms_norm_eps` is not among them: transformers gives it to the norms around the layer, and
    1e-6 to the two inside it.
    """
    whole = _entries(source)
    config = _text_model(whole)
    _refuse_unsupported(config)
    kind = config["model_type"]
    hidden, heads = integer(config, "hidden_size"), integer(config, "num_attention_heads")
    nope, rope_dim = integer(config, "qk_nope_head_dim", 0), integer(config, "qk_rope_head_dim", 0)
    width = checks.integer("qk_nope_head_dim + qk_rope_head_dim", nope + rope_dim, 1)
    if kind == "minicpm3" and config["v_head_dim"] is None:
        config["v_head_dim"] = hidden // heads
    needs_rank = kind == "longcat_flash" or MODELS[kind].indexer is not None
    has_rank = config["q_lora_rank"] is not None or needs_rank
    settings = rope_settings(config, nope, rope_dim)
    rope, sharpening = rope_of(settings, rope_dim, _pairing(config))
    found: dict[str, Any] = {
        "hidden_dim": hidden,
        "heads": heads,
        "latent_dim": integer(config, "kv_lora_rank"),
        "nope_dim": nope,
        "value_dim": integer(config, "v_head_dim"),
        "rope": rope,
        "scale": width**-0.5 * sharpening,
        "query_rank": integer(config, "q_lora_rank") if has_rank else None,
        "bias": flag(config, "attention_bias", False),
    }
    if block := weight_block_size(whole):
        found["weight_block_size"] = block
    if (indexing := MODELS[kind].indexer) is not None:
        found |= indexer_arguments(config, indexing, layer)
    if kind == "longcat_flash":
        # It multiplies the whole query, and so every score.
        found["scale"] *= math.sqrt(hidden / found["query_rank"])
        found["latent_scale"] = math.sqrt(hidden / found["latent_dim"])
    if kind == "mistral4":
        if beta := required(settings, "llama_4_scaling_beta"):
            beta = checks.positive("llama_4_scaling_beta", beta)
            found["query_growth"] = beta, original_positions(settings)
        warn_of_mistral_scale(found["scale"], width)
    _warn_of_ignored(config, heads, width)
    return found


def weight_block_size(whole: Entries) -> Any:
    """Returns the config's entry, if it has one. The tensors show what else is quantised."""
    name = "quantization_config"
    quantisation = section(whole, name) or section(section(whole, "text_config"), name)
    if quantisation.get("transform_config"):
        raise ValueError(
            f"{name} has a transform_config, which changes what the weights compute; use a "
            "checkpoint without one"
        )
    return quantisation.get("weight_block_size")


def _entries(source: Source) -> Entries:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not (file := path / "config.json" if path.is_dir() else path).is_file():
            raise FileNotFoundError(
                f"{file} does not exist; give a local config.json or its directory, as nothing is "
                "downloaded"
            )
        return read_json(file)
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "to_dict") and not isinstance(source, type):
        return source.to_dict()
    raise TypeError(
        f"source must be a path, a dict or a transformers config, got {type(source).__name__}"
    )


def _text_model(whole: Entries) -> dict[str, Any]:
    """Returns the text model's entries, with its type and with transformers' default sizes."""
    config = dict(section(whole, "text_config") or whole)
    kind, names = config.get("model_type"), config.get("architectures")
    if not kind and isinstance(names, list | tuple) and names:
        kind = type_of_architecture(names[0])
    if not kind and whole.get("model_type") == "kimi_k25":
        kind = "kimi_k2"
    if not kind:
        raise ValueError(
            f"the config has no model_type, and its architectures, {names!r}, name no known MLA "
            f"model; add one of {', '.join(MODELS)}"
        )
    if not isinstance(kind, str) or kind not in MODELS:
        why = "is sparse, hybrid or unknown MLA" if "kv_lora_rank" in config else "is not MLA"
        raise ValueError(f"model_type {kind!r} {why}; the layer covers {', '.join(MODELS)}")
    if kind == "glm4_moe_lite" and "head_dim" in config:  # It is another name there.
        config.setdefault("qk_rope_head_dim", config["head_dim"])
    return MODELS[kind].sizes | config | {"model_type": kind}


def _refuse_unsupported(config: Entries) -> None:
    asked = {name: meaning for name, meaning in UNSUPPORTED.items() if config.get(name)}
    if MODELS[config["model_type"]].indexer is not None:
        asked.pop("index_topk", None)
    if str(config.get("attention_method") or "MLA").upper() != "MLA":
        asked["attention_method"] = "another kind of attention"
    if config["model_type"] == "longcat_flash":
        asked |= {
            x: "a latent that is not scaled" for x in LONGCAT_SCALES if not flag(config, x, True)
        }
    for name, meaning in asked.items():
        raise ValueError(
            f"{name} is {config[name]!r}, which asks for {meaning}; the layer does not read that "
            f"for {config['model_type']}, so build a LayerConfig and an attention function yourself"
        )


def _warn_of_ignored(config: Entries, heads: int, width: int) -> None:
    kind = config["model_type"]
    for name in FOREIGN + LONGCAT_SCALES * (kind != "longcat_flash"):
        if config.get(name):
            warn_ignored(name, config[name], f"transformers does not read it for {kind}")
    if not flag(config, "is_causal", True):
        reason = "it is causal unless you pass attend=mla(scale, causal=False)"
        warn_ignored("is_causal", config["is_causal"], reason)
    layers = section(config, "per_layer_config")
    varying = (str(name) for layer in layers for name in section(layers, layer))
    if any(name in UNSUPPORTED or any(x in name for x in _OF_ATTENTION) for name in varying):
        warn_ignored("per_layer_config", layers, "it takes the top level's values for every layer")
    types = config.get("layer_types")
    has = "sparse" if MODELS[kind].indexer else "full"
    if isinstance(types, list | tuple) and any(x not in _LAYER_TYPES[has] for x in types):
        warn_ignored("layer_types", types, f"every layer of {kind} has {has} attention")
    implied = {"num_key_value_heads": heads, "qk_head_dim": width, "q_head_dim": width}
    if kind == "glm4_moe_lite":
        implied["head_dim"] = config["qk_rope_head_dim"]
    for name, value in implied.items():
        if config.get(name) not in (None, value):
            warn_ignored(name, config[name], f"the other sizes make it {value}")


def _pairing(config: Entries) -> str:
    kind = config["model_type"]
    chosen = "adjacent" if flag(config, "rope_interleave", True) else "halves"
    pairing = MODELS[kind].pairing or chosen
    if config.get("rope_interleave") is not None and pairing != chosen:
        reason = f"transformers always gives {kind} the pairing {pairing!r}"
        warn_ignored("rope_interleave", config["rope_interleave"], reason)
    return pairing
