"""Reading the table in which `schedule_blocks` orders and cuts the requests of a prefill call.

A job is one part of the keys of one block of queries, for one head. The table has a column for each
request and one for the padding. Its first row holds the counter of jobs drawn, and their total.
"""

import triton
import triton.language as tl

from funcmla.kernels.prefill_parts import MOST_SCHEDULED

COLUMNS = tl.constexpr(MOST_SCHEDULED + 1)
COUNTER, TOTAL = tl.constexpr(0), tl.constexpr(1)
FIRST_JOB, PAST_JOBS, FIRST_TOKEN, PAST_TOKENS, PARTS, SIZE = (
    tl.constexpr(row * COLUMNS.value) for row in range(1, 7)
)


@triton.jit
def count_of_jobs(schedule, probes):
    """Returns the total. It reads a word of every 32 bytes, to bring the whole table into L1."""
    words = tl.load(schedule + TOTAL + 8 * probes, 8 * probes < SIZE, 0)
    return tl.max(tl.where(probes == 0, words, 0), 0)


@triton.jit
def scheduled_job(schedule, requests, number, probes, idle_slot, ROWS: tl.constexpr):
    """Returns the slot, head and part of the `number`-th job, and its request's count of parts.

    Blocks that read the same keys are adjacent. `probes` is an arange as long as a row, or longer.
    """
    first = tl.load(schedule + FIRST_JOB + probes, probes < COLUMNS, 0)
    past = tl.load(schedule + PAST_JOBS + probes, probes < COLUMNS, 0)
    request = tl.max(tl.where((first <= number) & (number < past), probes, -1), 0)
    column = schedule + tl.maximum(request, 0)
    start, rest = tl.load(column + FIRST_TOKEN), number - tl.load(column + FIRST_JOB)
    last = tl.maximum(tl.load(column + PAST_TOKENS) - start - 1, 0) // ROWS
    slot = tl.where(request < 0, idle_slot, start // ROWS + request + last - rest % (last + 1))
    rest //= last + 1
    return slot, rest % requests.heads, rest // requests.heads, tl.load(column + PARTS)


@triton.jit
def parts_of_tokens(schedule, token):
    column = schedule + tl.arange(0, COLUMNS)[None, :]
    start, stop = tl.load(column + FIRST_TOKEN), tl.load(column + PAST_TOKENS)
    holds = (start <= token[:, None]) & (token[:, None] < stop)
    return tl.max(tl.where(holds, tl.load(column + PARTS), 1), 1)
