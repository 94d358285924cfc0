"""Absorbed attention over pages: every head reads the same rows, as keys and as values."""

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import NodeShape, View
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import (
    Piece,
    begin_walk,
    next_piece,
    walking,
    write_record,
)
from funcmla.kernels.device.formats import PLAIN, load_scale
from funcmla.kernels.device.latent_sums import attend_tile, empty_state, store_piece, store_segment
from funcmla.kernels.device.latent_tiles import KeyTile, as_loaded, load_queries
from funcmla.kernels.device.mods import clear_keys, decode_rows
from funcmla.kernels.device.requests import load_page, visible_keys
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.segments import segment_end
from funcmla.kernels.portable.tiling import tile_for, tiled
from funcmla.kernels.runtime.launch import Launcher
from funcmla.kernels.targets import Target


@triton.jit
def _pages_at(table, piece, at, stop, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """Returns the page of each of a tile's keys, or one number if the tile lies in one page."""
    key = at if PAGE % KEYS == 0 else at + tl.arange(0, KEYS)
    return load_page(table, piece.request, key // PAGE, key < stop)


@triton.jit
def _attend_piece(
    held, pages, requests, table, piece, first_column, scale, dtype: tl.constexpr,
    PAGE: tl.constexpr, TILING: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    STRIDE: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    STAGES: tl.constexpr = 2 if TILING.branches else None
    STEP: tl.constexpr = STRIDE // 2 if TILING.pairs else STRIDE
    row, key_from = piece.first_row + tl.arange(0, ROWS), piece.sight.key_from
    limit = visible_keys(requests, piece.sight, row // requests.heads)
    visible = tl.maximum(limit - key_from, 0).to(tl.uint32)
    queries = decode_rows(requests, piece, row[:, None])
    clear_from, clear_to = clear_keys(requests, piece, piece.sight.key_to, MODS)
    state = empty_state(held, ROWS, KEYS, TILING)
    stop = tl.minimum(piece.first_key + piece.tiles * KEYS, piece.sight.key_to)
    page, count = _pages_at(table, piece, piece.first_key, stop, PAGE, KEYS), stop - piece.first_key
    # Unless the loop starts at 0, Triton 3.9 loses track of alignment and loads single elements.
    for done in tl.range(0, count, KEYS, num_stages=STAGES, disable_licm=TILING.crowded):
        at = piece.first_key + done
        key = at + tl.arange(0, KEYS)
        if TILING.packing is None and PAGE % KEYS == 0 and PAGE * STEP < 2**31:
            # A tile's rows then differ by constants, which take no registers.
            start = page.to(tl.int64) * pages.strides[0] + at % PAGE * STEP
            source, rows = View(pages.base + start, pages.strides), tl.arange(0, KEYS) * STEP
        else:
            source, rows = pages, offsets(pages, page, key % PAGE)
        # As an unsigned number, a key before the first in range is past the last.
        index = (tl.arange(0, KEYS) + (at - key_from)).to(tl.uint32)
        live = index < tl.maximum(stop - key_from, 0).to(tl.uint32)
        tile = KeyTile(source, rows, live, (page, key % PAGE))
        # The loop carries the next page number, so tile loads never wait for the table.
        page = _pages_at(table, piece, at + KEYS, stop, PAGE, KEYS)
        seen, unclear = (
            index[None, :] < visible[:, None],
            (at < clear_from) | (at + KEYS > clear_to),
        )
        state = attend_tile(
            state, held, tile, first_column, done, requests, queries, key[None, :], seen, unclear,
            scale, dtype, TILING, MODS,
        )  # fmt: skip
    return state


@triton.jit
def _zeroed(held):
    zeros = ()
    for i in tl.static_range(len(held[0])):
        zeros += (tl.zeros_like(held[0][i]),)
    return zeros, held[1]


@triton.jit
def _attend_and_store(
    inputs, results, piece, part, walk, depth, first_column,
    PAGE: tl.constexpr, TILING: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    STRIDE: tl.constexpr, MODS: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """`part` is the piece, or in invariant decode one segment of it. Returns the stack's depth."""
    q, pages, requests, table, scale, stored_scale = inputs
    split, out, lse = results
    dtype: tl.constexpr = q[0].base.dtype.element_ty
    # Hopper's products take queries from shared memory only if they were just loaded, or are a
    # loop's variable. Converted ones would overflow the registers, so they get a loop of one turn.
    IN_A_LOOP: tl.constexpr = TILING.pairs > 0 and TILING.branches == 2
    row, q_live = piece.first_row + tl.arange(0, ROWS), tl.arange(0, ROWS) < piece.rows
    held = load_queries(q[0], q[1], row // requests.heads, row % requests.heads, q_live, TILING)
    for _ in range(tl.minimum(part.tiles, 1)):
        state = _attend_piece(
            held, pages, requests, table, part, first_column, scale, dtype,
            PAGE, TILING, ROWS, KEYS, STRIDE, MODS,
        )  # fmt: skip
        if SHAPE is None:
            store_piece(
                state, split, out, lse, piece, first_column, scale, stored_scale, TILING, MODS
            )
        else:
            depth = store_segment(
                state, split, out, lse, piece, walk, part.first_key // KEYS, depth, first_column,
                scale, stored_scale, TILING, MODS, SHAPE,
            )  # fmt: skip
        if IN_A_LOOP:
            held = _zeroed(held)
    return depth


@triton.jit
def paged_decode(
    q_latent, q_rope, pages, cache_scale, requests, table, split, out, lse, scale,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, TILING: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STRIDE: tl.constexpr, MODS: tl.constexpr,
    SHAPE: tl.constexpr,
):  # fmt: skip
    stored_scale = 1.0 if TILING.format == PLAIN else load_scale(cache_scale)
    scale *= stored_scale
    pages = as_loaded(pages, TILING)
    COLUMNS: tl.constexpr = TILING.columns * TILING.blocks
    ACROSS: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    first_column, lane = tl.program_id(0) % ACROSS * COLUMNS, tl.program_id(0) // ACROSS
    walk = begin_walk(requests, table, split, lane, tl.arange(0, 128), ROWS, KEYS)
    while walking(walk, requests):
        piece, extent, walk = next_piece(walk, requests, table, split, ROWS, KEYS)
        if piece.tiles > 0:
            write_record(split, walk, piece, extent)
            inputs = (q_latent, q_rope), pages, requests, table, scale, stored_scale
            results, depth = (split, out, lse), lane * 0
            if SHAPE is None:
                _attend_and_store(
                    inputs, results, piece, piece, walk, depth, first_column,
                    PAGE, TILING, ROWS, KEYS, STRIDE, MODS, SHAPE,
                )  # fmt: skip
            else:
                tile = piece.first_key // KEYS
                stop = tile + piece.tiles
                while tile < stop:
                    end = segment_end(split.tree, tile, stop)
                    part = Piece(
                        piece.request, piece.first_row, piece.rows, tile * KEYS, end - tile,
                        piece.slot, piece.sight,
                    )  # fmt: skip
                    depth = _attend_and_store(
                        inputs, results, piece, part, walk, depth, first_column,
                        PAGE, TILING, ROWS, KEYS, STRIDE, MODS, SHAPE,
                    )  # fmt: skip
                    tile = end


def refusal(call: Decode) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    heads, stride = call.requests.heads, {"STRIDE": call.cache.pages.stride(1), "SHAPE": None}
    if call.invariant:
        # Tiles sum in different orders, so prompts must take decode's.
        tile = tile_for(target, call, heads)
        decode = tiled(paged_decode, target, call, tile, stride)
        tiling = decode.arguments["TILING"]
        strip = tiling.columns * tiling.blocks
        decode.arguments["SHAPE"] = NodeShape(tile.rows, tile.keys, tiling.latent, strip)
        return launch_split(launch, target, call, decode)
    # A request's rows are at least its heads, and no tile has more than 64.
    counts = max(call.rows, heads), heads, max(heads, 32), max(heads, 64)
    tiles = dict.fromkeys(tile_for(target, call, rows) for rows in counts)
    decode, *others = (tiled(paged_decode, target, call, tile, stride) for tile in tiles)
    return launch_split(launch, target, call, decode, others)
