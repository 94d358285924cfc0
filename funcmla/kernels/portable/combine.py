"""Merging the pieces of the items that decode split over several programs.

Each of an item's n slots merges 1/n of its output, so the work is even for any lengths. This
kernel's time is mostly latency, so a program reads many pieces at once, in a tile shaped for n.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import (
    read_record,
    shuffled,
    slot_lses,
    slot_of_piece,
    slot_scales,
    slot_sums,
    unshuffled_column,
)
from funcmla.kernels.device.dependent_launch import let_next_kernel_start, wait_for_previous_kernel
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
def _load(
    split, share, piece, row, column,
    STRIP: tl.constexpr, LATENT: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """Returns a strip of several rows of one piece, or of one row of several pieces.

    With the values come their LSEs, which are -inf past the last piece, and their scales.
    """
    _, rows, first_part, pieces = share[0]
    slot = slot_of_piece(split, first_part, share[1], tl.minimum(piece, pieces - 1))
    source, columns = slot * split.rows + tl.minimum(row, rows - 1), tl.arange(0, STRIP) + column
    at = slot_sums(split, NARROW) + (source[:, None] * LATENT + columns[None, :])
    values = tl.load(at) if LATENT % STRIP == 0 else tl.load(at, columns[None, :] < LATENT)
    lses = tl.where(piece < pieces, tl.load(slot_lses(split) + source), -float("inf"))
    if NARROW:
        return values, lses, tl.load(slot_scales(split, column // (LATENT // 2)) + source)
    else:
        return values, lses, 1.0


@triton.jit
def _merge_few(
    results, share,
    LATENT: tl.constexpr, NARROW: tl.constexpr, PIECES: tl.constexpr, WAITS: tl.constexpr,
):  # fmt: skip
    """Merges several rows at a time, each thread its own columns. Only 8 `PIECES` take turns."""
    STRIP: tl.constexpr = LATENT // 2 if NARROW else 512
    STRIPS: tl.constexpr = (LATENT + STRIP - 1) // STRIP
    ROWS: tl.constexpr = ELEMENTS // STRIP // min(PIECES, 4)
    split, out, lse = results
    first_row, rows, _, pieces = share[0]
    first, step = _tasks(share)
    if WAITS:
        wait_for_previous_kernel()
    for task in tl.range(first, ceil_div(rows, ROWS) * STRIPS, step, disable_licm=True):
        row, column = tl.arange(0, ROWS) + task // STRIPS * ROWS, task % STRIPS * STRIP
        top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, STRIP], tl.float32)
        for done in tl.range(0, pieces if PIECES == 8 else PIECES, PIECES, disable_licm=True):
            loaded, earlier = (), top
            for i in tl.static_range(PIECES):
                loaded += (_load(split, share, done + i, row, column, STRIP, LATENT, NARROW),)
                top = tl.maximum(top, loaded[i][1])
            if PIECES == 8:
                shrink = tl.exp2((earlier - top) * LOG2_E)
                total, sums = total * shrink, sums * shrink[:, None]
            for i in tl.static_range(PIECES):
                values, lses, scales = loaded[i]
                weight = tl.exp2((lses - top) * LOG2_E)
                total, sums = total + weight, sums + values * (weight * scales)[:, None]
        result = sums * tl.where(total == 0, 0.0, 1 / total)[:, None]
        if NARROW:
            result = shuffled(result.to(out.base.dtype.element_ty), 8)
        columns = tl.arange(0, STRIP) + column
        store_rows(out.base, first_row + row, row < rows, columns, result, LATENT)
        tl.store(lse + first_row + row, top + tl.log(total), row < rows)


@triton.jit
def _merge_many(
    results, share,
    LATENT: tl.constexpr, NARROW: tl.constexpr, PIECES: tl.constexpr, WAITS: tl.constexpr,
):  # fmt: skip
    """Merges all of an item's pieces at once, a strip of one row at a time."""
    STRIP: tl.constexpr = ELEMENTS // PIECES
    STRIPS: tl.constexpr = (LATENT + STRIP - 1) // STRIP
    split, out, lse = results
    first_row, rows, _, _ = share[0]
    first, step = _tasks(share)
    if WAITS:
        wait_for_previous_kernel()
    for task in tl.range(first, rows * STRIPS, step, disable_licm=True):
        row, column, pieces = task // STRIPS, task % STRIPS * STRIP, tl.arange(0, PIECES)
        values, lses, scales = _load(split, share, pieces, row, column, STRIP, LATENT, NARROW)
        top = tl.maximum(tl.max(lses, 0), FLOOR)
        weights = tl.exp2((lses - top) * LOG2_E)
        total = tl.sum(weights, 0)
        result = tl.sum(values * (weights * scales)[:, None], 0)
        result *= tl.where(total == 0, 0.0, 1 / total)
        columns = tl.arange(0, STRIP) + column
        if NARROW:
            columns = unshuffled_column(columns)
        at = out.base + (first_row + row).to(tl.int64) * LATENT + columns
        tl.store(at, result.to(out.base.dtype.element_ty), columns < LATENT)
        tl.store(lse + first_row + row, top + tl.log(total), task % STRIPS == 0)


