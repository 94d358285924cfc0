"""The warp group of Hopper's float8 decode that turns each tile of keys into weights."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma_wait,
)

from funcmla.kernels.device.dependent_launch import let_next_kernel_start
from funcmla.kernels.device.formats import load_scale
from funcmla.kernels.device.mods import clear_keys, decode_rows, masked, remaining_scale, rescored
from funcmla.kernels.device.requests import visible_keys
from funcmla.kernels.device.segments import ends_segment
from funcmla.kernels.device.softmax import FLOOR, base_two, softmax_end
from funcmla.kernels.hopper.barriers import entry, signal, wait_for
from funcmla.kernels.hopper.compat import barrier, reinterpret
from funcmla.kernels.hopper.decode_loader import KEYS, announced
from funcmla.kernels.hopper.float8_operands import allocate_queries, load_queries, stage_queries
from funcmla.kernels.hopper.float8_products import start_float8_scores, start_widened_scores
from funcmla.kernels.hopper.layouts import VECTOR, accumulator, each_column, each_row
from funcmla.kernels.hopper.segment_ends import give_ends
from funcmla.kernels.hopper.transposed_softmax import BY_ROW, LIFT, total_of, weigh
from funcmla.kernels.hopper.transposed_sums import fold, store_lses, store_scales

# Narrow partial results are means of stored values times this, which fits the largest to float16.
IN_SLOTS = gl.constexpr(128.0)


class PieceRows(NamedTuple):
    """What is kept in shared memory about a piece's rows."""

    queries: Any
    scales: Any  # from a row's products to its scores
    limits: Any  # of the keys that each row sees


@gluon.jit
def allocate_rows(dtype: gl.constexpr, ROWS: gl.constexpr, LATENT: gl.constexpr):
    return PieceRows(
        allocate_queries(dtype, ROWS, LATENT),
        gl.allocate_shared_memory(gl.float32, [ROWS], VECTOR),
        gl.allocate_shared_memory(gl.int32, [ROWS], VECTOR),
    )


