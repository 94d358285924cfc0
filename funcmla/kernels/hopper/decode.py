"""Absorbed attention over pages on Hopper, 64 query rows at a time, in four warp groups.

One warp walks the work and loads keys. One group does scores and softmax, with half of the query in
registers, which leaves shared memory for a ring of five half tiles. Two groups each sum half of
the output. A tile's weights overwrite its rope part.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import Piece, begin_walk, next_piece, walking
from funcmla.kernels.device.requests import Sight, clamp, load_page, visible_keys
from funcmla.kernels.device.rows import load_rows, offsets, pointers, store_rows, within
from funcmla.kernels.device.softmax import FLOOR, softmax_end, softmax_step
from funcmla.kernels.hopper.descriptors import describable, describe, load_tile
from funcmla.kernels.hopper.names import (
    COALESCED,
    TILE,
    VECTOR,
    accumulator,
    barrier,
    barriers,
    copy_async,
    each_column,
    each_row,
    signal,
    wait_for,
    wait_until_free,
)
from funcmla.kernels.launch import Launch, Launcher
from funcmla.kernels.targets import Target

KEYS = gl.constexpr(64)
HALVES = gl.constexpr(5)
# The loader is never more than three tiles ahead of the sums, and every piece has a tile. So rings
# of these depths, for what is passed once a tile or once a piece, need no barrier to free them.
TILES = gl.constexpr(3)
NORMS = gl.constexpr(4)
NOTES = gl.constexpr(8)


class Shared(NamedTuple):
    """Rings in shared memory, each followed by the barriers that say an entry is ready."""

    halves: Any
    loaded: Any
    freed: Any
    ropes: Any
    shrinks: Any
    scored: Any
    issued: Any  # a tile's scores are under way; this only paces the sums
    norms: Any
    summed: Any
    notes: Any
    noted: Any


@gluon.jit
def _announce(shared, n, piece):
    """Tells the other groups of the n-th piece. One with no tiles is the last."""
    fields = (piece.request, piece.first_row, piece.rows, piece.first_key, piece.tiles, piece.slot)
    fields += (piece.sight.shift, piece.sight.origin, piece.sight.key_from, piece.sight.key_to)
    index = gl.arange(0, 16, gl.BlockedLayout([1], [32], [1], [0]))
    note = index * 0
    for i in gl.static_range(len(fields)):
        note = gl.where(index == i, fields[i], note)
    shared.notes.index(n % NOTES).store(note)
    signal(shared.noted, n)


@gluon.jit
def _field(note, FIELD: gl.constexpr):
    return gl.sum(gl.where(gl.arange(0, 16, note.type.layout) == FIELD, note, 0), 0)


@gluon.jit
def _announced(shared, n):
    wait_for(shared.noted, n)
    x = shared.notes.index(n % NOTES).load(gl.BlockedLayout([16], [32], [4], [0]))
    sight = Sight(_field(x, 6), _field(x, 7), _field(x, 8), _field(x, 9))
    return Piece(
        _field(x, 0), _field(x, 1), _field(x, 2), _field(x, 3), _field(x, 4), _field(x, 5), sight
    )


@gluon.jit
def _load_keys(shared, descriptors, table, piece, at, tile, PAGE: gl.constexpr):
    latent, rope = descriptors
    BOX: gl.constexpr = latent.block_shape[3]
    HALF: gl.constexpr = latent.block_shape[4]
    pages = ()
    for box in gl.static_range(KEYS // BOX):
        key = at + box * BOX
        pages += (load_page(table, piece.request, key // PAGE, key < piece.sight.key_to),)
    for side in gl.static_range(2):
        half = 2 * tile + side
        wait_until_free(shared.freed, half)
        loaded = shared.loaded.index(half % HALVES)
        mbarrier.expect(loaded, KEYS * 2 * (HALF + (64 if side == 0 and rope is not None else 0)))
        for box in gl.static_range(KEYS // BOX):
            row, live = (at + box * BOX) % PAGE, clamp(piece.sight.key_to - at - box * BOX, 0, BOX)
            into = shared.halves.index(half % HALVES).slice(box * BOX, BOX)
            load_tile(latent, pages[box], row, live, side * HALF, loaded, into)
            if side == 0 and rope is not None:
                into = shared.ropes.index(tile % TILES).slice(box * BOX, BOX)
                load_tile(rope, pages[box], row, live, 0, loaded, into)


@gluon.jit
def _load(
    shared, descriptors, requests, table, split, walk, ROWS: gl.constexpr, PAGE: gl.constexpr
):
    tile, pieces = 0, 0
    while walking(walk, requests, split):
        piece, walk = next_piece(walk, requests, table, split, ROWS, KEYS)
        if piece.tiles > 0:
            _announce(shared, pieces, piece)
            for i in range(piece.tiles):
                _load_keys(
                    shared, descriptors, table, piece, piece.first_key + i * KEYS, tile + i, PAGE
                )
            tile, pieces = tile + piece.tiles, pieces + 1
    _announce(shared, pieces, Piece(0, 0, 0, 0, 0, 0, Sight(0, 0, 0, 0)))


@gluon.jit
def _query_rows(q, requests, piece, layout: gl.constexpr):
    row = gl.arange(0, 64, each_row(layout))
    flat = piece.first_row + row
    return offsets(q, flat // requests.heads, flat % requests.heads), row < piece.rows


@gluon.jit
def _stage_query(into, q, requests, piece, FIRST: gl.constexpr, WIDTH: gl.constexpr):
    rows, live = _query_rows(q, requests, piece, COALESCED)
    columns = gl.arange(0, into.shape[1], each_column(COALESCED))
    copy_async(into, pointers(q, rows, FIRST + columns), within(live, columns, WIDTH))


@gluon.jit
def _scores(shared, q_left, q_right, q_rope, tile, ROPE: gl.constexpr):
    # The index is 0. As a constant, Triton 3.9 would keep 20 operand descriptors in registers.
    q_right, q_rope = q_right.index(tile >> 31), q_rope.index(tile >> 31)
    scores = gl.zeros([64, KEYS], gl.float32, accumulator(KEYS))
    wait_for(shared.loaded, 2 * tile)
    keys = shared.halves.index(2 * tile % HALVES).permute((1, 0))
    scores = warpgroup_mma(q_left, keys, scores, use_acc=False, is_async=True)
    if ROPE:
        keys = shared.ropes.index(tile % TILES).permute((1, 0))
        scores = warpgroup_mma(q_rope, keys, scores, is_async=True)
    wait_for(shared.loaded, 2 * tile + 1)
    keys = shared.halves.index((2 * tile + 1) % HALVES).permute((1, 0))
    scores = warpgroup_mma(q_right, keys, scores, is_async=True)
    mbarrier.arrive(shared.issued.index(tile % TILES))
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def _score(shared, q_latent, q_rope, requests, split, lse, scale, ROPE: gl.constexpr):
    HALF: gl.constexpr = shared.halves.shape[2]
    layout: gl.constexpr = accumulator(KEYS)
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    right = gl.allocate_shared_memory(shared.halves.dtype, [1, 64, HALF], TILE)
    rope = gl.allocate_shared_memory(shared.halves.dtype, [1, 64, 64], TILE)
    row = gl.arange(0, 64, each_row(layout))
    tile, pieces = 0, 0
    piece = _announced(shared, pieces)
    while piece.tiles > 0:
        _stage_query(right.index(0), q_latent, requests, piece, HALF, HALF)
        if ROPE:
            _stage_query(rope.index(0), q_rope, requests, piece, 0, ROPE)
        async_copy.commit_group()
        rows, live = _query_rows(q_latent, requests, piece, operand)
        left = load_rows(q_latent, rows, live, gl.arange(0, HALF, each_column(operand)), HALF)
        limit = visible_keys(requests, piece.sight, (piece.first_row + row) // requests.heads)
        seen_by_all = visible_keys(requests, piece.sight, piece.first_row // requests.heads)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()

        top = gl.full([64], FLOOR, gl.float32, each_row(layout))
        total = gl.zeros([64], gl.float32, each_row(layout))
        for at in range(piece.first_key, piece.first_key + piece.tiles * KEYS, KEYS):
            scores = _scores(shared, left, right, rope, tile, ROPE)
            if (at + KEYS > seen_by_all) | (at < piece.sight.key_from):
                key = (at + gl.arange(0, KEYS, each_column(layout)))[None, :]
                visible = (key < limit[:, None]) & (key >= piece.sight.key_from)
                scores = gl.where(visible, scores, -float("inf"))
            weights, shrink, top, total = softmax_step(scores, scale, top, total)
            barrier()  # every warp has read the rope keys that the weights replace
            shared.ropes.index(tile % TILES).store(weights.to(shared.ropes.dtype))
            shared.shrinks.index(tile % TILES).store(shrink)
            fence_async_shared()
            signal(shared.scored, tile)
            tile += 1

        norm, row_lse = softmax_end(top, total)
        shared.norms.index(pieces % NORMS).store(norm)
        signal(shared.summed, pieces)
        if piece.slot < 0:
            gl.store(lse + piece.first_row + row, row_lse, row < piece.rows)
        else:
            gl.store(split.lse + piece.slot * 64 + row, row_lse, row < piece.rows)
        pieces += 1
        piece = _announced(shared, pieces)


@gluon.jit
def _store_quarter(sums, piece, partial, out, QUARTER: gl.constexpr):
    WIDTH: gl.constexpr = sums.shape[1]
    row = gl.arange(0, 64, each_row(sums.type.layout))
    columns = QUARTER * WIDTH + gl.arange(0, WIDTH, each_column(sums.type.layout))
    if piece.slot < 0:
        store_rows(out.base, piece.first_row + row, row < piece.rows, columns, sums, 4 * WIDTH)
    else:
        store_rows(partial.base, piece.slot * 64 + row, row < piece.rows, columns, sums, 4 * WIDTH)


@gluon.jit
def _sum(shared, partial, out, SIDE: gl.constexpr):
    """Holds its half as two quarters: with four groups, no instruction may name 128 registers."""
    WIDTH: gl.constexpr = shared.halves.shape[2] // 2
    layout: gl.constexpr = accumulator(WIDTH)
    tile, pieces = 0, 0
    tiles = _announced(shared, pieces).tiles
    while tiles > 0:
        low, high = (
            gl.zeros([64, WIDTH], gl.float32, layout),
            gl.zeros([64, WIDTH], gl.float32, layout),
        )
        for i in range(tile, tile + tiles):
            weights, half = (
                shared.ropes.index(i % TILES),
                shared.halves.index((2 * i + SIDE) % HALVES),
            )
            wait_for(shared.scored, i)
            shrink = shared.shrinks.index(i % TILES).load(each_row(layout))[:, None]
            low, high = low * shrink, high * shrink
            if SIDE == 1:
                # Held back, this half keeps the tensor cores busy during the next tile's softmax.
                wait_for(shared.issued, gl.minimum(i + 1, tile + tiles - 1))
            low = warpgroup_mma(weights, half.slice(0, WIDTH, 1), low, is_async=True)
            high = warpgroup_mma(weights, half.slice(WIDTH, WIDTH, 1), high, is_async=True)
            low, high = warpgroup_mma_wait(0, deps=[low, high])
            signal(shared.freed, 2 * i + SIDE)

        wait_for(shared.summed, pieces)
        norm = shared.norms.index(pieces % NORMS).load(each_row(layout))[:, None]
        piece = _announced(shared, pieces)
        _store_quarter(low * norm, piece, partial, out, 2 * SIDE)
        _store_quarter(high * norm, piece, partial, out, 2 * SIDE + 1)
        tile, pieces = tile + tiles, pieces + 1
        tiles = _announced(shared, pieces).tiles


@gluon.jit
def paged_decode(
    q_latent, q_rope, latent_keys, rope_keys, requests, table, split, partial, out, lse, scale,
    LATENT: gl.constexpr, ROPE: gl.constexpr, PAGE: gl.constexpr, ROWS: gl.constexpr,
):  # fmt: skip
    probes = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    walk = begin_walk(requests, table, split, probes, ROWS, KEYS)
    dtype: gl.constexpr = latent_keys.dtype
    shared = Shared(
        gl.allocate_shared_memory(dtype, [HALVES, KEYS, LATENT // 2], TILE),
        barriers(HALVES),
        barriers(HALVES),
        gl.allocate_shared_memory(dtype, [TILES, KEYS, 64], TILE),
        gl.allocate_shared_memory(gl.float32, [TILES, ROWS], VECTOR),
        barriers(TILES),
        barriers(TILES),
        gl.allocate_shared_memory(gl.float32, [NORMS, ROWS], VECTOR),
        barriers(NORMS),
        gl.allocate_shared_memory(gl.int32, [NOTES, 16], VECTOR),
        barriers(NOTES),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_score, (shared, q_latent, q_rope, requests, split, lse, scale, ROPE)),
            (_sum, (shared, partial, out, gl.constexpr(0))),
            (_sum, (shared, partial, out, gl.constexpr(1))),
            (_load, (shared, (latent_keys, rope_keys), requests, table, split, walk, ROWS, PAGE)),
        ],
        [4, 4, 1],
        [160, 160, 40],
    )


def _copyable(q: Tensor) -> Tensor:
    """Queries reach shared memory 16 bytes at a time, which the compiler must be able to prove."""
    token, head, column = q.stride()
    if not q.shape[2] or (column == 1 and (token | head | q.data_ptr()) % 16 == 0):
        return q
    return q.new_empty(q.shape).copy_(q)


def refusal(call: Decode) -> str | None:
    """Why this kernel cannot take the call, if it cannot."""
    pages, latent, rope = call.cache[:3]
    if pages.dtype not in (torch.bfloat16, torch.float16):
        return "the cache is not bfloat16 or float16"
    if latent not in (256, 512) or rope not in (0, 16, 32, 48, 64):
        return f"latent {latent} with rope {rope} is not among its widths"
    if pages.shape[1] % 16:
        return "the page size is not a multiple of 16"
    return None if describable(pages) else "the cache's rows are not aligned to 16 bytes"


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    pages, latent = call.cache[:2]
    box = math.gcd(pages.shape[1], KEYS.value)
    arguments = {
        "latent_keys": describe(pages[..., :latent], 1, box, latent // 2),
        "rope_keys": describe(pages[..., latent:], 1, box, 64),
        "ROWS": 64,
    }
    call = call._replace(q_latent=_copyable(call.q_latent), q_rope=_copyable(call.q_rope))
    options = {"num_warps": 4, "maxnreg": 128}
    return launch_split(
        launch, target, call, Launch(paged_decode, (target.cores, 1), arguments, options)
    )
