"""Moving rows between global memory and a warp group without TMA. Columns must be adjacent."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from funcmla.kernels.device.decode_work import shuffled
from funcmla.kernels.device.rows import offsets, store_rows, within
from funcmla.kernels.hopper.barriers import signal
from funcmla.kernels.hopper.compat import copy_async
from funcmla.kernels.hopper.layouts import coalesced, each_column, each_row, threads


def copyable(rows: Tensor) -> Tensor:
    """Returns `rows`, or a contiguous copy if they are not aligned.

    Rows reach shared memory 16 bytes at a time, which the compiler must be able to prove.
    """
    token, head, column = rows.stride()
    if not rows.shape[2] or (column == 1 and (token | head | rows.data_ptr()) % 16 == 0):
        return rows
    return rows.new_empty(rows.shape).copy_(rows)


@gluon.jit
def copy_rows(into, starts, live, WIDTH: gl.constexpr):
    """Starts copying the rows at the pointers `starts`, with zeros for whatever is not live."""
    columns = gl.arange(0, into.shape[1], each_column(starts.type.layout.parent))
    copy_async(into, starts[:, None] + columns[None, :], within(live, columns, WIDTH))


@gluon.jit
def query_rows(q, requests, piece, first, ROWS: gl.constexpr):
    """Returns pointers to a piece's rows of queries from `first` on, and which of them are live."""
    row = first + gl.arange(0, ROWS, each_row(coalesced(4)))
    flat, heads = (piece.first_row + row).to(gl.uint32), requests.heads.to(gl.uint32)
    return q.base + offsets(q, flat // heads, flat % heads), row < piece.rows


@gluon.jit
def signal_copied(ring, n):
    """Signals as `signal` does, but takes effect only when the group's copies have landed."""
    async_copy.mbarrier_arrive(ring.index(n % ring.shape[0]))
    signal(ring, n)


@gluon.jit
def finish_copies():
    """A thread may not end before its copies have arrived at their barrier."""
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _prefetch_lines(pointers):
    at = pointers.to(gl.int64)
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def prefetch_integers(integers, count):
    """Prefetches up to 4,096 integers into L2, so that they travel while a kernel sets up."""
    _prefetch_lines(integers + gl.maximum(gl.minimum(threads() * 32, count - 1), 0))


@gluon.jit
def prefetch_bytes(starts, sizes):
    """Prefetches runs of bytes into L2. Their addresses and sizes must be multiples of 16."""
    prefetch: gl.constexpr = """{
        .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;
    } // $0"""
    gl.inline_asm_elementwise(prefetch, "=r,l,r", [starts, sizes], gl.int32, False, 1)


@gluon.jit
def prefetch_queries(q, requests, piece, WIDTH: gl.constexpr):
    """Prefetches a piece's rows of queries into L2, a thread to a row."""
    for first in range(0, piece.rows, 32 * gl.num_warps()):
        flat = piece.first_row + gl.minimum(first + threads(), piece.rows - 1)
        starts = q.base + offsets(q, flat // requests.heads, flat % requests.heads)
        for column in gl.static_range(0, WIDTH, 64):
            _prefetch_lines(starts + column)


@gluon.constexpr_function
def _in_runs(columns):
    """Returns an accumulator's layout, but with four adjacent columns to a thread, not two."""
    in_thread = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << i] for i in range(4, columns.bit_length() - 1)]
    in_warp = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(in_thread, in_warp, [[16, 0], [32, 0]], [], [64, columns])


@gluon.constexpr_function
def _in_order(layout):
    registers = sorted(layout.reg_bases)
    return gl.DistributedLinearLayout(
        registers, layout.lane_bases, layout.warp_bases, [], layout.shape
    )


@gluon.jit
def as_in_slots(values):
    """Returns `shuffled` rows, with a thread's columns in order, so that it stores four at once."""
    values = shuffled(values)
    return gl.convert_layout(values, _in_order(values.type.layout), assert_trivial=True)


@gluon.jit
def as_stored(sums, dtype: gl.constexpr):
    values = sums.to(dtype)
    if dtype != gl.float32:
        # As they lie, 16-bit results would be written in halves of 32-byte sectors.
        values = gl.convert_layout(values, _in_runs(sums.shape[1]))
    return values


@gluon.jit
def store_sums(
    base, first, step, rows, sums,
    FIRST: gl.constexpr, WIDTH: gl.constexpr, SHUFFLED: gl.constexpr = False,
):  # fmt: skip
    """Writes `rows` of an accumulator to rows `first`, `first + step`... of `[rows, WIDTH]`."""
    if SHUFFLED:
        values = as_in_slots(sums.to(base.dtype.element_ty))
    else:
        values = as_stored(sums, base.dtype.element_ty)
    row = gl.arange(0, 64, each_row(values.type.layout))
    columns = FIRST + gl.arange(0, sums.shape[1], each_column(values.type.layout))
    store_rows(base, first + row * step, row < rows, columns, values, WIDTH)