@gluon.jit
def _begin_piece(rows, softmax, q, requests, piece, scale, ROPE: gl.constexpr, MODS: gl.constexpr):
    """Stages the piece's queries, 16 at a time to keep the code short, and resets the softmax."""
    ROWS: gl.constexpr = rows.scales.shape[0]
    LATENT: gl.constexpr = rows.queries[0].shape[0] * rows.queries[0].shape[2]
    upcoming = load_queries(q, requests, piece, 0, LATENT, ROPE)
    by_part = reinterpret(rows.scales, gl.float32, [ROWS // 16, 16], VECTOR)
    for part in range(ROWS // 16):
        blocks = upcoming
        if ROWS > 16:
            upcoming = load_queries(q, requests, piece, part + 1, LATENT, ROPE)
        undo = stage_queries(rows.queries, blocks, part, q[0].base.dtype.element_ty)
        by_part.index(part).store(undo * scale)
    fence_async_shared()
    row = piece.first_row + gl.arange(0, ROWS, BY_ROW)
    rows.limits.store(visible_keys(requests, piece.sight, row // requests.heads))
    softmax.tops.store(gl.full_like(row, FLOOR, dtype=gl.float32))
    barrier()
    scales = rows.scales.load(BY_ROW)
    factors = base_two(gl.zeros_like(scales) + remaining_scale(scales, MODS))
    # With any smaller factor, the first score would not raise a top from its floor.
    softmax.factors.store(gl.maximum(factors, 2.0**-100))
    barrier()


@gluon.jit
def _queries_and_keys(scores, requests, piece, at):
    layout: gl.constexpr = scores.type.layout
    # The last term is 0. Were the rows the same for every tile, their heads and positions would be
    # kept in registers, and there are none to spare.
    row = gl.arange(0, scores.shape[1], each_column(layout)) + piece.first_row + (at >> 31)
    key = at + gl.arange(0, scores.shape[0], each_row(layout))
    return decode_rows(requests, piece, row[None, :]), key[:, None]


@gluon.jit
def _hide(scores, rows, requests, piece, at, MODS: gl.constexpr):
    queries, key = _queries_and_keys(scores, requests, piece, at)
    scores = masked(requests, scores, queries, key, MODS)
    limit = rows.limits.load(each_column(scores.type.layout))[None, :]
    return gl.where((key < limit) & (key >= piece.sight.key_from), scores, -float("inf"))


@gluon.jit
def _scores(
    shared, rows, softmax, tile, ROPE: gl.constexpr, COPIED: gl.constexpr, INVARIANT: gl.constexpr
):
    """Returns a tile's scores, and the rows' tops and factors."""
    ROWS: gl.constexpr = rows.scales.shape[0]
    by_row: gl.constexpr = each_column(accumulator(ROWS))
    wait_for(shared.loaded, tile)
    if rows.queries[0].dtype == gl.float16:
        # A loader that copies leaves this group fewer registers. But `PAIRS` sets the order in
        # which a score is summed, which invariant decode must keep.
        PAIRS: gl.constexpr = 32 if COPIED and ROWS == 64 and not INVARIANT else 64
        running = start_widened_scores(shared, rows.queries, tile, ROPE, PAIRS)
    else:
        if COPIED:
            fence_async_shared()
        running = start_float8_scores(shared, rows.queries, tile, ROPE)
    # Once the sums have started, these loads would queue behind their products.
    tops, factors = softmax.tops.load(by_row), softmax.factors.load(by_row)
    mbarrier.arrive(entry(shared.issued, tile))
    done = warpgroup_mma_wait(0, deps=(running[0], tops, factors) + running[1:])
    return gl.convert_layout(done[0], accumulator(ROWS), assert_trivial=True), done[1], done[2]


@gluon.jit
def _with_mods(scores, rows, requests, piece, clear, at, MODS: gl.constexpr):
    if MODS.score is not None:
        scores *= rows.scales.load(each_column(scores.type.layout))[None, :]
        queries, key = _queries_and_keys(scores, requests, piece, at)
        scores = rescored(requests, scores, 1.0, queries, key, MODS)
    if (at < clear[0]) | (at + KEYS > clear[1]):
        scores = _hide(scores, rows, requests, piece, at, MODS)
    return scores


@gluon.jit
def _norms_and_lses(rows, softmax, totals, MODS: gl.constexpr):
    total = total_of(totals)
    top = softmax.tops.load(BY_ROW) * remaining_scale(rows.scales.load(BY_ROW), MODS)
    norm, row_lse = softmax_end(top, total)
    return norm / 2**LIFT, gl.where(total == 0, -float("inf"), row_lse)


@gluon.jit
def _end_segment(shared, rows, softmax, n, totals, MODS: gl.constexpr):
    """Gives the sums the n-th segment's norms and LSEs, and resets the softmax."""
    norm, row_lse = _norms_and_lses(rows, softmax, totals, MODS)
    give_ends(shared, n, norm, row_lse)
    softmax.tops.store(gl.full_like(norm, FLOOR))
    barrier()
    return gl.zeros_like(totals)


@gluon.jit
def score(
    shared, rows, softmax, q, cache_scale, requests, split, lse, scale,
    ROPE: gl.constexpr, COPIED: gl.constexpr, NARROW: gl.constexpr, MODS: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = rows.scales.shape[0]
    INVARIANT: gl.constexpr = split.tree is not None
    stored_scale, tile, pieces, segments = load_scale(cache_scale), 0, 0, 0
    piece = announced(shared, pieces)
    while piece.tiles > 0:
        _begin_piece(rows, softmax, q, requests, piece, scale * stored_scale, ROPE, MODS)
        seen_by_all = visible_keys(requests, piece.sight, piece.first_row // requests.heads)
        clear = clear_keys(requests, piece, seen_by_all, MODS)
        totals = fold(gl.zeros([KEYS, ROWS], gl.float32, accumulator(ROWS)))
        for at in range(piece.first_key, piece.first_key + piece.tiles * KEYS, KEYS):
            scores, tops, factors = _scores(shared, rows, softmax, tile, ROPE, COPIED, INVARIANT)
            scores = _with_mods(scores, rows, requests, piece, clear, at, MODS)
            totals = weigh(softmax, tile, scores, tops, factors, totals)
            signal(shared.scored, tile)
            tile += 1
            if INVARIANT:
                if ends_segment(split.tree, piece, at // KEYS, KEYS):
                    totals = _end_segment(shared, rows, softmax, segments, totals, MODS)
                    segments += 1

        if not INVARIANT:
            norm, row_lse = _norms_and_lses(rows, softmax, totals, MODS)
            factor = stored_scale
            if NARROW and piece.slot >= 0:
                factor = gl.to_tensor(IN_SLOTS)
                store_scales(split, piece, gl.zeros_like(norm) + stored_scale / IN_SLOTS)
            entry(shared.norms, pieces).store(norm * factor)
            signal(shared.summed, pieces)
            store_lses(split, lse, piece, row_lse)
        pieces += 1
        piece = announced(shared, pieces)
    let_next_kernel_start()
