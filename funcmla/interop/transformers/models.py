"""Which models and projections funcmla can stand in for."""

from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from funcmla.core import checks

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
    text = config.get_text_config(decoder=True)
    # The class decides: Kimi K2 is a DeepseekV3Config that carries a name of its own.
    if (kind := type(text).model_type) not in DENSE:
        why = "has sparse or hybrid attention" if hasattr(text, "kv_lora_rank") else "is not MLA"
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


def kv_b_weight(module: Any) -> Float[Tensor, "heads*(nope+value) latent"]:
    """The weight of `kv_b_proj`, which must be all there is to it: the module is never called."""
    projection = module.kv_b_proj
    if type(projection).forward is not nn.Linear.forward:
        found = f"is a {type(projection).__module__}.{type(projection).__name__}"
    elif projection.bias is not None:
        found = "has a bias"
    elif projection._forward_hooks or projection._forward_pre_hooks:
        found = "has forward hooks"
    elif type(weight := projection.weight) not in (nn.Parameter, Tensor):
        found = f"has a {type(weight).__name__} for its weight"
    elif weight.dtype not in checks.COMPUTE_DTYPES:
        found = f"has a weight of dtype {weight.dtype}"
    else:
        assert isinstance(weight, Tensor)
        return weight
    raise ValueError(
        f"kv_b_proj of layer {module.layer_idx} {found}, but funcmla reads only its weight; use a "
        "plain nn.Linear without bias: merge adapters into it, and leave it out of quantisation"
    )
