"""Exact top-k of each row, in ascending order of position, without atomics.

The k-th best score, the cut, is searched for by counting. To spare the search a long row, a sample
gives a floor that a few more than k scores reach, and only those candidates are ranked. If the
sample has misled, the whole row is ranked instead. So the sample affects the time alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.requests import ceil_div, clamp, global_position

STEP = tl.constexpr(4096)  # scores that are held at once
WORDS = tl.constexpr(256)  # of 32 marks each, that are made at once
INTERPOLATIONS = tl.constexpr(16)  # before the search turns to bisection, which must end


class Entries(NamedTuple):
    """`count` of a row's scores: those at `columns` if `listed`, else one in each run of `gap`."""

    scores: Any
    positions: Any  # of the columns, with -1 for padding; None: all are real
    count: Any
    gap: Any  # a power of two
    listed: Any
    columns: Any


@triton.jit
def _load(entries, first):
    """Returns `STEP` entries' scores, which are NaN where there is none, and their columns."""
    index = first + tl.arange(0, STEP)
    wanted = index < entries.count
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
def _bounds(scores):
    """Returns the least and the greatest of the scores that are not NaN, and their number."""
    real = scores == scores
    low, high = tl.where(real, scores, float("inf")), tl.where(real, scores, -float("inf"))
    return tl.min(low, 0), tl.max(high, 0), tl.sum(real.to(tl.int32), 0)


@triton.jit
def _find_cut(entries, k, slack):
    """Returns a cut that `k` to `k + slack` scores reach, how many do, and a count of better ones.

    With k scores or fewer, all reach it. If ties make more reach it, that count is exact.
    """
    held, _ = _load(entries, 0)
    low, high, reach = _bounds(held)
    for first in range(STEP, entries.count, STEP):
        least, greatest, more = _bounds(_load(entries, first)[0])
        low, high, reach = tl.minimum(low, least), tl.maximum(high, greatest), reach + more
    # `reach` scores reach `low`, and `beyond` reach the rank `above`. In the tail of most
    # distributions the logarithm of that count is nearly linear, so that is interpolated.
    above, beyond, turn, side = _rank_of(high) + 1, 0, 0, 0
    aim = tl.log2(k + slack * 0.5)
    excess, lack = tl.log2(reach + 0.0) - aim, aim + 1
    while (reach > k + slack) & (_rank_of(low) + 1 < above):
        guess = _rank_of(low + (high - low) * (excess / (excess + lack)))
        guess = tl.where(turn < INTERPOLATIONS, guess, (_rank_of(low) >> 1) + (above >> 1))
        guess = clamp(guess, _rank_of(low) + 1, above - 1)
        cut = _ordered(guess).to(tl.float32, bitcast=True)
        count = tl.sum((held >= cut).to(tl.int32), 0)
        for first in range(STEP, entries.count, STEP):
            count += tl.sum((_load(entries, first)[0] >= cut).to(tl.int32), 0)
        # An end that stays twice counts for half as much, or it would stay for long.
        miss, enough = tl.log2(tl.maximum(count + 0.0, 0.5)) - aim, count >= k
        excess = tl.where(enough, miss, tl.where(side < 0, excess * 0.5, excess))
        lack = tl.where(enough, tl.where(side > 0, lack * 0.5, lack), -miss)
        low, reach = tl.where(enough, cut, low), tl.where(enough, count, reach)
        high, beyond = tl.where(enough, high, cut), tl.where(enough, beyond, count)
        above, side, turn = tl.where(enough, above, guess), tl.where(enough, 1, -1), turn + 1
    return low, reach, beyond


