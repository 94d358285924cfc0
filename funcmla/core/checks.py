"""Argument checks. Each error names the argument, what was found and what would work."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
# Kernels hold positions in 32 bits, and add a tile or a second length to them.
MAX_LENGTH = 2**30


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")
    return value


def integer(name: str, value: Any, minimum: int = 0) -> int:
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def choice(name: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def lengths(name: str, values: Any) -> tuple[int, ...]:
    """Returns one host integer per request, from a sequence, an array or a CPU tensor."""
    if isinstance(values, Tensor) and values.device.type != "cpu":
        raise TypeError(
            f"{name} is on {values.device}, and reading it would wait for that device; "
            "pass host integers, or use device_batch"
        )
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must hold one integer per request, got {values!r}")
    found = tuple(values)
    if set(map(type, found)) - {int} or min(found, default=0) < 0:
        found = tuple(integer(f"{name}[{i}]", value) for i, value in enumerate(found))
    if (longest := max(found, default=0)) > MAX_LENGTH:
        raise ValueError(
            f"{name}[{found.index(longest)}] is {longest}; a sequence holds at most 2**30 tokens"
        )
    return found


def tensor(
    name: str, value: object, axes: Sequence[str], dtypes: Sequence[torch.dtype] = COMPUTE_DTYPES
) -> Tensor:
    found = value if type(value) is Tensor else instance(name, value, Tensor)
    if found.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got shape {list(found.shape)}")
    if found.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {found.dtype}; use {' or '.join(map(str, dtypes))}")
    return found


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on device {value.device} but {other_name} is on {other.device}; "
            "move them to one device"
        )


def alike(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Raises unless the two have the same dtype and device."""
    if value.dtype != other.dtype:
        raise TypeError(
            f"{name} has dtype {value.dtype} but {other_name} has {other.dtype}; "
            "cast them to one dtype"
        )
    same_device(name, value, other_name, other)


def split_at_rope(
    name: str,
    value: object,
    axes: Sequence[str],
    content: tuple[str, int],
    rope_dim: int,
    hint: str = "",
) -> tuple[Tensor, Tensor]:
    """Returns a tensor, or a pair split before the rope columns, as that pair, with no copy.

    `hint` ends the error for a wrong width.
    """
    content_name, content_dim = content
    if isinstance(value, (tuple, list)):
        if len(value) != 2:
            raise ValueError(f"{name} must be a tensor or a pair, got {len(value)} items")
        first = tensor(f"{name}[0]", value[0], (*axes, content_name))
        rope = tensor(f"{name}[1]", value[1], (*axes, "rope"))
        alike(f"{name}[1]", rope, f"{name}[0]", first)
        if first.shape[-1] != content_dim or rope.shape != (*first.shape[:-1], rope_dim):
            raise ValueError(
                f"{name} has shapes {list(first.shape)} and {list(rope.shape)}; they must be "
                f"[{', '.join(axes)}, {content_name} = {content_dim}] and "
                f"[{', '.join(axes)}, rope = {rope_dim}]{hint}"
            )
        return first, rope
    whole = tensor(name, value, (*axes, f"{content_name} + rope"))
    if whole.shape[-1] != content_dim + rope_dim:
        raise ValueError(
            f"{name} is {whole.shape[-1]} wide, but must be {content_name} + rope = "
            f"{content_dim} + {rope_dim} = {content_dim + rope_dim} wide{hint}"
        )
    first, rope = whole.split_with_sizes((content_dim, rope_dim), -1)
    return first, rope
