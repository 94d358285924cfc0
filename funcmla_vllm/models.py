"""The sparse models' entries in vLLM's registry. For other backends they are vLLM's own models.

vLLM's models for CUDA and ROCm call their indexer's kernels directly, so only another model can
replace those. Every user of these architectures imports this module, so it must not import funcmla.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.models import deepseek_v32

from funcmla_vllm import NAME
from funcmla_vllm.support import refusal


def _choosing(theirs: type, builder: str) -> Any:
    """Returns a subclass that, for our backend, gives way to a function of `sparse_model`."""

    def new(cls: Any, *_: Any, vllm_config: VllmConfig = None, prefix: str = "") -> Any:
        if vllm_config is None or not _is_chosen(vllm_config):
            return super(choosing, cls).__new__(cls)
        if cls is not choosing:
            raise ValueError(refusal(f"--convert or a plugin makes a sparse {cls.__name__}"))
        from funcmla_vllm import sparse_model

        return getattr(sparse_model, builder)(vllm_config, prefix)

    choosing: Any = type(theirs.__name__, (theirs,), {"__new__": new, "__module__": __name__})
    return choosing


def _is_chosen(config: VllmConfig) -> bool:
    options = config.attention_config
    backend = options.backend_per_kind.get("mla_attention", options.backend)
    return backend is not None and backend.name == NAME


DeepseekV32ForCausalLM = _choosing(deepseek_v32.DeepseekV32ForCausalLM, "build_model")
GlmMoeDsaForCausalLM = _choosing(deepseek_v32.GlmMoeDsaForCausalLM, "build_model")
DeepseekV32MTPModel = _choosing(deepseek_v32.DeepseekV32MTP, "build_mtp_head")
