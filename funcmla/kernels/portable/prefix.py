"""Cutting a device batch's prefix to what its requests can share."""

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import Requests
from funcmla.kernels.device.requests import MAX_LENGTH, clamp, load_length, query_range
from funcmla.kernels.runtime.launch import Launch, Launcher


@triton.jit
def cut_prefix(requests, prefix_len, unit, most, least, out, STEP: tl.constexpr):
    """Writes the group's two query offsets, its length and its keys, and then for every request
    the first of its own keys, and a zero."""
    claimed, probes = tl.load(prefix_len), tl.arange(0, STEP)
    end, count = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32)
    cached, padding = tl.full([STEP], MAX_LENGTH, tl.int32), tl.full([STEP], MAX_LENGTH, tl.int32)
    for first in range(0, requests.size, STEP):
        request = first + probes
        start, stop = query_range(requests, request)
        length = load_length(requests.seq_lens, request, request < requests.size)
        real = (stop > start) & (length > 0)
        end, count = tl.maximum(end, tl.where(real, stop, 0)), count + real.to(tl.int32)
        cached = tl.where(real | (request == 0), tl.minimum(cached, length - stop + start), cached)
        padding = tl.where((stop > start) & ~real, tl.minimum(padding, start), padding)
    tokens = tl.max(end, 0)
    keys = tl.minimum(claimed, tl.min(tl.where(padding < tokens, 0, cached), 0))
    keys = clamp(keys, 0, most) // unit * unit
    keys = tl.where((tl.sum(count, 0) - 1).to(tl.int64) * keys < least, 0, keys)
    group = tl.where((probes == 1) | (probes == 2), tokens, 0) + tl.where(probes >= 2, keys, 0)
    tl.store(out + probes, group, probes < 4)
    for first in range(0, requests.size, STEP):
        request = first + probes
        length = load_length(requests.seq_lens, request, request < requests.size)
        tl.store(out + 4 + request, tl.minimum(length, keys), request < requests.size)
        tl.store(out + 4 + requests.size + request, 0, request < requests.size)


def cut(
    launch: Launcher, requests: Requests, prefix_len: Tensor, how: tuple[int, ...], out: Tensor
) -> None:
    unit, most, least = how
    sizes = {"unit": unit, "most": most, "least": least, "STEP": 256}
    arguments = {"requests": requests, "prefix_len": prefix_len, "out": out, **sizes}
    launch(Launch(cut_prefix, (1, 1), arguments, {"num_warps": 4, "num_stages": 1}))
