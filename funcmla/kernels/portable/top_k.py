"""Exact top-k of each row, in ascending order of position.

To spare the search for the cut a long row, a sample gives a floor that a few more than k scores
reach, and only those candidates are ranked. If the sample has misled, the whole row is ranked
instead. So the sample affects the time alone.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.counting import block_of, flags_before, ones
from funcmla.kernels.device.cut_search import Entries, find_cut, load_entries, narrow
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.requests import ceil_div, clamp, global_position

STEP = tl.constexpr(4096)  # entries that are ranked at once
SAMPLES = tl.constexpr(1024)  # that are ranked: of more, only the best in each place
MOST_PARTS = 8
PARTS = tl.constexpr(MOST_PARTS)


@triton.jit
def _write_best(entries, k, requests, first_key, positions, scores, THREADS: tl.constexpr):
    """Writes the k best entries, in their order. Of those that tie at the cut, the first win."""
    index = block_of(STEP, THREADS)
    score, column = load_entries(entries, index)
    cut, reach, beyond = find_cut(score, entries, k, THREADS)
    ties_left, written = k - beyond, 0
    for first in range(0, entries.count, STEP):
        if first > 0:
            score, column = load_entries(entries, first + index)
        if reach > k:
            earlier, ties = flags_before(score == cut, THREADS)
            score = tl.where((score == cut) & (earlier >= ties_left), float("nan"), score)
            ties_left -= ties
        taken = score >= cut
        place, more = flags_before(taken, THREADS)
        if entries.positions is None:
            position = global_position(requests, first_key + column)
        else:
            position = tl.load(entries.positions + column, taken, -1)
        tl.store(positions + written + place, position, taken)
        tl.store(scores + written + place, score, taken)
        written += more
    for first in range(written, k, THREADS):
        place = first + tl.arange(0, THREADS)
        tl.store(positions + place, -1, place < k)
        tl.store(scores + place, -float("inf"), place < k)


@triton.jit
def _sample(row, count, gap, first):
    """Returns one score from each run of `gap`, for `SAMPLES` runs."""
    run = first + tl.arange(0, SAMPLES)
    # The offset within a run varies, so that a sample does not fall in step with a period.
    column = run * gap + ((run * 0x3779B1 >> 16) & (gap - 1))
    return tl.load(row + column, column < count, float("nan"))


@triton.jit
def _floor(row, count, k, THREADS: tl.constexpr):
    """Returns a score that very likely k of the row's reach, and not many more."""
    gap = 8
    while (gap * SAMPLES < count) & (gap * 64 < k):
        gap *= 2
    best = _sample(row, count, gap, 0)
    for first in range(SAMPLES, count // gap, 3 * SAMPLES):
        for more in tl.static_range(3):
            scores = _sample(row, count, gap, first + more * SAMPLES)
            best = tl.where(best >= scores, best, tl.where(scores == scores, scores, best))
    best = tl.where(tl.abs(best) < float("inf"), best, float("nan"))  # or no guess would be finite
    # The sample holds this many of the k best on average, give or take the square root.
    expected = k // gap
    spread = tl.sqrt(expected + 1.0).to(tl.int32)
    return narrow(best, Entries(row, 0, None, None, None), expected + 4 * spread, spread, THREADS)[
        0
    ]


@triton.jit
def _load_chunk(row, first, count, THREADS: tl.constexpr):
    """Returns the two halves of runs of eight scores. Four threads take a word's four runs."""
    element = tl.arange(0, 4 * THREADS)
    word = element % THREADS // 4 * 4 + element // THREADS
    start = tl.minimum(first + word * 32 + element % 4 * 8, (count - 1) // 8 * 8)
    at = row + tl.multiple_of(start, 8)[:, None] + tl.arange(0, 4)[None, :]
    return tl.load(at), tl.load(at + 4)


@triton.jit
def _marks(low, high, floor, THREADS: tl.constexpr):
    """Returns a word for each thread, with a bit for each of 32 scores that reaches the floor."""
    bit, four = 1 << tl.arange(0, 4)[None, :], tl.arange(0, 4)
    eights = tl.sum(tl.where(low >= floor, bit, 0) + tl.where(high >= floor, bit << 4, 0), 1)
    words = tl.sum(eights.reshape(4, THREADS // 4, 4) << 8 * four[None, None, :], 2, keep_dims=True)
    return tl.sum(tl.where(four[:, None, None] == four[None, None, :], words, 0), 0).reshape(
        THREADS
    )


@triton.jit
def _list_candidates(row, count, floor, columns, room, THREADS: tl.constexpr):
    """Writes the columns that reach the floor in this program's part, and returns their number."""
    CHUNK: tl.constexpr = 32 * THREADS
    length = ceil_div(count, CHUNK * tl.num_programs(1)) * CHUNK
    begin, found = tl.program_id(1) * length, 0
    end = tl.minimum(begin + length, count)
    low, high = _load_chunk(row, begin, end, THREADS)
    for first in range(begin, end, CHUNK):
        start = first + tl.arange(0, THREADS) * 32
        inside = tl.where(start < end, (2 << (clamp(end - start, 1, 32) - 1)) - 1, 0)
        word = _marks(low, high, floor, THREADS) & inside
        low, high = _load_chunk(row, first + CHUNK, end, THREADS)
        marked = ones(word)
        into = columns + found + (tl.cumsum(marked, 0) - marked)
        found += tl.sum(marked, 0)
        for turn in range(0, tl.where(found <= room, tl.max(marked, 0), 0), 4):
            for more in tl.static_range(4):
                tl.store(into + turn + more, start + ones(~word & (word - 1)), word != 0)
                word &= word - 1
    return found


@triton.jit
def _join_parts(counts, columns, room, THREADS: tl.constexpr):
    """Moves all parts' candidates behind the first part's, and returns their number."""
    parts = tl.arange(0, PARTS)
    found = tl.sum(tl.load(counts + parts, parts < tl.num_programs(1), 0), 0)
    for first in range(tl.load(counts), tl.where(found <= room, found, 0), STEP):
        place = first + tl.arange(0, STEP)
        source, start = place, 0
        for part in range(1, tl.num_programs(1)):
            start += tl.load(counts + part - 1)
            source = tl.where(place >= start, place + (part * room - start), source)
        tl.store(columns + place, tl.load(columns + source, place < found), place < found)
    tl.debug_barrier()
    return found


@triton.jit
def top_keys(
    space, extents, most, room, requests, k, positions, scores,
    THREADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Each row of `space` holds `most` scores, 16 counts, and `room` candidates for each part.

    Each of a row's programs lists the candidates in one part. The last to finish does the rest.
    """
    token, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, extent = space.base + token * space.strides[0], extents + 3 * token
    counts = (row + most).to(tl.pointer_type(tl.int32))
    columns = counts + 16
    if EARLY:
        wait_for_previous_kernel()
    count, first_key = clamp(tl.load(extent), 0, most), tl.load(extent + 1)
    listed, last, found = count > tl.maximum(STEP, 2 * k), part == 0, count
    if listed:
        floor = _floor(row, count, k, THREADS)
        found = _list_candidates(row, count, floor, columns + part * room, room, THREADS)
        tl.store(counts + part, found)
        tl.debug_barrier()
        if parts > 1:
            last = tl.atomic_add(extent + 2, 1) == parts - 1
            if last:
                found = _join_parts(counts, columns, room, THREADS)
    if last:
        listed &= (found >= k) & (found <= room)
        entries = Entries(row, tl.where(listed, found, count), columns, listed, None)
        _write_best(
            entries, k, requests, first_key, positions + token * k, scores + token * k, THREADS
        )


@triton.jit
def top_candidates(
    given_positions, given_scores, count, k, positions, scores, THREADS: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    first = token * count
    entries = Entries(given_scores + first, count, None, None, given_positions + first)
    _write_best(entries, k, None, 0, positions + token * k, scores + token * k, THREADS)
