"""The two passes of `varlen_attention` as operators, so that `torch.compile` can train on it."""

from typing import Any

import torch
from torch import Tensor

from funcmla.compiler.backends import InTorch, inherit
from funcmla.core import custom_ops
from funcmla.core.attention import checked_scoring
from funcmla.core.recompute import leaf
from funcmla.core.state import State, wide
from funcmla.core.torch_modes import with_autograd, without_autocast
from funcmla.core.varlen import checked_varlen

_OPTIONS = "SymInt longest, float scale, bool causal"


def _arguments(tensors: list[Tensor], longest: int, scale: float, causal: bool) -> Any:
    q, k, v, query_start, key_start = tensors
    query, keys = checked_varlen(q, k, v, query_start, key_start, longest)
    return (
        checked_scoring(scale, causal, None, None),
        query,
        keys,
        query_start.int(),
        key_start.int(),
    )


def _forward(backend: str, tensors: list[Tensor], *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the state, and its `out` before it was rounded."""
    q = tensors[0]
    arguments: Any = *_arguments(tensors, *options), wide(q.dtype)
    with torch.no_grad(), without_autocast(q.device):
        out, lse = custom_ops.contiguous(inherit(backend, *tensors[:3]).attend_varlen(*arguments))
    return out.to(q.dtype, copy=True), lse, out


def _forward_fake(backend: str, tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = custom_ops.fake_state(tensors[0], tensors[2].shape[2])
    return out, lse, lse.new_empty(out.shape)


def _backward(backend: str, tensors: list[Tensor], results: list[Tensor], *options: Any) -> Any:
    """`results` are the wide state, and then its gradient."""
    leaves = [*map(leaf, tensors[:3])]
    with with_autograd(), without_autocast(leaves[0].device):
        ops: Any = inherit(backend, *leaves)
        known = () if isinstance(ops, InTorch) else [State(*(x.detach() for x in results[:2]))]
        arguments = _arguments([*leaves, *tensors[3:]], *options)
        state = ops.attend_varlen(*arguments, leaves[0].dtype, *known)
        found = torch.autograd.grad(state, leaves, results[2:], materialize_grads=True)
    return [x.contiguous() for x in found]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (ctx.backend, tensors, *ctx.options), (_, lse, unrounded) = inputs, output
    ctx.mark_non_differentiable(unrounded)
    ctx.save_for_backward(*tensors, unrounded, lse)


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    *tensors, out, lse = ctx.saved_tensors
    found = _BACKWARD(ctx.backend, tensors, [out, lse, d_out, d_lse], *ctx.options)
    return None, [*found, None, None], None, None, None


custom_ops.define(
    f"varlen_forward(str backend, Tensor[] tensors, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _forward_fake,
)
_BACKWARD = custom_ops.define(
    f"varlen_backward(str backend, Tensor[] tensors, Tensor[] results, {_OPTIONS}) -> Tensor[]",
    _backward,
    lambda backend, tensors, *_: [x.new_empty(x.shape) for x in tensors[:3]],
)
torch.library.register_autograd("funcmla::varlen_forward", _gradients, setup_context=_keep)
