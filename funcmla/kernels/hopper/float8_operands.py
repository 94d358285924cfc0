"""Turning float8 keys and 16-bit queries into float16 operands, without rounding either.

A register of an operand is loaded with four float8, and widens to two registers. Rather than move
those to other threads, each goes to a product of its own, whose queries have the matching columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from funcmla.kernels.device.requests import clamp
from funcmla.kernels.device.rows import offsets, within
from funcmla.kernels.hopper.layouts import coalesced, each_column, each_row


@gluon.jit
def widen(pairs, SECOND: gl.constexpr):
    """Returns the first or the second of every two adjacent pairs of float8, as two float16."""
    convert: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 $0, " + (
        "b; }" if SECOND else "a; }"
    )
    return gl.inline_asm_elementwise(convert, "=r,r", [pairs], gl.float16, True, 2)


@gluon.jit
def by_column(pairs):
    """Regroups two keys' pairs of columns into two columns' pairs of keys."""
    shuffle: gl.constexpr = "prmt.b32 $0, $1, 0, 0x3120;"
    return gl.inline_asm_elementwise(shuffle, "=r,r", [pairs], gl.int16, True, 2)


@gluon.jit
def small_bfloat16(pairs, ODD: gl.constexpr):
    """Returns one column of two keys' pairs of float8, times 2^-120. NaN is not kept."""
    convert: gl.constexpr = (
        "{ .reg .b32 t; prmt.b32 t, $1, 0, " + ("0xB391" if ODD else "0xA280") + ";"
        "shl.b32 t, t, 4; and.b32 $0, t, 0x87F087F0; }"
    )
    return gl.inline_asm_elementwise(convert, "=r,r", [pairs], gl.bfloat16, True, 2)


@gluon.jit
def _load_block(q, rows, FIRST: gl.constexpr, COLUMNS: gl.constexpr, WIDTH: gl.constexpr):
    token, head, live = rows
    columns = FIRST + gl.arange(0, COLUMNS, each_column(live.type.layout.parent))
    at = (q.base + offsets(q, token, head))[:, None] + columns[None, :]
    return gl.load(at, within(live, columns, WIDTH), 0.0).to(gl.float32)


@gluon.jit
def _store_for_both_products(ring, index, block):
    ROWS: gl.constexpr = block.shape[0]
    HALF: gl.constexpr = block.shape[1] // 2
    pairs = block.to(gl.float16).reshape([ROWS, HALF // 2, 2, 2]).permute((0, 1, 3, 2))
    first, second = gl.split(pairs)
    ring.index(index).store(first.reshape([ROWS, HALF]))
    ring.index(index + 1).store(second.reshape([ROWS, HALF]))


@gluon.jit
def stage_queries(into, q_latent, q_rope, requests, piece, ROPE: gl.constexpr):
    """Stores a piece's queries in shared memory as float16, and returns each row's inverse scale.

    Each row is scaled into float16's range by a power of two, which that factor undoes.
    """
    ROWS: gl.constexpr = into[0].shape[1]
    LATENT: gl.constexpr = into[0].shape[0] * 64
    row = gl.arange(0, ROWS, each_row(coalesced(gl.num_warps())))
    flat = piece.first_row + row
    rows = flat // requests.heads, flat % requests.heads, row < piece.rows
    blocks = ()
    for first in gl.static_range(0, LATENT, 128):
        blocks += (_load_block(q_latent, rows, first, 128, LATENT),)
    if ROPE:
        blocks += (_load_block(q_rope, rows, 0, 64, ROPE),)
    largest = gl.zeros_like(row, dtype=gl.float32)
    for i in gl.static_range(len(blocks)):
        largest = gl.maximum(largest, gl.max(gl.abs(blocks[i]), 1))
    # This puts each row's largest between 2^14 and 2^15, unless the row is next to zero.
    exponent = clamp(largest.to(gl.int32, bitcast=True) >> 23, 77, 254)
    raised = ((268 - exponent) << 23).to(gl.float32, bitcast=True)[:, None]
    for i in gl.static_range(LATENT // 128):
        _store_for_both_products(into[0], 2 * i, blocks[i] * raised)
    if ROPE:
        _store_for_both_products(into[1], 0, blocks[LATENT // 128] * raised)
    fence_async_shared()
    return ((exponent - 14) << 23).to(gl.float32, bitcast=True)
