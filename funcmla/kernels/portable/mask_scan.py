"""Finding exactly where a mask shows anything to a block, and where it hides nothing.

The result is `Requests.spans`, for blocks of queries or of keys. Unlike `mask_ranges`, it evaluates
the mask wherever the bounds leave a doubt, so it also sees through a lookup of documents.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import Requests
from funcmla.kernels.device.backward_work import in_sight, queries_of, walk_in_slot
from funcmla.kernels.device.mods import mask_of
from funcmla.kernels.device.prefill_work import Packed
from funcmla.kernels.device.requests import global_position
from funcmla.kernels.generated import ModFunctions
from funcmla.kernels.runtime.launch import Launch, Launcher


@triton.jit
def _bounded(requests, walk, walked, MODS: tl.constexpr, BY_KEY: tl.constexpr):
    """Returns whether each is known to pair with all that is held, and whether it may with any."""
    every = (walked >= walk.clear_from) & (walked < walk.clear_to)
    some = walked < walk.stop
    if MODS.bounds is None:
        return every & (walked < 0), some
    else:
        held, origin = (walk.first, walk.first + walk.count - 1), walk.sight.origin
        tokens, keys = (walked, walked) if BY_KEY else held, held if BY_KEY else (walked, walked)
        shift, mods = walk.sight.shift, requests.mods
        q_pos = tl.maximum(tokens[0] + shift, 0), tl.maximum(tokens[1] + shift, 0)
        k_pos = (
            global_position(requests, keys[0] + origin),
            global_position(requests, keys[1] + origin),
        )
        heads = mods.first_head, mods.first_head + requests.heads - 1
        found = MODS.bounds(mods.mask, walk.request + mods.first_request, heads, q_pos, k_pos)
        return every & found[0], some & found[1]


@triton.jit
def _evaluated(
    requests, walk, walked, heads,
    STRIP: tl.constexpr, MODS: tl.constexpr, BY_KEY: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Returns what `_bounded` does, and exactly if it applies the `CAUSAL` mask to each pair."""
    outcomes = tl.zeros([STRIP, walked.shape[0]], tl.int32)
    for head in range(heads):
        for done in range(0, walk.count, STRIP):
            held = walk.first + tl.minimum(tl.arange(0, STRIP) + done, walk.count - 1)[:, None]
            token, key = walked[None, :] if BY_KEY else held, held if BY_KEY else walked[None, :]
            shown = mask_of(requests, queries_of(walk, token, walk.count * 0 + head), key, MODS)
            if CAUSAL:
                shown &= in_sight(requests, walk, token, key, BY_KEY)
            outcomes |= tl.where(shown, 1, 2)
    every = (tl.max(outcomes, 0) == 1) & (walked >= walk.clear_from) & (walked < walk.clear_to)
    return every, (tl.max(outcomes & 1, 0) == 1) & (walked < walk.stop)


@triton.jit
def scan_mask(
    spans, seen, requests, packed, heads,
    HELD: tl.constexpr, STRIP: tl.constexpr, STEP: tl.constexpr, MODS: tl.constexpr,
    BY_KEY: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0)
    walk = walk_in_slot(requests, packed, slot, tl.arange(0, 32), HELD, BY_KEY)
    stop = walk.stop
    start, end, run_from, clear_from, clear_to = stop, stop * 0, walk.start, stop * 0, stop * 0
    for at in range(walk.start, stop, STEP):
        walked = tl.arange(0, STEP) + at
        every, some = _bounded(requests, walk, walked, MODS, BY_KEY)
        if tl.max((some != every).to(tl.int32), 0) > 0:
            every, some = _evaluated(
                requests, walk, walked, heads, STRIP, MODS, BY_KEY, seen is not None
            )
        if seen is not None:
            tl.store(seen + walk.key_base + walked, 1, some)
        past_shown = tl.max(tl.where(some, walked + 1, 0), 0)
        if past_shown > 0:
            start, end = tl.minimum(start, tl.min(tl.where(some, walked, stop), 0)), past_shown
            # Two runs are tried: the one that reaches into this step, and the step's last.
            first_gap = tl.min(tl.where(every, at + STEP, walked), 0)
            past_clear = tl.max(tl.where(every, walked + 1, 0), 0)
            past_gap = tl.max(tl.where(every | (walked >= past_clear), run_from, walked + 1), 0)
            if first_gap - run_from > clear_to - clear_from:
                clear_from, clear_to = run_from, first_gap
            if past_clear - past_gap > clear_to - clear_from:
                clear_from, clear_to = past_gap, past_clear
            run_from = tl.where(past_clear == at + STEP, past_gap, at + STEP)
        else:
            run_from = at + STEP
    span = spans + 4 * slot.to(tl.int64)
    tl.store(span, tl.minimum(start, end))
    tl.store(span + 1, end)
    tl.store(span + 2, clear_from)
    tl.store(span + 3, clear_to)


def with_scanned_spans(
    launch: Launcher,
    requests: Requests,
    packed: Packed,
    mods: ModFunctions,
    held: int,
    empty: Callable[..., Tensor],
    by_key: bool = False,
    seen: Tensor | None = None,
) -> Requests:
    """Returns `requests` with the spans of blocks of `held` queries, or of keys.

    `seen` is bytes, and receives 1 for each packed key that any query sees.
    """
    slots = -(-(packed.keys if by_key else requests.tokens) // held) + requests.size
    spans = empty(slots, 4, dtype=torch.int32, device=requests.query_start.device)
    interpreted = triton.knobs.runtime.interpret and not requests.query_start.is_meta
    arguments = {
        "spans": spans,
        "seen": seen,
        "requests": requests,
        "packed": packed,
        "heads": requests.heads if mods.by_head else 1,
        "HELD": held,
        "STRIP": held if interpreted else 4,
        "STEP": 128 if interpreted else 2048,
        "MODS": mods,
        "BY_KEY": by_key,
    }
    launch(Launch(scan_mask, (slots, 1), arguments, {"num_warps": 16, "num_stages": 1}))
    return requests._replace(spans=spans)
