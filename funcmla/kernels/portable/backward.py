"""The gradients of attention over ragged, packed keys. `device/backward_work.py` has the plan.

A run of queries is some tokens times `HEADS` heads that share their keys, so that the matrix units
are filled even by one token.
"""

from typing import Any

import triton
import triton.language as tl

from funcmla.kernels.backward_call import Backward, launch_both, views
from funcmla.kernels.backward_tiles import backward_tiles
from funcmla.kernels.device.backward_work import (
    find_job,
    in_sight,
    queries_of,
    slot_count,
    tile_counts,
    tile_start,
    tile_weights,
    walk_in_slot,
)
from funcmla.kernels.device.mods import Rows
from funcmla.kernels.device.rows import load_rows, offsets, store_view
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import aligned, padded


@triton.jit
def _load_parts(parts, index, heads, live, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr):
    """Returns some rows' content, rope and value. The content stands in for a missing part."""
    tiles = ()
    for i in tl.static_range(3):
        if parts[i] is None:
            tiles += (tiles[0],)
        else:
            rows = offsets(parts[i], index, heads[i % 2])
            tiles += (load_rows(parts[i], rows, live, tl.arange(0, COLUMNS[i]), WIDTHS[i]),)
    return tiles


@triton.jit
def _load_queries(
    queries, sums, requests, first, stop, first_head,
    ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    token = tl.arange(0, ROWS) // HEADS + first
    head = tl.arange(0, ROWS) % HEADS + first_head
    live = tl.full([ROWS], 1, tl.int1) if WHOLE else token < stop
    at = sums + 2 * (head.to(tl.int64) * requests.tokens + token)
    own_sums = tl.load(at, live, float("inf")), tl.load(at + 1, live, 0.0)
    return _load_parts(queries, token, (head, head), live, WIDTHS, COLUMNS), token, head, own_sums


@triton.jit
def _load_keys(
    keys, packed, walk, first, stop, head,
    ROWS: tl.constexpr, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    key = tl.arange(0, ROWS) + first
    live = tl.full([ROWS], 1, tl.int1) if WHOLE else key < stop
    groups = head // packed.content_heads, head // packed.rope_heads
    return _load_parts(keys, key + walk.key_base, groups, live, WIDTHS, COLUMNS), key


@triton.jit
def _dot(a, b, total):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _walk_tiles(
    totals, own, tensors, requests, packed, listed, walk, first_head, scale,
    STEP: tl.constexpr, HEADS: tl.constexpr, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr,
    MODS: tl.constexpr, BY_KEY: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = STEP // HEADS if BY_KEY else STEP
    QUERY_AXIS: tl.constexpr = 0 if BY_KEY else 1  # along which a query's numbers are broadcast
    queries, keys, sums = tensors
    d_content, d_rope, d_value = totals
    counts, held = tile_counts(walk, STRIDE), own[0]
    if listed is not None:
        counts = counts[0], counts[0] * 0, counts[0] * 0
    for n in range(counts[0] - counts[2] if MASKED else counts[2]):
        at = tile_start(walk, counts, n, STRIDE, MASKED, BY_KEY)
        if BY_KEY:
            key = own[1]
            walked, token, head, own_sums = _load_queries(
                queries, sums, requests, at, walk.stop, first_head, STEP, HEADS, WIDTHS, COLUMNS,
                not MASKED,
            )  # fmt: skip
        else:
            _, token, head, own_sums = own
            walked, key = _load_keys(
                keys, packed, walk, at, walk.stop, first_head, STEP, WIDTHS, COLUMNS, not MASKED
            )
        products = _dot(held[0], walked[0].T, None)
        if keys[1] is not None:
            products = _dot(held[1], walked[1].T, products)
        d_weights = _dot(held[2], walked[2].T, None)

        token, key = tl.expand_dims(token, QUERY_AXIS), tl.expand_dims(key, 1 - QUERY_AXIS)
        rows = queries_of(walk, token, tl.expand_dims(head, QUERY_AXIS))
        shown = in_sight(requests, walk, token, key, BY_KEY) if MASKED else None
        if listed is not None:
            key = tl.load(listed.k_pos + walk.key_base + key, key < walk.sight.key_to, -1)
            shown, key = shown & (key >= 0), tl.maximum(key, 0)
            real = walk.request < requests.size
            request = tl.load(listed.request + walk.request, real, 0)
            position = tl.load(listed.q_pos + walk.request, real, 0)
            rows = Rows(request, rows.head, token, position, rows.origin)
        lse, delta = (
            tl.expand_dims(own_sums[0], QUERY_AXIS),
            tl.expand_dims(own_sums[1], QUERY_AXIS),
        )
        weights, sloped = tile_weights(requests, products, lse, rows, key, shown, scale, MODS)
        d_scores = sloped * (d_weights - delta)

        if BY_KEY and keys[2] is None:
            d_scores *= scale
            d_content = _dot(weights, walked[2], d_content)
        elif BY_KEY:
            d_value = _dot(weights, walked[2], d_value)
        d_content = _dot(d_scores, walked[0], d_content)
        if keys[1] is not None:
            d_rope = _dot(d_scores, walked[1], d_rope)
    return d_content, d_rope, d_value


@triton.jit
def ragged_backward(
    queries, keys, sums, gradients, requests, packed, listed, scale,
    CONTENT: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    CONTENT_COLUMNS: tl.constexpr, ROPE_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    MODS: tl.constexpr, BY_KEY: tl.constexpr,
):  # fmt: skip
    """A program holds `ROWS` rows, and walks over `STEP` at a time."""
    WIDTHS: tl.constexpr = CONTENT, ROPE, VALUE
    COLUMNS: tl.constexpr = CONTENT_COLUMNS, ROPE_COLUMNS, VALUE_COLUMNS
    HELD: tl.constexpr = ROWS if BY_KEY else ROWS // HEADS
    slots = slot_count(requests, packed, HELD, BY_KEY)
    slot, unit = find_job(tl.program_id(0), slots, packed.band, BY_KEY)
    walk = walk_in_slot(requests, packed, slot, tl.arange(0, 128), HELD, BY_KEY)
    if walk.count > 0:
        first_head, stop = unit * (SHARING if BY_KEY else HEADS), walk.first + walk.count
        if BY_KEY:
            own = _load_keys(
                keys, packed, walk, walk.first, stop, first_head, ROWS, WIDTHS, COLUMNS, False
            )
        else:
            own = _load_queries(
                queries, sums, requests, walk.first, stop, first_head, ROWS, HEADS, WIDTHS,
                COLUMNS, False,
            )  # fmt: skip
        totals = ()
        for i in tl.static_range(3):
            totals += (tl.zeros([ROWS, 1 if gradients[i] is None else COLUMNS[i]], tl.float32),)
        tensors = queries, keys, sums
        if BY_KEY and SHARING > HEADS:
            for head in range(first_head, first_head + SHARING, HEADS):
                totals = _walk_all(
                    totals, own, tensors, requests, packed, listed, walk, head, scale,
                    STEP, HEADS, WIDTHS, COLUMNS, MODS, BY_KEY,
                )  # fmt: skip
        else:
            totals = _walk_all(
                totals, own, tensors, requests, packed, listed, walk, first_head, scale,
                STEP, HEADS, WIDTHS, COLUMNS, MODS, BY_KEY,
            )  # fmt: skip
        index, head = own[1] + walk.key_base if BY_KEY else own[1], unit if BY_KEY else own[2]
        factor = 1.0 if BY_KEY and keys[2] is None else scale
        for i in tl.static_range(3):
            if gradients[i] is not None:
                values, columns = (
                    totals[i] * factor if i < 2 else totals[i],
                    tl.arange(0, COLUMNS[i]),
                )
                store_view(gradients[i], index, head, own[1] < stop, columns, values, WIDTHS[i])


@triton.jit
def _walk_all(
    totals, own, tensors, requests, packed, listed, walk, head, scale,
    STEP: tl.constexpr, HEADS: tl.constexpr, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr,
    MODS: tl.constexpr, BY_KEY: tl.constexpr,
):  # fmt: skip
    if listed is None:
        totals = _walk_tiles(
            totals, own, tensors, requests, packed, listed, walk, head, scale,
            STEP, HEADS, WIDTHS, COLUMNS, MODS, BY_KEY, MASKED=False,
        )  # fmt: skip
    return _walk_tiles(
        totals, own, tensors, requests, packed, listed, walk, head, scale,
        STEP, HEADS, WIDTHS, COLUMNS, MODS, BY_KEY, MASKED=True,
    )  # fmt: skip


def refusal(call: Backward) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Backward) -> None:
    given = [part for part in (*call.queries, *call.keys) if part is not None]
    tied, itemsize = call.keys.value is None, given[0].itemsize
    tiles = backward_tiles(target, call.widths, itemsize, tied, aligned(*given))
    assert tiles is not None

    def heads(by_key: bool) -> int:
        rows = tiles[1].keys if by_key else tiles[0].rows
        return min(call.sharing & -call.sharing, rows)

    def held(by_key: bool) -> tuple[int, int]:
        if by_key:
            return tiles[1].rows, call.sharing
        return tiles[0].rows // heads(False), heads(False)

    def start(by_key: bool, programs: int, shared: dict[str, Any]) -> None:
        tile, names = tiles[by_key], ("CONTENT_COLUMNS", "ROPE_COLUMNS", "VALUE_COLUMNS")
        arguments = {
            "queries": views(call.queries),
            "keys": views(call.keys),
            "listed": call.listed,
            "ROWS": tile.rows,
            "STEP": tile.keys,
            "HEADS": heads(by_key),
            "SHARING": call.sharing,
            **dict(zip(names, map(padded, call.widths), strict=True)),
        }
        launch(Launch(ragged_backward, (programs, 1), arguments | shared, tile.options(target)))

    launch_both(launch, call, held, start)
