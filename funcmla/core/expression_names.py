"""Names and handles for expressions, by which an operator under `torch.compile` finds one.

A name is a constant of the graph. A handle is a CPU tensor, and so an input: one graph then serves
every expression.
"""

import itertools
import weakref
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcmla.core.groups import Group
from funcmla.core.torch_modes import outliving_the_call


@dataclass(eq=False)
class Named:
    """Equal expressions share one, so that layers which each build their own share plans."""

    name: str
    expression: Any
    fixed: bool  # it holds no tensor, and no function of the user's


_by_value: weakref.WeakValueDictionary[Any, Named] = weakref.WeakValueDictionary()
_by_name: weakref.WeakValueDictionary[str, Named] = weakref.WeakValueDictionary()
_by_handle: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(expression: Any) -> None:
    """Gives an expression a name and a handle, which are known for as long as it is kept."""
    found = _named(expression)
    _by_handle[number := next(_numbers)] = expression
    with outliving_the_call():
        vars(expression).update(_named=found, _handle=torch.from_numpy(np.array([number])))


def _named(expression: Any) -> Named:
    # The registry holds a twin, since the expression holds its `Named` and would never be freed.
    twin = object.__new__(type(expression))
    twin.__dict__.update(vars(expression))
    fresh = Named(f"expression {next(_numbers)}", twin, _is_fixed(twin))
    try:
        found = _by_value.setdefault(twin, fresh)
    except TypeError:  # it holds a function that cannot be hashed
        found = fresh
    return _by_name.setdefault(found.name, found)


def _is_fixed(value: Any) -> bool:
    if value is None or isinstance(value, int | float | str | Group):
        return True
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    if not str(getattr(value, "__module__", "")).startswith("funcmla."):
        return False
    if hasattr(value, "_named"):
        return bool(value._named.fixed)
    parts = fields(value) if is_dataclass(value) else ()
    return all(_is_fixed(getattr(value, part.name)) for part in parts)


def identity(expression: Any) -> Named:
    """Returns what equal expressions share. It hashes faster than they do, and always can."""
    return getattr(expression, "_named", None) or _named(expression)


def by_name(name: str) -> Any:
    return _by_name[name].expression


def by_handle(handle: Tensor) -> Any:
    return _by_handle[int(handle)]
