"""The dtypes, widths and layouts that both of Hopper's decode kernels need."""

import torch

from funcmla.kernels.decode_call import Decode
from funcmla.kernels.hopper.descriptors import describable
from funcmla.kernels.tiles import aligned


def shared_refusal(call: Decode) -> str | None:
    """Returns why neither kernel can take the call, if neither can."""
    pages, latent, rope = call.cache.pages, call.cache.latent, call.cache.rope
    if call.q_latent.dtype not in (torch.bfloat16, torch.float16):
        return "the queries are not bfloat16 or float16"
    if call.cache.format and pages.dtype != torch.float8_e4m3fn:
        return "the cache's float8 is not e4m3fn"
    if latent not in (256, 512) or rope not in (0, 16, 32, 48, 64):
        return f"latent {latent} with rope {rope} is not among its widths"
    if loads_by_tma(call) or aligned(pages):
        return None
    return "the cache's rows are not aligned"


def loads_by_tma(call: Decode) -> bool:
    pages = call.cache.pages
    by_row = call.cache.format or call.requests.selected
    return not by_row and pages.shape[1] % 16 == 0 and describable(pages)