@triton.jit
def _merge_any(
    results, share,
    LATENT: tl.constexpr, NARROW: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    WAITS: tl.constexpr,
):  # fmt: skip
    """Merges an item in a tile shaped for its piece count, from 2^LOW to 2^HIGH.

    It finds the shape by bisection, as each jump misses the instruction cache.
    """
    # Narrow items have many rows, which keep all the threads busy up to 32 pieces.
    IN_TURNS: tl.constexpr = NARROW and LOW == 3 and HIGH == 5
    MIDDLE: tl.constexpr = 2 if NARROW and HIGH == 5 else (LOW + HIGH) // 2
    if IN_TURNS or (LOW == HIGH and LOW < 3):
        _merge_few(results, share, LATENT, NARROW, 1 << LOW, WAITS)
    elif LOW == HIGH:
        _merge_many(results, share, LATENT, NARROW, 1 << LOW, WAITS)
    elif share[0][3] <= 1 << MIDDLE:
        _merge_any(results, share, LATENT, NARROW, LOW, MIDDLE, WAITS)
    else:
        _merge_any(results, share, LATENT, NARROW, MIDDLE + 1, HIGH, WAITS)


@triton.jit
def _mark_empty(lse, rows):
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for first in range(program * 128, rows, tl.num_programs(0) * tl.num_programs(1) * 128):
        row = first + tl.arange(0, 128)
        tl.store(lse + row, -float("inf"), row < rows)


@triton.jit
def combine(
    split, out, lse, skipping, LATENT: tl.constexpr, NARROW: tl.constexpr, EARLY: tl.constexpr
):
    """Merges the partial results in decode's slots into `out` and `lse`.

    Several helper programs stand in for each program of decode. If that program used both of its
    slots, half of the helpers take each. `skipping` is `Requests.any_keys` and the number of rows.
    """
    lane, helper = tl.program_id(0) % split.lanes, tl.program_id(0) // split.lanes
    helpers, slot = tl.num_programs(0) // split.lanes, 2 * (tl.program_id(1) * split.lanes + lane)
    if EARLY and skipping is not None:
        let_next_kernel_start()  # which merges this state with that of the requests' own keys
    if split.even is None:
        if EARLY:
            wait_for_previous_kernel()
        first, second = read_record(split, slot), read_record(split, slot + 1)
    else:  # this can be done while decode still runs
        first, second = list_record(split, lane, False), list_record(split, lane, True)
    if skipping is not None:
        if tl.load(skipping[0]) == 0:
            _mark_empty(lse, skipping[1])
    halved = ((first[3] > 0) & (second[3] > 0)).to(tl.int32)
    record = second
    if (first[3] > 0) & (helper & halved == 0):
        record = first
    if record[3] > 0:
        share = record, lane, helper >> halved, helpers >> halved
        WAITS: tl.constexpr = EARLY and split.even is not None
        _merge_any((split, out, lse), share, LATENT, NARROW, 1, 9, WAITS)
