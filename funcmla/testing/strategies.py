"""Hypothesis strategies. They draw sizes and seeds, never elements, so failures shrink well."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from funcmla.core.batch import UNSHARDED
from funcmla.core.plan import Plan, Span
from funcmla.core.prefixes import Prefix
from funcmla.core.shard import Shard
from funcmla.testing.cases import Case, Widths
from funcmla.testing.nesting import Nesting, Transform
from funcmla.testing.random_mods import RandomMod, random_mask_mod, random_score_mod

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("this needs Hypothesis, which funcmla's `testing` extra installs") from error


def widths() -> st.SearchStrategy[Widths]:
    """Small widths, powers of two or not. Either `rope` or `nope` may be 0."""
    sizes = st.integers(1, 40), st.integers(0, 20), st.integers(0, 20), st.integers(1, 20)
    return st.builds(Widths, *sizes).filter(lambda drawn: drawn.rope + drawn.nope > 0)


def page_sizes() -> st.SearchStrategy[int]:
    return st.integers(1, 8) | st.sampled_from([16, 48, 64, 128])


def _near_tiles(largest: int) -> st.SearchStrategy[int]:
    """Lengths of every size, with extra weight where tiles and pages end."""
    edges = [n + step for n in (16, 32, 64, 128, 256) for step in (-1, 0, 1) if n + step <= largest]
    return st.integers(0, min(largest, 8)) | st.integers(0, largest) | st.sampled_from([0, *edges])


@st.composite
def lengths(
    draw: st.DrawFn, max_requests: int = 4, max_query_len: int = 70, max_context: int = 150
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`(query_lens, seq_lens)` of decodes, prefills and idle requests, in any order."""
    request = st.tuples(st.just(1) | _near_tiles(max_query_len), _near_tiles(max_context))
    drawn = draw(st.lists(request, min_size=1, max_size=max_requests))
    return tuple(new for new, _ in drawn), tuple(new + context for new, context in drawn)


@st.composite
def shards(draw: st.DrawFn, max_world: int = 8) -> Shard:
    world = draw(st.integers(1, max_world))
    interleave = draw(st.integers(1, 5) | st.sampled_from([16, 64]))
    return Shard(draw(st.integers(0, world - 1)), world, interleave)


@st.composite
def cases(
    draw: st.DrawFn,
    *,
    of_widths: Sequence[Widths] | None = None,
    of_page_sizes: Sequence[int] | None = None,
    of_heads: Sequence[int] | None = None,
    absorbed: bool | None = None,
    max_requests: int = 4,
    max_query_len: int = 70,
    max_context: int = 150,
) -> Case:
    """Ragged batches over shuffled pages. Each option left as None is drawn freely."""
    query_lens, seq_lens = draw(lengths(max_requests, max_query_len, max_context))
    return Case(
        query_lens,
        seq_lens,
        heads=draw(st.sampled_from(of_heads) if of_heads else st.integers(1, 5)),
        widths=Widths(*draw(st.sampled_from(of_widths) if of_widths else widths())),
        page_size=draw(st.sampled_from(of_page_sizes) if of_page_sizes else page_sizes()),
        absorbed=draw(st.booleans()) if absorbed is None else absorbed,
        shared_prefix=draw(st.just(0) | st.integers(0, max(seq_lens))),
        seed=draw(st.integers(0, 2**16)),
    )


@st.composite
def with_prefixes(draw: st.DrawFn, case: Case, together: bool = False) -> Case:
    """The case with groups of requests in any order, or `together` with one group of them all.

    Each group gets a prefix in front of its requests, and may claim more than they have cached.
    """
    count, seq_lens, prefixes = len(case.seq_lens), list(case.seq_lens), []
    labels = [0] * count if together else [draw(st.sampled_from([0, 1, 0, -1])) for _ in seq_lens]
    for label in sorted(set(labels) - {-1}):
        requests = draw(st.permutations([i for i in range(count) if labels[i] == label]))
        added = draw(st.sampled_from([2, 1, 0, 4])) * case.page_size + draw(st.integers(0, 40))
        for i in requests:
            seq_lens[i] += added
        prefixes.append(Prefix(tuple(requests), added + draw(st.just(0) | st.integers(0, 200))))
    return replace(case, seq_lens=tuple(seq_lens), prefixes=tuple(prefixes), shared_prefix=0)


