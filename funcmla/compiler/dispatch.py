"""Choosing the kernel for a primitive, and doing without those that a Triton release has broken."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from funcmla.kernels.backward_call import Backward
from funcmla.kernels.decode_call import Decode, Sparse
from funcmla.kernels.generated import PLAIN_ATTENTION
from funcmla.kernels.prefill_call import Prefill
from funcmla.kernels.runtime.launch import CompileError, Launcher
from funcmla.kernels.targets import Target

# For each primitive's work, modules of `funcmla.kernels`, fastest first. Each has `refusal(work)`
# and `attend(launch, target, work)`, and is imported when first needed.
KERNELS = {
    Decode: ("hopper.decode_float8", "hopper.decode", "portable.decode"),
    Sparse: ("hopper.decode_packed", "hopper.decode", "portable.sparse"),
    Prefill: ("hopper.prefill", "portable.prefill"),
    Backward: ("hopper.backward", "portable.backward"),
}
_FAILED = "Gluon failed to compile"

_modules: dict[str, Any] = {}
# A module's name, and then any mods: one that Gluon cannot take spoils no other call.
given_up: set[tuple[Any, ...]] = set()


def attend(
    work: Decode | Prefill | Backward,
    launch: Launcher,
    backend: str,
    target: Target,
    explain: Callable[[str], None],
) -> tuple[Tensor, Tensor]:
    """Returns the state from the first kernel that takes the work. `Backward` fills its own.

    If that is not a Hopper kernel where one could have run, `explain` hears why.
    """
    reason, failures = None, []
    for name in KERNELS[type(work)]:
        on_hopper = name.startswith("hopper.")
        if on_hopper and (backend == "triton" or target.name != "sm_90"):
            continue
        # Giving a kernel up would change the bits of later invariant calls.
        required = backend == "hopper" or not on_hopper or getattr(work, "invariant", False)
        attempt = (name,) if work.mods is PLAIN_ATTENTION else (name, work.mods)
        module = _load(name, required)
        refusal = module.refusal(work) if module else _FAILED
        if refusal or (attempt in given_up and not required):
            reason = reason if reason == _FAILED else refusal or _FAILED
            continue
        if reason and not on_hopper:
            explain(f"not the Hopper kernel: {reason}")
        try:
            state: tuple[Tensor, Tensor] = module.attend(launch, target, work)
        except CompileError as error:
            if required:
                raise
            reason = _FAILED
            failures.append((attempt, error.cause))
            continue
        # Only now is it known that the fault is Gluon's, and not the whole of Triton's.
        for failure in failures:
            _give_up(*failure)
        return state
    raise ValueError(f"no kernel takes this call: {reason}")


def _load(name: str, required: bool) -> Any:
    """Returns a kernel's module, or None if "auto" must do without it."""
    if not required and (name,) in given_up:
        return None
    if name not in _modules:
        try:
            _modules[name] = importlib.import_module(f"funcmla.kernels.{name}")
        except Exception as error:
            if not name.startswith("hopper."):
                raise
            if required:
                raise RuntimeError(
                    'this Triton\'s Gluon cannot load the Hopper kernels; use backend="triton"'
                ) from error
            _give_up((name,), repr(error))
    return _modules.get(name)


def _give_up(attempt: tuple[Any, ...], cause: str) -> None:
    first = not given_up
    given_up.add(attempt)
    if first:
        what = attempt[0].removeprefix("hopper.") + " and this call's mods" * (len(attempt) > 1)
        warnings.warn(
            f"funcmla's Gluon kernel for Hopper {what} does not compile with this Triton "
            f"({cause}). The slower portable kernels are used wherever that happens.",
            RuntimeWarning,
            stacklevel=2,
        )
