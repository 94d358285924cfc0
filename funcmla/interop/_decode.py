"""Decode over a latent cache, from lengths that stay on the device."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from funcmla.compiler.jit import Jit, jit
from funcmla.core.attention import attention
from funcmla.core.batch import UNSHARDED, device_batch
from funcmla.core.cache import Cache
from funcmla.core.scoring import Query
from funcmla.core.shard import Shard
from funcmla.core.state import State, wide
from funcmla.core.torch_modes import is_tracked


def decode_uniform(
    q: Query,
    cache: Cache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    causal: bool,
    shard: Shard = UNSHARDED,
) -> State:
    """Returns the state of a decode in which every request has the same number of queries.

    `q` and the result have `[requests, queries]` in place of their token axis.
    """
    requests, queries, heads, _ = q.content.shape
    # A batch takes queries before position 0 for padding, but without a mask they see every key.
    # As further heads of the last token, they do.
    fold = not causal and queries > 1
    step = 1 if fold else max(queries, 1)
    content, rope = (part.flatten(1, 2) if fold else part.flatten(0, 1) for part in q)
    starts = torch.arange(0, (requests + 1) * step, step, dtype=torch.int32, device=content.device)
    lengths = starts, seq_lens, block_table, step, shard.rank, shard.world
    out, lse = _attend(content, rope, cache.pages, *lengths, scale)
    shape = requests, queries, heads
    return State(out.reshape(*shape, cache.latent_dim), lse.reshape(shape))


def decode_ragged(
    q: Query,
    cache: Cache,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    *,
    max_query_len: int,
    scale: float,
    causal: bool,
    shard: Shard,
) -> State:
    """Returns the state of a decode whose queries are packed by request.

    Tokens past `query_start[-1]` get the empty state.
    """
    tokens, requests = len(q.content), len(seq_lens)
    longest = min(max_query_len, tokens)
    if causal or longest <= 1 or not requests:
        lengths = query_start, seq_lens, block_table, longest, shard.rank, shard.world
        return State(*_attend(q.content, q.rope, cache.pages, *lengths, scale))
    # Unmasked queries must be folded into heads, which needs as many of them in every request.
    starts, token = query_start.long(), torch.arange(tokens, device=query_start.device)
    unowned = (token >= starts[-1])[:, None]
    if is_tracked(*q, cache.pages):
        # Padding may hold NaN, which would reach the cache's gradient even at a weight of zero.
        q = Query(*(part.masked_fill(unowned[..., None], 0) for part in q))
    padded = q.rows((starts[:-1, None] + token[:longest]).clamp(0, tokens - 1))
    out, lse = decode_uniform(
        padded, cache, block_table, seq_lens, scale=scale, causal=False, shard=shard
    )
    request = torch.searchsorted(starts[1:], token, right=True).clamp(max=requests - 1)
    place = request, (token - starts[request]).clamp(0, longest - 1)
    return State(
        out[place].masked_fill(unowned[..., None], 0), lse[place].masked_fill(unowned, -math.inf)
    )


def _attend(
    latent: Tensor,
    rope: Tensor,
    pages: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    table: Tensor,
    longest: int,
    rank: int,
    world: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns `(out, lse)` of causal attention.

    It serves a request's lone query unmasked too, as that query sees every key.
    """
    if torch.compiler.is_compiling() and not is_tracked(latent, rope, pages):
        lengths = query_start, seq_lens, table, longest, rank, world
        out, lse = _OPERATOR(latent, rope, pages, *lengths, scale)
        return out, lse
    cache = Cache(pages, latent_dim=latent.shape[2], rope_dim=rope.shape[2])
    shard = Shard(rank, world)
    batch = device_batch(
        query_start, seq_lens, table, tokens=len(latent), max_query_len=longest, shard=shard
    )
    out, lse = _compiled(scale)((latent, rope), cache, batch)
    return out.contiguous(), lse.contiguous()


@lru_cache(maxsize=64)
def _compiled(scale: float) -> Jit:
    return jit(attention(scale))


# `torch.compile` cannot build an expression, and here the scale arrives with each call.
_OPERATOR = torch.library.custom_op("funcmla::drop_in_decode", _attend, mutates_args=())


@_OPERATOR.register_fake
def _shapes(latent: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    lse = latent.new_empty(latent.shape[:2], dtype=wide(latent.dtype))
    return latent.new_empty(latent.shape), lse
