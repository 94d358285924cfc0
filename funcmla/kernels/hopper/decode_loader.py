"""Hopper decode's loader, which walks the work and reads by TMA, and the buffers that it fills."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from funcmla.kernels.device.decode_work import Piece, next_piece, walking, write_record
from funcmla.kernels.device.requests import Sight, clamp, load_page
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.hopper.barriers import barriers, entry, wait_until_free
from funcmla.kernels.hopper.copies import copy_rows, prefetch_bytes, query_rows, signal_copied
from funcmla.kernels.hopper.descriptors import load_tile
from funcmla.kernels.hopper.layouts import TILE, VECTOR, threads
from funcmla.kernels.hopper.mailbox import allocate_notes, read_note, write_note

ROWS = gl.constexpr(64)
KEYS = gl.constexpr(64)
# The loader is never more than three tiles or three notes ahead of the sums. So rings of these
# depths, for what is passed once a tile or once a piece, need no barrier to free them.
TILES = gl.constexpr(3)
PIECES = gl.constexpr(4)


class Shared(NamedTuple):
    """Buffers in shared memory, each followed by the barriers that say an entry is ready.

    Through `halves` go a piece's left queries, and then the two halves of each of its tiles.
    """

    halves: Any
    loaded: Any
    freed: Any
    ropes: Any
    right_queries: Any
    rope_queries: Any
    queries_loaded: Any
    shrinks: Any
    scored: Any
    issued: Any  # a tile's scores are under way; this only paces the sums
    norms: Any
    summed: Any
    notes: Any


@gluon.jit
def allocate(dtype: gl.constexpr, LATENT: gl.constexpr, HALVES: gl.constexpr):
    return Shared(
        gl.allocate_shared_memory(dtype, [HALVES, KEYS, LATENT // 2], TILE),
        barriers(HALVES),
        barriers(HALVES),
        gl.allocate_shared_memory(dtype, [TILES, KEYS, 64], TILE),
        gl.allocate_shared_memory(dtype, [1, ROWS, LATENT // 2], TILE),
        gl.allocate_shared_memory(dtype, [1, ROWS, 64], TILE),
        barriers(1),
        gl.allocate_shared_memory(gl.float32, [TILES, ROWS], VECTOR),
        barriers(TILES),
        barriers(2),
        gl.allocate_shared_memory(gl.float32, [TILES, ROWS], VECTOR),
        barriers(TILES),
        allocate_notes(PIECES),
    )


@gluon.jit
def holds_both_halves(split, ROW_BYTES: gl.constexpr):
    """Returns whether both halves of a tile's sums, not one, wait for the next tile's softmax.

    They then run beside it. With several lanes the products are the limit, so that pays. But it
    leaves the ring too short to hide DRAM, so the keys must be prefetched, which takes adjacent
    rows: `ROW_BYTES` is not 0.
    """
    return split.lanes > 1 if ROW_BYTES else False


@gluon.jit
def announce(shared, n, piece):
    fields = (piece.request, piece.first_row, piece.rows, piece.first_key, piece.tiles, piece.slot)
    fields += (piece.sight.shift, piece.sight.origin, piece.sight.key_from, piece.sight.key_to)
    write_note(shared.notes, n, fields)


@gluon.jit
def announced(shared, n):
    """Waits for the loader's n-th piece and returns it. A piece with no tiles marks the end."""
    x = read_note(shared.notes, n, 10)
    return Piece(x[0], x[1], x[2], x[3], x[4], x[5], Sight(x[6], x[7], x[8], x[9]))


@gluon.constexpr_function
def is_strided(q):
    """Returns whether queries come as a `View`, because TMA cannot read them as one run of rows."""
    return isinstance(q, gl.tuple)


@gluon.jit
def load_left_queries(shared, queries, requests, piece, half):
    wait_until_free(shared.freed, half)
    loaded, into = entry(shared.loaded, half), entry(shared.halves, half)
    HALF: gl.constexpr = shared.halves.shape[2]
    if is_strided(queries[0]):
        starts, live = query_rows(queries[0], requests, piece, 0, ROWS)
        copy_rows(into, starts, live, HALF)
        signal_copied(shared.loaded, half)
    else:
        mbarrier.expect(loaded, ROWS * HALF * 2)
        load_tile(queries[0], 0, piece.first_row, piece.rows, 0, loaded, into)


