"""The PyTorch functions that a mod may call. Any other, and any other argument, is refused."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch

from funcmla.compiler.mods import formulas
from funcmla.compiler.mods.formulas import binary, clamp, compare, example, filled, unary
from funcmla.compiler.mods.graph import Node, Unsupported, cast

Formula = Callable[..., Node]


def _named(formula: Formula, names: str) -> dict[str, Formula]:
    return dict.fromkeys(names.split(), formula)


def _constant(value: int) -> Formula:
    return lambda result, input, *_, size=(), **options: filled(result, input, value, **options)


_FORMULAS: dict[str, Formula] = {
    "add": partial(formulas.summed, 1),
    **_named(partial(formulas.summed, -1), "sub subtract"),
    **_named(partial(formulas.scaled, "mul"), "mul multiply"),
    **_named(formulas.divide, "div divide true_divide"),
    "truediv": formulas.slash,
    **_named(partial(formulas.scaled, "floor_divide"), "floordiv floor_divide"),
    **_named(partial(binary, "remainder"), "mod remainder"),
    "pow": formulas.power,
    "square": lambda dtype, input: formulas.power(dtype, input, 2),
    **_named(formulas.negative, "neg negative"),
    **_named(partial(unary, "abs"), "abs absolute"),
    **{op: partial(unary, op) for op in ("exp", "exp2", "log", "log2", "log1p")},
    **{op: partial(unary, op) for op in ("sqrt", "sin", "cos", "tanh")},
    "rsqrt": formulas.rsqrt,
    **_named(formulas.sigmoid, "sigmoid expit"),
    "relu": formulas.relu,
    **_named(partial(compare, "lt", False), "lt less"),
    **_named(partial(compare, "le", False), "le less_equal"),
    **_named(partial(compare, "lt", True), "gt greater"),
    **_named(partial(compare, "le", True), "ge greater_equal"),
    "eq": partial(compare, "eq", False),
    **_named(partial(compare, "ne", False), "ne not_equal"),
    **{
        name: partial(binary, op)
        for op in ("and", "or", "xor")
        for name in (op, f"bitwise_{op}", f"logical_{op}")
    },
    **_named(partial(unary, "not"), "invert bitwise_not logical_not"),
    **_named(partial(binary, "left_shift"), "lshift bitwise_left_shift"),
    **_named(partial(binary, "right_shift"), "rshift bitwise_right_shift"),
    **_named(partial(formulas.extreme, "minimum"), "min minimum"),
    **_named(partial(formulas.extreme, "maximum"), "max maximum"),
    **_named(clamp, "clamp clip"),
    "clamp_min": lambda dtype, input, min: clamp(dtype, input, min=min),
    "clamp_max": lambda dtype, input, max: clamp(dtype, input, max=max),
    "where": formulas.where,
    "masked_fill": lambda dtype, input, mask, value: formulas.where(dtype, mask, value, input),
    **_named(formulas.converted, "to type type_as pos positive clone"),
    "detach": formulas.detached,
    **_named(formulas.converted, "bool byte char short int long half bfloat16 float double"),
    **_named(_constant(0), "zeros_like new_zeros"),
    **_named(_constant(1), "ones_like new_ones"),
    "full_like": filled,
    "new_full": lambda result, input, size, *value, **rest: filled(result, input, *value, **rest),
}


class _Known(NamedTuple):
    name: str
    pure: Callable[..., Any]  # the function itself, or if that works in place, its twin


def _known() -> dict[Callable[..., Any], _Known]:
    """Returns the functions by identity, since another library's `exp` may mean anything."""
    found = {}
    for home in (operator, torch.Tensor, torch.nn.functional, torch.special, torch):
        for name in _FORMULAS:
            for spellings in ((f"__{name}__", f"__i{name}__"), (name, f"{name}_")):
                pure, in_place = (getattr(home, spelling, None) for spelling in spellings)
                if callable(pure):
                    found[pure] = _Known(name, pure)
                    found.setdefault(in_place or pure, found[pure])
    # This one takes the value before the condition.
    found[torch.Tensor.where] = _Known("where method", torch.Tensor.where)
    return found


_KNOWN = _known()
_FORMULAS["where method"] = lambda dtype, input, condition, other: formulas.where(
    dtype, condition, input, other
)


def check_known(function: Callable[..., Any]) -> None:
    if function not in _KNOWN:
        raise Unsupported(getattr(function, "__name__", repr(function)).strip("_"))


class Outcome(NamedTuple):
    """A result is a new tensor, or is the first argument, which may have been written."""

    node: Node
    kind: Literal["new", "same", "written"]


@lru_cache(4096, typed=True)
def apply(
    function: Callable[..., Any], default: torch.dtype, /, *args: Any, **kwargs: Any
) -> Outcome:
    """Returns the outcome of a call. Equal calls give the same node, at the cost of a lookup.

    PyTorch makes the call on examples. So it raises its own errors, shows whether the result shares
    the first argument's memory, and gives the dtype, which may depend on the `default`.
    """
    check_known(function)
    name, pure = _KNOWN[function]
    refusal = Unsupported(f"{name} with those arguments" + "".join(f", {x}=" for x in kwargs))
    try:
        inspect.signature(formula := _FORMULAS[name]).bind(default, *args, **kwargs)
    except TypeError:
        raise refusal from None

    def call(function: Callable[..., Any]) -> tuple[torch.Tensor, bool]:
        given = [*map(example, args)], {key: example(x) for key, x in kwargs.items()}
        result = function(*given[0], **given[1])
        if type(result) is not torch.Tensor or result.numel() != 1 or result.is_sparse:
            raise refusal
        first = given[0][0] if args else given[1].get("input")
        return result, isinstance(first, torch.Tensor) and result.is_set_to(first)

    result, shared = call(function)
    written = function is not pure or (shared and name == "relu")
    try:
        node = formula((call(pure)[0] if written else result).dtype, *args, **kwargs)
    except TypeError:
        raise refusal from None
    node, scalar = cast(node, result.dtype), not result.ndim
    node = node if node.scalar == scalar else replace(node, scalar=scalar)
    return Outcome(node, "written" if written and shared else "same" if shared else "new")
