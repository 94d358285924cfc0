"""Expanded attention over ragged, packed keys on Hopper: a loading warp and two groups of 64 rows.

Each group starts the next tile's scores and this tile's values together, and one group's softmax
runs beside the other's products. Queries and keys are held as blocks of 64 columns, so any width
fits; TMA fills a short block with zeros. Tiles are taken from the last, so those that need a mask
come first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from funcmla.kernels.device.prefill_work import find_block, finish_rows, has_work
from funcmla.kernels.device.requests import ceil_div, clamp, visible_keys
from funcmla.kernels.device.rows import store_rows
from funcmla.kernels.device.softmax import FLOOR, softmax_step
from funcmla.kernels.hopper.descriptors import describable, describe, load_tile
from funcmla.kernels.hopper.names import (
    TILE,
    accumulator,
    barriers,
    each_column,
    each_row,
    signal,
    wait_for,
    wait_until_free,
)
from funcmla.kernels.launch import Launch, Launcher
from funcmla.kernels.prefill_call import Prefill, programs, shared_arguments
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import padded

STAGES = gl.constexpr(2)


class Shared(NamedTuple):
    """`queries` has a run of blocks for each group, and `key_tiles` has one for each stage."""

    queries: Any
    queries_loaded: Any
    key_tiles: Any
    keys_loaded: Any
    keys_freed: Any
    value_tiles: Any
    values_loaded: Any
    values_freed: Any


@gluon.jit
def _load_blocks(ring, run, loaded, content, rope, heads, row, live, CONTENT: gl.constexpr):
    BLOCKS: gl.constexpr = ring.shape[0] // 2
    CONTENT_BLOCKS: gl.constexpr = (CONTENT + 63) // 64
    mbarrier.expect(loaded, BLOCKS * ring.shape[1] * 64 * 2)
    for i in gl.static_range(BLOCKS):
        into = ring.index(run * BLOCKS + i)
        if i < CONTENT_BLOCKS:
            load_tile(content, heads[0], row, live, i * 64, loaded, into)
        else:
            load_tile(rope, heads[1], row, live, (i - CONTENT_BLOCKS) * 64, loaded, into)


@gluon.jit
def _load(shared, k_content, k_rope, value, packed, block, tiles, CONTENT: gl.constexpr):
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    groups = block.head // packed.content_heads, block.head // packed.rope_heads
    # Values trail keys by a tile, which is the order in which their stages come free.
    for i in range(tiles + 1):
        at = (tiles - 1 - i) * KEYS
        if i < tiles:
            wait_until_free(shared.keys_freed, i)
            row, live = block.key_base + at, clamp(block.seen_by_any - at, 0, KEYS)
            stage, loaded = i % STAGES, shared.keys_loaded.index(i % STAGES)
            _load_blocks(
                shared.key_tiles, stage, loaded, k_content, k_rope, groups, row, live, CONTENT
            )
        if i > 0:
            wait_until_free(shared.values_freed, i - 1)
            row, live = block.key_base + at + KEYS, clamp(block.seen_by_any - at - KEYS, 0, KEYS)
            stage, loaded = (i - 1) % STAGES, shared.values_loaded.index((i - 1) % STAGES)
            mbarrier.expect(loaded, KEYS * shared.value_tiles.shape[2] * 2)
            load_tile(value, groups[0], row, live, 0, loaded, shared.value_tiles.index(stage))


@gluon.jit
def _queries(shared, GROUP: gl.constexpr):
    """A group's blocks. Two go to registers if the sums leave room: shared memory is the limit."""
    BLOCKS: gl.constexpr = shared.queries.shape[0] // 2
    operand: gl.constexpr = gl.DotOperandLayout(0, accumulator(shared.key_tiles.shape[1]), 2)
    wait_for(shared.queries_loaded, GROUP)
    blocks = ()
    for b in gl.static_range(BLOCKS):
        if b < 2 and shared.value_tiles.shape[2] <= 128:
            blocks += (shared.queries.index(GROUP * BLOCKS + b).load(operand),)
        else:
            blocks += (shared.queries.index(GROUP * BLOCKS + b),)
    return blocks


@gluon.jit
def _start_scores(shared, queries, i):
    BLOCKS: gl.constexpr = len(queries)
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    scores = gl.zeros([64, KEYS], gl.float32, accumulator(KEYS))
    wait_for(shared.keys_loaded, i)
    for b in gl.static_range(BLOCKS):
        keys = shared.key_tiles.index(i % STAGES * BLOCKS + b).permute((1, 0))
        scores = warpgroup_mma(queries[b], keys, scores, use_acc=b > 0, is_async=True)
    return scores


