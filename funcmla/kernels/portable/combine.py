"""Merging the pieces of the items that decode split over several programs.

Each of an item's n slots merges 1/n of its output, so the work is even for any lengths. This
kernel's time is all latency, so a program reads all n pieces at once, in a tile shaped for n.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import read_record, slot_lses, slot_of_piece, slot_sums
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.requests import ceil_div
from funcmla.kernels.device.rows import store_rows
from funcmla.kernels.device.selected_work import list_record
from funcmla.kernels.device.softmax import FLOOR, LOG2_E

ELEMENTS = tl.constexpr(4096)  # that a program reads at once
MOST_PIECES = 512


@triton.jit
def _tasks(share):
    """Returns the first of an item's tasks that falls to this program, and the step to its next."""
    record, _, helper, helpers = share
    _, _, first_part, pieces = record
    return tl.program_id(1) - first_part + helper * pieces, helpers * pieces


@triton.jit
def _load(results, share, piece, row, columns, LATENT: tl.constexpr):
    """Returns the values and LSEs of several rows of one piece, or of one row of several pieces.

    Past the last piece, LSEs are -inf.
    """
    split = results[0]
    _, rows, first_part, pieces = share[0]
    slot = slot_of_piece(split, first_part, share[1], tl.minimum(piece, pieces - 1))
    source = slot * split.rows + tl.minimum(row, rows - 1)
    at = slot_sums(split) + (source[:, None] * LATENT + columns[None, :])
    values = (
        tl.load(at) if LATENT % columns.shape[0] == 0 else tl.load(at, columns[None, :] < LATENT)
    )
    return values, tl.where(piece < pieces, tl.load(slot_lses(split) + source), -float("inf"))


@triton.jit
def _merge_few(results, share, LATENT: tl.constexpr, PIECES: tl.constexpr, WAITS: tl.constexpr):
    """Merges an item of few pieces, several rows at a time."""
    STRIP: tl.constexpr = 512
    STRIPS: tl.constexpr = (LATENT + STRIP - 1) // STRIP
    ROWS: tl.constexpr = ELEMENTS // STRIP // PIECES
    _, out, lse = results
    first_row, rows, _, _ = share[0]
    first, step = _tasks(share)
    if WAITS:
        wait_for_previous_kernel()
    for task in tl.range(first, ceil_div(rows, ROWS) * STRIPS, step, disable_licm=True):
        row = tl.arange(0, ROWS) + task // STRIPS * ROWS
        columns = tl.arange(0, STRIP) + task % STRIPS * STRIP
        loaded, top, total, sums = (), FLOOR, 0.0, 0.0
        for piece in tl.static_range(PIECES):
            loaded += (_load(results, share, piece, row, columns, LATENT),)
            top = tl.maximum(top, loaded[piece][1])
        for piece in tl.static_range(PIECES):
            weight = tl.exp2((loaded[piece][1] - top) * LOG2_E)
            total, sums = total + weight, sums + loaded[piece][0] * weight[:, None]
        result = sums * tl.where(total == 0, 0.0, 1 / total)[:, None]
        store_rows(out.base, first_row + row, row < rows, columns, result, LATENT)
        tl.store(lse + first_row + row, top + tl.log(total), row < rows)


@triton.jit
def _merge_many(results, share, LATENT: tl.constexpr, PIECES: tl.constexpr, WAITS: tl.constexpr):
    """Merges an item of many pieces, a strip of one row at a time."""
    STRIP: tl.constexpr = ELEMENTS // PIECES
    STRIPS: tl.constexpr = (LATENT + STRIP - 1) // STRIP
    _, out, lse = results
    first_row, rows, _, _ = share[0]
    first, step = _tasks(share)
    if WAITS:
        wait_for_previous_kernel()
    for task in tl.range(first, rows * STRIPS, step, disable_licm=True):
        row, columns = task // STRIPS, tl.arange(0, STRIP) + task % STRIPS * STRIP
        values, lses = _load(results, share, tl.arange(0, PIECES), row, columns, LATENT)
        top = tl.maximum(tl.max(lses, 0), FLOOR)
        weights = tl.exp2((lses - top) * LOG2_E)
        total = tl.sum(weights, 0)
        result = tl.sum(values * weights[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
        at = out.base + (first_row + row).to(tl.int64) * LATENT + columns
        tl.store(at, result.to(out.base.dtype.element_ty), columns < LATENT)
        tl.store(lse + first_row + row, top + tl.log(total), task % STRIPS == 0)


@triton.jit
def _merge_any(
    results, share, LATENT: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, WAITS: tl.constexpr
):
    """Merges an item in a tile shaped for its piece count, from 2^LOW to 2^HIGH.

    It finds the shape by bisection, as each jump misses the instruction cache.
    """
    MIDDLE: tl.constexpr = (LOW + HIGH) // 2
    if LOW == HIGH and LOW < 3:
        _merge_few(results, share, LATENT, 1 << LOW, WAITS)
    elif LOW == HIGH:
        _merge_many(results, share, LATENT, 1 << LOW, WAITS)
    elif share[0][3] <= 1 << MIDDLE:
        _merge_any(results, share, LATENT, LOW, MIDDLE, WAITS)
    else:
        _merge_any(results, share, LATENT, MIDDLE + 1, HIGH, WAITS)


@triton.jit
def combine(split, out, lse, LATENT: tl.constexpr, EARLY: tl.constexpr):
    """Merges the partial results in decode's slots into `out` and `lse`.

    Several helper programs stand in for each program of decode. If that program used both of its
    slots, half of the helpers take each.
    """
    lane, helper = tl.program_id(0) % split.lanes, tl.program_id(0) // split.lanes
    helpers, slot = tl.num_programs(0) // split.lanes, 2 * (tl.program_id(1) * split.lanes + lane)
    if split.even is None:
        if EARLY:
            wait_for_previous_kernel()
        first, second = read_record(split, slot), read_record(split, slot + 1)
    else:  # this can be done while decode still runs
        first, second = list_record(split, lane, False), list_record(split, lane, True)
    halved = ((first[3] > 0) & (second[3] > 0)).to(tl.int32)
    record = second
    if (first[3] > 0) & (helper & halved == 0):
        record = first
    if record[3] > 0:
        share = record, lane, helper >> halved, helpers >> halved
        _merge_any((split, out, lse), share, LATENT, 1, 9, EARLY and split.even is not None)
