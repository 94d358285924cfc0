"""The laws as a kit: cases, a float64 oracle, tolerances, simulated ranks and `check`.

`check` and `strategies` need Hypothesis, which the `testing` extra installs. The rest do not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from funcmla.testing.cases import MODELS, Case, Inputs, Values, Widths
from funcmla.testing.nesting import Nesting
from funcmla.testing.ranks import shard_cache, simulate_ranks
from funcmla.testing.reference import oracle
from funcmla.testing.tolerances import TOLERANCES, assert_equal_states
from funcmla.testing.trials import Trial

if TYPE_CHECKING:
    from funcmla.testing.conformance import check

__all__ = [
    "MODELS",
    "TOLERANCES",
    "Case",
    "Inputs",
    "Nesting",
    "Trial",
    "Values",
    "Widths",
    "assert_equal_states",
    "check",
    "oracle",
    "shard_cache",
    "simulate_ranks",
    "strategies",
]


def __getattr__(name: str) -> Any:
    if name == "check":
        importlib.import_module(f"{__name__}.strategies")
        return importlib.import_module(f"{__name__}.conformance").check
    if name == "strategies":
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
