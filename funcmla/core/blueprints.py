"""Handing an expression from code that `torch.compile` traces to the operator that runs it.

One that is built in traced code does not exist yet, but its parts do. So it is taken apart into a
blueprint, which is a constant of the graph, and the operator's inputs. A blueprint is a part as it
is, or a tuple of a constructor and its arguments' blueprints.

The compiler reuses a graph as long as all that the traced code has read is the same, and of a
function it compares only the code. So each part is either read in full, or pinned by `closures`.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcmla.core import closures
from funcmla.core.expression_names import by_handle, by_name

Inputs = tuple[Sequence[Tensor], Sequence[int]]
Builder = Callable[[Inputs], Any]

_builders: dict[str, Builder] = {}
_numbers = itertools.count()


def take_apart(expression: Any, all_on_gpu: bool) -> tuple[str, list[Tensor], list[int]]:
    """Returns the arguments of `put_together`.

    A handle would keep a graph that is `all_on_gpu` from being replayed as one CUDA graph.
    """
    if all_on_gpu and hasattr(expression, "_named") and expression._named.fixed:
        return expression._named.name, [], []
    parts = _Parts(all_on_gpu)
    return _name_for_good(parts.blueprint(expression)), parts.tensors, parts.integers


def put_together(name: str, tensors: Sequence[Tensor], integers: Sequence[int]) -> Any:
    return _builders[name]((tensors, integers)) if name in _builders else by_name(name)


class _Parts:
    def __init__(self, all_on_gpu: bool) -> None:
        self.all_on_gpu = all_on_gpu
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []

    def blueprint(self, value: Any) -> Any:
        if value is None or isinstance(value, closures.CONSTANTS):
            return value
        if isinstance(value, (int, float)):
            return self._number(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _input, 0, len(self.tensors) - 1
        if isinstance(value, np.ndarray):  # as the compiler regards NumPy's numbers too
            return self._call(_array, torch.from_numpy(value))
        if isinstance(value, MethodType):
            return self._call(MethodType, value.__func__, value.__self__)
        if isinstance(value, partial):
            return self._call(_partial, value.func, value.args, value.keywords)
        if type(value) in (tuple, list, set, frozenset):
            return self._call(_collection, type(value), *value)
        if type(value) in (dict, OrderedDict):
            return self._call(_collection, type(value), *value.items())
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._call(type(value), *value)
        return self._object(value)

    def _call(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        return constructor, *[self.blueprint(argument) for argument in arguments]

    def _number(self, value: Any) -> Any:
        # The compiler has loaded this, and turns a number that has changed into a symbol.
        from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

        if isinstance(value, (bool, float)) or has_static_value(value):
            return guard_scalar(value)
        self.integers.append(value)
        return _input, 1, len(self.integers) - 1

    def _object(self, value: Any) -> Any:
        key, parts = closures.open_up(value)
        if parts is not None:
            return self._call(closures.function, key, *parts)
        if key is not None:
            state = [(name, getattr(value, name)) for name in closures.assigned_names(value)]
            state = [pair for pair in state if isinstance(pair[1], (Tensor, int, float))]
            return self._call(_updated, key, *state) if state else (closures.pinned, key)
        if hasattr(value, "_named") and not (self.all_on_gpu and value._named.fixed):
            return self._call(by_handle, value._handle)
        kind = type(value)
        if kind.__module__.startswith("funcmla.") and hasattr(kind, "__dataclass_fields__"):
            return self._call(kind, *[getattr(value, field.name) for field in fields(value)])
        names = closures.attribute_names(value)
        return self._call(_instance, kind, *[(name, getattr(value, name)) for name in names])


def _input(group: int, index: int) -> None:
    """Stands in a blueprint for one of the operator's tensors or integers."""


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return partial(function, *args, **keywords)


def _array(tensor: Tensor) -> Any:
    return tensor.numpy()[()]


def _collection(kind: Any, *items: Any) -> Any:
    return kind(items)


def _instance(kind: Any, *state: tuple[str, Any]) -> Any:
    """Returns an object with these attributes, which its constructor might not leave alone."""
    return _with(object.__new__(kind), state)


def _updated(key: int, *state: tuple[str, Any]) -> Any:
    """Returns a pinned object as it will be once the traced code's assignments have been made."""
    return _with(copy.copy(closures.pinned(key)), state)


def _with(instance: Any, state: Sequence[tuple[str, Any]]) -> Any:
    for name, value in state:
        object.__setattr__(instance, name, value)
    return instance


def _builder(blueprint: Any) -> Builder:
    """Returns a function of the operator's inputs. Whatever needs none of them is built once."""
    if type(blueprint) is not tuple:
        return lambda _: blueprint
    constructor, *arguments = blueprint
    if constructor is _input:
        return lambda inputs: inputs[arguments[0]][arguments[1]]
    builders = [_builder(argument) for argument in arguments]
    if _has_inputs(blueprint):
        return lambda inputs: constructor(*[build(inputs) for build in builders])
    built = constructor(*[build(((), ())) for build in builders])
    return lambda _: built


def _has_inputs(blueprint: Any) -> bool:
    """Returns whether what it builds may differ between calls."""
    if type(blueprint) is not tuple:
        return False
    return blueprint[0] in (_input, _updated) or any(map(_has_inputs, blueprint))


def _name_for_good(blueprint: Any) -> str:
    _builders[name := f"blueprint {next(_numbers)}"] = _builder(blueprint)
    return name


# What `torch.compiler.assume_constant_result` sets; calling that would import the compiler.
_name_for_good._dynamo_marked_constant = True  # type: ignore[attr-defined]
