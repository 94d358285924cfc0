"""Attention of a whole batch over packed keys, a request at a time, in PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from funcmla.core.batch import Batch, locate, ranges
from funcmla.core.lengths import DeviceLengths
from funcmla.core.paging import Gathered
from funcmla.core.scoring import (
    Keys,
    Places,
    Query,
    Scoring,
    attend_request,
    concatenate,
    for_recomputing,
    seen_keys,
)
from funcmla.core.state import State, empty_state, wide
from funcmla.core.torch_modes import is_tracked


class _Request(NamedTuple):
    """Which of a call's tokens and gathered rows are one request's, and where they sit."""

    tokens: slice | Tensor
    held: slice | Tensor
    places: Places


def _requests(found: Gathered, batch: Batch) -> Iterator[_Request]:
    """Yields each request. Of a `device_batch`, each is as large as it could be, with padding."""
    lengths, q_pos = batch._lengths, locate(batch)[1]
    if not isinstance(lengths, DeviceLengths):
        starts, key_starts = lengths.starts.tolist(), lengths.key_starts(batch.shard).tolist()
        spans = zip(_slices(starts), _slices(key_starts), strict=True)
        for request, (own, keys) in enumerate(spans, lengths.first):
            yield _Request(
                own, keys, Places(request, batch.first_head, q_pos[own], found.positions[keys])
            )
        return
    query_start = ranges(batch).query_start.clamp(0, lengths.tokens)
    each_query = torch.arange(lengths.max_query_len, device=q_pos.device)
    each_key = torch.arange(len(found.rows) // lengths.count, device=q_pos.device)
    for request in range(lengths.count):
        tokens = (query_start[request] + each_query).clamp(max=lengths.tokens - 1)
        held = found.key_start[request] + each_key
        k_pos = found.positions[held].masked_fill(held >= found.key_start[request + 1], -1)
        # A later request's position might index past the end of what a mod holds for this one.
        own_pos = q_pos[tokens].masked_fill(tokens >= query_start[request + 1], -1)
        yield _Request(tokens, held, Places(request, batch.first_head, own_pos, k_pos))


def without_unseen(
    scoring: Scoring, heads: int, found: Gathered, batch: Batch, *parts: Tensor
) -> Sequence[Tensor]:
    """Returns `parts` of the keys, with zeros where the mask hides one from its whole request.

    An engine may have freed their pages, and a weight of zero times NaN is NaN.
    """
    lengths = batch._lengths
    if scoring.mask_mod is None or not (lengths.tokens and lengths.count):
        return parts
    requests, small = list(_requests(found, batch)), is_tracked(*parts)
    seen = torch.cat([seen_keys(scoring, heads, request.places, small) for request in requests])
    if isinstance(lengths, DeviceLengths):
        held = torch.cat([torch.as_tensor(request.held) for request in requests])
        seen = torch.zeros_like(held).scatter_add(0, held, seen.long()) > 0
    return [part.masked_fill(~seen.view(-1, *[1] * (part.ndim - 1)), 0) for part in parts]


def attend_batch(scoring: Scoring, q: Query, keys: Keys, found: Gathered, batch: Batch) -> State:
    """Returns the state, in float32 or wider, over `keys` that were made from `found.rows`."""
    lengths = batch._lengths
    if not (lengths.tokens and lengths.count):
        return _without_requests(q, keys)
    scoring = _frozen_once(scoring, q, keys)
    if isinstance(lengths, DeviceLengths):
        return _attend_padded(scoring, q, keys, found, batch, lengths)
    return concatenate(
        [
            attend_request(scoring, q.rows(tokens), Keys(*(part[held] for part in keys)), places)
            for tokens, held, places in _requests(found, batch)
            if len(places.q_pos)
        ]
    )


def _attend_padded(
    scoring: Scoring, q: Query, keys: Keys, found: Gathered, batch: Batch, lengths: DeviceLengths
) -> State:
    query_start = ranges(batch).query_start.clamp(0, lengths.tokens)
    requests, q_pos = locate(batch)
    # Padding may hold NaN, which would reach the keys' gradient even at a weight of zero.
    q = Query(*(part.masked_fill(q_pos[:, None, None] < 0, 0) for part in q))
    states = []
    for tokens, held, places in _requests(found, batch):
        own = Keys(*(part[held].masked_fill(places.k_pos[:, None, None] < 0, 0) for part in keys))
        states.append(attend_request(scoring, q.rows(tokens), own, places))
    padded = concatenate([*states, _empty(q, keys, 1)])
    offset = torch.arange(lengths.tokens, device=q_pos.device) - query_start[requests]
    real = (q_pos >= 0) & (offset >= 0) & (offset < lengths.max_query_len)
    row = torch.where(real, requests * lengths.max_query_len + offset, -1)
    return State(padded.out[row], padded.lse[row])


def attend_varlen(
    scoring: Scoring, q: Query, keys: Keys, query_start: Tensor, key_start: Tensor
) -> State:
    """Keys that were never in a cache. The offsets are read on the host."""
    if len(query_start) == 1:
        return _without_requests(q, keys)
    tokens, device = len(q.content), q.content.device
    scoring = _frozen_once(scoring, q, keys)
    states: list[State] = []
    done = 0
    for stop, held in zip(query_start[1:].tolist(), _slices(key_start.tolist()), strict=True):
        mine, own = q.rows(slice(done, max(stop, done))), Keys(*(part[held] for part in keys))
        new, total = len(mine.content), len(own.value)
        # A negative position would mark padding, and without a causal mask no query is that.
        end = total if scoring.causal else max(total, new)
        q_pos, k_pos = (torch.arange(end - count, end, device=device) for count in (new, total))
        places = Places(len(states), 0, q_pos, k_pos)
        states.append(attend_request(scoring, mine, own, places))
        done += new
    return concatenate([*states, _empty(q, keys, tokens - done)])


def _frozen_once(scoring: Scoring, q: Query, keys: Keys) -> Scoring:
    """Otherwise each request would keep its own copies of what the mods capture."""
    return for_recomputing(scoring, len(keys.value), *q, *keys) or scoring


def _slices(starts: Sequence[int]) -> list[slice]:
    return [slice(max(start, 0), max(stop, 0)) for start, stop in pairwise(starts)]


def _without_requests(q: Query, keys: Keys) -> State:
    """The empty state, made from the arguments so that `backward` gives them zeros."""
    none, nowhere = slice(0), q.content.new_empty(0, dtype=torch.int64)
    no_keys, places = Keys(*(part[none] for part in keys)), Places(0, 0, nowhere, nowhere)
    linked = attend_request(Scoring(1.0), q.rows(none), no_keys, places)
    return concatenate([linked, _empty(q, keys, len(q.content))])


def _empty(q: Query, keys: Keys, tokens: int) -> State:
    shape = (tokens, q.content.shape[1], keys.value.shape[2])
    return empty_state(shape, wide(q.content.dtype), q.content.device)
