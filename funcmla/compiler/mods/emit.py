"""Triton source that computes a graph as PyTorch would.

It runs in Triton and in Gluon kernels, so it creates no tensor that would need a layout.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from funcmla.compiler.mods.extents import Extent, fits, of_dtype, unwrapped
from funcmla.compiler.mods.graph import HALVES, INTEGERS, SCORE, Node, in_order

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
# A GPU only approximates these in float32. The first are Triton's, and the rest are `arithmetic`'s.
_FUNCTIONS = {op: f"tl.{op}" for op in ("exp", "exp2", "log", "log2", "sin", "cos", "fma")}
_FUNCTIONS |= {"tanh": "tanh", "log1p": "log1p", "pow": "power"}
# The last bit of an operand can change these by much more than a last bit.
_SENSITIVE = "floor_divide", "remainder", "sin", "cos"


class Value(NamedTuple):
    name: str
    type: str  # that the kernel holds it in: int1, int32, int64, float32 or float64
    extent: Extent | None  # None for a float
    rough: bool  # it depends on the score, whose last bits differ between kernels anyway

    def as_type(self, type: str) -> str:
        return self.name if type == self.type else f"{self.name}.to(tl.{type})"


class Writer:
    """Collects statements. `quick_tanh` allows NVIDIA's instruction, for rough values."""

    def __init__(self, nvidia: bool = False, quick_tanh: bool = False) -> None:
        self.load, self.quick_tanh = "read" if nvidia else "tl.load", nvidia and quick_tanh
        self.lines = ["zero = request * 0"]
        self._values: dict[Node, Value] = {}
        self._seen: set[Node] = set()
        self._decisive: set[Node] = set()
        self._names: dict[str, str] = {}

    def let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def function(self, parameters: str, result: str) -> str:
        return "\n    ".join([f"def mod({parameters}):", *self.lines, f"return {result}\n"])

    def value(self, root: Node) -> Value:
        self._decisive |= _decisive(root)
        for node in in_order(root, self._seen):
            self._values[node] = self._write(node, [self._values[arg] for arg in node.args])
        return self._values[root]

    def _write(self, node: Node, args: list[Value]) -> Value:
        rough, dtype = node is SCORE or any(arg.rough for arg in args), _spelled(node.dtype)
        if node.dtype.is_floating_point:
            type = "float64" if node.dtype == torch.float64 else "float32"
            text = self._compute(node, args, type, rough)
            if dtype != type and node.op not in ("constant", "load"):
                text = f"unfused(({text}).to(tl.{dtype}).to(tl.{type}))"
            return Value(self.let(text), type, None, rough)
        if node.dtype == torch.bool:
            common = max([arg.type for arg in args], default="int1", key=_bits)
            return Value(self.let(self._compute(node, args, common, rough)), "int1", (0, 1), rough)
        extent = unwrapped(node, [arg.extent for arg in args])
        if node.op == "cast" and args[0].extent is None:
            # A CPU converts a float to one of these two, and then drops the high bits.
            through = torch.int64 if node.dtype in (torch.int64, torch.uint8) else torch.int32
            text, extent = f"truncate({args[0].name}, tl.{_spelled(through)})", of_dtype(through)
        else:
            operands = [] if node.op == "load" else [arg.extent for arg in args if arg.extent]
            text = self._compute(node, args, _holding(extent, *operands), rough)
        if not fits(extent, node.dtype):
            text, extent = f"({text}).to(tl.{dtype})", of_dtype(node.dtype)
        return Value(
            self.let(f"({text}).to(tl.{_holding(extent)})"), _holding(extent), extent, rough
        )

    def _compute(self, node: Node, args: list[Value], type: str, rough: bool) -> str:
        """Returns the source of the node's expression, with its operands as `type`."""
        op, names = node.op, [arg.as_type(type) for arg in args]
        if (factor := _factor(node, rough)) is not None:
            if node.args[0] is SCORE:
                return f"product * (scale * {_literal(factor)})"
            return f"{names[0]} * {_literal(factor)}"
        if op in ("add", "sub") and node.dtype.is_floating_point and not rough:
            names = [
                f"unfused({name})" if arg.op in ("mul", "div") else name
                for arg, name in zip(node.args, names, strict=True)
            ]
        if op in _FUNCTIONS and node in self._decisive and not rough:
            # A result in float64, once rounded, is the nearest float32.
            wide = ", ".join(arg.as_type("float64") for arg in args)
            return f"{_FUNCTIONS[op]}({wide}).to(tl.{type})"
        if op in _OPERATORS:
            return f" {_OPERATORS[op]} ".join(names)
        match op:
            case "input":
                return "product * scale" if node is SCORE else str(node.value)
            case "constant" if node.dtype == torch.bool:
                return "zero == 0" if node.value else "zero != 0"
            case "constant" if repr(node.value) == "-0.0":
                return f"zero.to(tl.{type}) * -1.0"
            case "constant":
                return f"zero.to(tl.{type}) + {_literal(node.value)}"
            case "load":
                return _load(self.load, node, args, type)
            case "cast" | "detach":
                return f"{names[0]} != 0" if node.dtype == torch.bool else names[0]
            case "where":
                return f"tl.where({args[0].name}, {names[1]}, {names[2]})"
            case "not":
                return f"{names[0]} ^ (zero == 0)" if type == "int1" else f"-1 - {names[0]}"
            case "minimum" | "maximum" if node.dtype.is_floating_point:
                return f"tl.{op}({names[0]}, {names[1]}, tl.PropagateNan.ALL)"
            case "sqrt" if type == "float32" and not rough:
                return f"tl.sqrt_rn({names[0]})"
            case "abs" | "sqrt" | "minimum" | "maximum":
                return f"tl.{op}({', '.join(names)})"
            case "tanh" if rough and self.quick_tanh and type == "float32":
                return f"quick_tanh({names[0]})"
            case "div" if rough:
                return " / ".join(names)
            case "floor_divide" | "remainder" if all(_is_natural(arg) for arg in args):
                return (" % " if op == "remainder" else " // ").join(names)
        return f"{_FUNCTIONS.get(op, op)}({', '.join(names)})"


