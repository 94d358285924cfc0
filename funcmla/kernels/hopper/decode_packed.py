"""Attention over a selection of packed rows on Hopper, for few heads.

As in `decode_float8`, both products are transposed, and keys are widened in registers. A block's
scale is applied to its own part of the scores, and to its own copy of the weights. Those copies are
bfloat16, as float16 lacks the range for the scales.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from funcmla.kernels.arguments import view
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.cache_rows import scale_pointers
from funcmla.kernels.device.decode_work import walking
from funcmla.kernels.device.dependent_launch import let_next_kernel_start
from funcmla.kernels.device.rows import load_rows, offsets
from funcmla.kernels.device.selected_work import begin_lists, find_owner, next_list, tiles_in_use
from funcmla.kernels.device.softmax import FLOOR, LOG2_E, rounded, softmax_end
from funcmla.kernels.hopper.compat import barrier
from funcmla.kernels.hopper.copies import copy_rows, copyable
from funcmla.kernels.hopper.decode_limits import row_refusal, shared_refusal
from funcmla.kernels.hopper.float8_operands import (
    load_queries,
    small_bfloat16,
    stage_queries,
    widen,
)
from funcmla.kernels.hopper.layouts import (
    TILE,
    VECTOR,
    accumulator,
    coalesced,
    each_column,
    each_row,
    threads,
)
from funcmla.kernels.hopper.row_lookup import (
    BY_THREAD,
    Source,
    advance,
    look_up,
    place,
    prefetch_lookups,
    wanted_at,
)
from funcmla.kernels.hopper.transposed_sums import fold, scaled, store_columns, store_lses
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import HOPPER_PACKED

BLOCKS = gl.constexpr(4)
# Of a score over the one that weights are taken against, before it replaces that one.
MOST_EXCESS = gl.constexpr(8.0)
# `small_bfloat16` leaves values 2^120 too small. The weights make up this much of that, which
# keeps the sums in range for values from 2^-54 to 2^76.
LIFT = gl.constexpr(2.0**48)


class Shared(NamedTuple):
    latents: Any  # of this tile and the next, as pairs of columns
    ropes: Any
    slots: Any  # of the next tile
    queries: Any
    rope_queries: Any
    weights: Any


@gluon.jit
def _load_rope_queries(q_rope, requests, piece, ROWS: gl.constexpr, ROPE: gl.constexpr):
    row, columns = (
        gl.arange(0, ROWS, each_row(coalesced(4))),
        gl.arange(0, 64, each_column(coalesced(4))),
    )
    rows = offsets(q_rope, piece.request, piece.first_row - piece.request * requests.heads + row)
    return load_rows(q_rope, rows, row < piece.rows, columns, ROPE)


@gluon.jit
def _copy_tile(shared, pages, stage, PAGE: gl.constexpr, ROPE: gl.constexpr, PACKING: gl.constexpr):
    """Starts copying the rows at `shared.slots`. Returns their scales, and which are listed."""
    slot = shared.slots.load(each_row(coalesced(4)))
    page, row = place(slot, PAGE)
    starts = pages.base + offsets(pages, page, row)
    pairs = gl.multiple_of(starts.to(gl.pointer_type(gl.int16)), 16)
    copy_rows(shared.latents.index(stage), pairs, slot >= 0, 64 * BLOCKS)
    if ROPE:
        keys = gl.multiple_of((starts + PACKING.rope_at).to(gl.pointer_type(gl.bfloat16)), 16)
        copy_rows(shared.ropes.index(stage), keys, slot >= 0, ROPE)
    async_copy.commit_group()
    slot = shared.slots.load(each_row(accumulator(shared.queries.shape[1])))
    at, scales = scale_pointers(pages, place(slot, PAGE), PACKING), ()
    for block in gl.static_range(BLOCKS):
        scales += (gl.load(at + block, slot >= 0, 0.0),)
    return scales, slot >= 0


@gluon.jit
def _scores(shared, stage, zero, scales, undo, ROPE: gl.constexpr):
    """Returns a tile's unscaled scores, as [keys, rows]. `undo` is from `stage_queries`."""
    ROWS: gl.constexpr = shared.queries.shape[1]
    operand: gl.constexpr = gl.DotOperandLayout(0, accumulator(ROWS), 2)
    zeros, parts, in_use = gl.zeros([64, ROWS], gl.float32, accumulator(ROWS)), (), ()
    rope = zeros
    if ROPE:
        # Through registers, these keys need no fence after their copy.
        keys, query = shared.ropes.index(stage).load(operand), shared.rope_queries.index(zero)
        rope = warpgroup_mma(keys, query.permute((1, 0)), zeros, use_acc=False, is_async=True)
        in_use = (keys,)
    for block in gl.static_range(BLOCKS):
        pairs, part = shared.latents.index(stage).slice(block * 64, 64, 1).load(operand), zeros
        for second in gl.static_range(2):
            query = shared.queries.index(zero + 2 * block + second).permute((1, 0))
            wide = widen(pairs, second)
            part = warpgroup_mma(wide, query, part, use_acc=second > 0, is_async=True)
            if len(in_use):
                warpgroup_mma_wait(1, deps=in_use)
            in_use = (wide,)
        parts += (part,)
    done = warpgroup_mma_wait(0, deps=parts + (rope,) + in_use)
    scores = done[0] * scales[0][:, None]
    for block in gl.static_range(1, BLOCKS):
        scores += done[block] * scales[block][:, None]
    return scores * undo[None, :] + done[BLOCKS]


