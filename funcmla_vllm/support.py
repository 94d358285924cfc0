"""What the backend cannot do. Each message names the flag or the model's feature at fault."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
from vllm import envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.platforms import current_platform

from funcmla_vllm import KNOWN_RELEASE, NAME, warn

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")
SPARSE_CACHE_DTYPES = (*CACHE_DTYPES, "fp8_ds_mla")
INDEX_WIDTH = 128
NO_KERNELS = "Triton cannot build its kernels here; see above"

# True while a model is being built around our indexer. Any other sparse layer is refused.
building_sparse = ContextVar("building_sparse", default=False)

# By the argument of `validate_configuration` that is true when the feature is wanted.
_LACKING = {
    "use_hisparse": "--attention-config has a hisparse_config",
    "has_sink": "this model has attention sinks",
    "has_sliding_window": "this model has a sliding window",
    "use_rswa": "this model has a reference sliding window",
    "use_mm_prefix": "this model attends both ways within images",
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
    if wanted["use_sparse"] and not building_sparse.get():
        reasons.append(
            "this model's attention is sparse, and the only sparse models served are "
            f"DeepseekV32ForCausalLM and GlmMoeDsaForCausalLM, on vLLM {KNOWN_RELEASE}, unless "
            "--model-class-overrides or another plugin replaces them"
        )
    stored = wanted["kv_cache_dtype"]
    known = SPARSE_CACHE_DTYPES if wanted["use_sparse"] else CACHE_DTYPES
    if stored not in (None, *known):
        reasons.append(f"--kv-cache-dtype is {stored}, not one of {', '.join(known)}")
    elif stored == "fp8_ds_mla" and (wanted["dtype"], wanted["head_size"]) != (torch.bfloat16, 576):
        reasons.append(
            "--kv-cache-dtype fp8_ds_mla needs --dtype bfloat16 and rows 512 + 64 wide; this "
            f"model has {wanted['dtype']} and {wanted['head_size']}"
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
    if envs.VLLM_BATCH_INVARIANT and (reason := _batch_dependence(config)):
        raise ValueError(refusal(f"VLLM_BATCH_INVARIANT is set, and {reason}"))
    if envs.VLLM_BATCH_INVARIANT and _has_a_product_for_small_steps(config):
        warn(
            "keeps attention invariant, but vLLM gives this model's fused_qkv_a_proj another "
            "kernel in steps of up to 16 tokens, so its results may still depend on the batch"
        )
    options = config.attention_config
    if options.mla_prefill_backend is not None and options.mla_prefill_backend.name != NAME:
        warn("runs prefill itself, so mla_prefill_backend in --attention-config has no effect")
    if options.use_prefill_query_quantization:
        warn("ignores use_prefill_query_quantization in --attention-config")


def _has_a_product_for_small_steps(config: VllmConfig) -> bool:
    """Sparse models are built by the backend, which turns that kernel off."""
    model = config.model_config
    sizes = model.hf_text_config
    is_plain = model.quantization is None and model.dtype == torch.bfloat16
    is_v3 = sizes.hidden_size == 7168 and not hasattr(sizes, "index_topk")
    return is_plain and is_v3 and bool(current_platform.is_cuda())


def _batch_dependence(config: VllmConfig) -> str | None:
    """Returns what in vLLM's own part of a layer would depend on the batch, despite its switch.

    The switch gives `torch.bmm`, which does both up-projections, one tile for any number of tokens.
    """
    ranks = config.parallel_config
    if ranks.decode_context_parallel_size > 1 and ranks.dcp_comm_backend == "a2a":
        return "DCP's all-to-all picks its merge by the step's size; use --dcp-comm-backend ag_rs"
    for option, in_use in (
        ("MLA", rocm_aiter_ops.is_mla_enabled()),
        ("FP8BMM", rocm_aiter_ops.is_fp8bmm_enabled()),
        ("FP4BMM", rocm_aiter_ops.is_fp4bmm_enabled()),
    ):
        if in_use:
            return f"it does not cover AITER's up-projections; set VLLM_ROCM_USE_AITER_{option}=0"
    return None


def check_sparse_config(config: VllmConfig) -> None:
    """Raises for the settings under which our indexer cannot run."""
    stored = config.attention_config.indexer_kv_dtype
    width = config.model_config.hf_config.index_head_dim
    if stored not in ("auto", "fp8"):
        raise ValueError(refusal(f"indexer_kv_dtype in --attention-config is {stored}, not fp8"))
    if width != INDEX_WIDTH:
        raise ValueError(refusal(f"this model's index_head_dim is {width}, not {INDEX_WIDTH}"))
    if config.parallel_config.use_ubatching:
        raise ValueError(
            refusal("--enable-dbo or --ubatch-size is set, and microbatches would mix selections")
        )
    if current_platform.fp8_dtype() != torch.float8_e4m3fn:
        raise ValueError(
            refusal("this model is sparse, and on this GPU vLLM writes its index keys as e4m3fnuz")
        )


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