@st.composite
def page_tables(draw: st.DrawFn, seq_lens: Sequence[int], page_size: int) -> Tensor:
    """Block tables of distinct, shuffled pages, with spare columns that name no page."""
    needed = [-(-n // page_size) for n in seq_lens]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    pages = torch.randperm(sum(needed), generator=generator).split(needed)
    width = max((0, *needed)) + draw(st.integers(0, 2))
    table = torch.full((len(needed), width), draw(st.sampled_from([-1, 2**30])), dtype=torch.int32)
    for row, own in zip(table, pages, strict=True):
        row[: len(own)] = own
    return table


def budgets(case: Case, shard: Shard = UNSHARDED, chunks: int = 8) -> st.SearchStrategy[int]:
    """Values of `max_keys`, aligned or not, that cut the case into about `chunks` at most."""
    keys = sum(case.seq_lens)
    least = max(math.lcm(case.page_size, shard.world * shard.interleave), keys // chunks)
    return st.integers(least, max(least, keys) + 3)


@st.composite
def plans(draw: st.DrawFn, case: Case, max_keys: int, shard: Shard = UNSHARDED) -> Plan:
    """Valid plans, with cuts anywhere that is aligned and spans in any order.

    As under `chunked`, a request with no queries has no keys to cover.
    """
    cycle = shard.world * shard.interleave
    unit, random = math.lcm(case.page_size, cycle), Random(draw(st.integers(0, 2**16)))
    spans = []
    for request, (new, length) in enumerate(zip(case.query_lens, case.seq_lens, strict=True)):
        start = 0
        while new and start < length:
            stop = min(start + unit * random.randint(1, max_keys // unit), length)
            spans.append(Span(request, start, stop))
            start = stop
    random.shuffle(spans)
    chunks: list[list[Span]] = []
    free = 0
    for span in spans:
        size = -((span.start - span.stop) // cycle) * cycle
        if size > free:
            chunks.append([])
            free = max_keys
        chunks[-1].append(span)
        free -= size
    return Plan(chunks)


def mask_mods() -> st.SearchStrategy[RandomMod]:
    """Masks of integer arithmetic, comparisons, logic and captured tensors, on any device."""
    return st.builds(random_mask_mod, st.integers(0, 2**16), st.sampled_from([2, 3, 1, 0, 4]))


def score_mods() -> st.SearchStrategy[RandomMod]:
    """Score changes that keep scores of about unit size, for which the tolerances hold."""
    return st.builds(random_score_mod, st.integers(0, 2**16), st.sampled_from([2, 3, 1, 4]))


@st.composite
def nestings(
    draw: st.DrawFn,
    case: Case,
    shard: Shard | None = None,
    depth: int = 3,
    moves: Sequence[str] = ("states", "keys"),
    transforms: Sequence[Transform] = (),
) -> Nesting:
    """Compositions of the shipped transforms, and of your own `transforms` of one function.

    With a `shard`, every path through one has a `dcp`, unless there are no `moves`. If the case
    has `prefixes`, they include `shared_prefix`, which refuses mods and a function of your own.
    """
    if strays := [transform for transform in transforms if not callable(transform)]:
        raise TypeError(f"transforms must be functions such as absorb, got {strays[0]!r}")
    budget = budgets(case, shard or UNSHARDED, chunks=3)

    def nest(depth: int, spread: bool, joined: bool = False) -> Nesting:
        first = "dcp" if spread else "f"
        choices: list[Any] = [first, "absorb", "chunked", "route", "jit"]
        choices += [] if joined else ["opaque", *transforms]
        choices += ["shared_prefix"] * 3 * bool(case.prefixes)
        name = draw(st.sampled_from(choices)) if depth else first
        if name == "f":
            return Nesting()
        if name == "dcp":
            return Nesting(name, (nest(depth, False, joined),), draw(st.sampled_from(moves)))
        if name == "shared_prefix":
            return Nesting(name, (nest(depth - 1, spread, True), nest(depth - 1, spread, joined)))
        parts = tuple(nest(depth - 1, spread, joined) for _ in range(2 if name == "route" else 1))
        rules = st.sampled_from([None, 0, 1])
        options = budget if name == "chunked" else rules if name == "route" else st.none()
        return Nesting(name, parts, draw(options))

    return nest(depth, shard is not None and bool(moves))