@gluon.jit
def _hide(scores, tile, limit):
    key = gl.arange(0, scores.shape[1], each_column(scores.type.layout))
    # Only bits 1 and 2 of a column depend on the thread. With those moved across, each comparison
    # is against a constant, and the columns take no registers.
    reach = (limit - tile * scores.shape[1])[:, None] - (key & 6)[None, :]
    return gl.where((key & -7)[None, :] < reach, scores, -float("inf"))


@gluon.jit
def _pack(weights, dtype: gl.constexpr):
    """Pairs of weights in 32 bits. Carried singly, they would be repacked at each step."""
    low, high = gl.split(weights.reshape([64, weights.shape[1] // 2, 2]))
    convert: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(convert, "=r,r,r", [low, high], gl.int32, True, 1)


@gluon.jit
def _as_operand(pairs, sums, dtype: gl.constexpr):
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    weights = halves.reshape([64, 2 * pairs.shape[1]]).to(dtype, bitcast=True)
    operand: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    return gl.convert_layout(weights, operand, assert_trivial=True)


@gluon.jit
def _per_row(vector, sums):
    return gl.convert_layout(vector, each_row(sums.type.layout), assert_trivial=True)


@gluon.jit
def _step(shared, queries, state, i, tiles, limit, scale, MASKED: gl.constexpr):
    """Scores tile i while the values of the tile before it are summed."""
    top, total, sums, pairs = state
    weights = _as_operand(pairs, sums, shared.value_tiles.dtype)
    scores = _start_scores(shared, queries, i)
    wait_for(shared.values_loaded, i - 1)
    summing = warpgroup_mma(
        weights, shared.value_tiles.index((i - 1) % STAGES), sums, is_async=True
    )
    scores = warpgroup_mma_wait(1, deps=[scores])
    signal(shared.keys_freed, i)
    if MASKED:
        scores = _hide(scores, tiles - 1 - i, limit)
    new_weights, shrink, top, total = softmax_step(scores, scale, top, total)
    sums, weights, new_weights = warpgroup_mma_wait(0, deps=[summing, weights, new_weights])
    signal(shared.values_freed, i - 1)
    pairs = _pack(new_weights, shared.value_tiles.dtype)
    return top, total, sums * _per_row(shrink, sums)[:, None], pairs


@gluon.jit
def _attend(
    shared, requests, block, tiles, results, scale, VALUE: gl.constexpr, GROUP: gl.constexpr
):
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    COLUMNS: gl.constexpr = shared.value_tiles.shape[2]
    rows: gl.constexpr = each_row(accumulator(KEYS))
    first = block.first_token + GROUP * 64
    limit = visible_keys(requests, block.sight, first + gl.arange(0, 64, rows))
    top, total = gl.full([64], FLOOR, gl.float32, rows), gl.zeros([64], gl.float32, rows)
    sums = gl.zeros([64, COLUMNS], gl.float32, accumulator(COLUMNS))

    queries = _queries(shared, GROUP)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(shared, queries, 0)])
    signal(shared.keys_freed, 0)
    weights, _, top, total = softmax_step(_hide(scores, tiles - 1, limit), scale, top, total)
    state = top, total, sums, _pack(weights, shared.value_tiles.dtype)
    masked = gl.maximum(tiles - block.seen_by_all // KEYS, 1)
    for i in range(1, masked):
        state = _step(shared, queries, state, i, tiles, limit, scale, MASKED=True)
    for i in range(masked, tiles):
        state = _step(shared, queries, state, i, tiles, limit, scale, MASKED=False)
    top, total, sums, pairs = state
    weights = _as_operand(pairs, sums, shared.value_tiles.dtype)
    wait_for(shared.values_loaded, tiles - 1)
    sums = warpgroup_mma(weights, shared.value_tiles.index((tiles - 1) % STAGES), sums)
    top, total = _per_row(top, sums), _per_row(total, sums)
    _store(sums, top, total, requests, block, results, VALUE, GROUP)


@gluon.jit
def _store(sums, top, total, requests, block, results, VALUE: gl.constexpr, GROUP: gl.constexpr):
    out, wide, lse, resumes, stays_wide = results
    in_block = GROUP * 64 + gl.arange(0, 64, each_row(sums.type.layout))
    row = (block.first_token + in_block).to(gl.int64) * requests.heads + block.head
    live, columns = (
        in_block < block.rows,
        gl.arange(0, sums.shape[1], each_column(sums.type.layout)),
    )
    result, row_lse = finish_rows(sums, top, total, wide, lse, row, live, columns, resumes, VALUE)
    gl.store(lse + row, row_lse, live)
    if stays_wide:
        store_rows(wide.base, row, live, columns, result, VALUE)
    else:
        store_rows(out.base, row, live, columns, result, VALUE)


@gluon.jit
def ragged_prefill(
    q_content, q_rope, k_content, k_rope, value, requests, packed, out, wide, lse,
    resumes, stays_wide, scale,
    CONTENT: gl.constexpr, VALUE: gl.constexpr, BLOCKS: gl.constexpr, KEYS: gl.constexpr,
):  # fmt: skip
    block = find_block(
        requests, packed, gl.arange(0, 128, gl.BlockedLayout([4], [32], [4], [0])), 128
    )
    if has_work(block, resumes, stays_wide):
        shared = Shared(
            gl.allocate_shared_memory(value.dtype, [2 * BLOCKS, 64, 64], TILE),
            barriers(2),
            gl.allocate_shared_memory(value.dtype, [STAGES * BLOCKS, KEYS, 64], TILE),
            barriers(STAGES),
            barriers(STAGES, ARRIVALS=2),
            gl.allocate_shared_memory(value.dtype, [STAGES, KEYS, value.block_shape[4]], TILE),
            barriers(STAGES),
            barriers(STAGES, ARRIVALS=2),
        )
        fence_async_shared()
        for group in gl.static_range(2):
            row, live = block.first_token + group * 64, clamp(block.rows - group * 64, 0, 64)
            loaded, heads = shared.queries_loaded.index(group), (block.head, block.head)
            _load_blocks(
                shared.queries, group, loaded, q_content, q_rope, heads, row, live, CONTENT
            )
        # A block that sees no key takes one hidden tile, and so ends like any other.
        tiles = gl.maximum(ceil_div(block.seen_by_any, KEYS), 1)
        results = out, wide, lse, resumes, stays_wide
        gl.warp_specialize(
            [
                (_attend, (shared, requests, block, tiles, results, scale, VALUE, gl.constexpr(0))),
                (_attend, (shared, requests, block, tiles, results, scale, VALUE, gl.constexpr(1))),
                (_load, (shared, k_content, k_rope, value, packed, block, tiles, CONTENT)),
            ],
            [4, 1],
            [240, 24],
        )


def _shape(call: Prefill) -> tuple[int, int, int]:
    """Blocks of key columns, value columns, and the keys to a tile: 0 if no tile fits."""
    blocks = sum(-(-part.shape[2] // 64) for part in (call.q_content, call.q_rope))
    columns = max(padded(call.value.shape[2]), 64)
    for keys in (128, 64):
        shared_bytes = 2 * (128 * blocks * 64 + STAGES.value * keys * (blocks * 64 + columns))
        if shared_bytes <= 224 * 1024 and keys * columns <= 128 * 128:
            return blocks, columns, keys
    return blocks, columns, 0


def refusal(call: Prefill) -> str | None:
    """Why this kernel cannot take the call, if it cannot."""
    if call.value.dtype not in (torch.bfloat16, torch.float16):
        return "the queries are not bfloat16 or float16"
    if not all(_shape(call)):
        return "no tile of these widths fits"
    return None if all(map(describable, call[:5])) else "the rows are not aligned to 16 bytes"


def attend(launch: Launcher, target: Target, call: Prefill) -> tuple[Tensor, Tensor]:
    blocks, columns, keys = _shape(call)
    arguments, state = shared_arguments(call)
    arguments |= {
        "q_content": describe(call.q_content, 0, 64, 64),
        "q_rope": describe(call.q_rope, 0, 64, 64),
        "k_content": describe(call.k_content, 0, keys, 64),
        "k_rope": describe(call.k_rope, 0, keys, 64),
        "value": describe(call.value, 0, keys, columns),
        "CONTENT": call.q_content.shape[2],
        "BLOCKS": blocks,
        "KEYS": keys,
    }
    options = {"num_warps": 4, "maxnreg": 168}
    launch(Launch(ragged_prefill, (programs(call, 128), 1), arguments, options))
    return state
