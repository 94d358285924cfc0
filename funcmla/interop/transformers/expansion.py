"""The one step of a model that funcmla skips: `expand_kv`, and the `kv_b_proj` that it calls.

Only the projection's weight is read. Where anything else could have a say in the step, it is run
on the new tokens, and must give what the weight does.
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
from funcmla.interop.transformers.options import IMPLEMENTATION

_expanding = ContextVar("whether expand_kv is being compared with the weight", default=False)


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


def kv_b_weight(module: Any) -> Float[Tensor, "heads*(nope+value) latent"]:
    """Returns the weight of `kv_b_proj`, or raises if there is plainly more to the projection."""
    projection = module.kv_b_proj
    if getattr(type(projection), "forward", None) is not nn.Linear.forward:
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
    raise _refusal(module, found)


def change_to(module: Any) -> str | None:
    """Returns what, apart from the weight, could have a say in the module's expansion."""
    fields, projection = vars(module), module._modules["kv_b_proj"]
    method, kind = fields.get("expand_kv"), type(projection)
    if not _is_ours(method, module) or fields["expand_kv"].keywords:
        return "is called by an expand_kv that was replaced"
    if not _is_from(type(module).expand_kv, "transformers.models."):
        return f"is called by the expand_kv of {type(module).__name__}"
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


def checked_weight(module: Any, query: Tensor, latent: Tensor, rope: Tensor) -> Tensor:
    """Returns the weight, or raises if `expand_kv` would do more with these rows than apply it."""
    weight, projection = kv_b_weight(module), module.kv_b_proj
    if change := change_to(module):
        if weight.device != latent.device:
            raise _refusal(module, f"{change}, and keeps its weight on {weight.device}")
        if not _expands_by(weight, module, query, latent, rope):
            raise _refusal(module, f"{change}, which changes the keys or values")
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
    outer = _expanding.set(True)
    try:
        found = module.expand_kv(latent, rope)
    finally:
        _expanding.reset(outer)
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


def _refusal(module: Any, found: str) -> ValueError:
    return ValueError(
        f"kv_b_proj of layer {module.layer_idx} {found}, but funcmla reads only its weight; use a "
        "plain nn.Linear without bias: merge adapters into it, and leave it out of quantisation"
    )
