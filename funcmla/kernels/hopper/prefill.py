"""Expanded attention over ragged, packed keys on Hopper, by two groups of 64 rows.

Each group starts the next tile's scores and this tile's values together, and one group's softmax
runs beside the other's products. Queries and keys are held as blocks of 64 columns, so any width
fits; TMA fills a short block with zeros.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from funcmla.kernels.device.mods import (
    load_stencil,
    masked,
    prefill_rows,
    rescored,
    stencil_bits,
)
from funcmla.kernels.device.prefill_work import (
    clear_tiles,
    ending,
    finish_rows,
    first_row,
    store_softmax,
)
from funcmla.kernels.device.requests import visible_keys
from funcmla.kernels.hopper.barriers import signal, wait_for
from funcmla.kernels.hopper.copies import prefetch_integers, store_sums
from funcmla.kernels.hopper.descriptors import describable, describe
from funcmla.kernels.hopper.layouts import (
    accumulator,
    each_column,
    each_row,
    hide_from,
    keys_from,
    pack,
)
from funcmla.kernels.hopper.prefill_loader import (
    STAGES,
    allocate,
    announced,
    clear_counter,
    draw_blocks,
    load,
)
from funcmla.kernels.hopper.softmax import no_keys, settled, weigh
from funcmla.kernels.prefill_call import Prefill, launch_parts
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import padded

# Later releases have ptxas allocate registers more cautiously, and a third block would spill.
MOST_HELD = gl.constexpr(3 if triton.__version__.startswith("3.6.") else 2)


@gluon.constexpr_function
def _held(blocks, columns, mods):
    """Returns how many blocks of query columns go to registers, in the room that the sums leave.

    Holding them there spares shared memory.
    """
    most = MOST_HELD.value - (0 if mods.mask is None and (mods.score is None or mods.cap) else 1)
    return 0 if columns > 128 else blocks if blocks <= most else min(most, 2)


@gluon.jit
def _queries(shared, n, HELD: gl.constexpr, GROUP: gl.constexpr):
    BLOCKS: gl.constexpr = shared.queries.shape[0] // 2
    operand: gl.constexpr = gl.DotOperandLayout(0, accumulator(shared.key_tiles.shape[1]), 2)
    wait_for(shared.queries_loaded, 2 * n + GROUP)
    blocks = ()
    for b in gl.static_range(BLOCKS):
        if b < HELD:
            blocks += (shared.queries.index(GROUP * BLOCKS + b).load(operand),)
        else:
            blocks += (shared.queries.index(GROUP * BLOCKS + b),)
    return blocks


@gluon.jit
def _start_scores(shared, queries, step):
    BLOCKS: gl.constexpr = len(queries)
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    scores = gl.zeros([64, KEYS], gl.float32, accumulator(KEYS))
    wait_for(shared.keys_loaded, step)
    for b in gl.static_range(BLOCKS):
        keys = shared.key_tiles.index(step % STAGES * BLOCKS + b).permute((1, 0))
        scores = warpgroup_mma(queries[b], keys, scores, use_acc=b > 0, is_async=True)
    return scores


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
def _stencilled(scores, words):
    """Returns the scores with -inf wherever the stencil hides a key.

    It uses PTX: with `where`, Triton 3.6 would pack the conditions into integers and unpack them.
    """
    select: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; selp.f32 $0, $1, 0fFF800000, p; }"
    bits = stencil_bits(words, keys_from(0, scores))
    return gl.inline_asm_elementwise(select, "=f,f,r", [scores, bits], gl.float32, True, 1)


@gluon.jit
def _step(shared, requests, queries, rows, state, step, stop, scale, limit, MODS: gl.constexpr):
    """Scores a tile, masked if there is a `limit`, while the tile before it is summed."""
    top, total, sums, pairs = state
    weights = _as_operand(pairs, sums, shared.value_tiles.dtype)
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    at = (stop - 1 - step) * KEYS
    if limit is not None and requests.stencil is not None:
        words = load_stencil(requests, rows.token, at, KEYS)
    scores = _start_scores(shared, queries, step)
    wait_for(shared.values_loaded, step - 1)
    values = shared.value_tiles.index((step - 1) % STAGES)
    summing = warpgroup_mma(weights, values, sums, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    signal(shared.keys_freed, step)
    key = keys_from(at, scores)
    scores = rescored(requests, scores, scale, rows, key, MODS)
    if limit is not None and requests.stencil is not None:
        scores = _stencilled(scores, words)
    elif limit is not None:
        scores = hide_from(masked(requests, scores, rows, key, MODS), limit)
    new_weights, shrink, top, total = weigh(scores, scale, top, total, MODS)
    sums, weights, new_weights = warpgroup_mma_wait(0, deps=[summing, weights, new_weights])
    signal(shared.values_freed, step - 1)
    pairs = pack(new_weights, shared.value_tiles.dtype)
    return top, total, sums * _per_row(shrink, sums)[:, None], pairs


@gluon.jit
def _attend_block(
    shared, requests, block, n, first, stop, scale, GROUP: gl.constexpr, MODS: gl.constexpr
):
    """Returns the state of the program's n-th block, whose tiles are steps `first` to `stop`."""
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    COLUMNS: gl.constexpr = shared.value_tiles.shape[2]
    BLOCKS: gl.constexpr = shared.queries.shape[0] // 2
    HELD: gl.constexpr = _held(BLOCKS, COLUMNS, MODS)
    by_row: gl.constexpr = each_row(accumulator(KEYS))
    queries = _queries(shared, n, HELD, GROUP)
    scoring = _start_scores(shared, queries, first)
    token = block.first_token + GROUP * 64 + gl.arange(0, 64, by_row)
    rows, at = prefill_rows(block, token[:, None]), (stop - first - 1) * KEYS
    limit = visible_keys(requests, block.sight, token) - at
    if requests.stencil is not None:
        words = load_stencil(requests, rows.token, at, KEYS)
    scores = warpgroup_mma_wait(0, deps=[scoring])
    signal(shared.keys_freed, first)
    if HELD == BLOCKS:
        signal(shared.queries_freed, 2 * n + GROUP)
    scores = rescored(requests, scores, scale, rows, keys_from(at, scores), MODS)
    if requests.stencil is not None:
        scores = _stencilled(scores, words)
    elif MODS.mask is not None:
        if (at < block.clear_from) | (block.seen_by_any > block.clear_to):
            scores = masked(requests, scores, rows, keys_from(at, scores), MODS)
    top, total = no_keys(scale, accumulator(KEYS), MODS)
    weights, _, top, total = weigh(hide_from(scores, limit), scale, top, total, MODS)
    sums = gl.zeros([64, COLUMNS], gl.float32, accumulator(COLUMNS))
    state = top, total, sums, pack(weights, shared.value_tiles.dtype)
    first_clear, past_clear = clear_tiles(block, KEYS, MODS)
    unmasked = gl.maximum(stop - past_clear, first + 1)
    for step in range(first + 1, unmasked):
        limit += KEYS
        state = _step(shared, requests, queries, rows, state, step, stop, scale, limit, MODS)
    for step in range(unmasked, stop - first_clear):
        state = _step(shared, requests, queries, rows, state, step, stop, scale, None, MODS)
    if requests.spans is not None:
        # Only the mask hides keys of these tiles, so the limit is past them.
        for step in range(gl.maximum(stop - first_clear, unmasked), stop):
            whole = gl.full([64], KEYS, gl.int32, by_row)
            state = _step(shared, requests, queries, rows, state, step, stop, scale, whole, MODS)
    if HELD < BLOCKS:
        signal(shared.queries_freed, 2 * n + GROUP)
    top, total, sums, pairs = state
    weights = _as_operand(pairs, sums, shared.value_tiles.dtype)
    wait_for(shared.values_loaded, stop - 1)
    values = shared.value_tiles.index((stop - 1) % STAGES)
    summing = warpgroup_mma(weights, values, sums, is_async=True)
    norm, lse, total = settled(scale, top, total, shared.value_tiles.dtype, MODS)
    sums, weights, norm, lse = warpgroup_mma_wait(0, deps=[summing, weights, norm, lse])
    signal(shared.values_freed, stop - 1)
    softmax = _per_row(top, sums), _per_row(total, sums)
    return sums, _per_row(norm, sums), _per_row(lse, sums), softmax


