"""Operations as nodes of the graph, with a rounding wherever PyTorch on a CPU has one.

Each function takes the result's dtype, and then the operation's own arguments by PyTorch's names.
"""

from dataclasses import replace
from typing import Any

import torch

from funcmla.compiler.mods.graph import HALVES, Node, Operand, Unsupported, cast, inputs_of

_ON_BOOLEANS = {"add": "or", "mul": "and", "minimum": "and", "maximum": "or"}


def example(value: Any) -> Any:
    """Returns a tensor that PyTorch promotes as it would the node. Anything else is unchanged."""
    if not isinstance(value, Node):
        return value
    return torch.ones(() if value.scalar else (1,), dtype=value.dtype, device="cpu")


def _plain(op: str, dtype: torch.dtype, *operands: Operand) -> Node:
    op = _ON_BOOLEANS.get(op, op) if dtype == torch.bool else op
    return Node(op, dtype, tuple(cast(operand, dtype) for operand in operands))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def unary(op: str, dtype: torch.dtype, input: Operand) -> Node:
    return _plain(op, dtype, input)


def binary(op: str, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    return _plain(op, dtype, input, other)


def extreme(op: str, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    if not isinstance(other, Node):
        raise Unsupported(f"{op[:3]} along a dimension")
    return _plain(op, dtype, input, other)


def negative(dtype: torch.dtype, input: Operand) -> Node:
    # Subtraction would give 0 for the negative of 0, and a division can tell that from -0.
    return (
        scaled("mul", dtype, input, -1) if dtype.is_floating_point else summed(-1, dtype, 0, input)
    )


def summed(
    sign: int, dtype: torch.dtype, input: Operand, other: Operand, *, alpha: float = 1
) -> Node:
    op = "add" if sign > 0 else "sub"
    if alpha == 1:
        return _plain(op, dtype, input, other)
    if isinstance(alpha, Node):
        raise Unsupported("a tensor as alpha")
    if dtype.is_floating_point:
        return _plain("fma", dtype, other, sign * alpha, input)
    return _plain(op, dtype, input, _plain("mul", dtype, other, alpha))


def scaled(op: str, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    """Returns a product or a quotient, for which a number on the right is not cut to 16 bits."""
    if dtype in HALVES and (not isinstance(other, Node) or other.scalar):
        return cast(_plain(op, torch.float32, cast(input, dtype), other), dtype)
    return _plain(op, dtype, input, other)


def divide(
    dtype: torch.dtype, input: Operand, other: Operand, *, rounding_mode: str | None = None
) -> Node:
    if rounding_mode not in (None, "floor"):
        raise Unsupported(f'div with rounding_mode="{rounding_mode}"')
    return scaled("floor_divide" if rounding_mode else "div", dtype, input, other)


def slash(dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    """Returns `input / other`. For a number on the left, PyTorch multiplies by a reciprocal."""
    if isinstance(input, Node):
        return divide(dtype, input, other)
    return scaled("mul", dtype, _plain("div", dtype, 1, other), input)


def rsqrt(dtype: torch.dtype, input: Operand) -> Node:
    root = _plain("sqrt", _wide(dtype), cast(input, dtype))
    return cast(_plain("div", root.dtype, 1, root), dtype)


def sigmoid(dtype: torch.dtype, input: Operand) -> Node:
    wide = _wide(dtype)
    odds = _plain("exp", wide, negative(wide, cast(input, dtype)))
    return cast(_plain("div", wide, 1, _plain("add", wide, odds, 1)), dtype)


def power(dtype: torch.dtype, input: Operand, exponent: Operand) -> Node:
    base = cast(input, dtype)
    if not dtype.is_floating_point:
        if not isinstance(exponent, Node):
            return _repeated(base, int(exponent))
        if input != 2:
            raise Unsupported("pow of an integer other than 2 to an integer tensor's power")
        return _plain("left_shift", dtype, 1, exponent)
    if isinstance(exponent, Node):
        return _plain("pow", dtype, base, exponent)
    # PyTorch has a formula of its own for each of a few exponents, though not in float16.
    if dtype != torch.float16:
        if abs(exponent) == 0.5:
            return _plain("sqrt", dtype, base) if exponent > 0 else rsqrt(dtype, base)
        if exponent in (-2, -1, 2, 3):
            return _repeated(base, int(exponent))
    if exponent % 1 or abs(exponent) > 64:
        return _plain("pow", dtype, base, exponent)
    wide = _wide(dtype) if "s" in inputs_of(base) else torch.float64
    return cast(_repeated(cast(base, wide), int(exponent)), dtype)


def _repeated(base: Node, exponent: int) -> Node:
    """Returns a whole power, by squaring."""
    dtype, result = base.dtype, cast(1, base.dtype)
    for bit in reversed(f"{abs(exponent):b}"):
        result = _plain("mul", dtype, result, base) if bit == "1" else result
        base = _plain("mul", dtype, base, base)
    return _plain("div", dtype, 1, result) if exponent < 0 else result


def compare(op: str, swap: bool, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    common = torch.result_type(example(input), example(other))
    operands = [cast(x, torch.int32 if common == torch.bool else common) for x in (input, other)]
    return Node(op, dtype, tuple(reversed(operands) if swap else operands))


def where(dtype: torch.dtype, condition: Node, input: Operand, other: Operand) -> Node:
    choices = cast(input, dtype), cast(other, dtype)
    return Node("where", dtype, (cast(condition, torch.bool), *choices))


def clamp(
    dtype: torch.dtype, input: Node, min: Operand | None = None, max: Operand | None = None
) -> Node:
    for op, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            input = replace(_plain(op, dtype, input, bound), value=_share_at(bound))
    return input


def _share_at(bound: Operand) -> float:
    """Returns how much of the gradient PyTorch gives to a value that is at a bound of `clamp`."""
    if torch.__version__ < "2.14":
        return 1.0
    return 0.5 if isinstance(bound, Node) else 0.0


def relu(dtype: torch.dtype, input: Node, inplace: bool = False) -> Node:
    return replace(_plain("maximum", dtype, input, 0), value=0.0)


def detached(dtype: torch.dtype, input: Node) -> Node:
    return _plain("detach", dtype, input) if dtype.is_floating_point else input


def converted(
    result: torch.dtype,
    input: Node,
    *targets: object,
    dtype: object = None,
    device: object = None,
    other: object = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: object = None,
) -> Node:
    """Returns `to` and its like. PyTorch has read the arguments, and only the dtype matters."""
    return cast(input, result)


def filled(
    result: torch.dtype,
    input: Node,
    fill_value: Operand,
    *,
    dtype: object = None,
    device: object = None,
    layout: object = None,
    memory_format: object = None,
    requires_grad: bool = False,
) -> Node:
    return cast(fill_value, result)
