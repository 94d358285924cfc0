"""Absorbed attention over a float8 cache on Hopper, in four warp groups.

One walks the work and loads, one does scores and softmax, and two each sum half of the output.
The keys are widened in registers, so neither they nor the queries are rounded. If `ROUNDED`, the
queries are rounded to float8, and only the values are widened.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from funcmla.kernels.arguments import NodeShape, view
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import begin_walk
from funcmla.kernels.device.formats import fitting, load_scale
from funcmla.kernels.device.nodes import leaf, packed
from funcmla.kernels.device.segments import segment_end, unit_for
from funcmla.kernels.hopper.barriers import entry, signal, wait_for
from funcmla.kernels.hopper.copies import copyable, prefetch_integers
from funcmla.kernels.hopper.decode_limits import key_arguments, shared_refusal
from funcmla.kernels.hopper.decode_loader import KEYS, announced
from funcmla.kernels.hopper.float8_loader import allocate, load
from funcmla.kernels.hopper.float8_products import add_values
from funcmla.kernels.hopper.float8_scoring import allocate_rows, score
from funcmla.kernels.hopper.layouts import accumulator, each_column, each_row, in_every_warp
from funcmla.kernels.hopper.segment_ends import take_ends
from funcmla.kernels.hopper.transposed_softmax import allocate_softmax, has_risen
from funcmla.kernels.hopper.transposed_sums import scaled, store_columns, store_segment
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import Tile, float8_tiles


@gluon.jit
def _add_tiles(shared, softmax, first, stop, SIDE: gl.constexpr):
    ROWS: gl.constexpr = softmax.tops.shape[0]
    HALF: gl.constexpr = shared.latents.shape[2] // 2
    sums = ()
    for _ in gl.static_range(HALF // 64):
        sums += (gl.zeros([64, ROWS], gl.float32, accumulator(ROWS)),)
    gl.assume(stop > first)
    for tile in range(first, stop):
        wait_for(shared.scored, tile)
        if has_risen(softmax, tile):
            sums = scaled(sums, entry(softmax.shrinks, tile).load(each_column(accumulator(ROWS))))
        held = (tile + 1 < stop) & (ROWS == 64)
        sums = add_values(shared, softmax.weights, tile, sums, held, SIDE * HALF // 2)
        signal(shared.freed, tile)
    return sums


@gluon.jit
def _leaf(shared, n, sums, cache_scale, SIDE: gl.constexpr):
    """Returns the n-th segment's node. No mean of stored values passes the largest float8."""
    stored_scale, words = load_scale(cache_scale), ()
    factor, scale = fitting(448 * stored_scale, 14)
    by_row: gl.constexpr = each_column(sums[0].type.layout)
    norm, row_lse = take_ends(shared, n, SIDE, by_row)
    factor = (norm * (stored_scale * factor))[None, :]
    for i in gl.static_range(0, len(sums), 2):
        words += (packed(sums[i], sums[i + 1], factor).permute((1, 0)),)
    return leaf(gl.convert_layout(row_lse, each_row(words[0].type.layout), True), scale, words)


@gluon.jit
def _sum(
    shared, softmax, results, cache_scale, unit,
    SIDE: gl.constexpr, NARROW: gl.constexpr, SHAPE: gl.constexpr,
):  # fmt: skip
    """Accumulates and stores one half of the output's columns, for every piece."""
    HALF: gl.constexpr = shared.latents.shape[2] // 2
    split, out, _ = results
    first, pieces, segments, depth = 0, 0, 0, 0
    piece = announced(shared, pieces)
    while piece.tiles > 0:
        if SHAPE is None:
            sums = _add_tiles(shared, softmax, first, first + piece.tiles, SIDE)
            first += piece.tiles
            wait_for(shared.summed, pieces)
            sums = scaled(sums, entry(shared.norms, pieces).load(each_column(sums[0].type.layout)))
            again = announced(shared, pieces)
            store_columns(split, out, again, sums, SIDE * HALF, 2 * HALF, NARROW)
        else:
            tile = piece.first_key // KEYS
            stop = tile + piece.tiles
            while tile < stop:
                count = segment_end(split.tree, tile, stop) - tile
                sums = _add_tiles(shared, softmax, first, first + count, SIDE)
                again = announced(shared, pieces)
                node = _leaf(shared, segments, sums, cache_scale, SIDE)
                depth = store_segment(results, again, unit, tile, depth, node, SIDE, SHAPE)
                first, tile, segments = first + count, tile + count, segments + 1
        pieces += 1
        piece = announced(shared, pieces)


