"""Which models funcmla can stand in for."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from funcmla.interop.transformers.indexer import ROTARY, indexer_of, is_replaced
from funcmla.interop.transformers.options import IMPLEMENTATION

DENSE = (
    "axk1",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe_lite",
    "longcat_flash",
    "minicpm3",
    "mistral4",
    "sarvam_mla",
    "youtu",
)
# Their other layers have linear attention, and stay as they are.
HYBRID = ("bailing_hybrid", "kimi_linear")
SPARSE = tuple(ROTARY)
# Earlier releases cache expanded keys, and their indexers need a dense mask.
_FIRST_SPARSE_RELEASE = 5, 27


def decoder_of(model: Any) -> Any:
    """The stack of layers inside `model`. Raises unless funcmla can run its MLA."""
    config = getattr(model, "config", None)
    if not isinstance(model, nn.Module) or not isinstance(config, PreTrainedConfig):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    try:
        text = config.get_text_config(decoder=True)
    except (ValueError, AttributeError):  # It has several text models, or none.
        text = config
    # The class decides: Kimi K2 is a DeepseekV3Config that carries a name of its own.
    if why := _refusal(kind := type(text).model_type, text):
        raise ValueError(f"cannot patch {type(model).__name__}: model type {kind!r} {why}")
    decoders = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
        and type(module.config) is type(text)
        and "layers" in module._modules
    ]
    modules = attention_modules(decoders[0]) if len(decoders) == 1 else []
    if not modules or not all(hasattr(type(module), "expand_kv") for module in modules):
        raise ValueError(
            f"cannot patch {type(model).__name__}: found no attention modules with the method "
            "expand_kv, which funcmla replaces; use the model code of transformers 5.17 or later, "
            "not trust_remote_code"
        )
    return decoders[0]


def _refusal(kind: str, config: PreTrainedConfig) -> str | None:
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    if kind in SPARSE and release < _FIRST_SPARSE_RELEASE:
        return (
            "is sparse, which needs transformers 5.27 or later; this is "
            f"{transformers.__version__}, so upgrade it"
        )
    if kind in (known := DENSE + HYBRID + SPARSE):
        return None
    if kind.startswith("deepseek_v4"):
        why = "is not MLA: it has no up-projection, and compresses runs of tokens into single keys"
    # Not `hasattr`, which raises for an entry that differs between layers.
    elif "kv_lora_rank" in vars(config):
        why = "has a kind of MLA that funcmla does not know"
    else:
        why = "is not MLA"
    return f"{why}; funcmla runs {', '.join(sorted(known))}"


def attention_modules(decoder: nn.Module) -> list[Any]:
    return [module for module in decoder.modules() if "kv_b_proj" in module._modules]


def check_patched(decoder: Any) -> None:
    """Raises for stock attention among the layers: it would see neither padding nor the cache."""
    config = decoder.config
    for i, layer in enumerate(decoder.layers):
        # It runs at each step, so it does not walk through the experts.
        found = layer._modules.get("self_attn", layer)
        for module in found if type(found) is nn.ModuleList else (found,):
            if (indexer := indexer_of(module)) is not None and not is_replaced(indexer):
                raise ValueError(
                    f"the indexer of layer {i} is not the one that was patched; after replacing a "
                    "module, call patch(model) again"
                )
            own = vars(module).get("config", config)
            if own is config or not isinstance(own, PreTrainedConfig):
                continue
            if own._attn_implementation != IMPLEMENTATION:
                raise ValueError(
                    f"self_attn of layer {i} has a config of its own, which asks for "
                    f"{own._attn_implementation!r} attention; after replacing a module, call "
                    "patch(model) again"
                )
