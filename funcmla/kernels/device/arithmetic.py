"""PyTorch's meaning of the operations that Triton lacks or defines otherwise, for traced mods."""

import triton
import triton.language as tl

from funcmla.kernels.device.requests import clamp

__all__ = [
    "div",
    "floor_divide",
    "left_shift",
    "offset",
    "quick_tanh",
    "read",
    "remainder",
    "right_shift",
    "tanh",
]


@triton.jit
def offset(tensor, AXIS: tl.constexpr, index, MAY_BE_NEGATIVE: tl.constexpr):
    """Returns the offset of `index` along one axis of a captured tensor.

    The index is clamped, since the elements past a tile's last query or key index the tensor too.
    """
    size = tensor.sizes[AXIS]
    if MAY_BE_NEGATIVE:
        index = tl.where(index < 0, index + size, index)
    return clamp(index, 0, size - 1).to(tl.int64) * tensor.strides[AXIS]


@triton.jit
def read(pointer):
    """Loads from `pointer` with inline PTX, so it works only on NVIDIA.

    Triton would stage a `tl.load` in shared memory, of which the tiles leave none.
    """
    kind: tl.constexpr = pointer.dtype.element_ty
    BITS: tl.constexpr = max(kind.primitive_bitwidth, 8)
    PTX: tl.constexpr = f"ld.global.nc.u{BITS} $0, [$1];"
    at = pointer.to(tl.int64)
    if BITS == 64:
        bits = tl.inline_asm_elementwise(PTX, "=l,l", [at], tl.int64, True, 1)
    elif BITS == 16:
        bits = tl.inline_asm_elementwise(PTX, "=h,l", [at], tl.int16, True, 1)
    else:
        bits = tl.inline_asm_elementwise(PTX, "=r,l", [at], tl.int32, True, 1)
    return bits.to(kind, bitcast=BITS > 8)


@triton.jit
def div(a, b):
    """Returns `a / b` correctly rounded, as a comparison may follow."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def remainder(a, b):
    """Returns the remainder of `a / b`, with the divisor's sign."""
    if a.dtype == tl.float32:
        # A GPU's own goes through a quotient, which in float32 may round to the next integer.
        truncated = (a.to(tl.float64) % b.to(tl.float64)).to(tl.float32)
    else:
        truncated = a % b
    return tl.where((truncated != 0) & ((truncated < 0) != (b < 0)), truncated + b, truncated)


@triton.jit
def floor_divide(a, b):
    if a.dtype.is_floating():
        return tl.floor((a - remainder(a, b)) / b + 0.5)
    else:
        return a // b - ((a % b != 0) & ((a < 0) != (b < 0))).to(a.dtype)


@triton.jit
def left_shift(a, b):
    LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b < 0) | (b > LAST), 0, a << (b & LAST))


@triton.jit
def right_shift(a, b):
    LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((b < 0) | (b > LAST), LAST, b)


@triton.jit
def tanh(x):
    # Near 0 the exponential's error is not small beside x, and a soft cap would magnify it.
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 1 / 16, x + x * square * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def quick_tanh(x):
    """Returns tanh by the hardware's approximate instruction, which only NVIDIA has."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
