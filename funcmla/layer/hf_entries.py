"""Checked access to the entries of a Hugging Face config."""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from funcmla.core import checks

Entries = Mapping[str, Any]


def required(entries: Entries, name: str) -> Any:
    if entries.get(name) is None:
        raise ValueError(f"the config has no {name}, which the layer needs; add it")
    return entries[name]


def integer(entries: Entries, name: str, minimum: int = 1) -> int:
    return checks.integer(name, required(entries, name), minimum)


def number(entries: Entries, name: str) -> float:
    """Returns 0 for an entry that is absent or null, which transformers treats alike."""
    if (value := entries.get(name)) is None:
        return 0
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def flag(entries: Entries, name: str, default: bool) -> bool:
    """Returns False for null, as transformers does. The text "false" would count as true."""
    value = entries.get(name, default)
    if value not in (True, False, None) and str(value).lower() != "true":
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def section(entries: Entries, name: str) -> Entries:
    if not isinstance(value := entries.get(name) or {}, Mapping):
        raise TypeError(f"{name} must be a dict, got {value!r}")
    return value


def warn_ignored(name: str, value: object, reason: str) -> None:
    warnings.warn(
        f"The layer ignores the config's {name} = {value!r}: {reason}. Correct or remove it.",
        stacklevel=2,
    )
