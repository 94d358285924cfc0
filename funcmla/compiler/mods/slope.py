"""The derivative of a score mod in its score, as a graph. At a corner it is PyTorch's choice."""

import math
from functools import lru_cache

import torch

from funcmla.compiler.mods.graph import HALVES, SCORE, Node, Operand, cast, in_order


@lru_cache(1024)
def slope_of(root: Node) -> Node:
    slopes: dict[Node, Node | None] = {}
    for node in in_order(root, set()):
        given = [slopes[arg] for arg in node.args]
        if node is SCORE:
            slopes[node] = cast(1, torch.float32)
        elif node.dtype.is_floating_point and any(given):
            slopes[node] = _Rule(node).slope(given)
        else:
            slopes[node] = None
    return cast(slopes[root] or 0, torch.float32)


class _Rule:
    """Builds a node's slope from those of its operands, of which None is zero."""

    def __init__(self, node: Node) -> None:
        self.node, self.dtype = node, torch.float32 if node.dtype in HALVES else node.dtype

    def op(self, name: str, *operands: Operand) -> Node:
        dtype = torch.bool if name in ("lt", "eq") else self.dtype
        return Node(name, dtype, tuple(cast(operand, self.dtype) for operand in operands))

    def where(self, condition: Node, chosen: Operand | None, other: Operand | None) -> Node:
        choices = cast(chosen or 0, self.dtype), cast(other or 0, self.dtype)
        return Node("where", self.dtype, (condition, *choices))

    def slope(self, given: list[Node | None]) -> Node | None:
        node, op, where = self.node, self.op, self.where
        if node.op == "where":
            return where(node.args[0], given[1], given[2])
        if node.op in ("minimum", "maximum"):
            (a, b), (da, db) = node.args, given
            share = 0.5 if node.value is None else node.value
            tied = op("add", op("mul", da or 0, share), op("mul", db or 0, 1 - share))
            first = op("lt", a, b) if node.op == "minimum" else op("lt", b, a)
            return where(op("eq", a, b), tied, where(first, da, db))
        total = None
        for i, slope in enumerate(given):
            if slope is not None and (term := self._term(i, slope)) is not None:
                total = term if total is None else op("add", total, term)
        return total

    def _term(self, i: int, slope: Node) -> Node | None:
        """Returns what operand i adds to the node's slope."""
        y, op, where = self.node, self.op, self.where
        a, b = y.args[0], y.args[min(1, len(y.args) - 1)]
        factor: Operand
        match y.op, i:
            case ("detach" | "floor_divide", _):
                return None
            case ("add" | "cast", _) | ("sub" | "remainder", 0) | ("fma", 2):
                return cast(slope, self.dtype)
            case ("div", 0) | ("log", 0):
                return op("div", slope, b)
            case ("div", 1):
                # A sigmoid's exponential overflows where the sigmoid is flat.
                term = op("mul", op("mul", y, -1), op("div", slope, b))
                return where(op("eq", op("abs", b), math.inf), 0, term)
            case ("sub", 1):
                factor = -1
            case ("remainder", 1):
                factor = op("mul", op("floor_divide", a, b), -1)
            case ("mul" | "fma", _):
                factor = y.args[1 - i]
            case ("pow", 0):
                factor = where(op("eq", b, 0), 0, op("mul", b, op("pow", a, op("sub", b, 1))))
            case ("pow", 1):
                factor = where(op("eq", y, 0), 0, op("mul", y, op("log", a)))
            case _:
                factor = self._of_function(a)
        if slope.op == "constant" and slope.value == 1:
            return cast(factor, self.dtype)
        return op("mul", factor, slope)

    def _of_function(self, x: Node) -> Node:
        y, op = self.node, self.op
        match y.op:
            case "exp":
                return y
            case "exp2":
                return op("mul", y, math.log(2))
            case "log2":
                return op("div", 1 / math.log(2), x)
            case "log1p":
                return op("div", 1, op("add", x, 1))
            case "sqrt":
                return op("div", 0.5, y)
            case "sin":
                return op("cos", x)
            case "cos":
                return op("mul", op("sin", x), -1)
            case "tanh":
                return op("sub", 1, op("mul", y, y))
        assert y.op == "abs", y.op
        return op("sub", op("lt", 0, x), op("lt", x, 0))
