"""Reading a Hugging Face `config.json` as transformers' attention modules do."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from funcmla.core import checks
from funcmla.core.rope import Rope, Yarn


class HasToDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


Entries = Mapping[str, Any]
Source = str | os.PathLike[str] | Entries | HasToDict

# Each model type's RoPE pairing. None: its `rope_interleave` decides.
PAIRINGS = {
    "axk1": None,
    "deepseek_v2": "adjacent",
    "deepseek_v3": None,
    "glm4_moe_lite": None,
    "kimi_k2": None,
    "longcat_flash": "adjacent",
    "minicpm3": "halves",
    "mistral4": None,
    "sarvam_mla": None,
    "youtu": None,
}
# Entries with which a model of a known type asks for more than the layer computes.
UNSUPPORTED = {
    "index_topk": "sparse attention",
    "sliding_window": "a sliding window",
    "llama_4_scaling": "queries scaled by position",
    "mla_use_nope": "rope columns that do not turn",
}
ROPE_TYPES = ("default", "yarn", "longrope")
ROPE_ENTRIES = {
    "type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor",
    "max_position_embeddings", "original_max_position_embeddings", "mscale", "mscale_all_dim",
    "beta_fast", "beta_slow", "truncate", "short_factor", "long_factor",
}  # fmt: skip


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(found).__name__}")
    return found


def layer_arguments(source: Source) -> dict[str, Any]:
    """The arguments of `LayerConfig`.

    `rms_norm_eps` is not among them: it is for the norms around the layer, and the two inside it
    use 1e-6 in every one of these models.
    """
    config = _dense_text_model(_entries(source))
    kind = config["model_type"]
    hidden, heads = _integer(config, "hidden_size"), _integer(config, "num_attention_heads")
    nope, rope_dim = (
        _integer(config, "qk_nope_head_dim", 0),
        _integer(config, "qk_rope_head_dim", 0),
    )
    checks.integer("qk_nope_head_dim + qk_rope_head_dim", nope + rope_dim, 1)
    if kind == "minicpm3" and config.get("v_head_dim") is None:
        config["v_head_dim"] = hidden // heads
    has_rank = config.get("q_lora_rank", "missing") is not None or kind == "longcat_flash"
    settings = _rope_settings(config, nope, rope_dim)
    rope, sharpening = _rope(settings, rope_dim, _pairing(config))
    found: dict[str, Any] = {
        "hidden_dim": hidden,
        "heads": heads,
        "latent_dim": _integer(config, "kv_lora_rank"),
        "nope_dim": nope,
        "value_dim": _integer(config, "v_head_dim"),
        "rope": rope,
        "scale": (nope + rope_dim) ** -0.5 * sharpening,
        "query_rank": _integer(config, "q_lora_rank") if has_rank else None,
        "bias": bool(config.get("attention_bias")),
    }
    if kind == "longcat_flash":
        for name in ("mla_scale_q_lora", "mla_scale_kv_lora"):
            if not config.get(name, True):
                raise ValueError(
                    f"{name} is {config[name]!r}; longcat_flash is supported with true"
                )
        # It multiplies the whole query, and so every score.
        found["scale"] *= math.sqrt(hidden / found["query_rank"])
        found["latent_scale"] = math.sqrt(hidden / found["latent_dim"])
    if kind == "mistral4" and (beta := _required(settings, "llama_4_scaling_beta")):
        found["query_growth"] = beta, _original_positions(settings)
    return found


def _entries(source: Source) -> Entries:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not (file := path / "config.json" if path.is_dir() else path).is_file():
            raise FileNotFoundError(
                f"{file} does not exist; give a local config.json or its directory, as nothing is "
                "downloaded"
            )
        return read_json(file)
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "to_dict"):
        return source.to_dict()
    raise TypeError(
        f"source must be a path, a dict or a transformers config, got {type(source).__name__}"
    )


def _dense_text_model(whole: Entries) -> dict[str, Any]:
    config = dict(whole.get("text_config") or whole)
    if (kind := config.get("model_type")) not in PAIRINGS:
        why = "is sparse, hybrid or unknown MLA" if "kv_lora_rank" in config else "is not MLA"
        raise ValueError(f"model_type {kind!r} {why}; the layer covers {', '.join(PAIRINGS)}")
    if quantisation := whole.get("quantization_config") or config.get("quantization_config"):
        method = quantisation.get("quant_method") if isinstance(quantisation, Mapping) else None
        raise ValueError(
            f"the config has a quantization_config ({method or quantisation!r}), and quantised "
            "weights are not supported; use a bfloat16, float16 or float32 checkpoint"
        )
    for name, meaning in UNSUPPORTED.items():
        if config.get(name):
            raise ValueError(
                f"{name} is {config[name]!r}, which asks for {meaning}; the layer reads configs "
                "of plain dense MLA, so build a LayerConfig and an attention function yourself"
            )
    return config


def _required(entries: Entries, name: str) -> Any:
    if entries.get(name) is None:
        raise ValueError(f"the config has no {name}, which the layer needs; add it")
    return entries[name]


def _integer(entries: Entries, name: str, minimum: int = 1) -> int:
    return checks.integer(name, _required(entries, name), minimum)


def _pairing(config: Entries) -> str:
    chosen = "adjacent" if config.get("rope_interleave", True) else "halves"
    return PAIRINGS[config["model_type"]] or chosen


def _rope_settings(config: Entries, nope: int, rope_dim: int) -> dict[str, Any]:
    """The old `rope_scaling` or the new `rope_parameters`, completed from the top level."""
    kind = config["model_type"]
    where = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = checks.instance(where, config.get(where) or {}, dict)
    rope_type = given.get("rope_type") or given.get("type") or "default"
    if (kind, rope_type) == ("sarvam_mla", "deepseek_yarn"):
        rope_type = "yarn"
    if rope_type not in ROPE_TYPES:
        raise ValueError(
            f"{where} has the RoPE type {rope_type!r}; the layer covers {', '.join(ROPE_TYPES)}"
        )
    known = ROPE_ENTRIES | ({"llama_4_scaling_beta"} if kind == "mistral4" else set())
    if unknown := [
        name for name, value in given.items() if name not in known and value is not None
    ]:
        raise ValueError(
            f"{where} has {', '.join(unknown)}, whose effect on {kind} the layer does not know; "
            "remove what has none"
        )
    default_theta = 1e7 if kind == "longcat_flash" else 1e4
    original = "original_max_position_embeddings"
    settings = given | {
        "rope_type": rope_type,
        "rope_theta": given.get("rope_theta", config.get("rope_theta", default_theta)),
        "max_position_embeddings": config.get("max_position_embeddings"),
        original: config.get(original) or given.get(original),
    }
    # Mistral counts its rope columns as a share of the whole query, the others of themselves.
    all_of_them = rope_dim / (nope + rope_dim) if kind == "mistral4" else 1
    share = given.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    if share is not None and not math.isclose(share, all_of_them):
        raise ValueError(
            f"partial_rotary_factor is {share}, but the layer turns all {rope_dim} rope columns, "
            f"which is {all_of_them}"
        )
    return settings


def _original_positions(settings: Entries) -> int:
    name = "original_max_position_embeddings"
    return _integer(settings, name if settings[name] else "max_position_embeddings")


def _rope(settings: Entries, dim: int, pairing: str) -> tuple[Rope, float]:
    """The rotation, and the factor on the softmax scale that goes with it."""
    theta = checks.positive("rope_theta", settings["rope_theta"])
    if settings["rope_type"] == "default":
        return Rope(dim, theta, pairing=pairing), 1
    original = _original_positions(settings)
    if (factor := settings.get("factor")) is None:
        factor = _integer(settings, "max_position_embeddings") / original
    betas = {name: settings[name] for name in ("beta_fast", "beta_slow") if settings.get(name)}
    yarn = Yarn(factor, original, **betas, truncate=bool(settings.get("truncate", True)))
    rope_only, all_columns = settings.get("mscale"), settings.get("mscale_all_dim") or 0
    stretch: Yarn | list[float] = yarn
    if settings["rope_type"] == "longrope":
        stretch = _longrope_divisors(settings, dim // 2)
        amplitude = math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1
    elif rope_only and all_columns:
        amplitude = yarn.mscale(rope_only) / yarn.mscale(all_columns)
    else:
        amplitude = yarn.mscale()
    if settings.get("attention_factor") is not None:
        amplitude = checks.positive("attention_factor", settings["attention_factor"])
    rope = Rope(dim, theta, pairing=pairing, stretch=stretch, amplitude=amplitude)
    return rope, yarn.mscale(all_columns) ** 2


def _longrope_divisors(settings: Entries, pairs: int) -> list[float]:
    short, long = _required(settings, "short_factor"), _required(settings, "long_factor")
    if short != long:
        raise ValueError(
            "the RoPE type 'longrope' has a short_factor that differs from its long_factor, so a "
            "cached key would depend on how its sequence was cut into steps; set both to the list "
            "for your context length"
        )
    if not isinstance(short, list | tuple) or len(short) != pairs:
        raise ValueError(f"longrope's short_factor must list {pairs} numbers, got {short!r}")
    return list(short)