@gluon.jit
def _store(state, requests, block, results, VALUE: gl.constexpr, GROUP: gl.constexpr):
    sums, norm, row_lse, softmax = state
    wide, resumes, stays_wide = ending(results, block)
    first = first_row(requests, block) + GROUP * 64 * requests.heads
    rows, index = block.rows - GROUP * 64, gl.arange(0, 64, each_row(sums.type.layout))
    row, live = first + index * requests.heads, index < rows
    columns = gl.arange(0, sums.shape[1], each_column(sums.type.layout))
    result, row_lse = finish_rows(
        sums, norm, row_lse, wide, results.lse, row, live, columns, resumes, VALUE
    )
    store_softmax(results, block, row, live, row_lse, softmax[0], softmax[1])
    if stays_wide:
        store_sums(wide, first, requests.heads, rows, result, 0, VALUE)
    else:
        store_sums(results.out.base, first, requests.heads, rows, result, 0, VALUE)


@gluon.jit
def _attend(
    shared, requests, results, scale, VALUE: gl.constexpr, GROUP: gl.constexpr, MODS: gl.constexpr
):
    n, step = 0, 0
    block, tiles = announced(shared, n)
    while tiles > 0:
        stop = step + tiles
        state = _attend_block(shared, requests, block, n, step, stop, scale, GROUP, MODS)
        # The note is read again, as the loop has no registers to keep it in.
        _store(state, requests, announced(shared, n)[0], results, VALUE, GROUP)
        n, step = n + 1, stop
        block, tiles = announced(shared, n)


