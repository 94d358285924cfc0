"""Loading the Gluon kernels, which a Triton release may have broken."""

import importlib
import warnings
from typing import Any

_kernels: dict[str, Any] = {}
_given_up: set[str] = set()


def kernel(name: str, *, required: bool) -> Any:
    """The module of the Hopper "decode" or "prefill" kernel, or None if "auto" must do without."""
    if name in _given_up and not required:
        return None
    if name not in _kernels:
        try:
            _kernels[name] = importlib.import_module(f"funcmla.kernels.hopper.{name}")
        except Exception as error:
            if required:
                raise RuntimeError(
                    'this Triton\'s Gluon cannot load the Hopper kernels; use backend="triton"'
                ) from error
            give_up(name, error)
    return _kernels.get(name)


def has_given_up(name: str) -> bool:
    return name in _given_up


def give_up(name: str, error: Exception) -> None:
    first = not _given_up
    _given_up.add(name)
    if first:
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        warnings.warn(
            f"funcmla's Gluon kernel for Hopper {name} does not compile with this Triton "
            f"({cause[-1]}). The slower portable kernels are used wherever that happens.",
            RuntimeWarning,
            stacklevel=2,
        )
