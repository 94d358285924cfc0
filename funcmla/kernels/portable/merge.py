"""Merging states by their LSEs: with each other, or with sinks."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import view
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.rows import load_rows, offsets, store_rows
from funcmla.kernels.device.softmax import merge_pair
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import padded


@triton.jit
def merge_states(
    first, first_lse, first_lse_strides, rest, rest_lse, rest_lse_strides, count,
    out, lse, rows, heads,
    VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Merges one state with `count` more, stacked in `rest`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head, live = row // heads, row % heads, row < rows
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if EARLY:
        wait_for_previous_kernel()
    result = load_rows(first, offsets(first, token, head), live, columns, VALUE).to(tl.float32)
    at_lse = first_lse + token * first_lse_strides[0] + head * first_lse_strides[1]
    result_lse = tl.load(at_lse, live, -float("inf"))
    at = offsets(rest, token, head)
    at_lse = rest_lse + token * rest_lse_strides[1] + head * rest_lse_strides[2]
    # With no other state, merging an empty one still rewrites the first's empty rows.
    for _ in range(tl.maximum(count, 1)):
        other_lse = tl.load(at_lse, live & (count > 0), -float("inf"))
        values = load_rows(rest, at, other_lse != -float("inf"), columns, VALUE).to(tl.float32)
        result, result_lse = merge_pair(result, result_lse, values, other_lse)
        at, at_lse = at + rest.strides[0], at_lse + rest_lse_strides[0]
    store_rows(out.base, row, live, columns, result, VALUE)
    tl.store(lse + row, result_lse, live & (tl.program_id(1) == 0))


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


def _for_each_row(
    launch: Launcher,
    kernel: Any,
    arguments: dict[str, Any],
    like: Tensor,
    dtype: torch.dtype,
    empty: Callable[..., Tensor] = torch.empty,
) -> tuple[Tensor, Tensor]:
    """Returns the state that a kernel fills, whose `out` has the shape of `like`."""
    tokens, heads, value = like.shape
    out = empty(*like.shape, dtype=dtype, device=like.device)
    lse = empty(tokens, heads, dtype=torch.float32, device=like.device)
    columns = min(padded(max(value, 1)), 512)
    rows = 2048 // columns
    results = {"out": view(out), "lse": lse, "rows": tokens * heads, "heads": heads}
    tile = {"VALUE": value, "ROWS": rows, "COLUMNS": columns}
    grid = -(-tokens * heads // rows), -(-max(value, 1) // columns)
    early = {"launch_pdl": True} if arguments.get("EARLY") else {}
    options = {"num_warps": 4, "num_stages": 1, **early}
    launch(Launch(kernel, grid, arguments | results | tile, options))
    return out, lse


def merge(
    launch: Launcher,
    target: Target,
    first: tuple[Tensor, Tensor],
    rest: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    empty: Callable[..., Tensor] = torch.empty,
) -> tuple[Tensor, Tensor]:
    """Returns `first` merged with `rest`, which is one or more states stacked on a first axis.

    Any strides will do.
    """
    arguments = {
        "first": view(first[0]),
        "first_lse": first[1],
        "first_lse_strides": first[1].stride(),
        "rest": view(rest[0]),
        "rest_lse": rest[1],
        "rest_lse_strides": rest[1].stride(),
        "count": len(rest[0]),
        "EARLY": target.capability >= 90,
    }
    return _for_each_row(launch, merge_states, arguments, first[0], dtype, empty)


def with_sinks(
    launch: Launcher, state: tuple[Tensor, Tensor], logits: Tensor
) -> tuple[Tensor, Tensor]:
    arguments = {
        "given": view(state[0]),
        "given_lse": state[1],
        "lse_strides": state[1].stride(),
        "logits": logits.contiguous(),
    }
    return _for_each_row(launch, add_sinks, arguments, state[0], state[0].dtype)
