"""Running a mod on symbols, to find its graph and the tensors that it captures.

A mod is traced at every call. So, as in PyTorch, it sees the present value of whatever it refers
to, and whatever it computes from captured tensors alone is computed then. `make_fx` takes
milliseconds, which would force a cache that goes stale when a captured name is rebound.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from funcmla.compiler.mods.graph import INDICES, INTEGERS, SCORE, Node, Unsupported, cast
from funcmla.compiler.mods.side_effects import WRITE, NoSideEffects
from funcmla.compiler.mods.torch_ops import apply, check_known
from funcmla.core.scoring import UncompilableModError, name_of

_CONVERSIONS = Tensor.to, Tensor.type_as
_OPTIONS = str, type, type(None), torch.dtype, torch.layout, torch.memory_format


class _NegativeZero(float):
    """It equals 0, so only a type of its own keeps the two apart in a cache."""


class Traced(NamedTuple):
    result: Node
    tensors: tuple[Tensor, ...]


class _Trace:
    def __init__(self, device: torch.device) -> None:
        self.device, self.default = device, torch.get_default_dtype()
        self.tensors: list[Tensor] = []
        self.aliases: dict[int, list[Symbol]] = {}  # by `id`; only `detach` makes one

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Symbol":
        options = kwargs and {
            key: "cpu" if key == "device" else self.operand(x) for key, x in kwargs.items()
        }
        node, kind = apply(function, self.default, *map(self.operand, args), **options)
        if kind == "new":
            return Symbol(self, node)
        first: Symbol = args[0] if args else kwargs["input"]
        if kind == "written":
            if type(first) is not Symbol or first.is_view:
                raise Unsupported(WRITE)
            for alias in self.aliases.get(id(first), [first]):
                alias.node = node
        elif node.op == "detach" and node is not first.node:
            group = self.aliases.setdefault(id(first), [first])
            group.append(first := Symbol(self, node, first.is_view))
            self.aliases[id(first)] = group
        return first

    def operand(self, value: Any) -> Any:
        if type(value) is Symbol:
            if value.trace is not self:
                raise Unsupported("a value that it kept from an earlier call")
            return value.node
        if isinstance(value, int):
            return value
        if isinstance(value, float):
            if value == 0 and math.copysign(1, value) < 0:
                return _NegativeZero(value)
            return value if value == value else math.nan  # a cache finds only the same NaN
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise Unsupported(
                    f"a captured tensor of shape {list(value.shape)} without indexing"
                )
            return self.load(value, (0,) * value.ndim, not value.ndim)
        if isinstance(value, np.integer | np.floating):
            return self.operand(value.item())
        if isinstance(value, _OPTIONS):
            return value
        if isinstance(value, tuple | list) and all(type(size) is int for size in value):
            return tuple(value)
        library = "NumPy " * isinstance(value, np.ndarray | np.generic)
        raise Unsupported(f"a {library}{type(value).__name__} as an operand")

    def index(self, tensor: Tensor, indices: Any) -> "Symbol":
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) < tensor.ndim:
            raise Unsupported("a captured tensor with fewer indices than dimensions")
        for index in indices:
            if type(index) is bool or not isinstance(index, Symbol | Tensor | int | np.integer):
                raise Unsupported(f"indexing with {index!r}")
        if len(indices) > tensor.ndim:
            raise IndexError(f"too many indices for tensor of dimension {tensor.ndim}")
        nodes = tuple(map(self.operand, indices))
        # PyTorch takes a 0-d index for a number, and numbers alone select a view.
        scalar = all(type(node) is not Node or node.scalar for node in nodes)
        return Symbol(self, self.load(tensor, nodes, scalar), is_view=scalar)

    def load(self, tensor: Tensor, indices: tuple[Node | int, ...], scalar: bool) -> Node:
        if tensor.layout != torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Unsupported(f"a captured {type(tensor).__name__} of layout {tensor.layout}")
        if tensor.is_neg():
            raise Unsupported("a captured tensor whose negation is pending (call resolve_neg)")
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return _load(slot, tensor.dtype, scalar, *indices)
        self.tensors.append(tensor)
        return _load(len(self.tensors) - 1, tensor.dtype, scalar, *indices)


@lru_cache(4096)
def _load(slot: int, dtype: torch.dtype, scalar: bool, *indices: Node | int) -> Node:
    nodes = tuple(
        index if isinstance(index, Node) else cast(index, torch.int64) for index in indices
    )
    for node in nodes:
        if node.dtype not in INTEGERS[-2:]:
            raise Unsupported(f"indexing with {node.dtype}")
    return Node("load", dtype, nodes, slot, scalar)


class Symbol:
    """Stands for a tensor that depends on a mod's arguments.

    Tensors that would share memory and a gradient are one symbol. An operation in place replaces
    its `node`.
    """

    __slots__ = ("is_view", "node", "trace")
    __array_ufunc__ = None  # a NumPy number on the left then leaves the operation to us

    def __init__(self, trace: _Trace, node: Node, is_view: bool = False) -> None:
        self.trace, self.node = trace, node
        self.is_view = is_view  # of a captured tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def to(self, *args: Any, **kwargs: Any) -> "Symbol":
        return self._convert(Tensor.to, *args, **kwargs)

    def type_as(self, other: Any) -> "Symbol":
        return self._convert(Tensor.type_as, other)

    def _convert(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Symbol":
        """A device changes no value, and of a tensor to imitate, only the dtype matters."""
        if args and type(args[0]) in (str, int, torch.device):
            if type(args[0]) is str:
                torch.device(args[0])  # raises if the string names something else, such as a dtype
            args = "cpu", *args[1:]
        elif args and isinstance(args[0], Tensor):
            function, args = Tensor.to, (args[0].dtype, *args[1:])
        return self.trace.call(function, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not callable(method := getattr(Tensor, name)):
            raise Unsupported(f"an argument's {name}")
        check_known(method)
        return partial(self.trace.call, method, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.__getitem__:
            return _trace_among(args[1]).index(*args)
        if function in _CONVERSIONS:  # of a captured tensor, to be like a symbol
            return function(*map(_like, args), **{key: _like(x) for key, x in kwargs.items()})
        if function is Tensor.__setitem__:
            raise Unsupported(WRITE)
        check_known(function)
        return _trace_among((*args, *kwargs.values())).call(function, *args, **kwargs)


def _like(value: Any) -> Any:
    if type(value) is not Symbol:
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device)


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
    # PyTorch computes `3 * x` as `x * 3`, which in 16 bits is not the same.
    setattr(Symbol, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), _name != "mul"))
    setattr(Symbol, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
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
    "copy": "copy.copy (write clone)",
    "deepcopy": "copy.deepcopy (write clone)",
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
        with NoSideEffects(state.tensors):
            result = mod(*[Symbol(state, node) for node in inputs])
    except (TypeError, RuntimeError, AttributeError) as error:
        # NumPy, and PyTorch's constructors, do not ask the symbol what to do.
        if Symbol.__name__ not in str(error):
            raise
        raise Unsupported(f"a function that needs a real tensor ({error})") from error
    if not isinstance(result, Symbol | Tensor | int | float | np.generic | np.ndarray):
        name = "score_mod" if scores else "mask_mod"
        raise TypeError(f"{name} must return a tensor, got {type(result).__name__}")
    result = state.operand(result.item() if isinstance(result, np.generic) else result)
    return Traced(_as_result(result, scores), tuple(state.tensors))


def trace_or_refuse(role: str, mod: Callable[..., Any], device: torch.device) -> Traced:
    """Returns the graph of a "mask_mod" or a "score_mod", or raises the error that a user sees."""
    try:
        return trace(mod, role == "score_mod", device)
    except Unsupported as what:
        raise UncompilableModError(
            f"{role} {name_of(mod)} uses {what}, which does not compile into a kernel; "
            'use backend="torch", or write the mod as a @triton.jit function'
        ) from what
