"""Merging the pieces of the items that decode split over several programs."""

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import read_record, slot_of_piece
from funcmla.kernels.device.requests import ceil_div
from funcmla.kernels.device.softmax import FLOOR

# Work is dealt out in strips: this many columns of one row.
STRIP = tl.constexpr(32)


@triton.jit
def _merge_strips(
    split, partial, out, lse, record, lane, first, stop,
    LATENT: tl.constexpr, ROWS: tl.constexpr, PIECES: tl.constexpr,
):  # fmt: skip
    first_row, _, first_part, pieces = record
    STRIPS: tl.constexpr = 64 // PIECES
    PER_ROW: tl.constexpr = (LATENT + STRIP - 1) // STRIP
    for at in range(first, stop, STRIPS):
        strip = at + tl.arange(0, STRIPS)
        row = strip // PER_ROW
        columns = (strip % PER_ROW * STRIP)[:, None] + tl.arange(0, STRIP)[None, :]
        top, total = tl.full([STRIPS], FLOOR, tl.float32), tl.zeros([STRIPS], tl.float32)
        sums = tl.zeros([STRIPS, STRIP], tl.float32)
        for first_piece in range(0, pieces, PIECES):
            piece = first_piece + tl.arange(0, PIECES)
            source = slot_of_piece(split, first_part, lane, piece)[:, None] * ROWS + row[None, :]
            live = (piece < pieces)[:, None] & (strip < stop)[None, :]
            piece_lse = tl.load(split.lse + source, live, -float("inf"))
            at_values = partial.base + source[:, :, None] * LATENT + columns[None, :, :]
            values = tl.load(at_values, live[:, :, None] & (columns < LATENT)[None, :, :], 0.0)
            new_top = tl.maximum(top, tl.max(piece_lse, 0))
            weights, shrink = tl.exp(piece_lse - new_top[None, :]), tl.exp(top - new_top)
            top, total = new_top, total * shrink + tl.sum(weights, 0)
            sums = sums * shrink[:, None] + tl.sum(values * weights[:, :, None], 0)
        result = sums * tl.where(total == 0, 0.0, 1 / total)[:, None]
        at_out = out.base + (first_row + row).to(tl.int64)[:, None] * LATENT + columns
        tl.store(
            at_out, result.to(at_out.dtype.element_ty), (strip < stop)[:, None] & (columns < LATENT)
        )
        tl.store(
            lse + first_row + row, top + tl.log(total), (strip < stop) & (strip % PER_ROW == 0)
        )


@triton.jit
def combine(split, partial, out, lse, LATENT: tl.constexpr, ROWS: tl.constexpr):
    """Each of an item's n slots merges 1/n of its output, so the work is even for any lengths."""
    slot = tl.program_id(0)
    record = read_record(split, slot)
    _, rows, first_part, pieces = record
    if pieces > 0:
        part, lane = slot // 2 // split.lanes, slot // 2 % split.lanes
        strips = rows * ((LATENT + STRIP - 1) // STRIP)
        each = ceil_div(strips, pieces * tl.num_programs(1))
        first = ((part - first_part) * tl.num_programs(1) + tl.program_id(1)) * each
        stop = tl.minimum(first + each, strips)
        if pieces <= 4:
            _merge_strips(split, partial, out, lse, record, lane, first, stop, LATENT, ROWS, 2)
        elif pieces <= 16:
            _merge_strips(split, partial, out, lse, record, lane, first, stop, LATENT, ROWS, 8)
        elif pieces <= 48:
            _merge_strips(split, partial, out, lse, record, lane, first, stop, LATENT, ROWS, 32)
        else:
            _merge_strips(split, partial, out, lse, record, lane, first, stop, LATENT, ROWS, 64)
