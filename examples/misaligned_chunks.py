"""What a misaligned chunk size does to the keys, and how `chunked` refuses it.

vLLM 0.24 gave each of n prompts W // n keys of its workspace W, and rounded that down to whole
pages only on CUDA. The drawings here are a model of that planner with its assertions removed.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch

import funcmla as fm
from funcmla.testing import shard_cache, simulate_ranks

WORKSPACE, PAGE_SIZE, WORLD, SEQ_LENS = 32, 4, 4, [24, 24, 24]

Key = tuple[int, int]  # request, position
Planner = Callable[[Sequence[int], int, int, int, int], fm.Plan]


def unrounded(seq_lens: Sequence[int], max_keys: int, *ignored_layout: int) -> fm.Plan:
    """Chunk i takes keys i × M to (i + 1) × M of every request, where M = W // n."""
    size = max_keys // len(seq_lens)
    return fm.Plan(
        [fm.Span(i, min(start, n), min(start + size, n)) for i, n in enumerate(seq_lens)]
        for start in range(0, max(seq_lens), size)
    )


def from_ranks(index: int, span: fm.Span) -> list[Key]:
    """Every rank sends its next ceil(M / ranks) keys, which together are more than M."""
    share = -(-(WORKSPACE // len(SEQ_LENS)) // WORLD)
    held = [range(rank, SEQ_LENS[span.request], WORLD) for rank in range(WORLD)]
    return [(span.request, p) for own in held for p in own[index * share : (index + 1) * share]]


def from_whole_pages(index: int, span: fm.Span) -> list[Key]:
    """A gather that knows only the page that a span starts in begins at that page's first row."""
    early = span.start % PAGE_SIZE
    return [(span.request, p - early) for p in range(span.start, span.stop)]


def draw(plan: fm.Plan, gather: Callable[[int, fm.Span], list[Key]]) -> None:
    """Attention cuts each chunk's buffer by the planned lengths, whatever was put in it."""
    seen: list[Counter[Key | None]] = [Counter() for _ in SEQ_LENS]
    for index, chunk in enumerate(plan):
        buffer = (key for span in chunk for key in gather(index, span))
        for request, start, stop in chunk:
            seen[request].update(next(buffer, None) for _ in range(start, stop))
    for request, reads in enumerate(seen):
        counts = [reads[request, position] for position in range(SEQ_LENS[request])]
        picture = "".join({0: "x", 1: "."}.get(count, str(count)) for count in counts)
        foreign = sum(n for key, n in reads.items() if key and key[0] != request)
        stray = f"  + {foreign} keys of other requests, {reads[None]} rows past the end"
        print(f"  request {request}  {picture}{stray if foreign or reads[None] else ''}")


def error_with(planner: Planner, world: int) -> float:
    """How far chunked attention over `world` ranks is from unchunked attention on one."""
    random = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    table = torch.arange(len(SEQ_LENS) * max(SEQ_LENS) // PAGE_SIZE).view(len(SEQ_LENS), -1)
    cache = fm.Cache(random(table.numel(), PAGE_SIZE, 24), latent_dim=16, rope_dim=8)
    batch = fm.host_batch([2] * len(SEQ_LENS), SEQ_LENS, table)
    q, attend = random(2 * len(SEQ_LENS), 2, 24), fm.attention(24**-0.5)
    shards = shard_cache(cache, batch, world)

    states = simulate_ranks(
        world,
        lambda group: fm.chunked(fm.dcp(attend, group, move="keys"), WORKSPACE, planner=planner)(
            q, *shards[group.rank()]
        ),
    )
    exact = attend(q, cache, batch)
    errors = [(a - b).abs().max() for state in states for a, b in zip(state, exact, strict=True)]
    return float(torch.stack(errors).max())


def main() -> None:
    plan = unrounded(SEQ_LENS, WORKSPACE)
    size = f"M = {WORKSPACE} // {len(SEQ_LENS)} = {WORKSPACE // len(SEQ_LENS)}"
    print(f"Contexts of {SEQ_LENS} keys, in chunks of {size} keys a request.")
    print("One mark a key: . is read once, x is dropped, 2 is read twice.")

    print(f"\nOver {WORLD} ranks, which do not divide M:")
    draw(plan, from_ranks)
    print("vLLM never returned this answer: its assertions made such a plan a crash.")

    print(f"\nOn one rank, with pages of {PAGE_SIZE}, which do not divide M:")
    draw(plan, from_whole_pages)
    print("This is silent if the gather rounds a start down to its page, as vLLM's first one did.")
    print("Its later gathers accept any start.")

    print("\nchunked checks a plan before it reads a key:")
    for world in (WORLD, 1):
        try:
            error_with(unrounded, world)
        except ValueError as refusal:
            print(f"  refused: {refusal}")
        else:
            sys.exit("error: the misaligned plan was accepted")

    print("\nplan_chunks starts every span on a whole page and a whole turn of the ranks:")
    print(fm.plan_chunks(SEQ_LENS, WORKSPACE, PAGE_SIZE, WORLD))
    for world in (WORLD, 1):
        error = error_with(fm.plan_chunks, world)
        print(f"  world {world}: error against unchunked attention {error:.1e}")
        if not error < 1e-12:
            sys.exit("error: the aligned plan gave a wrong answer")


if __name__ == "__main__":
    main()
