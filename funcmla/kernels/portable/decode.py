"""Absorbed attention over pages: every head reads the same rows, as keys and as values."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import View, view
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import (
    begin_walk,
    next_piece,
    walking,
    write_record,
)
from funcmla.kernels.device.formats import PLAIN, load_scale
from funcmla.kernels.device.latent_tiles import (
    KeyTile,
    Widths,
    load_queries,
    score_tile,
    store_piece,
)
from funcmla.kernels.device.mods import (
    clear_keys,
    decode_rows,
    masked,
    remaining_scale,
    rescored,
    weigh,
)
from funcmla.kernels.device.requests import load_page, visible_keys
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.softmax import FLOOR, softmax_end
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import decode_tile, padded


@triton.jit
def _pages_at(table, piece, at, stop, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """Returns the page of each of a tile's keys, or one number if the tile lies in one page."""
    key = at if PAGE % KEYS == 0 else at + tl.arange(0, KEYS)
    return load_page(table, piece.request, key // PAGE, key < stop)


@triton.jit
def paged_decode(
    q_latent, q_rope, pages, cache_scale, requests, table, split, out, lse, scale,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, WIDTHS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STRIDE: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = q_latent.base.dtype.element_ty
    stored_scale = 1.0 if WIDTHS.format == PLAIN else load_scale(cache_scale)
    scale *= stored_scale
    COLUMNS: tl.constexpr = WIDTHS.columns
    ACROSS: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    first_column, lane = tl.program_id(0) % ACROSS * COLUMNS, tl.program_id(0) // ACROSS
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
            held = load_queries(q_latent, q_rope, token, head, q_live, WIDTHS)

            top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
            sums = tl.zeros([ROWS, COLUMNS], tl.float32)
            stop = tl.minimum(piece.first_key + piece.tiles * KEYS, piece.sight.key_to)
            page = _pages_at(table, piece, piece.first_key, stop, PAGE, KEYS)
            # Unless the loop starts at 0, Triton 3.9 loses track of alignment and loads single
            # elements. With many rows, whatever it hoisted out of the loop would be spilled.
            for done in tl.range(0, stop - piece.first_key, KEYS, disable_licm=ROWS > 32):
                at = piece.first_key + done
                key = at + tl.arange(0, KEYS)
                if WIDTHS.packing is None and PAGE % KEYS == 0 and PAGE * STRIDE < 2**31:
                    # A tile's rows then differ by constants, which take no registers.
                    start = page.to(tl.int64) * pages.strides[0] + at % PAGE * STRIDE
                    tile = View(pages.base + start, pages.strides)
                    rows = tl.arange(0, KEYS) * STRIDE
                else:
                    tile, rows = pages, offsets(pages, page, key % PAGE)
                # As an unsigned number, a key before the first in range is past the last.
                in_range = tl.maximum(stop - key_from, 0).to(tl.uint32)
                live = (tl.arange(0, KEYS) + (at - key_from)).to(tl.uint32) < in_range
                keys = KeyTile(tile, rows, live, (page, key % PAGE))
                # The loop carries the next page number, so tile loads never wait for the table.
                page = _pages_at(table, piece, at + KEYS, stop, PAGE, KEYS)
                scores, latent = score_tile(held, keys, first_column, dtype, ROWS, WIDTHS)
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
            store_piece(split, out, lse, piece, first_column, result, row_lse, LATENT)


def refusal(call: Decode) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    stride = {"STRIDE": call.cache.pages.stride(1)}
    return launch_split(launch, target, call, tiled(paged_decode, target, call, stride))


def tiled(kernel: Any, target: Target, call: Decode, arguments: dict[str, Any]) -> Launch:
    """Returns a portable kernel's launch, with the tile that suits the call."""
    cache = call.cache
    widths, itemsize = (cache.latent, cache.rope), call.q_latent.element_size()
    stored = cache.format > 0, cache.packing.block if cache.packing else 0
    tile = decode_tile(target, call.requests.heads, *widths, itemsize, *stored)
    columns = tile.streamed or padded(cache.latent), padded(cache.rope)
    opaque = bool(cache.packing and target.capability and itemsize == 2)
    shared = {
        "q_latent": view(call.q_latent),
        "q_rope": view(call.q_rope),
        "pages": cache.rows(),
        "cache_scale": cache.scale,
        "WIDTHS": Widths(*widths, *columns, tile.streamed > 0, cache.format, cache.packing, opaque),
        "ROWS": tile.rows,
        "KEYS": tile.keys,
    }
    grid = target.cores * tile.per_core, -(-cache.latent // columns[0])
    return Launch(kernel, grid, shared | arguments, tile.options(target))
