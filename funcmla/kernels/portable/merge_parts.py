"""Merging the states of the parts into which prefill cut its keys."""

import triton
import triton.language as tl

from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.prefill_work import finish_rows
from funcmla.kernels.device.rows import store_rows, within
from funcmla.kernels.device.schedule import parts_of_tokens
from funcmla.kernels.device.softmax import FLOOR, base_two, softmax_end

AT_ONCE = tl.constexpr(8)  # parts: this kernel's time is mostly the latency of its loads


@triton.jit
def _merge_rows(results, row, parts, most, rows, scale, VALUE: tl.constexpr, COLUMNS: tl.constexpr):
    """Ends the rows that have several `parts` as prefill ends the others."""
    ROWS: tl.constexpr = row.shape[0]
    out, wide, lse, resumes, stays_wide, part_outs, part_softmax = results
    columns, live = tl.arange(0, COLUMNS), (row < rows) & (parts > 1)
    top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, most, AT_ONCE):
        loaded, earlier = (), top
        for i in tl.static_range(AT_ONCE):
            source, exists = (first + i) * rows + row, live & (first + i < parts)
            part_total = tl.load(part_softmax + 2 * source + 1, exists, 0.0)
            part_top = tl.where(part_total == 0, FLOOR, tl.load(part_softmax + 2 * source, exists))
            at = part_outs.base + (source[:, None] * VALUE + columns[None, :])
            loaded += ((tl.load(at, within(exists, columns, VALUE)), part_top, part_total),)
            top = tl.maximum(top, part_top)
        shrink = tl.exp2((earlier - top) * base_two(scale))
        total, sums = total * shrink, sums * shrink[:, None]
        for i in tl.static_range(AT_ONCE):
            values, part_top, part_total = loaded[i]
            weight = part_total * tl.exp2((part_top - top) * base_two(scale))
            values = tl.where(part_total[:, None] == 0, 0.0, values)
            total, sums = total + weight, sums + values * weight[:, None]
    norm, row_lse = softmax_end(top * scale, total)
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
    results, most_parts, scheduled, schedule, rows, heads, scale,
    VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A part whose total is 0 may hold anything. `scale` is what the tops still lack."""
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
            _merge_rows(results, row, parts, most, rows, scale, VALUE, COLUMNS)
