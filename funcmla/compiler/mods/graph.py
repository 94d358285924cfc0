"""A traced mod: a few elementwise operations, with PyTorch's type promotion made explicit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


class Unsupported(Exception):
    """Names what a mod did that a kernel cannot."""


@dataclass(frozen=True, eq=False)
class Node:
    """An operation's operands have one dtype, apart from a condition and a load's indices.

    `value` is an "input"'s name, a "constant"'s number, or the slot of a "load"'s tensor. For a
    "minimum" or a "maximum" it is the first operand's share of the gradient at a tie, if not half.
    """

    op: str
    dtype: torch.dtype
    args: tuple["Node", ...] = ()
    value: Any = None
    scalar: bool = False  # 0-d in PyTorch, where it counts for less in type promotion

    def __post_init__(self) -> None:
        if self.dtype not in (torch.bool, *INTEGERS, *FLOATS):
            raise Unsupported(f"values of {self.dtype}")


Operand = Node | bool | int | float
SCORE = Node("input", torch.float32, value="s")
INDICES = tuple(
    Node("input", torch.int64, value=name) for name in ("request", "head", "q_pos", "k_pos")
)


def cast(operand: Operand, dtype: torch.dtype) -> Node:
    if not isinstance(operand, Node):
        # The number is rounded, or wrapped, as PyTorch would convert a tensor that held it.
        held = torch.int64 if operand < 2**63 else torch.uint64
        held = torch.float64 if isinstance(operand, float) else held
        value = torch.tensor(operand, dtype=held, device="cpu").to(dtype).item()
        return Node("constant", dtype, value=value, scalar=True)
    if operand.dtype == dtype:
        return operand
    return Node("cast", dtype, (operand,), scalar=operand.scalar)


def in_order(root: Node, seen: set[Node]) -> Iterator[Node]:
    """Yields the nodes under `root` not yet `seen`, operands first, and adds them to `seen`."""
    stack = [root]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in seen]:
            stack += reversed(waiting)
        elif (node := stack.pop()) not in seen:
            seen.add(node)
            yield node


@lru_cache(4096)
def inputs_of(root: Node) -> frozenset[str]:
    return frozenset(node.value for node in in_order(root, set()) if node.op == "input")
