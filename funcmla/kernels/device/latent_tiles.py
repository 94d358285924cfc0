"""The steps of absorbed attention that the portable dense and sparse kernels share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.arguments import Packing
from funcmla.kernels.device.cache_rows import load_packed_latent, load_packed_rope
from funcmla.kernels.device.decode_work import slot_lses, slot_sums
from funcmla.kernels.device.formats import dequantise
from funcmla.kernels.device.rows import load_rows, offsets, store_rows

STREAMED_COLUMNS = tl.constexpr(32)


@dataclass(frozen=True)
class Widths:
    """What a kernel takes as `WIDTHS`. A program sums `columns` of the latent."""

    latent: int
    rope: int
    columns: int
    rope_columns: int
    streamed: bool  # the queries are too wide to hold, and are read again for each tile
    format: int
    packing: Packing | None
    # Hide that latents were loaded as bytes, or they get a layout that NVIDIA's transposing load
    # from shared memory cannot fill.
    opaque: bool


class KeyTile(NamedTuple):
    pages: Any
    rows: Any  # offsets from `pages`
    live: Any
    at: Any  # the pages and the rows in them, for packed rows


@triton.jit
def load_queries(q_latent, q_rope, token, head, live, WIDTHS: tl.constexpr):
    """Returns what `score_tile` needs of some rows' queries."""
    latent_rows, rope_rows = offsets(q_latent, token, head), offsets(q_rope, token, head)
    if WIDTHS.streamed:
        return (q_latent, latent_rows, live), (q_rope, rope_rows, live)
    else:
        query = load_rows(q_latent, latent_rows, live, tl.arange(0, WIDTHS.columns), WIDTHS.latent)
        if WIDTHS.rope:
            columns = tl.arange(0, WIDTHS.rope_columns)
            return query, load_rows(q_rope, rope_rows, live, columns, WIDTHS.rope)
        else:
            return (query,)


@triton.jit
def _load_keys(
    tile, first, dtype: tl.constexpr, COUNT: tl.constexpr, OF_ROPE: tl.constexpr,
    WIDTHS: tl.constexpr,
):  # fmt: skip
    """Returns `COUNT` columns of a tile's latents or of its rope keys, from `first` on."""
    PACKING: tl.constexpr = WIDTHS.packing
    pages, rows, live, at = tile
    columns = first + tl.arange(0, COUNT)
    if PACKING is None:
        WIDTH: tl.constexpr = WIDTHS.rope if OF_ROPE else WIDTHS.latent
        stored = load_rows(pages, rows, live, columns, WIDTH, WIDTHS.latent if OF_ROPE else 0)
        return dequantise(stored, dtype, WIDTHS.format)
    elif OF_ROPE:
        return load_packed_rope(pages, at, live, columns, WIDTHS.rope, PACKING).to(dtype)
    else:
        latent = load_packed_latent(pages, at, live, first, COUNT, WIDTHS.latent, PACKING)
        return latent.to(dtype)


@triton.jit
def opaque(values):
    """Returns 16-bit values, such that NVIDIA's compiler cannot tell how they were made."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)


@triton.jit
def _streamed_scores(scores, queries, tile, OF_ROPE: tl.constexpr, WIDTHS: tl.constexpr):
    WIDTH: tl.constexpr = WIDTHS.rope if OF_ROPE else WIDTHS.latent
    q, rows, live = queries
    for first in range(0, WIDTH, STREAMED_COLUMNS):
        query = load_rows(q, rows, live, first + tl.arange(0, STREAMED_COLUMNS), WIDTH)
        keys = _load_keys(tile, first, query.dtype, STREAMED_COLUMNS, OF_ROPE, WIDTHS)
        scores = tl.dot(query, keys.T, scores, input_precision="ieee")
    return scores


@triton.jit
def score_tile(
    queries, tile, first_column, dtype: tl.constexpr, ROWS: tl.constexpr, WIDTHS: tl.constexpr,
    branch=None,
):  # fmt: skip
    """Returns a tile's unscaled scores, and this program's columns of its latents.

    A `branch` is a true condition, under which the products are made. See `sparse_decode`.
    """
    latent = _load_keys(tile, first_column, dtype, WIDTHS.columns, False, WIDTHS)
    if WIDTHS.opaque:
        latent = opaque(latent)
    scores = tl.zeros([ROWS, latent.shape[0]], tl.float32)
    if WIDTHS.streamed:
        scores = _streamed_scores(scores, queries[0], tile, False, WIDTHS)
        scores = _streamed_scores(scores, queries[1], tile, True, WIDTHS)
    else:
        if WIDTHS.rope:
            rope = _load_keys(tile, 0, dtype, WIDTHS.rope_columns, True, WIDTHS).T
        if branch is None:
            if WIDTHS.rope:
                scores = tl.dot(queries[1], rope, scores, input_precision="ieee")
            scores = tl.dot(queries[0], latent.T, scores, input_precision="ieee")
        else:
            across = latent.T
            if branch:
                scores = tl.dot(queries[0], across, input_precision="ieee")
                if WIDTHS.rope:  # a plain sum would be fused, and chain the two products
                    scores = tl.fma(tl.dot(queries[1], rope, input_precision="ieee"), 1.0, scores)
    return scores, latent


@triton.jit
def store_piece(split, out, lse, piece, first_column, result, row_lse, LATENT: tl.constexpr):
    """Writes a whole item's state to the output, and part of one to its slot."""
    row, columns = tl.arange(0, result.shape[0]), first_column + tl.arange(0, result.shape[1])
    if piece.slot < 0:
        store_rows(out.base, piece.first_row + row, row < piece.rows, columns, result, LATENT)
        tl.store(lse + piece.first_row + row, row_lse, row < piece.rows)
    else:
        in_slot = piece.slot * result.shape[0] + row
        store_rows(slot_sums(split), in_slot, row < piece.rows, columns, result, LATENT)
        tl.store(slot_lses(split) + in_slot, row_lse, row < piece.rows)
