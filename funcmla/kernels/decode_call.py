"""What the portable and the Hopper decode kernels are both given, and how they are launched."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.arguments import Paged, Requests, Split, Table, view
from funcmla.kernels.launch import Launch, Launcher
from funcmla.kernels.portable.combine import combine
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import padded


class Decode(NamedTuple):
    q_latent: Tensor
    q_rope: Tensor
    cache: Paged
    requests: Requests
    table: Table
    scale: float
    rows: int  # a typical request's tokens × heads
    dtype: torch.dtype


@cache
def _lanes(blocks: int, programs: int) -> int:
    """How many of a typical request's row blocks run side by side."""

    def usefulness(lanes: int) -> float:
        busy = blocks / (-(-blocks // lanes) * lanes) * (programs // lanes * lanes)
        # With one or two lanes, reading the keys again for the other blocks is the limit.
        return busy * (1 if lanes == blocks else {1: 0.55, 2: 0.95}.get(lanes, 1))

    return max(range(1, min(blocks, programs, 8) + 1), key=usefulness)


def launch_split(
    launch: Launcher, target: Target, call: Decode, decode: Launch
) -> tuple[Tensor, Tensor]:
    """Adds the shared arguments to a decode kernel's own, runs it, and then `combine`."""
    requests, latent, rows = call.requests, call.cache.latent, decode.arguments["ROWS"]
    lanes = _lanes(-(-call.rows // rows), decode.grid[0])
    programs = decode.grid[0] // lanes * lanes
    out = call.q_latent.new_empty((requests.tokens, requests.heads, latent), dtype=call.dtype)
    lse = out.new_empty((requests.tokens, requests.heads), dtype=torch.float32)
    records = lse.new_empty((2 * programs, 4), dtype=torch.int32)
    results = {
        "split": Split(
            programs // lanes, lanes, rows, records, lse.new_empty((2 * programs, rows))
        ),
        "partial": view(lse.new_empty((2 * programs * rows, latent))),
        "out": view(out),
        "lse": lse,
        "LATENT": latent,
    }
    inputs = {
        "q_latent": view(call.q_latent),
        "q_rope": view(call.q_rope),
        "requests": requests,
        "table": call.table,
        "scale": call.scale,
        "ROPE": call.cache.rope,
        "PAGE": call.cache.pages.shape[1],
    }
    arguments = decode.arguments | inputs | results
    launch(Launch(decode.kernel, (programs, decode.grid[1]), arguments, decode.options))
    helpers = -(-min(rows, call.rows) // 8)
    # From sm_90 on, a kernel can be launched while the one that it waits for is still running.
    early = {"launch_pdl": True} if target.capability >= 90 else {}
    arguments = results | {"COLUMNS": padded(latent), "EARLY": bool(early)}
    options = {"num_warps": 4, "num_stages": 1} | early
    launch(Launch(combine, (2 * programs, helpers), arguments, options))
    return out, lse