@gluon.jit
def float8_decode(
    q_latent, q_rope, pages, latent_keys, rope_keys, cache_scale, requests, table, split, out, lse,
    scale,
    LATENT: gl.constexpr, ROPE: gl.constexpr, PAGE: gl.constexpr, ROW_BYTES: gl.constexpr,
    ROWS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, ROUNDED: gl.constexpr,
    NARROW: gl.constexpr, MODS: gl.constexpr, SHAPE: gl.constexpr,
):  # fmt: skip
    prefetch_integers(requests.query_start, requests.size + 1)
    prefetch_integers(requests.key_to, requests.size)
    shared = allocate(LATENT, ROWS, STAGES)
    rows = allocate_rows(gl.float8e4nv if ROUNDED else gl.float16, ROWS, LATENT)
    softmax = allocate_softmax(ROWS, STAGES)
    fence_async_shared()
    walk = begin_walk(requests, table, split, gl.program_id(0), in_every_warp(), ROWS, KEYS)
    COPIED: gl.constexpr = latent_keys is None
    # The scoring group gets the registers that the others leave.
    SUMMING: gl.constexpr = 168 if ROWS == 64 else 136
    q, results = (q_latent, q_rope), (split, out, lse)
    unit = 0 if SHAPE is None else unit_for(split.tree, walk.share)
    gl.warp_specialize(
        [
            (score, (
                shared, rows, softmax, q, cache_scale, requests, split, lse, scale,
                ROPE, COPIED, NARROW, MODS,
            )),
            (_sum, (shared, softmax, results, cache_scale, unit, gl.constexpr(0), NARROW, SHAPE)),
            (_sum, (shared, softmax, results, cache_scale, unit, gl.constexpr(1), NARROW, SHAPE)),
            (load, (
                shared, q_latent, (pages, latent_keys, rope_keys), requests, table, split, walk,
                PAGE, ROPE, ROW_BYTES,
            )),
        ],
        [4, 4, 4 if COPIED else 1],
        [SUMMING, SUMMING, 40 if COPIED else 24],
    )  # fmt: skip


def refusal(call: Decode) -> str | None:
    """Returns why this kernel cannot take the call, if it cannot."""
    if call.cache.packing:
        return "the cache is packed"
    if call.cache.pages.shape[:2].numel() >= 2**31:
        return "the cache has 2**31 rows or more"
    return shared_refusal(call) or (None if call.cache.format else "the cache is not float8")


def _tile_arguments(call: Decode, tile: Tile) -> dict[str, Any]:
    """Every tile does the same arithmetic for a row, so invariant decode may take any."""
    latent = call.cache.latent
    shape = NodeShape(tile.rows, tile.keys, latent, latent // 4, True) if call.invariant else None
    # Float16 partial results pay with many rows, and bfloat16's own rounding is coarser.
    narrow = tile.rows > 16 and call.q_latent.dtype == torch.bfloat16
    return {"ROWS": tile.rows, "STAGES": tile.stages, "NARROW": narrow, "SHAPE": shape}


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    tile, others = float8_tiles(call.requests.heads, call.rows, call.keys // target.cores)
    arguments = {
        "q_latent": view(copyable(call.q_latent)),
        "q_rope": view(copyable(call.q_rope)),
        **key_arguments(call, call.cache.latent),
        "cache_scale": call.cache.scale,
        "KEYS": KEYS.value,
        "ROUNDED": call.float8_products,
        **_tile_arguments(call, tile),
    }
    options = {"num_warps": 4, "maxnreg": 128}
    decode = Launch(float8_decode, (target.cores, 1), arguments, options)
    unused = [decode._replace(arguments=_tile_arguments(call, x)) for x in others]
    return launch_split(launch, target, call, decode, unused)
