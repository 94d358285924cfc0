"""Preparing the result's gradient for the backward kernels, with two numbers for each query."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import dense, view
from funcmla.kernels.device.rows import load_rows, offsets, store_rows
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.tiles import padded


@triton.jit
def row_sums(
    sums, cleaned, out, d_out, lse, d_lse, tokens, heads,
    VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) // heads * ROWS + tl.arange(0, ROWS)
    head, live, columns = tl.program_id(0) % heads, token < tokens, tl.arange(0, COLUMNS)
    result = load_rows(out, offsets(out, token, head), live, columns, VALUE).to(tl.float32)
    row = token.to(tl.int64) * heads + head
    row_lse = tl.load(lse + row, live)
    empty, at = row_lse == -float("inf"), sums + 2 * (head.to(tl.int64) * tokens + token)
    given = load_rows(d_out, offsets(d_out, token, head), live & ~empty, columns, VALUE)
    # `delta` must be of the rounded values, which the weights' gradient will be of too.
    given = given.to(cleaned.base.dtype.element_ty)
    store_rows(cleaned.base, row, live, columns, given, VALUE)
    delta = tl.sum(result * given.to(tl.float32), 1) - tl.load(d_lse + row, live)
    tl.store(at, tl.where(empty, float("inf"), row_lse), live)
    tl.store(at + 1, tl.where(empty, 0.0, delta), live)


def sum_rows(
    launch: Launcher,
    state: tuple[Tensor, Tensor],
    gradient: tuple[Tensor, Tensor],
    cleaned: Tensor,
    empty: Callable[..., Tensor],
) -> Tensor:
    """Returns `[heads, tokens, 2]`: the LSE, and `delta`, which is `out · d_out - d_lse`.

    The contiguous `cleaned` receives `d_out`. An empty row gets zeros there, and +inf and 0, so
    that it adds nothing even if its gradients are NaN.
    """
    (out, lse), (d_out, d_lse) = state, gradient
    tokens, heads, value = out.shape
    sums, rows = (
        empty(heads, tokens, 2, dtype=torch.float32, device=out.device),
        max(4096 // padded(value), 1),
    )
    arguments = {
        "sums": sums,
        "cleaned": dense(cleaned),
        "out": view(out),
        "d_out": view(d_out),
        "lse": lse,
        "d_lse": d_lse,
        "tokens": tokens,
        "heads": heads,
        "VALUE": value,
        "ROWS": rows,
        "COLUMNS": padded(value),
    }
    launch(Launch(row_sums, (-(-tokens // rows) * heads, 1), arguments, {"num_warps": 4}))
    return sums
