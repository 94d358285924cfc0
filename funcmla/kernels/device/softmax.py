"""Online softmax. A row's running state is (top, total): its sum of weights is total × 2^top."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# `top` starts here and not at -inf, so a row that sees no key never computes inf - inf.
FLOOR = tl.constexpr(-3e38)


@triton.jit
def softmax_step(scores, scale, top, total):
    """Takes a [rows, keys] tile of float32 scores, -inf where hidden, not yet times `scale` > 0.

    Returns the tile's weights, the factor by which earlier sums shrink, and the new state.
    """
    return base_two_step(scores, scale * LOG2_E, top, total)


@triton.jit
def base_two_step(scores, scale, top, total):
    """Does `softmax_step` with a `scale` that turns the scores into exponents of two."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    return weights, shrink, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit
def softmax_end(top, total):
    """Returns the factor that normalises a row's sums, and its natural LSE: 0 and -inf if empty."""
    return tl.where(total == 0, 0.0, 1 / total), (top + tl.log2(total)) * LN_2


@triton.jit
def merge_pair(out_a, lse_a, out_b, lse_b):
    """Merges two float32 states, [rows, width] and [rows]. An infinite LSE means empty."""
    empty_a, empty_b = tl.abs(lse_a) == float("inf"), tl.abs(lse_b) == float("inf")
    lse_a, lse_b = tl.where(empty_a, -float("inf"), lse_a), tl.where(empty_b, -float("inf"), lse_b)
    top = tl.maximum(tl.maximum(lse_a, lse_b), FLOOR)
    share_a, share_b = tl.exp(lse_a - top), tl.exp(lse_b - top)
    total = share_a + share_b
    norm = tl.where(total == 0, 0.0, 1 / total)
    out = tl.where(empty_a[:, None], 0.0, out_a) * (share_a * norm)[:, None]
    out += tl.where(empty_b[:, None], 0.0, out_b) * (share_b * norm)[:, None]
    return out, top + tl.log(total)
