"""Merging segments' states in a fixed binary tree, whose bits are the same wherever it is done.

Invariant decode cuts a token's keys into segments at fixed positions. Segment i is leaf i of the
tree. A program merges the leaves that it attends, and `combine_nodes` merges the rest with the same
function. Merging with an empty node changes no bit, so the tree may have any height.

Every product that meets a sum here is an explicit `fma`, as two kernels might fuse differently.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.rows import within
from funcmla.kernels.device.softmax import FLOOR, LN_2, LOG2_E

RUN = tl.constexpr(16)  # words of a row that are stored together, before those of the next row


class Node(NamedTuple):
    """Some rows' state: `out` is `blocks` × scale ÷ total, and `lse` is top + log(total).

    `scale` is a power of two, or 0. `blocks` is a tuple of tiles of words. A word is a float32 or,
    as a uint32, two float16s.
    """

    top: Any
    total: Any
    scale: Any
    blocks: Any


class Place(NamedTuple):
    """Which part of a stored node is meant. Each strip of columns has its own three scalars."""

    row: Any
    live: Any
    strip: Any
    columns: Any  # of each block, in words


@triton.jit
def packed(even, odd, factor):
    """Only Hopper's kernels pack words. In plain Triton, each half would take a register."""
    PTX: tl.constexpr = """{
        .reg .f32 even, odd; mul.f32 even, $1, $3; mul.f32 odd, $2, $3;
        cvt.rn.f16x2.f32 $0, odd, even;
    }"""
    return tl.inline_asm_elementwise(PTX, "=r,f,f,f", [even, odd, factor], tl.uint32, True, 1)


@triton.jit
def unpacked(words):
    PTX: tl.constexpr = """{
        .reg .b16 even, odd; mov.b32 {even, odd}, $2; cvt.f32.f16 $0, even; cvt.f32.f16 $1, odd;
    }"""
    return tl.inline_asm_elementwise(PTX, "=f,=f,r", [words], (tl.float32, tl.float32), True, 1)


@triton.jit
def leaf(lse, scale, blocks):
    """Returns the node of a segment whose `out` is `blocks` × `scale`."""
    empty = lse == -float("inf")
    total = tl.where(empty, 0.0, 1.0)
    return Node(tl.where(empty, FLOOR, lse), total, total * scale, blocks)


@triton.jit
def _mixed(left, right, left_share, right_share):
    if left.dtype == tl.uint32:
        PTX: tl.constexpr = "{ .reg .b32 x; mul.rn.f16x2 x, $2, $4; fma.rn.f16x2 $0, $1, $3, x; }"
        shares = packed(left_share, left_share, 1.0), packed(right_share, right_share, 1.0)
        operands = [left, right, shares[0][:, None], shares[1][:, None]]
        return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r", operands, tl.uint32, True, 1)
    else:
        return tl.fma(left, left_share[:, None], right * right_share[:, None])


@triton.jit
def merged(left, right):
    """The new scale is at least the weighted sum of the two, so the values never grow."""
    top = tl.maximum(left.top, right.top)
    a, b = tl.exp2((left.top - top) * LOG2_E), tl.exp2((right.top - top) * LOG2_E)
    bound = tl.fma(a, left.scale, b * right.scale).to(tl.int32, bitcast=True)
    power = (bound + (2**23 - 1)) & (255 << 23)
    inverse = ((254 << 23) - power).to(tl.float32, bitcast=True)
    shares, values = (a * (left.scale * inverse), b * (right.scale * inverse)), ()
    for i in tl.static_range(len(left.blocks)):
        values += (_mixed(left.blocks[i], right.blocks[i], shares[0], shares[1]),)
    total = tl.fma(a, left.total, b * right.total)
    return Node(top, total, power.to(tl.float32, bitcast=True), values)


@triton.jit
def root_lse(node):
    return tl.fma(tl.log2(node.total), LN_2, node.top)


@triton.jit
def root_values(node, BLOCK: tl.constexpr):
    """Returns a block of `out`, in float32. Adding 0 gives all zeros one sign."""
    words = node.blocks[BLOCK]
    factor = tl.where(node.total == 0, 0.0, node.scale / node.total)[:, None]
    if words.dtype == tl.uint32:
        even, odd = unpacked(words)
        pairs = tl.join(tl.fma(even, factor, 0.0), tl.fma(odd, factor, 0.0))
        return pairs.reshape(words.shape[0], 2 * words.shape[1])
    else:
        return tl.fma(words, factor, 0.0)


@triton.jit
def _pointers(tree, slot, place, SHAPE: tl.constexpr):
    """Returns pointers to the rows' first scalar, and to each block.

    A slot is `[words / RUN, rows, RUN]`, so that a warp's rows of an accumulator are adjacent.
    """
    slot, blocks = slot.to(tl.int64), ()
    scalars = tree.scalars + (slot * SHAPE.scalars + (place.strip * SHAPE.rows + place.row) * 4)
    rows = (tree.words.base + (slot * (SHAPE.rows * SHAPE.stride) + place.row * RUN))[:, None]
    for i in tl.static_range(len(place.columns)):
        column = tl.expand_dims(place.columns[i], -2)
        blocks += (rows + column % RUN + column // RUN * (RUN * SHAPE.rows),)
    return scalars, blocks


@triton.jit
def load_node(tree, slot, place, SHAPE: tl.constexpr):
    """Rows that are not live are empty."""
    scalars, blocks = _pointers(tree, slot, place, SHAPE)
    live, values = place.live, ()
    top, total = tl.load(scalars, live, FLOOR), tl.load(scalars + 1, live, 0.0)
    scale = tl.load(scalars + 2, live, 0.0)
    for i in tl.static_range(len(blocks)):
        values += (tl.load(blocks[i], within(live, place.columns[i], SHAPE.words), 0),)
    return Node(top, total, scale, values)


@triton.jit
def store_by_row(pointers, values, live, beside):
    """Stores one number for each row, by way of a tile like `beside`, if that is not None.

    Otherwise Triton would load and compute the numbers a second time, in this store's layout.
    """
    if beside is None:
        tl.store(pointers, values, live)
    else:
        is_first = (tl.arange(0, beside.shape[1]) == 0)[None, :]
        tile = tl.where(is_first, values[:, None], beside.to(tl.float32, bitcast=True))
        tl.store(pointers[:, None].broadcast_to(tile.shape), tile, live[:, None] & is_first)


@triton.jit
def store_node(tree, slot, place, node, SHAPE: tl.constexpr, beside=None):
    scalars, blocks = _pointers(tree, slot, place, SHAPE)
    for i in tl.static_range(3):
        store_by_row(scalars + i, node[i], place.live, beside)
    for i in tl.static_range(len(blocks)):
        tl.store(blocks[i], node.blocks[i], within(place.live, place.columns[i], SHAPE.words))
