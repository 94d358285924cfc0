"""Dividing decode evenly over the cores, from lengths on the device.

An item is one request's keys against `lanes` blocks of its query rows. Items are laid end to end,
each as long as its key tiles plus a start-up cost, and that line is cut into equal shares. A
program walks its share a piece at a time. It writes a whole item straight to the output; at most
two of its pieces are parts of items, and those go to its two slots for `combine` to merge.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.requests import ceil_div, query_range, sight_in_table

START_UP = tl.constexpr(2)  # in tiles: loading an item's queries and storing its result
SPLITTING = tl.constexpr(6)  # in tiles: what partial results and their merging cost a call


class Walk(NamedTuple):
    """The item that begins at `at` on the line, and the length of every share and of the line."""

    at: Any
    request: Any
    group: Any
    share: Any
    total: Any
    padded: Any  # if not 0, every item is this long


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
def _span(tiles, padded):
    return tl.where(padded > 0, padded, tiles + START_UP)


@triton.jit
def _record(split, slot):
    return split.records + 4 * slot


@triton.jit
def _cut(requests, table, split, probes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """The length of a share, of the line, and that to which every item is padded."""
    items, longest = tl.program_id(0) * 0, tl.program_id(0) * 0
    total = items.to(tl.int64)
    for first in range(0, requests.size + 1, probes.shape[0]):
        _, _, _, groups, tiles = _measure(requests, first + probes, table, split, ROWS, KEYS)
        total, items = total + tl.sum(groups.to(tl.int64) * tiles, 0), items + tl.sum(groups, 0)
        longest = tl.maximum(longest, tl.max(tl.where(groups > 0, tiles, 0), 0))
    total += items.to(tl.int64) * START_UP
    share = tl.maximum(ceil_div(total, split.parts), 1)
    # Items of about one length are cheaper to pad, so that no share straddles two of them.
    cuts = tl.maximum(split.parts // tl.maximum(items, 1), 1)
    in_turn = ceil_div(items, split.parts).to(tl.int64)
    aligned = in_turn * ceil_div(longest, cuts)
    pad = (items > 0) & (
        aligned + in_turn * START_UP <= share + tl.where(cuts == 1, SPLITTING, START_UP)
    )
    span = ceil_div(longest, cuts) * cuts
    return (
        tl.where(pad, aligned, share),
        tl.where(pad, items.to(tl.int64) * span, total),
        tl.where(pad, span, 0),
    )


@triton.jit
def begin_walk(requests, table, split, probes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Finds the item in which this program's share begins. `probes` is an arange."""
    program = tl.program_id(0)
    tl.store(_record(split, 2 * program) + 3, 0)
    tl.store(_record(split, 2 * program + 1) + 3, 0)
    share, total, padded = _cut(requests, table, split, probes, ROWS, KEYS)
    begin = program // split.lanes * share
    request, first, at = program * 0, program * 0, share * 0
    while (request == first) & (first <= requests.size):
        _, _, _, groups, tiles = _measure(requests, first + probes, table, split, ROWS, KEYS)
        costs = groups.to(tl.int64) * _span(tiles, padded)
        before = at + tl.cumsum(costs, 0) <= begin
        at += tl.sum(tl.where(before, costs, 0), 0)
        request += tl.sum(before.to(tl.int32), 0)
        first += probes.shape[0]
    _, _, _, _, tiles = _measure(requests, request, table, split, ROWS, KEYS)
    span = _span(tiles, padded)
    group = (begin - at) // span
    return Walk(at + group * span, request, group.to(tl.int32), share, total, padded)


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

    tile_zero = walk.at + tl.where(walk.padded > 0, 0, START_UP)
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
    at = walk.at + tl.where(groups > 0, _span(tiles, walk.padded), 0)
    request, group = walk.request + tl.where(more, 0, 1), tl.where(more, walk.group + 1, 0)
    return piece, Walk(at, request, group, walk.share, walk.total, walk.padded)


@triton.jit
def read_record(split, slot):
    """A slot's first row and rows, and its item's first part and pieces (0 if it is unused)."""
    record = _record(split, slot)
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def slot_of_piece(split, first_part, lane, piece):
    """An item's first piece ends its program's share, and each later one begins a share."""
    return 2 * ((first_part + piece) * split.lanes + lane) + tl.where(piece == 0, 1, 0)
