"""Exact top-k of each row, in ascending order of position.

The k-th best score, the cut, is searched for by counting. To spare the search a long row, a sample
gives a floor that a few more than k scores reach, and only those candidates are ranked. If the
sample has misled, the whole row is ranked instead. So the sample affects the time alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.counting import (
    block_of,
    by_thread,
    count_flags,
    flags_before,
    ones,
    sums_before,
)
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.requests import ceil_div, clamp, global_position

STEP = tl.constexpr(4096)  # scores that are held at once
SAMPLES = tl.constexpr(2048)  # at most, unless they would lie more than 32 scores apart
INTERPOLATIONS = tl.constexpr(16)  # before the search turns to bisection, which must end


class Entries(NamedTuple):
    """`count` of a row's scores: one in each run of `gap`, or those at `columns` if `listed`."""

    scores: Any
    count: Any
    gap: Any  # a power of two, or None
    columns: Any
    listed: Any
    positions: Any  # of the columns, with -1 for padding; None: all are real


@triton.jit
def _load(entries, index):
    """Returns some entries' scores, which are NaN where there is none, and their columns."""
    wanted, column = index < entries.count, index
    if entries.gap is not None:
        # The offset within a run varies, so that a sample does not fall in step with a period.
        column = index * entries.gap + ((index * 0x3779B1 >> 16) & (entries.gap - 1))
    if entries.columns is not None:
        column = tl.load(entries.columns + index, wanted & entries.listed, column)
    if entries.positions is not None:
        wanted &= tl.load(entries.positions + column, wanted, -1) >= 0
    return tl.load(entries.scores + column, wanted, float("nan")), column


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank_of(value):
    return _ordered(value.to(tl.int32, bitcast=True))


@triton.jit
def _logarithm(count):
    """Returns a multiple of it, roughly: a float's bits are its exponent and then its fraction."""
    return ((count + 0.5).to(tl.int32, bitcast=True) - (127 << 23)).to(tl.float32)


@triton.jit
def _bounds(scores, THREADS: tl.constexpr):
    """Returns the least and the greatest of the scores that are not NaN, and their number."""
    low, high = tl.min(by_thread(scores, THREADS), 0), tl.max(by_thread(scores, THREADS), 0)
    low, high = tl.where(low == low, low, float("inf")), tl.where(low == low, high, -float("inf"))
    return tl.min(low, 0), tl.max(high, 0), count_flags(scores == scores, THREADS)


