"""Dividing decode evenly over the cores, from lengths on the device.

An item is one request's keys against `lanes` blocks of its query rows. Items are laid end to end,
each as long as its key tiles plus a start-up cost, and that line is cut into equal shares. A program
walks its share a piece at a time. It writes a whole item straight to the output; at most two of its
pieces are parts of items, and those go to its two slots for `combine` to merge.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.requests import ceil_div, query_range, sight_in_table

START_UP = tl.constexpr(2)  # in tiles: loading an item's queries and storing its result


class Walk(NamedTuple):
    """The item that begins at `at` on the line, and the length of every share and of the line."""

    at: Any
    request: Any
    group: Any
    share: Any
    total: Any


class Piece(NamedTuple):
    """A row is token × heads + head. `tiles` is 0 if there is nothing to do."""

    request: Any
    first_row: Any
    rows: Any
    first_key: Any
    tiles: Any
    slot: Any  # -1: a whole item
    sight: Any


@triton.jit
def _measure(requests, request, table, split, ROWS: tl.constexpr, KEYS: tl.constexpr):
    start, stop = query_range(requests, request)
    sight = sight_in_table(requests, request, stop, table.capacity)
    groups = ceil_div((stop - start) * requests.heads, split.lanes * ROWS)
    # An item without keys takes one hidden tile, so that its empty state is written like any other.
    tiles = tl.maximum(ceil_div(sight.key_to, KEYS) - sight.key_from // KEYS, 1)
    return start, stop, sight, groups, tiles


@triton.jit
def _costs(requests, request, table, split, ROWS: tl.constexpr, KEYS: tl.constexpr):
    _, _, _, groups, tiles = _measure(requests, request, table, split, ROWS, KEYS)
    return groups.to(tl.int64) * (tiles + START_UP)


@triton.jit
def _record(split, slot):
    return split.records + 4 * slot


@triton.jit
def begin_walk(requests, table, split, probes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Finds the item in which this program's share begins. `probes` is an arange."""
    program = tl.program_id(0)
    tl.store(_record(split, 2 * program) + 3, 0)
    tl.store(_record(split, 2 * program + 1) + 3, 0)
    zero = (program * 0).to(tl.int64)
    total = zero
    for first in range(0, requests.size + 1, probes.shape[0]):
        total += tl.sum(_costs(requests, first + probes, table, split, ROWS, KEYS), 0)
    share = tl.maximum(ceil_div(total, split.parts), 1)
    begin = program // split.lanes * share
    request, at, passed, first = program * 0, zero, zero, program * 0
    while (passed <= begin) & (first <= requests.size):
        costs = _costs(requests, first + probes, table, split, ROWS, KEYS)
        ends = passed + tl.cumsum(costs, 0)
        request += tl.sum((ends <= begin).to(tl.int32), 0)
        at = tl.maximum(at, tl.max(tl.where(ends <= begin, ends, 0), 0))
        passed, first = tl.max(ends, 0), first + probes.shape[0]
    _, _, _, _, tiles = _measure(requests, request, table, split, ROWS, KEYS)
    group = (begin - at) // (tiles + START_UP)
    return Walk(at + group * (tiles + START_UP), request, group.to(tl.int32), share, total)


@triton.jit
def walking(walk, requests, split):
    end = tl.minimum((tl.program_id(0) // split.lanes + 1) * walk.share, walk.total)
    return (walk.at < end) & (walk.request <= requests.size)


@triton.jit
def next_piece(walk, requests, table, split, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """The part of the walk's item that lies in this program's share, and the walk after it."""
    program = tl.program_id(0)
    start, stop, sight, groups, tiles = _measure(requests, walk.request, table, split, ROWS, KEYS)
    first_row = start * requests.heads + (walk.group * split.lanes + program % split.lanes) * ROWS
    rows = tl.minimum(stop * requests.heads - first_row, ROWS)

    tile_zero = walk.at + START_UP
    begin = program // split.lanes * walk.share - tile_zero
    first_tile = tl.maximum(begin, 0).to(tl.int32)
    last_tile = tl.minimum(begin + walk.share, tiles).to(tl.int32)
    count = tl.where(rows > 0, tl.maximum(last_tile - first_tile, 0), 0)
    slot = tl.where(count == tiles, -1, 2 * program + (first_tile == 0).to(tl.int32))
    if (count > 0) & (slot >= 0):
        first_part = tile_zero // walk.share
        pieces = (tile_zero + tiles - 1) // walk.share - first_part + 1
        tl.store(_record(split, slot), first_row)
        tl.store(_record(split, slot) + 1, rows)
        tl.store(_record(split, slot) + 2, first_part.to(tl.int32))
        tl.store(_record(split, slot) + 3, pieces.to(tl.int32))

    first_key = (sight.key_from // KEYS + first_tile) * KEYS
    piece = Piece(walk.request, first_row, rows, first_key, count, slot, sight)
    more = walk.group + 1 < groups
    at = walk.at + tl.where(groups > 0, tiles + START_UP, 0)
    request, group = walk.request + tl.where(more, 0, 1), tl.where(more, walk.group + 1, 0)
    return piece, Walk(at, request, group, walk.share, walk.total)


@triton.jit
def read_record(split, slot):
    """A slot's first row and row count, and its item's first part and count of pieces (0: unused)."""
    record = _record(split, slot)
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def slot_of_piece(split, first_part, lane, piece):
    """An item's first piece ends its program's share, and each later one begins a share."""
    return 2 * ((first_part + piece) * split.lanes + lane) + (piece == 0).to(tl.int32)
