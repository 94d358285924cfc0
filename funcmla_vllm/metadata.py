"""Turning each of vLLM's steps into funcmla's batches, once for all layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadata,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import funcmla as fm
from funcmla_vllm.prefix import CommonPrefix, is_worth_looking, may_share
from funcmla_vllm.settings import Settings, settings_of
from funcmla_vllm.support import check_layer


@dataclass(kw_only=True)
class Metadata(MLACommonMetadata):
    """vLLM puts a step's decodes first. `prefill`, which is vLLM's own plan, is left as None."""

    settings: Settings
    decodes: fm.Batch | None
    prefills: fm.Batch | None
    prefill_tokens: int  # without any padding
    prefix: CommonPrefix | None  # if `decodes` names one


class MetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[x] for x in layer_names]
        sharded = kv_cache_spec.dcp_sharded and get_dcp_group().world_size > 1
        self.settings = settings_of(vllm_config, kv_cache_spec.block_size, sharded)
        # One token, or one with its drafts, is a decode. `fm.mla` chooses the form of the rest.
        self._init_reorder_batch_threshold(1, True, True)
        # Between drafts, vLLM advances the whole lengths in place, but not a rank's own.
        self.supports_draft_decode_metadata_update = not sharded
        self.prefix_len: Tensor | None = None  # if any step may look for a shared prefix
        self.heads = 0
        self.all_decode = False  # whether prompts are attended to as decodes are
        # This is the first moment at which the page size is settled.
        self._prepare(layers, kv_cache_spec.block_size)

    def _prepare(self, layers: list[Any], page_size: int) -> None:
        for layer in layers:
            check_layer(layer, self.settings.group is not None)
        # A token with keys of its own, or with the same bits in any step, needs the absorbed form.
        self.all_decode = self.settings.invariant or any(x.impl.is_sparse for x in layers)
        for impl in {layer.impl.kind: layer.impl for layer in layers}.values():
            impl.warm_up(self.settings, page_size)
            alone = self.settings.group is None and not self.all_decode
            if alone and may_share(self.vllm_config, impl.num_heads):
                impl.warm_up_sharing(self.settings, page_size)
                self.heads = impl.num_heads
                self.prefix_len = torch.zeros((), dtype=torch.int32, device=self.device)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Has nothing to update, as the kernels read vLLM's own buffers."""

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        step = common_attn_metadata
        decodes, tokens, longest = self._count_decodes(step)
        prefills = step.num_reqs - decodes
        prefix = None if prefills else self._prefix(step)
        sizes = decodes, tokens, longest
        decode, batch = self._decodes(step, *sizes, prefix) if decodes else (None, None)
        stop = int(step.query_start_loc_cpu[step.num_reqs]) if prefills else tokens
        return Metadata(
            num_reqs=step.num_reqs,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping,
            num_decodes=decodes,
            num_decode_tokens=tokens,
            num_prefills=prefills,
            decode=decode,
            settings=self.settings,
            decodes=batch,
            prefills=self._prefills(step, decodes) if prefills else None,
            prefill_tokens=stop - tokens,
            prefix=prefix,
        )

    def _prefix(self, step: CommonAttentionMetadata) -> CommonPrefix | None:
        count, length = step.num_reqs, self.prefix_len
        if length is None or not is_worth_looking(self.vllm_config, step, self.heads):
            return None
        table, page_size = step.block_table_tensor[:count], self.kv_cache_spec.block_size
        return CommonPrefix(table, step.seq_lens[:count], page_size, length)

    def _count_decodes(self, step: CommonAttentionMetadata) -> tuple[int, int, int]:
        """Returns their number, their tokens, and the most tokens that one can have."""
        if self.all_decode:
            return step.num_reqs, step.num_actual_tokens, step.max_query_len
        count, _, tokens, _ = split_decodes_and_prefills(step, self.reorder_batch_threshold)
        return count, tokens, min(step.max_query_len, self.reorder_batch_threshold)

    def _decodes(
        self,
        step: CommonAttentionMetadata,
        count: int,
        tokens: int,
        longest: int,
        prefix: CommonPrefix | None,
    ) -> tuple[MLACommonDecodeMetadata, fm.Batch]:
        """These are views of vLLM's buffers, so a captured graph sees each step's values."""
        table, whole = step.block_table_tensor[:count], step.seq_lens[:count]
        shard, starts = self.settings.shard, step.query_start_loc[: count + 1]
        batch = fm.device_batch(
            starts,
            whole,
            table,
            tokens=tokens,
            max_query_len=max(longest, 1),
            shard=shard,
            prefix_len=None if prefix is None else prefix.length,
        )
        if shard.world == 1:
            return MLACommonDecodeMetadata(table, whole, None), batch
        return MLACommonDecodeMetadata(table, step.dcp_local_seq_lens[:count], whole), batch

    def _prefills(self, step: CommonAttentionMetadata, first: int) -> fm.Batch:
        """The host's bounds on the lengths are exact for all but decodes."""
        new = step.query_start_loc_cpu[first : step.num_reqs + 1].diff().tolist()
        whole = step.seq_lens_cpu_upper_bound[first : step.num_reqs].tolist()
        # Only in vLLM's dummy runs is a sequence shorter than its new tokens.
        whole = [*map(max, new, whole)]
        table = step.block_table_tensor[first : step.num_reqs]
        return fm.host_batch(new, whole, table, shard=self.settings.shard)


class IndexMetadataBuilder(MetadataBuilder):
    def _prepare(self, layers: list[Any], page_size: int) -> None:
        for selector in {layer.selector for layer in layers}:
            selector.warm_up(self.settings, page_size)
