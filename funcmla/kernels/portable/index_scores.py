"""The indexer's scores: Σ over heads of gate × relu(q · key), for a few tokens at a time.

A product's columns are the heads of one or more tokens. Every product has the same shape, so a
score has the same bits whether its token is decoded alone or lies inside a prompt.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.formats import dequantise, load_scale
from funcmla.kernels.device.requests import (
    MAX_LENGTH,
    ceil_div,
    clamp,
    load_page,
    locate_block,
    sight_in_table,
    visible_keys,
)
from funcmla.kernels.device.rows import load_rows, offsets

LEAST_SHARE = tl.constexpr(4)  # in tiles: less would not repay a program's loading of its queries


@dataclass(frozen=True)
class Shape:
    """What a kernel takes as `SHAPE`. A program scores `steps` × `tokens` tokens."""

    heads: int
    padded_heads: int
    width: int
    padded_width: int
    tokens: int
    steps: int
    page: int
    format: int
    block: int  # of the columns that share a scale; 0 if the whole cache shares one
    operands: str  # the name of the products' dtype in `triton.language`


class Operands(NamedTuple):
    q: Any  # [tokens, heads, width]
    gates: Any  # [tokens, heads]
    keys: Any  # [pages, page_size, width]
    scales: Any  # [pages, page_size, blocks], or None
    cache_scale: Any
    table: Any  # None: the pages are in order


@triton.jit
def _as_operand(stored, FORMAT: tl.constexpr, SHAPE: tl.constexpr):
    dtype: tl.constexpr = getattr(tl, SHAPE.operands)
    return stored if stored.dtype == dtype else dequantise(stored, dtype, FORMAT)


@triton.jit
def _load_step(operands, first, stop, SHAPE: tl.constexpr):
    """Returns the queries of one product, as [width, columns], and their gates."""
    column = tl.arange(0, SHAPE.tokens * SHAPE.padded_heads)
    token, head = first + column // SHAPE.padded_heads, column % SHAPE.padded_heads
    live, gates = (token < stop) & (head < SHAPE.heads), operands.gates
    rows, across = offsets(operands.q, token, head), tl.arange(0, SHAPE.padded_width)
    q = _as_operand(load_rows(operands.q, rows, live, across, SHAPE.width), 7, SHAPE)
    at = token.to(tl.int64) * gates.strides[0] + head.to(tl.int64) * gates.strides[1]
    return q.T, tl.load(gates.base + at, live, 0.0).to(tl.float32)


@triton.jit
def _pages_at(table, request, at, end, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    key = at if SHAPE.page % KEYS == 0 else at + tl.arange(0, KEYS)
    if table is None:
        return key // SHAPE.page
    else:
        return load_page(table, request, key // SHAPE.page, key < end)


@triton.jit
def _load_keys(operands, page, row, live, SHAPE: tl.constexpr):
    """Returns a tile's keys, and the factor that each one's finished score still lacks."""
    columns, scales = tl.arange(0, SHAPE.padded_width), operands.scales
    stored = load_rows(operands.keys, offsets(operands.keys, page, row), live, columns, SHAPE.width)
    keys = _as_operand(stored, SHAPE.format, SHAPE)
    if SHAPE.block == 0:
        return keys, load_scale(operands.cache_scale)
    elif SHAPE.block == SHAPE.width:
        return keys, tl.load(scales.base + offsets(scales, page, row), live, 0.0)[:, None]
    else:
        blocks = scales.base + offsets(scales, page, row)[:, None] + columns[None, :] // SHAPE.block
        return keys * tl.load(blocks, live[:, None] & (columns < SHAPE.width)[None, :], 0.0), 1.0


@triton.jit
def _score_share(
    operands, request, first, stop, lows, highs, out,
    STEPS: tl.constexpr, KEYS: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    """Scores this program's share of the keys. A token's run from its low to its high."""
    begin, end = MAX_LENGTH, 0
    for step in tl.static_range(STEPS):
        any_keys = lows[step] < highs[step]
        begin = tl.minimum(begin, tl.min(tl.where(any_keys, lows[step], MAX_LENGTH), 0))
        end = tl.maximum(end, tl.max(tl.where(any_keys, highs[step], 0), 0))
    tiles = tl.maximum(ceil_div(end, KEYS) - begin // KEYS, 0)
    share = tl.maximum(ceil_div(tiles, tl.num_programs(1)), LEAST_SHARE)
    start = (begin // KEYS + tl.minimum(tl.program_id(1) * share, tiles)) * KEYS
    end = tl.minimum(start + share * KEYS, end)
    if start < end:
        page, held = _pages_at(operands.table, request, start, end, KEYS, SHAPE), ()
        for step in tl.static_range(STEPS):
            held += (_load_step(operands, first + step * SHAPE.tokens, stop, SHAPE),)
        for done in range(0, end - start, KEYS):
            key = start + done + tl.arange(0, KEYS)
            keys, factor = _load_keys(operands, page, key % SHAPE.page, key < end, SHAPE)
            page = _pages_at(operands.table, request, start + done + KEYS, end, KEYS, SHAPE)
            for step in tl.static_range(STEPS):
                q, gates = held[step]
                products = tl.dot(keys, q, input_precision="ieee")
                terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * gates[None, :]
                terms = terms.reshape(KEYS, SHAPE.tokens, SHAPE.padded_heads)
                if SHAPE.heads < SHAPE.padded_heads:  # zero times an infinite key is NaN
                    real = tl.arange(0, SHAPE.padded_heads) < SHAPE.heads
                    terms = tl.where(real[None, None, :], terms, 0.0)
                token = first + step * SHAPE.tokens + tl.arange(0, SHAPE.tokens)
                rows = out.base + token.to(tl.int64) * out.strides[0] - lows[step]
                wanted = (key[:, None] >= lows[step][None, :]) & (
                    key[:, None] < highs[step][None, :]
                )
                tl.store(rows[None, :] + key[:, None], tl.sum(terms, 2) * factor, wanted)


@triton.jit
def _score_block(
    operands, request, first, stop, lows, highs, out, KEYS: tl.constexpr, SHAPE: tl.constexpr
):
    if SHAPE.steps > 1 and stop - first <= SHAPE.tokens:
        _score_share(operands, request, first, stop, lows, highs, out, 1, KEYS, SHAPE)
    else:
        _score_share(operands, request, first, stop, lows, highs, out, SHAPE.steps, KEYS, SHAPE)


@triton.jit
def score_keys(operands, requests, window, out, extents, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Scores a `window`: tokens from and to, and of the keys in range, how many to skip and take.

    `operands` and the results count tokens from the window's first. `extents` receives each token's
    number of scores, and its first local key.
    """
    STEPS: tl.constexpr = SHAPE.steps
    BLOCK: tl.constexpr = STEPS * SHAPE.tokens
    token_from, token_to, skipped, most = window
    slot = tl.program_id(0) + token_from // BLOCK
    starts, probes = requests.query_start, tl.arange(0, 128)
    request, first, last = locate_block(starts, requests.size, requests.tokens, slot, probes, BLOCK)
    stop = tl.minimum(tl.minimum(first + BLOCK, last), token_to)
    first = tl.maximum(first, token_from)
    if first < stop:
        sight = sight_in_table(requests, request, last, operands.table.capacity)
        low, lows, highs = tl.minimum(sight.key_from, MAX_LENGTH - skipped) + skipped, (), ()
        for step in tl.static_range(STEPS):
            token = first + step * SHAPE.tokens + tl.arange(0, SHAPE.tokens)
            count = tl.where(
                token < stop, clamp(visible_keys(requests, sight, token) - low, 0, most), 0
            )
            lows, highs = lows + (low + count * 0,), highs + (low + count,)
            extent, mine = (
                extents + 2 * (token - token_from),
                (token < stop) & (tl.program_id(1) == 0),
            )
            tl.store(extent, count, mine)
            tl.store(extent + 1, low + sight.origin, mine)
        first, stop = first - token_from, stop - token_from
        _score_block(operands, request, first, stop, lows, highs, out, KEYS, SHAPE)


@triton.jit
def score_ranges(
    operands, starts, ends, each, reach, most, out, KEYS: tl.constexpr, SHAPE: tl.constexpr
):
    """Scores keys `starts` to `ends`, but `most` at most, for requests of `each` tokens."""
    STEPS: tl.constexpr = SHAPE.steps
    BLOCK: tl.constexpr = STEPS * SHAPE.tokens
    request, block = (
        tl.program_id(0) // ceil_div(each, BLOCK),
        tl.program_id(0) % ceil_div(each, BLOCK),
    )
    first, lows, highs = request * each + block * BLOCK, (), ()
    stop = tl.minimum(first + BLOCK, (request + 1) * each)
    for step in tl.static_range(STEPS):
        token = first + step * SHAPE.tokens + tl.arange(0, SHAPE.tokens)
        low = (
            token * 0
            if starts is None
            else clamp(tl.load(starts + token, token < stop, 0), 0, reach)
        )
        high = clamp(tl.load(ends + token, token < stop, 0), 0, reach)
        lows, highs = lows + (low,), highs + (low + tl.minimum(high - low, most),)
    _score_block(operands, request, first, stop, lows, highs, out, KEYS, SHAPE)
