"""The functions outside an expression as single operators, for `torch.compile`."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler import functions, varlen_ops  # noqa: F401 (it defines operators)
from funcmla.core import custom_ops
from funcmla.core.state import State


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
custom_ops.define(
    "with_sinks(str backend, Tensor out, Tensor lse, Tensor logits) -> (Tensor, Tensor)",
    _with_sinks,
    lambda backend, out, lse, _: _merge_fake(backend, [out], [lse]),
)
