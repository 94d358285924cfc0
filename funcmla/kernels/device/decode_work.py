"""Dividing decode evenly over the cores, from lengths on the device.

An item is one request's keys against `lanes` blocks of its query rows. Items are laid end to end,
each as long as its key tiles plus a start-up cost, and that line is cut into equal shares. A
program walks its share a piece at a time. It writes a whole item straight to the output; at most
two of its pieces are parts of items, and those go to its two slots for `combine` to merge.
The grid's second axis is the share.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.requests import (
    ceil_div,
    load_start,
    query_range,
    sight_in_table,
    visible_keys,
)
from funcmla.kernels.device.segments import at_unit, first_unit_slot, from_both_ends, unit_for

START_UP = tl.constexpr(2)  # in tiles: loading an item's queries and storing its result
SPLITTING = tl.constexpr(8)  # in tiles: what partial results and their merging cost a call


class Walk(NamedTuple):
    """The item that begins at `at` on the line, and the length of every share and of the line."""

    at: Any
    request: Any
    group: Any
    lane: Any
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
    return split.space.base.to(tl.pointer_type(tl.int32)) + (4 if split.tree is None else 8) * slot


@triton.jit
def slot_lses(split):
    """Returns a pointer to the partial results' LSEs, which are `[slots, split.rows]`."""
    return split.space.base + 8 * split.lanes * tl.num_programs(1)


@triton.jit
def slot_scales(split, half):
    """Returns a pointer to what multiplies half of the columns of narrow sums, like the LSEs."""
    return slot_lses(split) + (half + 1) * (2 * split.lanes * tl.num_programs(1) * split.rows)


