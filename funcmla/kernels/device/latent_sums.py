"""Folding tiles of keys into a piece's state, in the portable dense and sparse kernels.

The state is `(top, total, sums)`, and `sums` has a block for each of `load_tile`'s values.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.decode_work import slot_lses, slot_sums
from funcmla.kernels.device.float8_pairs import unit
from funcmla.kernels.device.latent_tiles import columns_of, load_tile, score_tile, summed_products
from funcmla.kernels.device.mods import masked, remaining_scale, rescored
from funcmla.kernels.device.nodes import Place, leaf, root_lse, root_values
from funcmla.kernels.device.rows import store_rows
from funcmla.kernels.device.segments import climb, unit_for
from funcmla.kernels.device.softmax import FLOOR, softmax_end, unscaled_step

# The weights of float8 pairs are multiplied by 2^LIFT, so that float16 holds those down to 2^-39.
LIFT = tl.constexpr(15)


@triton.jit
def empty_state(held, ROWS: tl.constexpr, KEYS: tl.constexpr, TILING: tl.constexpr):
    """Returns the state before any key. `held` is from `load_queries`.

    Triton reads the queries from shared memory again for each tile, unless they were computed and
    a product outside the loop takes them. Pinned blocks get such a product, with zeros.
    """
    EACH: tl.constexpr = 2 if TILING.pairs else 1
    COLUMNS: tl.constexpr = TILING.columns // EACH
    WARPS: tl.constexpr = TILING.warps
    PINNED: tl.constexpr = TILING.pinned
    total, zeros, sums = tl.zeros([ROWS, KEYS], tl.float32), (), ()
    if PINNED:
        for i in tl.static_range(PINNED):
            zeros += (tl.zeros([COLUMNS, KEYS], held[0][i].dtype),)
        total = summed_products(held[0], zeros, ROWS)
        total = tl.where(total == total, total, 0.0)  # a query that sees no key may hold NaN
    if TILING.pairs and KEYS > 32:  # there are no registers to spare for an unsummed total
        total = tl.zeros([ROWS], tl.float32)
    for _ in tl.static_range(TILING.blocks * EACH):
        if WARPS:
            sums += (tl.zeros([WARPS, ROWS, COLUMNS // WARPS], tl.float32),)
        else:
            sums += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    return tl.full([ROWS], FLOOR, tl.float32), total, sums


@triton.jit
def _add_values(sums, shrink, weights, values, TILING: tl.constexpr):
    WARPS: tl.constexpr = TILING.warps
    if WARPS:
        weights = weights[None, :, :].broadcast_to(WARPS, weights.shape[0], weights.shape[1])
    added = ()
    for i in tl.static_range(len(sums)):
        added += (tl.dot(weights, values[i], sums[i] * shrink[:, None], input_precision="ieee"),)
    return added


@triton.jit
def attend_tile(
    state, held, tile, first_column, done, requests, queries, key, seen, may_be_masked, scale,
    dtype: tl.constexpr, TILING: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    """Returns the state with one more tile. A score counts where it is `seen` and not masked.

    Where only two tiles fit, Triton would start loading the next after this one's products. It
    schedules an `if` last, so `branches` puts them inside conditions that are always true, since
    `done` counts from 0. With two, the sums have their own, as Triton would not divide a chain of
    products between warp groups.
    """
    top, total, sums = state
    ROWS: tl.constexpr = top.shape[0]
    KEYS: tl.constexpr = tile.live.shape[0]
    keys, values = load_tile(tile, first_column, dtype, TILING)
    # Never used. Constants in their place would take shared memory for the whole loop.
    weights, shrink = top.to(values[0].dtype)[:, None].broadcast_to(ROWS, KEYS), top
    if not TILING.branches or done >= 0:
        scores = score_tile(held, keys, tile, ROWS, TILING)
        scores = rescored(requests, scores, scale, queries, key, MODS)
        if MODS.mask is not None:
            if may_be_masked:
                scores = masked(requests, scores, queries, key, MODS)
        scores = tl.where(seen, scores, -float("inf"))
        exact, shrink, top, total = unscaled_step(
            scores, remaining_scale(scale, MODS), top, total, LIFT if TILING.pairs else 0
        )
        weights = exact.to(values[0].dtype)
        if TILING.branches < 2:
            sums = _add_values(sums, shrink, weights, values, TILING)
    if TILING.branches == 2:
        if done >= -1:
            sums = _add_values(sums, shrink, weights, values, TILING)
    return top, total, sums


@triton.jit
def _normalising(state, scale, TILING: tl.constexpr, MODS: tl.constexpr):
    """Returns the rows' norms, LSEs, greatest scores and totals."""
    top, total, _ = state
    top *= remaining_scale(scale, MODS)
    total = tl.sum(total, 1) if len(total.shape) == 2 else total
    if TILING.pairs:
        total *= 2.0**-LIFT
    return softmax_end(top, total) + (top, total)


