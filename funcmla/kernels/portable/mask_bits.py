"""A mask evaluated once for all heads, to a bit for each token and key, ahead of prefill.

A mask that looks up each key would otherwise take several times as long as the attention. The bits
are `Requests.stencil`. They include the causal mask, and number keys as a `Block` does.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import Requests
from funcmla.kernels.device.mods import mask_of, prefill_rows
from funcmla.kernels.device.prefill_work import Packed, block_in_slot
from funcmla.kernels.device.requests import visible_keys
from funcmla.kernels.generated import ModFunctions
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.tiles import MOST_MASK_BYTES

KEYS = tl.constexpr(256)  # a multiple of every tile's
ENOUGH_PROGRAMS = 10_000


@triton.jit
def draw_stencil(requests, packed, MODS: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr):
    """Evaluates the mask and writes its bits to `requests.stencil`.

    A program takes a strip of a block's rows, and every n-th of its runs of keys, where n is the
    grid's second axis.
    """
    slot, part = tl.program_id(0) // (ROWS // STRIP), tl.program_id(0) % (ROWS // STRIP)
    block = block_in_slot(requests, packed, slot, slot * 0, tl.arange(0, 32), ROWS)
    row = tl.arange(0, STRIP) + part * STRIP
    token = (row + block.first_token)[:, None]
    bits, width = requests.stencil
    queries, limit = prefill_rows(block, token), visible_keys(requests, block.sight, token)
    stop = tl.where(part * STRIP < block.rows, tl.minimum(block.seen_by_any, width * 32), 0)
    # Whole clear tiles are not masked, unless they are the block's last.
    clear_to = tl.minimum(tl.minimum(block.clear_to, block.seen_by_all), block.seen_by_any - 1)
    for at in range(tl.program_id(1) * KEYS, stop, tl.num_programs(1) * KEYS):
        if (at < block.clear_from) | (at + KEYS > clear_to):
            key = (tl.arange(0, KEYS) + at)[None, :]
            shown = tl.where(mask_of(requests, queries, key, MODS), key < limit, False)
            placed = shown.to(tl.int32) << (tl.arange(0, KEYS) % 32)[None, :]
            words = tl.sum(placed.reshape(STRIP, KEYS // 32, 32), 2)
            word = (tl.arange(0, KEYS // 32) + at // 32)[None, :]
            tl.store(bits + token.to(tl.int64) * width + word, words, (row < block.rows)[:, None])


def with_stencil(
    launch: Launcher,
    requests: Requests,
    packed: Packed,
    mods: ModFunctions,
    slots: int,
    rows: int,
    longest: int,
    empty: Callable[..., Tensor],
) -> Requests:
    """Returns `requests` with a stencil, or unchanged if the stencil would be too large.

    No request may have more keys than `longest`.
    """
    runs = -(-longest // KEYS.value)
    # A block's spare rows are read too.
    shape = requests.tokens + rows, runs * KEYS.value // 32
    if 4 * shape[0] * shape[1] > MOST_MASK_BYTES:
        return requests
    bits = empty(*shape, dtype=torch.int32, device=requests.query_start.device)
    requests = requests._replace(stencil=(bits, shape[1]))
    # With one warp, a thread holds several keys of each row and shares their arithmetic. With more
    # rows than this, too few warps fit a core to hide the loads.
    strip = rows if triton.knobs.runtime.interpret and not requests.query_start.is_meta else 4
    across = slots * rows // strip
    grid = across, min(runs, max(ENOUGH_PROGRAMS // across, 1))
    arguments = {"requests": requests, "packed": packed, "MODS": mods, "ROWS": rows, "STRIP": strip}
    launch(Launch(draw_stencil, grid, arguments, {"num_warps": 1, "num_stages": 1}))
    return requests
