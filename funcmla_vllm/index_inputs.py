"""The indexer's queries, keys and gates, where vLLM's kernel for them cannot run."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from vllm.platforms import current_platform


def query_dtype(indexer: Any, dtype: torch.dtype) -> torch.dtype:
    """Float8 queries double the indexer's speed, but only on a GPU with float8 products."""
    fused = indexer.use_fused_indexer_q and dtype == torch.bfloat16
    return torch.float8_e4m3fn if fused and current_platform.supports_fp8() else dtype


class UnroundedIndexer(nn.Module):
    """Runs the projections of vLLM's indexer, and leaves the queries in the model's dtype."""

    def __init__(self, indexer: Any) -> None:
        super().__init__()
        self.indexer = indexer

    def forward(
        self,
        hidden: Float[Tensor, "tokens hidden"],
        low_rank_q: Float[Tensor, "tokens rank"],
        positions: Int[Tensor, " tokens"],
        rope: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> None:
        parts = self.indexer
        heads, width, rotary = parts.n_head, parts.head_dim, slice(parts.rope_dim)
        q = parts.wq_b(low_rank_q)[0].view(-1, heads, width)
        key, gates = parts.wk_weights_proj(hidden)[0].split([width, heads], -1)
        key = parts.k_norm(key)[:, None]
        q[..., rotary], key[..., rotary] = rope(positions, q[..., rotary], key[..., rotary])
        # The model's constant factors are left out of the gates, as they change no ranking.
        parts.indexer_op(hidden, q, key[:, 0], gates.float().contiguous())