@triton.jit
def slot_sums(split, NARROW: tl.constexpr = False):
    """Returns a pointer to the partial outputs, which are `[slots, split.rows, latent]`.

    They begin at a multiple of 128 bytes.
    """
    sums = split.space.base + tl.num_programs(1) * split.lanes * (3 * split.rows // 16 + 1) * 32
    return sums.to(tl.pointer_type(tl.float16 if NARROW else tl.float32))


@triton.jit
def shuffled(values, GROUPS: tl.constexpr = 2):
    """Returns rows as narrow sums are stored, or with `GROUPS=8` as they were before.

    Pairs of columns that lie 16 apart are adjacent there, as a Hopper thread holds them.
    """
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    pairs = values.reshape(ROWS, WIDTH // 32, GROUPS, 16 // GROUPS, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(ROWS, WIDTH)


@triton.jit
def unshuffled_column(stored):
    return (stored & -31) | (stored & 28) >> 1 | (stored & 2) << 3


@triton.jit
def first_slot(split, lane):
    return 2 * (tl.program_id(1) * split.lanes + lane)


@triton.jit
def clear_records(split, lane):
    tl.store(_record(split, first_slot(split, lane)) + 3, 0)
    tl.store(_record(split, first_slot(split, lane) + 1) + 3, 0)


@triton.jit
def _sizes(requests, request, table, split, ROWS: tl.constexpr, KEYS: tl.constexpr):
    _, _, _, groups, tiles = _measure(requests, request, table, split, ROWS, KEYS)
    return groups.to(split.line_limit.dtype), tl.where(groups > 0, tiles, 0)


@triton.jit
def _cut(items, tiles, longest):
    """Returns the lengths in tiles of a share, the line, and a padded item (0 if unpadded)."""
    parts, total = tl.num_programs(1), tiles + items * START_UP
    share = tl.maximum(ceil_div(total, parts), 1)
    # Items of about one length are cheaper to pad, so that no share straddles two of them.
    cuts, in_turn = tl.maximum(parts // tl.maximum(items, 1), 1), ceil_div(items, parts)
    each = ceil_div(longest, cuts)
    allowed = share + tl.where(cuts == 1, SPLITTING, START_UP)
    pad = (items > 0) & (in_turn * (each + START_UP) <= allowed)
    return (
        tl.where(pad, in_turn * each, share),
        tl.where(pad, items * each * cuts, total),
        tl.where(pad, each * cuts, 0),
    )


@triton.jit
def search_line(groups, spans, probes, at, begin):
    """Lays some requests end to end from `at`, and finds the one in which `begin` falls.

    Returns how many end by `begin`, where the last of those ends, and the next one's item length.
    """
    ends = at + tl.cumsum(groups * spans, 0)
    passed = tl.sum((ends <= begin).to(tl.int32), 0)
    span = tl.max(tl.where(probes == passed, spans, 1), 0)
    return passed, tl.max(tl.where(ends <= begin, ends, at), 0), span


@triton.jit
def _find_start(requests, table, split, lane, probes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Finds the item in which this program's share begins. `probes` is an arange.

    Every call waits for this before it reads a key, so a small batch is measured only once.
    """
    STEP: tl.constexpr = probes.shape[0]
    padding_from = load_start(requests.query_start, requests.size, requests.size, requests.tokens)
    groups, tiles = _sizes(requests, probes, table, split, ROWS, KEYS)
    count = requests.size + (padding_from < requests.tokens).to(tl.int32)
    items, total, longest = tl.sum(groups, 0), tl.sum(groups * tiles, 0), tl.max(tiles, 0)
    for first in range(STEP, count, STEP):
        more, lengths = _sizes(requests, first + probes, table, split, ROWS, KEYS)
        items, total = items + tl.sum(more, 0), total + tl.sum(more * lengths, 0)
        longest = tl.maximum(longest, tl.max(lengths, 0))
    share, total, padded = _cut(items, total, longest)
    begin = tl.program_id(1) * share
    request, at, span = search_line(groups, _span(tiles, padded), probes, share * 0, begin)
    searched = request * 0 + STEP
    while (request == searched) & (searched < count):
        groups, tiles = _sizes(requests, searched + probes, table, split, ROWS, KEYS)
        passed, at, span = search_line(groups, _span(tiles, padded), probes, at, begin)
        request, searched = request + passed, searched + STEP
    group = (begin - at) // span
    clear_records(split, lane)
    return Walk(at + group * span, request, group.to(tl.int32), lane, share, total, padded)


@triton.jit
def begin_walk(requests, table, split, lane, probes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    if requests.any_keys is None or tl.load(requests.any_keys) != 0:
        walk = _find_start(requests, table, split, lane, probes, ROWS, KEYS)
    else:
        clear_records(split, lane)
        zero = split.line_limit * 0
        walk = Walk(zero, lane * 0, lane * 0, lane, zero, zero, zero)
    return walk


@triton.jit
def walking(walk, requests):
    end = tl.minimum((tl.program_id(1) + 1) * walk.share, walk.total)
    return (walk.at < end) & (walk.request <= requests.size)


@triton.jit
def _store_record(split, slot, fields):
    for i in tl.static_range(len(fields)):
        tl.store(_record(split, slot) + i, fields[i])


@triton.jit
def _cut_at_units(walk, requests, split, item, tile_zero, KEYS: tl.constexpr):
    """Returns the piece of an item that holds the units which begin in this share.

    Its slot is its first unit's. A split item is recorded here, as a share may hold none of it.
    """
    part, unit, sight = tl.program_id(1), unit_for(split.tree, walk.share), item.sight
    seen = visible_keys(requests, sight, (item.first_row + item.rows - 1) // requests.heads)
    first = sight.key_from // KEYS
    stop = tl.maximum(ceil_div(seen, KEYS), first + 1)
    begin = part * walk.share - tile_zero + first
    low, high = at_unit(begin, first, stop, unit), at_unit(begin + walk.share, first, stop, unit)
    count, slot = tl.where(item.rows > 0, high - low, 0), low * 0 - 1
    if (item.rows > 0) & (count < stop - first):
        first_unit, last_unit = first >> unit, stop - 1 >> unit
        first_part = (tile_zero // walk.share).to(tl.int32)
        last_at = tile_zero + tl.maximum((last_unit << unit) - first, 0)
        parts = (last_at // walk.share).to(tl.int32) - first_part + 1
        slot = first_unit_slot(split, walk.lane, tile_zero, first_part, unit)
        if (parts > 1) & (part >= first_part) & (part < first_part + parts):
            fields = item.first_row, item.rows, first_part, parts, slot, first_unit, last_unit
            own = first_slot(split, walk.lane) + (part == first_part).to(tl.int32)
            _store_record(split, own, fields)
        slot += (low >> unit) - first_unit
    return Piece(item.request, item.first_row, item.rows, low * KEYS, count, slot, sight)


@triton.jit
def next_piece(walk, requests, table, split, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Returns the part of the walk's item in this share, the item's extent, and the next walk.

    The extent is where the item's first and last tiles lie on the line.
    """
    start, stop, sight, groups, tiles = _measure(requests, walk.request, table, split, ROWS, KEYS)
    group = walk.group if split.tree is None else from_both_ends(walk.group, groups)
    first_row = start * requests.heads + (group * split.lanes + walk.lane) * ROWS
    rows = tl.minimum(stop * requests.heads - first_row, ROWS)

    tile_zero = walk.at + tl.where(walk.padded > 0, 0, START_UP)
    begin = tl.program_id(1) * walk.share - tile_zero
    first_tile = tl.maximum(begin, 0).to(tl.int32)
    last_tile = tl.minimum(begin + walk.share, tiles).to(tl.int32)
    count = tl.where(rows > 0, tl.maximum(last_tile - first_tile, 0), 0)
    slot = first_slot(split, walk.lane) + (first_tile == 0).to(tl.int32)
    slot = tl.where(count == tiles, -1, slot)

    first_key = (sight.key_from // KEYS + first_tile) * KEYS
    piece = Piece(walk.request, first_row, rows, first_key, count, slot, sight)
    if split.tree is not None:
        piece = _cut_at_units(walk, requests, split, piece, tile_zero, KEYS)
    more = walk.group + 1 < groups
    at = walk.at + tl.where(groups > 0, _span(tiles, walk.padded), 0)
    request, group = walk.request + tl.where(more, 0, 1), tl.where(more, walk.group + 1, 0)
    after = Walk(at, request, group, walk.lane, walk.share, walk.total, walk.padded)
    return piece, (tile_zero, tile_zero + tiles - 1), after


@triton.jit
def write_record(split, walk, piece, extent):
    """Records a partial piece for `combine`, and ignores a whole item. `piece` must have tiles."""
    if split.tree is None and piece.slot >= 0:
        first_part, last_part = extent[0] // walk.share, extent[1] // walk.share
        parts = first_part.to(tl.int32), (last_part - first_part + 1).to(tl.int32)
        _store_record(split, piece.slot, (piece.first_row, piece.rows) + parts)


@triton.jit
def read_record(split, slot):
    """Returns a slot's first row and row count, and its item's first share and piece count.

    The piece count is 0 if the slot is unused.
    """
    record = _record(split, slot)
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def read_units(split, slot):
    """Returns what `read_record` does, and the item's first slot, first unit and last unit."""
    more = _record(split, slot) + 4
    return read_record(split, slot) + (tl.load(more), tl.load(more + 1), tl.load(more + 2))


@triton.jit
def slot_of_piece(split, first_part, lane, piece):
    """Returns the slot that holds the `piece`-th piece of an item that begins in `first_part`.

    An item's first piece ends its program's share, and each later one begins a share.
    """
    return 2 * ((first_part + piece) * split.lanes + lane) + tl.where(piece == 0, 1, 0)
