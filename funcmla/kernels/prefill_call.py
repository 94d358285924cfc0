"""What the portable and the Hopper prefill kernels are both given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.arguments import Requests, dense
from funcmla.kernels.device.prefill_work import Packed
from funcmla.kernels.generated import PLAIN_ATTENTION, ModFunctions
from funcmla.kernels.portable.mask_bits import with_stencil
from funcmla.kernels.portable.mask_ranges import survey_blocks, with_spans
from funcmla.kernels.runtime.launch import Launcher

# About half of a data-centre GPU's L2.
KEYS_IN_L2 = 32 * 2**20


class Prefill(NamedTuple):
    """Queries are `[tokens, heads, width]`; keys and values are `[keys, groups, width]`."""

    q_content: Tensor
    q_rope: Tensor
    k_content: Tensor
    k_rope: Tensor
    value: Tensor
    key_start: Tensor
    requests: Requests
    scale: float
    out: Tensor  # contiguous, in float32 or the values' dtype
    lse: Tensor
    carry: Tensor | None  # the contiguous float32 `out` of a state to merge in, which `lse` holds
    mods: ModFunctions = PLAIN_ATTENTION
    stencil_keys: int = 0  # if the mask is to be a stencil, the most keys that a request has
    empty: Callable[..., Tensor] = torch.empty  # a replay repeats only the allocations made with it


def programs(call: Prefill, rows: int) -> int:
    requests = call.requests
    return (-(-requests.tokens // rows) + requests.size) * requests.heads


def shared_arguments(launch: Launcher, call: Prefill, rows: int) -> dict[str, Any]:
    """Returns the arguments of either kernel, for blocks of `rows`.

    Whether a state comes in, and whether it stays in float32, are decided at run time: one
    compiled kernel serves a prompt of one chunk and of many.
    """
    requests, (keys, groups, width) = call.requests, call.value.shape
    stays_wide, device = call.out.dtype == torch.float32, call.out.device
    if stays_wide:
        assert call.carry is None or call.carry is call.out
        out, wide = call.empty(0, dtype=call.value.dtype, device=device), call.out
    elif call.carry is None:
        out, wide = call.out, call.empty(0, dtype=torch.float32, device=device)
    else:
        out, wide = call.out, call.carry
    per_head = (
        keys // max(requests.size, 1) * (call.k_content.shape[2] + width) * out.element_size()
    )
    fitting = min(requests.heads, KEYS_IN_L2 // max(per_head, 1))
    band = next((n for n in range(fitting, 1, -1) if requests.heads % n == 0), 1)
    sharing = requests.heads // groups, requests.heads // call.k_rope.shape[1]
    packed = Packed(call.key_start, keys, band, *sharing)
    slots = programs(call, rows) // requests.heads
    if call.mods.bounds is not None:
        surveyed = {"requests": requests, "packed": packed, "MODS": call.mods, "ROWS": rows}
        requests = with_spans(launch, survey_blocks, slots, surveyed, call.empty)
    if call.stencil_keys:
        requests = with_stencil(launch, requests, packed, call.mods, slots, rows, call.stencil_keys)
    return {
        "requests": requests,
        "packed": packed,
        "out": dense(out),
        "wide": dense(wide),
        "lse": call.lse,
        "resumes": int(call.carry is not None),
        "stays_wide": int(stays_wide),
        "scale": call.scale,
        "VALUE": width,
        "MODS": call.mods,
    }
