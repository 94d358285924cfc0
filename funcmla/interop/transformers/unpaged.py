"""Attention over the keys and values that the model itself expands, for a step with no past."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.compiler.functions import varlen_attention
from funcmla.core.lengths import offsets, upload
from funcmla.interop.transformers.step import Step
from funcmla.interop.transformers.table import Integers


class _Queries(NamedTuple):
    """Those of one call of `varlen_attention`."""

    tokens: int
    query_start: Tensor
    key_start: Tensor
    causal: bool


class _Plan(NamedTuple):
    calls: list[_Queries]
    order: Tensor | None  # the calls' tokens; None if there is no padding


@dataclass(frozen=True, eq=False)
class Unpaged:
    step: Step
    training: bool  # of the whole forward: reentrant checkpointing runs layers without gradients
    _plans: dict[torch.device, _Plan] = field(default_factory=dict)

    def attend(
        self,
        query: Float[Tensor, "requests heads columns nope+rope"],
        keys: Float[Tensor, "requests heads columns nope+rope"],
        values: Float[Tensor, "requests heads columns value"],
        scale: float,
        backend: str,
    ) -> Float[Tensor, "requests columns heads value"]:
        if query.device not in self._plans:
            self._plans[query.device] = _plan(self.step, query.device)
        calls, order = self._plans[query.device]
        real = None if order is None else order[: calls[0].tokens]
        q, k, v = _tokens(query, order), _tokens(keys, real), _tokens(values, real)
        if self.training:
            v = v.contiguous()  # as a view, it would keep a second copy of the keys' content
        attention = partial(varlen_attention, max_query_len=len(q), scale=scale, backend=backend)
        parts = [q] if len(calls) == 1 else q.split([call.tokens for call in calls])
        outs = [
            attention(part, k, v, call.query_start, call.key_start, causal=call.causal).out
            for part, call in zip(parts, calls, strict=True)
        ]
        out, (requests, heads, columns, width) = outs[0], values.shape
        if order is not None:
            out = out.new_zeros(requests * columns, heads, width)
            out.index_put_((order,), outs[0] if len(outs) == 1 else torch.cat(outs))
        return out.reshape(requests, columns, heads, width)


def _tokens(padded: Tensor, index: Tensor | None) -> Tensor:
    tokens = padded.transpose(1, 2).flatten(0, 1)
    return tokens if index is None else tokens.index_select(0, index)


def _plan(step: Step, device: torch.device) -> _Plan:
    """The real tokens make one call, and the n-th run of padding in every row makes another.

    All the calls read the same keys, so that a backward pass keeps them only once.
    """

    def starts(counts: Integers) -> Tensor:
        return upload(torch.from_numpy(offsets(counts.ravel()).astype(np.int32)), device)

    lengths, real = step.table.lengths, step.table.real
    calls = [_Queries(int(lengths.sum()), own := starts(lengths), own, causal=True)]
    if step.real.index is None:
        return _Plan(calls, None)
    order, visible = [np.flatnonzero(real)], real.cumsum(1)
    run = np.zeros_like(visible)
    run[:, 1:] = (real[:, :-1] & ~real[:, 1:]).cumsum(1) * ~real[:, 1:]
    for n in range(1, run.max(initial=0) + 1):
        queries = run == n
        counts, seen = queries.sum(1), (visible * queries).max(1)
        # The keys that come after the run go to a request without queries.
        query_lens, key_lens = np.c_[counts, 0 * counts], np.c_[seen, lengths - seen]
        calls.append(_Queries(int(counts.sum()), starts(query_lens), starts(key_lens), False))
        order.append(np.flatnonzero(queries))
    return _Plan(calls, upload(torch.from_numpy(np.concatenate(order)), device))
