"""Names for expressions, by which an operator under `torch.compile` finds the one to run."""

import itertools
import weakref
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class Named:
    """Equal expressions share one, so that layers which each build their own share a graph."""

    name: str
    expression: Any


_by_value: weakref.WeakValueDictionary[Any, Named] = weakref.WeakValueDictionary()
_by_name: weakref.WeakValueDictionary[str, Named] = weakref.WeakValueDictionary()
_built_while_tracing: set[Named] = set()
_numbers = itertools.count()


def named(expression: Any) -> Named:
    """Returns the expression's `Named`. The name is known for as long as that is kept."""
    # The registry holds a twin, since the expression holds its `Named` and would never be freed.
    twin = object.__new__(type(expression))
    twin.__dict__.update(vars(expression))
    fresh = Named(f"expression {next(_numbers)}", twin)
    try:
        found = _by_value.setdefault(twin, fresh)
    except TypeError:  # it holds a function that cannot be hashed
        found = fresh
    return _by_name.setdefault(found.name, found)


def identity(expression: Any) -> Named:
    """Returns what equal expressions share. It hashes faster than they do, and always can."""
    return getattr(expression, "_named", None) or named(expression)


def by_name(name: str) -> Any:
    return _by_name[name].expression


def name_of(expression: Any) -> str:
    if hasattr(expression, "_named"):
        name: str = expression._named.name
        return name
    return _name_for_good(_blueprint(expression))


def is_built_around_a_tensor(expression: Any) -> bool:
    """Returns whether traced code built it from a tensor, which a name would keep for good."""
    return not hasattr(expression, "_named") and _has_tensor(_blueprint(expression))


def _has_tensor(blueprint: Any) -> bool:
    if type(blueprint) is tuple:
        return any(_has_tensor(part) for part in blueprint[1:])
    return isinstance(blueprint, Tensor)


def _blueprint(value: Any) -> Any:
    """Returns a constructor and its arguments' blueprints.

    An expression that is built inside traced code does not exist yet, but its parts do.
    """
    if type(value) is tuple:
        return _as_tuple, *[_blueprint(item) for item in value]
    if not hasattr(value, "__dataclass_fields__"):
        return value
    return type(value), *[_blueprint(getattr(value, field.name)) for field in fields(value)]


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _build(blueprint: Any) -> Any:
    return blueprint[0](*map(_build, blueprint[1:])) if type(blueprint) is tuple else blueprint


def _name_for_good(blueprint: Any) -> str:
    _built_while_tracing.add(found := named(_build(blueprint)))
    return found.name


# What `torch.compiler.assume_constant_result` sets; calling that would import the compiler.
_name_for_good._dynamo_marked_constant = True  # type: ignore[attr-defined]
