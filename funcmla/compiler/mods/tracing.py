"""Running a mod on symbols, to find its graph and the tensors that it captures.

A mod is traced at every call. So, as in PyTorch, it sees the present value of whatever it refers
to, and whatever it computes from captured tensors alone is computed then. `make_fx` takes
milliseconds, which would force a cache that goes stale when a captured name is rebound.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from funcmla.compiler.mods.graph import INDICES, INTEGERS, SCORE, Node, Unsupported, cast
from funcmla.compiler.mods.torch_ops import apply, name_of


class Traced(NamedTuple):
    result: Node
    tensors: tuple[Tensor, ...]


class _Trace:
    def __init__(self, device: torch.device) -> None:
        self.device, self.default = device, torch.get_default_dtype()
        self.tensors: list[Tensor] = []

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Symbol":
        if kwargs:
            kwargs = {key: self.operand(x) for key, x in kwargs.items() if key != "device"}
        return Symbol(self, apply(function, self.default, *map(self.operand, args), **kwargs))

    def operand(self, value: Any) -> Any:
        if type(value) is Symbol:
            return value.node
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise Unsupported(
                    f"a captured tensor of shape {list(value.shape)} without indexing"
                )
            return self.load(value, (0,) * value.ndim)
        if isinstance(value, np.ndarray):
            raise Unsupported("a NumPy array")
        if isinstance(value, np.generic):
            return value.item()
        return tuple(value) if isinstance(value, list) else value

    def index(self, tensor: Tensor, indices: Any) -> "Symbol":
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) < tensor.ndim:
            raise Unsupported("a captured tensor with fewer indices than dimensions")
        for index in indices:
            if not isinstance(index, Symbol | Tensor | int | np.integer):
                raise Unsupported(f"indexing with {index!r}")
        if len(indices) > tensor.ndim:
            raise IndexError(f"too many indices for tensor of dimension {tensor.ndim}")
        return Symbol(self, self.load(tensor, tuple(map(self.operand, indices))))

    def load(self, tensor: Tensor, indices: tuple[Node | int, ...]) -> Node:
        if tensor.layout != torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Unsupported(f"a captured {type(tensor).__name__} of layout {tensor.layout}")
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return _load(slot, tensor.dtype, *indices)
        self.tensors.append(tensor)
        return _load(len(self.tensors) - 1, tensor.dtype, *indices)


@lru_cache(4096)
def _load(slot: int, dtype: torch.dtype, *indices: Node | int) -> Node:
    nodes = tuple(
        index if isinstance(index, Node) else cast(index, torch.int64) for index in indices
    )
    for node in nodes:
        if node.dtype not in INTEGERS[-2:]:
            raise Unsupported(f"indexing with {node.dtype}")
    return Node("load", dtype, nodes, slot, scalar=not nodes)


class Symbol:
    """Stands for a tensor that depends on a mod's arguments."""

    __slots__ = ("node", "trace")
    __array_ufunc__ = None  # a NumPy number on the left then leaves the operation to us

    def __init__(self, trace: _Trace, node: Node) -> None:
        self.trace, self.node = trace, node

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def to(self, *args: Any, **kwargs: Any) -> "Symbol":
        for value in (*args, *kwargs.values()):
            if isinstance(dtype := getattr(value, "dtype", value), torch.dtype):
                return self.trace.call(Tensor.to, self, dtype)
        return self

    type = type_as = to

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self.trace.call(torch.where, condition, self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not callable(method := getattr(Tensor, name)):
            raise Unsupported(f"an argument's {name}")
        name_of(method)
        return partial(self.trace.call, method, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__getitem__":
            return _trace_among(args[1]).index(*args)
        if name in ("to", "type_as"):
            return args[0].to(args[1].dtype)
        name_of(function)
        trace = _trace_among((*args, *kwargs.values()))
        if function is Tensor.where:
            return Symbol(trace, trace.operand(args[0])).where(*args[1:], **kwargs)
        return trace.call(function, *args, **kwargs)


def _trace_among(values: Any) -> _Trace:
    for value in values if isinstance(values, tuple) else (values,):
        if type(value) is Symbol:
            return value.trace
    raise Unsupported("a list of tensors")


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Symbol]:
    if reflected:
        return lambda self, other: self.trace.call(function, other, self)
    return lambda self, *other: self.trace.call(function, self, *other)


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise Unsupported(what)

    return refuse


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
for _name in _BINARY.split():
    setattr(Symbol, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name in f"{_BINARY} lt le gt ge eq ne neg pos abs invert".split():
    setattr(Symbol, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name, _what in {
    "bool": "Python's if, and, or, not, min or max on a tensor (write torch.where for if, & for "
    "and, | for or, ~ for not, and torch.minimum or torch.maximum)",
    "index": "a tensor as a Python integer, such as a list's index",
    "float": "a tensor as a Python number, as the math module does",
    "getitem": "indexing of an argument, or of a value computed from one",
    "setitem": "assignment to elements",
    "round": "round",
}.items():
    setattr(Symbol, f"__{_name}__", _refusal(_what))


@lru_cache(4096, typed=True)
def _as_result(value: Node | float, scores: bool) -> Node:
    if not scores and not (
        value.dtype == torch.bool if isinstance(value, Node) else type(value) is bool
    ):
        found = value.dtype if isinstance(value, Node) else type(value).__name__
        raise TypeError(f"mask_mod must return booleans, got {found}")
    return cast(value, torch.float32 if scores else torch.bool)


def trace(mod: Callable[..., Any], scores: bool, device: torch.device) -> Traced:
    """Returns the graph of a `score_mod` if `scores`, else of a mask, or raises `Unsupported`."""
    state = _Trace(device)
    inputs = (SCORE, *INDICES) if scores else INDICES
    try:
        result = state.operand(mod(*[Symbol(state, node) for node in inputs]))
    except (TypeError, RuntimeError) as error:
        # NumPy, and PyTorch's constructors, do not ask the symbol what to do.
        if Symbol.__name__ not in str(error):
            raise
        raise Unsupported(f"a function that needs a real tensor ({error})") from error
    if not isinstance(result, Node | int | float):
        name = "score_mod" if scores else "mask_mod"
        raise TypeError(f"{name} must return a tensor, got {type(result).__name__}")
    return Traced(_as_result(result, scores), tuple(state.tensors))
