"""The laws as a kit: cases, a float64 oracle, tolerances, simulated ranks and `check`.

The `check` functions and `strategies` need Hypothesis, which the `testing` extra installs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from funcmla.testing.cases import MODELS, Case, Inputs, Values, Widths
from funcmla.testing.lives import InvarianceTrial, Life
from funcmla.testing.nesting import Nesting
from funcmla.testing.ranks import shard_cache, simulate_ranks
from funcmla.testing.reference import oracle
from funcmla.testing.tolerances import TOLERANCES, assert_equal_states
from funcmla.testing.transform_trials import NestingTrial
from funcmla.testing.trials import Trial

if TYPE_CHECKING:
    from funcmla.testing.conformance import check, check_merges
    from funcmla.testing.invariance import check_invariance
    from funcmla.testing.transform_laws import check_transform

__all__ = [
    "MODELS",
    "TOLERANCES",
    "Case",
    "Inputs",
    "InvarianceTrial",
    "Life",
    "Nesting",
    "NestingTrial",
    "Trial",
    "Values",
    "Widths",
    "assert_equal_states",
    "check",
    "check_invariance",
    "check_merges",
    "check_transform",
    "oracle",
    "shard_cache",
    "simulate_ranks",
    "strategies",
]
_NEED_HYPOTHESIS = {
    "check": "conformance",
    "check_invariance": "invariance",
    "check_merges": "conformance",
    "check_transform": "transform_laws",
}


def __getattr__(name: str) -> Any:
    if name in _NEED_HYPOTHESIS:
        importlib.import_module(f"{__name__}.strategies")  # its error names the extra
        return getattr(importlib.import_module(f"{__name__}.{_NEED_HYPOTHESIS[name]}"), name)
    if name == "strategies":
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
