"""The MLA models of transformers: their names, and what an absent entry means to each."""

import functools
import math
import warnings
from typing import Any, NamedTuple


class Indexing(NamedTuple):
    heads: int
    pairing: str
    shares: bool  # whether a layer may take another's selection


class Model(NamedTuple):
    architecture: str  # how the names of its classes begin
    pairing: str | None  # None if its `rope_interleave` decides
    sizes: dict[str, int | None]
    theta: float = 1e4
    rope: dict[str, Any] | None = None  # for a config without RoPE settings
    indexer: Indexing | None = None


_SIZES = (
    "hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim",
    "qk_rope_head_dim", "v_head_dim", "max_position_embeddings",
)  # fmt: skip


def _model(architecture: str, pairing: str | None, *sizes: int | None, **others: Any) -> Model:
    return Model(architecture, pairing, dict(zip(_SIZES, sizes, strict=True)), **others)


_MISTRAL_ROPE = {
    "type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_DEEPSEEK_V3 = _model("DeepseekV3", None, 7168, 128, 1536, 512, 128, 64, 128, 4096)
MODELS = {
    "axk1": _model("AXK1", None, 7168, 64, 1536, 512, 128, 64, 128, 32768),
    "deepseek_v2": _model("DeepseekV2", "adjacent", 4096, 32, 1536, 512, 128, 64, 128, 2048),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _model(
        "DeepseekV32", "adjacent", 7168, 128, 1536, 512, 128, 64, 128, 163840
    )._replace(indexer=Indexing(64, "halves", shares=False)),
    "glm4_moe_lite": _model("Glm4MoeLite", None, 2048, 20, 768, 512, 192, 64, 256, 202752),
    "glm_moe_dsa": _model(
        "GlmMoeDsa", "adjacent", 6144, 64, 2048, 512, 192, 64, 256, 202752
    )._replace(indexer=Indexing(32, "adjacent", shares=True)),
    "kimi_k2": _DEEPSEEK_V3,
    "longcat_flash": _model(
        "LongcatFlash", "adjacent", 6144, 64, 1536, 512, 128, 64, 128, 131072, theta=1e7
    ),
    "minicpm3": _model("MiniCPM3", "halves", 2560, 40, 768, 256, 64, 32, None, 32768),
    "mistral4": _model(
        "Mistral4", None, 4096, 32, 1024, 256, 64, 64, 128, 2**20, rope=_MISTRAL_ROPE
    ),
    "sarvam_mla": _model("SarvamMLA", None, 4096, 64, None, 512, 128, 64, 128, 4096),
    "youtu": _model("Youtu", None, 2048, 16, 1536, 512, 128, 64, 128, 131072),
}


def type_of_architecture(name: object) -> str | None:
    """Returns the model type of a class's name, such as "LongcatFlashForCausalLM"."""
    # The n-gram variant differs only in its embeddings.
    stem = str(name).partition("For")[0].removesuffix("Model").removesuffix("Ngram")
    return next((kind for kind, model in MODELS.items() if model.architecture == stem), None)


def warn_of_mistral_scale(scale: float, query_width: int) -> None:
    """Warns, once, if Mistral Small 4's `scale` is not the one that the serving engines use."""
    if not math.isclose(scale, plain := query_width**-0.5, rel_tol=1e-5):
        _warn_of_scales(f"{scale:.6f}", f"{plain:.6f}")


@functools.cache
def _warn_of_scales(ours: str, theirs: str) -> None:
    warnings.warn(
        f"This mistral4 model's softmax scale is {ours}, as in transformers, but vLLM and SGLang "
        f"use {theirs}, without YaRN's factor. For theirs, use dataclasses.replace(config, "
        f"scale={theirs}) on a LayerConfig, or set each attention module's scaling in a model.",
        stacklevel=2,
    )
