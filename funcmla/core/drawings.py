"""Pictures of plans, shard layouts and masks. Long ones are scaled down to fit a terminal."""

import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from funcmla.core import checks
from funcmla.core.picture import Picture
from funcmla.core.scoring import MaskMod, apply_mod, is_device_function, name_of

if TYPE_CHECKING:
    from funcmla.core.plan import Span
    from funcmla.core.shard import Shard

COLUMNS, ROWS = 64, 32
MOST_PAIRS = 2**26
_DIGITS = string.digits + string.ascii_lowercase


def _step(length: int, cells: int) -> int:
    return max(-(-length // cells), 1)


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _mark(held: int, size: int) -> str:
    return "#" if held == size else "+" if held else "."


def draw_plan(plan: Sequence[Sequence["Span"]]) -> Picture:
    spans: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for number, chunk in enumerate(plan):
        for request, start, stop in chunk:
            if max(start, 0) < stop:
                spans[request].append((max(start, 0), stop, number))
    shown = sorted(spans)[:ROWS]
    step = _step(max((stop for i in shown for _, stop, _ in spans[i]), default=0), COLUMNS)
    rows = tuple((f"request {i}", _chunk_marks(spans[i], step)) for i in shown)
    legend = f"Each column is {_count(step, 'key')}, marked with its chunk's number"
    legend += " in base 36, last digit." if len(plan) > 10 else "."
    if any(mark in cells for _, cells in rows for mark in ".!"):
        legend += " A . has a key in no chunk, and a ! has one in several."
    more = f", in the first {ROWS} of {len(spans):,} requests" * (len(spans) > ROWS)
    return Picture(f"Plan of {_count(len(plan), 'chunk')}{more}", rows, step, legend)


def _chunk_marks(spans: Iterable[tuple[int, int, int]], step: int) -> str:
    """Returns the chunk of each column's first key. A fault anywhere in a column shows instead."""
    marks: dict[int, str] = {}
    faults: dict[int, str] = {}
    done = 0
    for start, stop, number in sorted(spans):
        if start != done:
            first, end, fault = (
                (done, start, ".") if done < start else (start, min(done, stop), "!")
            )
            faults |= dict.fromkeys(range(first // step, -(-end // step)), fault)
        columns = range(-(-start // step), -(-stop // step))
        marks |= dict.fromkeys(columns, _DIGITS[number % len(_DIGITS)])
        done = max(done, stop)
    return "".join(mark for _, mark in sorted((marks | faults).items()))


def draw_shard(shard: "Shard", length: int) -> Picture:
    step = _step(length, COLUMNS)
    cuts = [(start, min(start + step, length)) for start in range(0, length, step)]
    first = shard.rank // ROWS * ROWS
    rows = []
    for rank in range(first, min(first + ROWS, shard.world)):
        held = replace(shard, rank=rank).local_len
        marks = (_mark(held(stop) - held(start), stop - start) for start, stop in cuts)
        rows.append((f"rank {rank}{' *' * (rank == shard.rank)}", "".join(marks)))
    legend = f"Each column is {_count(step, 'position')}. # is stored on that rank"
    legend += f"{', + partly' * (step > 1)}; * is this shard."
    return Picture(repr(shard), tuple(rows), step, legend)


def draw_mask(
    mask_mod: MaskMod,
    seq_len: int = 16,
    query_len: int | None = None,
    *,
    causal: bool = True,
    request: int = 0,
    head: int = 0,
    device: torch.device | str = "cpu",
) -> Picture:
    """Returns a picture of the keys that the last `query_len` of `seq_len` tokens see.

    By default all the tokens are queries. `device` is that of the tensors that the mask captures.
    Every pair of a query and a key is evaluated, so there may be 2**26 at most.

    >>> draw_mask(lambda request, head, q_pos, k_pos: q_pos // 2 == k_pos // 2, seq_len=4)
    <lambda>, causal
             0
    query 0  #...
    query 1  ##..
    query 2  ..#.
    query 3  ..##
    Each column is 1 key. # is visible.
    """
    if not callable(mask_mod) or is_device_function(mask_mod):
        raise TypeError(f"mask_mod must be a function in PyTorch, got {type(mask_mod).__name__}")
    seq_len = checks.integer("seq_len", seq_len, 1)
    query_len = seq_len if query_len is None else checks.integer("query_len", query_len, 1)
    if query_len > seq_len or query_len * seq_len > MOST_PAIRS:
        raise ValueError(
            f"query_len is {query_len} and seq_len is {seq_len}; query_len must be at most "
            "seq_len, and their product at most 2**26"
        )
    numbers = checks.integer("request", request), checks.integer("head", head)
    fixed = [torch.full((1, 1, 1), number, device=device) for number in numbers]
    step, rows = _step(seq_len, COLUMNS), []
    keys = torch.arange(seq_len, device=device)
    for q_pos in keys[seq_len - query_len :].split(_step(query_len, ROWS)):
        indices = q_pos[:, None, None], keys[None, None]
        shown = apply_mod("mask_mod", mask_mod, *fixed, *indices)
        shown = shown & ((indices[1] <= indices[0]) | (not causal))
        columns = shown.sum((0, 1)).cpu().split(step)
        marks = (_mark(int(seen.sum()), len(seen) * len(q_pos)) for seen in columns)
        rows.append((f"query {int(q_pos[0])}", "".join(marks)))
    partly = ", + partly" * (step > 1 or query_len > ROWS)
    legend = f"Each column is {_count(step, 'key')}. # is visible{partly}."
    return Picture(name_of(mask_mod) + ", causal" * causal, tuple(rows), step, legend)
