"""Exact top-k of each row, in ascending order of position.

To spare the search for the cut a long row, a sample gives a floor that a few more than k scores
reach, and only those candidates are ranked. If the sample has misled, the whole row is ranked
instead. So the sample affects the time alone.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.candidates import (
    append_reaching,
    copy_candidates,
    entry_at,
)
from funcmla.kernels.device.counting import block_of, flags_before
from funcmla.kernels.device.cut_search import COUNTERS, Entries, find_cut, load_entries
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.index_work import SAMPLE_GAP
from funcmla.kernels.device.requests import ceil_div, clamp, global_position
from funcmla.kernels.device.shared_words import shared_array

STEP = tl.constexpr(4096)  # entries that are ranked at once
SAMPLES = tl.constexpr(1024)  # the same, of a sample
SHORT_ROW = tl.constexpr(32768)  # one program lists this sooner than several can join their lists
MOST_PARTS = tl.constexpr(16)  # a multiple of 16, so that the parts' counts keep rows aligned


@triton.jit
def _write_best(entries, k, requests, first_key, best, counters, THREADS: tl.constexpr):
    """Writes the k best entries, in their order. Of those that tie at the cut, the first win."""
    positions, scores = best
    index = block_of(STEP, THREADS)
    score, column = load_entries(entries, index)
    cut, ties = find_cut(score, entries, k, 0, counters, THREADS)
    ties_left, written = ties, 0
    for first in range(0, entries.count, STEP):
        if first > 0:
            score, column = load_entries(entries, first + index)
        if ties > 0:
            earlier, tied = flags_before(score == cut, THREADS)
            score = tl.where((score == cut) & (earlier >= ties_left), float("nan"), score)
            ties_left -= tied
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
def _floor(sample, count, k, counters, THREADS: tl.constexpr):
    """Returns a score that very likely k of the row's reach, and not many more."""
    entries = Entries(sample, count // SAMPLE_GAP, None, None, None)
    # The sample holds this many of the k best on average, give or take the square root.
    expected = k // SAMPLE_GAP
    spread = tl.sqrt(expected + 1.0).to(tl.int32)
    held = load_entries(entries, block_of(SAMPLES, THREADS))[0]
    return find_cut(held, entries, expected + 4 * spread + 4, spread, counters, THREADS)[0]


@triton.jit
def _load_runs(row, start, count):
    """Returns eight vectors: the scores at each place in runs of eight."""
    start, runs = tl.multiple_of(tl.minimum(start, (count - 1) // 8 * 8), 8), ()
    for half in tl.static_range(2):
        scores = tl.load(row + start[:, None] + (4 * half + tl.arange(0, 4))[None, :])
        even, odd = scores.reshape(start.numel, 2, 2).split()
        runs += (even.split()[0], odd.split()[0], even.split()[1], odd.split()[1])
    return runs


@triton.jit
def _list_part(row, most, count, parts, k, candidates, room, counters, THREADS: tl.constexpr):
    """Lists the candidates in this program's part, if they fit, and returns their number."""
    CHUNK: tl.constexpr = 32 * THREADS
    length = ceil_div(count, CHUNK * parts) * CHUNK
    begin, found, starts = tl.program_id(1) * length, 0, tl.arange(0, CHUNK // 8) * 8
    end = tl.minimum(begin + length, count)
    upcoming = _load_runs(row, begin + starts, end)
    floor = _floor(row + most, count, k, counters, THREADS)
    for first in range(begin, end, CHUNK):
        runs, start = upcoming, first + starts
        upcoming = _load_runs(row, start + CHUNK, end)
        floors = tl.where(start < end, floor, float("nan"))
        reach = tl.zeros(start.shape, tl.float32)  # floats take fewer instructions
        for i in tl.static_range(8):
            reach += tl.where(runs[i] >= floors, 1.0, 0.0)
        in_run = reach.to(tl.int32)
        at = entry_at(candidates, found + tl.cumsum(in_run, 0) - in_run)
        found += tl.sum(in_run, 0)
        if found <= room:
            for i in tl.static_range(8):
                at = append_reaching(at, runs[i], start + i, floors)
    return found


@triton.jit
def _join_parts(counts, lists, joined, room):
    """Moves all parts' candidates into one list, if they fit, and returns their number.

    `joined` may be the first part's list: the others' entries lie past its room.
    """
    ends, found = (), 0
    for part in tl.static_range(MOST_PARTS):
        found += tl.load(counts + part, part < tl.num_programs(1), 0)
        ends += (found,)
    for first in range(0, tl.where(found <= room, found, 0), STEP):
        place = first + tl.arange(0, STEP)
        index = place
        for part in tl.static_range(1, MOST_PARTS):
            start = ends[part - 1]
            index = tl.where(place >= start, place + (part * room - start), index)
        copy_candidates(lists, index, joined, place, place < found)
    tl.debug_barrier()
    return found


@triton.jit
def top_keys(
    space, extents, most, room, requests, k, positions, scores,
    THREADS: tl.constexpr, PTX: tl.constexpr, SHARED_ROOM: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Each row of `space` holds `most` scores, their sample, the parts' counts, and their lists.

    Each of a row's programs lists the candidates in one part. The last to finish does the rest.
    Unless `SHARED_ROOM` is 0, it equals `room`, and a program works on a list in shared memory.
    """
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, extent = space.base + token * space.strides[0], extents + 3 * token
    counts = (row + most + most // SAMPLE_GAP).to(tl.pointer_type(tl.int32))
    lists = (counts + MOST_PARTS).to(tl.pointer_type(tl.int64))
    counters = shared_array(COUNTERS) if PTX else None
    own = shared_array(2 * SHARED_ROOM) if SHARED_ROOM else lists + part * room
    joined = own if SHARED_ROOM else lists
    if EARLY:
        wait_for_previous_kernel()
    count, first_key = clamp(tl.load(extent), 0, most), tl.load(extent + 1)
    listed, last, found = count > tl.maximum(STEP, 2 * k), part == 0, count
    parts = tl.where(count > SHORT_ROW, tl.num_programs(1), 1)
    if listed & (part < parts):
        found = _list_part(row, most, count, parts, k, own, room, counters, THREADS)
        tl.debug_barrier()
        if parts > 1:
            if SHARED_ROOM:
                for first in range(0, tl.where(found <= room, found, 0), 4 * THREADS):
                    place = first + tl.arange(0, 4 * THREADS)
                    copy_candidates(own, place, lists + part * room, place, place < found)
            tl.store(counts + part, found)
            tl.debug_barrier()
            last = tl.atomic_add(extent + 2, 1) == parts - 1
            if last:
                found = _join_parts(counts, lists, joined, room)
    if last:
        listed &= (found >= k) & (found <= room)
        entries = Entries(row, tl.where(listed, found, count), listed, joined, None)
        best = positions + token * k, scores + token * k
        _write_best(entries, k, requests, first_key, best, counters, THREADS)


@triton.jit
def top_candidates(
    given_positions, given_scores, count, k, positions, scores,
    THREADS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    token, counters = tl.program_id(0).to(tl.int64), shared_array(COUNTERS) if PTX else None
    first, best = token * count, (positions + token * k, scores + token * k)
    entries = Entries(given_scores + first, count, None, None, given_positions + first)
    _write_best(entries, k, None, 0, best, counters, THREADS)
