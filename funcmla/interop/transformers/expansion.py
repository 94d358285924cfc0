"""The one step of a model that funcmla may skip: `expand_kv`, and the `kv_b_proj` that it calls.

Attention over pages reads only the projection's weight. Where anything else could have a say in
the step, it is run on the new tokens, and must give what the weight does. With no past, the step
can simply be run.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from funcmla.core import checks
from funcmla.interop.transformers.adapters import effective_weight, is_lora, why_not_linear
from funcmla.interop.transformers.options import IMPLEMENTATION
from funcmla.interop.transformers.unpaged import Unpaged

_expanding = ContextVar("whether funcmla itself is calling expand_kv", default=False)


def keep_latent(
    module: Any, latent: Tensor, rope: Tensor, *, own: Callable[..., Any] | None = None
) -> Any:
    """Takes the place of `expand_kv`. `own` is one that the instance already had."""
    patched = module.config._attn_implementation == IMPLEMENTATION
    if patched and (torch.compiler.is_compiling() or not _expanding.get()):
        return swapped(module, latent, rope)
    return own(latent, rope) if own else type(module).expand_kv(module, latent, rope)


def swapped(module: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Swaps a sparse module's axes of heads and columns, or swaps them back.

    Such a module builds a mask with an entry for each query and key column. With the single head
    in the columns' place, that mask has one entry a query.
    """
    if hasattr(module, "indexer"):
        return latent.transpose(1, 2), rope.transpose(1, 2)
    return latent, rope


def skip_expansion(module: Any) -> None:
    if not _is_ours(own := vars(module).get("expand_kv"), module):
        module.expand_kv = partial(keep_latent, module, **{"own": own} if own else {})


def _is_ours(method: object, module: Any) -> bool:
    return type(method) is partial and method.func is keep_latent and method.args[0] is module


def expanded(module: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and values that the stock module would make."""
    outer = _expanding.set(True)
    try:
        keys, values = module.expand_kv(latent, rope)
    finally:
        _expanding.reset(outer)
    return keys, values


def _plain_weight(projection: Any) -> str | Tensor:
    """Returns the weight, or else what more there plainly is to the projection."""
    if getattr(type(projection), "forward", None) is not nn.Linear.forward:
        return f"is a {type(projection).__module__}.{type(projection).__name__}"
    if projection.bias is not None:
        return "has a bias"
    if projection._forward_hooks or projection._forward_pre_hooks:
        return "has forward hooks"
    if type(weight := projection.weight) not in (nn.Parameter, Tensor):
        return f"has a {type(weight).__name__} for its weight"
    if weight.dtype not in checks.COMPUTE_DTYPES:
        return f"has a weight of dtype {weight.dtype}"
    assert isinstance(weight, Tensor)
    return weight


def _change_to_method(module: Any) -> str | None:
    if not _is_ours(vars(module).get("expand_kv"), module) or module.expand_kv.keywords:
        return "is called by an expand_kv that was replaced"
    if not _is_from(type(module).expand_kv, "transformers.models."):
        return f"is called by the expand_kv of {type(module).__name__}"
    return None


def change_to(module: Any) -> str | None:
    """Returns what, apart from the weight, could have a say in the module's expansion."""
    return _change_to_method(module) or _change_to_linear(module._modules["kv_b_proj"])


def _change_to_linear(projection: Any) -> str | None:
    kind = type(projection)
    if (
        kind is not nn.Linear
        and parametrize.type_before_parametrizations(projection) is not nn.Linear
    ):
        return f"is a {kind.__name__}"
    for name in ("forward", "_call_impl", "__call__"):
        if name in vars(projection) or not _is_from(getattr(kind, name), "torch.nn.modules."):
            return f"has had its {name} replaced"
    if type(nn.functional.linear) is not BuiltinFunctionType:
        return "calls a torch.nn.functional.linear that was replaced"
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "runs under global forward hooks"
    return None


def _is_from(function: object, package: str) -> bool:
    # Not `__module__`, which `functools.wraps` copies to a replacement.
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(package)


def weight_for(
    module: Any, query: Tensor, latent: Tensor, rope: Tensor, unpaged: Unpaged | None
) -> Float[Tensor, "heads*(nope+value) latent"] | None:
    """Returns the weight that stands for `expand_kv` on these rows, or None to have it run."""
    # What has been wrapped around `keep_latent` has run already, and must not run twice.
    can_run = unpaged is not None and _is_ours(vars(module).get("expand_kv"), module)
    projection = module.kv_b_proj
    if unpaged is not None and can_run and (unpaged.training or is_lora(projection)):
        return None
    found = (
        _lora_weight(module, latent)
        if is_lora(projection)
        else _weight(module, query, latent, rope)
    )
    if isinstance(found, str):
        if can_run:
            return None
        raise ValueError(
            f"kv_b_proj of layer {module.layer_idx} {found}, but with cached tokens, a group or a "
            "sparse model, funcmla reads only its weight; use an nn.Linear without bias, plain or "
            "under LoRA without dropout, and leave it out of quantisation"
        )
    return found


def _lora_weight(module: Any, latent: Tensor) -> Tensor | str:
    lora = module.kv_b_proj
    if isinstance(base := _plain_weight(lora.base_layer), str):
        return f"has a base layer that {base}"
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "has a LoRA adapter, and runs under global forward hooks"
    return _change_to_method(module) or why_not_linear(lora) or effective_weight(lora, latent)


def _weight(module: Any, query: Tensor, latent: Tensor, rope: Tensor) -> Tensor | str:
    """Returns the weight, or what `expand_kv` would do with these rows beyond applying it."""
    projection = module.kv_b_proj
    if isinstance(weight := _plain_weight(projection), str):
        return weight
    if change := change_to(module):
        if weight.device != latent.device:
            return f"{change}, and keeps its weight on {weight.device}"
        if not _expands_by(weight, module, query, latent, rope):
            return f"{change}, which changes the keys or values"
    if (projection._backward_hooks or projection._backward_pre_hooks) and torch.is_grad_enabled():
        warnings.warn(
            "funcmla reads only the weight of kv_b_proj, so that module's backward hooks do not "
            "run; register a hook on the weight instead.",
            stacklevel=2,
        )
    return weight


def _expands_by(weight: Tensor, module: Any, query: Tensor, latent: Tensor, rope: Tensor) -> bool:
    if latent.shape[1] != 1 or latent.shape[3] != weight.shape[1]:
        return False  # A replacement has already expanded them.
    found = expanded(module, latent, rope)
    heads, nope = query.shape[1], query.shape[3] - rope.shape[3]
    both = (latent @ weight.T)[:, 0].unflatten(2, (heads, -1)).transpose(1, 2)
    keys = torch.cat([both[..., :nope], rope.to(both.dtype).expand(-1, heads, -1, -1)], -1)
    return all(map(_is_same, found, (keys, both[..., nope:])))


def _is_same(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.requires_grad) != (expected.shape, expected.requires_grad):
        return False
    # Another kernel for the same product may add in another order, and so round the other way.
    largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    rounding = torch.finfo(expected.dtype).eps
    return torch.allclose(found.to(expected), expected, rounding, 2e-6 * largest, equal_nan=True)