@gluon.jit
def _add_values(shared, stage, zero, sums):
    """Returns `sums` with a tile's weighted values added."""
    operand: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    running, in_use = (), ()
    for block in gl.static_range(BLOCKS):
        pairs = shared.latents.index(stage).slice(block * 64, 64, 1).permute((1, 0)).load(operand)
        weights = shared.weights.index(zero).slice(block * 64, 64)
        for odd in gl.static_range(2):
            values = small_bfloat16(pairs, odd)
            running += (warpgroup_mma(values, weights, sums[2 * block + odd], is_async=True),)
            if len(in_use):
                warpgroup_mma_wait(1, deps=in_use)
            in_use = (values,)
    return warpgroup_mma_wait(0, deps=running + in_use)[: len(sums)]


@gluon.jit
def _store_weights(shared, weights, scales):
    """Stores a copy for each block, all at once: Triton would put a barrier between stores."""
    copies = ()
    for block in gl.static_range(BLOCKS):
        copies += ((weights * scales[block][:, None]).to(gl.bfloat16),)
    joined = gl.join(gl.join(copies[0], copies[1]), gl.join(copies[2], copies[3]))
    into = shared.weights.index(0)
    into.store(joined.permute((3, 2, 0, 1)).reshape(into.shape))


@gluon.jit
def _attend(
    shared, source, ahead, upcoming, undo, scale,
    PAGE: gl.constexpr, ROPE: gl.constexpr, PACKING: gl.constexpr,
):  # fmt: skip
    """Returns a piece's sums, and its rows' tops and totals. Its first tile must be on its way."""
    ROWS: gl.constexpr = shared.queries.shape[1]
    piece, zeros, sums = source.piece, gl.zeros([64, ROWS], gl.float32, accumulator(ROWS)), ()
    for _ in gl.static_range(2 * BLOCKS):
        sums += (zeros,)
    tops, totals = gl.full_like(undo, FLOOR), fold(zeros)
    tiles = tiles_in_use(source.requests, piece, gl.arange(0, 512, BY_THREAD), 64)
    for tile in range(tiles):
        # Were its index a constant, every operand's descriptor would be kept in a register.
        stage, zero = tile & 1, (source.requests.heads + tile) >> 31
        scales, listed = upcoming
        slot, ahead = advance(source, ahead, piece.first_key + (tile + 1) * 64, PAGE)
        shared.slots.store(slot)
        async_copy.wait_group(0)
        barrier()
        upcoming = _copy_tile(shared, source.pages, 1 - stage, PAGE, ROPE, PACKING)
        scores = rounded(_scores(shared, stage, zero, scales, undo, ROPE) * scale)
        scores = gl.where(listed[:, None], scores, -float("inf"))
        if gl.max(gl.ravel((scores - tops[None, :] > MOST_EXCESS).to(gl.int32)), 0):
            raised = gl.maximum(tops, gl.max(scores, 0))
            shrink = gl.exp2((tops - raised) * LOG2_E)
            sums, totals, tops = scaled(sums, shrink), scaled((totals,), shrink)[0], raised
        weights = gl.exp2((scores - tops[None, :]) * LOG2_E)
        totals += fold(weights)
        _store_weights(shared, weights * LIFT, scales)
        fence_async_shared()
        barrier()
        sums = _add_values(shared, stage, zero, sums)
    async_copy.wait_group(0)
    return sums, tops, gl.convert_layout(gl.sum(totals, 0), tops.type.layout)


