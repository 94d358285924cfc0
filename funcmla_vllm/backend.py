"""The attention backend: what vLLM asks before it builds a layer."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend

from funcmla_vllm import NAME, support
from funcmla_vllm.attention import Attention
from funcmla_vllm.metadata import IndexMetadataBuilder, MetadataBuilder
from funcmla_vllm.sparse_attention import SparseAttention

PAGE_SIZE = 64  # a tile of the Hopper decode kernel


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = [*support.CACHE_DTYPES]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return SparseAttention if support.building_sparse.get() else Attention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # which means all

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def validate_configuration(cls, **wanted: Any) -> list[str]:
        """vLLM's own reasons name no flag, so they serve only for features that we do not know."""
        judged = {"use_sparse": cls.is_sparse(), "kv_cache_dtype": None}  # by `reasons_against`
        reasons = support.reasons_against(wanted)
        reasons = reasons or super().validate_configuration(**wanted | judged)
        return [*map(support.refusal, reasons)]


class SparseBackend(Backend):
    """A sparse layer's backend, once the layer is built."""

    supported_kv_cache_dtypes: ClassVar = [*support.SPARSE_CACHE_DTYPES]

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return SparseAttention

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class IndexBackend(Backend):
    """vLLM treats an index cache as one more layer, with a backend of its own."""

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return IndexMetadataBuilder
