"""Handing an expression from code that `torch.compile` traces to the operator that runs it.

One that is built in traced code does not exist yet, but its parts do. So it is taken apart into a
blueprint, which is a constant of the graph, and tensors, which are inputs. A blueprint is a part as
it is, or a tuple of a constructor and its arguments' blueprints.

The compiler reuses a graph as long as all that the traced code has read is the same. So every part
is read here in a way that tells it from any other.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import fields
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcmla.core.expression_names import by_handle, by_name

F = TypeVar("F", bound=Callable[..., Any])
Builder = Callable[[Sequence[Tensor]], Any]

_CONSTANTS = (str, bytes, range, Enum, type, ModuleType, BuiltinFunctionType)
_builders: dict[str, Builder] = {}
_marked: dict[int, tuple[FunctionType, str]] = {}
_numbers = itertools.count()


def take_apart(expression: Any, all_on_gpu: bool) -> tuple[str | None, list[Tensor]]:
    """Returns what `put_together` needs. The name is None if no graph can stand for the expression.

    A handle would keep a graph that is `all_on_gpu` from being replayed as one CUDA graph.
    """
    if all_on_gpu and hasattr(expression, "_named") and expression._named.fixed:
        return expression._named.name, []
    parts = _Parts(all_on_gpu)
    blueprint = parts.blueprint(expression)
    return _name_for_good(blueprint) if parts.complete else None, parts.tensors


def put_together(name: str, tensors: Sequence[Tensor]) -> Any:
    return _builders[name](tensors) if name in _builders else by_name(name)


class _Parts:
    def __init__(self, all_on_gpu: bool) -> None:
        self.all_on_gpu, self.complete = all_on_gpu, True
        self.tensors: list[Tensor] = []

    def blueprint(self, value: Any) -> Any:
        if value is None or isinstance(value, (*_CONSTANTS, torch.dtype, torch.device)):
            return value
        if isinstance(value, (int, float)):
            # The compiler has loaded this, and turns a number that has changed into a symbol.
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            return guard_scalar(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _input, len(self.tensors) - 1
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._call(_method, value.__self__, value.__func__)
        if isinstance(value, partial):
            return self._call(_partial, value.func, value.args, value.keywords)
        if type(value) in (tuple, list, set, frozenset):
            return self._call(_collection, type(value), *value)
        if type(value) is dict:
            return self._call(_collection, dict, *value.items())
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._call(type(value), *value)
        return self._object(value)

    def _call(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        return constructor, *[self.blueprint(argument) for argument in arguments]

    def _function(self, function: Any) -> Any:
        # The compiler tells functions apart by their code alone, which closures share.
        mark = _mark(function)
        if getattr(function, "_funcmla_mark", None) != mark:
            # It is defined in the traced code, and `_mark` was given a copy.
            self.complete = self.complete and not _holds_objects(function)
        elif hasattr(function, "__wrapped__"):
            self.blueprint(function.__wrapped__)  # `functools.wraps` copies marks
        return function

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(value, "_named") and not (self.all_on_gpu and value._named.fixed):
            return self._call(by_handle, value._handle)
        if hasattr(kind, "__dataclass_fields__"):
            state = [(field.name, getattr(value, field.name)) for field in fields(value)]
            if kind.__module__.startswith("funcmla."):
                return self._call(kind, *[part for _, part in state])
            return self._call(_instance, kind, *state)
        id(value)  # This makes the compiler insist on the very object.
        return value


def _input(index: int) -> None:
    """Stands in a blueprint for one of the operator's tensors."""


def _method(owner: Any, function: Any) -> Any:
    return MethodType(function, owner)


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *args, **keywords)


def _collection(kind: Any, *items: Any) -> Any:
    return kind(items)


def _instance(kind: Any, *state: tuple[str, Any]) -> Any:
    """Returns an object with these attributes, which its constructor might not leave alone."""
    instance = object.__new__(kind)
    for name, value in state:
        object.__setattr__(instance, name, value)
    return instance


def _builder(blueprint: Any) -> Builder:
    """Returns a function of the operator's tensors. Whatever needs none of them is built once."""
    if type(blueprint) is not tuple:
        return lambda _: blueprint
    constructor, *arguments = blueprint
    if constructor is _input:
        return lambda tensors: tensors[arguments[0]]
    builders = [_builder(argument) for argument in arguments]
    if _has_inputs(blueprint):
        return lambda tensors: constructor(*[build(tensors) for build in builders])
    built = constructor(*[build(()) for build in builders])
    return lambda _: built


def _has_inputs(blueprint: Any) -> bool:
    return type(blueprint) is tuple and (blueprint[0] is _input or any(map(_has_inputs, blueprint)))


def _while_tracing(function: F) -> F:
    """Does what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_while_tracing
def _name_for_good(blueprint: Any) -> str:
    _builders[name := f"blueprint {next(_numbers)}"] = _builder(blueprint)
    return name


@_while_tracing
def _mark(function: Any) -> str:
    """Gives a function an attribute whose value no other function's has, and returns that."""
    if id(function) not in _marked:
        _marked[id(function)] = function, f"function {id(function)}"
    function._funcmla_mark = mark = _marked[id(function)][1]
    return mark


@_while_tracing
def _holds_objects(function: Any) -> bool:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    held = [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return not all(x is None or isinstance(x, (int, float, *_CONSTANTS)) for x in held)
