"""Online softmax. A row's running state is (top, total): its sum of weights is total × e^top.

The maximum is subtracted from a score before anything multiplies it. So the largest weight is
exactly 1 and no finite score overflows. One fused `score * scale - top` would save an instruction,
but would leave the rounding error of `top` in the exponent, where it grows with the scores.
`hopper/softmax.py` fuses it, and corrects for that.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# `top` starts at the least float32 and not at -inf, so an empty row never computes inf - inf.
FLOOR = tl.constexpr(-(2 - 2**-23) * 2.0**127)


@triton.jit
def softmax_step(scores, scale, top, total):
    """Takes a [rows, keys] tile of float32 scores, -inf where hidden, not yet times `scale` > 0.

    Returns the tile's weights, the factor by which earlier sums shrink, and the new state.
    """
    return unscaled_step(rounded(scores * scale), 1.0, top, total)


@triton.jit
def rounded(scores):
    """Returns the scores, such that no product in them can be fused into a later subtraction."""
    return tl.minimum(scores, -FLOOR, tl.PropagateNan.ALL)


@triton.jit
def base_two(scale):
    """Returns the factor that turns differences of unscaled scores into exponents of two."""
    # A factor of 0 would turn a hidden key's -inf into NaN, and one of inf the top score's 0.
    return tl.minimum(tl.maximum(scale * LOG2_E, 2.0**-126), -FLOOR)


@triton.jit
def unscaled_step(scores, scale, top, total, LIFT: tl.constexpr = 0):
    """Does `softmax_step` with a `top` that, like the scores, is not yet times `scale`.

    A `total` of the scores' shape is left unsummed, which spares warps an exchange for each tile.
    The weights, and so the total, are multiplied by 2^LIFT.
    """
    factor, new_top = base_two(scale), tl.maximum(top, tl.max(scores, 1))
    exponents = (scores - new_top[:, None]) * factor
    weights = tl.exp2(exponents + LIFT if LIFT else exponents)
    shrink = tl.exp2((top - new_top) * factor)
    if len(total.shape) == 2:
        return weights, shrink, new_top, total * shrink[:, None] + weights
    else:
        return weights, shrink, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit
def softmax_end(top, total):
    """Returns the factor that normalises a row's sums, and its natural LSE: 0 and -inf if empty."""
    return tl.where(total == 0, 0.0, 1 / total), tl.fma(tl.log2(total), LN_2, top)


@triton.jit
def merge_pair(out_a, lse_a, out_b, lse_b):
    """Merges two float32 states, [rows, width] and [rows]. An infinite LSE means empty."""
    empty_a, empty_b = tl.abs(lse_a) == float("inf"), tl.abs(lse_b) == float("inf")
    lse_a, lse_b = tl.where(empty_a, -float("inf"), lse_a), tl.where(empty_b, -float("inf"), lse_b)
    top = tl.maximum(tl.maximum(lse_a, lse_b), FLOOR)
    share_a, share_b = tl.exp(lse_a - top), tl.exp(lse_b - top)
    total = share_a + share_b
    norm = tl.where(total == 0, 0.0, 1 / total)
    # Left to the compiler, either product could be fused, and so differ from row to row.
    out = tl.where(empty_a[:, None], 0.0, out_a) * (share_a * norm)[:, None]
    out = tl.fma(tl.where(empty_b[:, None], 0.0, out_b), (share_b * norm)[:, None], out)
    return out, top + tl.log(total)