@gluon.jit
def packed_decode(
    q_latent, q_rope, pages, requests, table, split, out, lse, scale,
    LATENT: gl.constexpr, ROPE: gl.constexpr, PAGE: gl.constexpr, ROWS: gl.constexpr,
    KEYS: gl.constexpr, PACKING: gl.constexpr, MODS: gl.constexpr,
):  # fmt: skip
    shared = Shared(
        gl.allocate_shared_memory(gl.int16, [2, KEYS, LATENT // 2], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [2, KEYS, 64], TILE),
        gl.allocate_shared_memory(gl.int32, [KEYS], VECTOR),
        gl.allocate_shared_memory(gl.float16, [LATENT // 64, ROWS, 64], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [1, ROWS, 64], TILE),
        gl.allocate_shared_memory(
            gl.bfloat16, [1, BLOCKS * KEYS, ROWS], gl.NVMMASharedLayout(2 * ROWS, 16)
        ),
    )
    let_next_kernel_start()
    walk = begin_lists(split, gl.program_id(0))
    while walking(walk, requests):
        piece, walk = next_list(walk, requests, split, ROWS, KEYS)
        if piece.tiles > 0:
            first = wanted_at(requests, piece, piece.first_key)
            second = wanted_at(requests, piece, piece.first_key + KEYS)
            prefetch_lookups(requests, table, piece, PAGE)
            if ROPE:
                rope = _load_rope_queries(q_rope, requests, piece, ROWS, ROPE)
            owner = find_owner(requests, table, piece.request, threads())
            source = Source(pages, requests, table, piece, owner)
            ahead = look_up(source, first, second, PAGE)
            barrier()  # every warp has finished the piece before
            slot, ahead = advance(source, ahead, piece.first_key, PAGE)
            shared.slots.store(slot)
            barrier()
            upcoming = _copy_tile(shared, pages, 0, PAGE, ROPE, PACKING)
            if ROPE:
                shared.rope_queries.index(0).store(rope)
            blocks = load_queries((q_latent,), requests, piece, 0, LATENT, 0)
            undo = stage_queries((shared.queries,), blocks, 0, gl.bfloat16)
            fence_async_shared()
            undo = gl.convert_layout(undo, each_column(accumulator(ROWS)))
            sums, top, total = _attend(
                shared, source, ahead, upcoming, undo, scale, PAGE, ROPE, PACKING
            )
            norm, row_lse = softmax_end(top, total)
            store_lses(split, lse, piece, row_lse)
            store_columns(split, out, piece, scaled(sums, norm * (2.0**120 / LIFT)), 0, LATENT)


def refusal(call: Decode) -> str | None:
    """Returns why this kernel cannot take the call, or should not."""
    requests = call.requests
    if call.cache.packing is None or requests.peaks is not None:
        return "it takes only packed rows, and does not find the greatest scores"
    # Each block of heads widens the keys again. That pays only while cores would otherwise idle.
    is_busy = call.invariant or requests.tokens * requests.heads > 128
    if requests.heads > HOPPER_PACKED.rows and is_busy:
        return "the other Hopper kernel is faster for so many heads"
    return shared_refusal(call) or row_refusal(call)


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    arguments = {
        "q_latent": view(copyable(call.q_latent)),
        "q_rope": view(copyable(call.q_rope)),
        "pages": call.cache.rows(),
        "PACKING": call.cache.packing,
        "ROWS": HOPPER_PACKED.rows,
        "KEYS": HOPPER_PACKED.keys,
    }
    grid = target.cores * HOPPER_PACKED.per_core, 1
    return launch_split(
        launch, target, call, Launch(packed_decode, grid, arguments, {"num_warps": 4})
    )