@triton.jit
def _write_best(entries, k, requests, first_key, positions, scores):
    """Writes the k best entries, in their order. Of those that tie at the cut, the first win."""
    cut, reach, beyond = _find_cut(entries, k, 0)
    ties_left, written = tl.where(reach > k, k - beyond, k), 0
    for first in range(0, entries.count, STEP):
        score, column = _load(entries, first)
        both = (score > cut).to(tl.int32) + ((score == cut).to(tl.int32) << 16)
        so_far, total = tl.cumsum(both, 0), tl.sum(both, 0)
        taken = (score > cut) | ((score == cut) & (so_far >> 16 <= ties_left))
        place = written + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties_left) - 1
        if entries.positions is None:
            position = global_position(requests, first_key + column)
        else:
            position = tl.load(entries.positions + column, taken, -1)
        tl.store(positions + place, position, taken)
        tl.store(scores + place, score, taken)
        ties = tl.minimum(total >> 16, ties_left)
        written, ties_left = written + (total & 0xFFFF) + ties, ties_left - ties
    for first in range(written, k, 1024):
        place = first + tl.arange(0, 1024)
        tl.store(positions + place, -1, place < k)
        tl.store(scores + place, -float("inf"), place < k)


@triton.jit
def _ones(word):
    """Returns the number of set bits. LLVM knows this idiom, and makes it one instruction."""
    word = word.to(tl.uint32, bitcast=True)
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _load_runs(row, first, words):
    word = first + tl.arange(0, WORDS)[:, None]
    return tl.load(row + word * 32 + tl.arange(0, 32)[None, :], word < words, 0.0)


@triton.jit
def _mark(row, words, floor, marks):
    """Writes a bit for each score, which is set if it reaches the floor."""
    upcoming = _load_runs(row, 0, words)
    for first in range(0, words, WORDS):
        scores, word = upcoming, first + tl.arange(0, WORDS)
        upcoming = _load_runs(row, first + WORDS, words)
        bits = tl.where(scores >= floor, 1 << tl.arange(0, 32)[None, :], 0)
        tl.store(marks + word, tl.sum(bits, 1), word < words)


@triton.jit
def _list_marked(marks, count, columns, room):
    """Writes the marked columns below `count` in order, and returns how many there are."""
    found = 0
    for first in range(0, ceil_div(count, 32), 8 * WORDS):
        start = (first + tl.arange(0, 8 * WORDS)) * 32
        word = tl.load(marks + start // 32, start < count, 0)
        word = tl.where(count - start < 32, word & ~(-1 << ((count - start) & 31)), word)
        ones = _ones(word)
        place = found + tl.cumsum(ones, 0) - ones
        found += tl.sum(ones, 0)
        for turn in range(tl.where(found <= room, tl.max(ones, 0), 0)):
            tl.store(columns + place + turn, start + _ones(~word & (word - 1)), word != 0)
            word &= word - 1
    return found


@triton.jit
def top_keys(space, extents, most, room, requests, k, positions, scores, EARLY: tl.constexpr):
    """Each row of `space` holds `most` scores, then room for their marks and `room` candidates."""
    token = tl.program_id(0).to(tl.int64)
    row = space.base + token * space.strides[0]
    marks = (row + most).to(tl.pointer_type(tl.int32))
    columns = marks + most // 32
    if EARLY:
        wait_for_previous_kernel()
    count, first_key = (
        clamp(tl.load(extents + 2 * token), 0, most),
        tl.load(extents + 2 * token + 1),
    )
    listed = count < 0
    if count > room:
        # A sample holds this many of the k best on average, give or take the square root.
        expected = k / 32
        rank = (expected + 3.5 * tl.sqrt(expected)).to(tl.int32) + 4
        floor, _, _ = _find_cut(Entries(row, None, count // 32, 32, False, None), rank, rank // 6)
        _mark(row, ceil_div(count, 32), floor, marks)
        tl.debug_barrier()
        found = _list_marked(marks, count, columns, room)
        tl.debug_barrier()
        listed = (found >= k) & (found <= room)
        count = tl.where(listed, found, count)
    entries = Entries(row, None, count, 1, listed, columns)
    _write_best(entries, k, requests, first_key, positions + token * k, scores + token * k)


@triton.jit
def top_candidates(given_positions, given_scores, count, k, positions, scores):
    token = tl.program_id(0).to(tl.int64)
    first = token * count
    entries = Entries(given_scores + first, given_positions + first, count, 1, False, None)
    _write_best(entries, k, None, 0, positions + token * k, scores + token * k)
