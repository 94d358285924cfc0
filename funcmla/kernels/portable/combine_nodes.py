"""Finishing the tree of each item that invariant decode split over several programs.

A task is a strip of some rows of all of an item's units. It climbs three levels at a time, and
leaves the new nodes in the item's first slots.
"""

import triton
import triton.language as tl

from funcmla.kernels.arguments import MERGED_WORDS
from funcmla.kernels.device.decode_work import first_slot, read_units
from funcmla.kernels.device.dependent_launch import wait_for_previous_kernel
from funcmla.kernels.device.nodes import (
    Node,
    Place,
    load_node,
    merged,
    root_lse,
    root_values,
    store_by_row,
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
def _merge_eight(tree, base, count, first, place, SHAPE: tl.constexpr):
    """Merges each line's nodes from `first` on, of which only 0 to `count` - 1 exist."""
    slot, nodes = (base + first).to(tl.int64), ()
    for i in tl.static_range(8):
        live = place.live & ((first + i).to(tl.uint32) < count.to(tl.uint32))
        own = Place(place.row, live, place.strip, place.columns)
        nodes += (load_node(tree, slot + i, own, SHAPE),)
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
    store_by_row(lse + row, root_lse(root), live & (strip == 0), root.blocks[0])


@triton.jit
def _run_task(tree, out, lse, record, top_row, rows, strip, SHAPE: tl.constexpr):
    """Merges `rows` of an item's rows, from `top_row` on."""
    first_row, _, _, _, base, low, high = record
    columns, parents = (tl.arange(0, STRIP) + strip * STRIP,), rows * 0
    # The scalars of decode's strip are read by other tasks too, so new ones go elsewhere.
    source, own = parents + strip * STRIP // SHAPE.strip, parents + strip + SHAPE.strips
    while parents != 1:
        parents = (high >> 3) - (low >> 3) + 1
        for first in range(0, rows * parents, LINES):
            line = (tl.arange(0, LINES) + first).to(tl.uint32)
            row = (line // parents.to(tl.uint32)).to(tl.int32)
            parent, live = line.to(tl.int32) - row * parents, row < rows
            child, place = parent * 8 - (low & 7), Place(top_row + row, live, source, columns)
            node = _merge_eight(tree, base, high - low + 1, child, place, SHAPE)
            if parents == 1:
                _store_root(out, lse, first_row + place.row, live, strip, node, SHAPE)
            else:
                tl.debug_barrier()
                place = Place(place.row, live, own, columns)
                store_node(tree, base + parent, place, node, SHAPE, node.blocks[0])
                tl.debug_barrier()
        low, high, source = low >> 3, high >> 3, own


@triton.jit
def combine_nodes(split, out, lse, SHAPE: tl.constexpr, EARLY: tl.constexpr):
    """Each record that decode may have written has several helper programs."""
    STRIPS: tl.constexpr = (SHAPE.words + STRIP - 1) // STRIP
    lane, index = tl.program_id(0) % split.lanes, tl.program_id(0) // split.lanes
    helper, helpers = index // 2, tl.num_programs(0) // split.lanes // 2
    if EARLY:
        wait_for_previous_kernel()
    record = read_units(split, first_slot(split, lane) + index % 2)
    _, rows, first_part, parts, _, low, high = record
    if parts > 0:
        # A task has enough rows to fill the lines, and to be a program's only one.
        programs, filling = parts * helpers, LINES // ((high >> 3) - (low >> 3) + 1)
        each = tl.maximum(ceil_div(rows, tl.maximum(programs // STRIPS, 1)), filling)
        start = tl.program_id(1) - first_part + helper * parts
        for task in range(start, ceil_div(rows, each) * STRIPS, programs):
            top_row = task // STRIPS * each
            count = tl.minimum(rows - top_row, each)
            _run_task(split.tree, out, lse, record, top_row, count, task % STRIPS, SHAPE)
