"""Absorbed attention over pages on Hopper, 64 query rows at a time, in four warp groups.

One walks the work and loads. One does scores and softmax, with half of the query in registers,
which leaves shared memory for a ring of five half tiles. Two each sum half of the output. A tile's
weights overwrite its rope part.

Code that runs once costs a microsecond for every 300 instructions, as it is fetched from DRAM, and
three times that once keys are loading. So everything outside the loops is kept short.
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

from funcmla.kernels.arguments import view
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import begin_walk, slot_lses, slot_scales, slot_sums
from funcmla.kernels.device.dependent_launch import let_next_kernel_start
from funcmla.kernels.device.formats import fitting
from funcmla.kernels.device.mods import clear_keys, decode_rows, masked, rescored
from funcmla.kernels.device.requests import visible_keys
from funcmla.kernels.device.selected_work import begin_lists
from funcmla.kernels.hopper.barriers import entry, signal, wait_for
from funcmla.kernels.hopper.compat import barrier
from funcmla.kernels.hopper.copies import copyable, finish_copies, prefetch_integers, store_sums
from funcmla.kernels.hopper.decode_limits import (
    key_arguments,
    loads_by_tma,
    row_refusal,
    shared_refusal,
)
from funcmla.kernels.hopper.decode_loader import (
    KEYS,
    TILES,
    allocate,
    announced,
    holds_both_halves,
    is_strided,
    load,
)
from funcmla.kernels.hopper.descriptors import describable, describe
from funcmla.kernels.hopper.layouts import (
    accumulator,
    coalesced,
    each_column,
    each_row,
    hide_from,
    in_every_warp,
    keys_from,
)
from funcmla.kernels.hopper.row_loader import (
    Buffers,
    allocate_listed,
    allocate_staging,
    load_by_row,
)
from funcmla.kernels.hopper.softmax import no_keys, settled, weigh
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target

# The loader's, for a selection. Later releases spill in the scoring loop unless it leaves more.
LIST_REGISTERS = gl.constexpr(48 if triton.__version__.startswith("3.6.") else 40)

# Up to so many rows, finding the scales of float16 partial results costs more than they save.
WIDE_ROWS = 32


@gluon.jit
def _add_rope_scores(scores, shared, q_rope, tile):
    keys = shared.ropes.index(tile % TILES).permute((1, 0))
    return warpgroup_mma(q_rope, keys, scores, is_async=True)


@gluon.jit
def _scores(
    shared, listed, q_left, tile, pieces,
    ROPE: gl.constexpr, COPIED: gl.constexpr, STRIDED: gl.constexpr,
):  # fmt: skip
    """Returns a tile's scores, with -inf for the entries of a selection that are skipped."""
    left = 2 * tile + pieces + 1
    # The index is 0. As a constant, Triton 3.9 would keep 20 operand descriptors in registers.
    q_right, q_rope = shared.right_queries.index(tile >> 31), shared.rope_queries.index(tile >> 31)
    scores = gl.zeros([64, KEYS], gl.float32, accumulator(KEYS))
    wait_for(shared.loaded, left)
    if COPIED:
        fence_async_shared()
    keys = entry(shared.halves, left).permute((1, 0))
    scores = warpgroup_mma(q_left, keys, scores, use_acc=False, is_async=True)
    wait_for(shared.queries_loaded, pieces)
    if STRIDED and not COPIED:
        fence_async_shared()
    if ROPE and not COPIED:
        scores = _add_rope_scores(scores, shared, q_rope, tile)
    wait_for(shared.loaded, left + 1)
    if COPIED:
        fence_async_shared()
        if listed is not None:
            in_each_thread: gl.constexpr = each_column(
                gl.BlockedLayout([1, 2], [32, 1], [4, 1], [1, 0])
            )
            words, word = entry(listed, tile).load(in_each_thread), gl.arange(0, 2, in_each_thread)
            low, high = gl.sum(words * (1 - word), 0), gl.sum(words * word, 0)
        if ROPE:
            scores = _add_rope_scores(scores, shared, q_rope, tile)
    keys = entry(shared.halves, left + 1).permute((1, 0))
    scores = warpgroup_mma(q_right, keys, scores, is_async=True)
    signal(shared.issued, tile)
    scores = warpgroup_mma_wait(0, deps=[scores])
    if listed is not None:
        if low & high != -1:
            key = gl.arange(0, KEYS, each_column(accumulator(KEYS)))[None, :]
            bits = gl.where(key & 32 == 0, low, high) >> (key & 6)
            scores = gl.where(bits & (1 << (key & 25)) != 0, scores, -float("inf"))
    return scores