def _decisive(root: Node) -> set[Node]:
    """Returns the nodes whose last bit may decide something, such as a comparison or a cast."""
    found: set[Node] = set()
    for node in reversed([*in_order(root, set())]):
        if node.dtype in HALVES or not node.dtype.is_floating_point:
            found.add(node)
        if node in found or node.op in _SENSITIVE:
            found.update(node.args)
    return found


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bits(type: str) -> int:
    return int(type.lstrip("intfloa"))


def _holding(*extents: Extent) -> str:
    return "int32" if all(fits(extent, torch.int32) for extent in extents) else "int64"


def _is_natural(value: Value) -> bool:
    return value.extent is not None and value.extent[0] >= 0


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _factor(node: Node, rough: bool) -> float | None:
    """Returns the number by which a node multiplies its first operand, or None if it does more."""
    if node.op not in ("mul", "div") or node.dtype != torch.float32:
        return None
    if node.args[1].op != "constant" or not 2**-60 < abs(number := node.args[1].value) < 2**60:
        return None
    if node.op == "mul":
        return float(number)
    return 1 / number if rough or abs(math.frexp(number)[0]) == 0.5 else None


def _load(function: str, node: Node, indices: list[Value], type: str) -> str:
    tensor = f"tensors[{node.value}]"
    offsets = [
        f"offset({tensor}, {axis}, {index.name}, {not _is_natural(index)})"
        for axis, index in enumerate(indices)
    ]
    loaded = f"{function}({' + '.join([f'{tensor}.base', *offsets])})"
    if node.dtype == torch.bool:
        return f"{loaded}.to(tl.int32) != 0"
    return loaded if node.dtype in INTEGERS else f"{loaded}.to(tl.{type})"


def split_cap(score: Node) -> tuple[Node, float]:
    """Returns `(tanh(x), cap)` for a score of `cap * tanh(x)`, or else `(score, 0)`.

    Softmax applies a cap at no cost.
    """
    if score.op == "mul":
        for bounded, cap in (score.args, score.args[::-1]):
            if bounded.op == "tanh" and cap.op == "constant" and 2**-20 < cap.value < 2**12:
                return bounded, cap.value
    return score, 0.0


@lru_cache(1024)
def source(root: Node, scores: bool, nvidia: bool, quick_tanh: bool) -> str:
    """Returns the Triton source of a function that computes the graph `root`.

    It takes the captured `tensors` and then the mod's own arguments, with indices as int32. A score
    comes as `product` and `scale`, so that a constant can join the scale.
    """
    writer = Writer(nvidia, quick_tanh)
    result = writer.value(root).name
    score = "product, scale, " * scores
    return writer.function(f"tensors, {score}request, head, q_pos, k_pos", result)
