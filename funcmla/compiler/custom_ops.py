"""The functions outside an expression as single operators, for `torch.compile`."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler import functions
from funcmla.compiler.backends import inherit
from funcmla.core import custom_ops
from funcmla.core.recompute import leaf
from funcmla.core.scoring import Scoring
from funcmla.core.state import State
from funcmla.core.torch_modes import with_autograd, without_autocast
from funcmla.core.varlen import checked_varlen


def _append(backend: str, rows: list[Tensor], *context: Any) -> None:
    cache, batch = custom_ops.unflatten(*context)
    functions.append(cache, batch, custom_ops.from_list(rows), donate=True, backend=backend)


def _merge(backend: str, outs: list[Tensor], lses: list[Tensor]) -> Any:
    return custom_ops.contiguous(functions.merge(*map(State, outs, lses), backend=backend))


def _merge_fake(backend: str, outs: list[Tensor], lses: list[Tensor]) -> Any:
    out = outs[0].new_empty(
        outs[0].shape, dtype=reduce(torch.promote_types, (x.dtype for x in outs))
    )
    dtype = reduce(torch.promote_types, (x.dtype for x in (out, *lses)))
    return out, lses[0].new_empty(lses[0].shape, dtype=dtype)


def _with_sinks(backend: str, out: Tensor, lse: Tensor, logits: Tensor) -> Any:
    return custom_ops.contiguous(functions.with_sinks(State(out, lse), logits, backend=backend))


def _varlen(backend: str, tensors: list[Tensor], longest: int, scale: float, causal: bool) -> Any:
    state = functions.varlen_attention(
        *tensors, max_query_len=longest, scale=scale, causal=causal, backend=backend
    )
    return custom_ops.contiguous(state)


def _varlen_backward(
    backend: str, tensors: list[Tensor], results: list[Tensor], *options: Any
) -> list[Tensor]:
    """`results` are `out` and `lse`, and then their gradients."""
    longest, scale, causal = options
    with with_autograd(), without_autocast(tensors[0].device):
        leaves = leaf(tensors[0]), leaf(tensors[1]), leaf(tensors[2])
        starts = tensors[3].int(), tensors[4].int()
        query, keys = checked_varlen(*leaves, *starts, longest)
        ops, arguments = inherit(backend, *leaves), (Scoring(scale, causal), query, keys, *starts)
        known = State(results[0].detach(), results[1].detach())
        resume = getattr(ops, "varlen_from", None)
        state = resume(known, *arguments) if resume else ops.attend_varlen(*arguments)
        found = torch.autograd.grad(state, leaves, results[2:], materialize_grads=True)
    return [x.contiguous() for x in found]


def _keep_varlen(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, tensors, *ctx.options = inputs
    ctx.save_for_backward(*tensors, *output)


def _varlen_gradients(ctx: Any, *given: Tensor) -> tuple[Any, ...]:
    *tensors, out, lse = ctx.saved_tensors
    found = _VARLEN_BACKWARD(ctx.backend, tensors, [out, lse, *given], *ctx.options)
    return None, [*found, None, None], None, None, None


custom_ops.define(
    f"append(str backend, Tensor[] rows, Tensor(a!) pages, {custom_ops.CONTEXT}) -> ()",
    _append,
    lambda *_: None,
)
custom_ops.define(
    "merge(str backend, Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", _merge, _merge_fake
)
custom_ops.define(
    "varlen(str backend, Tensor[] tensors, SymInt longest, float scale, bool causal)"
    " -> (Tensor, Tensor)",
    _varlen,
    lambda backend, tensors, *_: custom_ops.fake_state(tensors[0], tensors[2].shape[2]),
)
_VARLEN_BACKWARD = custom_ops.define(
    "varlen_backward(str backend, Tensor[] tensors, Tensor[] results, SymInt longest, float scale,"
    " bool causal) -> Tensor[]",
    _varlen_backward,
    lambda backend, tensors, *_: [x.new_empty(x.shape) for x in tensors[:3]],
)
torch.library.register_autograd("funcmla::varlen", _varlen_gradients, setup_context=_keep_varlen)
custom_ops.define(
    "with_sinks(str backend, Tensor out, Tensor lse, Tensor logits) -> (Tensor, Tensor)",
    _with_sinks,
    lambda backend, out, lse, _: _merge_fake(backend, [out], [lse]),
)
