"""FlashAttention's two kinds of variable-length call, under its argument names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler.functions import varlen_attention
from funcmla.core import checks, custom_ops
from funcmla.core.cache import Cache
from funcmla.core.scoring import Query
from funcmla.core.shard import Shard
from funcmla.core.state import State
from funcmla.core.torch_modes import is_tracked
from funcmla.interop import _arguments as arguments
from funcmla.interop._decode import decode_ragged
from funcmla.interop._score_options import NO_OPTIONS, ScoreOptions


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    *,
    max_seqlen_q: int,
    softmax_scale: float | None,
    causal: bool,
    options: ScoreOptions,
) -> State:
    checks.tensor("q", q, ("tokens", "heads", "width"))
    starts = (
        arguments.indices("cu_seqlens_q", cu_seqlens_q, ("requests + 1",), "q", q),
        arguments.indices("cu_seqlens_k", cu_seqlens_k, ("requests + 1",), "q", q),
    )
    longest = checks.integer("max_seqlen_q", max_seqlen_q)
    scale, causal = arguments.scale_for(softmax_scale, q), arguments.flag("causal", causal)
    if options is NO_OPTIONS:
        return varlen_attention(q, k, v, *starts, max_query_len=longest, scale=scale, causal=causal)
    as_one_operator = torch.compiler.is_compiling() and not is_tracked(q, k, v, options.slopes)
    attend: Callable[..., Any] = _OPERATOR if as_one_operator else _attend_with_options
    return State(*attend(q, k, v, *starts, longest, scale, causal, *options))


def _attend_with_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_start: Tensor,
    key_start: Tensor,
    longest: int,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    options = ScoreOptions(left, right, softcap, slopes)
    state = varlen_attention(
        q,
        k,
        v,
        query_start,
        key_start,
        max_query_len=longest,
        scale=scale,
        causal=causal,
        mask_mod=options.mask_mod(causal),
        score_mod=options.score_mod(),
    )
    return custom_ops.contiguous(state)


# Mods would break `torch.compile`'s graph, so they are made inside an operator.
_OPERATOR = torch.library.custom_op(
    "funcmla::drop_in_prefill", _attend_with_options, mutates_args=()
)
_OPERATOR.register_fake(lambda q, k, v, *_: custom_ops.fake_state(q, v.shape[2]))


def attend_paged(
    q: Tensor,
    q_v: Tensor,
    cache: Cache,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    *,
    max_seqlen_q: int,
    softmax_scale: float | None,
    causal: bool,
    shard: Shard,
    options: ScoreOptions,
) -> State:
    """Attends over a paged cache: `q` meets its rope columns, and `q_v` its latent ones."""
    checks.alike("k", cache.pages, "q", q)
    checks.alike("q_v", checks.tensor("q_v", q_v, ("tokens", "heads", "latent")), "q", q)
    arguments.check_shape("q", q, (*q.shape[:2], cache.rope_dim))
    arguments.check_shape("q_v", q_v, (*q.shape[:2], cache.latent_dim))
    arguments.indices("block_table", block_table, ("requests", "table_width"), "q", q)
    arguments.indices("cu_seqlens_q", cu_seqlens_q, ("requests + 1",), "q", q)
    arguments.check_shape("cu_seqlens_q", cu_seqlens_q, (len(seq_lens) + 1,))
    longest = checks.integer("max_seqlen_q", max_seqlen_q)
    if q.device.type == "cpu":
        _check_query_offsets(cu_seqlens_q, len(q), longest)
    return decode_ragged(
        Query(q_v, q),
        cache,
        block_table,
        seq_lens,
        cu_seqlens_q,
        max_query_len=max(longest, 1),
        scale=arguments.scale_for(softmax_scale, q),
        causal=arguments.flag("causal", causal),
        shard=shard,
        options=options,
    )


def _check_query_offsets(starts: Tensor, tokens: int, longest: int) -> None:
    lengths = starts.diff()
    if starts[0] != 0 or starts[-1] > tokens or ((lengths < 0) | (lengths > longest)).any():
        raise ValueError(
            f"cu_seqlens_q must rise from 0 to at most {tokens}, by at most max_seqlen_q = "
            f"{longest} a request, got {starts}"
        )


def joined_cache(k: Tensor, v: Tensor) -> Cache:
    """Returns the cache of which `v` is the latent columns and `k` the rope columns."""
    checks.tensor("k", k, ("pages", "page_size", "1", "rope"))
    checks.alike("v", checks.tensor("v", v, ("pages", "page_size", "1", "latent")), "k", k)
    (pages, page_size, groups, latent), rope = v.shape, k.shape[3]
    if groups == 1 and k.shape[:3] == v.shape[:3] and is_tracked(k, v):
        # A copy, because autograd would give the rope columns of a widened `v` no gradient.
        return Cache(torch.cat([v, k], 3)[:, :, 0], latent_dim=latent, rope_dim=rope)
    # An axis of one element has no meaningful stride.
    same_steps = all(k.stride(axis) == v.stride(axis) or k.shape[axis] < 2 for axis in (0, 1, 3))
    adjacent = (
        k.shape[:3] == v.shape[:3]
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + latent * v.stride(3)
    )
    if not (groups == 1 and adjacent and same_steps):
        raise arguments.UnsupportedOptionError(
            "with block_table and q_v, v and k must be views of one cache with one head: "
            "v = cache[..., :latent] and k = cache[..., latent:]"
        )
    strides = v.stride(0), v.stride(1), v.stride(3)
    rows = v.as_strided((pages, page_size, latent + rope), strides)
    return Cache(rows, latent_dim=latent, rope_dim=rope)


def global_lengths(
    q: Tensor, seqused_k: Tensor | None, cp_tot_seqused_k: Tensor | None, shard: Shard
) -> Tensor:
    """Returns each request's length across all ranks, which is what decides what a query sees."""
    local = arguments.indices("seqused_k", seqused_k, ("requests",), "q", q)
    if shard.world == 1 and cp_tot_seqused_k is None:
        return local
    whole = arguments.indices("cp_tot_seqused_k", cp_tot_seqused_k, ("requests",), "q", q)
    arguments.check_shape("cp_tot_seqused_k", whole, local.shape)
    if q.device.type == "cpu" and (local != shard.local_len(whole)).any():
        raise ValueError(
            f"seqused_k is {local}, but rank {shard.rank} of {shard.world} holds "
            f"{shard.local_len(whole)} of the keys in cp_tot_seqused_k"
        )
    return local if shard.world == 1 else whole
