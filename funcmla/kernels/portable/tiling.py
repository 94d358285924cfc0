"""Fitting the portable dense and sparse kernels to a call: their tile, and how they read rows."""

from typing import Any

from funcmla.kernels.arguments import view
from funcmla.kernels.decode_call import Decode
from funcmla.kernels.device.float8_pairs import (
    BY_HARDWARE,
    BY_SHIFTS,
    IN_TRITON,
    WITHOUT_SUBNORMALS,
)
from funcmla.kernels.device.formats import E4M3FN
from funcmla.kernels.device.latent_tiles import Tiling
from funcmla.kernels.generated import PLAIN_ATTENTION
from funcmla.kernels.runtime.launch import Launch
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import Tile, aligned, decode_tile, padded


def has_pairs(call: Decode) -> bool:
    """Returns whether the cache is float8 that can be read two columns at a time."""
    pages, latent, rope, code, _, packing = call.cache
    if not code or packing or call.q_latent.itemsize != 2 or pages.stride(2) != 1:
        return False
    return not any(n % 2 for n in (*pages.stride()[:2], latent, rope, pages.data_ptr()))


def tile_for(target: Target, call: Decode, rows: int) -> Tile:
    """Returns the tile for requests of so many rows."""
    cache = call.cache
    sizes = cache.latent, cache.rope, call.q_latent.itemsize
    if cache.packing:
        return decode_tile(target, rows, *sizes, "other", cache.packing.block)
    if cache.latent % 16 or not aligned(cache.pages):
        # Triton then loads nothing ahead, and may hold a tile twice: as keys and as values.
        return decode_tile(target, 1, *sizes, "other")
    stored = "float8" if cache.format else "decode"
    tile = decode_tile(target, rows, *sizes, stored)
    if tile.branches == 1 and call.mods is not PLAIN_ATTENTION:
        # If a mod ignores the scores, Triton drops their product and gives this tile two buffers.
        return decode_tile(target, 2 * tile.rows, *sizes, stored)
    return tile


def _widening(target: Target, code: int) -> int:
    if target.capability and code == E4M3FN.value:
        how = BY_HARDWARE if target.capability >= 89 else BY_SHIFTS
    else:
        how = WITHOUT_SUBNORMALS if target.name in ("gfx908", "gfx90a") else IN_TRITON
    return int(how.value)


def _tiling(target: Target, call: Decode, tile: Tile) -> Tiling:
    cache, warps = call.cache, tile.warps if tile.by_warp else 0
    pairs = has_pairs(call) and not tile.streamed
    least = 16 * max(warps, 1) * (2 if pairs else 1)  # a product is at least 16 deep
    columns = tile.streamed or max(min(padded(cache.latent), tile.block), least)
    blocks = 1 if tile.streamed else -(-cache.latent // columns)
    return Tiling(
        latent=cache.latent,
        rope=cache.rope,
        columns=columns,
        blocks=blocks,
        rope_columns=max(padded(cache.rope), least),
        warps=warps,
        streamed=tile.streamed > 0,
        format=cache.format,
        packing=cache.packing,
        pairs=_widening(target, cache.format) if pairs else 0,
        opaque=bool(cache.packing and target.capability and call.q_latent.itemsize == 2),
        pinned=min(tile.pinned, blocks),
        branches=tile.branches,
        crowded=(tile.rows >= 8 * tile.warps and not warps) or tile.pinned > 0,
    )


def tiled(kernel: Any, target: Target, call: Decode, tile: Tile, own: dict[str, Any]) -> Launch:
    """Returns a kernel's launch for `launch_split`, given its `own` arguments."""
    tiling = _tiling(target, call, tile)
    shared = {
        "q_latent": view(call.q_latent),
        "q_rope": view(call.q_rope),
        "pages": call.cache.rows(),
        "cache_scale": call.cache.scale,
        "TILING": tiling,
        "ROWS": tile.rows,
        "KEYS": tile.keys,
    }
    grid = target.cores * tile.per_core, -(-tiling.latent // (tiling.columns * tiling.blocks))
    return Launch(kernel, grid, shared | own, tile.options(target))
