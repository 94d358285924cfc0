"""Addressing and converting rows of tensors. Every offset is 64 bits wide."""

import triton
import triton.language as tl


@triton.jit
def offsets(tensor, outer, inner):
    """Returns the offsets at which the rows `[outer, inner, :]` of a `View` begin."""
    return outer.to(tl.int64) * tensor.strides[-3] + inner.to(tl.int64) * tensor.strides[-2]


@triton.jit
def _across(columns):
    """Makes room for the rows. Columns in `[groups, columns]` give a tile for each group."""
    return tl.expand_dims(columns, -2)


@triton.jit
def pointers(tensor, rows, columns):
    return tensor.base + rows[:, None] + _across(columns.to(tl.int64) * tensor.strides[-1])


@triton.jit
def within(live, columns, WIDTH: tl.constexpr):
    """Returns the mask of a tile whose `columns` are an aligned run that may pass `WIDTH`."""
    if WIDTH > 0 and WIDTH % columns.numel == 0:
        return live[:, None]
    else:
        return live[:, None] & _across(columns < WIDTH)


@triton.jit
def load_rows(tensor, rows, live, columns, WIDTH: tl.constexpr, FIRST: tl.constexpr = 0):
    """Returns columns `FIRST + columns` of some rows, with zeros for whatever is not live."""
    return tl.load(pointers(tensor, rows, FIRST + columns), within(live, columns, WIDTH), 0.0)


@triton.jit
def store_rows(base, rows, live, columns, values, WIDTH: tl.constexpr):
    """Writes rows of a contiguous `[rows, WIDTH]` tensor, rounding to its dtype."""
    at = base + rows.to(tl.int64)[:, None] * WIDTH + _across(columns)
    tl.store(at, values.to(base.dtype.element_ty), within(live, columns, WIDTH))


@triton.jit
def store_view(tensor, outer, inner, live, columns, values, WIDTH: tl.constexpr):
    """Writes the rows `[outer, inner, :]` of a `View`, rounding to its dtype."""
    at = pointers(tensor, offsets(tensor, outer, inner), columns)
    tl.store(at, values.to(tensor.base.dtype.element_ty), within(live, columns, WIDTH))
