"""The four operations from which vLLM builds MLA, under its names and signatures."""

from funcmla.interop._vllm_attention import flash_attn_varlen_func
from funcmla.interop._vllm_cache import concat_and_cache_mla, gather_and_maybe_dequant_cache
from funcmla.interop._vllm_merge import merge_attn_states

__all__ = [
    "concat_and_cache_mla",
    "flash_attn_varlen_func",
    "gather_and_maybe_dequant_cache",
    "merge_attn_states",
]
