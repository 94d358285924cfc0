"""Cutting a batch's keys into chunks. Integers only: no device or vendor is an input."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.utils._pytree import register_pytree_node

from funcmla.core import checks
from funcmla.core.drawings import draw_plan
from funcmla.core.picture import Picture


class Span(NamedTuple):
    """The keys of `request` at global positions `start <= p < stop`."""

    request: int
    start: int
    stop: int


class Plan(tuple[tuple[Span, ...], ...]):
    """A sequence of chunks, each a sequence of spans."""

    __slots__ = ()

    def __new__(cls, chunks: Iterable[Iterable[Sequence[int]]] = ()) -> "Plan":
        return super().__new__(cls, (tuple(map(as_span, chunk)) for chunk in chunks))

    def draw(self) -> Picture:
        """Returns a picture of which chunk each key of each request is in.

        >>> plan_chunks([10, 0, 20], max_keys=16, page_size=4).draw()
        Plan of 2 chunks
                   0               16
        request 0  0000000000
        request 2  00001111111111111111
        Each column is 1 key, marked with its chunk's number.
        """
        return draw_plan(self)

    def _repr_svg_(self) -> str:
        return self.draw().svg()

    def __repr__(self) -> str:
        lines = "".join(f"    {list(chunk)},\n" for chunk in self)
        return f"Plan([\n{lines}])" if self else "Plan([])"


register_pytree_node(Plan, lambda plan: ([], plan), lambda _, plan: plan)


def as_span(span: Any) -> Span:
    if not isinstance(span, Sequence) or len(span) != 3:
        raise TypeError(
            f"expected a sequence of Span(request, start, stop), but one item is {span}"
        )
    if type(span) is Span and type(span[0]) is type(span[1]) is type(span[2]) is int:
        return span
    return Span(*(checks.integer(f"each number of {span}", number) for number in span))


def alignment(max_keys: int, page_size: int, world: int, interleave: int) -> int:
    """Returns what every span's start is a multiple of: a page, and a run on every rank."""
    unit = math.lcm(page_size, world * interleave)
    if max_keys < unit:
        raise ValueError(
            f"max_keys={max_keys} is below one aligned chunk, lcm(page_size={page_size}, "
            f"world={world} × interleave={interleave}) = {unit}; use {unit} or more"
        )
    return unit


def plan_chunks(
    seq_lens: Sequence[int], max_keys: int, page_size: int, world: int = 1, interleave: int = 1
) -> Plan:
    """Covers each key once, packing requests together in order.

    Every start is a multiple of lcm(page_size, world × interleave). No chunk exceeds `max_keys`,
    counting each span as padded to the same length on every rank.

    >>> [[tuple(span) for span in chunk] for chunk in plan_chunks([10, 0, 20], 16, page_size=4)]
    [[(0, 0, 10), (2, 0, 4)], [(2, 4, 20)]]
    """
    max_keys = checks.integer("max_keys", max_keys, 1)
    page_size = checks.integer("page_size", page_size, 1)
    world = checks.integer("world", world, 1)
    interleave = checks.integer("interleave", interleave, 1)
    unit, cycle = alignment(max_keys, page_size, world, interleave), world * interleave
    chunks: list[list[Span]] = [[]]
    free = max_keys
    for request, length in enumerate(checks.lengths("seq_lens", seq_lens)):
        if not length:
            continue
        start, end = 0, length + -length % cycle
        while (padded := end - start) > free:
            if taken := free // unit * unit:
                chunks[-1].append(Span(request, start, start + taken))
            chunks.append([])
            start, free = start + taken, max_keys
        # `Span(...)` goes through a Python function, which would be a third of the time.
        chunks[-1].append(tuple.__new__(Span, (request, start, length)))
        free -= padded
    return tuple.__new__(Plan, (tuple(chunk) for chunk in chunks if chunk))


def check_plan(
    plan: Plan, seq_lens: Sequence[int], max_keys: int, page_size: int, world: int, interleave: int
) -> None:
    """Raises, naming the span, unless `plan` keeps the promises that `plan_chunks` makes."""
    unit, cycle = alignment(max_keys, page_size, world, interleave), world * interleave
    for chunk in plan:
        for span in chunk:
            if not 0 <= span.request < len(seq_lens):
                raise ValueError(f"{span} names a request that the batch of {len(seq_lens)} lacks")
            if not 0 <= span.start <= span.stop <= seq_lens[span.request]:
                raise ValueError(f"{span} is outside its request's {seq_lens[span.request]} keys")
            if span.start % unit and span.start < span.stop:
                raise ValueError(
                    f"{span} is misaligned: start must be a multiple of lcm(page_size={page_size}, "
                    f"world={world} × interleave={interleave}) = {unit}; use plan_chunks"
                )
    wanted = [Span(request, 0, length) for request, length in enumerate(seq_lens)]
    check_cover("the plan", (span for chunk in plan for span in chunk), wanted)
    for chunk in plan:
        if (size := sum(_round_up(s.stop - s.start, cycle) for s in chunk)) > max_keys:
            raise ValueError(
                f"the chunk that ends with {chunk[-1]} holds {size} keys, rank padding included; "
                f"max_keys allows {max_keys}"
            )


def check_cover(what: str, spans: Iterable[Span], wanted: Sequence[Span]) -> None:
    """Raises unless `spans`, which lie inside the `wanted` ones, hold each of those keys once."""
    covered = {span.request: span.start for span in wanted}
    for span in sorted(span for span in spans if span.start < span.stop):
        done = covered[span.request]
        if span.start < done:
            repeated = Span(span.request, span.start, min(done, span.stop))
            raise ValueError(f"{span} repeats the keys of {repeated}; cover each key once")
        if span.start > done:
            dropped = Span(span.request, done, span.start)
            raise ValueError(f"{what} drops {dropped}, before {span}; cover each key once")
        covered[span.request] = span.stop
    for request, _, stop in wanted:
        if (done := covered[request]) < stop:
            raise ValueError(f"{what} drops {Span(request, done, stop)}; cover each key once")


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
