"""Radix selection of the k-th best score, the cut: each histogram settles eight of its bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.candidates import load_candidates
from funcmla.kernels.device.counting import block_of
from funcmla.kernels.device.shared_words import increment, read, write

BINS = tl.constexpr(256)
COUNTERS = tl.constexpr(BINS + 8)  # one more bin takes all other scores, and three words a result
_WORST = tl.constexpr(0xFF800000)  # the rank of -inf


class Entries(NamedTuple):
    """`count` scores: those that begin `row`, or else those of a list of the row's candidates."""

    row: Any
    count: Any
    listed: Any
    candidates: Any  # or None
    positions: Any  # of the columns, with -1 for padding; None: all are real


@triton.jit
def load_entries(entries, index):
    """Returns some entries' scores, which are NaN where there is none, and their columns."""
    wanted, column = index < entries.count, index
    if entries.positions is not None:
        wanted &= tl.load(entries.positions + index, wanted, -1) >= 0
    if entries.candidates is not None and entries.listed:
        score, column = load_candidates(entries.candidates, index, wanted)
    else:
        score = tl.load(entries.row + index, wanted, float("nan"))
    return score, column


@triton.jit
def _flipped(bits):
    """Maps a float's bits to an integer that, unsigned, is less if the float is more; and back."""
    return bits ^ (~bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _ranks(scores):
    """NaN comes last, and -0.0 equals 0.0."""
    bits = tl.where(scores == scores, (scores + 0.0).to(tl.int32, bitcast=True), -1)
    return _flipped(bits).to(tl.uint32, bitcast=True)


@triton.jit
def _tally(counts, ranks, low, shift, counters):
    """Counts the ranks from `low` on, in `counters` if there are any, or else in `counts`."""
    bins = tl.minimum((ranks - low) >> shift, BINS).to(tl.int32)
    if counters is None:
        counts += tl.histogram(bins % BINS, BINS, bins < BINS)
    else:
        increment(counters, bins)
    return counts


@triton.jit
def _histogram(held, entries, low, shift, counters, THREADS: tl.constexpr):
    bins, counts = tl.arange(0, BINS), tl.zeros([BINS], tl.int32)
    if counters is not None:
        write(counters, bins, counts, True)
        tl.debug_barrier()
    counts = _tally(counts, held, low, shift, counters)
    for first in range(held.numel, entries.count, held.numel):
        scores, _ = load_entries(entries, first + block_of(held.numel, THREADS))
        counts = _tally(counts, _ranks(scores), low, shift, counters)
    if counters is not None:
        tl.debug_barrier()
        counts = read(counters, bins)
    return counts


@triton.jit
def _of_bin(values, chosen, counters):
    """Returns the chosen bin's value from each of three vectors."""
    found = ()
    if counters is not None:
        for i in tl.static_range(3):
            write(counters, BINS + 1 + i, values[i], chosen)
        tl.debug_barrier()
    for i in tl.static_range(3):
        if counters is None:
            found += (tl.sum(tl.where(chosen, values[i], 0), 0),)
        else:
            found += (read(counters, BINS + 1 + i),)
    return found


@triton.jit
def find_cut(held, entries, k, slack, counters, THREADS: tl.constexpr):
    """Returns a cut that k entries reach, or all if there are fewer, and the number of ties.

    At most `slack` more entries reach it, unless more than that tie at the cut. Then the number is
    how many of those belong among the k best. Otherwise it is 0. `held` is the first block of
    scores, and `counters` is None or a shared array of `COUNTERS` words.
    """
    ranks, bins = _ranks(held), tl.arange(0, BINS)
    low, shift = tl.zeros([], tl.uint32), tl.full([], 32, tl.uint32)
    wanted, spare = tl.cast(k, tl.int32), tl.cast(slack + 1, tl.int32)
    while (shift > 0) & (spare > slack):
        shift -= 8
        counts = _histogram(ranks, entries, low, shift, counters, THREADS)
        excess = tl.cumsum(counts, 0) - wanted
        chosen = (excess < counts) & ((excess >= 0) | (bins == BINS - 1))
        digit, wanted, spare = _of_bin((bins, counts - excess, excess), chosen, counters)
        low += digit.to(tl.uint32) << shift
    last = low + ((1 << shift) - 1)
    cut = _flipped(tl.minimum(last, _WORST).to(tl.int32, bitcast=True))
    return cut.to(tl.float32, bitcast=True), tl.where((spare > slack) & (last <= _WORST), wanted, 0)
