"""Loading queries and keys, and scoring them, in the portable dense and sparse kernels.

A row is held as a tuple of blocks of its columns, the rope's last. Narrow blocks leave each thread
few rows to address and mask, and make products that do not wait for each other. A block is
`[rows, columns]`, or `[warps, rows, columns]` if each warp has columns of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.arguments import Packing, View
from funcmla.kernels.device.cache_rows import load_packed_latent, load_packed_rope
from funcmla.kernels.device.float8_pairs import even_and_odd, unit, widen
from funcmla.kernels.device.formats import dequantise, fitting
from funcmla.kernels.device.rows import load_rows, offsets

STREAMED_COLUMNS = tl.constexpr(32)


@dataclass(frozen=True)
class Tiling:
    """What a kernel takes as `TILING`. A program sums `blocks` of the latent, of `columns` each."""

    latent: int
    rope: int
    columns: int
    blocks: int
    rope_columns: int
    warps: int  # that divide each block's columns, or 0
    streamed: bool  # the queries are too wide to hold, and are read again for each tile
    format: int
    packing: Packing | None
    pairs: int  # if not 0, float8 is read in pairs, and this says what widens them
    # Hide that latents were loaded as bytes, or they get a layout that NVIDIA's transposing load
    # from shared memory cannot fill.
    opaque: bool
    pinned: int  # these two are as in `Tile`
    branches: int
    crowded: bool  # whatever Triton hoisted out of the loop over keys would be spilled


class KeyTile(NamedTuple):
    pages: Any  # from `as_loaded`
    rows: Any  # offsets from `pages`
    live: Any
    at: Any  # the pages and the rows in them, for packed rows


@triton.jit
def as_loaded(pages, TILING: tl.constexpr):
    """Returns the pages as a `View` of the elements in which they are loaded."""
    if TILING.pairs:
        strides = pages.strides[0] // 2, pages.strides[1] // 2, pages.strides[2]
        return View(pages.base.to(tl.pointer_type(tl.int16)), strides)
    else:
        return pages


@triton.jit
def columns_of(first, COUNT: tl.constexpr, TILING: tl.constexpr):
    WARPS: tl.constexpr = TILING.warps
    if WARPS:
        EACH: tl.constexpr = COUNT // WARPS
        return first + tl.arange(0, WARPS)[:, None] * EACH + tl.arange(0, EACH)[None, :]
    else:
        return first + tl.arange(0, COUNT)


@triton.jit
def _of_row(values):
    """Returns the greatest of each row of a block."""
    values = tl.max(values, -1)
    return tl.max(values, 0) if len(values.shape) == 2 else values


@triton.jit
def _for_pairs(blocks, TILING: tl.constexpr):
    """Returns queries as float16, with each row scaled to fit, and the scores' factor."""
    factor, inverse = 1.0, tl.full([blocks[0].shape[-2]], 1.0, tl.float32)
    if blocks[0].dtype == tl.bfloat16:
        largest = inverse * 0
        for i in tl.static_range(len(blocks)):
            largest = tl.maximum(largest, _of_row(tl.abs(blocks[i].to(tl.float32))))
        factor, inverse = fitting(largest, 14)
        factor = factor[:, None]
    halves = ()
    for i in tl.static_range(len(blocks)):
        halves += even_and_odd((blocks[i].to(tl.float32) * factor).to(tl.float16))
    return halves, inverse * unit(TILING.format, TILING.pairs)


@triton.jit
def load_queries(q_latent, q_rope, token, head, live, TILING: tl.constexpr):
    """Returns what `score_tile` needs of some rows' queries."""
    latent_rows, rope_rows = offsets(q_latent, token, head), offsets(q_rope, token, head)
    if TILING.streamed:
        return (q_latent, latent_rows, live), (q_rope, rope_rows, live)
    else:
        BLOCKS: tl.constexpr = TILING.blocks
        blocks = ()
        for i in tl.static_range(BLOCKS):
            columns = columns_of(i * TILING.columns, TILING.columns, TILING)
            block = load_rows(q_latent, latent_rows, live, columns, TILING.latent)
            if i < TILING.pinned:  # changes nothing; see `empty_state`
                block = tl.where(live[None, :], block.T, 0).T
            blocks += (block,)
        if TILING.rope:
            columns = columns_of(0, TILING.rope_columns, TILING)
            blocks += (load_rows(q_rope, rope_rows, live, columns, TILING.rope),)
        return _for_pairs(blocks, TILING) if TILING.pairs else (blocks,)


