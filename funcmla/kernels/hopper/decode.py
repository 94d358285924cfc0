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

from funcmla.kernels.arguments import NodeShape, view
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import begin_walk, slot_lses
from funcmla.kernels.device.dependent_launch import let_next_kernel_start
from funcmla.kernels.device.mods import clear_keys, decode_rows, masked, rescored
from funcmla.kernels.device.requests import visible_keys
from funcmla.kernels.device.segments import ends_segment, unit_for
from funcmla.kernels.device.selected_work import begin_lists
from funcmla.kernels.hopper.barriers import entry, signal, wait_for
from funcmla.kernels.hopper.compat import barrier
from funcmla.kernels.hopper.copies import copyable, finish_copies, prefetch_integers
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
    is_strided,
    load,
)
from funcmla.kernels.hopper.decode_sums import sum_half
from funcmla.kernels.hopper.descriptors import describable, describe
from funcmla.kernels.hopper.layouts import (
    accumulator,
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
from funcmla.kernels.hopper.segment_ends import give_ends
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
    tile, pieces, segments = 0, 0, 0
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
            if split.tree is not None:
                if ends_segment(split.tree, piece, at // KEYS, KEYS):
                    ends = settled(scale, top, total, shared.ropes.dtype, MODS)
                    give_ends(shared, segments, ends[0], ends[1])
                    top, total = no_keys(scale, accumulator(KEYS), MODS)
                    segments += 1

        if split.tree is None:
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
    MODS: gl.constexpr, SHAPE: gl.constexpr,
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
    results, unit = (split, out, lse), 0 if SHAPE is None else unit_for(split.tree, walk.share)
    # The scoring group gets the registers that the loader leaves.
    PLAIN_ROWS: gl.constexpr = 32 if requests.selected is None else LIST_REGISTERS
    COPYING: gl.constexpr = PLAIN_ROWS if PACKING is None else 48
    gl.warp_specialize(
        [
            (_score, (
                shared, buffers.listed, requests, split, lse, scale, ROPE, COPIED, STRIDED, MODS,
            )),
            (sum_half, (shared, results, unit, ROW_BYTES, gl.constexpr(0), NARROW, MODS, SHAPE)),
            (sum_half, (shared, results, unit, ROW_BYTES, gl.constexpr(1), NARROW, MODS, SHAPE)),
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
    can_narrow &= not call.invariant
    narrow, latent = can_narrow and call.rows > WIDE_ROWS, call.cache.latent
    shape = NodeShape(64, KEYS.value, latent, latent // 4, narrow=True, shuffled=True)
    arguments = {
        **_queries(call),
        **key_arguments(call, call.cache.latent // 2),
        "PACKING": call.cache.packing,
        "ROWS": 64,
        "KEYS": KEYS.value,
        "NARROW": narrow,
        "SHAPE": shape if call.invariant and call.requests.selected is None else None,
    }
    options = {"num_warps": 4, "maxnreg": 128}
    decode = Launch(paged_decode, (target.cores, 1), arguments, options)
    # A later call may have more new tokens, or fewer, unless its rows are always one token's.
    varies = can_narrow and call.requests.heads <= WIDE_ROWS and call.requests.selected is None
    others = [decode._replace(arguments={"NARROW": not narrow})] if varies else []
    return launch_split(launch, target, call, decode, others)
