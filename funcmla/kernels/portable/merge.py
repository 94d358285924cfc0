"""Merging states by their LSEs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import view
from funcmla.kernels.device.rows import load_rows, offsets, store_rows
from funcmla.kernels.device.softmax import merge_pair
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.tiles import padded


@triton.jit
def merge_states(
    first, first_lse, first_lse_strides, rest, rest_lse, rest_lse_strides, count,
    out, lse, rows, heads,
    VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Merges one state with `count` more, stacked in `rest`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head, live = row // heads, row % heads, row < rows
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    result = load_rows(first, offsets(first, token, head), live, columns, VALUE).to(tl.float32)
    at_lse = first_lse + token * first_lse_strides[0] + head * first_lse_strides[1]
    result_lse = tl.load(at_lse, live, -float("inf"))
    at = offsets(rest, token, head)
    at_lse = rest_lse + token * rest_lse_strides[1] + head * rest_lse_strides[2]
    # With no other state, merging an empty one still rewrites the first's empty rows.
    for _ in range(tl.maximum(count, 1)):
        values = load_rows(rest, at, live & (count > 0), columns, VALUE).to(tl.float32)
        other_lse = tl.load(at_lse, live & (count > 0), -float("inf"))
        result, result_lse = merge_pair(result, result_lse, values, other_lse)
        at, at_lse = at + rest.strides[0], at_lse + rest_lse_strides[0]
    store_rows(out.base, row, live, columns, result, VALUE)
    tl.store(lse + row, result_lse, live & (tl.program_id(1) == 0))


def merge(
    launch: Launcher, first: tuple[Tensor, Tensor], rest: tuple[Tensor, Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns `first` merged with `rest`, which is one or more states stacked on a first axis.

    Any strides will do.
    """
    tokens, heads, value = first[0].shape
    out, lse = first[0].new_empty(first[0].shape, dtype=dtype), first[1].new_empty(first[1].shape)
    columns = min(padded(max(value, 1)), 512)
    rows = 2048 // columns
    arguments = {
        "first": view(first[0]),
        "first_lse": first[1],
        "first_lse_strides": first[1].stride(),
        "rest": view(rest[0]),
        "rest_lse": rest[1],
        "rest_lse_strides": rest[1].stride(),
        "count": len(rest[0]),
        "out": view(out),
        "lse": lse,
        "rows": tokens * heads,
        "heads": heads,
        "VALUE": value,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    grid = -(-tokens * heads // rows), -(-max(value, 1) // columns)
    launch(Launch(merge_states, grid, arguments, {"num_warps": 4, "num_stages": 1}))
    return out, lse