@triton.jit
def _load_keys(
    tile, first, dtype: tl.constexpr, COUNT: tl.constexpr, OF_ROPE: tl.constexpr,
    TILING: tl.constexpr,
):  # fmt: skip
    """Returns `COUNT` columns of a tile's latents or of its rope keys, from `first` on."""
    PACKING: tl.constexpr = TILING.packing
    pages, rows, live, at = tile
    if PACKING is None:
        EACH: tl.constexpr = 2 if TILING.pairs else 1
        WIDTH: tl.constexpr = (TILING.rope if OF_ROPE else TILING.latent) // EACH
        columns = columns_of(first // EACH, COUNT // EACH, TILING)
        keys = load_rows(pages, rows, live, columns, WIDTH, TILING.latent // EACH if OF_ROPE else 0)
        if not TILING.pairs:
            keys = dequantise(keys, dtype, TILING.format)
    else:
        if OF_ROPE:
            keys = load_packed_rope(pages, at, live, tl.arange(0, COUNT), TILING.rope, PACKING)
        else:
            keys = load_packed_latent(pages, at, live, first, COUNT, TILING.latent, PACKING)
        keys = keys.to(dtype)
        if TILING.warps:
            keys = keys.reshape(live.shape[0], TILING.warps, COUNT // TILING.warps).permute(1, 0, 2)
    return keys


@triton.jit
def opaque(values):
    """Returns 16-bit values, such that NVIDIA's compiler cannot tell how they were made."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)


@triton.jit
def _swapped(block):
    return block.permute(0, 2, 1) if len(block.shape) == 3 else block.T


@triton.jit
def load_tile(tile, first_column, dtype: tl.constexpr, TILING: tl.constexpr):
    """Returns a tile's blocks as keys, transposed, and this program's blocks of its values."""
    BLOCKS: tl.constexpr = TILING.blocks + (TILING.rope > 0 and not TILING.streamed)
    keys, values = (), ()
    for i in tl.static_range(BLOCKS):
        if i < TILING.blocks:
            first = first_column + i * TILING.columns
            block = _load_keys(tile, first, dtype, TILING.columns, False, TILING)
            block = opaque(block) if TILING.opaque else block
        else:
            block = _load_keys(tile, 0, dtype, TILING.rope_columns, True, TILING)
        if TILING.pairs:
            even, odd = widen(block, TILING.format, TILING.pairs, True)
            keys += (_swapped(even), _swapped(odd))
            if i < TILING.blocks:
                # A key with a NaN has a NaN score, so its value need not keep it. Hopper's
                # products take both from one copy in shared memory.
                values += widen(block, TILING.format, TILING.pairs, TILING.branches == 2)
        else:
            keys += (_swapped(block),)
            if i < TILING.blocks:
                values += (block,)
    return keys, values


@triton.jit
def _streamed_scores(scores, queries, tile, OF_ROPE: tl.constexpr, TILING: tl.constexpr):
    WIDTH: tl.constexpr = TILING.rope if OF_ROPE else TILING.latent
    q, rows, live = queries
    for first in range(0, WIDTH, STREAMED_COLUMNS):
        query = load_rows(q, rows, live, first + tl.arange(0, STREAMED_COLUMNS), WIDTH)
        keys = _load_keys(tile, first, query.dtype, STREAMED_COLUMNS, OF_ROPE, TILING)
        scores = tl.dot(query, keys.T, scores, input_precision="ieee")
    return scores


@triton.jit
def summed_products(queries, keys, ROWS: tl.constexpr):
    """Returns the scores, in a form that Triton divides between warps by rows and by keys.

    It would give one division to all the products that depend on each other, and warps would then
    repeat each other's work. It follows no dependence through a transpose, and cannot fuse `fma`.
    """
    scores = tl.dot(queries[0], keys[0], input_precision="ieee")
    scores = scores.T if ROWS > 16 else scores
    for i in tl.static_range(1, len(keys)):
        part = tl.dot(queries[i], keys[i], input_precision="ieee")
        scores = tl.fma(part.T if ROWS > 16 else part, 1.0, scores)
    return scores.T if ROWS > 16 else scores


@triton.jit
def score_tile(queries, keys, tile, ROWS: tl.constexpr, TILING: tl.constexpr):
    """Returns a tile's unscaled scores."""
    KEYS: tl.constexpr = tile.live.shape[0]
    if TILING.streamed:
        scores = _streamed_scores(
            tl.zeros([ROWS, KEYS], tl.float32), queries[0], tile, False, TILING
        )
        scores = _streamed_scores(scores, queries[1], tile, True, TILING)
    elif TILING.warps:
        scores = tl.zeros([keys[0].shape[0], ROWS, KEYS], tl.float32)
        for i in tl.static_range(len(keys)):
            scores = tl.dot(queries[0][i], keys[i], scores, input_precision="ieee")
        scores = tl.sum(scores, 0)
    else:
        scores = summed_products(queries[0], keys, ROWS)
    return scores * queries[1][:, None] if TILING.pairs else scores
