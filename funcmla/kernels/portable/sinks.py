"""Adding a sink to each head's finished state."""

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import view
from funcmla.kernels.device.rows import load_rows, offsets, store_rows
from funcmla.kernels.device.softmax import merge_pair
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.tiles import padded


@triton.jit
def add_sinks(
    given, given_lse, lse_strides, logits, out, lse, rows, heads,
    VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head, live = row // heads, row % heads, row < rows
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = load_rows(given, offsets(given, token, head), live, columns, VALUE).to(tl.float32)
    before = tl.load(given_lse + token * lse_strides[0] + head * lse_strides[1], live, 0.0)
    logit = tl.load(logits + head).to(tl.float32)
    values, after = merge_pair(values, before, tl.zeros_like(values), logit)
    # A merge takes +inf for an empty state, but such a sink takes all the weight.
    drained = logit == float("inf")
    store_rows(out.base, row, live, columns, tl.where(drained[:, None], 0.0, values), VALUE)
    tl.store(lse + row, tl.where(drained, logit, after), live & (tl.program_id(1) == 0))


def with_sinks(
    launch: Launcher, state: tuple[Tensor, Tensor], logits: Tensor
) -> tuple[Tensor, Tensor]:
    (tokens, heads, value), (out, lse) = state[0].shape, (x.new_empty(x.shape) for x in state)
    columns = min(padded(max(value, 1)), 512)
    rows = 2048 // columns
    arguments = {
        "given": view(state[0]),
        "given_lse": state[1],
        "lse_strides": state[1].stride(),
        "logits": logits.contiguous(),
        "out": view(out),
        "lse": lse,
        "rows": tokens * heads,
        "heads": heads,
        "VALUE": value,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    grid = -(-tokens * heads // rows), -(-max(value, 1) // columns)
    launch(Launch(add_sinks, grid, arguments, {"num_warps": 4, "num_stages": 1}))
    return out, lse
