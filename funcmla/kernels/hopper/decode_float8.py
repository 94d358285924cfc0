"""Absorbed attention over a float8 cache on Hopper.

Only a product's left operand may come from registers, so both products are transposed: the keys go
on the left, and are widened on their way from shared memory. The products are in float16, which
holds every float8 exactly. The cache is handled as int16 pairs of columns, which `ldmatrix` can
transpose.

A row's scores then lie across all the warps, and its maximum is dear. So weights are taken against
an earlier maximum until one of them would be too large.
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
from funcmla.kernels.device.decode_work import (
    begin_walk,
    next_piece,
    walking,
    write_record,
)
from funcmla.kernels.device.formats import load_scale
from funcmla.kernels.device.mods import clear_keys, decode_rows, masked, rescored
from funcmla.kernels.device.requests import load_page, visible_keys
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.softmax import FLOOR, LN_2, LOG2_E, softmax_end
from funcmla.kernels.hopper.compat import barrier
from funcmla.kernels.hopper.copies import copy_rows, copyable
from funcmla.kernels.hopper.decode_limits import shared_refusal
from funcmla.kernels.hopper.float8_operands import by_column, stage_queries, widen
from funcmla.kernels.hopper.layouts import TILE, VECTOR, accumulator, each_column, each_row, threads
from funcmla.kernels.hopper.transposed_sums import fold, shrunk, store_state
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import float8_tile

NARROW = gl.constexpr(gl.NVMMASharedLayout(64, 16))
# As powers of two: the weight that a new maximum gets, so that small weights keep their bits in
# float16, and the largest that a later score may have before it replaces that maximum.
LIFT = gl.constexpr(8)
CEILING = gl.constexpr(15)


class Shared(NamedTuple):
    latents: Any  # of this tile and the next
    rope: Any
    queries: Any
    rope_queries: Any
    factors: Any  # from a row's products to its scores
    limits: Any  # of the keys that each row sees
    tops: Any
    weights: Any


@gluon.jit
def _find_rows(pages, table, piece, at, KEYS: gl.constexpr, PAGE: gl.constexpr):
    """Returns pointers to a tile's rows, and a mask of those that belong to the piece."""
    # Only two rows to a thread, as their addresses stay in registers.
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])
    key = at + gl.arange(0, KEYS, each_row(layout))
    stop = gl.minimum(piece.first_key + piece.tiles * KEYS, piece.sight.key_to)
    column = at if PAGE % KEYS == 0 else key
    page = load_page(table, piece.request, column // PAGE, column < stop)
    starts = (pages.base + offsets(pages, page, key % PAGE)).to(gl.pointer_type(gl.int16))
    return gl.multiple_of(starts, 16), (key < stop) & (key >= piece.sight.key_from)


@gluon.jit
def _copy_block(shared, stage, rows, BLOCK: gl.constexpr):
    into = shared.latents.index(stage).slice(BLOCK * 64, 64, 1)
    copy_rows(into, rows[0] + BLOCK * 64, rows[1], 64)


@gluon.jit
def _copy_rope(shared, rows, ROPE: gl.constexpr):
    """Starts copying a tile's rope columns, and commits the tile's group of copies."""
    if ROPE:
        copy_rows(shared.rope, rows[0] + shared.latents.shape[2], rows[1], ROPE // 2)
    async_copy.commit_group()


@gluon.jit
def _scores(shared, stage, zero, next_rows, ROPE: gl.constexpr):
    """Returns a tile's scores, as [keys, rows].

    While one product runs, the next one's keys are widened and the next tile is copied.
    """
    ROWS: gl.constexpr = shared.queries.shape[1]
    KEYS: gl.constexpr = shared.latents.shape[1]
    BLOCKS: gl.constexpr = shared.queries.shape[0] // 2
    layout: gl.constexpr = accumulator(ROWS, gl.num_warps())
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    scores = gl.zeros([KEYS, ROWS], gl.float32, layout)
    in_use = ()
    for block in gl.static_range(BLOCKS + (1 if ROPE else 0)):
        if block < BLOCKS:
            pairs = shared.latents.index(stage).slice(block * 64, 64, 1).load(operand)
        else:
            pairs = shared.rope.load(operand)
        for second in gl.static_range(2):
            if block < BLOCKS:
                query = shared.queries.index(zero + 2 * block + second).permute((1, 0))
            else:
                query = shared.rope_queries.index(zero + second).permute((1, 0))
            keys = widen(pairs, second)
            scores = warpgroup_mma(keys, query, scores, use_acc=block + second > 0, is_async=True)
            if second and block < BLOCKS:
                _copy_block(shared, 1 - stage, next_rows, block)
            if ROWS == 64:  # the sums leave no registers for a second operand
                warpgroup_mma_wait(0, deps=[keys])
            elif block + second > 0:
                warpgroup_mma_wait(1, deps=in_use)
            in_use = (keys,)
    return warpgroup_mma_wait(0, deps=[scores, in_use[0]])[0]


@gluon.jit
def _queries_and_keys(scores, requests, piece, at):
    layout: gl.constexpr = scores.type.layout
    # The last term is 0. Were the rows the same for every tile, their heads and positions would be
    # kept in registers, and there are none to spare.
    row = gl.arange(0, scores.shape[1], each_column(layout)) + piece.first_row + (at >> 31)
    key = at + gl.arange(0, scores.shape[0], each_row(layout))
    return decode_rows(requests, piece, row[None, :]), key[:, None]


@gluon.jit
def _hide(scores, shared, requests, piece, at, MODS: gl.constexpr):
    queries, key = _queries_and_keys(scores, requests, piece, at)
    scores = masked(requests, scores, queries, key, MODS)
    limit = shared.limits.load(each_column(scores.type.layout))[None, :]
    return gl.where((key < limit) & (key >= piece.sight.key_from), scores, -float("inf"))


@gluon.jit
def _raise_tops(shared, scores, sums, totals):
    by_row: gl.constexpr = each_column(scores.type.layout)
    tops = shared.tops.load(by_row)
    raised = gl.maximum(tops, gl.max(scores, 0))
    shrink = gl.exp2((tops - raised) * LOG2_E)
    barrier()
    shared.tops.store(raised)
    sums, totals = shrunk(sums, totals, shrink)
    return scores - raised[None, :], sums, totals


@gluon.jit
def _add_values(shared, stage, zero, sums):
    """Returns `sums` with a tile's weighted values added."""
    operand: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    KEYS: gl.constexpr = shared.latents.shape[1]
    running, in_use = (), ()
    for block in gl.static_range(len(sums) // 2):
        both = sums[2 * block], sums[2 * block + 1]
        for key in gl.static_range(0, KEYS, 64):
            stored = shared.latents.index(stage).slice(block * KEYS, KEYS, 1).slice(key, 64)
            pairs = by_column(stored.permute((1, 0)).load(operand))
            weights = shared.weights.index(zero).slice(key, 64)
            for odd in gl.static_range(2):
                values = widen(pairs, odd)
                both = both[1], warpgroup_mma(values, weights, both[0], is_async=True)
                if block + key + odd > 0:
                    warpgroup_mma_wait(1, deps=in_use)
                in_use = (values,)
        running += both
    return warpgroup_mma_wait(0, deps=running + in_use)[: len(sums)]


@gluon.jit
def _attend(
    shared,
    pages,
    requests,
    table,
    piece,
    PAGE: gl.constexpr,
    ROPE: gl.constexpr,
    MODS: gl.constexpr,
):
    """Returns a piece's sums, and its rows' tops and totals. Its first tile must be on its way."""
    ROWS: gl.constexpr = shared.queries.shape[1]
    KEYS: gl.constexpr = shared.latents.shape[1]
    LATENT: gl.constexpr = 2 * shared.latents.shape[2]
    layout: gl.constexpr = accumulator(ROWS, gl.num_warps())
    by_row: gl.constexpr = each_column(layout)
    zeros, sums = gl.zeros([KEYS, ROWS], gl.float32, layout), ()
    for _ in gl.static_range(LATENT // KEYS):
        sums += (zeros,)
    totals = fold(zeros)
    row = piece.first_row + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    shared.limits.store(visible_keys(requests, piece.sight, row // requests.heads))
    shared.tops.store(gl.full_like(row, FLOOR, dtype=gl.float32))
    seen_by_all = visible_keys(requests, piece.sight, piece.first_row // requests.heads)
    clear_from, clear_to = clear_keys(requests, piece, seen_by_all, MODS)
    next_rows = _find_rows(pages, table, piece, piece.first_key + KEYS, KEYS, PAGE)
    for tile in range(piece.tiles):
        at, stage = piece.first_key + tile * KEYS, tile & 1
        # Were its index a constant, every operand's descriptor would be kept in a register.
        zero = at >> 31
        async_copy.wait_group(0)
        barrier()
        scores = _scores(shared, stage, zero, next_rows, ROPE)
        scores *= shared.factors.load(by_row)[None, :]
        queries, key = _queries_and_keys(scores, requests, piece, at)
        scores = rescored(requests, scores, 1.0, queries, key, MODS)
        if MODS.cap != 0:
            scores *= MODS.cap
        if (at + KEYS > clear_to) | (at < clear_from):
            scores = _hide(scores, shared, requests, piece, at, MODS)
        excess = scores - shared.tops.load(by_row)[None, :]
        largest = gl.max(gl.ravel(excess), 0)
        barrier()  # every warp has read the rope keys
        _copy_rope(shared, next_rows, ROPE)
        if largest > (CEILING - LIFT) * LN_2:
            excess, sums, totals = _raise_tops(shared, scores, sums, totals)
        weights = gl.exp2(excess * LOG2_E + LIFT)
        totals += fold(weights)
        shared.weights.index(0).store(weights.to(gl.float16))
        fence_async_shared()
        barrier()
        next_rows = _find_rows(pages, table, piece, at + 2 * KEYS, KEYS, PAGE)
        sums = _add_values(shared, stage, zero, sums)
    async_copy.wait_group(0)
    return sums, shared.tops.load(by_row), gl.convert_layout(gl.sum(totals, 0), by_row)


@gluon.jit
def float8_decode(
    q_latent, q_rope, pages, cache_scale, requests, table, split, out, lse, scale,
    LATENT: gl.constexpr, ROPE: gl.constexpr, PAGE: gl.constexpr, ROWS: gl.constexpr,
    KEYS: gl.constexpr, MODS: gl.constexpr,
):  # fmt: skip
    stored_scale = load_scale(cache_scale)
    shared = Shared(
        gl.allocate_shared_memory(gl.int16, [2, KEYS, LATENT // 2], TILE),
        gl.allocate_shared_memory(gl.int16, [KEYS, 32], NARROW),
        gl.allocate_shared_memory(gl.float16, [LATENT // 64, ROWS, 64], TILE),
        gl.allocate_shared_memory(gl.float16, [2, ROWS, 32], NARROW),
        gl.allocate_shared_memory(gl.float32, [ROWS], VECTOR),
        gl.allocate_shared_memory(gl.int32, [ROWS], VECTOR),
        gl.allocate_shared_memory(gl.float32, [ROWS], VECTOR),
        gl.allocate_shared_memory(gl.float16, [1, KEYS, ROWS], gl.NVMMASharedLayout(2 * ROWS, 16)),
    )
    walk = begin_walk(requests, table, split, gl.program_id(0), threads(), ROWS, KEYS)
    while walking(walk, requests):
        piece, extent, walk = next_piece(walk, requests, table, split, ROWS, KEYS)
        if piece.tiles > 0:
            rows = _find_rows(pages, table, piece, piece.first_key, KEYS, PAGE)
            barrier()  # every warp has finished the piece before
            for block in gl.static_range(LATENT // 128):
                _copy_block(shared, 0, rows, block)
            _copy_rope(shared, rows, ROPE)
            into = shared.queries, shared.rope_queries
            undo = stage_queries(into, q_latent, q_rope, requests, piece, ROPE)
            shared.factors.store(undo * (scale * stored_scale))
            write_record(split, walk, piece, extent)
            sums, top, total = _attend(shared, pages, requests, table, piece, PAGE, ROPE, MODS)
            norm, row_lse = softmax_end(top, total / (1 << LIFT))
            norm = norm / (1 << LIFT) * stored_scale
            store_state(split, out, lse, piece, sums, norm, row_lse)


def refusal(call: Decode) -> str | None:
    """Returns why this kernel cannot take the call, if it cannot."""
    if call.cache.packing:
        return "the cache is packed"
    return shared_refusal(call) or (None if call.cache.format else "the cache is not float8")


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    tile = float8_tile(call.requests.heads)
    arguments = {
        "q_latent": view(copyable(call.q_latent)),
        "q_rope": view(copyable(call.q_rope)),
        "pages": view(call.cache.pages),
        "cache_scale": call.cache.scale,
        "ROWS": tile.rows,
        "KEYS": tile.keys,
    }
    grid, options = (target.cores * tile.per_core, 1), {"num_warps": tile.warps}
    return launch_split(launch, target, call, Launch(float8_decode, grid, arguments, options))
