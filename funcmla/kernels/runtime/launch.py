"""Compiling and launching kernels, with one variant per layout rather than per length."""

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from funcmla.kernels.arguments import View
from funcmla.kernels.runtime import interpreter
from funcmla.kernels.runtime.direct_launch import Loaded


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: dict[str, Any]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        family = self.kernel.fn.__module__.split(".")[-2]
        return f"{family}.{self.kernel.fn.__name__}"

    @property
    def variant(self) -> tuple[Any, ...]:
        """Returns a key that is equal for launches that share one compiled kernel."""
        fn, argument = self.kernel.fn, self.arguments.__getitem__
        constants, others = _parameters(fn)
        kinds = _kinds(map(argument, others), [])
        return fn, *self.options.values(), *map(argument, constants), *kinds

    def without_tensors(self) -> "Launch":
        """Returns the launch with stand-in arguments, which compile for every call of this kind."""
        arguments = {
            name: value if name.isupper() else _stand_in(value)
            for name, value in self.arguments.items()
        }
        return self._replace(arguments=arguments, options=self.options | {"enable_fp_fusion": True})


Launcher = Callable[[Launch], None]


@cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """Returns the names of a kernel's compile-time constants, and of its other parameters."""
    names = inspect.signature(function).parameters
    return [*filter(str.isupper, names)], [*filterfalse(str.isupper, names)]


@dataclass(frozen=True)
class _StandInTensor:
    dtype: torch.dtype
    aligned: bool

    def data_ptr(self) -> int:
        return 16 if self.aligned else 8


def _stride_class(stride: int) -> int:
    """Returns the one stride that stands for all those that Triton compiles like this one."""
    if stride == 1:
        return 1
    return (2**32 if stride >= 2**31 else 0) + (3 if stride % 16 else 16)


@lru_cache(1024)
def _stride_classes(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(_stride_class, strides))


def _stand_in(value: Any) -> Any:
    """Returns a value that shows all that a compiled kernel may assume of `value`, and no more.

    Triton would also specialise on any integer being 1 or a multiple of 16, and so recompile as
    lengths and batch sizes change. Only a `View` keeps that, for its strides.
    """
    kind = type(value)
    if kind is int:
        return 3 if value < 2**31 else 2**32 + 3
    if kind is float:
        return 1.0
    if kind is View:
        base: Any = _StandInTensor(value.base.dtype, value.base.data_ptr() % 16 == 0)
        return View(base, _stride_classes(value.strides))
    if isinstance(value, Tensor | _StandInTensor):
        return _StandInTensor(value.dtype, False)
    if isinstance(value, tuple):
        return tuple.__new__(kind, map(_stand_in, value))
    if value is None:
        return None
    return replace(value, base=_StandInTensor(value.base.dtype, True))


def _kinds(values: Iterable[Any], kinds: list[Any]) -> list[Any]:
    """Appends to `kinds` what tells these values' stand-ins apart, and returns it.

    The commonest types are tried first.
    """
    for value in values:
        kind = type(value)
        if kind is int:
            kinds.append(value < 2**31)
        elif kind is Tensor:
            kinds.append(value.dtype)
        elif kind is View:
            base, strides = value
            kinds.append((base.dtype, base.data_ptr() % 16 == 0, _stride_classes(strides)))
        elif isinstance(value, tuple):
            _kinds(value, kinds).append((kind, len(value)))
        elif kind is float or value is None:
            kinds.append(kind)
        elif hasattr(value, "block_shape"):
            kinds.append((value.base.dtype, value.layout.swizzle_byte_width, *value.block_shape))
        else:
            kinds.append(value.dtype)
    return kinds


class CompileError(RuntimeError):
    """Triton could not build or load a kernel. Nothing was launched."""

    @property
    def cause(self) -> str:
        """Returns the last line of the innermost error. Those around it only quote the source."""
        error: BaseException = self
        while error.__cause__ is not None:
            error = error.__cause__
        return (str(error).strip() or repr(error)).splitlines()[-1]


_loaded: dict[Any, Loaded] = {}
_failed: dict[Any, tuple[str, str]] = {}
_compiling = threading.Lock()


def run(launch: Launch, device: torch.device, retry: bool = True) -> None:
    """Launches on `device`'s current stream, whichever device is current.

    An empty grid only loads the kernel. Without `retry`, a kernel that has failed to build fails
    again at once.
    """
    kernel, (x, y), arguments, _ = launch
    if not isinstance(kernel, triton.JITFunction):
        if x and y:
            interpreter.run(kernel, (x, y), arguments)
        return
    if (index := device.index) != torch.cuda.current_device():
        with torch.cuda.device(device):
            run(launch, torch.device(device.type, torch.cuda.current_device()), retry)
        return
    key = index, launch.variant
    loaded = _loaded.get(key) or _remember(key, launch, retry)
    if x and y:
        loaded.start(x, y, index, [*map(arguments.__getitem__, kernel.arg_names)])


def already_loaded(launch: Launch, device: int) -> Loaded | None:
    """Returns the kernel that `run` would start, or None if it would compile or interpret."""
    return _loaded.get((device, launch.variant))


def is_ready(launch: Launch, device: int) -> bool:
    """Returns whether `run` would compile nothing."""
    interpreted = not isinstance(launch.kernel, triton.JITFunction)
    return interpreted or already_loaded(launch, device) is not None


def raise_if_failed(launch: Launch, device: int | None) -> None:
    if failure := _failed.get((device, launch.variant)):
        raise CompileError(failure[0]) from RuntimeError(failure[1])


def load_all(launches: Sequence[Launch], device: int) -> bool:
    """Builds the kernels side by side for `run`, and returns whether all of them could be built."""
    with torch.cuda.device(device):
        # Triton keeps what its threads build. A failure shows again, with its cause, on loading.
        with (
            _compiling,
            suppress(Exception),
            ThreadPoolExecutor() as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            for kernel, _, arguments, options in map(Launch.without_tensors, launches):
                kernel.warmup(grid=(1,), **arguments, **options)
        for launch in launches:
            with suppress(CompileError):
                _remember((device, launch.variant), launch, retry=False)
    return all(is_ready(launch, device) for launch in launches)


def _remember(key: Any, launch: Launch, retry: bool) -> Loaded:
    if not retry:
        raise_if_failed(launch, key[0])
    try:
        return _loaded.setdefault(key, load(launch))
    except CompileError as error:
        _failed[key] = str(error), error.cause  # The error itself would keep the call's tensors.
        raise


def load(launch: Launch) -> Loaded:
    """Builds the launch's kernel for the current device."""
    with _compiling:
        try:
            kernel, _, arguments, options = launch.without_tensors()
            compiled = kernel.warmup(grid=(1,), **arguments, **options)
            return Loaded(compiled, [arguments[name] for name in kernel.arg_names])
        except Exception as error:
            raise CompileError(
                f"Triton {triton.__version__} could not build {launch.name}"
            ) from error