@gluon.jit
def ragged_prefill(
    q_content, q_rope, k_content, k_rope, value, requests, packed, jobs, cleared, results, scale,
    CONTENT: gl.constexpr, VALUE: gl.constexpr, BLOCKS: gl.constexpr, KEYS: gl.constexpr,
    MODS: gl.constexpr,
):  # fmt: skip
    prefetch_integers(requests.query_start, requests.size + 1)
    prefetch_integers(packed.key_start, requests.size + 1)
    shared = allocate(value.dtype, BLOCKS, KEYS, value.block_shape[4])
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (shared, requests, results, scale, VALUE, gl.constexpr(0), MODS)),
            (_attend, (shared, requests, results, scale, VALUE, gl.constexpr(1), MODS)),
            (load, (shared, (q_content, q_rope), (k_content, k_rope), value, packed, CONTENT)),
            (draw_blocks, (shared, requests, packed, jobs, cleared, results)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


def _shape(call: Prefill) -> tuple[int, int, int]:
    """Returns the number of 64-column key blocks, the padded value width, and the keys to a tile.

    The last is 0 if no tile fits.
    """
    blocks = sum(-(-part.shape[2] // 64) for part in (call.q_content, call.q_rope))
    columns = max(padded(call.value.shape[2]), 64)
    for keys in (128, 64):
        shared_bytes = 2 * (128 * blocks * 64 + STAGES.value * keys * (blocks * 64 + columns))
        if shared_bytes <= 224 * 1024 and keys * columns <= 128 * 128:
            return blocks, columns, keys
    return blocks, columns, 0


def refusal(call: Prefill) -> str | None:
    """Returns why this kernel cannot take the call, if it cannot."""
    if call.value.dtype not in (torch.bfloat16, torch.float16):
        return "the queries are not bfloat16 or float16"
    if not all(_shape(call)):
        return "no tile of these widths fits"
    rows = call.q_content, call.q_rope, call.k_content, call.k_rope, call.value
    return None if all(map(describable, rows)) else "the rows are not aligned to 16 bytes"


def attend(launch: Launcher, target: Target, call: Prefill) -> tuple[Tensor, Tensor]:
    blocks, columns, keys = _shape(call)
    arguments = {
        "q_content": describe(call.q_content, 0, 64, 64),
        "q_rope": describe(call.q_rope, 0, 64, 64),
        "k_content": describe(call.k_content, 0, keys, 64),
        "k_rope": describe(call.k_rope, 0, keys, 64),
        "value": describe(call.value, 0, keys, columns),
        "CONTENT": call.q_content.shape[2],
        "BLOCKS": blocks,
        "KEYS": keys,
    }

    def start(jobs: int, shared: dict[str, Any]) -> None:
        packed = shared["packed"]
        # No counter is needed if all jobs but the padding's start at once. A schedule has its own.
        clears = not packed.scheduled and jobs - call.requests.heads * packed.parts > target.cores
        grid = 1 if clears else 0, 1
        launch(Launch(clear_counter, grid, {"schedule": packed.schedule}, {"num_warps": 1}))
        given = arguments | shared | {"jobs": jobs, "cleared": int(clears)}
        options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
        launch(Launch(ragged_prefill, (min(jobs, target.cores), 1), given, options))

    return launch_parts(launch, target, call, 128, start)
