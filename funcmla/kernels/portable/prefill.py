"""Expanded attention over ragged, packed keys, with a state carried in and out."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import view
from funcmla.kernels.device.mods import (
    load_stencil,
    masked,
    prefill_rows,
    remaining_scale,
    rescored,
    stencil_bits,
    weigh,
)
from funcmla.kernels.device.prefill_work import (
    clear_tiles,
    ending,
    find_block,
    finish_rows,
    first_row,
    has_work,
    store_softmax,
)
from funcmla.kernels.device.requests import visible_keys
from funcmla.kernels.device.rows import load_rows, offsets, store_rows
from funcmla.kernels.device.softmax import FLOOR, softmax_end
from funcmla.kernels.prefill_call import Prefill, launch_parts
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import Tile, aligned, cheapest_split, padded, prefill_tile


@triton.jit
def _load_part(tensor, index, head, live, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    return load_rows(tensor, offsets(tensor, index, head), live, tl.arange(0, COLUMNS), WIDTH)


@triton.jit
def _attend_tiles(
    state, query, query_rope, tensors, requests, packed, block, token, start, stop, scale,
    CONTENT: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    MODS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    top, total, sums = state
    k_content, k_rope, value = tensors
    queries, limit = prefill_rows(block, token[:, None]), visible_keys(requests, block.sight, token)
    group, rope_group = block.head // packed.content_heads, block.head // packed.rope_heads
    for at in range(start, stop, KEYS):
        key = at + tl.arange(0, KEYS)
        # Masked loads would take more registers, so keys past the end repeat the last one.
        index = block.key_base + (tl.minimum(key, stop - 1) if MASKED else key)
        live = tl.full([KEYS], 1, tl.int1)
        scores = tl.zeros([sums.shape[0], KEYS], tl.float32)
        if CONTENT:
            keys = _load_part(k_content, index, group, live, CONTENT, query.shape[1])
            scores = tl.dot(query, keys.T, scores, input_precision="ieee")
        if ROPE:
            rope = _load_part(k_rope, index, rope_group, live, ROPE, query_rope.shape[1])
            scores = tl.dot(query_rope, rope.T, scores, input_precision="ieee")
        scores = rescored(requests, scores, scale, queries, key[None, :], MODS)
        if MASKED:
            if requests.stencil is None:
                scores = masked(requests, scores, queries, key[None, :], MODS)
            else:
                words = load_stencil(requests, token[:, None], at, KEYS)
                shown = stencil_bits(words, tl.arange(0, KEYS)[None, :]) != 0
                scores = tl.where(shown, scores, -float("inf"))
            scores = tl.where(key[None, :] < limit[:, None], scores, -float("inf"))
        weights, shrink, top, total = weigh(scores, scale, top, total, MODS)
        values = _load_part(value, index, group, live, VALUE, sums.shape[1])
        sums = tl.dot(
            weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee"
        )
    return top, total, sums


@triton.jit
def ragged_prefill(
    q_content, q_rope, k_content, k_rope, value, requests, packed, results, scale,
    CONTENT: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    CONTENT_COLUMNS: tl.constexpr, ROPE_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    block = find_block(requests, packed, tl.program_id(0), tl.arange(0, 128), ROWS, KEYS)
    if has_work(requests, block, results, tl.arange(0, ROWS)):
        token, live = block.first_token + tl.arange(0, ROWS), tl.arange(0, ROWS) < block.rows
        head, tensors = block.head, (k_content, k_rope, value)
        query = (
            _load_part(q_content, token, head, live, CONTENT, CONTENT_COLUMNS) if CONTENT else None
        )
        query_rope = _load_part(q_rope, token, head, live, ROPE, ROPE_COLUMNS) if ROPE else None
        state = (
            tl.full([ROWS], FLOOR, tl.float32),
            tl.zeros([ROWS], tl.float32),
            tl.zeros([ROWS, VALUE_COLUMNS], tl.float32),
        )
        first_clear, past_clear = clear_tiles(block, KEYS, MODS)
        if requests.spans is not None:
            state = _attend_tiles(
                state, query, query_rope, tensors, requests, packed, block, token,
                0, first_clear * KEYS, scale, CONTENT, ROPE, VALUE, KEYS, MODS, MASKED=True,
            )  # fmt: skip
        state = _attend_tiles(
            state, query, query_rope, tensors, requests, packed, block, token,
            first_clear * KEYS, past_clear * KEYS, scale, CONTENT, ROPE, VALUE, KEYS, MODS,
            MASKED=False,
        )  # fmt: skip
        top, total, sums = _attend_tiles(
            state, query, query_rope, tensors, requests, packed, block, token,
            past_clear * KEYS, block.seen_by_any, scale, CONTENT, ROPE, VALUE, KEYS, MODS,
            MASKED=True,
        )  # fmt: skip
        row = first_row(requests, block) + tl.arange(0, ROWS) * requests.heads
        columns = tl.arange(0, VALUE_COLUMNS)
        norm, row_lse = softmax_end(top * remaining_scale(scale, MODS), total)
        wide, resumes, stays_wide = ending(results, block)
        result, row_lse = finish_rows(
            sums, norm, row_lse, wide, results.lse, row, live, columns, resumes, VALUE
        )
        # Several warps may hold one row, and all must have read its carried LSE.
        tl.debug_barrier()
        store_softmax(results, block, row, live, row_lse, top, total)
        if stays_wide:
            store_rows(wide, row, live, columns, result, VALUE)
        else:
            store_rows(results.out.base, row, live, columns, result, VALUE)


def tile_for(
    target: Target, content: int, rope: int, value: int, itemsize: int, rows_aligned: bool = True
) -> Tile | None:
    key_width = sum(map(padded, cheapest_split(content, rope)))
    return prefill_tile(target, key_width, padded(value), itemsize, rows_aligned)


def refusal(call: Prefill) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Prefill) -> tuple[Tensor, Tensor]:
    content, rope = widths = cheapest_split(call.q_content.shape[2], call.q_rope.shape[2])
    if rope != call.q_rope.shape[2]:
        q, k = call.q_content.split(widths, -1), call.k_content.split(widths, -1)
        call = call._replace(q_content=q[0], q_rope=q[1], k_content=k[0], k_rope=k[1])
    rows_aligned = aligned(call.k_content, call.k_rope, call.value)
    tile = tile_for(target, content, rope, call.value.shape[2], call.value.itemsize, rows_aligned)
    assert tile is not None
    arguments = {
        "q_content": view(call.q_content),
        "q_rope": view(call.q_rope),
        "k_content": view(call.k_content),
        "k_rope": view(call.k_rope),
        "value": view(call.value),
        "CONTENT": content,
        "ROPE": rope,
        "CONTENT_COLUMNS": padded(content),
        "ROPE_COLUMNS": padded(rope),
        "VALUE_COLUMNS": padded(call.value.shape[2]),
        "ROWS": tile.rows,
        "KEYS": tile.keys,
    }

    def start(blocks: int, shared: dict[str, Any]) -> None:
        launch(Launch(ragged_prefill, (blocks, 1), arguments | shared, tile.options(target)))

    return launch_parts(launch, target, call, tile.rows, start)
