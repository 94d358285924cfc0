"""TMA descriptors that read zeros past an end chosen at each load.

Rows past a request's last key may hold NaN, and 0 × NaN is NaN, so they must never reach shared
memory. TMA fills in zeros only past a descriptor's own size. So the row axis is declared 2^30 long
and every request is addressed as ending there; two more axes move the address back, one of them by
overflowing 64 bits.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from funcmla.kernels.hopper.names import tma_load

_END = 2**30
END = gl.constexpr(_END)
_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=5)


def describable(tensor: Tensor) -> bool:
    """Whether TMA can read a 16-bit `[a, b, columns]` tensor. No columns need no descriptor."""
    a, b, column = tensor.stride()
    strides_fit = all(0 < stride < 2**33 and stride % 8 == 0 for stride in (a, b))
    return not tensor.shape[2] or (column == 1 and strides_fit and tensor.data_ptr() % 16 == 0)


def describe(tensor: Tensor, row_axis: int, rows: int, columns: int) -> Any:
    """Tiles of `rows` along `row_axis` (0 or 1) by `columns`, at one index of the other axis."""
    if not tensor.shape[2]:
        return None
    step, other = tensor.stride(row_axis), 1 - row_axis
    shape = [_END + 1, _END + 1, tensor.shape[other], _END, tensor.shape[2]]
    strides = [2**34 - step, step, tensor.stride(other), step, 1]
    return TensorDescriptor(tensor, shape, strides, [1, 1, 1, rows, columns], _LAYOUT)


@gluon.jit
def load_tile(descriptor, index, row, live, column, loaded, tile):
    """Starts loading the tile at `row`. Only its first `live` rows are read; the rest are zeros."""
    tma_load(descriptor, [END, row + live, index, END - live, column], loaded, tile)
