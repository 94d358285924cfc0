"""The online softmax, in fewer instructions for each score than `device/softmax.py` takes.

A weight is `2^(score * factor - peak)`, fused, where `peak` is `top * factor` rounded. The rounding
error multiplies all of a row's weights alike, so `settled` takes it out once, at the end. Until
then each thread keeps its own part of a row's total, which spares every step its shuffles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.device.mods import remaining_scale
from funcmla.kernels.device.softmax import FLOOR, LN_2, base_two
from funcmla.kernels.hopper.layouts import accumulator, each_row

# Up to here that error is at most 8, so the largest weight fits either 16-bit type.
MOST_PEAK = gl.constexpr(2.0**28)
PARTS = gl.constexpr(8)  # of a total: two in each of a row's four threads


@gluon.jit
def _exact_factor(scale):
    """Returns a power of two, which overflows no score that the scale would not."""
    power = scale.to(gl.uint32, bitcast=True) & (255 << 23)
    return gl.maximum(power.to(gl.float32, bitcast=True), 1.0)


@gluon.jit
def _factor(scale, top):
    """Returns each row's factor from scores to exponents of two.

    Past `MOST_PEAK`, even the next float32 below `top` has next to no weight. So the factor need
    not be the true one, and can be one that leaves no rounding error.
    """
    factor = base_two(scale)
    return gl.where(gl.abs(top) * factor <= MOST_PEAK, factor, _exact_factor(scale))


@gluon.jit
def _peak(top, factor):
    """Returns the rounded product. A plain one could be fused into a later subtraction."""
    return gl.fma(top, factor, gl.zeros_like(top))


@gluon.jit
def _in_parts(x, COUNT: gl.constexpr):
    """Returns the rows as [64, n, COUNT], whose middle axis lies within a thread."""
    return x.reshape([64, x.shape[1] // COUNT, COUNT])


@gluon.jit
def _like(other, x):
    return gl.convert_layout(x, other.type.layout, assert_trivial=True)


@gluon.jit
def no_keys(scale, layout: gl.constexpr, MODS: gl.constexpr):
    """Returns the first state, for scores of that layout."""
    least = FLOOR / _exact_factor(remaining_scale(scale, MODS))
    top = gl.zeros([64], gl.float32, each_row(layout)) + least
    return top, gl.zeros([64, PARTS], gl.float32, accumulator(PARTS))


@gluon.jit
def weigh(scores, scale, top, total, MODS: gl.constexpr):
    """Does what `device.mods.weigh` does, but the last state must go through `settled`."""
    # Four short chains of maxima end sooner than one long one.
    new_top = gl.maximum(top, _like(top, gl.max(gl.max(_in_parts(scores, 16), 1), 1)))
    factor = _factor(remaining_scale(scale, MODS), new_top)
    peak = _peak(new_top, factor)
    weights = gl.exp2(scores * factor[:, None] - peak[:, None])
    shrink = gl.exp2(_peak(top, factor) - peak)
    kept = total * gl.convert_layout(shrink, each_row(total.type.layout), True)[:, None]
    return weights, shrink, new_top, kept + _like(total, gl.sum(_in_parts(weights, PARTS), 1))


@gluon.jit
def _log2(x):
    """Returns it to about two ulps in one instruction, where `gl.log2` takes some twenty."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def settled(scale, top, total, dtype: gl.constexpr, MODS: gl.constexpr):
    """Returns what `softmax_end` does, and the true total. The sums took the weights as `dtype`.

    The largest weight counts in the total as it did in the sums, so one key gives its own value.
    """
    scale, total = remaining_scale(scale, MODS), _like(top, gl.sum(total, 1))
    factor = _factor(scale, top)
    largest = gl.exp2(gl.fma(top, factor, -_peak(top, factor)))
    total /= largest
    norm = gl.where(total == 0, 0.0, 1 / (total * largest.to(dtype).to(gl.float32)))
    return norm, gl.fma(_log2(total), LN_2, top * scale), total
