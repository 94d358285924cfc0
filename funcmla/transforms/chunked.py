"""Attention over a bounded number of keys at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
import torch

from funcmla.core import checks
from funcmla.core.batch import Batch, idle, narrow, send_together
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.lengths import HostLengths, memoised
from funcmla.core.modes import is_followed
from funcmla.core.plan import Plan, Span, alignment, check_plan, plan_chunks
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import Query
from funcmla.core.state import State, empty_state, rows_of, wide
from funcmla.core.weights import Weights

Planner = Callable[[Sequence[int], int, int, int, int], Sequence[Sequence[Span]]]
Chunk = tuple[Batch, slice]


@dataclass(frozen=True, eq=False, repr=False)
class Chunked(Expression):
    f: Expression
    max_keys: int
    planner: Planner

    def check(self, ops: Primitives, call: Call) -> None:
        # With no keys there is no chunk, but `f` may still have something to refuse.
        for batch in [batch for batch, _ in self._chunks(call)] or [idle(call.batch)]:
            self.f.check(ops, call.on(batch))

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        chunks, every_token, state = self._chunks(call), slice(0, call.out_shape[0]), carry
        calls: Iterator[Call] = (call.narrowed(*chunk) for chunk in chunks)
        if len(chunks) != 1 and torch.is_grad_enabled() and is_followed(*call.tensors()):
            if not every_token.stop:
                # Zeros made here would have no link to the arguments, and `backward` would raise.
                return self.f.run(ops, call.on(idle(call.batch)), carry, dtype)
            calls = _with_wide_gradients(call, chunks)
        started = (c.awaiting(self.f.prefetch(ops, c)) for c in calls)
        upcoming = next(started, None)
        for _, tokens in chunks:
            # The next chunk's keys travel, if they must, while this one is attended.
            current = upcoming
            assert current is not None
            upcoming = next(started, None)
            if tokens == every_token:
                # The state is replaced whole, so the first needs no zeros and the last no cast.
                state = self.f.run(ops, current, state, wide(dtype) if upcoming else dtype)
            else:
                state = state or empty_state(call.out_shape, wide(dtype), call.device)
                state = self._fold_in(ops, current, state, tokens)
        return ops.finish(state or empty_state(call.out_shape, dtype, call.device), None, dtype)

    def _fold_in(self, ops: Primitives, chunk: Call, state: State, tokens: slice) -> State:
        before = rows_of(state, tokens)
        after = self.f.run(ops, chunk, before, state.out.dtype)
        if after is before:
            return state
        if is_followed(*after):
            pairs = zip(state, after, strict=True)
            return State(
                *(old.slice_scatter(new, 0, tokens.start, tokens.stop) for old, new in pairs)
            )
        before.out.copy_(after.out)
        before.lse.copy_(after.lse)
        return state

    def _chunks(self, call: Call) -> list[Chunk]:
        batch, page_size = call.batch, call.cache.page_size
        if not isinstance(lengths := batch._lengths, HostLengths):
            raise ValueError(
                "chunked plans on the host, but batch is a device_batch; use host_batch, "
                "or absorb(f), which reads the pages in place"
            )

        def cut() -> list[Chunk]:
            plan = self._plan(batch, lengths, page_size)
            return _narrow(batch, lengths, plan) if plan else []

        return memoised(batch, ("chunks", self.max_keys, self.planner, page_size), cut)

    def _plan(self, batch: Batch, lengths: HostLengths, page_size: int) -> Sequence[Sequence[Span]]:
        """Each call's spans in order. They count from the first key in range, which is aligned."""
        sizes = (self.max_keys, page_size, batch.shard.world, batch.shard.interleave)
        alignment(*sizes)
        in_range = np.where(lengths.query_lens, lengths.key_to - lengths.key_from, 0)
        counts = [0] * lengths.first + in_range.tolist()
        if self.planner is plan_chunks:
            return plan_chunks(counts, *sizes)
        counts += [0] * (lengths.total - len(counts))
        plan = Plan(self.planner(tuple(counts), *sizes))
        check_plan(plan, counts, *sizes)
        return [spans for chunk in plan for spans in _passes(chunk)]

    def __repr__(self) -> str:
        planner = None if self.planner is plan_chunks else self.planner
        return spell("chunked", self.f, max_keys=self.max_keys, planner=planner)


def _with_wide_gradients(call: Call, chunks: Sequence[Chunk]) -> Iterator[Call]:
    """Each chunk's call. Autograd sums the chunks' gradients in the dtype of the tensor that they
    share, so they share a wide copy of the queries and weights, which narrows back exactly."""
    dtype, weights = call.dtype, call.weights
    q = Query(*(part.to(wide(dtype)) for part in call.q))
    matrices = [] if weights is None else [x.to(wide(dtype)) for x in (weights.uk, weights.uv)]
    for batch, tokens in chunks:
        own = Weights(*(x.to(dtype) for x in matrices)) if matrices else None
        yield call.on(batch).with_inputs(Query(*(part.to(dtype) for part in q.rows(tokens))), own)


def _passes(chunk: Sequence[Span]) -> Iterator[list[Span]]:
    """A batch has one key range per request, so a chunk that holds several takes several calls."""
    waiting = sorted(span for span in chunk if span.start < span.stop)
    while waiting:
        taken: dict[int, Span] = {}
        waiting = [span for span in waiting if taken.setdefault(span.request, span) is not span]
        yield list(taken.values())


def _narrow(batch: Batch, lengths: HostLengths, plan: Sequence[Sequence[Span]]) -> list[Chunk]:
    """Requests between a call's spans keep their tokens, so that its queries are a view."""
    windows = [
        slice(spans[0].request - lengths.first, spans[-1].request - lengths.first + 1)
        for spans in plan
    ]
    # All the windows' key ranges are worked out at once, laid end to end.
    key_from = np.concatenate([lengths.key_from[window] for window in windows])
    key_to = key_from.copy()
    bounds = list(accumulate((window.stop - window.start for window in windows), initial=0))
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(plan)), np.int64)
    requests, starts, stops = numbers.reshape(-1, 3).T
    shifts = [at - spans[0].request for at, spans in zip(bounds, plan, strict=False)]
    places = requests + np.repeat(shifts, [len(spans) for spans in plan])
    key_from[places] += starts
    key_to[places] += stops
    chunks = []
    for window, (at, end) in zip(windows, pairwise(bounds), strict=True):
        part = narrow(batch, window, lengths.query_lens[window], key_from[at:end], key_to[at:end])
        tokens = slice(lengths.starts.item(window.start), lengths.starts.item(window.stop))
        chunks.append((part, tokens))
    send_together([part for part, _ in chunks])
    return chunks


def chunked(f: AttentionFunction, max_keys: int, *, planner: Planner = plan_chunks) -> Chunked:
    """Equals `f`, but shows it at most `max_keys` keys at a time, which bounds its memory.

    The chunks' states are merged in float32 or wider, and rounded once. The alignment comes from
    the cache's page size and the batch's shard. It needs a `host_batch`.

    `planner` has the signature of `plan_chunks`; a request with no queries reaches it with
    length 0. A plan that drops, repeats or misaligns keys is refused.
    """
    if not (callable(planner) and isinstance(planner, Hashable)):
        raise TypeError(f"planner must be a hashable function like plan_chunks, got {planner!r}")
    return Chunked(as_expression("f", f), checks.integer("max_keys", max_keys, 1), planner)
