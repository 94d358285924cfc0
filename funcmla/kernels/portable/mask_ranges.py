"""Finding, ahead of attention, the keys that a mask may show, and those that it shows to every row.

The result is `Requests.spans`. `MODS.bounds` says of a range of keys whether the mask is true for
all of it, and whether it may be for any.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import Requests
from funcmla.kernels.device.prefill_work import block_in_slot
from funcmla.kernels.device.requests import ceil_div, global_position, query_range, sight_in_table
from funcmla.kernels.runtime.launch import Launch, Launcher

PROBES = tl.constexpr(32)


@triton.jit
def _bound(requests, queries, first, last, MODS: tl.constexpr):
    request, positions, origin = queries
    heads = requests.mods.first_head, requests.mods.first_head + requests.heads - 1
    keys = global_position(requests, first + origin), global_position(requests, last + origin)
    return MODS.bounds(
        requests.mods.mask, request + requests.mods.first_request, heads, positions, keys
    )


@triton.jit
def _longest_run(
    requests, queries, edge, most, MODS: tl.constexpr, SHOWN: tl.constexpr, RISING: tl.constexpr
):
    """Returns how many keys from `edge`, up if `RISING` or else down, are known to be alike.

    They are all shown if `SHOWN`, or else all hidden.
    """
    length, choices = most * 0, most + 1
    while choices > 1:
        step = ceil_div(choices, PROBES)
        tried = tl.minimum(tl.arange(0, PROBES) * step, choices - 1) + length
        if RISING:
            every, some = _bound(requests, queries, edge, tried + edge - 1, MODS)
        else:
            every, some = _bound(requests, queries, edge - tried, edge - 1, MODS)
        if SHOWN:
            found = tl.max(tl.where(every, tried, length), 0)
        else:
            found = tl.max(tl.where(some, length, tried), 0)
        length, choices = found, tl.minimum(step, length + choices - found)
    return length


@triton.jit
def _survey(span, requests, request, sight, tokens, stop, MODS: tl.constexpr):
    """Writes to `span` the keys that the mask may show, and a run of them that it never hides.

    It covers the queries from `tokens[0]` to `tokens[1]`, and keys from `sight.key_from` to `stop`.
    """
    positions = tl.maximum(tokens[0] + sight.shift, 0), tl.maximum(tokens[1] + sight.shift, 0)
    queries, start = (request, positions, sight.origin), sight.key_from
    stop = tl.where(tokens[0] <= tokens[1], tl.maximum(stop, start), start)
    start += _longest_run(requests, queries, start, stop - start, MODS, False, True)
    stop -= _longest_run(requests, queries, stop, stop - start, MODS, False, False)
    # The clear run grows both ways from the first of some evenly spread keys that all rows see.
    tried = tl.arange(0, PROBES) * ((stop - start) // PROBES) + start
    seed = tl.min(tl.where(_bound(requests, queries, tried, tried, MODS)[0], tried, stop), 0)
    clear_to = seed + _longest_run(requests, queries, seed, stop - seed, MODS, True, True)
    clear_from = seed - _longest_run(requests, queries, seed, seed - start, MODS, True, False)
    tl.store(span, tl.where(start < stop, start, 0))
    tl.store(span + 1, tl.where(start < stop, stop, 0))
    tl.store(span + 2, clear_from)
    tl.store(span + 3, tl.where(clear_from < clear_to, clear_to, 0))


@triton.jit
def survey_requests(spans, requests, capacity, MODS: tl.constexpr):
    request = tl.program_id(0)
    start, stop = query_range(requests, request)
    sight = sight_in_table(requests, request, stop, capacity)
    span = spans + 4 * request.to(tl.int64)
    _survey(span, requests, request, sight, (start, stop - 1), sight.key_to, MODS)


@triton.jit
def survey_blocks(spans, requests, packed, MODS: tl.constexpr, ROWS: tl.constexpr):
    slot = tl.program_id(0)
    block = block_in_slot(requests, packed, slot, slot * 0, tl.arange(0, PROBES), ROWS)
    tokens = block.first_token, block.first_token + block.rows - 1
    span = spans + 4 * slot.to(tl.int64)
    _survey(span, requests, block.request, block.sight, tokens, block.seen_by_any, MODS)


def with_spans(
    launch: Launcher,
    kernel: Any,
    count: int,
    arguments: dict[str, Any],
    empty: Callable[..., Tensor] = torch.empty,
) -> Requests:
    """Launches a survey `kernel`, and returns `arguments["requests"]` with its `count` spans."""
    requests: Requests = arguments["requests"]
    spans = empty(count, 4, dtype=torch.int32, device=requests.query_start.device)
    launch(Launch(kernel, (count, 1), arguments | {"spans": spans}, {"num_warps": 1}))
    return requests._replace(spans=spans)
