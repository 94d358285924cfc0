"""Hypothesis strategies. They draw sizes and seeds, never elements, so that failures shrink well."""

from collections.abc import Sequence

from hypothesis import strategies as st

from funcmla.core.shard import Shard
from funcmla.testing.cases import Case, Widths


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
