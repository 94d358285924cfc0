"""What the portable and the Hopper prefill kernels are both given."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.arguments import Requests, dense
from funcmla.kernels.device.prefill_work import Packed, Results
from funcmla.kernels.device.schedule import SIZE
from funcmla.kernels.generated import PLAIN_ATTENTION, ModFunctions
from funcmla.kernels.portable.mask_bits import with_stencil
from funcmla.kernels.portable.mask_ranges import survey_blocks, with_spans
from funcmla.kernels.portable.mask_scan import with_scanned_spans
from funcmla.kernels.portable.merge_parts import merge_parts
from funcmla.kernels.portable.schedule import schedule_blocks
from funcmla.kernels.prefill_parts import MOST_WAVES, Parts, Work, parts_for
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import padded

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
    stencil: bool = False  # whether the mask is to be evaluated ahead
    scan: bool = False  # whether each block's range of keys is found from the mask's values
    most_keys: int = 0  # of one request, or 0 if only the device knows
    empty: Callable[..., Tensor] = torch.empty  # a replay repeats only the allocations made with it


def _results(call: Prefill, parts: int) -> Results:
    """Returns where a kernel ends the call, with room for the parts' states if there are several.

    Whether a state comes in, and whether it stays in float32, are decided at run time: one
    compiled kernel serves a prompt of one chunk and of many.
    """
    stays_wide, device = call.out.dtype == torch.float32, call.out.device
    floats = partial(call.empty, dtype=torch.float32, device=device)
    if stays_wide:
        assert call.carry is None or call.carry is call.out
        out, wide = call.empty(0, dtype=call.value.dtype, device=device), call.out
    else:
        out, wide = call.out, floats(0) if call.carry is None else call.carry
    rows = parts * call.requests.tokens * call.requests.heads if parts > 1 else 0
    states = dense(floats(rows, call.value.shape[2])), floats(rows, 2)
    flags = int(call.carry is not None), int(stays_wide)
    return Results(dense(out), dense(wide), call.lse, *flags, *states)


def heads_in_l2(heads: int, bytes_each: int) -> int:
    """Returns the greatest divisor of `heads` whose rows fit in L2 together, or else 1."""
    fitting = min(heads, KEYS_IN_L2 // max(bytes_each, 1))
    return next((n for n in range(fitting, 1, -1) if heads % n == 0), 1)


def _packed(call: Prefill, parts: Parts) -> Packed:
    requests, (keys, groups, width) = call.requests, call.value.shape
    key_bytes = (call.k_content.shape[2] + width) * call.value.itemsize
    band = heads_in_l2(requests.heads, keys // max(requests.size, 1) * key_bytes)
    sharing = requests.heads // groups, requests.heads // call.k_rope.shape[1]
    schedule = call.empty(SIZE.value, dtype=torch.int32, device=call.out.device)
    return Packed(call.key_start, keys, band, *sharing, *parts, schedule)


def _scheduling(target: Target, call: Prefill, packed: Packed, rows: int) -> Launch:
    arguments = {
        "schedule": packed.schedule,
        "query_start": call.requests.query_start,
        "key_start": packed.key_start,
        "size": call.requests.size,
        "tokens": call.requests.tokens,
        "heads": call.requests.heads,
        "keys": packed.keys,
        "most_parts": packed.parts,
        "rows": rows,
        "cores": target.cores,
        "EARLY": target.capability >= 90,
    }
    return Launch(schedule_blocks, (1 if packed.scheduled else 0, 1), arguments, {"num_warps": 8})


def _merging(target: Target, call: Prefill, packed: Packed, results: Results) -> Launch:
    rows, width = call.requests.tokens * call.requests.heads, call.value.shape[2]
    columns, early = padded(max(width, 1)), target.capability >= 90
    arguments = {
        "results": results,
        "most_parts": packed.parts,
        "scheduled": packed.scheduled,
        "schedule": packed.schedule,
        "rows": rows,
        "heads": call.requests.heads,
        "scale": call.scale if call.mods.score is None else float(call.mods.cap or 1),
        "VALUE": width,
        "ROWS": (each := max(1024 // columns, 1)),
        "COLUMNS": columns,
        "EARLY": early,
    }
    options = {"num_warps": 4, "num_stages": 1} | ({"launch_pdl": True} if early else {})
    programs = min(-(-rows // each), 4 * target.cores)  # as many as its registers let run at once
    return Launch(merge_parts, (programs, 1), arguments, options)


def launch_parts(
    launch: Launcher,
    target: Target,
    call: Prefill,
    rows: int,
    start: Callable[[int, dict[str, Any]], None],
) -> tuple[Tensor, Tensor]:
    """Runs a prefill kernel with blocks of `rows`, and merges the parts if it cut the keys.

    `start` launches the kernel, given the most jobs that it can have, and the shared arguments.
    """
    requests, keys = call.requests, len(call.value)
    causal = bool(requests.causal)
    work = Work(requests.size, requests.tokens, requests.heads, keys, call.most_keys, causal)
    # A stencil numbers a block's keys from its first, which a part would not.
    packed = _packed(call, Parts(1) if call.stencil else parts_for(work, rows, target.cores))
    parts, slots = packed.parts, -(-requests.tokens // rows) + requests.size
    if call.scan:
        requests = with_scanned_spans(launch, requests, packed, call.mods, rows, call.empty)
    elif call.mods.bounds is not None:
        surveyed = {"requests": requests, "packed": packed, "MODS": call.mods, "ROWS": rows}
        requests = with_spans(launch, survey_blocks, slots, surveyed, call.empty)
    if call.stencil:
        longest = call.most_keys or keys
        requests = with_stencil(
            launch, requests, packed, call.mods, slots, rows, longest, call.empty
        )
    results, blocks = _results(call, parts), slots * requests.heads
    inputs = {"requests": requests, "packed": packed, "scale": call.scale, "MODS": call.mods}
    merging = _merging(target, call, packed, results)
    # An empty grid only loads a kernel, so that no later length compiles it. That may fail, and so
    # comes before the carry is overwritten.
    launch(merging._replace(grid=(0, 0)))
    launch(_scheduling(target, call, packed, rows))
    jobs = blocks * parts
    if packed.scheduled:
        jobs = min(jobs, blocks + MOST_WAVES * target.cores)
    start(jobs, inputs | {"results": results, "VALUE": call.value.shape[2]})
    if parts > 1:
        launch(merging)
    return call.out, call.lse
