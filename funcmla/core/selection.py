"""Giving each token its own list of keys, and attention over such lists in PyTorch."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Int32
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, locate, ranges, request_window, traced_on_host, view_of
from funcmla.core.block_scaled import Packed
from funcmla.core.cache import Cache, format_of, read_stored, with_pages
from funcmla.core.call import Call, check_tokens
from funcmla.core.formats import Float8, Plain, Scale
from funcmla.core.page_gradients import rows_of_pages
from funcmla.core.paging import capacity, key_count, read_rows
from funcmla.core.recompute import recomputed
from funcmla.core.scoring import (
    Places,
    Scoring,
    block_size,
    captured,
    concatenate,
    for_recomputing,
    masked,
    with_captured,
)
from funcmla.core.state import State, empty_rows_detached, softmax, wide
from funcmla.core.torch_modes import is_plain_reverse_mode, is_tracked


def select(batch: Batch, positions: Int32[Tensor, "tokens k"]) -> Batch:
    """The batch in which each token sees only the keys at its own global `positions`.

    They may come in any order. One that is negative or past its request's end is skipped, and a
    repeated one counts twice. `causal` and the mods still apply. The result is a view that shares
    the batch's plans, so make one for each layer. It replaces any earlier selection.

    >>> import funcmla as fm
    >>> q, cache, batch, weights = fm.testing.Case(query_lens=(1,), seq_lens=(70,)).inputs()
    >>> last_two = fm.select(batch, torch.tensor([[69, -1, 68]], dtype=torch.int32))
    >>> window = fm.attention(scale=0.1, mask_mod=fm.sliding_window(2))
    >>> sparse = fm.mla(scale=0.1)(q, cache, last_two, weights)
    >>> fm.testing.assert_equal_states(sparse, window(q, cache, batch, weights))
    """
    checks.instance("batch", batch, Batch)
    checks.tensor("positions", positions, ("tokens", "k"), (torch.int32,))
    if not traced_on_host(batch):
        check_tokens("positions", len(positions), batch)
        check_k("positions.shape[1]", positions.shape[1])
    return view_of(batch, batch.first_head, positions)


def check_k(name: str, k: int) -> None:
    if k > checks.MAX_LENGTH:
        raise ValueError(f"{name} is {k}; a token selects at most 2**30 keys")


def slots_at(cache: Cache, batch: Batch, request: Tensor, positions: Tensor) -> Tensor:
    """Returns the slots of some positions, or -1 where this rank has no key in range."""
    found, shard, lengths = ranges(batch), batch.shard, batch._lengths
    if not (capacity(cache, batch) and lengths.count):
        return torch.full_like(positions, -1, dtype=torch.int64)
    own = (request - lengths.first).clamp(min=0)
    local = shard.local_len(positions.clamp(min=0))
    held = (request >= 0) & (shard.position(local) == positions) & (positions < found.key_to[own])
    if found.key_from is not None and found.origin is not None:
        held, local = held & (positions >= found.key_from[own]), local - found.origin[own]
    held = held & (local < capacity(cache, batch))
    local = local.masked_fill(~held, 0)
    page = batch.block_table[own + lengths.first, local // cache.page_size]
    first = page.clamp(0, len(cache.pages) - 1).long() * cache.page_size
    return (first + local % cache.page_size).masked_fill(~held, -1)


def rows_at(
    cache: Cache, batch: Batch, request: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the stored rows at some positions, and the positions with -1 where there is none.

    This rank has none outside the batch's range of keys. Such rows are zeros.
    """
    if not (capacity(cache, batch) and batch._lengths.count):
        nothing = read_stored(cache, slice(0), slice(None)).sum((0, 1), dtype=_stored_dtype(cache))
        return nothing.expand(*positions.shape, -1), torch.full_like(positions, -1)
    slots = slots_at(cache, batch, request, positions)
    absent, slots = slots < 0, slots.clamp(min=0)
    rows = read_stored(cache, slots // cache.page_size, slots % cache.page_size)
    return rows.masked_fill(absent[..., None], 0), positions.masked_fill(absent, -1)


def _stored_dtype(cache: Cache) -> torch.dtype:
    return torch.uint8 if cache.quantized else cache.pages.dtype


def attend_selected(scoring: Scoring, call: Call, peaks: Tensor | None) -> State:
    """Returns the state, in float32 or wider, of absorbed queries over their lists."""
    cache, batch, lists = call.cache, call.batch, call.batch.selected
    assert lists is not None
    fixed = for_recomputing(scoring, lists.shape[1], *call.tensors()) if peaks is None else None
    width = max(call.out_shape[1], cache.latent_dim + cache.rope_dim)
    step = block_size(width * lists.shape[1], small=fixed is not None)
    scoring, (requests, q_pos) = fixed or scoring, locate(batch)
    reading = _Reading(scoring, batch.first_head, format_of(cache), cache.latent_dim, cache.scale)
    held = captured(scoring)
    if isinstance(cache.scale, Tensor):
        held += (cache.scale.clone() if fixed else cache.scale,)
    pool = None
    if fixed or (torch.is_grad_enabled() and is_tracked(cache.pages)):
        pool, index, positions = pooled(call, requests[:, None], lists.long())
    states = []
    for i, q in enumerate(zip(*(part.split(step) for part in call.q), strict=True)):
        own = slice(i * step, (i + 1) * step)
        others = *q, requests[own], q_pos[own], *held
        into = None if peaks is None else peaks[own]
        if pool is None:
            rows, k_pos = rows_at(cache, batch, requests[own, None], lists[own].long())
            states.append(_attend_rows(reading, into, rows, k_pos, *others))
        else:
            attend = partial(_attend_pooled, reading, into)
            inputs = pool, index[own], positions[own], *others
            states.append(State(*recomputed(attend, *inputs)) if fixed else attend(*inputs))
    return concatenate(states)


class _Reading(NamedTuple):
    """What a block needs besides its tensors, which replace any that are in here."""

    scoring: Scoring
    first_head: int
    format: Plain | Float8 | Packed
    latent_dim: int
    scale: Scale


def pooled(call: Call, request: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a copy of the rows that may be selected, each entry's row in it, and its position.

    A block's gradient is as large as what it reads from, and the pages may be far larger, or be
    overwritten before the backward pass.
    """
    cache, batch = call.cache, call.batch
    count, wanted = key_count(cache, batch), not cache.quantized and is_tracked(cache.pages)
    # Many tokens select one row, and autograd sums their gradients in the row's dtype.
    if wanted and not is_plain_reverse_mode():
        cache = with_pages(cache, cache.pages.to(wide(call.dtype)))
    every_row = cache.pages.shape[0] * cache.page_size
    if positions.numel() <= min(count, every_row) or not (every_row and count):
        rows, positions = rows_at(cache, batch, request, positions)
        rows, index = rows.flatten(0, 1), torch.arange(positions.numel(), device=rows.device)
    else:
        index = slots = slots_at(cache, batch, request, positions)
        if every_row < count:  # requests share pages, or only the device knows their lengths
            rows = read_stored(cache, slice(None), slice(None)).flatten(0, 1)
        else:
            rows, _, starts = read_rows(cache, batch, None)
            own = (request - request_window(batch).start).clamp(min=0)
            index = starts[own] + batch.shard.local_len(positions.clamp(min=0))
            if (key_from := ranges(batch).key_from) is not None:
                index = index - batch.shard.local_len(key_from)[own]
        index, positions = (
            index.masked_fill(slots < 0, len(rows)),
            positions.masked_fill(slots < 0, -1),
        )
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return rows.to(wide(call.dtype)) if wanted else rows, index.view(positions.shape), positions


def attend_listed(scoring: Scoring, first_head: int, *tensors: Tensor) -> State:
    """Returns the state over a pool of plain rows, which `pooled` and `locate` describe."""
    content, rope, pool, *numbers = tensors
    index, request, q_pos, k_pos = map(Tensor.long, numbers)
    reading = _Reading(scoring, first_head, Plain(), content.shape[2], None)
    others = k_pos, content, rope, request, q_pos, *captured(scoring)
    return _attend_pooled(reading, None, pool, index, *others)


def _attend_pooled(
    reading: _Reading, peaks: Tensor | None, pool: Tensor, index: Tensor, *others: Tensor
) -> State:
    if pool.requires_grad and is_plain_reverse_mode():
        rows = rows_of_pages(pool[:, None], index, index.new_zeros(1))
    else:
        rows = pool[index]
    return _attend_rows(reading, peaks, rows, *others)


def _attend_rows(reading: _Reading, peaks: Tensor | None, *tensors: Tensor) -> State:
    rows, k_pos, content, rope, requests, q_pos, *held = tensors
    scale = held.pop() if isinstance(reading.scale, Tensor) else reading.scale
    scoring, dtype = with_captured(reading.scoring, held), wide(content.dtype)
    places = Places(requests, reading.first_head, q_pos, k_pos)
    # A weight of zero times NaN is NaN, and freed pages and padding may hold that.
    blank = torch.zeros((), device=rows.device).expand(*content.shape[:2], k_pos.shape[1])
    seen = (masked(replace(scoring, score_mod=None), blank, places) == 0).any(1)
    rows = reading.format.dequantise(rows.masked_fill(~seen[..., None], 0), scale, dtype)
    q = torch.cat([content, rope], -1).masked_fill(q_pos[:, None, None] < 0, 0)
    scores = einsum(q.to(dtype), rows, "token head width, token key width -> token head key")
    scores = masked(scoring, scores * scoring.scale, places)
    if peaks is not None and scores.numel():
        peaks.copy_(scores.detach().amax(-1))
    weights, lse = softmax(scores)
    return State(empty_rows_detached(weights @ rows[..., : reading.latent_dim], lse), lse)
