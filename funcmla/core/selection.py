"""Giving each token its own list of keys, and attention over such lists in PyTorch."""

from dataclasses import replace

import torch
from einops import einsum
from jaxtyping import Int32
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, locate, ranges, traced_on_host, view_of
from funcmla.core.cache import Cache, format_of, read_stored, with_pages
from funcmla.core.call import Call, check_tokens
from funcmla.core.paging import capacity
from funcmla.core.scoring import MAX_SCORES, Places, Scoring, concatenate, masked
from funcmla.core.state import State, softmax, wide
from funcmla.core.torch_modes import is_tracked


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


def rows_at(
    cache: Cache, batch: Batch, request: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the stored rows at some positions, and the positions with -1 where there is none.

    This rank has none outside the batch's range of keys. Such rows are zeros.
    """
    found, shard, lengths = ranges(batch), batch.shard, batch._lengths
    if not (capacity(cache, batch) and lengths.count):
        nothing = read_stored(cache, slice(0), slice(None)).sum((0, 1), dtype=_stored_dtype(cache))
        return nothing.expand(*positions.shape, -1), torch.full_like(positions, -1)
    own = (request - lengths.first).clamp(min=0)
    local = shard.local_len(positions.clamp(min=0))
    held = (request >= 0) & (shard.position(local) == positions) & (positions < found.key_to[own])
    if found.key_from is not None and found.origin is not None:
        held, local = held & (positions >= found.key_from[own]), local - found.origin[own]
    held = held & (local < capacity(cache, batch))
    local = local.masked_fill(~held, 0)
    page = batch.block_table[own + lengths.first, local // cache.page_size]
    rows = read_stored(cache, page.clamp(0, len(cache.pages) - 1), local % cache.page_size)
    return rows.masked_fill(~held[..., None], 0), positions.masked_fill(~held, -1)


def _stored_dtype(cache: Cache) -> torch.dtype:
    return torch.uint8 if cache.quantized else cache.pages.dtype


def attend_selected(scoring: Scoring, call: Call, peaks: Tensor | None) -> State:
    """Returns the state, in float32 or wider, of absorbed queries over their lists."""
    cache, batch, dtype, (tokens, heads, _) = (
        call.cache,
        call.batch,
        wide(call.dtype),
        call.out_shape,
    )
    assert batch.selected is not None
    if not cache.quantized and torch.is_grad_enabled() and is_tracked(cache.pages):
        # Many tokens select one row, and autograd sums their gradients in the row's dtype.
        cache = with_pages(cache, cache.pages.to(dtype))
    requests, q_pos = locate(batch)
    width = max(heads, cache.latent_dim + cache.rope_dim)
    step = max(1, MAX_SCORES // max(1, width * batch.selected.shape[1]))
    states = []
    for start in range(0, max(tokens, 1), step):
        own = slice(start, start + step)
        rows, k_pos = rows_at(cache, batch, requests[own, None], batch.selected[own].long())
        places = Places(requests[own], batch.first_head, q_pos[own], k_pos)
        # A weight of zero times NaN is NaN, and freed pages and padding may hold that.
        blank = torch.zeros((), device=rows.device).expand(len(rows), heads, k_pos.shape[1])
        seen = (masked(replace(scoring, score_mod=None), blank, places) == 0).any(1)
        rows = format_of(cache).dequantise(
            rows.masked_fill(~seen[..., None], 0), cache.scale, dtype
        )
        q = torch.cat(call.q.rows(own), -1).masked_fill(q_pos[own, None, None] < 0, 0)
        scores = einsum(q.to(dtype), rows, "token head width, token key width -> token head key")
        scores = masked(scoring, scores * scoring.scale, places)
        if peaks is not None and scores.numel():
            peaks[own] = scores.detach().amax(-1)
        weights, lse = softmax(scores)
        states.append(State(weights @ rows[..., : cache.latent_dim], lse))
    return concatenate(states)