@triton.jit
def _block_of(state, factor, BLOCK: tl.constexpr, TILING: tl.constexpr):
    sums = state[2]
    if TILING.pairs:
        result = tl.interleave(sums[2 * BLOCK], sums[2 * BLOCK + 1])
        result *= unit(TILING.format, TILING.pairs) * 2.0**-LIFT
    else:
        result = sums[BLOCK]
    return result * factor[:, None]


@triton.jit
def store_piece(
    state, split, out, lse, piece, first_column, scale, stored_scale,
    TILING: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    """Writes a whole item's state to the output, and part of one to its slot.

    Returns each row's greatest score, and whether it has seen a key.
    """
    ROWS: tl.constexpr = state[0].shape[0]
    BLOCKS: tl.constexpr = TILING.blocks
    norm, row_lse, top, total = _normalising(state, scale, TILING, MODS)
    row = tl.arange(0, ROWS)
    live, in_slot = row < piece.rows, piece.slot * ROWS + row
    for i in tl.static_range(BLOCKS):
        result = _block_of(state, norm * stored_scale, i, TILING)
        columns = columns_of(first_column + i * TILING.columns, TILING.columns, TILING)
        if piece.slot < 0:
            store_rows(out.base, piece.first_row + row, live, columns, result, TILING.latent)
        else:
            store_rows(slot_sums(split), in_slot, live, columns, result, TILING.latent)
    if piece.slot < 0:
        tl.store(lse + piece.first_row + row, row_lse, live)
    else:
        tl.store(slot_lses(split) + in_slot, row_lse, live)
    return top, total > 0


@triton.jit
def store_segment(
    state, split, out, lse, piece, walk, tile, depth, first_column, scale, stored_scale,
    TILING: tl.constexpr, MODS: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """Does `store_piece` for the segment that begins at `tile`, and returns the stack's depth."""
    ROWS: tl.constexpr = SHAPE.rows
    BLOCKS: tl.constexpr = TILING.blocks
    norm, row_lse, _, _ = _normalising(state, scale, TILING, MODS)
    row, values, columns = tl.arange(0, ROWS), (), ()
    for i in tl.static_range(BLOCKS):
        values += (_block_of(state, norm * stored_scale, i, TILING),)
        columns += (columns_of(first_column + i * TILING.columns, TILING.columns, TILING),)
    live, unit_level = row < piece.rows, unit_for(split.tree, walk.share)
    place = Place(row, live, first_column // SHAPE.strip, columns)
    root, is_whole, depth = climb(
        split, walk.lane, piece, unit_level, tile, depth, leaf(row_lse, 1.0, values), place, SHAPE
    )
    if is_whole:
        for i in tl.static_range(BLOCKS):
            result = root_values(root, i)
            store_rows(out.base, piece.first_row + row, live, columns[i], result, TILING.latent)
        tl.store(lse + piece.first_row + row, root_lse(root), live)
    return depth
