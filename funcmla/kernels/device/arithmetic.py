"""PyTorch's meaning of the operations that Triton lacks or defines otherwise, for traced mods."""

import triton
import triton.language as tl

from funcmla.kernels.device.requests import clamp

__all__ = [
    "div",
    "floor_divide",
    "left_shift",
    "log1p",
    "offset",
    "power",
    "quick_tanh",
    "read",
    "remainder",
    "right_shift",
    "tanh",
    "truncate",
    "unfused",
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
def unfused(x):
    """Returns `x`, in a form that a GPU cannot fuse into a sum before it is rounded."""
    return tl.where(x == 0, x, x + 0.0)


@triton.jit
def truncate(x, TYPE: tl.constexpr):
    """Returns a float as an integer. One that does not fit gives the least, as on an x86 CPU."""
    LIMIT: tl.constexpr = 2.0 ** (TYPE.primitive_bitwidth - 1)
    return tl.where(tl.abs(x) < LIMIT, x, -LIMIT).to(TYPE)


@triton.jit
def _leftover(a, b):
    """Returns the remainder with the dividend's sign, and whether the divisor's sign differs."""
    if a.dtype == tl.float32:
        # A GPU's own goes through a quotient, which in float32 may round to the next integer.
        left = (a.to(tl.float64) % b.to(tl.float64)).to(tl.float32)
    else:
        left = a % b
    return left, (left != 0) & ((left < 0) != (b < 0))


@triton.jit
def remainder(a, b):
    """Returns the remainder of `a / b`, with the divisor's sign."""
    left, opposed = _leftover(a, b)
    return tl.where(opposed, left + b, left)


@triton.jit
def floor_divide(a, b):
    if a.dtype.is_floating():
        left, opposed = _leftover(a, b)
        nearly = div(a - left, b) - opposed.to(a.dtype)
        below, ratio = tl.floor(nearly), div(a, b)
        whole = below + (nearly - below > 0.5).to(a.dtype)
        return tl.where(b == 0, ratio, tl.where(nearly == 0, ratio * 0.0, whole))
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
def log1p(x):
    # The quotient makes up for the rounding of the sum.
    near = 1 + x
    return tl.where((near == 1) | (x == float("inf")), x, tl.log(near) * (x / (near - 1)))


@triton.jit
def power(x, y):
    """Returns `x ** y`, with the signs and the special values of C's `pow`."""
    size = tl.exp2(y * tl.log2(tl.abs(x)))
    if x.dtype == tl.float64:
        # There is nothing wider to compute in, and a power such as 10 ** 3 must come out whole.
        whole = tl.floor(size + 0.5)
        size = tl.where(tl.abs(size - whole) < size * 2.0**-47, whole, size)
    size = tl.where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, size)
    odd = y - 2 * tl.floor(y * 0.5) == 1
    signed = tl.where(odd & ((x < 0) | (1 / x < 0)), size * -1.0, size)
    return tl.where((x < 0) & (x > -float("inf")) & (tl.floor(y) != y), float("nan"), signed)


@triton.jit
def tanh(x):
    # Near 0 the exponential's error is not small beside x, and a soft cap would magnify it.
    square, grown = x * x, tl.exp(2 * x)
    if x.dtype == tl.float64:
        # The logarithm has the same error, so the two cancel.
        gain = (grown - 1) * (2 * x / tl.log(grown))
        small = tl.where(grown == 1, x, gain / (gain + 2))
    else:
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        small = x + x * square * series
    return tl.where(square < 1 / 16, small, 1 - 2 / (grown + 1))


@triton.jit
def quick_tanh(x):
    """Returns tanh by the hardware's approximate instruction, which only NVIDIA has."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
