"""Each head's product with its own matrix, in one tile for any number of tokens.

cuBLAS picks its method by the number of tokens, and so would change a token's bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import view
from funcmla.kernels.device.rows import load_rows, offsets, pointers, within
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import projection_tile


@triton.jit
def project_heads(
    x, matrices, out, tokens,
    INNER: tl.constexpr, OUTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (OUTER + COLUMNS - 1) // COLUMNS
    head, token = tl.program_id(1), tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)
    columns, live = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS), token < tokens
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INNER, STEP):
        inner = first + tl.arange(0, STEP)
        values = load_rows(x, offsets(x, token, head), live, inner, INNER)
        block = load_rows(matrices, offsets(matrices, head, inner), inner < INNER, columns, OUTER)
        sums = tl.dot(values, block, sums, input_precision="ieee")
    at = pointers(out, offsets(out, token, head), columns)
    tl.store(at, sums.to(out.base.dtype.element_ty), within(live, columns, OUTER))


def project(launch: Launcher, target: Target, x: Tensor, matrices: Tensor, out: Tensor) -> None:
    (tokens, heads, inner), outer = x.shape, out.shape[2]
    tile = projection_tile(target, x.itemsize)
    arguments = {
        "x": view(x),
        "matrices": view(matrices),
        "out": view(out),
        "tokens": tokens,
        "INNER": inner,
        "OUTER": outer,
        "ROWS": tile.rows,
        "COLUMNS": tile.block,
        "STEP": tile.keys,
    }
    grid = -(-tokens // tile.rows) * -(-outer // tile.block), heads
    launch(Launch(project_heads, grid, arguments, tile.options(target)))
