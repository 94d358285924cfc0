"""Merging the pieces of the items that decode split over several programs.

Each of an item's n slots merges 1/n of its output, so the work is even for any lengths.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import read_record, slot_of_piece
from funcmla.kernels.device.requests import ceil_div
from funcmla.kernels.device.rows import store_rows, within
from funcmla.kernels.device.softmax import FLOOR, merge_pair

ELEMENTS = tl.constexpr(2048)


@triton.jit
def _my_share(split, record, count):
    """The run of an item's `count` units of work that falls to this program."""
    _, _, first_part, pieces = record
    each = ceil_div(count, pieces * tl.num_programs(1))
    piece = tl.program_id(0) // 2 // split.lanes - first_part
    first = (piece * tl.num_programs(1) + tl.program_id(1)) * each
    return first, tl.minimum(first + each, count)


@triton.jit
def _load_pieces(split, partial, record, piece, row, live, columns, LATENT: tl.constexpr):
    """Several rows of one piece, or one row of several."""
    _, _, first_part, pieces = record
    slot = slot_of_piece(split, first_part, tl.program_id(0) // 2 % split.lanes, piece)
    source, live = slot * split.rows + row, live & (piece < pieces)
    at = partial.base + source[:, None] * LATENT + columns[None, :]
    values = tl.load(at, within(live, columns, LATENT), 0.0)
    return values, tl.load(split.lse + source, live, -float("inf"))


@triton.jit
def _merge_few(split, partial, out, lse, record, LATENT: tl.constexpr, COLUMNS: tl.constexpr):
    """Whole rows, a piece after another."""
    STEP: tl.constexpr = max(ELEMENTS // COLUMNS, 1)
    first_row, rows, _, pieces = record
    first, stop = _my_share(split, record, rows)
    columns = tl.arange(0, COLUMNS)
    for at in range(first, stop, STEP):
        row = at + tl.arange(0, STEP)
        live = row < stop
        result, row_lse = _load_pieces(split, partial, record, at * 0, row, live, columns, LATENT)
        for piece in range(1, pieces):
            other = _load_pieces(split, partial, record, piece, row, live, columns, LATENT)
            result, row_lse = merge_pair(result, row_lse, other[0], other[1])
        store_rows(out.base, first_row + row, live, columns, result, LATENT)
        tl.store(lse + first_row + row, row_lse, live)


@triton.jit
def _merge_many(split, partial, out, lse, record, LATENT: tl.constexpr, PIECES: tl.constexpr):
    """A strip of one row's columns, `PIECES` at once."""
    STRIP: tl.constexpr = ELEMENTS // PIECES
    PER_ROW: tl.constexpr = (LATENT + STRIP - 1) // STRIP
    first_row, rows, _, pieces = record
    first, stop = _my_share(split, record, rows * PER_ROW)
    for strip in range(first, stop):
        row, columns = strip // PER_ROW, tl.arange(0, STRIP) + strip % PER_ROW * STRIP
        top, total, sums = tl.full([], FLOOR, tl.float32), 0.0, tl.zeros([STRIP], tl.float32)
        for at in range(0, pieces, PIECES):
            piece = at + tl.arange(0, PIECES)
            values, lses = _load_pieces(
                split, partial, record, piece, row, pieces > 0, columns, LATENT
            )
            new_top = tl.maximum(top, tl.max(lses, 0))
            weights, shrink = tl.exp(lses - new_top), tl.exp(top - new_top)
            top, total = new_top, total * shrink + tl.sum(weights, 0)
            sums = sums * shrink + tl.sum(values * weights[:, None], 0)
        result = (sums * tl.where(total == 0, 0.0, 1 / total)).to(out.base.dtype.element_ty)
        at_out = out.base + (first_row + row).to(tl.int64) * LATENT + columns
        tl.store(at_out, result, columns < LATENT)
        tl.store(lse + first_row + row, top + tl.log(total), strip % PER_ROW == 0)


@triton.jit
def combine(
    split, partial, out, lse, LATENT: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
    record = read_record(split, tl.program_id(0))
    pieces = record[3]
    if pieces > 32:
        _merge_many(split, partial, out, lse, record, LATENT, 64)
    elif pieces > 5:
        _merge_many(split, partial, out, lse, record, LATENT, 16)
    elif pieces > 0:
        _merge_few(split, partial, out, lse, record, LATENT, COLUMNS)
