"""Running a call on meta tensors, which have no memory, and counting what it would use."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from funcmla.core.call import Call


def on_meta(call: Call) -> Call:
    """The same strides, alignment and aliasing, on which the choice of steps depends."""
    storages: dict[int, torch.UntypedStorage] = {}

    def convert(tensor: Tensor) -> Tensor:
        real = tensor.untyped_storage()
        storage = storages.setdefault(
            real._cdata, torch.UntypedStorage(real.nbytes(), device="meta")
        )
        empty = torch.empty(0, dtype=tensor.dtype, device="meta")
        found = empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return found.requires_grad_(tensor.requires_grad)

    converted: Call = tree_map_only(Tensor, convert, call)
    return converted


class PeakMemory(TorchDispatchMode):
    """Follows every storage that is created, until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self._live = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        known = {
            id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)
        }
        for tensor in tree_leaves(result):
            on_meta = isinstance(tensor, Tensor) and tensor.is_meta
            if on_meta and id(storage := tensor.untyped_storage()) not in known:
                known.add(id(storage))
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)
