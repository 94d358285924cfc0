"""Which models funcmla can stand in for."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from funcmla.interop.transformers.expansion import kv_b_weight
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


def dense_decoder(model: Any) -> Any:
    """The stack of layers inside `model`. Raises unless all of its attention is dense MLA."""
    config = getattr(model, "config", None)
    if not isinstance(model, nn.Module) or not isinstance(config, PreTrainedConfig):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    try:
        text = config.get_text_config(decoder=True)
    except (ValueError, AttributeError):  # It has several text models, or none.
        text = config
    # The class decides: Kimi K2 is a DeepseekV3Config that carries a name of its own.
    if (kind := type(text).model_type) not in DENSE:
        # Not `hasattr`, which raises for an entry that differs between layers.
        why = "has sparse or hybrid attention" if "kv_lora_rank" in vars(text) else "is not MLA"
        raise ValueError(
            f"cannot patch {type(model).__name__}: model type {kind!r} {why}; "
            f"funcmla runs dense MLA: {', '.join(DENSE)}"
        )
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
    for module in modules:
        kv_b_weight(module)
    return decoders[0]


def attention_modules(decoder: nn.Module) -> list[Any]:
    return [module for module in decoder.modules() if "kv_b_proj" in module._modules]


def check_patched(decoder: Any) -> None:
    """Raises for stock attention among the layers: it would see neither padding nor the cache."""
    config = decoder.config
    for i, layer in enumerate(decoder.layers):
        # It runs at each step, so it does not walk through the experts.
        found = layer._modules.get("self_attn", layer)
        for module in found if type(found) is nn.ModuleList else (found,):
            own = vars(module).get("config", config)
            if own is config or not isinstance(own, PreTrainedConfig):
                continue
            if own._attn_implementation != IMPLEMENTATION:
                raise ValueError(
                    f"self_attn of layer {i} has a config of its own, which asks for "
                    f"{own._attn_implementation!r} attention; after replacing a module, call "
                    "patch(model) again"
                )
