"""Frozen dataclasses as PyTorch pytrees, and short descriptions of the tensors in them."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import register_pytree_node

T = TypeVar("T")


def node(*children: str, checked: bool = False) -> Callable[[type[T]], type[T]]:
    """Registers a dataclass whose `children` hold tensors, or numbers standing in for them.

    Numbers go in the context, not among the leaves, because `vmap` rejects such leaves.
    A `checked` class is rebuilt without its constructor, which only real tensors can pass.
    """

    def register(kind: Any) -> Any:
        names = [field.name for field in fields(kind) if field.compare]

        def flatten(value: Any) -> tuple[list[Any], Any]:
            held = {name: getattr(value, name) for name in names}
            dynamic = tuple(n for n in children if not isinstance(held[n], float | None))
            static = tuple((name, held[name]) for name in names if name not in dynamic)
            return [held[name] for name in dynamic], (dynamic, static)

        def unflatten(leaves: Iterable[Any], context: Any) -> Any:
            dynamic, static = context
            values = dict(zip(dynamic, leaves, strict=True)) | dict(static)
            if not checked:
                return kind(**values)
            value = object.__new__(kind)
            value.__dict__.update(values)
            return value

        register_pytree_node(kind, flatten, unflatten)
        return kind

    return register


def describe(value: object) -> str:
    """`bfloat16[8, 16, 576] on cuda:0` for a tensor. It never reads the elements."""
    if not isinstance(value, Tensor):
        return repr(value)
    place = "" if value.device.type == "cpu" else f" on {value.device}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{place}"
