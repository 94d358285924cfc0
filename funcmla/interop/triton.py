"""funcmla's online softmax and merge, as `@triton.jit` functions to call from your own kernel.

Start each row with `top = FLOOR` and `total = 0`, in float32. Call `softmax_step` on each tile of
scores, and `softmax_end` after the last. Importing this module imports Triton.
"""

from funcmla.kernels.device.softmax import FLOOR, merge_pair, softmax_end, softmax_step

__all__ = ["FLOOR", "merge_pair", "softmax_end", "softmax_step"]
