"""The two warp groups of Hopper decode that each sum half of the output's columns.

A half is held as two quarters: with four groups, no instruction may name 128 registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from funcmla.kernels.device.decode_work import shuffled, slot_scales, slot_sums
from funcmla.kernels.device.formats import fitting
from funcmla.kernels.device.nodes import Place, leaf, packed, root_lse, root_values
from funcmla.kernels.device.segments import climb, segment_end
from funcmla.kernels.hopper.barriers import entry, signal, wait_for
from funcmla.kernels.hopper.compat import barrier
from funcmla.kernels.hopper.copies import store_sums
from funcmla.kernels.hopper.decode_loader import KEYS, announced, holds_both_halves
from funcmla.kernels.hopper.layouts import accumulator, coalesced, each_column, each_row
from funcmla.kernels.hopper.segment_ends import take_ends


@gluon.jit
def _clear_rows(values, count):
    """Zeroes a half tile's first rows, which TMA cannot leave out, and which may hold NaN."""
    kept = gl.arange(0, KEYS, each_row(coalesced(4)))[:, None] >= count
    WIDTH: gl.constexpr = values.shape[1]
    for first in gl.static_range(0, WIDTH, 64):
        block = values.slice(first, 64, 1)
        block.store(gl.where(kept, block.load(coalesced(4)), 0.0))
    fence_async_shared()
    barrier()


@gluon.jit
def _add_tiles(shared, split, first, stop, pieces, ROW_BYTES: gl.constexpr, SIDE: gl.constexpr):
    """Returns the sums of the program's tiles from `first` to `stop`, which are of one piece."""
    WIDTH: gl.constexpr = shared.halves.shape[2] // 2
    layout: gl.constexpr = accumulator(WIDTH)
    low = gl.zeros([64, WIDTH], gl.float32, layout)
    high = gl.zeros([64, WIDTH], gl.float32, layout)
    gl.assume(stop > first)
    for i in range(first, stop):
        half = 2 * i + pieces + 1 + SIDE
        weights, values = entry(shared.ropes, i), entry(shared.halves, half)
        wait_for(shared.scored, i)
        shrink = entry(shared.shrinks, i).load(each_row(layout))[:, None]
        low, high = low * shrink, high * shrink
        # Held back, the sums keep the tensor cores busy during the next tile's softmax.
        held = True if SIDE == 1 else holds_both_halves(split, ROW_BYTES)
        wait_for(shared.issued, i + 1, (i + 1 < stop) & held)
        low = warpgroup_mma(weights, values.slice(0, WIDTH, 1), low, is_async=True)
        high = warpgroup_mma(weights, values.slice(WIDTH, WIDTH, 1), high, is_async=True)
        low, high = warpgroup_mma_wait(0, deps=[low, high])
        signal(shared.freed, half)
    return low, high


@gluon.jit
def _largest(sums):
    return gl.maximum(gl.max(gl.abs(sums[0]), 1), gl.max(gl.abs(sums[1]), 1))


@gluon.jit
def _store_half(base, first, rows, low, high, SIDE: gl.constexpr, NARROW: gl.constexpr):
    WIDTH: gl.constexpr = low.shape[1]
    store_sums(base, first, 1, rows, low, 2 * SIDE * WIDTH, 4 * WIDTH, NARROW)
    store_sums(base, first, 1, rows, high, (2 * SIDE + 1) * WIDTH, 4 * WIDTH, NARROW)


@gluon.jit
def _store_piece(shared, split, out, pieces, sums, SIDE: gl.constexpr, NARROW: gl.constexpr):
    by_row: gl.constexpr = each_row(sums[0].type.layout)
    wait_for(shared.summed, pieces)
    factor, piece = entry(shared.norms, pieces).load(by_row), announced(shared, pieces)
    if NARROW and piece.slot >= 0:
        norm, row = factor, gl.arange(0, 64, by_row)
        factor, inverse = fitting(_largest(sums), 14)
        gl.store(slot_scales(split, SIDE) + piece.slot * 64 + row, inverse * norm, row < piece.rows)
    low, high = sums[0] * factor[:, None], sums[1] * factor[:, None]
    if piece.slot < 0:
        _store_half(out.base, piece.first_row, piece.rows, low, high, SIDE, False)
    else:
        _store_half(slot_sums(split, NARROW), piece.slot * 64, piece.rows, low, high, SIDE, NARROW)


