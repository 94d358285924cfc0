"""Transforms that users write as a split of the keys."""

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from funcmla.core.batch import Batch, idle, on_host
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression
from funcmla.core.expression_names import identity
from funcmla.core.lengths import HostLengths
from funcmla.core.memo import PARTS, memoised
from funcmla.core.plan import Span, as_span, check_cover
from funcmla.core.scoring import name_of
from funcmla.transforms.fold import NO_TOKENS, Fold, Task, batches_of, check_joinable


class Lengths(NamedTuple):
    """What a partition's planner is given. Requests have the caller's numbers.

    `spans` are the keys in range, one span for each request that has queries and such keys. Every
    span that the planner makes must start on a multiple of `alignment`.
    """

    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    spans: tuple[Span, ...]
    alignment: int


class Part(NamedTuple):
    """`f` attends the keys of `spans`, of which each request has one at most."""

    f: AttentionFunction
    spans: Sequence[Span]


Planner = Callable[..., Iterable[Part]]


@dataclass(unsafe_hash=True, repr=False)
class Partitioner:
    """A transform made by `partition`. It takes the planner's arguments, after the first."""

    planner: Planner

    def __post_init__(self) -> None:
        update_wrapper(self, self.planner, updated=())
        signature = inspect.signature(self.planner)
        self.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])

    def __call__(self, *functions: AttentionFunction, **options: Hashable) -> "Partition":
        if not torch.compiler.is_compiling():
            self._check(functions, options)
        parts = tuple(as_expression("each positional argument", f) for f in functions)
        named = tuple((k, options[k], type(options[k]).__name__) for k in sorted(options))
        return Partition(self, parts, named)

    def _check(self, functions: Sequence[object], options: dict[str, Hashable]) -> None:
        try:
            self.__signature__.bind(*functions, **options)
        except TypeError as error:
            raise TypeError(f"{self}{self.__signature__}: {error}") from None
        for name, value in options.items():
            # A tensor hashes by its address, so a plan would outlive a write to it.
            if not _hashes(value) or any(isinstance(x, Tensor) for x in tree_leaves(value)):
                raise TypeError(
                    f"{name} must be hashable and hold no tensor, since plans are kept by it; "
                    f"got a {type(value).__name__}, where a number or a tuple of them would work"
                )

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, `partition` puts this value under the name that would find the planner.
        name = getattr(self.planner, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        return name if found is self else (Partitioner, (self.planner,))

    def __repr__(self) -> str:
        return name_of(self.planner)


def _hashes(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@dataclass(frozen=True, eq=False, repr=False)
class Partition(Fold):
    transform: Partitioner
    functions: tuple[Expression, ...]
    options: tuple[tuple[str, Hashable, str], ...]  # with each value's type, since 16 == 16.0

    opaque = True

    def tasks(self, call: Call) -> list[Task]:
        batch, page_size = call.batch, call.cache.page_size
        if (lengths := on_host(batch)) is None:
            raise ValueError(
                f"{self.transform} plans on the host, but batch is a device_batch; use host_batch"
            )
        key = PARTS, identity(self), page_size
        return memoised(batch, key, lambda: self._plan(batch, lengths, page_size))

    def _plan(self, batch: Batch, lengths: HostLengths, page_size: int) -> list[Task]:
        given = _given(lengths, math.lcm(page_size, batch.shard.world * batch.shard.interleave))
        options = {name: value for name, value, _ in self.options}
        planned = self.transform.planner(given, *self.functions, **options)
        parts = _checked_parts(repr(self.transform), planned, given)
        if lengths.joined:  # the planner may have functions that it was not given
            check_joinable(*(f for f, _ in parts))
        first_key = {span.request: span.start for span in given.spans}
        plan = [
            [Span(i, start - first_key[i], stop - first_key[i]) for i, start, stop in spans]
            for _, spans in parts
            if spans
        ]
        narrowed, nothing = iter(batches_of(batch, lengths, plan)), (idle(batch), NO_TOKENS)
        # A part without keys is checked too, so that its errors do not wait for a longer request.
        tasks = [Task(f, *(next(narrowed) if spans else nothing)) for f, spans in parts]
        return tasks or [Task(f, *nothing) for f in self.functions[:1]]

    def __repr__(self) -> str:
        options = (f"{k}={name_of(v) if callable(v) else repr(v)}" for k, v, _ in self.options)
        return f"{self.transform}({', '.join([*map(repr, self.functions), *options])})"


def _given(lengths: HostLengths, alignment: int) -> Lengths:
    query_lens = lengths.all_query_lens()
    ranges = zip(lengths.key_from.tolist(), lengths.key_to.tolist(), strict=True)
    spans = tuple(
        Span(request, start, stop)
        for request, (start, stop) in enumerate(ranges, lengths.first)
        if query_lens[request] and start < stop
    )
    return Lengths(query_lens, tuple(lengths.all_seq_lens().tolist()), spans, alignment)


def _checked_parts(name: str, planned: Any, given: Lengths) -> list[tuple[Expression, list[Span]]]:
    """Returns each part with its spans sorted, less those that no query would see a key of."""
    if isinstance(planned, Part) or not isinstance(planned, Iterable):
        raise TypeError(f"{name} must yield each Part(f, spans), but it returned {planned!r}")
    parts, in_range = [], {span.request: span for span in given.spans}
    for part in planned:
        if not (isinstance(part, tuple) and len(part) == 2 and isinstance(part[1], Iterable)):
            raise TypeError(f"{name} must yield each Part(f, spans), but it gave {part!r}")
        spans: dict[int, Span] = {}
        for span in map(as_span, part[1]):
            if _holds_keys(name, span, given, in_range):
                if span.request in spans:
                    raise ValueError(
                        f"{name} puts {spans[span.request]} and {span} in one Part; "
                        "a Part has one span for each request at most, so yield another"
                    )
                spans[span.request] = span
        parts.append((as_expression("a Part's f", part[0]), sorted(spans.values())))
    check_cover(name, (span for _, own in parts for span in own), given.spans)
    return parts


def _holds_keys(name: str, span: Span, given: Lengths, in_range: dict[int, Span]) -> bool:
    """Returns whether any query is given a key by the span, and raises if it is not valid."""
    request, start, stop = span
    if not 0 <= request < (count := len(given.query_lens)):
        raise ValueError(f"{name} gave {span}, but the batch has {count} requests")
    if start > stop:
        raise ValueError(f"{name} gave {span}, which starts after its stop")
    if start == stop or not given.query_lens[request]:
        return False
    whole = in_range.get(request)
    if whole is None or start < whole.start or stop > whole.stop:
        raise ValueError(
            f"{name} gave {span}, but that request's keys in range are {whole or 'none'}; "
            "cut the spans of lengths.spans, which an enclosing transform may have narrowed"
        )
    if start % given.alignment:
        raise ValueError(
            f"{name} gave {span}, which is misaligned: start must be a multiple of "
            f"lengths.alignment = {given.alignment}"
        )
    return True


def partition(planner: Planner) -> Partitioner:
    """Makes a transform of `planner(lengths, *functions, **options)`, which yields `Part`s.

    The transform takes the attention functions and the hashable options. Its result runs each part
    and merges their states in float32 or wider, so it equals the functions if they are equal.
    The planner runs once for each `host_batch`. Parts that drop, repeat or misalign keys are
    refused.

    >>> import funcmla as fm
    >>> @fm.partition
    ... def first_page_apart(lengths, first, rest):
    ...     cuts = [(s, min(s.start + lengths.alignment, s.stop)) for s in lengths.spans]
    ...     yield fm.Part(first, [s._replace(stop=cut) for s, cut in cuts])
    ...     yield fm.Part(rest, [s._replace(start=cut) for s, cut in cuts])
    >>> attend = fm.attention(scale=0.1)
    >>> (split := first_page_apart(attend, fm.absorb(attend)))
    first_page_apart(attention(0.1), absorb(attention(0.1)))
    >>> inputs = fm.testing.Case(query_lens=(3, 1), seq_lens=(40, 9)).inputs()
    >>> fm.testing.assert_equal_states(split(*inputs), attend(*inputs))
    """
    if not (callable(planner) and _hashes(planner) and inspect.signature(planner).parameters):
        raise TypeError(f"planner must be a function (lengths, *functions), got {planner!r}")
    return Partitioner(planner)
