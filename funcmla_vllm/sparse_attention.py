"""One layer's attention over the positions that an indexer selected."""

from collections.abc import Hashable
from typing import Any

import torch
from jaxtyping import Int32, Shaped
from torch import Tensor

import funcmla as fm
from funcmla_vllm import logger, support
from funcmla_vllm.attention import Attention
from funcmla_vllm.metadata import Metadata
from funcmla_vllm.settings import Settings

PACKED = fm.BlockScaled()


class SparseAttention(Attention):
    """vLLM writes the cache and absorbs the weights, for prompts as for decodes."""

    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        topk_indices_buffer: Int32[Tensor, "most_tokens k"],
        index_group_builder: object = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.first_buffer, self.k = topk_indices_buffer, topk_indices_buffer.shape[1]

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        # Only their shapes are read, to size the workspace, so they take no memory.
        zero = self.first_buffer.new_zeros((), dtype=act_dtype)
        widths = self.qk_nope_head_dim, self.v_head_dim
        uk, uv = (zero.expand(self.num_heads, width, self.kv_lora_rank) for width in widths)
        self.weights = fm.Weights(uk, uv)

    def record_logical_topk_ready(self) -> None:
        """Has no event to record, as the indexer runs on the attention's stream."""

    def forward_mqa(
        self,
        q: Any,
        kv_c_and_k_pe_cache: Shaped[Tensor, "pages page_size row"],
        attn_metadata: Metadata,
        layer: Any,
    ) -> fm.State:
        # A layer without an indexer finds the last indexer's positions still there.
        positions = layer.topk_indices_buffer[: attn_metadata.num_decode_tokens]
        assert attn_metadata.decodes is not None
        batch = fm.select(attn_metadata.decodes, positions)
        attend = attn_metadata.settings.functions(self.scale).decode
        state: fm.State = attend(q, self._cache(kv_c_and_k_pe_cache, layer._k_scale), batch)
        return state

    @property
    def kind(self) -> Hashable:
        return super().kind, self.k

    def warm_up(self, settings: Settings, page_size: int) -> None:
        attend, cache = settings.functions(self.scale).decode, self._empty_cache(page_size)
        # Under DCP, vLLM attends for every rank's heads.
        q = self.weights.uk.new_empty(1, self.num_heads * settings.shard.world, self.head_size)
        options: dict[str, Any] = {"selected": self.k, "shard": settings.shard, "log": logger.info}
        if not fm.warm_up(attend, q, cache, None, settings.limits, **options) and q.is_cuda:
            raise ValueError(support.refusal(support.NO_KERNELS))

    def _cache(self, pages: Tensor, scale: Tensor) -> fm.Cache:
        if self.kv_cache_dtype != "fp8_ds_mla":
            return super()._cache(pages, scale)
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        return fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=PACKED)

    def _empty_cache(self, page_size: int) -> fm.Cache:
        if self.kv_cache_dtype != "fp8_ds_mla":
            return super()._empty_cache(page_size)
        like = self.weights.uk
        pages = like.new_empty(0, page_size, self.get_fp8_ds_mla_row_bytes(), dtype=torch.uint8)
        return self._cache(pages, like.new_ones(()))
