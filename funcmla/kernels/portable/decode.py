"""Absorbed attention over pages: every head reads the same rows, as keys and as values."""

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import View, view
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import (
    begin_walk,
    next_piece,
    slot_lses,
    slot_sums,
    walking,
    write_record,
)
from funcmla.kernels.device.formats import PLAIN, dequantise, load_scale
from funcmla.kernels.device.mods import (
    clear_keys,
    decode_rows,
    masked,
    remaining_scale,
    rescored,
    weigh,
)
from funcmla.kernels.device.requests import load_page, visible_keys
from funcmla.kernels.device.rows import load_rows, offsets, store_rows
from funcmla.kernels.device.softmax import FLOOR, softmax_end
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import decode_tile, padded

STREAMED_COLUMNS = tl.constexpr(32)


@triton.jit
def _pages_at(table, piece, at, stop, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """Returns the page of each of a tile's keys, or one number if the tile lies in one page."""
    key = at if PAGE % KEYS == 0 else at + tl.arange(0, KEYS)
    return load_page(table, piece.request, key // PAGE, key < stop)


@triton.jit
def _streamed_scores(
    scores, q, q_rows, q_live, pages, rows, live,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """Returns `scores` plus the products of queries and keys that are too wide to hold.

    It takes a few columns at a time, and reads the queries again for each tile.
    """
    for first in range(0, WIDTH, STREAMED_COLUMNS):
        columns = first + tl.arange(0, STREAMED_COLUMNS)
        query = load_rows(q, q_rows, q_live, columns, WIDTH)
        keys = dequantise(load_rows(pages, rows, live, columns, WIDTH, FIRST), query.dtype, FORMAT)
        scores = tl.dot(query, keys.T, scores, input_precision="ieee")
    return scores


@triton.jit
def paged_decode(
    q_latent, q_rope, pages, cache_scale, requests, table, split, out, lse, scale,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, ROPE_COLUMNS: tl.constexpr,
    STREAMED: tl.constexpr, STRIDE: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = q_latent.base.dtype.element_ty
    stored_scale = 1.0 if FORMAT == PLAIN else load_scale(cache_scale)
    scale *= stored_scale
    ACROSS: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    columns = tl.arange(0, COLUMNS) + tl.program_id(0) % ACROSS * COLUMNS
    lane = tl.program_id(0) // ACROSS
    walk = begin_walk(requests, table, split, lane, tl.arange(0, 128), ROWS, KEYS)
    while walking(walk, requests):
        piece, extent, walk = next_piece(walk, requests, table, split, ROWS, KEYS)
        if piece.tiles > 0:
            write_record(split, walk, piece, extent)
            row, q_live = piece.first_row + tl.arange(0, ROWS), tl.arange(0, ROWS) < piece.rows
            token, head = row // requests.heads, row % requests.heads
            key_from, limit = piece.sight.key_from, visible_keys(requests, piece.sight, token)
            seen = tl.maximum(limit - key_from, 0).to(tl.uint32)
            queries = decode_rows(requests, piece, row[:, None])
            clear_from, clear_to = clear_keys(requests, piece, piece.sight.key_to, MODS)
            latent_rows, rope_rows = offsets(q_latent, token, head), offsets(q_rope, token, head)
            if not STREAMED:
                query = load_rows(q_latent, latent_rows, q_live, columns, LATENT)
                if ROPE:
                    query_rope = load_rows(
                        q_rope, rope_rows, q_live, tl.arange(0, ROPE_COLUMNS), ROPE
                    )

            top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
            sums = tl.zeros([ROWS, COLUMNS], tl.float32)
            stop = tl.minimum(piece.first_key + piece.tiles * KEYS, piece.sight.key_to)
            page = _pages_at(table, piece, piece.first_key, stop, PAGE, KEYS)
            # Unless the loop starts at 0, Triton 3.9 loses track of alignment and loads single
            # elements. With many rows, whatever it hoisted out of the loop would be spilled.
            for done in tl.range(0, stop - piece.first_key, KEYS, disable_licm=ROWS > 32):
                at = piece.first_key + done
                key = at + tl.arange(0, KEYS)
                if PAGE % KEYS == 0 and PAGE * STRIDE < 2**31:
                    # A tile's rows then differ by constants, which take no registers.
                    start = page.to(tl.int64) * pages.strides[0] + at % PAGE * STRIDE
                    tile = View(pages.base + start, pages.strides)
                    rows = tl.arange(0, KEYS) * STRIDE
                else:
                    tile, rows = pages, offsets(pages, page, key % PAGE)
                # As an unsigned number, a key before the first in range is past the last.
                in_range = tl.maximum(stop - key_from, 0).to(tl.uint32)
                live = (tl.arange(0, KEYS) + (at - key_from)).to(tl.uint32) < in_range
                # The loop carries the next page number, so tile loads never wait for the table.
                page = _pages_at(table, piece, at + KEYS, stop, PAGE, KEYS)
                latent = dequantise(load_rows(tile, rows, live, columns, LATENT), dtype, FORMAT)
                scores = tl.zeros([ROWS, KEYS], tl.float32)
                if STREAMED:
                    scores = _streamed_scores(
                        scores, q_latent, latent_rows, q_live, tile, rows, live, LATENT, 0, FORMAT
                    )
                    scores = _streamed_scores(
                        scores, q_rope, rope_rows, q_live, tile, rows, live, ROPE, LATENT, FORMAT
                    )
                else:
                    if ROPE:
                        rope = load_rows(tile, rows, live, tl.arange(0, ROPE_COLUMNS), ROPE, LATENT)
                        rope = dequantise(rope, dtype, FORMAT)
                        scores = tl.dot(query_rope, rope.T, scores, input_precision="ieee")
                    scores = tl.dot(query, latent.T, scores, input_precision="ieee")
                scores = rescored(requests, scores, scale, queries, key[None, :], MODS)
                if MODS.mask is not None:
                    if (at < clear_from) | (at + KEYS > clear_to):
                        scores = masked(requests, scores, queries, key[None, :], MODS)
                index = (key - key_from).to(tl.uint32)
                scores = tl.where(index[None, :] < seen[:, None], scores, -float("inf"))
                weights, shrink, top, total = weigh(scores, scale, top, total, MODS)
                sums = tl.dot(
                    weights.to(dtype), latent, sums * shrink[:, None], input_precision="ieee"
                )

            norm, row_lse = softmax_end(top * remaining_scale(scale, MODS), total)
            result = sums * (norm * stored_scale)[:, None]
            if piece.slot < 0:
                store_rows(out.base, row, q_live, columns, result, LATENT)
                tl.store(lse + row, row_lse, q_live)
            else:
                in_slot = piece.slot * ROWS + tl.arange(0, ROWS)
                store_rows(slot_sums(split), in_slot, q_live, columns, result, LATENT)
                tl.store(slot_lses(split) + in_slot, row_lse, q_live)


def refusal(call: Decode) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    cache = call.cache
    widths, itemsize = (cache.latent, cache.rope), call.q_latent.element_size()
    tile = decode_tile(target, call.requests.heads, *widths, itemsize, cache.format > 0)
    columns = tile.streamed or padded(cache.latent)
    arguments = {
        "q_latent": view(call.q_latent),
        "q_rope": view(call.q_rope),
        "pages": view(cache.pages),
        "cache_scale": cache.scale,
        "FORMAT": cache.format,
        "STRIDE": cache.pages.stride(1),
        "ROWS": tile.rows,
        "KEYS": tile.keys,
        "COLUMNS": columns,
        "ROPE_COLUMNS": padded(cache.rope),
        "STREAMED": tile.streamed > 0,
    }
    across = -(-cache.latent // columns)
    grid = target.cores * tile.per_core, across
    return launch_split(
        launch, target, call, Launch(paged_decode, grid, arguments, tile.options(target))
    )
