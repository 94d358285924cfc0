"""Invariant decode's segments: which program attends them, and where it leaves their states.

The line of work is that of `decode_work`, but an item is cut only between units. A unit is a whole
subtree of `nodes`, and falls to the share in which it begins. Each unit of a split item leaves one
node for `combine_nodes`. On its way up a subtree, a program keeps the left nodes on a stack.
Segments and units are given by the log2 of their tiles.
"""

import triton
import triton.language as tl

from funcmla.kernels.device.nodes import load_node, merged, store_node
from funcmla.kernels.device.requests import ceil_div
from funcmla.kernels.tiles import SHARE_UNITS

UNITS = tl.constexpr(SHARE_UNITS)
HIGHEST_UNIT = tl.constexpr(27)  # which holds any item


@triton.jit
def unit_for(tree, share):
    """Returns the least unit of which a share holds no more than it has slots for."""
    unit, least = tree.segment, ceil_div(share, UNITS)
    while (1 << unit < least) & (unit < HIGHEST_UNIT):
        unit += 1
    return unit


@triton.jit
def from_both_ends(group, groups):
    """Reorders a prompt's blocks, whose keys grow in number, so that any run of them is average."""
    return tl.where(group % 2 == 0, group // 2, groups - 1 - group // 2)


@triton.jit
def at_unit(tile, first, stop, unit):
    """Returns the first of an item's tiles from `tile` on that begins a unit, or `stop`."""
    up = tl.minimum(((tile - 1 >> unit) + 1) << unit, stop)
    return tl.where(tile <= first, first, up).to(tl.int32)


@triton.jit
def first_unit_slot(split, lane, tile_zero, first_part, unit):
    """Returns the slot of a split item's first unit. Those of its other units follow.

    Slots go by the place on the line. An item may have two units more than its length in units,
    and no two split items begin in one share.
    """
    tree, parts = split.tree, tl.num_programs(1)
    lanes_first = split.lanes * parts * tree.depth + lane * (parts * (UNITS + 2) + 2)
    return lanes_first + (tile_zero >> unit).to(tl.int32) + 2 * first_part


@triton.jit
def segment_end(tree, tile, stop):
    return tl.minimum(((tile >> tree.segment) + 1) << tree.segment, stop)


@triton.jit
def ends_segment(tree, piece, tile, KEYS: tl.constexpr):
    return tile + 1 == segment_end(tree, tile, piece.first_key // KEYS + piece.tiles)


@triton.jit
def climb(split, lane, piece, unit, tile, depth, node, place, SHAPE: tl.constexpr):
    """Takes the leaf of the segment that holds `tile` as far up the tree as this program can.

    Returns the node, whether it is a whole item's, and the stack's new depth. Any other is stored.
    """
    tree, first = split.tree, piece.first_key // SHAPE.keys
    stack = (tl.program_id(1) * split.lanes + lane) * tree.depth
    end, path = segment_end(tree, tile, first + piece.tiles), tile >> tree.segment
    is_last = (end == first + piece.tiles) | ((piece.slot >= 0) & (end >> unit << unit == end))
    while (depth > 0) & (is_last | (path & 1 == 1)):
        depth, path = depth - 1, path >> 1
        node = merged(load_node(tree, stack + depth, place, SHAPE), node)
    is_whole = is_last & (piece.slot < 0)
    if not is_whole:
        slot = tl.where(is_last, piece.slot + (tile >> unit) - (first >> unit), stack + depth)
        # Several threads read each scalar, and one writes it.
        tl.debug_barrier()
        store_node(tree, slot, place, node, SHAPE)
        tl.debug_barrier()
    return node, is_whole, tl.where(is_last, 0, depth + 1)
