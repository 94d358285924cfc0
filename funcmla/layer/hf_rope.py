"""Reading a Hugging Face config's RoPE settings as transformers does."""

import math
from typing import Any

from funcmla.core import checks
from funcmla.core.rope import Rope, Yarn
from funcmla.layer.hf_entries import Entries, flag, integer, number, required, section, warn_ignored
from funcmla.layer.hf_models import MODELS

ORIGINAL = "original_max_position_embeddings"
_ALWAYS = {
    "type", "rope_type", "rope_theta", "partial_rotary_factor", "max_position_embeddings", ORIGINAL
}  # fmt: skip
_STRETCHED = {"factor", "attention_factor", "mscale_all_dim"}
# The further entries that each type reads.
ROPE_TYPES = {
    "default": set(),
    "yarn": _STRETCHED | {"mscale", "beta_fast", "beta_slow", "truncate"},
    "longrope": _STRETCHED | {"short_factor", "long_factor"},
}


def rope_settings(config: Entries, nope: int, rope_dim: int) -> dict[str, Any]:
    """Returns the old `rope_scaling` or the new `rope_parameters`, completed from the top level."""
    kind = config["model_type"]
    where, given = _given(config)
    rope_type = _rope_type(kind, where, given)
    _check_names(kind, where, given, rope_type)
    outer = {name: config[name] for name in (ORIGINAL, "rope_theta") if name in config}
    settings = {"rope_theta": MODELS[kind].theta, **outer, **given, "rope_type": rope_type}
    settings["max_position_embeddings"] = config["max_position_embeddings"]
    if rope_type != "default" and config.get(ORIGINAL):
        settings[ORIGINAL] = config[ORIGINAL]
    for name, value in outer.items():
        if value is not None and given.get(name) not in (None, value):
            lost = (name, value) if settings[name] != value else (f"{where}.{name}", given[name])
            warn_ignored(*lost, f"the config also gives {settings[name]}, which transformers takes")
    # Mistral counts its rope columns as a share of the whole query, the others of themselves.
    all_of_them = rope_dim / (nope + rope_dim) if kind == "mistral4" else 1
    name = "partial_rotary_factor"
    source = given if name in given else config
    if source.get(name) is not None and not math.isclose(number(source, name), all_of_them):
        raise ValueError(
            f"{name} is {source[name]}, but the layer turns all {rope_dim} rope columns, "
            f"which is {all_of_them}"
        )
    return settings


def _given(config: Entries) -> tuple[str, Entries]:
    old, new = section(config, "rope_scaling"), section(config, "rope_parameters")
    if not old:
        absent = config.get("rope_parameters") is None
        return "rope_parameters", (MODELS[config["model_type"]].rope or {}) if absent else new
    used = {"rope_theta": config.get("rope_theta"), "rope_type": old.get("type"), **old}
    if lost := {name: value for name, value in new.items() if used.get(name) != value}:
        warn_ignored("rope_parameters", lost, "rope_scaling replaces it, as in transformers")
    return "rope_scaling", old


def _rope_type(kind: str, where: str, given: Entries) -> str:
    names = [given[key] for key in ("rope_type", "type") if given.get(key)] or ["default"]
    if kind == "sarvam_mla":
        names = ["yarn" if name == "deepseek_yarn" else name for name in names]
    if not isinstance(found := names[0], str) or found not in ROPE_TYPES:
        raise ValueError(
            f"{where} has the RoPE type {found!r}; the layer covers {', '.join(ROPE_TYPES)}"
        )
    if names[-1] != found:
        warn_ignored(f"{where}.type", names[-1], f"transformers takes rope_type, {found!r}")
    return found


def _check_names(kind: str, where: str, given: Entries, rope_type: str) -> None:
    read = _ALWAYS | ROPE_TYPES[rope_type]
    if kind == "mistral4":
        read |= {"llama_4_scaling_beta"}
    unread = [name for name, value in given.items() if name not in read and value is not None]
    if unknown := [x for x in unread if not any(x in names for names in ROPE_TYPES.values())]:
        raise ValueError(
            f"{where} has {', '.join(map(str, unknown))}, whose effect on {kind} the layer does "
            "not know; remove what has none"
        )
    if unread and not (given.get("rope_type") or given.get("type")):
        raise ValueError(
            f'{where} has {", ".join(unread)} but no type; add "rope_type": "yarn" or "longrope", '
            "or for plain RoPE remove those entries"
        )
    if unread:
        lost = {name: given[name] for name in unread}
        warn_ignored(where, lost, f"the RoPE type {rope_type!r} reads none of these")


def original_positions(settings: Entries) -> int:
    return integer(settings, ORIGINAL if settings.get(ORIGINAL) else "max_position_embeddings")


def rope_of(settings: Entries, dim: int, pairing: str) -> tuple[Rope, float]:
    """Returns the rotation, and the factor on the softmax scale that goes with it."""
    theta = checks.positive("rope_theta", settings["rope_theta"])
    if settings["rope_type"] == "default":
        return Rope(dim, theta, pairing=pairing), 1
    original = original_positions(settings)
    if (factor := settings.get("factor")) is None:
        factor = integer(settings, "max_position_embeddings") / original
    betas = {name: settings[name] for name in ("beta_fast", "beta_slow") if number(settings, name)}
    yarn = Yarn(factor, original, **betas, truncate=flag(settings, "truncate", True))
    rope_only, all_columns = number(settings, "mscale"), number(settings, "mscale_all_dim")
    is_yarn = settings["rope_type"] == "yarn"
    if settings.get("attention_factor") is not None:
        amplitude = checks.positive("attention_factor", settings["attention_factor"])
    elif not is_yarn:
        amplitude = math.sqrt(1 + math.log(factor, max(original, 2))) if factor > 1 else 1
    elif rope_only and all_columns:
        amplitude = yarn.mscale(rope_only) / yarn.mscale(all_columns)
    else:
        amplitude = yarn.mscale()
        if settings.get("mscale") not in (None, 1):
            warn_ignored("mscale", rope_only, "transformers needs it and mscale_all_dim above 0")
    stretch = yarn if is_yarn else _longrope_divisors(settings, dim // 2)
    rope = Rope(dim, theta, pairing=pairing, stretch=stretch, amplitude=amplitude)
    return rope, yarn.mscale(all_columns) ** 2


def _longrope_divisors(settings: Entries, pairs: int) -> list[float]:
    short, long = required(settings, "short_factor"), required(settings, "long_factor")
    if short != long:
        raise ValueError(
            "the RoPE type 'longrope' has a short_factor that differs from its long_factor, so a "
            "cached key would depend on how its sequence was cut into steps; set both to the list "
            "for your context length"
        )
    if not isinstance(short, list | tuple) or len(short) != pairs:
        raise ValueError(f"longrope's short_factor must list {pairs} numbers, got {short!r}")
    return [checks.positive(f"short_factor[{i}]", divisor) for i, divisor in enumerate(short)]
