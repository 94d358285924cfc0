"""The running state of the kernels whose products are transposed, with a column for each row.

`sums` is a tuple of [column pairs, rows]: a block's even columns, then its odd ones. `totals` is
[keys / 2, rows], so that each thread keeps its own part of a row's total.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.decode_work import slot_lses, slot_scales, slot_sums
from funcmla.kernels.device.nodes import Place, root_lse, root_values
from funcmla.kernels.device.segments import climb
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
def _store_block(base, rows, values, FIRST: gl.constexpr, LATENT: gl.constexpr):
    layout: gl.constexpr = values.type.layout
    row = gl.arange(0, values.shape[0], each_row(layout))
    columns = gl.arange(0, values.shape[1], each_column(layout))
    # Only bits 1 and 2 of a row depend on the thread. The rest become constants in the stores.
    own, fixed = (row & 6)[:, None], (row & -7)[:, None]
    at = base + (own * LATENT + columns[None, :]) + (fixed * LATENT + FIRST)
    gl.store(at, values.to(base.dtype.element_ty), fixed < rows - own)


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
        _store_block(base, rows, values, FIRST + block * WIDTH, LATENT)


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
def store_segment(results, piece, unit, tile, depth, node, SIDE: gl.constexpr, SHAPE: gl.constexpr):
    """Takes a leaf of half of the columns, in blocks of [rows, 64]. Returns the stack's depth."""
    split, out, lse = results
    layout: gl.constexpr = node.blocks[0].type.layout
    row, columns = gl.arange(0, SHAPE.rows, each_row(layout)), ()
    for i in gl.static_range(len(node.blocks)):
        columns += (SIDE * SHAPE.strip + 64 * i + gl.arange(0, 64, each_column(layout)),)
    place, lane = Place(row, row < piece.rows, SIDE, columns), gl.program_id(0)
    root, is_whole, depth = climb(split, lane, piece, unit, tile, depth, node, place, SHAPE)
    if is_whole:
        base = out.base + piece.first_row.to(gl.int64) * SHAPE.latent
        for i in gl.static_range(len(node.blocks)):
            values = root_values(root, i)
            _store_block(base, piece.rows, values, 2 * SIDE * SHAPE.strip + 128 * i, SHAPE.latent)
        if SIDE == 0:
            gl.store(lse + piece.first_row + row, root_lse(root), place.live)
    return depth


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
