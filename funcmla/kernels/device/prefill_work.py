"""Which block of queries a prefill program takes, and how it ends."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.requests import (
    MAX_LENGTH,
    Sight,
    ceil_div,
    clamp,
    load_length,
    load_span,
    local_len,
    locate_block,
    visible_keys,
)
from funcmla.kernels.device.rows import within
from funcmla.kernels.device.schedule import scheduled_job
from funcmla.kernels.device.softmax import merge_pair


class Packed(NamedTuple):
    """Keys packed by request."""

    key_start: Any
    keys: Any
    band: Any  # heads whose keys fit in L2 together; it divides the head count
    content_heads: Any  # query heads to one head of the keys and values
    rope_heads: Any
    parts: Any  # into which each block's keys are cut; each writes a state of its own
    least: Any  # keys to a part, so that short blocks leave some parts empty
    scheduled: Any  # if not 0, `schedule` gives the order, and each request's own count of parts
    schedule: Any


class Results(NamedTuple):
    """Where a call ends. Each is `[tokens, heads, ...]`, and the parts' have `[parts]` before."""

    out: Any
    wide: Any  # in float32: the state that is carried in, and the result if it stays wide
    lse: Any
    resumes: Any
    stays_wide: Any
    part_outs: Any
    part_softmax: Any  # `top`, not yet scaled, and `total`: a large LSE would round the total away


class Block(NamedTuple):
    """Keys are numbered from the request's first, which is packed at `key_base`."""

    request: Any
    head: Any
    first_token: Any
    rows: Any  # 0 or less: an idle program
    key_base: Any
    seen_by_all: Any  # but for a mask
    seen_by_any: Any
    sight: Any
    clear_from: Any  # a mask hides nothing from this key up to `clear_to`
    clear_to: Any
    part: Any  # -1: all of the keys


@triton.jit
def _job_in_bands(packed, number, slots, heads):
    """Returns what `scheduled_job` does, for a call without a schedule.

    Blocks go a band of heads at a time, and within a band from the last query, which sees most
    keys. The last slot can hold only padding, so it goes after every band.
    """
    part = number * 0
    if packed.parts > 1:
        number, part = number // packed.parts, number % packed.parts
    last = slots - 1
    band, rest = number // (last * packed.band), number % (last * packed.band)
    head, slot = band * packed.band + rest % packed.band, last - 1 - rest // packed.band
    if number >= last * heads:
        head, slot = number - last * heads, last
    return slot, head, part, packed.parts


