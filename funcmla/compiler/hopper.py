"""Loading the Gluon kernels, which a Triton release may have broken."""

import importlib
import warnings
from typing import Any

# "decode" or "prefill", and then any mods: one that Gluon cannot take spoils no other call.
Attempt = tuple[Any, ...]

_kernels: dict[str, Any] = {}
_given_up: set[Attempt] = set()


def kernel(attempt: Attempt, *, required: bool) -> Any:
    """The module of a Hopper kernel, or None if "auto" must do without."""
    name = attempt[0]
    if not required and (attempt in _given_up or (name,) in _given_up):
        return None
    if name not in _kernels:
        try:
            _kernels[name] = importlib.import_module(f"funcmla.kernels.hopper.{name}")
        except Exception as error:
            if required:
                raise RuntimeError(
                    'this Triton\'s Gluon cannot load the Hopper kernels; use backend="triton"'
                ) from error
            give_up((name,), error)
    return _kernels.get(name)


def times_given_up() -> int:
    return len(_given_up)


def give_up(attempt: Attempt, error: Exception) -> None:
    first = not _given_up
    _given_up.add(attempt)
    if first:
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        what = attempt[0] + " and this call's mods" * (len(attempt) > 1)
        warnings.warn(
            f"funcmla's Gluon kernel for Hopper {what} does not compile with this Triton "
            f"({cause[-1]}). The slower portable kernels are used wherever that happens.",
            RuntimeWarning,
            stacklevel=2,
        )
