"""Packing a rank's own positions to the front of each list, so that attention can stop early."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import Requests
from funcmla.kernels.device.requests import global_position, local_len
from funcmla.kernels.runtime.launch import Launch, Launcher

STEP = tl.constexpr(2048)


@triton.jit
def pack_own_keys(requests, packed):
    token, k, count = tl.program_id(0).to(tl.int64), requests.selected.k, 0
    given, packed = (
        requests.selected.positions + token * requests.selected.stride,
        packed + token * k,
    )
    for first in range(0, k, STEP):
        entry = first + tl.arange(0, STEP)
        position = tl.load(given + entry, entry < k, -1)
        own = global_position(requests, local_len(requests, tl.maximum(position, 0))) == position
        tl.store(packed + count + tl.cumsum(own.to(tl.int32), 0) - 1, position, own)
        count += tl.sum(own.to(tl.int32), 0)
    for first in range(count, k, STEP):
        entry = first + tl.arange(0, STEP)
        tl.store(packed + entry, -1, entry < k)


def with_own_keys(launch: Launcher, requests: Requests, empty: Callable[..., Tensor]) -> Requests:
    selected = requests.selected
    assert selected is not None
    device = selected.positions.device
    packed = empty(requests.tokens, selected.k, dtype=torch.int32, device=device)
    arguments = {"requests": requests._replace(mods=None), "packed": packed}
    launch(
        Launch(pack_own_keys, (requests.tokens, 1), arguments, {"num_warps": 8, "num_stages": 1})
    )
    return requests._replace(selected=selected._replace(positions=packed, stride=selected.k))
