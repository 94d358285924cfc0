"""Ordering and cutting the requests of a prefill call, from lengths on the device.

Jobs go longest first, so that the short ones fill the cores at the end. Several limits on a part's
keys are tried side by side, and the one that should end soonest is kept. Times count keys.
"""

import triton
import triton.language as tl

from funcmla.kernels import prefill_parts
from funcmla.kernels.device.dependent_launch import let_next_kernel_start
from funcmla.kernels.device.requests import MAX_LENGTH, ceil_div, clamp, load_start
from funcmla.kernels.device.schedule import (
    COLUMNS,
    COUNTER,
    FIRST_JOB,
    FIRST_TOKEN,
    PARTS,
    PAST_JOBS,
    PAST_TOKENS,
    TOTAL,
)

START_UP, SATURATING = tl.constexpr(prefill_parts.START_UP), tl.constexpr(prefill_parts.SATURATING)
MERGING, EACH_STATE = tl.constexpr(prefill_parts.MERGING), tl.constexpr(prefill_parts.EACH_STATE)
TRIALS = tl.constexpr(16)
# The limits span three octaves, up from this much of a core's share of the work. So cutting adds
# fewer than `MOST_WAVES` jobs a core, for which the grid has room.
LEAST_LIMIT = tl.constexpr(1.125 / prefill_parts.MOST_WAVES)


@triton.jit
def _range(starts, request, size, end):
    start = load_start(starts, request, size, end).to(tl.int32)
    return start, tl.maximum(load_start(starts, request + 1, size, end).to(tl.int32), start)


@triton.jit
def _longest_first(request, size, jobs, time, cores):
    """Returns how many jobs are begun once each request's are, and about when the last one ends."""
    begun, work = tl.zeros_like(jobs), tl.zeros(jobs.shape, tl.float32)
    for other in range(size + 1):
        its_jobs = tl.sum(tl.where(request == other, jobs, 0), 1)[:, None]
        its_time = tl.sum(tl.where(request == other, time, 0), 1)[:, None]
        ahead = tl.where((its_time > time) | (its_time == time) & (other <= request), its_jobs, 0)
        begun, work = begun + ahead, work + ahead * its_time.to(tl.float32)
    idle = (ceil_div(begun, cores) * cores - begun).to(tl.float32)
    end = tl.where(begun > cores, (work + idle * time) / cores, time.to(tl.float32))
    return begun, tl.max(tl.where(jobs > 0, end, 0.0), 1)


@triton.jit
def schedule_blocks(
    schedule, query_start, key_start, size, tokens, heads, keys, most_parts, rows, cores,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Writes the table that `device/schedule.py` reads. Its tensors are `[trial, request]`."""
    if EARLY:
        let_next_kernel_start()
    tl.store(schedule + COUNTER, 0)
    request, trial = tl.arange(0, COLUMNS)[None, :], tl.arange(0, TRIALS)[:, None]
    start, stop = _range(query_start, request, size, tokens)
    key_from, key_to = _range(key_start, request, size, keys)
    length = tl.where(request < size, tl.minimum(key_to - key_from, MAX_LENGTH), 0)
    blocks = ceil_div(stop - start, rows) * heads
    share = tl.sum(blocks * length.to(tl.float32)) / cores
    limit = LEAST_LIMIT * share * tl.exp2(3 - trial * (3 / (TRIALS - 1)))
    limit = clamp(limit, START_UP, MAX_LENGTH).to(tl.int32)
    parts = clamp(ceil_div(length, limit), 1, most_parts)
    jobs, time = blocks * parts, ceil_div(length, parts) + START_UP
    begun, attending = _longest_first(request, size, jobs, time, cores)
    reading = tl.sum(length.to(tl.float32)) * heads / (SATURATING * cores)
    states = tl.sum(tl.where(parts > 1, (stop - start) * parts, 0), 1) * heads / rows
    merging = tl.where(states > 0, MERGING + EACH_STATE * states, 0.0)
    best = trial == tl.argmin(tl.maximum(attending, reading) + merging, 0)
    column = schedule + request + 0 * trial
    tl.store(column + FIRST_JOB, begun - jobs, best)
    tl.store(column + PAST_JOBS, begun, best)
    tl.store(column + PARTS, parts, best)
    tl.store(schedule + FIRST_TOKEN + request, start)
    tl.store(schedule + PAST_TOKENS + request, stop)
    tl.store(schedule + TOTAL + 0 * trial, tl.max(begun, 1)[:, None], best)
