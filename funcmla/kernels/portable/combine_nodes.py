"""Finishing the tree of each item that invariant decode split over several programs.

The programs are laid out as `combine`'s are. A task is a strip of some rows of all of an item's
units. It climbs three levels at a time, and leaves each new node in the slot of its first unit.
"""

import triton
import triton.language as tl

from funcmla.kernels.arguments import MERGED_WORDS
from funcmla.kernels.device.decode_work import read_record, read_units
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.nodes import (
    Node,
    Place,
    load_node,
    merged,
    root_lse,
    root_values,
    store_node,
)
from funcmla.kernels.device.requests import ceil_div
from funcmla.kernels.device.rows import store_rows

STRIP = tl.constexpr(MERGED_WORDS)
LINES = tl.constexpr(16)  # that are merged at once; a line is one row of eight adjacent nodes


@triton.jit
def _merge_run(nodes, FIRST: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 1:
        top, total, scale, blocks = nodes[FIRST]  # Triton 3.6 drops the names when it adds tuples
        return Node(top, total, scale, blocks)
    else:
        HALF: tl.constexpr = COUNT // 2
        return merged(_merge_run(nodes, FIRST, HALF), _merge_run(nodes, FIRST + HALF, HALF))


@triton.jit
def _slot_of(units, node, level):
    first_slot, first_unit, _ = units
    return first_slot + tl.maximum((node << level) - first_unit, 0)


@triton.jit
def _parents(tree, units, level, parent, place, SHAPE: tl.constexpr):
    """Returns each line's node three levels above `level`."""
    nodes = ()
    for i in tl.static_range(8):
        node = parent * 8 + i
        live = place.live & (node >= units[1] >> level) & (node <= units[2] >> level)
        own = Place(place.row, live, place.strip, place.columns)
        nodes += (load_node(tree, _slot_of(units, node, level), own, SHAPE),)
    return _merge_run(nodes, 0, 8)


@triton.jit
def _store_root(out, lse, row, live, strip, root, SHAPE: tl.constexpr):
    if SHAPE.narrow:
        half = tl.arange(0, 2 * STRIP)
        word = half // 2
        if SHAPE.shuffled:
            word = (word & -16) | (word & 3) << 2 | (word >> 2 & 3)
        columns = 2 * word + half % 2 + strip * 2 * STRIP
    else:
        columns = tl.arange(0, STRIP) + strip * STRIP
    store_rows(out.base, row, live, columns, root_values(root, 0), SHAPE.latent)
    tl.store(lse + row, root_lse(root), live & (strip == 0))


@triton.jit
def _run_task(tree, out, lse, first_row, units, top_row, rows, strip, SHAPE: tl.constexpr):
    """Merges `rows` of an item's rows, from `top_row` on."""
    columns, level, count = (tl.arange(0, STRIP) + strip * STRIP,), rows * 0, rows * 0
    # The scalars of decode's strip are read by other tasks too, so new ones go elsewhere.
    source, own = strip * STRIP // SHAPE.strip + level, strip + SHAPE.strips + level
    while count != 1:
        first_parent = units[1] >> level + 3
        count = (units[2] >> level + 3) - first_parent + 1
        for first in range(0, rows * count, LINES):
            line = tl.arange(0, LINES) + first
            row, parent, live = (
                top_row + line // count,
                first_parent + line % count,
                line < rows * count,
            )
            node = _parents(tree, units, level, parent, Place(row, live, source, columns), SHAPE)
            if count == 1:
                _store_root(out, lse, first_row + row, live, strip, node, SHAPE)
            else:
                tl.debug_barrier()
                slot = _slot_of(units, parent, level + 3)
                store_node(tree, slot, Place(row, live, own, columns), node, SHAPE)
                tl.debug_barrier()
        level, source = level + 3, own


@triton.jit
def combine_nodes(split, out, lse, SHAPE: tl.constexpr, EARLY: tl.constexpr):
    STRIPS: tl.constexpr = (SHAPE.words + STRIP - 1) // STRIP
    lane, helper = tl.program_id(0) % split.lanes, tl.program_id(0) // split.lanes
    helpers, slot = tl.num_programs(0) // split.lanes, 2 * (tl.program_id(1) * split.lanes + lane)
    if EARLY:
        wait_for_previous_kernel()
    first = read_record(split, slot) + read_units(split, slot)
    record = read_record(split, slot + 1) + read_units(split, slot + 1)
    halved = ((first[3] > 0) & (record[3] > 0)).to(tl.int32)
    if (first[3] > 0) & (helper & halved == 0):
        record = first
    first_row, rows, first_part, parts, first_slot, first_unit, last_unit = record
    if parts > 0:
        each = tl.maximum(LINES // ((last_unit >> 3) - (first_unit >> 3) + 1), 1)
        start = tl.program_id(1) - first_part + (helper >> halved) * parts
        for task in range(start, ceil_div(rows, each) * STRIPS, (helpers >> halved) * parts):
            top_row, units = task // STRIPS * each, (first_slot, first_unit, last_unit)
            count = tl.minimum(rows - top_row, each)
            _run_task(split.tree, out, lse, first_row, units, top_row, count, task % STRIPS, SHAPE)
