"""Searching a row of scores for the k-th best, the cut, by counting those that reach a guess."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.counting import block_of, by_thread, count_flags

INTERPOLATIONS = tl.constexpr(16)  # before the search turns to bisection, which must end


class Entries(NamedTuple):
    """`count` of a row's scores: the first ones, or those at `columns` if `listed`."""

    scores: Any
    count: Any
    columns: Any
    listed: Any
    positions: Any  # of the columns, with -1 for padding; None: all are real


@triton.jit
def load_entries(entries, index):
    """Returns some entries' scores, which are NaN where there is none, and their columns."""
    wanted, column = index < entries.count, index
    if entries.columns is not None:
        column = tl.load(entries.columns + index, wanted & entries.listed, column)
    if entries.positions is not None:
        wanted &= tl.load(entries.positions + column, wanted, -1) >= 0
    return tl.load(entries.scores + column, wanted, float("nan")), column


@triton.jit
def _bounds(scores, THREADS: tl.constexpr):
    """Returns the least and the greatest of the scores that are not NaN, and their number."""
    low, high = tl.min(by_thread(scores, THREADS), 0), tl.max(by_thread(scores, THREADS), 0)
    low, high = tl.where(low == low, low, float("inf")), tl.where(low == low, high, -float("inf"))
    return tl.min(low, 0), tl.max(high, 0), count_flags(scores == scores, THREADS)


@triton.jit
def _reaching(held, entries, cut, THREADS: tl.constexpr):
    count = count_flags(held >= cut, THREADS)
    for first in range(held.numel, entries.count, held.numel):
        scores, _ = load_entries(entries, first + block_of(held.numel, THREADS))
        count += count_flags(scores >= cut, THREADS)
    return count


@triton.jit
def _logarithm(count):
    """Returns a multiple of it, roughly: a float's bits are its exponent and then its fraction."""
    return ((count + 0.5).to(tl.int32, bitcast=True) - (127 << 23)).to(tl.float32)


@triton.jit
def narrow(held, entries, k, slack, THREADS: tl.constexpr):
    """Returns two scores, each with how many reach it: at least k, if there are k, and fewer.

    Most likely the first count is at most `k + slack`. A second count of 0 means that none exceeds
    that score. `held` is the entries' first block.
    """
    low, high, reach = _bounds(held, THREADS)
    for first in range(held.numel, entries.count, held.numel):
        scores, _ = load_entries(entries, first + block_of(held.numel, THREADS))
        least, greatest, more = _bounds(scores, THREADS)
        low, high, reach = tl.minimum(low, least), tl.maximum(high, greatest), reach + more
    # In the tail of most distributions the count's logarithm is nearly linear.
    beyond, turn, aim = reach * 0, reach * 0, _logarithm(k + slack // 2)
    excess, lack, last = _logarithm(reach) - aim, aim - _logarithm(beyond), _logarithm(reach) - aim
    while (reach > k + slack) & (low < high) & (turn < INTERPOLATIONS):
        cut = low + (high - low) * (excess / (excess + lack))
        cut = tl.where(cut > low, tl.minimum(cut, high), low)
        count = _reaching(held, entries, cut, THREADS)
        # An end that stays twice counts for less (Anderson and Björck), or it would stay for long.
        miss, enough = _logarithm(count) - aim, count >= k
        weight = tl.where(miss * last > 0, 1 - miss / last, 1.0)
        weight = tl.where(weight > 0, weight, 0.5)
        excess, lack = (
            tl.where(enough, miss, excess * weight),
            tl.where(enough, lack * weight, -miss),
        )
        low, reach = tl.where(enough, cut, low), tl.where(enough, count, reach)
        high, beyond = tl.where(enough, high, cut), tl.where(enough, beyond, count)
        last, turn = miss, turn + 1
    return low, reach, high, beyond


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def find_cut(held, entries, k, THREADS: tl.constexpr):
    """Returns a cut that k entries reach, how many do, and how many exceed it.

    With k entries or fewer, all reach it. The last count is exact only if ties make more reach it.
    """
    cut, reach, high, beyond = narrow(held, entries, k, 0, THREADS)
    low = _ordered(cut.to(tl.int32, bitcast=True))
    above = _ordered(high.to(tl.int32, bitcast=True)) + (beyond == 0).to(tl.int32)
    while (reach > k) & (low + 1 < above):
        middle = (low >> 1) + (above >> 1) + (low & above & 1)
        count = _reaching(held, entries, _ordered(middle).to(tl.float32, bitcast=True), THREADS)
        low, reach = tl.where(count >= k, middle, low), tl.where(count >= k, count, reach)
        above, beyond = tl.where(count >= k, above, middle), tl.where(count >= k, beyond, count)
    return _ordered(low).to(tl.float32, bitcast=True), reach, beyond
