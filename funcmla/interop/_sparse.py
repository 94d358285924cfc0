"""Attention over lists of cache slots, as FlashMLA's sparse calls give them."""

import math
from functools import partial

import torch
from torch import Tensor

from funcmla.compiler.backends import inherit
from funcmla.core.batch import device_batch
from funcmla.core.block_scaled import BlockScaled
from funcmla.core.cache import Cache
from funcmla.core.call import Call, checked_call
from funcmla.core.scoring import Scoring
from funcmla.core.selection import select
from funcmla.core.state import wide
from funcmla.core.torch_modes import is_tracked, outside_the_graph, without_autocast
from funcmla.interop._arguments import invariant_kernels
from funcmla.interop._row_formats import V4_BYTES, unpack_v4


def attend_slots(
    q: Tensor,
    caches: list[Tensor],
    lists: list[Tensor],
    sinks: Tensor | None,
    scale: float,
    value: int,
    with_peaks: bool,
    invariant: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `out`, the LSE without the sinks, and each row's greatest score if that is wanted.

    Each cache is `[pages, page_size, width]`, and has a `[tokens, k]` list. All share one softmax.
    """
    if torch.compiler.is_compiling():
        tracked = is_tracked(q, sinks, *caches)
        attend = partial(outside_the_graph, attend_slots) if tracked else _OPERATOR
        out, lse, peaks = attend(q, caches, lists, sinks, scale, value, with_peaks, invariant)
        return out, lse, peaks
    calls = [_call(q, pages, slots, value) for pages, slots in zip(caches, lists, strict=True)]
    ops = invariant_kernels(q, sinks, *caches) if invariant else inherit("auto", q, sinks, *caches)
    scoring = Scoring(scale, True, None, None)
    peaks = q.new_full(q.shape[:2] if with_peaks else (0,), -math.inf, dtype=wide(q.dtype))
    with without_autocast(q.device):
        if len(calls) == 1:
            state = ops.attend_selected(scoring, calls[0], q.dtype, peaks if with_peaks else None)
        else:
            states = [ops.attend_selected(scoring, call, wide(q.dtype)) for call in calls]
            state = ops.merge(tuple(states), q.dtype)
        out = state.out if sinks is None else ops.add_sinks(state, sinks).out
    return out.contiguous(), state.lse.contiguous(), peaks


def _call(q: Tensor, pages: Tensor, slots: Tensor, value: int) -> Call:
    """Makes each token a request that owns every page in order, so that a slot is a position."""
    spec = None
    if pages.itemsize == 1 and pages.shape[2] == V4_BYTES:
        pages, slots = unpack_v4(pages.view(torch.uint8), slots, q.dtype)
    elif pages.itemsize == 1:
        pages, spec = pages.view(torch.uint8), BlockScaled()
    cache = Cache(pages, latent_dim=value, rope_dim=q.shape[2] - value, format=spec)
    tokens, count = len(q), len(pages)
    steps = torch.arange(max(tokens + 1, count), dtype=torch.int32, device=q.device)
    lengths, table = steps.new_full((tokens,), count * cache.page_size), steps[:count]
    batch = device_batch(
        steps[: tokens + 1], lengths, table.expand(tokens, count), tokens=tokens, max_query_len=1
    )
    return checked_call(q, cache, select(batch, slots), None)


_OPERATOR = torch.library.custom_op("funcmla::drop_in_sparse", attend_slots, mutates_args=())


@_OPERATOR.register_fake
def _shapes(
    q: Tensor,
    caches: object,
    lists: object,
    sinks: object,
    scale: float,
    value: int,
    peaks: bool,
    invariant: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:2], dtype=wide(q.dtype))
    return q.new_empty((*lse.shape, value)), lse, lse.new_empty(lse.shape if peaks else (0,))
