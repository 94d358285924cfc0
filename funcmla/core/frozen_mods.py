"""Recording a mod's calls to PyTorch, so that the backward pass can repeat them.

By then a name that the mod refers to may have been rebound, so the mod itself cannot be called.
The recording gives no call a meaning, unlike the compiler's trace, and so takes any function.
"""

import operator
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from funcmla.core.torch_modes import is_autocasting

_CONSTANTS = (
    *(int, float, str, type, NoneType, EllipsisType, np.number, np.bool_),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# A second run would draw other numbers, or would tell someone twice.
_UNREPEATABLE = re.compile(
    "rand|dropout|bernoulli|normal|uniform|nomial|poisson|exponential|geometric|cauchy|rrelu"
    "|gumbel|standard_gamma|dirichlet|hook|retain_grad"
)
_WRITES = re.compile(r"[^_]_$|^__(setitem|i(?!nvert)\w+)__$")


class _Unrecordable(Exception):
    pass


@dataclass(frozen=True)
class _Place:
    """One of the captured tensors, or else of the mod's arguments and the steps' results."""

    captured: bool
    index: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class FrozenMod:
    """A mod that depends on nothing but its arguments and `tensors`."""

    name: str
    steps: tuple[_Step, ...]
    result: Any
    tensors: tuple[Tensor, ...]

    def __call__(self, *arguments: Any) -> Any:
        values = list(arguments)

        def filled(x: Any) -> Any:
            if type(x) is _Place:
                return (self.tensors if x.captured else values)[x.index]
            return type(x)(map(filled, x)) if type(x) in (tuple, list) else x

        try:
            for function, args, kwargs in self.steps:
                values.append(function(*filled(args), **{k: filled(x) for k, x in kwargs.items()}))
            return filled(self.result)
        finally:
            values.clear()  # `filled` refers to itself, so they would wait for the collector

    def __repr__(self) -> str:
        return self.name


def freeze(
    mod: Callable[..., Any], name: str, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> FrozenMod | None:
    """Returns the recording for arguments of these `dtypes`, or None if it might not be faithful.

    Its `tensors` are the very ones that the mod captured.
    """
    try:
        with torch.enable_grad():
            tape = _Tape(dtypes, device)
            result = tape.operand(mod(*[_Value(tape, i) for i in range(len(dtypes))]))
    except Exception:  # if it is the mod's own error, the call on real tensors raises it again
        return None
    # A mod that keeps a value, to log it say, wants the real one.
    if tape.alive or tape.versions != [*map(version_of, tape.tensors)]:
        return None
    return FrozenMod(name, tuple(tape.steps), result, tuple(tape.tensors))


def version_of(tensor: Tensor) -> int | None:
    """Returns a count of the writes to a tensor, unless inference mode made it and keeps none."""
    return None if tensor.is_inference() else tensor._version


class _Tape:
    def __init__(self, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
        self.dtypes, self.device, self.autocast = dtypes, device, is_autocasting()
        self.steps: list[_Step] = []
        self.tensors: list[Tensor] = []
        self.versions: list[int | None] = []
        self.alive: weakref.WeakValueDictionary[int, _Value] = weakref.WeakValueDictionary()

    def call(self, name: str, function: Callable[..., Any], /, *args: Any, **kw: Any) -> "_Value":
        writes_outside = "out" in kw or (_WRITES.search(name) and type(args[0]) is not _Value)
        # Grad mode is off in a `no_grad` block, and in the `forward` of an `autograd.Function`.
        other_mode = not torch.is_grad_enabled() or is_autocasting() != self.autocast
        if writes_outside or other_mode or _UNREPEATABLE.search(name):
            raise _Unrecordable
        options = {key: self.operand(x) for key, x in kw.items()}
        self.steps.append(_Step(function, self.operand(args), options))
        return _Value(self, len(self.dtypes) + len(self.steps) - 1)

    def operand(self, x: Any) -> Any:
        if type(x) is _Value and x._tape is self:
            return _Place(False, x._index)
        if type(x) in (tuple, list):
            return type(x)(map(self.operand, x))
        if isinstance(x, Tensor):
            if all(x is not known for known in self.tensors):
                self.tensors.append(x)
                self.versions.append(version_of(x))
            return _Place(True, [*map(id, self.tensors)].index(id(x)))
        parts = (x.start, x.stop, x.step) if type(x) is slice else (x,)
        if not all(isinstance(part, _CONSTANTS) for part in parts):
            raise _Unrecordable
        return x

    def dtype_at(self, index: int) -> torch.dtype:
        if index < len(self.dtypes):
            return self.dtypes[index]
        tensors = tuple(torch.empty_like(x, device="meta") for x in self.tensors)
        so_far = FrozenMod("", tuple(self.steps), _Place(False, index), tensors)
        found: Tensor = so_far(*[torch.empty(1, 1, 1, dtype=x, device="meta") for x in self.dtypes])
        return found.dtype


class _Value:
    """Stands for whatever depends on the mod's arguments."""

    __array_ufunc__ = None  # a NumPy number on the left then leaves the operation to us

    def __init__(self, tape: _Tape, index: int) -> None:
        self._tape, self._index = tape, index
        tape.alive[index] = self

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            return self._tape.device
        if name == "dtype":
            return self._tape.dtype_at(self._index)
        if name.startswith("_") or not callable(getattr(Tensor, name)):
            raise AttributeError(name)
        return partial(self._tape.call, name, partial(_method, name), self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "_Value":
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        given += [x for many in given if type(many) in (tuple, list) for x in many]
        tape = next(x._tape for x in given if type(x) is _Value)
        return tape.call(function.__name__, function, *args, **kwargs)


def _method(name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _operator(name: str, reflected: bool = False) -> Callable[..., _Value]:
    function = getattr(operator, name)
    if reflected:
        return lambda self, other: self._tape.call(name, function, other, self)
    return lambda self, *others: self._tape.call(name, function, self, *others)


def _refuse(*_: object) -> NoReturn:
    raise _Unrecordable


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
for _name in _BINARY.split():
    setattr(_Value, f"__r{_name}__", _operator(f"__{_name}__", reflected=True))
    setattr(_Value, f"__i{_name}__", _operator(f"__i{_name}__"))
for _name in f"{_BINARY} lt le gt ge eq ne neg pos abs invert getitem".split():
    setattr(_Value, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("bool", "iter", "hash", "repr"):
    setattr(_Value, f"__{_name}__", _refuse)
