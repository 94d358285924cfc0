"""The register and shared-memory layouts that kernels share, and indices that suit them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def coalesced(warps):
    """Returns a layout in which each thread moves 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def accumulator(columns, bits=16):
    """`bits` are those of the operands."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def each_row(layout):
    return gl.SliceLayout(1, layout)


@gluon.constexpr_function
def each_column(layout):
    return gl.SliceLayout(0, layout)


@gluon.jit
def threads():
    """Returns each thread's number in its group."""
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def in_every_warp():
    """Returns an arange of which each warp holds all, so that reducing over it takes no barrier."""
    return gl.arange(0, 64, gl.BlockedLayout([2], [32], [4], [0]))


@gluon.jit
def keys_from(first, scores):
    """Returns the key of each of an accumulator's columns, from `first` on, as [1, keys].

    They are computed as one register plus constants.
    """
    key = gl.arange(0, scores.shape[1], each_column(scores.type.layout))
    return (first + (key & 6) + (key & -7))[None, :]


@gluon.jit
def hide_from(scores, limit):
    """Returns an accumulator with -inf in each row's columns from its `limit` on."""
    key = gl.arange(0, scores.shape[1], each_column(scores.type.layout))
    # Only bits 1 and 2 of a column depend on the thread. With those moved across, each comparison
    # is against a constant, and the columns take no registers.
    reach = limit[:, None] - (key & 6)[None, :]
    return gl.where((key & -7)[None, :] < reach, scores, -float("inf"))


@gluon.jit
def pack(weights, dtype: gl.constexpr):
    """Packs two weights into each 32 bits. Kept singly, they would be repacked at each step."""
    low, high = gl.split(weights.reshape([64, weights.shape[1] // 2, 2]))
    convert: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(convert, "=r,r,r", [low, high], gl.int32, True, 1)
