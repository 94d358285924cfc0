"""Dividing attention over selections, and finding the rows that a token's list names.

The line is as in `decode_work`, but an item is one token's list against `lanes` blocks of its
heads. All items are as long, so the host has cut the shares, and a program finds its own by
division. A piece's `request` is its token, and its keys are entries of the list.

A share that begins inside an item takes that piece last. All programs then go through their lists
in step, and as the indexer's lists ascend, they read the same keys at the same time, from the L2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import Piece, Walk, first_slot
from funcmla.kernels.device.requests import (
    Sight,
    ceil_div,
    global_position,
    load_start,
    local_len,
    query_range,
    sight_in_table,
    visible_keys,
)


class Owner(NamedTuple):
    """A token's request, and its `Sight` with `key_to` lowered to what that token sees."""

    request: Any
    sight: Any


@triton.jit
def begin_lists(split, lane):
    share, total, span, _ = split.even
    begin, zero = tl.program_id(1).to(split.line_limit.dtype) * share, lane * 0
    first_item = ceil_div(begin, span) * span
    at = tl.where(first_item < tl.minimum(begin + share, total), first_item, begin)
    return Walk(at, zero, zero, lane, share, total, span)


@triton.jit
def _rows_of(item, lane, split, block):
    """Returns an item's token, and the first and the number of one lane's rows."""
    heads = split.even[3]
    groups = ceil_div(heads, split.lanes * block)
    token, group = (item // groups).to(tl.int32), (item % groups).to(tl.int32)
    first_head = (group * split.lanes + lane) * block
    return token, token * heads + first_head, tl.minimum(heads - first_head, block)


@triton.jit
def list_record(split, lane, SECOND: tl.constexpr):
    """Returns what `read_record` would, for one of this program's slots. None is ever written."""
    share, total, span, _ = split.even
    begin = tl.program_id(1).to(split.line_limit.dtype) * share
    item = (begin + SECOND * (share - 1)) // span
    tile_zero = item * span
    _, first_row, rows = _rows_of(item, lane, split, split.rows)
    first_part = (tile_zero // share).to(tl.int32)
    pieces = ((tile_zero + span - 1) // share).to(tl.int32) - first_part + 1
    used = (tile_zero < total) & (rows > 0) & (pieces > 1) & ((tile_zero >= begin) == SECOND)
    return first_row, rows, first_part, tl.where(used, pieces, 0)


@triton.jit
def next_list(walk, requests, split, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Returns the part of the walk's item in this share, and the next walk."""
    k, item = requests.selected.k, walk.at // walk.padded
    tile_zero, tiles = item * walk.padded, ceil_div(k, KEYS)
    token, first_row, rows = _rows_of(item, walk.lane, split, ROWS)

    first_tile = (walk.at - tile_zero).to(tl.int32)
    end = (tl.program_id(1) + 1).to(walk.at.dtype) * walk.share
    last_tile = tl.minimum(end - tile_zero, tiles).to(tl.int32)
    count = tl.where(rows > 0, tl.maximum(last_tile - first_tile, 0), 0)
    slot = first_slot(split, walk.lane) + (first_tile == 0).to(tl.int32)
    slot = tl.where(count == tiles, -1, slot)

    entries = Sight(k * 0, k * 0, k * 0, tl.minimum(last_tile * KEYS, k))
    piece = Piece(token, first_row, rows, first_tile * KEYS, count, slot, entries)
    at, begin = tile_zero + walk.padded, end - walk.share
    at = tl.where((at >= tl.minimum(end, walk.total)) & (begin % walk.padded > 0), begin, at)
    at = tl.where(first_tile > 0, end, at)
    after = Walk(at, walk.request, walk.group, walk.lane, walk.share, walk.total, walk.padded)
    return piece, after


@triton.jit
def load_positions(requests, piece, entry):
    """Returns those entries of the piece's list, or -1 past the piece."""
    first = requests.selected.positions + piece.request.to(tl.int64) * requests.selected.stride
    return tl.load(first + entry, entry < piece.sight.key_to, -1)


@triton.jit
def tiles_in_use(requests, piece, probes, KEYS: tl.constexpr):
    """Returns the piece's tiles, less those at its end that list no key, as a short context leaves.

    `probes` is an arange. One tile is always kept, so that the empty state gets written.
    """
    stop, last = piece.sight.key_to, piece.first_key
    while stop > last + KEYS:
        entry = tl.maximum(stop - probes.shape[0] + probes, piece.first_key)
        last = tl.max(tl.where(load_positions(requests, piece, entry) >= 0, entry, last), 0)
        stop -= probes.shape[0]
    return (last - piece.first_key) // KEYS + 1


@triton.jit
def _search_requests(requests, token, probes):
    """Returns the last request that starts at or before a token. Padding's is `requests.size`."""
    request, span = token * 0, requests.size + 1
    while span > 1:
        step = ceil_div(span, probes.shape[0])
        tried = request + probes * step
        start = load_start(requests.query_start, tried, requests.size, requests.tokens)
        found = tl.max(tl.where((tried < request + span) & (start <= token), tried, request), 0)
        request, span = found, tl.minimum(step, request + span - found)
    return request


@triton.jit
def likely_request(requests, token):
    """Returns a token's request if all have as many tokens."""
    each = requests.size.to(tl.float32) / requests.tokens.to(tl.float32)
    return tl.minimum(((token.to(tl.float32) + 0.5) * each).to(tl.int32), requests.size - 1)


@triton.jit
def find_owner(requests, table, token, probes):
    """Every read of keys waits for this, so it tries a guess before it searches."""
    request = likely_request(requests, token)
    start, stop = query_range(requests, request)
    sight = sight_in_table(requests, request, stop, table.capacity)
    if (token < start) | (token >= stop):
        request = _search_requests(requests, token, probes)
        sight = sight_in_table(requests, request, query_range(requests, request)[1], table.capacity)
    limit = visible_keys(requests, sight, token)
    return Owner(request, Sight(sight.shift, sight.origin, sight.key_from, limit))


@triton.jit
def keys_at(requests, sight, positions):
    """Returns the keys at some positions, as the table numbers them, or -1 for those not seen."""
    local = local_len(requests, tl.maximum(positions, 0))
    key = local - sight.origin
    seen = (global_position(requests, local) == positions) & (key >= sight.key_from)
    return tl.where(seen & (key < sight.key_to), key, -1)
