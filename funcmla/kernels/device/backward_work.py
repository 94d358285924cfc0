"""What a program of the backward pass holds and walks over, and the gradients of one tile.

The pass is two launches of one kernel. In the first, a program holds a block of queries and walks
over the keys. In the second, `BY_KEY`, it holds keys and walks over the queries. Each gradient is
then summed by one program in a fixed order, so the bits never vary. A tile is `[held, walked]`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.mods import Rows, mask_of, remaining_scale, rescored, score_slope
from funcmla.kernels.device.prefill_work import packed_keys
from funcmla.kernels.device.requests import (
    Sight,
    ceil_div,
    clamp,
    global_position,
    load_span,
    locate_block,
    query_range,
    visible_keys,
)
from funcmla.kernels.device.softmax import LOG2_E


class Walk(NamedTuple):
    """Queries are numbered as tokens of the batch, and keys from their request's first."""

    request: Any
    key_base: Any
    sight: Any
    first: Any  # of those held
    count: Any  # 0 or less: an idle program
    start: Any  # of those walked over
    stop: Any
    clear_from: Any  # all that is held sees, or is seen by, this one and those up to `clear_to`
    clear_to: Any


@triton.jit
def slot_count(requests, packed, HELD: tl.constexpr, BY_KEY: tl.constexpr):
    return ceil_div(packed.keys if BY_KEY else requests.tokens, HELD) + requests.size


@triton.jit
def find_job(number, slots, band, BY_KEY: tl.constexpr):
    """Returns a slot, and a number among the heads. Within a band of heads, long walks go first."""
    rest = number % (slots * band)
    slot = rest // band
    return slot if BY_KEY else slots - 1 - slot, number // (slots * band) * band + rest % band


@triton.jit
def _first_to_see(requests, sight, key):
    """Returns the first token that may see a key, which may lie outside the request."""
    position = global_position(requests, key + sight.origin)
    return tl.where(requests.causal != 0, position, 0) - sight.shift


@triton.jit
def walk_in_slot(requests, packed, slot, probes, HELD: tl.constexpr, BY_KEY: tl.constexpr):
    if BY_KEY:
        request, first, end = locate_block(
            packed.key_start, requests.size, packed.keys, slot, probes, HELD
        )
    else:
        request, first, end = locate_block(
            requests.query_start, requests.size, requests.tokens, slot, probes, HELD
        )
    count = tl.minimum(end - first, HELD)
    first_token, past_token = query_range(requests, request)
    key_base, keys, length, origin = packed_keys(requests, packed, request)
    sight = Sight(length - past_token, origin, keys * 0, keys)
    if BY_KEY:
        first -= key_base
        stop = tl.where(request < requests.size, past_token, first_token)
        start = clamp(_first_to_see(requests, sight, first), first_token, stop)
        clear_from = clamp(_first_to_see(requests, sight, first + count - 1), start, stop)
        clear_to = stop
    else:
        start, stop = keys * 0, visible_keys(requests, sight, first + count - 1)
        clear_from, clear_to = start, visible_keys(requests, sight, first)
    if requests.spans is not None:
        start, stop, clear_from, clear_to = load_span(requests, slot, count > 0)
    stop = tl.where(count > 0, stop, start)
    clear_to = tl.minimum(clear_to, stop)
    return Walk(request, key_base, sight, first, count, start, stop, clear_from, clear_to)


@triton.jit
def tile_counts(walk, STEP: tl.constexpr):
    """Returns the count of tiles, the first that needs no mask, and the count of those."""
    tiles = ceil_div(walk.stop - walk.start, STEP)
    past_clear = tl.maximum(walk.clear_to - walk.start, 0) // STEP
    first_clear = clamp(ceil_div(walk.clear_from - walk.start, STEP), 0, past_clear)
    return tiles, first_clear, past_clear - first_clear


@triton.jit
def tile_start(walk, counts, n, STEP: tl.constexpr, MASKED: tl.constexpr, BY_KEY: tl.constexpr):
    """Returns where the n-th masked tile begins, or the n-th of the others.

    Every walk begins at the end that it shares with its neighbours, so that they meet in L2.
    """
    _, first_clear, clear = counts
    if MASKED:
        tile = n + tl.where(n < first_clear, 0, clear)
    elif BY_KEY:
        tile = first_clear + clear - 1 - n
    else:
        tile = first_clear + n
    return walk.start + tile * STEP


@triton.jit
def in_sight(requests, walk, token, key, BY_KEY: tl.constexpr):
    """Returns which pairs are within the walk and pass the causal mask."""
    if BY_KEY:
        return (token >= _first_to_see(requests, walk.sight, key)) & (token < walk.stop)
    else:
        return key < tl.minimum(visible_keys(requests, walk.sight, token), walk.stop)


@triton.jit
def queries_of(walk, token, head):
    return Rows(walk.request, head, token, token + walk.sight.shift, walk.sight.origin)


@triton.jit
def tile_weights(requests, products, lse, rows, key, shown, scale, MODS: tl.constexpr):
    """Returns a tile's softmax weights, and the same times the score mod's slope.

    The latter, times the weights' gradient less `delta`, is the gradient of the scaled scores.
    `shown` is None where nothing is hidden, and otherwise still lacks the mask mod.
    """
    scores = rescored(requests, products, scale, rows, key, MODS) * remaining_scale(scale, MODS)
    # No weight exceeds 1, however the LSE was rounded. The minimum also keeps the product from
    # being fused, so a key that outweighs all the others gets exactly 1.
    weights = tl.exp2((tl.minimum(scores, lse, tl.PropagateNan.ALL) - lse) * LOG2_E)
    sloped = weights
    if MODS.score is not None:
        sloped *= score_slope(requests, products, scale, rows, key, MODS)
    if shown is not None:
        if MODS.mask is not None:
            shown &= mask_of(requests, rows, key, MODS)
        weights, sloped = tl.where(shown, weights, 0.0), tl.where(shown, sloped, 0.0)
    return weights, sloped
