"""Dividing the indexer's scoring evenly over the programs, from lengths on the device.

As in `decode_work`, items are laid end to end, and that line is cut into equal shares. An item is
one block of a request's tokens, and is as long as the key tiles that the request's last token sees.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import search_line
from funcmla.kernels.device.requests import (
    MAX_LENGTH,
    ceil_div,
    clamp,
    query_range,
    sight_in_table,
    visible_keys,
)

SAMPLE_GAP = tl.constexpr(32)  # one score in so many is written twice, for top-k to sample


class Span(NamedTuple):
    """A request's tokens in the window, the first key to score, and its items' number and tiles."""

    first: Any
    stop: Any
    sight: Any
    low: Any
    blocks: Any
    tiles: Any


@triton.jit
def key_count(requests, window, span_sight, low, token):
    return clamp(visible_keys(requests, span_sight, token) - low, 0, window[3])


@triton.jit
def measure(requests, request, table, window, BLOCK: tl.constexpr, KEYS: tl.constexpr):
    """`window` is tokens from and to, and of the keys in range, how many to skip and to take."""
    token_from, token_to, skipped, _ = window
    start, last = query_range(requests, request)
    sight = sight_in_table(requests, request, last, table.capacity)
    first, stop = clamp(start, token_from, token_to), clamp(last, token_from, token_to)
    low = clamp(sight.key_from, 0, MAX_LENGTH - skipped) + skipped
    keys = low % KEYS + key_count(requests, window, sight, low, stop - 1)
    # An item without keys takes one tile, so that some program writes its extents.
    tiles = tl.maximum(ceil_div(keys, KEYS), 1)
    return Span(first, stop, sight, low, ceil_div(stop - first, BLOCK), tiles)


@triton.jit
def find_share(requests, table, window, probes, BLOCK: tl.constexpr, KEYS: tl.constexpr):
    """Returns the request in which this program's share begins, how far in, and its tiles."""
    STEP: tl.constexpr = probes.shape[0]
    span = measure(requests, probes, table, window, BLOCK, KEYS)
    blocks, tiles = span.blocks, span.tiles
    total = tl.sum(blocks * tiles, 0)
    for first in range(STEP, requests.size + 1, STEP):
        more = measure(requests, first + probes, table, window, BLOCK, KEYS)
        total += tl.sum(more.blocks * more.tiles, 0)
    share = ceil_div(total, tl.num_programs(0))
    begin = tl.program_id(0) * share
    request, at, _ = search_line(blocks, tiles, probes, 0, begin)
    searched = request * 0 + STEP
    while (request == searched) & (searched <= requests.size):
        more = measure(requests, searched + probes, table, window, BLOCK, KEYS)
        passed, at, _ = search_line(more.blocks, more.tiles, probes, at, begin)
        request, searched = request + passed, searched + STEP
    return request, begin - at, tl.minimum(share, total - begin)
