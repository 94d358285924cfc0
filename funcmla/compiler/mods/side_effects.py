"""Refusing what would make a mod's meaning depend on how often it is called.

Each backend calls a mod a different number of times, and a kernel reads a captured tensor only
after the mod has returned.
"""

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


class NoSideEffects(TorchDispatchMode):
    """Lets a mod write only to the tensors that it has made, and only until they are `captured`."""

    def __init__(self, captured: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._captured = captured
        self._made: set[torch.UntypedStorage] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import PyTorch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported(f"random numbers ({func.overloadpacket.__name__})")
        if func._schema.is_mutable:
            given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
            written = _storages([given.get(x.name) for x in parameters if x.is_write])
            if not written <= self._made - _storages(self._captured):
                raise Unsupported(WRITE)
        result = func(*args, **kwargs)
        # `torch.tensor` makes its tensor unseen, and then passes it through `lift_fresh`.
        old = () if func is torch.ops.aten.lift_fresh.default else (args, kwargs)
        self._made |= _storages(result) - _storages(old)
        return result
