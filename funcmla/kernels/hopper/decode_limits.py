"""The dtypes, widths and layouts that Hopper's decode kernels need, and how they read the keys."""

import math
from typing import Any

import torch

from funcmla.kernels.decode_call import Decode
from funcmla.kernels.generated import PLAIN_ATTENTION
from funcmla.kernels.hopper.descriptors import describable, describe
from funcmla.kernels.tiles import aligned


def shared_refusal(call: Decode) -> str | None:
    """Returns why neither kernel can take the call, if neither can."""
    pages, latent, rope = call.cache.pages, call.cache.latent, call.cache.rope
    if call.q_latent.dtype not in (torch.bfloat16, torch.float16):
        return "the queries are not bfloat16 or float16"
    if call.invariant and call.q_latent.dtype == torch.float16 and not call.requests.selected:
        return "its invariant form merges in float16, which is too coarse for float16 queries"
    if call.cache.format and pages.dtype != torch.float8_e4m3fn:
        return "the cache's float8 is not e4m3fn"
    if latent not in (256, 512) or rope not in (0, 16, 32, 48, 64):
        return f"latent {latent} with rope {rope} is not among its widths"
    if loads_by_tma(call) or aligned(pages):
        return None
    return "the cache's rows are not aligned"


def row_refusal(call: Decode) -> str | None:
    """Returns why the loader that copies row by row cannot take the call, if it cannot."""
    cache, packing, requests = call.cache, call.cache.packing, call.requests
    if packing is not None:
        found = cache.latent, packing.block, packing.scales_at, call.q_latent.dtype
        if found != (512, 128, 512, torch.bfloat16):
            return "it unpacks only whole rows of four blocks of 128, for bfloat16 queries"
    elif cache.format:
        return "the cache is float8"
    if cache.pages.shape[:2].numel() >= 2**31:
        return "the cache has 2**31 rows or more"
    if requests.selected and call.mods is not PLAIN_ATTENTION:
        return "it takes no mods with a selection"
    return None


def loads_by_tma(call: Decode) -> bool:
    cache = call.cache
    # TMA cannot leave out the rows that a mask hides, and only 16-bit decode clears them itself.
    by_row = cache.packing or call.requests.selected or (cache.format and call.mods.mask)
    return not by_row and cache.pages.shape[1] % 16 == 0 and describable(cache.pages)


def key_arguments(call: Decode, columns: int) -> dict[str, Any]:
    """Returns the pages and, if TMA can read them, descriptors for so many latent `columns`."""
    pages, latent, rope = call.cache.pages, call.cache.latent, call.cache.rope
    if not loads_by_tma(call):
        return {"pages": call.cache.rows(), "latent_keys": None, "rope_keys": None, "ROW_BYTES": 0}
    box, adjacent = math.gcd(pages.shape[1], 64), pages.stride(1) == latent + rope
    return {
        "pages": call.cache.rows(),
        "latent_keys": describe(pages, 1, box, columns, 0, latent),
        "rope_keys": describe(pages, 1, box, 64, latent, rope),
        "ROW_BYTES": (latent + rope) * pages.itemsize if adjacent else 0,
    }
