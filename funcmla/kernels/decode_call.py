"""What the portable and the Hopper decode kernels are both given, and how they are launched."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.arguments import NodeShape, Paged, Requests, Split, Table, Tree, dense
from funcmla.kernels.device.decode_work import SPLITTING, START_UP
from funcmla.kernels.generated import PLAIN_ATTENTION, ModFunctions
from funcmla.kernels.portable.combine import MOST_PIECES, combine
from funcmla.kernels.portable.combine_nodes import combine_nodes
from funcmla.kernels.portable.mask_ranges import survey_requests, with_spans
from funcmla.kernels.portable.own_keys import with_own_keys
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import node_slots, partial_floats, segment_keys, stack_depth


class Decode(NamedTuple):
    q_latent: Tensor
    q_rope: Tensor
    cache: Paged
    requests: Requests
    table: Table
    scale: float
    rows: int  # a typical request's tokens × heads
    keys: int  # of all the requests, or the most that they can have if only the device knows
    dtype: torch.dtype
    mods: ModFunctions = PLAIN_ATTENTION
    float8_products: bool = False  # whether the queries may be rounded to a float8 cache's dtype
    invariant: bool = False  # whether a row's bits must not depend on the other rows
    empty: Callable[..., Tensor] = torch.empty  # a replay repeats only the allocations made with it


class Sparse(Decode):
    """A `Decode` whose `requests` have a selection."""


@cache
def _lanes(blocks: int, programs: int) -> int:
    """Returns how many of a typical request's row blocks should run side by side."""

    def usefulness(lanes: int) -> float:
        busy = blocks / (-(-blocks // lanes) * lanes) * (programs // lanes * lanes)
        # With one or two lanes, reading the keys again for the other blocks is the limit.
        return busy * (1 if lanes == blocks else {1: 0.55, 2: 0.95}.get(lanes, 1))

    return max(range(1, min(blocks, programs, 8) + 1), key=usefulness)


def _even_shares(items: int, tiles: int, parts: int) -> tuple[int, int, int]:
    """Returns the tiles of a share, the line and an item. No share straddles two without cause."""
    if items <= parts:
        each = -(-tiles // (parts // items))
        span = -(-tiles // each) * each
        # Each item cut alike leaves programs idle, but gives the others one piece instead of two.
        if each <= -(-items * tiles // parts) + (SPLITTING if each == tiles else START_UP).value:
            return each, items * span, span
    share, in_turn = -(-items * tiles // parts), -(-items // parts) * tiles
    return in_turn if in_turn <= share + SPLITTING.value else share, items * tiles, tiles


def _whole_items(items: int, tiles: int, parts: int) -> tuple[int, int, int]:
    """Returns what `_even_shares` does, for shares that cut no item."""
    return -(-items // parts) * tiles, items * tiles, tiles


def _tree(target: Target, call: Decode, shape: NodeShape, lanes: int, parts: int) -> Tree:
    segment = segment_keys(target, call.requests.heads)
    depth = stack_depth(min(call.table.capacity, call.keys), segment)
    slots, device = lanes * node_slots(parts, depth), call.q_latent.device
    dtype = torch.uint32 if shape.narrow else torch.float32
    words = call.empty(slots * shape.rows * shape.stride, dtype=dtype, device=device)
    scalars = call.empty(slots * shape.scalars, dtype=torch.float32, device=device)
    return Tree((segment // shape.keys).bit_length() - 1, depth, dense(words), scalars)


def _combining(target: Target, decode: dict[str, Any], grid: tuple[int, int]) -> Launch:
    """Returns the launch that merges what a decode kernel with these arguments has split."""
    early, has_tree = target.capability >= 90, decode["split"].tree is not None
    arguments = {name: decode[name] for name in ("split", "out", "lse")} | {"EARLY": early}
    # With 64 registers, all of `combine`'s programs start at once. Eight nodes take more.
    dependent = {"launch_pdl": True, "maxnreg": 128 if has_tree else 64} if early else {}
    options = {"num_warps": 4, "num_stages": 1, **dependent}
    if has_tree:
        return Launch(combine_nodes, grid, arguments | {"SHAPE": decode["SHAPE"]}, options)
    any_keys = decode["requests"].any_keys
    arguments["skipping"] = None if any_keys is None else (any_keys, decode["lse"].numel())
    arguments |= {"LATENT": decode["LATENT"], "NARROW": decode.get("NARROW", False)}
    return Launch(combine, grid, arguments, options)


def launch_split(
    launch: Launcher,
    target: Target,
    call: Decode,
    decode: Launch,
    other_tiles: Sequence[Launch] = (),
) -> tuple[Tensor, Tensor]:
    """Adds the shared arguments to a decode kernel's own, runs it, and then `combine`.

    `decode.grid` is how many programs fit the GPU, and into how many each one's columns are cut.
    Its argument `NARROW` says that it leaves float16 partial results, and `SHAPE` that it merges
    segments as nodes. `other_tiles` are loaded too, so that no later length compiles them.
    """
    kernel, (programs, across), arguments, options = decode
    requests, latent, rows = call.requests, call.cache.latent, arguments["ROWS"]
    tokens, heads, device = requests.tokens, requests.heads, call.q_latent.device
    lanes = _lanes(-(-call.rows // rows), programs)
    parts = min(programs // lanes, MOST_PIECES)
    items = tokens * heads // rows + requests.size + parts
    line_limit = 2**30 if items * (call.table.capacity // 16 + parts + 4) < 2**30 else 2**62
    even = None
    if (selected := requests.selected) is not None:
        items, tiles = tokens * -(-heads // (lanes * rows)), -(-selected.k // arguments["KEYS"])
        cut = _whole_items if call.invariant else _even_shares
        even = share, total, _, _ = *cut(items, tiles, parts), heads
        parts, line_limit = -(-total // share), 2**30 if total + share < 2**30 else 2**62
    out = call.empty(tokens, heads, latent, dtype=call.dtype, device=device)
    lse = call.empty(tokens, heads, dtype=torch.float32, device=device)
    shape = arguments.get("SHAPE")
    tree = None if shape is None else _tree(target, call, shape, lanes, parts)
    floats = parts * lanes * partial_floats(0 if call.invariant else rows, latent)
    space = dense(call.empty(floats, dtype=torch.float32, device=device))
    results = {
        "split": Split(lanes, line_limit, rows, space, even, tree),
        "out": dense(out),
        "lse": lse,
        "LATENT": latent,
    }
    if selected is not None and requests.shard is not None:
        requests = with_own_keys(launch, requests, call.empty)
    elif selected is None and call.mods.bounds is not None:
        surveyed = {"requests": requests, "capacity": call.table.capacity, "MODS": call.mods}
        requests = with_spans(launch, survey_requests, requests.size, surveyed, call.empty)
    inputs = {
        "requests": requests,
        "table": call.table,
        "scale": call.scale,
        "MODS": call.mods,
        "ROPE": call.cache.rope,
        "PAGE": call.cache.pages.shape[1],
    }
    arguments = arguments | inputs | results
    launch(Launch(kernel, (lanes * across, parts), arguments, options))
    if even is None or even[0] % even[2]:  # otherwise no item was split
        helpers = 4 if tree else min(2 * -(-min(rows, call.rows) // 8), 8)
        launch(_combining(target, arguments, (lanes * helpers, parts)))
    for other in other_tiles:
        launch(Launch(kernel, (0, 0), arguments | other.arguments, other.options))
        launch(_combining(target, arguments | other.arguments, (0, 0)))
    return out, lse