@gluon.jit
def _hide(scores, requests, piece, queries, at, COPIED: gl.constexpr, MODS: gl.constexpr):
    layout: gl.constexpr = scores.type.layout
    scores = masked(requests, scores, queries, keys_from(at, scores), MODS)
    # The last term is 0. It keeps the tokens out of the registers that a copying loader leaves.
    first_row = piece.first_row + (at >> 31) if COPIED else piece.first_row
    token = (first_row + gl.arange(0, 64, each_row(layout))) // requests.heads
    scores = gl.where(keys_from(at, scores) >= piece.sight.key_from, scores, -float("inf"))
    return hide_from(scores, visible_keys(requests, piece.sight, token) - at)


@gluon.jit
def _score(
    shared,
    listed,
    requests,
    split,
    lse,
    scale,
    ROPE: gl.constexpr,
    COPIED: gl.constexpr,
    STRIDED: gl.constexpr,
    MODS: gl.constexpr,
):
    rows: gl.constexpr = each_row(accumulator(KEYS))
    tile, pieces = 0, 0
    piece = announced(shared, pieces)
    while piece.tiles > 0:
        seen_by_all = visible_keys(requests, piece.sight, piece.first_row // requests.heads)
        clear_from, clear_to = clear_keys(requests, piece, seen_by_all, MODS)
        queries = decode_rows(requests, piece, (piece.first_row + gl.arange(0, 64, rows))[:, None])
        half = 2 * tile + pieces
        wait_for(shared.loaded, half)
        left = entry(shared.halves, half).load(gl.DotOperandLayout(0, accumulator(KEYS), 2))
        fence_async_shared()
        signal(shared.freed, half)

        top, total = no_keys(scale, accumulator(KEYS), MODS)
        for at in range(piece.first_key, piece.first_key + piece.tiles * KEYS, KEYS):
            scores = _scores(shared, listed, left, tile, pieces, ROPE, COPIED, STRIDED)
            scores = rescored(requests, scores, scale, queries, keys_from(at, scores), MODS)
            if listed is None:
                if (at + KEYS > clear_to) | (at < clear_from):
                    scores = _hide(scores, requests, piece, queries, at, COPIED or STRIDED, MODS)
            weights, shrink, top, total = weigh(scores, scale, top, total, MODS)
            barrier()  # every warp has read the rope keys that the weights replace
            shared.ropes.index(tile % TILES).store(weights.to(shared.ropes.dtype))
            shared.shrinks.index(tile % TILES).store(shrink)
            fence_async_shared()
            signal(shared.scored, tile)
            tile += 1

        norm, row_lse, _ = settled(scale, top, total, shared.ropes.dtype, MODS)
        shared.norms.index(pieces % TILES).store(norm)
        signal(shared.summed, pieces)
        row = gl.arange(0, 64, rows)
        lses = lse + piece.first_row if piece.slot < 0 else slot_lses(split) + piece.slot * 64
        gl.store(lses + row, row_lse, row < piece.rows)
        if listed is not None and requests.peaks is not None:
            peaks = requests.peaks + piece.first_row + row
            gl.atomic_max(peaks, top * scale, (row < piece.rows) & (norm != 0), "relaxed")
        pieces += 1
        piece = announced(shared, pieces)
    let_next_kernel_start()


@gluon.jit
def _store_half(base, first, rows, low, high, SIDE: gl.constexpr, NARROW: gl.constexpr):
    WIDTH: gl.constexpr = low.shape[1]
    store_sums(base, first, 1, rows, low, 2 * SIDE * WIDTH, 4 * WIDTH, NARROW)
    store_sums(base, first, 1, rows, high, (2 * SIDE + 1) * WIDTH, 4 * WIDTH, NARROW)


@gluon.jit
def _clear_rows(values, count):
    """Zeroes a half tile's first rows, which TMA cannot leave out, and which may hold NaN."""
    kept = gl.arange(0, KEYS, each_row(coalesced(4)))[:, None] >= count
    WIDTH: gl.constexpr = values.shape[1]
    for first in gl.static_range(0, WIDTH, 64):
        block = values.slice(first, 64, 1)
        block.store(gl.where(kept, block.load(coalesced(4)), 0.0))
    fence_async_shared()
    barrier()


@gluon.jit
def _sum(
    shared,
    split,
    out,
    ROW_BYTES: gl.constexpr,
    SIDE: gl.constexpr,
    NARROW: gl.constexpr,
    MODS: gl.constexpr,
):
    """Accumulates and stores one half of the output's columns, for every piece.

    It holds that half as two quarters: with four groups, no instruction may name 128 registers.
    """
    WIDTH: gl.constexpr = shared.halves.shape[2] // 2
    layout: gl.constexpr = accumulator(WIDTH)
    first, pieces = 0, 0
    tiles = announced(shared, pieces).tiles
    while tiles > 0:
        # Without a mask, the keys before the range are another chunk's, and so are no junk.
        if MODS.mask is not None:
            piece = announced(shared, pieces)
            if piece.first_key < piece.sight.key_from:
                wait_for(shared.scored, first)
                values = entry(shared.halves, 2 * first + pieces + 1 + SIDE)
                _clear_rows(values, piece.sight.key_from - piece.first_key)
        low = gl.zeros([64, WIDTH], gl.float32, layout)
        high = gl.zeros([64, WIDTH], gl.float32, layout)
        stop = first + tiles
        gl.assume(stop > first)
        for i in range(first, stop):
            half = 2 * i + pieces + 1 + SIDE
            weights, values = shared.ropes.index(i % TILES), entry(shared.halves, half)
            wait_for(shared.scored, i)
            shrink = shared.shrinks.index(i % TILES).load(each_row(layout))[:, None]
            low, high = low * shrink, high * shrink
            # Held back, the sums keep the tensor cores busy during the next tile's softmax.
            held = True if SIDE == 1 else holds_both_halves(split, ROW_BYTES)
            wait_for(shared.issued, i + 1, (i + 1 < stop) & held)
            low = warpgroup_mma(weights, values.slice(0, WIDTH, 1), low, is_async=True)
            high = warpgroup_mma(weights, values.slice(WIDTH, WIDTH, 1), high, is_async=True)
            low, high = warpgroup_mma_wait(0, deps=[low, high])
            signal(shared.freed, half)

        wait_for(shared.summed, pieces)
        factor = shared.norms.index(pieces % TILES).load(each_row(layout))
        piece = announced(shared, pieces)
        if NARROW and piece.slot >= 0:
            largest = gl.maximum(gl.max(gl.abs(low), 1), gl.max(gl.abs(high), 1))
            norm, row = factor, gl.arange(0, 64, each_row(layout))
            factor, inverse = fitting(largest, 14)
            scales = slot_scales(split, SIDE) + piece.slot * 64
            gl.store(scales + row, inverse * norm, row < piece.rows)
        low, high = low * factor[:, None], high * factor[:, None]
        if piece.slot < 0:
            _store_half(out.base, piece.first_row, piece.rows, low, high, SIDE, False)
        else:
            partials = slot_sums(split, NARROW)
            _store_half(partials, piece.slot * 64, piece.rows, low, high, SIDE, NARROW)
        first, pieces = stop, pieces + 1
        tiles = announced(shared, pieces).tiles


@gluon.jit
def _load(
    shared, buffers, queries, keys, requests, table, split, walk,
    PAGE: gl.constexpr, ROPE: gl.constexpr, ROW_BYTES: gl.constexpr, PACKING: gl.constexpr,
):  # fmt: skip
    if keys[1] is None:
        pages = keys[0]
        load_by_row(
            shared, buffers, queries, pages, requests, table, split, walk, PAGE, ROPE, PACKING
        )
    else:
        load(shared, queries, keys, requests, table, split, walk, PAGE, ROPE, ROW_BYTES)
    finish_copies()


@gluon.jit
def paged_decode(
    q_latent, q_rope, pages, latent_keys, rope_keys, requests, table, split, out, lse, scale,
    LATENT: gl.constexpr, ROPE: gl.constexpr, PAGE: gl.constexpr, ROW_BYTES: gl.constexpr,
    ROWS: gl.constexpr, KEYS: gl.constexpr, PACKING: gl.constexpr, NARROW: gl.constexpr,
    MODS: gl.constexpr,
):  # fmt: skip
    COPIED: gl.constexpr = latent_keys is None
    STRIDED: gl.constexpr = is_strided(q_latent)
    prefetch_integers(requests.query_start, requests.size + 1)
    prefetch_integers(requests.key_to, requests.size)
    # The staging buffer for packed rows takes the place of a half tile.
    dtype: gl.constexpr = q_latent.base.dtype.element_ty if STRIDED else q_latent.dtype
    shared = allocate(dtype, LATENT, 5 if PACKING is None else 4)
    buffers = Buffers(
        None if requests.selected is None else allocate_listed(),
        None if PACKING is None else allocate_staging(),
    )
    fence_async_shared()
    if requests.selected is None:
        walk = begin_walk(requests, table, split, gl.program_id(0), in_every_warp(), ROWS, KEYS)
    else:
        let_next_kernel_start()
        walk = begin_lists(split, gl.program_id(0))
    # The scoring group gets the registers that the loader leaves.
    PLAIN_ROWS: gl.constexpr = 32 if requests.selected is None else LIST_REGISTERS
    COPYING: gl.constexpr = PLAIN_ROWS if PACKING is None else 48
    gl.warp_specialize(
        [
            (_score, (
                shared, buffers.listed, requests, split, lse, scale, ROPE, COPIED, STRIDED, MODS,
            )),
            (_sum, (shared, split, out, ROW_BYTES, gl.constexpr(0), NARROW, MODS)),
            (_sum, (shared, split, out, ROW_BYTES, gl.constexpr(1), NARROW, MODS)),
            (_load, (
                shared, buffers, (q_latent, q_rope), (pages, latent_keys, rope_keys),
                requests, table, split, walk, PAGE, ROPE, ROW_BYTES, PACKING,
            )),
        ],
        [4, 4, 4 if COPIED or STRIDED else 1],
        [160, 160, COPYING if COPIED or STRIDED else 24],
    )  # fmt: skip


def refusal(call: Decode) -> str | None:
    """Returns why this kernel cannot take the call, if it cannot."""
    by_tma = loads_by_tma(call) and not call.cache.format
    return shared_refusal(call) or (None if by_tma else row_refusal(call))


def _queries(call: Decode) -> dict[str, Any]:
    """Returns TMA descriptors if the rows run in token then head order, and otherwise views."""
    latent, rope = parts = call.q_latent, call.q_rope
    if all(describable(q) and q.stride(0) == q.stride(1) * q.shape[1] for q in parts if q.shape[2]):
        half = call.cache.latent // 2
        return {"q_latent": describe(latent, 1, 64, half), "q_rope": describe(rope, 1, 64, 64)}
    return {"q_latent": view(copyable(latent)), "q_rope": view(copyable(rope))}


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    can_narrow = call.q_latent.dtype == torch.bfloat16  # whose own rounding is coarser
    narrow = can_narrow and call.rows > WIDE_ROWS
    arguments = {
        **_queries(call),
        **key_arguments(call, call.cache.latent // 2),
        "PACKING": call.cache.packing,
        "ROWS": 64,
        "KEYS": KEYS.value,
        "NARROW": narrow,
    }
    options = {"num_warps": 4, "maxnreg": 128}
    decode = Launch(paged_decode, (target.cores, 1), arguments, options)
    # A later call may have more new tokens, or fewer, unless its rows are always one token's.
    varies = can_narrow and call.requests.heads <= WIDE_ROWS and call.requests.selected is None
    others = [decode._replace(arguments={"NARROW": not narrow})] if varies else []
    return launch_split(launch, target, call, decode, others)
