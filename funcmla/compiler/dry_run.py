"""Running a call on meta tensors, which have no memory, and counting what it would use."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")


def on_meta(values: T) -> T:
    """Returns a pytree with its tensors on the meta device.

    They keep their strides, alignment and aliasing, on which the choice of steps depends.
    """
    storages: dict[int, torch.UntypedStorage] = {}

    def convert(tensor: Tensor) -> Tensor:
        real = tensor.untyped_storage()
        storage = storages.setdefault(
            real._cdata, torch.UntypedStorage(real.nbytes(), device="meta")
        )
        empty = torch.empty(0, dtype=tensor.dtype, device="meta")
        found = empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return found.requires_grad_(tensor.requires_grad)

    converted: T = tree_map_only(Tensor, convert, values)
    return converted


def has_real_tensors(values: object) -> bool:
    return any(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in tree_leaves(values))


class NoAddresses(TorchFunctionMode):
    """Stops a user's own kernel, which would be launched on the null addresses of meta tensors."""

    def __init__(self, allowed: Callable[[], bool]) -> None:
        super().__init__()
        self._allowed = allowed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.data_ptr and args[0].is_meta and not self._allowed():
            raise RuntimeError("it takes a tensor's address, as a kernel of its own would")
        return func(*args, **(kwargs or {}))


class OnShapes(TorchDispatchMode):
    """Lets a user's function mix the tensors that it captures with meta ones.

    It stops a write to one of them, and a collective, which would wait for the other ranks.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("it calls torch.distributed")
        operands = args, kwargs or {}
        if func._schema.is_mutable and has_real_tensors((args[:1], operands[1].get("out"))):
            raise RuntimeError("it writes to a tensor that is not on the meta device")
        try:
            return func(*args, **operands[1])
        except RuntimeError:
            mixed = {x.is_meta for x in tree_leaves(operands) if isinstance(x, Tensor)}
            if len(mixed) < 2:
                raise
        with torch.no_grad():
            args, kwargs = on_meta(operands)
        return func(*args, **kwargs)


class PeakMemory(TorchDispatchMode):
    """Follows every storage that is created, until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self.live = 0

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
        self.live += size
        self.peak = max(self.peak, self.live)
