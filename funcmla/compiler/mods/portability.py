"""Telling, where a mod runs in PyTorch for want of a GPU, that a GPU would refuse it."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch

from funcmla.compiler.mods.tracing import trace_or_refuse
from funcmla.core.scoring import Scoring, name_of

# By a mod's role and id: the mod, or something that keeps it alive.
_tried: WeakValueDictionary[tuple[str, int], object] = WeakValueDictionary()


def _mods(scoring: Scoring) -> Iterator[tuple[str, Callable[..., Any]]]:
    for role in ("mask_mod", "score_mod"):
        if (mod := getattr(scoring, role)) is not None:
            yield role, mod


def refuse_uncompilable(scoring: Scoring, device: torch.device) -> None:
    for role, mod in _mods(scoring):
        trace_or_refuse(role, mod, device)


def warn_of_uncompilable(scoring: Scoring, device: torch.device) -> None:
    """Traces each mod the first time that it is seen, and warns if that fails."""
    for role, mod in _mods(scoring):
        if (key := (role, id(mod))) in _tried:
            continue
        try:
            _tried[key] = mod
        except TypeError:  # it takes no weak reference
            _tried[key] = scoring
        try:
            trace_or_refuse(role, mod, device)
        except Exception as error:
            warnings.warn(
                f"{role} {name_of(mod)} runs in PyTorch on {device}, but would be refused on a "
                f"GPU: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
