"""The argument checks that the drop-ins share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcmla.compiler.backends import Chosen, InTorch, Promises, inherit
from funcmla.core import checks
from funcmla.core.torch_modes import is_tracked


class UnsupportedOptionError(NotImplementedError, ValueError):
    """The original function takes this option, and the drop-in does not."""


def refuse(**options: object) -> None:
    """Raises for the first option that is not None."""
    for name, value in options.items():
        if value is not None:
            raise UnsupportedOptionError(f"{name} is not supported; leave it at its default")


def invariant_kernels(*tensors: Tensor | None) -> Chosen:
    """Returns the interpreter for `enable_batch_invariant`, which PyTorch cannot be."""
    ops = inherit("auto", *tensors)
    assert isinstance(ops, Chosen)
    reason = ops.reason if isinstance(ops, InTorch) else None
    if reason := "gradients are required" if is_tracked(*tensors) else reason:
        raise UnsupportedOptionError(
            f"enable_batch_invariant is not supported where {reason}, as steps then run in "
            "PyTorch, whose bits depend on the batch; call it on a GPU, under torch.no_grad() and "
            "in float32 or narrower, or leave it out"
        )
    return ops.keeping(Promises(invariant=True))


def flag(name: str, value: object) -> bool:
    """Returns a switch as a bool. The originals also take 0, 1 and NumPy's booleans."""
    if isinstance(value, bool):
        return value
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def scale_for(softmax_scale: float | None, q: Tensor) -> float:
    if softmax_scale is None:
        return float(max(q.shape[-1], 1) ** -0.5)
    return checks.positive("softmax_scale", softmax_scale)


def check_shape(name: str, value: Tensor, shape: Sequence[int]) -> None:
    if value.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be {list(shape)}")


def check_out(out: Tensor | None, q: Tensor, value_dim: int) -> None:
    if out is not None:
        checks.alike("out", checks.instance("out", out, Tensor), "q", q)
        check_shape("out", out, (*q.shape[:-1], value_dim))


def indices(name: str, value: Any, axes: Sequence[str], lead_name: str, lead: Tensor) -> Tensor:
    """Returns `value`, having checked that it is an int32 tensor on `lead`'s device."""
    found = checks.tensor(name, value, axes, (torch.int32,))
    checks.same_device(name, found, lead_name, lead)
    return found
