"""The running state of the kernels whose products are transposed, with a column for each row.

`sums` is a tuple of [column pairs, rows]: a block's even columns, then its odd ones. `totals` is
[keys / 2, rows], so that each thread keeps its own part of a row's total.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.decode_work import slot_lses, slot_sums
from funcmla.kernels.device.rows import store_rows
from funcmla.kernels.hopper.layouts import each_column, each_row


@gluon.jit
def fold(weights):
    """Adds up the two keys that each thread holds of a row."""
    KEYS: gl.constexpr = weights.shape[0]
    ROWS: gl.constexpr = weights.shape[1]
    low, high = gl.split(weights.reshape([KEYS // 16, 2, 8, ROWS]).permute((0, 2, 3, 1)))
    return (low + high).reshape([KEYS // 2, ROWS])


@gluon.jit
def shrunk(sums, totals, shrink):
    smaller = ()
    for i in gl.static_range(len(sums)):
        smaller += (sums[i] * shrink[None, :],)
    shrink = gl.convert_layout(shrink, each_column(totals.type.layout), assert_trivial=True)
    return smaller, totals * shrink[None, :]


@gluon.jit
def _store(base, first_row, rows, sums, norm):
    ROWS: gl.constexpr = norm.shape[0]
    WIDTH: gl.constexpr = 2 * sums[0].shape[0]
    for block in gl.static_range(len(sums) // 2):
        both = gl.join(sums[2 * block] * norm[None, :], sums[2 * block + 1] * norm[None, :])
        values = both.permute((1, 0, 2)).reshape([ROWS, WIDTH])
        row = gl.arange(0, ROWS, each_row(values.type.layout))
        columns = block * WIDTH + gl.arange(0, WIDTH, each_column(values.type.layout))
        store_rows(base, first_row + row, row < rows, columns, values, len(sums) * WIDTH // 2)


@gluon.jit
def store_state(split, out, lse, piece, sums, norm, row_lse):
    """Writes a whole item's state to the output, and part of one to its slot."""
    ROWS: gl.constexpr = norm.shape[0]
    row = gl.arange(0, ROWS, norm.type.layout)
    lses = lse + piece.first_row if piece.slot < 0 else slot_lses(split) + piece.slot * ROWS
    gl.store(lses + row, row_lse, row < piece.rows)
    if piece.slot < 0:
        _store(out.base, piece.first_row, piece.rows, sums, norm)
    else:
        _store(slot_sums(split), piece.slot * ROWS, piece.rows, sums, norm)
