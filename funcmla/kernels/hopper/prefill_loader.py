"""The two warps of Hopper prefill that take blocks of queries and load for them.

A program stays on its core and draws block numbers from a counter, so the next block's queries and
keys are on their way while the last one's result is stored.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from funcmla.kernels.device.dependent_launch import let_next_kernel_start, wait_for_previous_kernel
from funcmla.kernels.device.prefill_work import Block, find_block, has_work
from funcmla.kernels.device.requests import Sight, ceil_div, clamp
from funcmla.kernels.device.schedule import COUNTER, count_of_jobs
from funcmla.kernels.hopper.barriers import barriers, signal, wait_for, wait_until_free
from funcmla.kernels.hopper.descriptors import load_tile
from funcmla.kernels.hopper.layouts import TILE, threads
from funcmla.kernels.hopper.mailbox import allocate_notes, read_note, write_note

STAGES = gl.constexpr(2)
# The next block is drawn this many tiles from the end: in time, but late enough to balance well.
NOTICE = gl.constexpr(2)


class Shared(NamedTuple):
    """`queries` has a run of blocks for each group, and `key_tiles` has one for each stage."""

    queries: Any
    queries_loaded: Any
    queries_freed: Any
    key_tiles: Any
    keys_loaded: Any
    keys_freed: Any
    value_tiles: Any
    values_loaded: Any
    values_freed: Any
    notes: Any
    wanted: Any


@gluon.jit
def allocate(dtype: gl.constexpr, BLOCKS: gl.constexpr, KEYS: gl.constexpr, COLUMNS: gl.constexpr):
    return Shared(
        gl.allocate_shared_memory(dtype, [2 * BLOCKS, 64, 64], TILE),
        barriers(2),
        barriers(2),
        gl.allocate_shared_memory(dtype, [STAGES * BLOCKS, KEYS, 64], TILE),
        barriers(STAGES),
        barriers(STAGES, ARRIVALS=2),
        gl.allocate_shared_memory(dtype, [STAGES, KEYS, COLUMNS], TILE),
        barriers(STAGES),
        barriers(STAGES, ARRIVALS=2),
        allocate_notes(8),
        barriers(1),
    )


@gluon.jit
def clear_counter(schedule):
    let_next_kernel_start()
    gl.store(schedule + COUNTER, 0)


@gluon.jit
def _announce(shared, n, block, tiles):
    fields = (tiles, block.request, block.head, block.first_token, block.rows, block.key_base)
    fields += (block.seen_by_all, block.seen_by_any, block.sight.shift, block.sight.origin)
    fields += (block.sight.key_to, block.clear_from, block.clear_to, block.part)
    write_note(shared.notes, n, fields)


@gluon.jit
def announced(shared, n):
    """Waits for the program's n-th block, and returns it and its tile count, 0 at the end."""
    x = read_note(shared.notes, n, 14)
    sight = Sight(x[8], x[9], x[0] * 0, x[10])
    return Block(x[1], x[2], x[3], x[4], x[5], x[6], x[7], sight, x[11], x[12], x[13]), x[0]


@gluon.jit
def draw_blocks(shared, requests, packed, jobs, cleared, results):
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    number, n = gl.program_id(0), 0
    # If the kernel before this one is `clear_counter`, the inputs were ready before it began.
    if cleared == 0:
        wait_for_previous_kernel()
    if packed.scheduled:
        jobs = gl.minimum(count_of_jobs(packed.schedule, threads()), jobs)
    while number < jobs:
        block = find_block(requests, packed, number, threads(), 128, KEYS)
        if has_work(requests, block, results, gl.arange(0, 128, threads().type.layout)):
            # A block that sees no key takes one hidden tile, and so ends like any other.
            _announce(shared, n, block, gl.maximum(ceil_div(block.seen_by_any, KEYS), 1))
            wait_for(shared.wanted, n)
            n += 1
        if cleared | packed.scheduled:
            wait_for_previous_kernel()
            number = gl.atomic_add(packed.schedule + COUNTER, 1, sem="relaxed")
        number += gl.num_programs(0)
    write_note(shared.notes, n, ())
    let_next_kernel_start()


@gluon.jit
def _load_blocks(ring, run, loaded, parts, heads, row, live, CONTENT: gl.constexpr):
    BLOCKS: gl.constexpr = ring.shape[0] // 2
    CONTENT_BLOCKS: gl.constexpr = (CONTENT + 63) // 64
    mbarrier.expect(loaded, BLOCKS * ring.shape[1] * 64 * 2)
    for i in gl.static_range(BLOCKS):
        into = ring.index(run * BLOCKS + i)
        if i < CONTENT_BLOCKS:
            load_tile(parts[0], heads[0], row, live, i * 64, loaded, into)
        else:
            load_tile(parts[1], heads[1], row, live, (i - CONTENT_BLOCKS) * 64, loaded, into)


@gluon.jit
def _load_queries(shared, queries, block, n, CONTENT: gl.constexpr):
    for group in range(2):
        wait_until_free(shared.queries_freed, 2 * n + group)
        row, live = block.first_token + group * 64, clamp(block.rows - group * 64, 0, 64)
        loaded, heads = shared.queries_loaded.index(group), (block.head, block.head)
        _load_blocks(shared.queries, group, loaded, queries, heads, row, live, CONTENT)


@gluon.jit
def load(shared, queries, keys, value, packed, CONTENT: gl.constexpr):
    """Loads the queries, keys and values of each announced block.

    Tiles go backwards from a block's last, so those that need a mask come first.
    """
    KEYS: gl.constexpr = shared.key_tiles.shape[1]
    n, step = 0, 0
    block, tiles = announced(shared, n)
    while tiles > 0:
        groups = block.head // packed.content_heads, block.head // packed.rope_heads
        # Values trail keys by a tile, which is the order in which their stages come free.
        for left in range(tiles, -1, -1):
            at = (left - 1) * KEYS
            if left == gl.minimum(tiles, NOTICE):
                signal(shared.wanted, n)
            if left > 0:
                wait_until_free(shared.keys_freed, step)
                row, live = block.key_base + at, clamp(block.seen_by_any - at, 0, KEYS)
                stage, loaded = step % STAGES, shared.keys_loaded.index(step % STAGES)
                _load_blocks(shared.key_tiles, stage, loaded, keys, groups, row, live, CONTENT)
            if left == tiles:
                _load_queries(shared, queries, block, n, CONTENT)
            else:
                wait_until_free(shared.values_freed, step - 1)
                at += KEYS
                row, live = block.key_base + at, clamp(block.seen_by_any - at, 0, KEYS)
                stage, loaded = (step - 1) % STAGES, shared.values_loaded.index((step - 1) % STAGES)
                mbarrier.expect(loaded, KEYS * shared.value_tiles.shape[2] * 2)
                load_tile(value, groups[0], row, live, 0, loaded, shared.value_tiles.index(stage))
            step += 1
        n, step = n + 1, step - 1
        block, tiles = announced(shared, n)
