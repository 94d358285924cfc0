"""The online softmax step, in one instruction less for each score than `device/softmax.py` takes.

A fused `score * factor - top * factor` leaves the rounding error of the second product in the
exponent. That is harmless while the product is small, so only a warp that holds a large one
branches aside to subtract first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.mods import remaining_scale
from funcmla.kernels.device.softmax import base_two

# Up to here the error is at most 2^-16, which leaves a largest weight of 1 in either 16-bit type.
SMALL = gl.constexpr(512.0)


@gluon.constexpr_function
def _subtraction(count):
    """Returns PTX whose operands are a thread's `count` results, its scores and their shifts.

    Of an accumulator's registers, the first and the third are in the thread's two rows.
    """
    copies = "".join(f"mov.f32 ${i}, ${count + i};" for i in range(count))
    differences = "".join(f"sub.rn.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"""{{
        .reg .pred any;
        setp.neu.f32 any, ${2 * count}, 0.0;
        setp.neu.or.f32 any, ${2 * count + 2}, 0.0, any;
        vote.sync.any.pred any, any, -1;
        {copies}
        @!any bra.uni DONE;
        {differences}
        DONE:
    }}"""


@gluon.constexpr_function
def _operands(count):
    return ",".join(["=f"] * count + ["f"] * (2 * count))


@gluon.jit
def _minus(scores, shift):
    """Returns an accumulator less each row's `shift`, at no cost to a warp whose shifts are 0."""
    COUNT: gl.constexpr = scores.shape[1] // 2
    inputs = [scores, shift[:, None]]
    return gl.inline_asm_elementwise(
        _subtraction(COUNT), _operands(COUNT), inputs, gl.float32, False, COUNT
    )


@gluon.jit
def weigh(scores, scale, top, total, MODS: gl.constexpr):
    """Does what `device.mods.weigh` does, for an accumulator of 64 rows."""
    factor, new_top = base_two(remaining_scale(scale, MODS)), gl.maximum(top, gl.max(scores, 1))
    product = new_top * factor
    is_small = gl.abs(product) <= SMALL
    scores = _minus(scores, gl.where(is_small, 0.0, new_top))
    weights = gl.exp2(scores * factor - gl.where(is_small, product, 0.0)[:, None])
    shrink = gl.exp2((top - new_top) * factor)
    return weights, shrink, new_top, total * shrink + gl.sum(weights, 1)
