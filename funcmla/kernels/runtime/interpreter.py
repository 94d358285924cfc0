"""Running kernels on CPU tensors, under `TRITON_INTERPRET=1`.

Triton's interpreter holds bfloat16 as integers, truncates when it narrows, keeps program ids in
globals, sums a product's rows unalike, and on 3.6 cannot loop under NumPy 2.4. Before 3.9 it also
rounds `fma` twice, and takes `CONSTANT - tensor` for a constant. For the length of a launch, this
mends all that.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl

_one_at_a_time = threading.Lock()

# The formats that NumPy lacks, with the integers that hold their bits.
_FORMATS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e4b8": (torch.float8_e4m3fnuz, torch.uint8),
}
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


def _fixes() -> list[tuple[Any, str, Any]]:
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    fixes: list[tuple[Any, str, Any]] = [
        (builder, "cast_impl", _exact_cast(builder.cast_impl)),
        (builder, "create_fp_to_fp", _exact_cast(builder.create_fp_to_fp)),
        (builder, "create_dot", _float32_dot(builder.create_dot)),
        (builder, "binary_op", _boolean_comparisons(builder.binary_op)),
        (tl.constexpr, "__rmod__", lambda self, other: other % self.value),
        (tl.constexpr, "__rlshift__", lambda self, other: other << self.value),
        (interpreter, "_patch_lang", _patch_once(interpreter._patch_lang)),
    ]
    if not hasattr(interpreter._interpreter, "fma_fp32"):  # it came with 3.9
        fixes.append((builder, "create_fma", _fused_fma))
        for name in map("__{}__".format, _OPERATORS.split()):
            fixes.append((tl.constexpr, name, _left_to_tensors(getattr(tl.constexpr, name))))
    return fixes


@cache
def _shortcuts() -> list[tuple[Any, str, Any]]:
    """Returns patches that speed the interpreter up and change no result.

    Types take most of an operation's time, and kernels have few, so most patches memoise them.
    """
    from triton.runtime import interpreter

    return [
        # Only debug mode reads the overflow checks.
        (interpreter.TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
        (interpreter, "_get_np_dtype", _once_per_type(interpreter._get_np_dtype)),
        (tl.block_type, "__init__", _remembered_block(tl.block_type.__init__)),
        (tl.tensor, "__init__", _remembered_tensor(tl.tensor.__init__)),
    ]


def run(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    # Kernels rely on infinities, and compute on lanes that they then discard.
    with _one_at_a_time, np.errstate(all="ignore"), ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "All-NaN slice")
        for fix in _fixes() + _shortcuts():
            stack.enter_context(mock.patch.object(*fix, create=True))
        kernel[grid](**arguments)


# CPython maps and unmaps memory whenever calls cross the end of a block of its stack, which can
# triple the interpreter's time. One large frame starts a block with room for the calls below it.
run.__code__ = run.__code__.replace(co_stacksize=70_000)


def _exact_cast(original: Callable[..., Any]) -> Callable[..., Any]:
    def cast(builder: Any, source: Any, target: Any, *rounding: Any) -> Any:
        before, after = _FORMATS.get(source.dtype.scalar.name), _FORMATS.get(target.scalar.name)
        if not (before or after):
            return original(builder, source, target, *rounding)
        values = torch.from_numpy(np.array(source.data))
        values = (values.view(before[0]) if before else values).float()
        if after:
            return type(source)(values.to(after[0]).view(after[1]).numpy(), target.scalar)
        return builder.cast_impl(type(source)(values.numpy(), tl.float32), target)

    return cast


def _float32_dot(original: Callable[..., Any]) -> Callable[..., Any]:
    def dot(builder: Any, a: Any, b: Any, sums: Any, *rest: Any) -> Any:
        a, b = (builder.cast_impl(operand, tl.float32) for operand in (a, b))
        # Given a whole tile, BLAS sums a row in an order that depends on its place there.
        rows, added = (type(x)(x.data[..., None, :], x.dtype) for x in (a, sums))
        by_row = original(builder, rows, type(b)(b.data[..., None, :, :], b.dtype), added, *rest)
        return type(by_row)(by_row.data[..., 0, :], by_row.dtype)

    return dot


def _boolean_comparisons(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `binary_op` mended to label a comparison's result as boolean.

    Triton labels it with its operands' dtype, which a broadcast then takes.
    """

    def operate(builder: Any, *arguments: Any) -> Any:
        result = original(builder, *arguments)
        return type(result)(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    return operate


def _fused_fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    a, b, c = np.broadcast_arrays(x.data, y.data, z.data)
    result = (a.astype(np.longdouble) * b + c).astype(c.dtype)
    if c.dtype == np.float64:  # no wider float holds the product
        for at in map(tuple, np.argwhere(np.isfinite(result))):
            if exact := Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at]):
                result[at] = exact
    return type(z)(result, z.dtype.scalar)


def _left_to_tensors(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a constant's operator, which leaves the work to a tensor on its right."""

    def operate(constant: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, tl.tensor) else original(constant, other)

    return operate


def _once_per_type(find: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns `find` memoised by a type's name, which spells the type in full.

    Block and pointer types cannot be hashed themselves.
    """
    known: dict[str, Any] = {}

    def remembered(dtype: Any) -> Any:
        if dtype.name not in known:
            known[dtype.name] = find(dtype)
        return known[dtype.name]

    return remembered


def _remembered_block(original: Callable[..., None]) -> Callable[..., None]:
    known: dict[Any, dict[str, Any]] = {}

    def init(block: Any, element_ty: Any, shape: Any) -> None:
        if (fields := known.get(key := (element_ty.name, *shape))) is None:
            original(block, element_ty, shape)
            fields = known[key] = vars(block)
        block.__dict__ = fields

    return init


def _remembered_tensor(original: Callable[..., None]) -> Callable[..., None]:
    known: dict[str, dict[str, Any]] = {}

    def init(tensor: Any, handle: Any, type: Any) -> None:
        if (fields := known.get(type.name)) is None:
            original(tensor, None, type)
            fields = known[type.name] = vars(tensor)
        tensor.__dict__ = fields | {"handle": handle}

    return init


def _patch_once(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `_patch_lang` that rewrites `tl` only at its first call.

    The interpreter would rewrite it at every device function call, which is most of its time.
    """
    scopes: list[Any] = []

    def patch(function: Any) -> Any:
        if not scopes:
            scopes.append(original(_sees_all_of_the_language))
            scopes[0].set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        return scopes[0]

    return patch


def _sees_all_of_the_language() -> None:
    """Does nothing: the interpreter patches the modules that it finds among this one's globals."""


_core = tl.core
