"""Rings of barriers in shared memory, by which warp groups hand buffers to each other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from funcmla.kernels.hopper.compat import barrier


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr = 1):
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(ring.index(i), count=ARRIVALS)
    return ring


@gluon.jit
def entry(ring, n):
    """Returns the buffer or the barrier that a ring's n-th use takes."""
    return ring.index(n % ring.shape[0])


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
    """Arrives at a ring's barrier for its n-th use.

    One thread arrives for its whole group, so the group first waits for all of its warps.
    """
    barrier()
    mbarrier.arrive(ring.index(n % ring.shape[0]))
