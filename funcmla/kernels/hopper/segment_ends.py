"""Passing each segment's norms and LSEs from the scoring group to the two summing groups.

Shared memory has no room for a second ring. So invariant decode keeps one segment's in the first
two entries of `norms`. The first barrier of `summed` says that they are there, and the next two
that each summing group has read them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from funcmla.kernels.hopper.compat import barrier


@gluon.jit
def give_ends(shared, n, norm, lse):
    mbarrier.wait(shared.summed.index(1), n & 1 ^ 1)
    mbarrier.wait(shared.summed.index(2), n & 1 ^ 1)
    shared.norms.index(0).store(norm)
    shared.norms.index(1).store(lse)
    barrier()
    mbarrier.arrive(shared.summed.index(0))


@gluon.jit
def take_ends(shared, n, SIDE: gl.constexpr, layout: gl.constexpr):
    mbarrier.wait(shared.summed.index(0), n & 1)
    norm, lse = shared.norms.index(0).load(layout), shared.norms.index(1).load(layout)
    barrier()
    mbarrier.arrive(shared.summed.index(1 + SIDE))
    return norm, lse
