"""Compiling and launching kernels, with one variant per layout rather than per length."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from funcmla.kernels import interpreter
from funcmla.kernels.arguments import View


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: dict[str, Any]
    options: dict[str, int]

    @property
    def name(self) -> str:
        family = self.kernel.fn.__module__.split(".")[-2]
        return f"{family}.{self.kernel.fn.__name__}"

    @property
    def variant(self) -> tuple[Any, ...]:
        """Launches that agree in this share one compiled kernel."""
        kinds = [
            value if name.isupper() else _kind(value) for name, value in self.arguments.items()
        ]
        return self.kernel.fn, *self.options.values(), *kinds

    def without_tensors(self) -> "Launch":
        """Stand-in arguments, from which Triton compiles the kernel for every call of this kind."""
        arguments = {
            name: value if name.isupper() else _stand_in(_kind(value), value)
            for name, value in self.arguments.items()
        }
        return self._replace(arguments=arguments, options=self.options | {"enable_fp_fusion": True})


Launcher = Callable[[Launch], None]


class Pointer(NamedTuple):
    """What the compiler may know of a tensor."""

    dtype: torch.dtype
    aligned: bool


@dataclass(frozen=True)
class _StandInTensor:
    dtype: torch.dtype
    aligned: bool

    def data_ptr(self) -> int:
        return 16 if self.aligned else 8


def _stride_class(stride: int) -> int:
    """The one stride that stands for all those that Triton compiles alike."""
    if stride == 1:
        return 1
    return (2**32 if stride >= 2**31 else 0) + (3 if stride % 16 else 16)


def _kind(value: Any) -> Any:
    """All that a compiled kernel may assume of an argument.

    Triton would also specialise on any integer being 1 or a multiple of 16, and so recompile as
    lengths and batch sizes change. Only a `View` keeps that, for its strides.
    """
    kind = type(value)
    if kind is int:
        return 3 if value < 2**31 else 2**32 + 3
    if kind is float:
        return 1.0
    if kind is View:
        pointer = Pointer(value.base.dtype, value.base.data_ptr() % 16 == 0)
        return View(pointer, tuple(map(_stride_class, value.strides)))  # type: ignore[arg-type]
    if isinstance(value, Tensor | _StandInTensor):
        return Pointer(value.dtype, False)
    if isinstance(value, tuple):
        return tuple.__new__(kind, map(_kind, value))
    if value is None:
        return None
    return Descriptor(value.base.dtype, tuple(value.block_shape))


class Descriptor(NamedTuple):
    dtype: torch.dtype
    block_shape: tuple[int, ...]


def _stand_in(kind: Any, value: Any) -> Any:
    if isinstance(kind, Pointer):
        return _StandInTensor(*kind)
    if isinstance(kind, Descriptor):
        return replace(value, base=_StandInTensor(kind.dtype, True))
    if isinstance(kind, tuple):
        return tuple.__new__(type(kind), map(_stand_in, kind, value))
    return kind


class CompileError(RuntimeError):
    """Triton could not build or load a kernel. Nothing was launched."""


_compiled: dict[Any, Any] = {}
_compiling = threading.Lock()


def run(launch: Launch, device: torch.device) -> None:
    """Launches on `device`'s current stream, whichever device is current."""
    kernel, grid, arguments, _ = launch
    if not (grid[0] and grid[1]):
        return
    if triton.knobs.runtime.interpret:
        interpreter.run(kernel, grid, arguments)
        return
    key = device.index, launch.variant
    elsewhere = device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else nullcontext():
        compiled = _compiled.get(key) or _compiled.setdefault(key, _compile(launch))
        compiled[(*grid, 1)](*[arguments[name] for name in kernel.arg_names])


def _compile(launch: Launch) -> Any:
    with _compiling:
        try:
            _, _, arguments, options = launch.without_tensors()
            compiled = launch.kernel.warmup(grid=(1,), **arguments, **options)
            compiled[1, 1, 1]  # loads it, and raises if it does not fit
        except Exception as error:
            raise CompileError(
                f"Triton {triton.__version__} could not build {launch.name}"
            ) from error
    return compiled
