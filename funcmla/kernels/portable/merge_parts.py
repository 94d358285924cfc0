"""Merging the states of the parts into which prefill cut its keys."""

import triton
import triton.language as tl

from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.prefill_work import finish_rows
from funcmla.kernels.device.rows import store_rows, within
from funcmla.kernels.device.schedule import parts_of_tokens
from funcmla.kernels.device.softmax import FLOOR, LOG2_E, softmax_end

AT_ONCE = tl.constexpr(8)  # parts: this kernel's time is mostly the latency of its loads


@triton.jit
def _merge_rows(results, row, parts, most, rows, VALUE: tl.constexpr, COLUMNS: tl.constexpr):
    """Ends the rows that have several `parts` as prefill ends the others."""
    ROWS: tl.constexpr = row.shape[0]
    out, wide, lse, resumes, stays_wide, part_outs, part_lses = results
    columns, live = tl.arange(0, COLUMNS), (row < rows) & (parts > 1)
    top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, most, AT_ONCE):
        loaded, earlier = (), top
        for i in tl.static_range(AT_ONCE):
            source = (first + i) * rows + row
            exists = live & (first + i < parts)
            part_lse = tl.load(part_lses + source, exists, -float("inf"))
            at = part_outs.base + (source[:, None] * VALUE + columns[None, :])
            loaded += ((tl.load(at, within(exists, columns, VALUE)), part_lse),)
            top = tl.maximum(top, part_lse)
        shrink = tl.exp2((earlier - top) * LOG2_E)
        total, sums = total * shrink, sums * shrink[:, None]
        for i in tl.static_range(AT_ONCE):
            values, part_lse = loaded[i]
            weight = tl.exp2((part_lse - top) * LOG2_E)
            values = tl.where(part_lse[:, None] == -float("inf"), 0.0, values)
            total, sums = total + weight, sums + values * weight[:, None]
    norm, row_lse = softmax_end(top, total)
    result, row_lse = finish_rows(
        sums, norm, row_lse, wide.base, lse, row, live, columns, resumes, VALUE
    )
    tl.debug_barrier()  # several warps may hold one row, and all must have read its carried LSE
    tl.store(lse + row, row_lse, live)
    if stays_wide:
        store_rows(wide.base, row, live, columns, result, VALUE)
    else:
        store_rows(out.base, row, live, columns, result, VALUE)


@triton.jit
def merge_parts(
    results, most_parts, scheduled, schedule, rows, heads,
    VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A part whose LSE is -inf may hold anything."""
    for first in tl.range(
        tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, disable_licm=True
    ):
        row, parts = tl.arange(0, ROWS) + first, tl.full([ROWS], most_parts, tl.int32)
        most = most_parts
        if scheduled:  # prefill lets this kernel start only once it has the schedule
            parts = parts_of_tokens(schedule, row // heads)
            most = tl.max(parts, 0)
        # One program always waits, so that this kernel cannot end before prefill.
        if EARLY and (most > 1) | (first == 0):
            wait_for_previous_kernel()
        if most > 1:
            _merge_rows(results, row, parts, most, rows, VALUE, COLUMNS)
