"""What "auto" does when Triton cannot build a kernel: it warns once, and PyTorch runs the step."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from funcmla.compiler.backends import Chosen
from funcmla.core.call import Call
from funcmla.core.paging import Gathered
from funcmla.core.ragged import without_unseen
from funcmla.core.scoring import Keys, Scoring, is_device_function
from funcmla.core.state import State
from funcmla.kernels.runtime.launch import CompileError

Step = TypeVar("Step", bound=Callable[..., Any])

_warned: set[str] = set()


def warn_once(cause: str, message: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_of_failure(error: CompileError) -> None:
    instead = "PyTorch, which is slower, runs each step that fails in this way"
    warn_once(error.cause, f"{error} ({error.cause}). {instead}.")


class Fallback(Chosen):
    """The PyTorch steps of an interpreter that runs the others as kernels."""

    def without_unseen(self, scoring: Scoring, call: Call, found: Gathered) -> Gathered:
        return found  # Kernels skip such rows, and `attend` here clears them for itself.

    def attend(
        self,
        scoring: Scoring,
        call: Call,
        keys: Keys,
        found: Gathered,
        carry: State | None,
        dtype: torch.dtype,
    ) -> State:
        keys = Keys(*without_unseen(scoring, call.out_shape[1], found, call.batch, *keys))
        return super().attend(scoring, call, keys, found, carry, dtype)


def or_in_pytorch(step: Step) -> Step:
    """Lets a kernel primitive fall back on the method that it overrides.

    That is safe because a step writes to its arguments only in its last launch.
    """

    @wraps(step)
    def run(ops: Any, *arguments: Any) -> Any:
        try:
            return step(ops, *arguments)
        except CompileError as error:
            required = ops.backend != "auto" or ops.promises.invariant
            if required or _has_device_function(arguments[0]):
                raise
            warn_of_failure(error)
        return getattr(Fallback, step.__name__)(ops, *arguments)

    return cast(Step, run)


def _has_device_function(scoring: object) -> bool:
    """Returns whether a mod is the user's own Triton code, which PyTorch cannot run."""
    return isinstance(scoring, Scoring) and any(
        map(is_device_function, (scoring.mask_mod, scoring.score_mod))
    )
