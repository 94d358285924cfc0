"""The running state of the kernels whose products are transposed, with a column for each row.

`sums` is a tuple of [column pairs, rows]: a block's even columns, then its odd ones. `totals` is
[keys / 2, rows], so that each thread keeps its own part of a row's total.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.decode_work import slot_lses, slot_scales, slot_sums
from funcmla.kernels.hopper.copies import as_in_slots
from funcmla.kernels.hopper.layouts import each_column, each_row


@gluon.jit
def halves(tile):
    """Returns the first and the second of the two keys that each thread holds of a row."""
    ROWS: gl.constexpr = tile.shape[1]
    low, high = gl.split(tile.reshape([4, 2, 8, ROWS]).permute((0, 2, 3, 1)))
    return low.reshape([32, ROWS]), high.reshape([32, ROWS])


@gluon.jit
def fold(weights):
    low, high = halves(weights)
    return low + high


@gluon.jit
def scaled(blocks, factors):
    """Returns each block of a tuple times its rows' factors."""
    found = ()
    for i in gl.static_range(len(blocks)):
        by_row = gl.convert_layout(factors, each_column(blocks[i].type.layout), assert_trivial=True)
        found += (blocks[i] * by_row[None, :],)
    return found


@gluon.jit
def _store(
    base, first_row, rows, sums, FIRST: gl.constexpr, LATENT: gl.constexpr, NARROW: gl.constexpr
):
    ROWS: gl.constexpr = sums[0].shape[1]
    WIDTH: gl.constexpr = 2 * sums[0].shape[0]
    base += first_row.to(gl.int64) * LATENT
    for block in gl.static_range(len(sums) // 2):
        both = gl.join(sums[2 * block], sums[2 * block + 1])
        values = both.permute((1, 0, 2)).reshape([ROWS, WIDTH])
        if NARROW:
            values = as_in_slots(values)
        row = gl.arange(0, ROWS, each_row(values.type.layout))
        columns = gl.arange(0, WIDTH, each_column(values.type.layout))
        # Only bits 1 and 2 of a row depend on the thread. The rest become constants in the stores.
        own, fixed = (row & 6)[:, None], (row & -7)[:, None]
        at = base + (own * LATENT + columns[None, :]) + (fixed * LATENT + (FIRST + block * WIDTH))
        gl.store(at, values.to(base.dtype.element_ty), fixed < rows - own)


@gluon.jit
def store_columns(
    split, out, piece, sums, FIRST: gl.constexpr, LATENT: gl.constexpr, NARROW: gl.constexpr = False
):
    """Writes columns from `FIRST` on: a whole item's to the output, and a part's to its slot."""
    if piece.slot < 0:
        _store(out.base, piece.first_row, piece.rows, sums, FIRST, LATENT, False)
    else:
        base = slot_sums(split, NARROW)
        _store(base, piece.slot * split.rows, piece.rows, sums, FIRST, LATENT, NARROW)


@gluon.jit
def store_lses(split, lse, piece, row_lse):
    row = gl.arange(0, row_lse.shape[0], row_lse.type.layout)
    lses = lse + piece.first_row if piece.slot < 0 else slot_lses(split) + piece.slot * split.rows
    gl.store(lses + row, row_lse, row < piece.rows)


@gluon.jit
def store_scales(split, piece, scales):
    row = gl.arange(0, scales.shape[0], scales.type.layout)
    for half in gl.static_range(2):
        gl.store(slot_scales(split, half) + piece.slot * split.rows + row, scales, row < piece.rows)