@gluon.jit
def load_other_queries(shared, queries, requests, piece, tile, ROPE: gl.constexpr):
    latent, rope = queries
    HALF: gl.constexpr = shared.halves.shape[2]
    wait_until_free(shared.scored, tile + TILES - 1)  # the tile before has been scored
    loaded, right = shared.queries_loaded.index(0), shared.right_queries.index(0)
    if is_strided(latent):
        starts, live = query_rows(latent, requests, piece, 0, ROWS)
        copy_rows(right, starts + HALF, live, HALF)
        if ROPE:
            starts, live = query_rows(rope, requests, piece, 0, ROWS)
            copy_rows(shared.rope_queries.index(0), starts, live, ROPE)
        signal_copied(shared.queries_loaded, 0)
    else:
        mbarrier.expect(loaded, ROWS * 2 * (HALF + (64 if ROPE else 0)))
        load_tile(latent, 0, piece.first_row, piece.rows, HALF, loaded, right)
        if ROPE:
            load_tile(rope, 0, piece.first_row, piece.rows, 0, loaded, shared.rope_queries.index(0))


@gluon.jit
def _load_boxes(shared, keys, table, piece, at, tile, left, PAGE: gl.constexpr):
    """Starts loading a tile of keys by TMA, in boxes that each lie in one page and one tile."""
    _, latent, rope = keys
    BOX: gl.constexpr = latent.block_shape[3]
    HALF: gl.constexpr = latent.block_shape[4]
    pages = ()
    for box in gl.static_range(KEYS // BOX):
        key = at + box * BOX
        pages += (load_page(table, piece.request, key // PAGE, key < piece.sight.key_to),)
    for side in gl.static_range(2):
        half = left + side
        wait_until_free(shared.freed, half)
        loaded = entry(shared.loaded, half)
        mbarrier.expect(loaded, KEYS * 2 * (HALF + (64 if side == 0 and rope is not None else 0)))
        for box in gl.static_range(KEYS // BOX):
            row, live = (at + box * BOX) % PAGE, clamp(piece.sight.key_to - at - box * BOX, 0, BOX)
            into = entry(shared.halves, half).slice(box * BOX, BOX)
            load_tile(latent, pages[box], row, live, side * HALF, loaded, into)
            if side == 0 and rope is not None:
                into = shared.ropes.index(tile % TILES).slice(box * BOX, BOX)
                load_tile(rope, pages[box], row, live, 0, loaded, into)


@gluon.jit
def prefetch_tile(
    pages, table, split, lane, piece, at, PAGE: gl.constexpr, ROW_BYTES: gl.constexpr
):
    """Prefetches this lane's part of a tile into L2, a thread to a run of rows.

    The other lanes that share the tile fetch the rest.
    """
    RUN: gl.constexpr = min(PAGE & -PAGE, KEYS)
    stop = gl.minimum(piece.first_key + piece.tiles * KEYS, at + KEYS)
    key = at + threads() * RUN
    wanted = key < gl.minimum(stop, piece.sight.key_to)
    page = load_page(table, piece.request, key // PAGE, wanted)
    size = RUN * ROW_BYTES // 16 // split.lanes * 16
    start = (pages.base + offsets(pages, page, key % PAGE)).to(gl.int64) + lane * size
    prefetch_bytes(start, gl.where(wanted, size, 0))


@gluon.jit
def load(
    shared, queries, keys, requests, table, split, walk,
    PAGE: gl.constexpr, ROPE: gl.constexpr, ROW_BYTES: gl.constexpr,
):  # fmt: skip
    """Walks this program's share, announces each piece, and loads its queries and keys.

    `keys` is the pages, and their latent and rope descriptors.
    """
    tile, pieces = 0, 0
    while walking(walk, requests):
        piece, extent, walk = next_piece(walk, requests, table, split, ROWS, KEYS)
        if piece.tiles > 0:
            load_left_queries(shared, queries, requests, piece, 2 * tile + pieces)
            announce(shared, pieces, piece)
            for at in range(piece.first_key, piece.first_key + piece.tiles * KEYS, KEYS):
                left = 2 * tile + pieces + 1
                _load_boxes(shared, keys, table, piece, at, tile, left, PAGE)
                if at == piece.first_key:
                    load_other_queries(shared, queries, requests, piece, tile, ROPE)
                elif ROW_BYTES > 0 and holds_both_halves(split, ROW_BYTES):
                    ahead = at + KEYS
                    prefetch_tile(keys[0], table, split, walk.lane, piece, ahead, PAGE, ROW_BYTES)
                tile += 1
            write_record(split, walk, piece, extent)
            pieces += 1
    write_note(shared.notes, pieces, ())
