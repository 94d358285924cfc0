"""vLLM's variable-length attention call."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int32
from torch import Tensor

from funcmla.core import checks
from funcmla.core.shard import Shard
from funcmla.interop import _arguments as arguments
from funcmla.interop._score_options import score_options
from funcmla.interop._varlen import attend_packed, attend_paged, global_lengths, joined_cache
from funcmla.interop.lse import heads_first_lse


def flash_attn_varlen_func(
    q: Float[Tensor, "tokens heads width"],
    k: Float[Tensor, "*keys groups width"],
    v: Float[Tensor, "*keys groups value"],
    max_seqlen_q: int,
    cu_seqlens_q: Int32[Tensor, " requests+1"],
    max_seqlen_k: int,
    cu_seqlens_k: Int32[Tensor, " requests+1"] | None = None,
    seqused_k: Int32[Tensor, " requests"] | None = None,
    q_v: Float[Tensor, "tokens heads value"] | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Float[Tensor, "*requests heads"] | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Int32[Tensor, "requests table_width"] | None = None,
    return_softmax_lse: bool = False,
    out: Float[Tensor, "tokens heads value"] | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Int32[Tensor, " requests"] | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Float[Tensor, "tokens heads value"] | tuple[Tensor, ...]:
    """Returns `out`, or `(out, lse)` with `return_softmax_lse`, for either of MLA's two calls.

    Prefill gives packed keys and values with `cu_seqlens_k`. Decode gives `q_v`, `block_table` and
    `seqused_k`, with `v` and `k` the latent and rope columns of one cache, which the `cp_`
    arguments may describe as one rank's shard. `window_size`, `softcap` and `alibi_slopes` apply
    to both, as in `flash_attn.flash_attn_varlen_func`. On ROCm, vLLM asks for the LSE with
    `return_attn_probs` alone, and gets `(out, lse)` and an empty dropout mask.

    `fa_version` selects conventions, not kernels. `lse` is `[heads, tokens]`, but
    `[tokens, heads]` for version 4 with `q_v`. A row that sees no key has output 0 and an LSE of
    -inf, or of +inf in version 2, and in version 3 if `k` is empty. `max_seqlen_k`,
    `deterministic`, `scheduler_metadata` and `num_splits` have no effect, and nor have the three
    descales, which the original applies only to float8.
    """
    arguments.refuse(
        dropout_p=dropout_p or None,
        output_scale=output_scale,
        s_aux=s_aux,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version must be 2, 3 or 4, got {fa_version!r}")
    checks.tensor("q", q, ("tokens", "heads", "width"))
    _check_descales(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = score_options(window_size, softcap, alibi_slopes, q, cu_seqlens_q)
    if block_table is not None and q_v is not None and cu_seqlens_k is None:
        join = joined_cache
        if torch.compiler.is_compiling():
            # A traced graph knows nothing of the storage around its inputs.
            join = torch.compiler.disable(join)
        cache = join(k, v)
        arguments.check_out(out, q, cache.latent_dim)
        shard = _shard(cp_rank, cp_world_size)
        state = attend_paged(
            q,
            q_v,
            cache,
            block_table,
            cu_seqlens_q,
            global_lengths(q, seqused_k, cp_tot_seqused_k, shard),
            max_seqlen_q=max_seqlen_q,
            softmax_scale=softmax_scale,
            causal=causal,
            shard=shard,
            options=options,
        )
    else:
        _refuse_outside_decode(
            block_table=block_table,
            q_v=q_v,
            seqused_k=seqused_k,
            cp_world_size=None if cp_world_size == 1 else cp_world_size,
            cp_rank=cp_rank or None,
            cp_tot_seqused_k=cp_tot_seqused_k,
        )
        arguments.check_out(out, q, checks.tensor("v", v, ("keys", "groups", "value")).shape[2])
        state = attend_packed(
            q,
            k,
            v,
            cu_seqlens_q,
            cu_seqlens_k,
            max_seqlen_q=max_seqlen_q,
            softmax_scale=softmax_scale,
            causal=causal,
            options=options,
        )
    out = state.out if out is None else out.copy_(state.out)
    if not (return_softmax_lse or return_attn_probs):
        return out
    lse = state.lse
    if fa_version != 4 or q_v is None:
        marks_with_plus = fa_version == 2 or (fa_version == 3 and not len(k))
        lse = heads_first_lse(lse, empty=math.inf if marks_with_plus else -math.inf)
    return (out, lse) if return_softmax_lse else (out, lse, out.new_empty(0))


def _check_descales(**descales: Tensor | None) -> None:
    # vLLM passes them whatever the dtype, and always in this form.
    for name, descale in descales.items():
        if descale is not None and checks.instance(name, descale, Tensor).ndim != 2:
            raise arguments.UnsupportedOptionError(
                f"{name} has shape {list(descale.shape)}; it must be [requests, groups], and "
                "has no effect, as float8 inputs are not supported"
            )


def _shard(cp_rank: int, cp_world_size: int) -> Shard:
    rank, world = checks.integer("cp_rank", cp_rank), checks.integer("cp_world_size", cp_world_size)
    if rank >= world:
        raise ValueError(f"cp_rank is {rank}; it must be below cp_world_size, {world}")
    return Shard(rank, world)


def _refuse_outside_decode(**options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise arguments.UnsupportedOptionError(
            f"{', '.join(given)}: supported only in MLA decode, which gives q_v, a block table "
            "and each request's length in place of cu_seqlens_k"
        )
