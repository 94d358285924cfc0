"""The indexer's scores: Σ over heads of gate × relu(q · key), for a few tokens at a time.

A product's columns are the heads of one or more tokens. Heads are always summed in one order, so a
score has the same bits whether its token is decoded alone or lies inside a prompt.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.formats import dequantise, load_scale
from funcmla.kernels.device.index_work import SAMPLE_GAP, find_share, key_count, measure
from funcmla.kernels.device.requests import MAX_LENGTH, ceil_div, clamp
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
    stages: int
    runs_in_thread: bool  # a thread holds the same two of every eight columns of a product
    ptx: bool  # the target takes NVIDIA's assembly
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


class Block(NamedTuple):
    """A request's tokens from `first` to `stop`, and its keys from `start`, where a tile begins."""

    request: Any
    first: Any
    stop: Any
    start: Any
    end: Any


class Output(NamedTuple):
    base: Any
    stride: Any  # between tokens
    sample: Any  # where in a token's row its sample begins, or None


@triton.jit
def _columns(TOKENS: tl.constexpr, HEADS: tl.constexpr):
    """Returns the token and the head in each of a product's columns.

    Four threads share a row of an accumulator, two columns at a time. So that their sums seldom
    cross, those four take different tokens if there are enough, or else quarters of the heads.
    """
    ABREAST: tl.constexpr = min(TOKENS, 4)
    column = tl.arange(0, TOKENS * HEADS)
    thread, run = column // 2 % 4, column // 8 % (HEADS // 8)
    quarter = column // HEADS % ABREAST * (4 // ABREAST) + thread // ABREAST
    token = column // (HEADS * ABREAST) * ABREAST + thread % ABREAST
    return token, quarter * (HEADS // 4) + run * 2 + column % 2


@triton.jit
def _accumulate(terms, gates, sums):
    """Returns `sums` plus the products along the last axis, which are fused in one at a time."""
    if terms.shape[2] == 1:
        return tl.fma(terms.reshape(sums.shape), gates.reshape(sums.shape), sums)
    else:
        pairs: tl.constexpr = (terms.shape[0], terms.shape[1], terms.shape[2] // 2, 2)
        even, odd = terms.reshape(pairs).split()
        even_gates, odd_gates = gates.reshape(pairs).split()
        return _accumulate(odd, odd_gates, _accumulate(even, even_gates, sums))


@triton.jit
def _runs_last(columns, TOKENS: tl.constexpr):
    KEYS: tl.constexpr = columns.shape[0]
    RUNS: tl.constexpr = columns.shape[1] // TOKENS // 8
    return columns.reshape(KEYS * TOKENS, RUNS, 8).permute(0, 2, 1)


@triton.jit
def _sum_heads(terms, gates, TOKENS: tl.constexpr, SHAPE: tl.constexpr):
    """Returns each key's gated sum for each token, in an order that does not depend on `TOKENS`.

    Left to itself, the compiler would fuse other products with their sums from token to token.
    No sum runs along merged axes, which Triton 3.6 gets wrong if their threads are unevenly spaced.
    """
    KEYS: tl.constexpr = terms.shape[0]
    ABREAST: tl.constexpr = min(TOKENS, 4)
    gates = gates[None, :].broadcast_to(terms.shape)
    if SHAPE.runs_in_thread:
        zeros = tl.zeros([KEYS * TOKENS, 8], tl.float32)
        runs = _accumulate(_runs_last(terms, TOKENS), _runs_last(gates, TOKENS), zeros)
    else:
        runs = tl.sum(_runs_last(tl.fma(terms, gates, tl.zeros_like(terms)), TOKENS), 2)
    quarters = tl.sum(runs.reshape(KEYS, TOKENS, 4, 2), 3)
    # Two adjacent quarters are added, and then two halves, whichever threads hold them.
    if ABREAST == 1:
        sums = tl.sum(tl.sum(quarters.reshape(KEYS, 1, 2, 2), 3), 2)
    elif ABREAST == 2:
        sums = tl.sum(tl.sum(quarters.reshape(KEYS, 2, 2, 2), 2), 1)
    else:
        sums = tl.sum(tl.sum(quarters.reshape(KEYS, TOKENS // 4, 2, 2, 4), 3), 2)
    return sums.reshape(KEYS, TOKENS)


@triton.jit
def _load_step(operands, first, stop, TOKENS: tl.constexpr, SHAPE: tl.constexpr):
    """Returns the queries of one product, as [width, columns], and their gates."""
    HEADS: tl.constexpr = SHAPE.padded_heads
    token, head = _columns(TOKENS, HEADS)
    token += first
    live, gates = (token < stop) & (head < SHAPE.heads), operands.gates
    rows, across = offsets(operands.q, token, head), tl.arange(0, SHAPE.padded_width)
    q = _as_operand(load_rows(operands.q, rows, live, across, SHAPE.width), 7, SHAPE)
    at = token.to(tl.int64) * gates.strides[0] + head.to(tl.int64) * gates.strides[1]
    return q.T, tl.load(gates.base + at, live, 0.0).to(tl.float32)


@triton.jit
def _entries_at(table, block, at, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Returns the table's entry for each of a tile's keys, or one if the tile lies in one page."""
    key = at if SHAPE.page % KEYS == 0 else at + tl.arange(0, KEYS)
    column = (tl.minimum(key, block.end - 1).to(tl.uint32) // SHAPE.page).to(tl.int32)
    if table is None:
        return column
    else:
        row = (table.first_row + block.request).to(tl.int64) * table.stride
        return tl.load(table.entries + row + column)


@triton.jit
def _first_entries(table, block, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Returns the first tile's. Later ones are read too, so that the loop finds them cached."""
    if SHAPE.page % KEYS == 0:
        sector = tl.arange(0, 128)
        at = (
            block.start
            + tl.minimum(sector * 8, (block.end - block.start) // SHAPE.page) * SHAPE.page
        )
        return tl.sum(tl.where(sector == 0, _entries_at(table, block, at, KEYS, SHAPE), 0), 0)
    else:
        return _entries_at(table, block, block.start, KEYS, SHAPE)


@triton.jit
def _load_keys(operands, entry, at, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Returns a tile's keys, and the factor that each one's finished score still lacks.

    A row past the last key is read all the same. It lies in some page, and its score is dropped.
    """
    page = entry if operands.table is None else clamp(entry, 0, operands.table.pages - 1)
    if SHAPE.page % KEYS == 0:
        first, row = at.to(tl.uint32) % SHAPE.page, tl.arange(0, KEYS)
    else:
        first, row = at * 0, (at + tl.arange(0, KEYS)).to(tl.uint32) % SHAPE.page
    columns, scales, live = tl.arange(0, SHAPE.padded_width), operands.scales, row == row
    rows = offsets(operands.keys, page, first) + row.to(tl.int64) * operands.keys.strides[1]
    keys = _as_operand(
        load_rows(operands.keys, rows, live, columns, SHAPE.width), SHAPE.format, SHAPE
    )
    if SHAPE.block == 0:
        return keys, load_scale(operands.cache_scale)
    else:
        own = scales.base + offsets(scales, page, first) + row.to(tl.int64) * scales.strides[1]
        if SHAPE.block == SHAPE.width:
            return keys, tl.load(own)[:, None]
        else:
            blocks = own[:, None] + columns[None, :] // SHAPE.block
            return keys * tl.load(blocks, (columns < SHAPE.width)[None, :], 0.0), 1.0


@triton.jit
def _store(at, scores, wanted, SHAPE: tl.constexpr):
    """On NVIDIA, threads write the scores that they hold. `tl.store` would first exchange them."""
    if SHAPE.ptx:
        store: tl.constexpr = (
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.f32 [$1], $2; } // $0"
        )
        tl.inline_asm_elementwise(
            store, "=r,l,f,r", [at.to(tl.int64), scores, wanted.to(tl.int32)], tl.int32, False, 1
        )
    else:
        tl.store(at, scores, wanted)


@triton.jit
def _score_tiles(
    operands, block, ranges, out, RANGE_OF: tl.constexpr,
    TOKENS: tl.constexpr, STEPS: tl.constexpr, KEYS: tl.constexpr, SHAPE: tl.constexpr,
):  # fmt: skip
    entry, held = _first_entries(operands.table, block, KEYS, SHAPE), ()
    for step in tl.static_range(STEPS):
        first = block.first + step * TOKENS
        token = first + tl.arange(0, TOKENS)
        low, count = RANGE_OF(ranges, token, token < block.stop)
        rows = out.base + token.to(tl.int64) * out.stride
        held += (_load_step(operands, first, block.stop, TOKENS, SHAPE) + (rows, low, count),)
    STAGES: tl.constexpr = SHAPE.stages
    HEADS: tl.constexpr = SHAPE.padded_heads
    for done in tl.range(0, block.end - block.start, KEYS, num_stages=STAGES):
        at = block.start + done
        keys, factor = _load_keys(operands, entry, at, KEYS, SHAPE)
        entry = _entries_at(operands.table, block, at + KEYS, KEYS, SHAPE)
        for step in tl.static_range(STEPS):
            q, gates, rows, low, count = held[step]
            products = tl.dot(keys, q, input_precision="ieee")
            terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL)
            if SHAPE.heads < SHAPE.padded_heads:  # zero times an infinite key is NaN
                terms = tl.where(_columns(TOKENS, HEADS)[1][None, :] < SHAPE.heads, terms, 0.0)
            scores = _sum_heads(terms, gates, TOKENS, SHAPE) * factor
            column = at + (tl.arange(0, KEYS)[:, None] - low[None, :])
            # As an unsigned number, a key before the first in range is past the last.
            wanted = column.to(tl.uint32) < count.to(tl.uint32)[None, :]
            _store(rows[None, :] + column, scores, wanted, SHAPE)
            if out.sample is not None:
                key = tl.arange(0, KEYS)[:, None] + (at if KEYS % SAMPLE_GAP else 0)
                place = out.sample + column.to(tl.uint32) // SAMPLE_GAP
                _store(rows[None, :] + place, scores, wanted & (key % SAMPLE_GAP == 0), SHAPE)


@triton.jit
def _score_block(
    operands, block, ranges, out, RANGE_OF: tl.constexpr, KEYS: tl.constexpr, SHAPE: tl.constexpr
):
    """Scores a block in as few products as will hold its tokens.

    `RANGE_OF(ranges, token, real)` gives some tokens' first keys, and how many keys they have.
    """
    TOKENS: tl.constexpr = SHAPE.tokens
    STEPS: tl.constexpr = SHAPE.steps
    # A narrower product gives the same bits only if it is laid out alike.
    NARROWS: tl.constexpr = SHAPE.runs_in_thread and SHAPE.ptx
    if NARROWS and TOKENS > 1 and block.stop - block.first == 1:
        _score_tiles(operands, block, ranges, out, RANGE_OF, 1, 1, KEYS, SHAPE)
    elif NARROWS and TOKENS > 2 and block.stop - block.first == 2:
        _score_tiles(operands, block, ranges, out, RANGE_OF, 2, 1, KEYS, SHAPE)
    elif STEPS > 1 and block.stop - block.first <= TOKENS:
        _score_tiles(operands, block, ranges, out, RANGE_OF, TOKENS, 1, KEYS, SHAPE)
    else:
        _score_tiles(operands, block, ranges, out, RANGE_OF, TOKENS, STEPS, KEYS, SHAPE)


@triton.jit
def _range_in_window(ranges, token, real):
    requests, window, span = ranges
    count = key_count(requests, window, span.sight, span.low, token)
    return span.low + token * 0, tl.where(real, count, 0)


@triton.jit
def _given_range(ranges, token, real):
    starts, ends, reach, most = ranges
    low = token * 0 if starts is None else clamp(tl.load(starts + token, real, 0), 0, reach)
    return low, clamp(clamp(tl.load(ends + token, real, 0), 0, reach) - low, 0, most)


@triton.jit
def score_keys(operands, requests, window, out, extents, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Scores a `window`, as `measure` takes it. `out` and `extents` begin at its first token.

    A row of `out` has room for the window's scores, which NaN pads to a multiple of eight, and
    then for their sample. A token's extent is its number of scores, its first local key, and a
    zero for `top_keys`.
    """
    BLOCK: tl.constexpr = SHAPE.steps * SHAPE.tokens
    table, token_from = operands.table, window[0]
    rows = Output(out.base - token_from.to(tl.int64) * out.strides[0], out.strides[0], window[3])
    request, passed, left = find_share(requests, table, window, tl.arange(0, 128), BLOCK, KEYS)
    while (left > 0) & (request <= requests.size):
        span = measure(requests, request, table, window, BLOCK, KEYS)
        if passed < span.blocks * span.tiles:
            item, tile = passed // span.tiles, passed % span.tiles
            # Early tokens see fewer keys, so blocks are taken from the two ends in turn.
            first = (
                span.first + tl.where(item % 2 == 0, item // 2, span.blocks - 1 - item // 2) * BLOCK
            )
            stop, tiles = tl.minimum(first + BLOCK, span.stop), tl.minimum(span.tiles - tile, left)
            ranges, token = (requests, window, span), first + tl.arange(0, BLOCK)
            extent, mine = extents + 3 * (token - token_from), (token < stop) & (tile == 0)
            count = _range_in_window(ranges, token, mine)[1]
            tl.store(extent, count, mine)
            padding = count[:, None] + tl.arange(0, 8)[None, :]
            at = rows.base + token.to(tl.int64)[:, None] * rows.stride + padding
            tl.store(at, float("nan"), padding < (ceil_div(count, 8) * 8)[:, None])
            tl.store(extent + 1, span.low + span.sight.origin, mine)
            tl.store(extent + 2, 0, mine)
            start = (span.low // KEYS + tile) * KEYS
            end = span.low + key_count(requests, window, span.sight, span.low, stop - 1)
            end = tl.minimum(end, start + tiles * KEYS)
            if tl.maximum(start, span.low) < end:
                block = Block(request, first, stop, start, end)
                _score_block(operands, block, ranges, rows, _range_in_window, KEYS, SHAPE)
            passed, left = passed + tiles, left - tiles
        if passed >= span.blocks * span.tiles:
            request, passed = request + 1, 0


@triton.jit
def score_ranges(
    operands, starts, ends, each, reach, most, out, KEYS: tl.constexpr, SHAPE: tl.constexpr
):
    """Scores keys `starts` to `ends`, but `most` at most, for requests of `each` tokens."""
    BLOCK: tl.constexpr = SHAPE.steps * SHAPE.tokens
    blocks, ranges = ceil_div(each, BLOCK), (starts, ends, reach, most)
    request = tl.program_id(0) // blocks
    first = request * each + tl.program_id(0) % blocks * BLOCK
    stop, token = tl.minimum(first + BLOCK, (request + 1) * each), first + tl.arange(0, BLOCK)
    low, count = _given_range(ranges, token, token < stop)
    first_tile = tl.min(tl.where(count > 0, low, MAX_LENGTH), 0) // KEYS
    end = tl.max(tl.where(count > 0, low + count, 0), 0)
    tiles = tl.maximum(ceil_div(end, KEYS) - first_tile, 0)
    share = tl.maximum(ceil_div(tiles, tl.num_programs(1)), LEAST_SHARE)
    start = (first_tile + tl.minimum(tl.program_id(1) * share, tiles)) * KEYS
    if start < end:
        block = Block(request, first, stop, start, tl.minimum(start + share * KEYS, end))
        rows = Output(out.base, out.strides[0], None)
        _score_block(operands, block, ranges, rows, _given_range, KEYS, SHAPE)
