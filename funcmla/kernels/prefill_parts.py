"""Into how many parts prefill cuts each block's keys, when its blocks alone would leave cores idle.

Times are counted in keys: one is what a core takes to attend a block of queries to one key.
Contexts that may differ in length are left to `schedule_blocks`, which sees the lengths.
"""

from math import ceil
from typing import NamedTuple

MOST_WAVES = 6  # of parts over the cores, which bounds the memory of the partial states
MOST_PARTS = 64
TILE = 128  # keys: a part is priced as a whole number of these
MOST_SCHEDULED = 31  # requests: with the padding, one for each thread of a warp
START_UP = 250  # loading a part's queries and storing its result
MERGING, EACH_STATE = 300, 3  # the kernel that merges, and each part's state that it reads
SATURATING = 0.75  # this share of the cores reads keys as fast as memory gives them
# Where only the device knows the lengths, the longest request is taken to be this many means long.
SKEW = 2.5


class Work(NamedTuple):
    requests: int
    tokens: int
    heads: int
    keys: int  # of all the requests
    longest: int  # the most keys of one request, or 0 if that is not known
    causal: bool


class Parts(NamedTuple):
    most: int
    least: int = 0  # keys to a part, so that a short request leaves some of its parts empty
    scheduled: int = 0  # 1 if the device orders the requests, and cuts each into up to `most`


def parts_for(work: Work, rows: int, cores: int) -> Parts:
    """Returns the parts that should end soonest, for blocks of `rows` queries."""
    requests = max(work.requests, 1)
    tokens, keys = -(-work.tokens // requests), work.keys / requests
    blocks = requests * -(-tokens // rows) * work.heads
    longest = work.longest or min(SKEW * keys, work.keys)
    mean = max(keys - tokens / 2, keys / 2) if work.causal else keys
    is_even, is_prompt = longest <= 1.1 * keys, mean < 0.75 * keys
    if not (is_even or is_prompt) and requests <= MOST_SCHEDULED and work.keys > 4 * START_UP:
        rows_in_all = max(work.tokens * work.heads, 1)
        most = min(most_rows(rows_in_all, cores) // rows_in_all, work.keys // START_UP)
        return Parts(max(most, 1), scheduled=1)
    if not 0 < 2 * blocks <= MOST_WAVES * cores or longest < 2 * TILE:
        return Parts(1)
    each_core = blocks * mean / cores
    reading = work.heads * work.keys / (SATURATING * cores)
    states = work.tokens * work.heads / rows

    def size(parts: int) -> int:
        return ceil(longest / parts / TILE) * TILE

    def time(parts: int) -> float:
        waves = -(-blocks * parts // cores)
        # With uneven lengths, some of a long part runs on after the other cores have ended.
        tail = longest / parts / (8 if is_prompt else 2)
        attending = waves * size(parts) * mean / longest if is_even else each_core + tail
        merging = 0 if parts == 1 else MERGING + EACH_STATE * states * parts
        doubt = 1 if is_even or parts == 1 else 1.1
        return doubt * (max(attending, size(parts), reading) + waves * START_UP + merging)

    filling = (waves * cores // blocks for waves in range(1, MOST_WAVES + 1))
    tried = (min(parts, MOST_PARTS) for parts in (*filling, cores // blocks * 3 // 4) if parts)
    choices = {ceil(longest / size(parts)) for parts in tried}
    count = min([1, *sorted(parts for parts in choices if parts > 1)], key=time)
    return Parts(count, 0 if is_even else int(each_core / 3))


def most_rows(rows: int, cores: int) -> int:
    """Returns the most rows that the partial states of a call with so many rows can have."""
    return min(rows * MOST_PARTS, MOST_WAVES * cores * 128)