@triton.jit
def _find_cut(entries, held, k, slack, THREADS: tl.constexpr):
    """Returns a cut that `k` to `k + slack` scores reach, how many do, and a count of better ones.

    With k scores or fewer, all reach it. If ties make more reach it, that count is exact. `held`
    is the first block of scores.
    """
    index = block_of(STEP, THREADS)
    low, high, reach = _bounds(held, THREADS)
    for first in range(STEP, entries.count, STEP):
        least, greatest, more = _bounds(_load(entries, first + index)[0], THREADS)
        low, high, reach = tl.minimum(low, least), tl.maximum(high, greatest), reach + more
    # `reach` scores reach `low`, and `beyond` reach the rank `above`. In the tail of most
    # distributions the logarithm of that count is nearly linear, so that is interpolated.
    above, beyond, turn, was_enough = _rank_of(high) + 1, reach * 0, 0, True
    aim = _logarithm(k + slack // 2)
    excess, lack = _logarithm(reach) - aim, aim - _logarithm(beyond)
    while (reach > k + slack) & (_rank_of(low) + 1 < above):
        guess = _rank_of(low + (high - low) * (excess / (excess + lack)))
        guess = tl.where(turn < INTERPOLATIONS, guess, (_rank_of(low) >> 1) + (above >> 1))
        guess = clamp(guess, _rank_of(low) + 1, above - 1)
        cut = _ordered(guess).to(tl.float32, bitcast=True)
        count = count_flags(held >= cut, THREADS)
        for first in range(STEP, entries.count, STEP):
            count += count_flags(_load(entries, first + index)[0] >= cut, THREADS)
        # An end that stays twice counts for less (Anderson and Björck), or it would stay for long.
        miss, enough = tl.abs(_logarithm(count) - aim), count >= k
        weight = 1 - miss / tl.where(enough, excess, lack)
        weight = tl.where(enough == was_enough, tl.where(weight > 0, weight, 0.5), 1.0)
        excess, lack = (
            tl.where(enough, miss, excess * weight),
            tl.where(enough, lack * weight, miss),
        )
        low, reach = tl.where(enough, cut, low), tl.where(enough, count, reach)
        high, beyond = tl.where(enough, high, cut), tl.where(enough, beyond, count)
        above, was_enough, turn = tl.where(enough, above, guess), enough, turn + 1
    return low, reach, beyond


@triton.jit
def _write_best(entries, k, requests, first_key, positions, scores, THREADS: tl.constexpr):
    """Writes the k best entries, in their order. Of those that tie at the cut, the first win."""
    index = block_of(STEP, THREADS)
    score, column = _load(entries, index)
    cut, reach, beyond = _find_cut(entries, score, k, 0, THREADS)
    ties_left, written = k - beyond, 0
    for first in range(0, entries.count, STEP):
        if first > 0:
            score, column = _load(entries, first + index)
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
def _floor(row, count, k, THREADS: tl.constexpr):
    """Returns a score that very likely k of the row's reach, and not many more."""
    gap = 4
    while (gap < 32) & (gap * SAMPLES < count):
        gap *= 2
    sample = Entries(row, count // gap, gap, None, None, None)
    # The sample holds this many of the k best on average, give or take the square root.
    expected, held = k // gap, _load(sample, block_of(STEP, THREADS))[0]
    spread = tl.sqrt(expected + 1.0).to(tl.int32)
    return _find_cut(sample, held, expected + 4 * spread + 2, spread, THREADS)[0]


@triton.jit
def _load_eights(row, byte, stop):
    """Returns the two halves of runs of eight scores. One load would share a run among threads."""
    at = row + (tl.minimum(byte, stop - 1) * 8)[:, None] + tl.arange(0, 4)[None, :]
    return tl.load(at), tl.load(at + 4)


@triton.jit
def _mark(row, count, floor, marks, THREADS: tl.constexpr):
    """Sets a bit for each score that reaches the floor, in this program's share of the row."""
    BYTES: tl.constexpr = 4 * THREADS
    step, stop, bit = tl.num_programs(1) * BYTES, ceil_div(count, 8), 1 << tl.arange(0, 4)[None, :]
    low, high = _load_eights(row, tl.program_id(1) * BYTES + tl.arange(0, BYTES), stop)
    for first in range(tl.program_id(1) * BYTES, stop, step):
        byte = first + tl.arange(0, BYTES)
        bits = tl.sum(tl.where(low >= floor, bit, 0) + tl.where(high >= floor, bit << 4, 0), 1)
        low, high = _load_eights(row, byte + step, stop)
        # Stores of several bytes would have the threads exchange them first.
        into = tl.max_contiguous(marks.to(tl.pointer_type(tl.uint8)) + byte, 1)
        tl.store(into, bits.to(tl.uint8), byte < stop)


@triton.jit
def _list_marked(marks, count, columns, room, THREADS: tl.constexpr):
    """Writes the marked columns below `count` in order, and returns how many there are."""
    WORDS: tl.constexpr = 4 * THREADS
    found, index = 0, block_of(WORDS, THREADS)
    upcoming = tl.load(marks + index, index * 32 < count, 0)
    for first in range(0, ceil_div(count, 32), WORDS):
        start = (first + index) * 32
        word = upcoming & ((2 << (clamp(count - start, 1, 32) - 1)) - 1)
        upcoming = tl.load(marks + first + WORDS + index, start + WORDS * 32 < count, 0)
        marked = ones(word)
        place, more = sums_before(marked, THREADS)
        into, found = columns + found + place, found + more
        for turn in range(tl.where(found <= room, tl.max(marked, 0), 0)):
            tl.store(into + turn, start + ones(~word & (word - 1)), turn < marked)
            word &= word - 1
    return found


@triton.jit
def top_keys(
    space, extents, most, room, requests, k, positions, scores,
    THREADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Each row of `space` holds `most` scores, then room for their marks and `room` candidates.

    Several programs may share the marking of a row. The last of them to finish does the rest.
    """
    token = tl.program_id(0).to(tl.int64)
    row, extent = space.base + token * space.strides[0], extents + 3 * token
    marks = (row + most).to(tl.pointer_type(tl.int32))
    columns = marks + most // 32
    if EARLY:
        wait_for_previous_kernel()
    count, first_key = clamp(tl.load(extent), 0, most), tl.load(extent + 1)
    listed, last = count > tl.maximum(STEP, 2 * k), tl.program_id(1) == 0
    if listed:
        _mark(row, count, _floor(row, count, k, THREADS), marks, THREADS)
        tl.debug_barrier()
        if tl.num_programs(1) > 1:
            last = tl.atomic_add(extent + 2, 1) == tl.num_programs(1) - 1
    if last:
        if listed:
            found = _list_marked(marks, count, columns, room, THREADS)
            tl.debug_barrier()
            listed = (found >= k) & (found <= room)
            count = tl.where(listed, found, count)
        entries = Entries(row, count, None, columns, listed, None)
        _write_best(
            entries, k, requests, first_key, positions + token * k, scores + token * k, THREADS
        )


@triton.jit
def top_candidates(
    given_positions, given_scores, count, k, positions, scores, THREADS: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    first = token * count
    entries = Entries(given_scores + first, count, None, None, None, given_positions + first)
    _write_best(entries, k, None, 0, positions + token * k, scores + token * k, THREADS)
