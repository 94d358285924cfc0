"""What the backend cannot do. Each message names the flag or the model's feature at fault."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.platforms import current_platform

from funcmla_vllm import NAME, warn

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")

# By the argument of `validate_configuration` that is true when the feature is wanted.
_LACKING = {
    "use_sparse": "this model's attention is sparse",
    "has_sink": "this model has attention sinks",
    "has_sliding_window": "this model has a sliding window",
    "use_rswa": "this model has a reference sliding window",
    "use_mm_prefix": "this model attends both ways within images",
    "use_batch_invariant": "VLLM_BATCH_INVARIANT is set",
    "use_pcp": "--prefill-context-parallel-size is above 1",
    "use_non_causal": "--speculative-config or --attention-config asks for non-causal attention",
    "use_adaptive_verification": "--speculative-config has enable_adaptive_verification",
}


def reasons_against(wanted: Mapping[str, Any]) -> list[str]:
    """Returns why a layer with these arguments of `validate_configuration` cannot be served."""
    reasons = [reason for feature, reason in _LACKING.items() if wanted.get(feature)]
    if not wanted["use_mla"]:
        reasons.append(
            "this layer's attention is not MLA, or VLLM_MLA_DISABLE is set; for a draft model, "
            "name another attention_backend in --speculative-config"
        )
    if wanted["kv_cache_dtype"] not in (None, *CACHE_DTYPES):
        reasons.append(
            f"--kv-cache-dtype is {wanted['kv_cache_dtype']}, not one of {', '.join(CACHE_DTYPES)}"
        )
    if current_platform.is_cuda() and wanted["device_capability"].major < 8:
        reasons.append("this GPU is older than Ampere")
    return reasons


def refusal(reason: str) -> str:
    return f"--attention-backend {NAME} cannot be used, because {reason}"


def check_config(config: VllmConfig) -> None:
    """Raises or warns for the settings that `validate_configuration` is not shown."""
    if config.lora_config is not None:
        raise ValueError(
            refusal("--enable-lora is set, and prefill would miss kv_b_proj's adapters")
        )
    options = config.attention_config
    if options.mla_prefill_backend is not None and options.mla_prefill_backend.name != NAME:
        warn("runs prefill itself, so mla_prefill_backend in --attention-config has no effect")
    if options.use_prefill_query_quantization:
        warn("ignores use_prefill_query_quantization in --attention-config")


def check_layer(layer: Any, sharded: bool) -> None:
    """`sharded` is whether this rank's cache holds only part of the layer's keys."""
    if getattr(type(layer), "forward_impl", None) is not MLAAttention.forward_impl:
        # It would look for vLLM's own plan of chunks, find none, and ignore the cached keys.
        raise ValueError(refusal(f"this model's {type(layer).__name__} runs its own prefill"))
    if layer.non_causal_multi_token_decode:
        raise ValueError(refusal("--speculative-config has a draft model that is not causal"))
    if sharded and layer.impl.dcp_world_size == 1:
        # vLLM would not merge the ranks' decodes, so nearly every draft would be rejected.
        raise ValueError(
            refusal(
                "--decode-context-parallel-size shards the cache of a draft model that vLLM built "
                'without it; add "draft_decode_context_parallel_size": 1 to --speculative-config'
            )
        )
