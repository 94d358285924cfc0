"""The derivative of a score mod in its score, as a graph. At a corner it is PyTorch's choice.

It is taken in reverse, as autograd would, so that no step overflows where autograd's does not.
"""

import math
from functools import lru_cache

import torch

from funcmla.compiler.mods.graph import HALVES, SCORE, Node, Operand, cast, in_order, inputs_of


@lru_cache(1024)
def slope_of(root: Node) -> Node:
    gradients = {root: cast(1, root.dtype)}
    for node in reversed([*in_order(root, set())]):
        if node not in gradients or node.op in ("detach", "floor_divide"):
            continue
        for i, arg in enumerate(node.args):
            if arg.dtype.is_floating_point and "s" in inputs_of(arg):
                term = _Rule(node).passed(i, gradients[node])
                gradients[arg] = (
                    _Rule(arg).op("add", gradients[arg], term) if arg in gradients else term
                )
    return cast(gradients.get(SCORE, 0), torch.float32)


class _Rule:
    """Builds the gradients of a node's operands, in float32 or wider."""

    def __init__(self, node: Node) -> None:
        self.node, self.dtype = node, torch.float32 if node.dtype in HALVES else node.dtype

    def op(self, name: str, *operands: Operand) -> Node:
        dtype = torch.bool if name in ("lt", "eq") else self.dtype
        return Node(name, dtype, tuple(cast(operand, self.dtype) for operand in operands))

    def where(self, condition: Node, chosen: Operand, other: Operand) -> Node:
        choices = cast(chosen, self.dtype), cast(other, self.dtype)
        return Node("where", self.dtype, (condition, *choices))

    def passed(self, i: int, gradient: Node) -> Node:
        """Returns the gradient of operand i, given the node's."""
        node, op = self.node, self.op
        match node.op, i:
            case ("add" | "cast", _) | ("sub" | "remainder", 0) | ("fma", 2):
                return gradient
            case ("where", _):
                return self.where(node.args[0], *((gradient, 0) if i == 1 else (0, gradient)))
        product = op("mul", factor := self._factor(i), gradient)
        if _is_constant(gradient) or not isinstance(factor, Node) or _is_constant(factor):
            return product
        # A sigmoid's exponential overflows where the sigmoid is flat.
        return self.where(op("eq", gradient, 0), 0, product)

    def _factor(self, i: int) -> Operand:
        """Returns the node's derivative in operand i."""
        y, op, where = self.node, self.op, self.where
        a, b = y.args[0], y.args[min(1, len(y.args) - 1)]
        match y.op, i:
            case ("sub", 1):
                return -1
            case ("mul" | "fma", _):
                return y.args[1 - i]
            case ("div" | "log", 0):
                return op("div", 1, b)
            case ("div", 1):
                return op("mul", op("div", y, b), -1)
            case ("remainder", 1):
                return op("mul", op("floor_divide", a, b), -1)
            case ("pow", 0):
                return where(op("eq", b, 0), 0, op("mul", b, op("pow", a, op("sub", b, 1))))
            case ("pow", 1):
                return where(op("eq", y, 0), 0, op("mul", y, op("log", a)))
            case ("minimum" | "maximum", _):
                share = 0.5 if y.value is None else y.value
                return where(op("eq", a, b), 1 - share if i else share, op("eq", y, y.args[i]))
            case ("exp", _):
                return y
            case ("exp2", _):
                return op("mul", y, math.log(2))
            case ("log2", _):
                return op("div", 1 / math.log(2), a)
            case ("log1p", _):
                return op("div", 1, op("add", a, 1))
            case ("sqrt", _):
                return op("div", 0.5, y)
            case ("sin", _):
                return op("cos", a)
            case ("cos", _):
                return op("mul", op("sin", a), -1)
            case ("tanh", _):
                return op("sub", 1, op("mul", y, y))
        assert y.op == "abs", y.op
        return op("sub", op("lt", 0, a), op("lt", a, 0))


def _is_constant(node: Node) -> bool:
    """Returns whether it is the same for every score, and so cannot have overflowed with one."""
    return not inputs_of(node)