@triton.jit
def find_block(requests, packed, number, probes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Returns the block of queries, and the part of its keys, that is `number`-th in the work."""
    slots = ceil_div(requests.tokens, ROWS) + requests.size
    if packed.scheduled:
        slot, head, part, parts = scheduled_job(
            packed.schedule, requests, number, probes, slots, ROWS
        )
    else:
        slot, head, part, parts = _job_in_bands(packed, number, slots, requests.heads)
    block = block_in_slot(requests, packed, slot, head, probes, ROWS)
    if parts > 1:
        size = tl.maximum(ceil_div(block.seen_by_any, parts), packed.least)
        block = _part_of(block, part, ceil_div(size, KEYS) * KEYS)
    return block


@triton.jit
def _part_of(block, part, size):
    """Returns the block with only that run of `size` keys, numbered from its first."""
    skipped = tl.minimum(part * size, block.seen_by_any)
    shift, origin, key_from, key_to = block.sight
    sight = Sight(shift, origin + skipped, key_from, tl.minimum(key_to - skipped, size))
    return Block(
        block.request, block.head, block.first_token, block.rows, block.key_base + skipped,
        clamp(block.seen_by_all - skipped, 0, size), tl.minimum(block.seen_by_any - skipped, size),
        sight, block.clear_from - skipped, tl.maximum(block.clear_to - skipped, 0), part,
    )  # fmt: skip


@triton.jit
def packed_keys(requests, packed, request):
    """Returns where a request's keys are packed, their count, its length and its keys' origin."""
    real = request < requests.size
    key_base = clamp(tl.load(packed.key_start + request, real, 0), 0, packed.keys)
    keys = clamp(tl.load(packed.key_start + request + 1, real, 0), key_base, packed.keys) - key_base
    if requests.seq_lens is None:
        # Without a causal mask, queries may outnumber keys and none of them is padding.
        length, origin = tl.where(requests.causal != 0, keys, MAX_LENGTH), keys * 0
    else:
        length = load_length(requests.seq_lens, request, real)
        key_from = load_length(requests.key_from, request, real & (requests.narrowed != 0))
        origin = local_len(requests, key_from)
    return key_base, keys, length, origin


@triton.jit
def block_in_slot(requests, packed, slot, head, probes, ROWS: tl.constexpr):
    request, first, stop = locate_block(
        requests.query_start, requests.size, requests.tokens, slot, probes, ROWS
    )
    rows, real = tl.minimum(stop - first, ROWS), request < requests.size
    key_base, keys, length, origin = packed_keys(requests, packed, request)
    clear_from, clear_to = keys * 0, keys * 0
    if requests.spans is not None:
        skipped, shown_to, clear_from, clear_to = load_span(requests, slot, real)
        key_base, origin, keys = key_base + skipped, origin + skipped, shown_to - skipped
        clear_from, clear_to = clear_from - skipped, tl.maximum(clear_to - skipped, 0)
    sight = Sight(length - stop, origin, keys * 0, keys)
    fewest, most = (
        visible_keys(requests, sight, first),
        visible_keys(requests, sight, first + rows - 1),
    )
    whole = slot * 0 - 1
    return Block(
        request, head, first, rows, key_base, fewest, most, sight, clear_from, clear_to, whole
    )


@triton.jit
def clear_tiles(block, KEYS: tl.constexpr, MODS: tl.constexpr):
    """Returns the first tile that needs no mask of any kind, and the first after it that does."""
    if MODS.mask is not None:
        stop = tl.minimum(block.seen_by_all, block.clear_to) // KEYS
        return clamp(ceil_div(block.clear_from, KEYS), 0, stop), stop
    else:
        return 0, block.seen_by_all // KEYS


@triton.jit
def first_row(requests, block):
    """Returns where the block's first result goes, among `[parts, tokens, heads]`."""
    token = tl.maximum(block.part, 0) * requests.tokens + block.first_token
    return token.to(tl.int64) * requests.heads + block.head


@triton.jit
def ending(results, block):
    """Returns the block's own `wide`, `resumes` and `stays_wide`, as a pointer and two flags."""
    wide = results.wide.base
    if block.part >= 0:
        wide = results.part_outs.base
    resumes = (block.part < 0) & (results.resumes != 0)
    return wide, resumes, (block.part >= 0) | (results.stays_wide != 0)


@triton.jit
def store_softmax(results, block, row, live, row_lse, top, total):
    if block.part < 0:
        tl.store(results.lse + row, row_lse, live)
    else:
        tl.store(results.part_softmax + 2 * row, top, live)
        tl.store(results.part_softmax + 2 * row + 1, total, live)


@triton.jit
def has_work(requests, block, results, index):
    """Returns whether a block must be attended. `index` is an arange as long as a block.

    A block that sees no key of this chunk leaves a carried state as it is, if that stays wide. A
    part without keys needs only its totals, which are written here.
    """
    if (block.seen_by_any == 0) & (block.part >= 0):
        row = first_row(requests, block) + index * requests.heads
        tl.store(results.part_softmax + 2 * row + 1, 0.0, index < block.rows)
    must_write = ((results.resumes == 0) | (results.stays_wide == 0)) & (block.part < 0)
    return (block.rows > 0) & ((block.seen_by_any > 0) | must_write)


@triton.jit
def finish_rows(sums, norm, row_lse, wide, lse, row, live, columns, resumes, VALUE: tl.constexpr):
    """Normalises the sums and merges the carried state in. `row` is token × heads + head."""
    result = sums * norm[:, None]
    if resumes:
        carried_lse = tl.load(lse + row, live, -float("inf"))
        at = wide + row[:, None] * VALUE + columns[None, :]
        carried = tl.load(at, within(carried_lse > -float("inf"), columns, VALUE), 0.0)
        result, row_lse = merge_pair(carried, carried_lse, result, row_lse)
    return result, row_lse
