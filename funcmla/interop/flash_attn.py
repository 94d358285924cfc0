"""Upstream FlashAttention's variable-length call, with an LSE on every device."""

import math
from collections.abc import Sequence

from jaxtyping import Float, Int32
from torch import Tensor

from funcmla.interop import _arguments as arguments
from funcmla.interop._score_options import score_options
from funcmla.interop._varlen import attend_packed
from funcmla.interop.lse import heads_first_lse

__all__ = ["flash_attn_varlen_func"]


def flash_attn_varlen_func(
    q: Float[Tensor, "tokens heads width"],
    k: Float[Tensor, "keys groups width"],
    v: Float[Tensor, "keys groups value"],
    cu_seqlens_q: Int32[Tensor, " requests+1"],
    cu_seqlens_k: Int32[Tensor, " requests+1"],
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Float[Tensor, "*requests heads"] | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Float[Tensor, "tokens heads value"] | tuple[Tensor, ...]:
    """Computes attention over packed keys and values, whose widths may differ.

    Returns `out`; `(out, lse)` with `return_softmax_lse`; or with `return_attn_probs`, those two
    and an empty dropout mask. `lse` is `[heads, tokens]`. As in FlashAttention 2, a row that sees
    no key has output 0 and an LSE of +inf. `max_seqlen_k` and `deterministic` have no effect.

    A request's last query is level with its last key. A query sees `window_size[0]` keys before
    it and `window_size[1]` after, where -1 means all. A scaled score is capped by `softcap`, and
    then lowered by its head's entry of `alibi_slopes` times the distance from query to key.
    """
    arguments.refuse(dropout_p=dropout_p or None, block_table=block_table)
    out, lse = attend_packed(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        softmax_scale=softmax_scale,
        causal=causal,
        options=score_options(window_size, softcap, alibi_slopes, q, cu_seqlens_q),
    )
    if not (return_attn_probs or return_softmax_lse):
        return out
    lse = heads_first_lse(lse, empty=math.inf)
    return (out, lse, out.new_empty(0)) if return_attn_probs else (out, lse)
