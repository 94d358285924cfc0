"""Decode over a latent cache, from lengths that stay on the device."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from funcmla.compiler.jit import Jit, jit
from funcmla.core.attention import attention
from funcmla.core.batch import UNSHARDED, device_batch
from funcmla.core.cache import Cache
from funcmla.core.scoring import Query
from funcmla.core.shard import Shard
from funcmla.core.state import State, wide
from funcmla.core.torch_modes import is_tracked, outside_the_graph
from funcmla.interop._arguments import invariant_kernels
from funcmla.interop._score_options import NO_OPTIONS, ScoreOptions


def decode_uniform(
    q: Query,
    cache: Cache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    causal: bool,
    shard: Shard = UNSHARDED,
    options: ScoreOptions = NO_OPTIONS,
    query_lens: Tensor | None = None,
    invariant: bool = False,
) -> State:
    """Returns the state of a decode in which every request has the same number of queries.

    `q` and the result have `[requests, queries]` in place of their token axis. `options` need
    `query_lens` if there is no causal mask: it says how many of each request's queries are real.
    """
    requests, queries, heads, _ = q.content.shape
    # A batch takes queries before position 0 for padding, but without a mask they see every key.
    # As further heads of the last token, they do.
    fold = not causal and queries > 1
    step = 1 if fold else max(queries, 1)
    content, rope = (part.flatten(1, 2) if fold else part.flatten(0, 1) for part in q)
    starts = torch.arange(0, (requests + 1) * step, step, dtype=torch.int32, device=content.device)
    lengths = starts, seq_lens, block_table, step, shard.rank, shard.world
    folded = (query_lens, heads) if fold else (None, 0)
    out, lse = _attend(content, rope, cache.pages, *lengths, scale, *options, *folded, invariant)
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
    options: ScoreOptions,
) -> State:
    """Returns the state of a decode whose queries are packed by request.

    Tokens past `query_start[-1]` get the empty state.
    """
    tokens, requests = len(q.content), len(seq_lens)
    longest = min(max_query_len, tokens)
    if causal or longest <= 1 or not requests:
        lengths = query_start, seq_lens, block_table, longest, shard.rank, shard.world
        rest = *lengths, scale, *options, None, 0, False
        return State(*_attend(q.content, q.rope, cache.pages, *rest))
    # Unmasked queries must be folded into heads, which needs as many of them in every request.
    starts, token = query_start.long(), torch.arange(tokens, device=query_start.device)
    unowned = (token >= starts[-1])[:, None]
    if is_tracked(*q, cache.pages):
        # Padding may hold NaN, which would reach the cache's gradient even at a weight of zero.
        q = Query(*(part.masked_fill(unowned[..., None], 0) for part in q))
    padded = q.rows((starts[:-1, None] + token[:longest]).clamp(0, tokens - 1))
    out, lse = decode_uniform(
        padded,
        cache,
        block_table,
        seq_lens,
        scale=scale,
        causal=False,
        shard=shard,
        options=options,
        query_lens=None if options is NO_OPTIONS else query_start.diff(),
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
    left: int,
    right: int,
    softcap: float,
    slopes: Tensor | None,
    query_lens: Tensor | None,
    heads: int,
    invariant: bool,
) -> tuple[Tensor, Tensor]:
    """Returns `(out, lse)` of causal attention.

    It serves a request's lone query unmasked too, as that query sees every key. With
    `query_lens`, each token stands for that many unmasked queries, of `heads` heads each.
    """
    options = left, right, softcap, slopes
    if torch.compiler.is_compiling():
        lengths = query_start, seq_lens, table, longest, rank, world
        tracked = is_tracked(latent, rope, pages, slopes)
        attend = partial(outside_the_graph, _attend) if tracked else _OPERATOR
        out, lse = attend(
            latent, rope, pages, *lengths, scale, *options, query_lens, heads, invariant
        )
        return out, lse
    if invariant:
        invariant_kernels(latent, rope, pages)
    cache = Cache(pages, latent_dim=latent.shape[2], rope_dim=rope.shape[2])
    shard = Shard(rank, world)
    batch = device_batch(
        query_start, seq_lens, table, tokens=len(latent), max_query_len=longest, shard=shard
    )
    # A kept expression would keep the tensors that its mods hold.
    build = _kept if slopes is None and query_lens is None else _compiled
    out, lse = build(scale, options, query_lens, heads, invariant)((latent, rope), cache, batch)
    return out.contiguous(), lse.contiguous()


def _compiled(
    scale: float,
    fields: tuple[int, int, float, Tensor | None],
    query_lens: Tensor | None,
    heads: int,
    invariant: bool,
) -> Jit:
    options = ScoreOptions(*fields)
    mask_mod, score_mod = options.mask_mod(causal=query_lens is None), options.score_mod()
    if query_lens is not None:
        mask_mod = mask_mod and _unfolding(mask_mod, query_lens, heads)
        score_mod = score_mod and _unfolding(score_mod, query_lens, heads)
    return jit(attention(scale, mask_mod=mask_mod, score_mod=score_mod), invariant=invariant)


_kept = lru_cache(maxsize=64)(_compiled)


def _unfolding(mod: Callable[..., Tensor], query_lens: Tensor, heads: int) -> Callable[..., Tensor]:
    """Returns a mod for queries that are heads of their request's last token.

    `mod` is given each one's own head and position.
    """

    def unfolded(*arguments: Tensor) -> Tensor:
        *score, request, head, last, k_pos = arguments
        q_pos = last + 1 - query_lens[request] + head // heads
        return mod(*score, request, head % heads, q_pos, k_pos)

    return unfolded


# `torch.compile` cannot build an expression, and here the scale arrives with each call.
_OPERATOR = torch.library.custom_op("funcmla::drop_in_decode", _attend, mutates_args=())


@_OPERATOR.register_fake
def _shapes(latent: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    lse = latent.new_empty(latent.shape[:2], dtype=wide(latent.dtype))
    return latent.new_empty(latent.shape), lse
