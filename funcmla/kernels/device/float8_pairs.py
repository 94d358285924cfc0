"""Float8 rows, read two columns at a time, as the float16 operands of a product.

Matrix units can transpose 16-bit values on their way from shared memory, but not bytes. So a tile
stays in int16 pairs until it is in a product's registers. Its even and its odd columns are then
widened, each for a product of its own.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.formats import E4M3FN

# What widens the pairs. The last two are PTX, and take only e4m3fn.
IN_TRITON = tl.constexpr(1)
WITHOUT_SUBNORMALS = tl.constexpr(2)  # for matrix units that flush them to zero, as gfx90a's do
BY_SHIFTS = tl.constexpr(3)
BY_HARDWARE = tl.constexpr(4)


@triton.jit
def unit(FORMAT: tl.constexpr, HOW: tl.constexpr):
    """Returns what the values from `widen` are still to be multiplied by."""
    return 2.0 ** (15 - FORMAT) if HOW == IN_TRITON or HOW == BY_SHIFTS else 1.0  # noqa: SIM109


@triton.jit
def _in_triton(
    pairs, ODD: tl.constexpr, FORMAT: tl.constexpr, HOW: tl.constexpr, KEEP_NAN: tl.constexpr
):
    # As float16 with its bias of 15, these bits are the value times 2^(FORMAT - 15).
    bits = ((pairs if ODD else pairs << 8) >> 1) & -0x4080
    if KEEP_NAN:
        if FORMAT == E4M3FN:
            bits |= (bits + 0x80) & 0x4000  # only NaN, the largest code, carries that far
        else:
            bits = tl.maximum(bits, bits - 1)  # only NaN, the least integer, wraps around
    half = bits.to(tl.float16, bitcast=True)
    return half * (1 << (15 - FORMAT)) if HOW == WITHOUT_SUBNORMALS else half


@triton.jit
def _in_ptx(pairs, ODD: tl.constexpr, HOW: tl.constexpr, KEEP_NAN: tl.constexpr):
    CONVERTING: tl.constexpr = (
        "prmt.b32 t, $1, 0, 0x3120; mov.b32 {even, odd}, t; cvt.rn.f16x2.e4m3x2 t, "
        + ("odd;" if ODD else "even;")
    )
    # As `_in_triton` does, to two pairs at once.
    SHIFTING: tl.constexpr = (
        ("prmt.b32 t, $1, 0, 0xB391;" if ODD else "prmt.b32 t, $1, 0, 0xA280;")
        + "shl.b32 t, t, 7; and.b32 t, t, 0xBF80BF80;"
        + ("add.u32 u, t, 0x800080; lop3.b32 t, u, 0x40004000, t, 0xEA;" if KEEP_NAN else "")
    )
    STEPS: tl.constexpr = CONVERTING if HOW == BY_HARDWARE else SHIFTING
    PTX: tl.constexpr = "{ .reg .b16 even, odd; .reg .b32 t, u; " + STEPS + " mov.b32 $0, t; }"
    return tl.inline_asm_elementwise(PTX, "=r,r", [pairs], tl.float16, True, 2)


@triton.jit
def widen(pairs, FORMAT: tl.constexpr, HOW: tl.constexpr, KEEP_NAN: tl.constexpr):
    """Returns the even and the odd columns. Without `KEEP_NAN`, a NaN may come out finite."""
    if HOW < BY_SHIFTS:
        even = _in_triton(pairs, False, FORMAT, HOW, KEEP_NAN)
        return even, _in_triton(pairs, True, FORMAT, HOW, KEEP_NAN)
    else:
        return _in_ptx(pairs, False, HOW, KEEP_NAN), _in_ptx(pairs, True, HOW, KEEP_NAN)


@triton.jit
def even_and_odd(values):
    """Returns a tensor's even and its odd columns."""
    if len(values.shape) == 2:
        return values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    else:
        return values.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2).split()
