"""The online softmax step, in one instruction less for each score than `device/softmax.py` takes.

A weight is `2^(score * factor - peak)`, fused, where `peak` is `top * factor` rounded. The rounding
error multiplies all of a row's weights alike, so `settled` takes it out once, at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.mods import remaining_scale
from funcmla.kernels.device.softmax import base_two

# Up to here that error is at most 8, so the largest weight fits either 16-bit type.
MOST_PEAK = gl.constexpr(2.0**28)


@gluon.jit
def _factor(scale, top, MODS: gl.constexpr):
    """Returns each row's factor from scores to exponents of two.

    Past `MOST_PEAK`, even the next float32 below `top` has next to no weight. The power of two that
    brings `top` to 2^40 keeps that so, and has no rounding error.
    """
    factor = base_two(remaining_scale(scale, MODS))
    exponent = top.to(gl.uint32, bitcast=True) & (255 << 23)
    power = gl.minimum(((2 * 127 + 40) << 23) - exponent, 254 << 23).to(gl.float32, bitcast=True)
    return gl.where(gl.abs(top * factor) <= MOST_PEAK, factor, power)


@gluon.jit
def _peak(top, factor):
    """Returns the rounded product. A plain one could be fused into a later subtraction."""
    return gl.fma(top, factor, gl.zeros_like(top))


@gluon.jit
def weigh(scores, scale, top, total, MODS: gl.constexpr):
    """Does what `device.mods.weigh` does, but the last state must go through `settled`."""
    new_top = gl.maximum(top, gl.max(scores, 1))
    factor = _factor(scale, new_top, MODS)
    peak = _peak(new_top, factor)
    weights = gl.exp2(scores * factor[:, None] - peak[:, None])
    shrink = gl.exp2(_peak(top, factor) - peak)
    return weights, shrink, new_top, total * shrink + gl.sum(weights, 1)


@gluon.jit
def settled(scale, top, total, dtype: gl.constexpr, MODS: gl.constexpr):
    """Returns the state for `softmax_end`, given that the sums took the weights as `dtype`.

    The largest weight counts in the total as it did in the sums, so one key gives its own value.
    """
    factor = _factor(scale, top, MODS)
    largest = gl.exp2(gl.fma(top, factor, -_peak(top, factor)))
    as_summed = largest.to(dtype).to(gl.float32)
    return top * remaining_scale(scale, MODS) - gl.log(as_summed), total * (as_summed / largest)
