"""Finding the rows of a piece's tiles, for kernels that copy each from its own address.

A list is read two tiles ahead and the block table one tile ahead, so no copy waits for either.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.requests import clamp
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.selected_work import keys_at, likely_request, load_positions
from funcmla.kernels.hopper.copies import prefetch_integers
from funcmla.kernels.hopper.decode_loader import KEYS
from funcmla.kernels.hopper.layouts import each_row

BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Source(NamedTuple):
    pages: Any
    requests: Any
    table: Any
    piece: Any
    owner: Any


class Ahead(NamedTuple):
    """The next tile's keys, which are -1 where there is none, their pages, and the tile after's."""

    key: Any
    page: Any
    wanted: Any


@gluon.jit
def wanted_at(requests, piece, at):
    """Returns a tile's positions from the selection, or else its keys. -1 stands for none."""
    key = at + gl.arange(0, KEYS, BY_THREAD)
    if requests.selected is not None:
        return load_positions(requests, piece, key)
    else:
        stop = gl.minimum(piece.first_key + piece.tiles * KEYS, piece.sight.key_to)
        return gl.where((key >= piece.sight.key_from) & (key < stop), key, -1)


@gluon.jit
def _table_row(table, request):
    return table.entries + (table.first_row + request).to(gl.int64) * table.stride


@gluon.jit
def prefetch_lookups(requests, table, piece, PAGE: gl.constexpr):
    """Lets a selection's list and its row of the block table travel at the same time."""
    row = _table_row(table, likely_request(requests, piece.request))
    prefetch_integers(row, table.capacity // PAGE)
    positions = requests.selected.positions + piece.request.to(gl.int64) * requests.selected.stride
    prefetch_integers(positions + piece.first_key, piece.sight.key_to - piece.first_key)


@gluon.jit
def look_up(source, wanted, after, PAGE: gl.constexpr):
    _, requests, table, _, owner = source
    key = wanted if requests.selected is None else keys_at(requests, owner.sight, wanted)
    row = _table_row(table, owner.request)
    return Ahead(key, gl.load(row + key.to(gl.uint32) // PAGE, key >= 0, 0), after)


@gluon.jit
def advance(source, ahead, at, PAGE: gl.constexpr):
    """Returns the slots of the tile at `at`, or -1, and starts the reads for the next two."""
    page = clamp(ahead.page, 0, source.table.pages - 1)
    slot = gl.where(ahead.key >= 0, page * PAGE + ahead.key % PAGE, -1)
    after = wanted_at(source.requests, source.piece, at + 2 * KEYS)
    return slot, look_up(source, ahead.wanted, after, PAGE)


@gluon.jit
def place(slot, PAGE: gl.constexpr):
    """Returns the page and the row. A skipped entry gets the first, which is then not read."""
    slot = gl.maximum(slot, 0).to(gl.uint32)
    return slot // PAGE, slot % PAGE


@gluon.jit
def rows_at(pages, slot, layout: gl.constexpr, PAGE: gl.constexpr):
    slot = gl.convert_layout(slot, each_row(layout))
    page, row = place(slot, PAGE)
    return pages.base + offsets(pages, page, row), slot >= 0
