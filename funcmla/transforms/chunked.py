"""Attention over a bounded number of keys at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from funcmla.core import checks
from funcmla.core.batch import Batch, idle, on_host, with_lengths
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.lengths import HostLengths
from funcmla.core.memo import CHUNKS, memoised
from funcmla.core.plan import Plan, Span, alignment, check_plan, plan_chunks
from funcmla.transforms.fold import NO_TOKENS, Fold, Task, batches_of

Planner = Callable[[Sequence[int], int, int, int, int], Sequence[Sequence[Span]]]


@dataclass(frozen=True, eq=False, repr=False)
class Chunked(Fold):
    f: Expression
    max_keys: int
    planner: Planner

    def tasks(self, call: Call) -> list[Task]:
        # With no keys there is no chunk, but `f` may still have something to refuse.
        chunks = self._chunks(call) or [(idle(call.batch), NO_TOKENS)]
        return [Task(self.f, batch, tokens) for batch, tokens in chunks]

    def _chunks(self, call: Call) -> list[tuple[Batch, slice]]:
        batch, page_size = call.batch, call.cache.page_size
        if (lengths := on_host(batch)) is None:
            raise ValueError(
                "chunked plans on the host, but batch is a device_batch; use host_batch, "
                "or absorb(f), which reads the pages in place"
            )

        def cut() -> list[tuple[Batch, slice]]:
            plan = self._plan(batch, lengths, page_size)
            if len(plan) == 1 and len(plan[0]) == lengths.count:
                return [(with_lengths(batch, lengths), slice(0, lengths.tokens))]
            return batches_of(batch, lengths, plan)

        return memoised(batch, (CHUNKS, self.max_keys, self.planner, page_size), cut)

    def _plan(self, batch: Batch, lengths: HostLengths, page_size: int) -> Sequence[Sequence[Span]]:
        """Returns each task's spans. They count from the first key in range, which is aligned."""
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


def _passes(chunk: Sequence[Span]) -> Iterator[list[Span]]:
    """Yields a chunk's spans in lists with one for each request, as a batch has one range each."""
    waiting = sorted(span for span in chunk if span.start < span.stop)
    while waiting:
        taken: dict[int, Span] = {}
        waiting = [span for span in waiting if taken.setdefault(span.request, span) is not span]
        yield list(taken.values())


def chunked(f: AttentionFunction, max_keys: int, *, planner: Planner = plan_chunks) -> Chunked:
    """Equals `f`, but shows it at most `max_keys` keys at a time, which bounds its memory.

    The chunks' states are merged in float32 or wider, and rounded once. The alignment comes from
    the cache's page size and the batch's shard. It needs a `host_batch`.

    `planner` has the signature of `plan_chunks`; a request with no queries reaches it with
    length 0. A plan that drops, repeats or misaligns keys is refused.

    >>> import funcmla as fm
    >>> inputs = fm.testing.Case(query_lens=(20, 1), seq_lens=(70, 40)).inputs()
    >>> attend = fm.attention(scale=0.1)
    >>> in_chunks = fm.chunked(attend, max_keys=32)
    >>> fm.testing.assert_equal_states(in_chunks(*inputs), attend(*inputs))
    """
    if not (callable(planner) and isinstance(planner, Hashable)):
        raise TypeError(f"planner must be a hashable function like plan_chunks, got {planner!r}")
    return Chunked(as_expression("f", f), checks.integer("max_keys", max_keys, 1), planner)