@gluon.constexpr_function
def _in_fours(words):
    in_thread = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << i] for i in range(4, words.bit_length() - 1)]
    in_warp = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(in_thread, in_warp, [[16, 0], [32, 0]], [], [64, words])


@gluon.jit
def _as_words(sums, factor):
    """Returns float16 pairs, in the order that lets a thread move four words at once."""
    even, odd = gl.split(shuffled(sums, 4).reshape([64, sums.shape[1] // 2, 2]))
    layout: gl.constexpr = _in_fours(even.shape[1])
    even, odd = gl.convert_layout(even, layout, True), gl.convert_layout(odd, layout, True)
    return packed(even, odd, factor[:, None])


@gluon.jit
def _leaf(shared, n, sums, SIDE: gl.constexpr):
    """Returns the n-th segment's node. As float16, it leaves registers to load another into."""
    by_row: gl.constexpr = each_row(_in_fours(sums[0].shape[1] // 2))
    # Sums of magnitudes issue twice as fast as maxima, and float16 has the range to spare.
    bound = gl.sum(gl.abs(sums[0]), 1) + gl.sum(gl.abs(sums[1]), 1)
    norm, row_lse = take_ends(shared, n, SIDE, by_row)
    factor, scale = fitting(gl.convert_layout(bound, by_row, True) * norm, 14)
    factor *= norm
    low, high = _as_words(sums[0], factor), _as_words(sums[1], factor)
    # Packed straight into the runs of four registers that a store takes, the words would spill.
    zero = (n >> 31).to(gl.uint32)
    return leaf(row_lse, scale, (low ^ zero, high ^ zero))


@gluon.jit
def _store_segment(
    results, piece, unit, tile, depth, node, SIDE: gl.constexpr, SHAPE: gl.constexpr
):
    """Returns the stack's depth."""
    split, out, lse = results
    WORDS: gl.constexpr = node.blocks[0].shape[1]
    layout: gl.constexpr = node.blocks[0].type.layout
    row = gl.arange(0, 64, each_row(layout))
    column = 2 * SIDE * WORDS + gl.arange(0, WORDS, each_column(layout))
    place, lane = Place(row, row < piece.rows, SIDE, (column, column + WORDS)), gl.program_id(0)
    root, is_whole, depth = climb(split, lane, piece, unit, tile, depth, node, place, SHAPE)
    if is_whole:
        low = gl.convert_layout(shuffled(root_values(root, 0), 4), accumulator(2 * WORDS), True)
        high = gl.convert_layout(shuffled(root_values(root, 1), 4), accumulator(2 * WORDS), True)
        _store_half(out.base, piece.first_row, piece.rows, low, high, SIDE, False)
        if SIDE == 0:
            gl.store(lse + piece.first_row + row, root_lse(root), place.live)
    return depth


@gluon.jit
def sum_half(
    shared, results, unit,
    ROW_BYTES: gl.constexpr, SIDE: gl.constexpr, NARROW: gl.constexpr, MODS: gl.constexpr,
    SHAPE: gl.constexpr,
):  # fmt: skip
    """Accumulates and stores one half of the columns, for every piece."""
    split, out, _ = results
    first, pieces, segments, depth = 0, 0, 0, 0
    piece = announced(shared, pieces)
    while piece.tiles > 0:
        # Without a mask, the keys before the range are another chunk's, and so are no junk.
        if MODS.mask is not None:
            if piece.first_key < piece.sight.key_from:
                wait_for(shared.scored, first)
                values = entry(shared.halves, 2 * first + pieces + 1 + SIDE)
                _clear_rows(values, piece.sight.key_from - piece.first_key)
        if SHAPE is None:
            sums = _add_tiles(shared, split, first, first + piece.tiles, pieces, ROW_BYTES, SIDE)
            first += piece.tiles
            _store_piece(shared, split, out, pieces, sums, SIDE, NARROW)
        else:
            tile = piece.first_key // KEYS
            stop = tile + piece.tiles
            while tile < stop:
                count = segment_end(split.tree, tile, stop) - tile
                sums = _add_tiles(shared, split, first, first + count, pieces, ROW_BYTES, SIDE)
                again, node = announced(shared, pieces), _leaf(shared, segments, sums, SIDE)
                depth = _store_segment(results, again, unit, tile, depth, node, SIDE, SHAPE)
                first, tile, segments = first + count, tile + count, segments + 1
        pieces += 1
        piece = announced(shared, pieces)
