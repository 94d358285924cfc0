"""The PyTorch operations that a mod may use, each as nodes of the graph."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from funcmla.compiler.mods.graph import Node, Operand, Unsupported, cast

# A builder takes the result's dtype, and then the operation's own arguments.
Builder = Callable[..., Node]
_ON_BOOLEANS = {"add": "or", "mul": "and", "minimum": "and", "maximum": "or"}


def _plain(op: str, dtype: torch.dtype, *operands: Operand) -> Node:
    op = _ON_BOOLEANS.get(op, op) if dtype == torch.bool else op
    return Node(op, dtype, tuple(cast(operand, dtype) for operand in operands))


def _unary(op: str, dtype: torch.dtype, input: Operand) -> Node:
    return _plain(op, dtype, input)


def _binary(op: str, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    return _plain(op, dtype, input, other)


def _extreme(op: str, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    if not isinstance(other, Node):
        raise Unsupported(f"{op[:3]} along a dimension")
    return _plain(op, dtype, input, other)


def _sum(op: str, dtype: torch.dtype, input: Operand, other: Operand, alpha: float = 1) -> Node:
    return _plain(op, dtype, input, other if alpha == 1 else _plain("mul", dtype, other, alpha))


def _divide(
    dtype: torch.dtype, input: Operand, other: Operand, rounding_mode: str | None = None
) -> Node:
    if rounding_mode == "trunc":
        raise Unsupported('div with rounding_mode="trunc"')
    return _plain("floor_divide" if rounding_mode else "div", dtype, input, other)


def _power(dtype: torch.dtype, input: Operand, exponent: Operand) -> Node:
    if isinstance(exponent, Node):
        if isinstance(input, Node) or input <= 0:
            raise Unsupported("pow of a tensor, or of a number below 1, to a tensor's power")
        if dtype.is_floating_point:
            return _exponential(dtype, exponent, math.log2(input))
        if input != 2:
            raise Unsupported(f"pow of the integer {input} to an integer tensor's power")
        return _plain("left_shift", dtype, 1, exponent)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    if exponent % 1:
        return _exponential(dtype, _plain("log2", wide, input), exponent)
    result, square = cast(1, wide), cast(input, wide)
    for bit in reversed(f"{abs(int(exponent)):b}"):
        result = _plain("mul", wide, result, square) if bit == "1" else result
        square = _plain("mul", wide, square, square)
    return cast(_plain("div", wide, 1, result) if exponent < 0 else result, dtype)


def _exponential(dtype: torch.dtype, exponent: Node, factor: float) -> Node:
    wide = torch.promote_types(dtype, torch.float32)
    return cast(_plain("exp2", wide, _plain("mul", wide, exponent, factor)), dtype)


def _compare(op: str, swap: bool, dtype: torch.dtype, input: Operand, other: Operand) -> Node:
    common = torch.result_type(_example(input), _example(other))
    if common.is_floating_point:
        # Arithmetic keeps a Python number whole, but a comparison rounds it to the tensor's dtype.
        input, other = (
            x if isinstance(x, Node) else torch.tensor(x, dtype=common, device="cpu").item()
            for x in (input, other)
        )
    operands = [cast(x, torch.int32 if common == torch.bool else common) for x in (input, other)]
    return Node(op, dtype, tuple(reversed(operands) if swap else operands))


def _where(dtype: torch.dtype, condition: Node, input: Operand, other: Operand) -> Node:
    choices = cast(input, dtype), cast(other, dtype)
    return Node("where", dtype, (cast(condition, torch.bool), *choices))


def _clamp(
    dtype: torch.dtype, input: Node, min: Operand | None = None, max: Operand | None = None
) -> Node:
    raised = input if min is None else _plain("maximum", dtype, input, min)
    return raised if max is None else _plain("minimum", dtype, raised, max)


def _named(builder: Builder, names: str) -> dict[str, Builder]:
    return dict.fromkeys(names.split(), builder)


_BUILDERS: dict[str, Builder] = {
    "add": partial(_sum, "add"),
    **_named(partial(_sum, "sub"), "sub subtract"),
    **_named(partial(_binary, "mul"), "mul multiply"),
    **_named(_divide, "div divide truediv true_divide"),
    **_named(partial(_binary, "floor_divide"), "floordiv floor_divide"),
    **_named(partial(_binary, "remainder"), "mod remainder"),
    "pow": _power,
    "square": lambda dtype, input: _power(dtype, input, 2),
    **_named(lambda dtype, input: _plain("sub", dtype, 0, input), "neg negative"),
    **_named(partial(_unary, "abs"), "abs absolute"),
    **{op: partial(_unary, op) for op in ("exp", "exp2", "log", "log2", "tanh")},
    **_named(partial(_compare, "lt", False), "lt less"),
    **_named(partial(_compare, "le", False), "le less_equal"),
    **_named(partial(_compare, "lt", True), "gt greater"),
    **_named(partial(_compare, "le", True), "ge greater_equal"),
    "eq": partial(_compare, "eq", False),
    **_named(partial(_compare, "ne", False), "ne not_equal"),
    **{
        name: partial(_binary, op)
        for op in ("and", "or", "xor")
        for name in (op, f"bitwise_{op}", f"logical_{op}")
    },
    **_named(partial(_unary, "not"), "invert bitwise_not logical_not"),
    **_named(partial(_binary, "left_shift"), "lshift bitwise_left_shift"),
    **_named(partial(_binary, "right_shift"), "rshift bitwise_right_shift"),
    **_named(partial(_extreme, "minimum"), "min minimum"),
    **_named(partial(_extreme, "maximum"), "max maximum"),
    **_named(_clamp, "clamp clip"),
    "clamp_min": lambda dtype, input, min: _clamp(dtype, input, min=min),
    "clamp_max": lambda dtype, input, max: _clamp(dtype, input, max=max),
    "where": _where,
    "masked_fill": lambda dtype, input, mask, value: _where(dtype, mask, value, input),
    **_named(
        lambda dtype, input, *_: cast(input, dtype),
        "to bool byte char short int long half bfloat16 float double pos positive clone detach",
    ),
    **_named(lambda result, input, *_, **__: cast(0, result), "zeros_like new_zeros"),
    **_named(lambda result, input, *_, **__: cast(1, result), "ones_like new_ones"),
    "full_like": lambda result, input, fill_value, dtype=None: cast(fill_value, result),
    "new_full": lambda result, input, size, fill_value, dtype=None: cast(fill_value, result),
}


def name_of(function: Callable[..., Any]) -> str:
    """Returns the one name that `operator.and_`, `Tensor.__and__` and their like go by.

    Raises `Unsupported` if the operation is unknown.
    """
    name = getattr(function, "__name__", repr(function))
    name = name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name
    if name not in _BUILDERS:
        raise Unsupported(name)
    return name


def _example(value: Any) -> Any:
    if not isinstance(value, Node):
        return value
    return torch.ones(() if value.scalar else (1,), dtype=value.dtype, device="cpu")


@lru_cache(4096, typed=True)
def apply(function: Callable[..., Any], default: torch.dtype, /, *args: Any, **kwargs: Any) -> Node:
    """Returns the node for a call. PyTorch gives its dtype, which may depend on the `default`.

    Equal calls give the same node, so tracing a mod again costs a lookup for each operation.
    """
    name = name_of(function)
    try:
        inspect.signature(builder := _BUILDERS[name]).bind(default, *args, **kwargs)
    except TypeError:
        raise Unsupported(f"{name} with those arguments") from None
    result = function(*map(_example, args), **{key: _example(x) for key, x in kwargs.items()})
    if not isinstance(result, torch.Tensor) or result.numel() != 1:
        raise Unsupported(f"{name} with those arguments")
    node = builder(result.dtype, *args, **kwargs)
    return node if node.scalar == (not result.ndim) else replace(node, scalar=not result.ndim)
