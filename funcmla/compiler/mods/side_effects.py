"""Reporting what would make a mod's meaning depend on how often it is called.

Each backend calls a mod a different number of times, and a kernel reads a captured tensor only
after the mod has returned.
"""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from funcmla.compiler.mods.graph import Unsupported

WRITE = "a write to a captured tensor"


def _storages(values: object) -> set[torch.UntypedStorage]:
    found = set()
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            with suppress(RuntimeError):  # a sparse tensor has none
                found.add(value.untyped_storage())
    return found


def _warn(what: str) -> None:
    """It is not refused, as a mod may do this once, to fill a table at its first call."""
    message = f"a mod {what}, but each backend calls a mod a different number of times"
    warnings.warn(f"{message}; do that outside the mod", RuntimeWarning, stacklevel=2)


class NoSideEffects(TorchDispatchMode):
    """Refuses a write to a tensor that is already `captured`, and warns of other side effects."""

    def __init__(self, captured: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._captured = captured
        self._made: set[torch.UntypedStorage] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import PyTorch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        if torch.Tag.nondeterministic_seeded in func.tags and not kwargs.get("generator"):
            _warn(f"draws random numbers ({func.overloadpacket.__name__})")
        if func._schema.is_mutable:
            given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
            written = _storages([given.get(x.name) for x in parameters if x.is_write])
            if written & _storages(self._captured):
                raise Unsupported(WRITE)
            if not written <= self._made:
                _warn("writes to a tensor that it did not make")
        result = func(*args, **kwargs)
        # `torch.tensor` makes its tensor unseen, and then passes it through `lift_fresh`.
        old = () if func is torch.ops.aten.lift_fresh.default else (args, kwargs)
        self._made |= _storages(result) - _storages(old)
        return result
