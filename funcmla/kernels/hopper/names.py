"""Gluon calls that were renamed between Triton releases, and the layouts that kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def coalesced(warps):
    """Each thread moves 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def accumulator(columns, warps=4):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def each_row(layout):
    return gl.SliceLayout(1, layout)


@gluon.constexpr_function
def each_column(layout):
    return gl.SliceLayout(0, layout)


@gluon.jit
def threads():
    """Each thread's number in its group."""
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def keys_from(first, scores):
    """[1, keys]: an accumulator's columns, from `first` on, as one register plus constants."""
    key = gl.arange(0, scores.shape[1], each_column(scores.type.layout))
    return (first + (key & 6) + (key & -7))[None, :]


@gluon.jit
def hide_from(scores, limit):
    """An accumulator with -inf in each row's columns from its `limit` on."""
    key = gl.arange(0, scores.shape[1], each_column(scores.type.layout))
    # Only bits 1 and 2 of a column depend on the thread. With those moved across, each comparison
    # is against a constant, and the columns take no registers.
    reach = limit[:, None] - (key & 6)[None, :]
    return gl.where((key & -7)[None, :] < reach, scores, -float("inf"))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr = 1):
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(ring.index(i), count=ARRIVALS)
    return ring


@gluon.jit
def wait_for(ring, n, wanted=True):
    """Waits for the n-th use of a ring of barriers."""
    mbarrier.wait(ring.index(n % ring.shape[0]), n // ring.shape[0] & 1, wanted)


@gluon.jit
def wait_until_free(ring, n):
    """Waits for the use before the n-th to end. A new barrier lets the first lap through."""
    mbarrier.wait(ring.index(n % ring.shape[0]), (n // ring.shape[0] & 1) ^ 1)


@gluon.jit
def signal(ring, n):
    """One thread arrives for its whole group, so the group first waits for all of its warps."""
    barrier()
    mbarrier.arrive(ring.index(n % ring.shape[0]))
