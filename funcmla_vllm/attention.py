"""One layer's dense attention."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Float, Shaped
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import funcmla as fm
from funcmla_vllm import NAME, is_known_release, logger, support
from funcmla_vllm.metadata import Metadata
from funcmla_vllm.settings import Settings, chosen_options, settings_of, vllm_max_keys


class Attention(MLACommonImpl):
    """One layer's attention. vLLM writes the cache, and for decodes it also absorbs the weights."""

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.supports_quant_query_input = False
        self.config = config = get_current_vllm_config()
        support.check_config(config)
        chosen_options(config)  # so that a bad value is refused before the weights load
        # The layer asks for a prefill backend next, and ROCm's own need AITER or FlashAttention.
        if config.attention_config.mla_prefill_backend is None:
            config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum[NAME]

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        # This is the parameter itself unless it is quantised, in which case it is widened once.
        weight = get_and_maybe_dequant_weights(self.kv_b_proj, out_dtype=act_dtype)
        weight = weight.detach().contiguous()
        self.weights = fm.Weights.from_kv_b(weight, self.num_heads, self.qk_nope_head_dim)

    def forward_mqa(
        self,
        q: Any,
        kv_c_and_k_pe_cache: Shaped[Tensor, "pages page_size latent+rope"],
        attn_metadata: Metadata,
        layer: Any,
    ) -> fm.State:
        decode, mla = attn_metadata.settings.functions(self.scale)
        if attn_metadata.prefix is not None:
            attn_metadata.prefix.find(self)
            decode = mla
        cache = self._cache(kv_c_and_k_pe_cache, layer._k_scale)
        state: fm.State = decode(q, cache, attn_metadata.decodes)
        return state

    def forward_mha(
        self,
        q: Float[Tensor, "tokens heads nope+rope"],
        kv_c_normed: Float[Tensor, "tokens latent"],
        k_pe: Float[Tensor, "tokens 1 rope"],
        kv_c_and_k_pe_cache: Shaped[Tensor, "pages page_size latent+rope"],
        attn_metadata: Metadata,
        k_scale: Float[Tensor, ""],
        output: Float[Tensor, "tokens heads*value"],
        output_scale: None = None,
    ) -> None:
        if output_scale is not None:
            raise NotImplementedError(support.refusal("a prefill backend asked for float8 output"))
        batch, cache = attn_metadata.prefills, self._cache(kv_c_and_k_pe_cache, k_scale)
        if padding := q.shape[0] - (tokens := attn_metadata.prefill_tokens):
            output[-padding:] = 0
            q, kv_c_normed, k_pe, output = (x[:-padding] for x in (q, kv_c_normed, k_pe, output))
        rows = (kv_c_normed, k_pe.squeeze(1)) if cache.quantized else None
        out = output.view(tokens, self.num_heads, self.v_head_dim)
        mla = attn_metadata.settings.functions(self.scale).mla
        mla(q, cache, batch, self.weights, out=out, rows=rows)

    def reserve_workspace(self) -> None:
        """Allocates, in vLLM's profiling run, the most that a step can need."""
        page_size, like = self.config.cache_config.block_size, self.weights.uk
        settings = settings_of(self.config, page_size, self.dcp_world_size > 1)
        if settings.group is not None:
            _connect(settings.group, like.device)
        mla, cache = settings.functions(self.scale).mla, self._empty_cache(page_size)
        size = fm.workspace_bound(mla, cache, self.weights, settings.limits)
        if is_known_release():
            # The caller is holding the keys and values of one of its own chunks.
            expanded = self.num_heads * (self.qk_nope_head_dim + self.v_head_dim) * like.itemsize
            size -= vllm_max_keys(self.config) * expanded
        like.new_empty(max(size, 0), dtype=torch.uint8)

    @property
    def kind(self) -> Hashable:
        """Layers of one kind launch the same kernels."""
        return self.weights.uk.shape, self.weights.uv.shape, self.head_size, self.kv_cache_dtype

    def warm_up(self, settings: Settings, page_size: int) -> None:
        functions, like = settings.functions(self.scale), self.weights.uk
        cache, limits = self._empty_cache(page_size), settings.limits
        options: dict[str, Any] = {"shard": settings.shard, "log": logger.info}
        if not settings.invariant:  # or else prompts run as decodes
            q = like.new_empty(1, self.num_heads, self.qk_head_dim)
            fm.warm_up(functions.mla, q, cache, self.weights, limits, **options)
        # Under DCP, vLLM decodes for every rank's heads.
        q = like.new_empty(1, self.num_heads * settings.shard.world, self.head_size)
        if not fm.warm_up(functions.decode, q, cache, None, limits, **options) and q.is_cuda:
            raise ValueError(support.refusal(support.NO_KERNELS))

    def warm_up_sharing(self, settings: Settings, page_size: int) -> None:
        q = self.weights.uk.new_empty(1, self.num_heads, self.head_size)
        cache, limits = self._empty_cache(page_size), replace(settings.limits, prefixes=True)
        fm.warm_up(settings.functions(self.scale).mla, q, cache, None, limits, log=logger.info)

    def _cache(self, pages: Tensor, scale: Tensor) -> fm.Cache:
        # vLLM passes a scale with every cache, and applies it to float8 ones alone.
        used = scale if pages.itemsize == 1 else None
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        return fm.Cache(pages, latent_dim=latent, rope_dim=rope, scale=used)

    def _empty_cache(self, page_size: int) -> fm.Cache:
        like, is_float8 = self.weights.uk, self.kv_cache_dtype.startswith("fp8")
        dtype = current_platform.fp8_dtype() if is_float8 else like.dtype
        pages = like.new_empty(0, page_size, self.head_size, dtype=dtype)
        return self._cache(pages, like.new_ones((), dtype=torch.float32))


@cache
def _connect(group: Any, device: torch.device) -> None:
    """Uses each collective once, since NCCL takes time and memory to set it up."""
    mine = torch.zeros(group.size(), device=device)
    dist.all_gather([torch.empty_like(mine) for _ in mine], mine, group=group)
    dist.all_to_all_single(torch.empty_like(mine), mine, group=group)
