"""Summing the gradients of rows into that of the pages, at a cost in proportion to the rows."""

from typing import Any

import torch
from torch import Tensor

from funcmla.core.state import wide
from funcmla.core.torch_modes import is_last_backward


class GradientTotal:
    """The gradient of some pages, summed in float32 or wider, in the same order at every call.

    Make it in the forward pass, from the very tensor that the cache holds. If that came from
    `lend`, all that is added goes to the lender's total.
    """

    def __init__(self, pages: Tensor) -> None:
        self._shape, self._dtype, self._device = pages.shape, pages.dtype, pages.device
        self._lender: GradientTotal | None = getattr(pages, "_funcmla_total", None)
        self._rows: Tensor | None = None

    @property
    def is_borrowed(self) -> bool:
        return self._lender is not None

    def lend(self, pages: Tensor, needed: bool) -> Tensor:
        """Returns a new leaf for `pages`, whose readers add their gradients to this total."""
        alias = pages.detach().requires_grad_(needed)
        vars(alias)["_funcmla_total"] = self
        return alias

    def add_rows(self, slots: Tensor, values: Tensor) -> None:
        """Adds `values[..., :]` at `slots[...]`. Slots may repeat, and those of -1 are skipped."""
        rows = self._buffer()
        slots = slots.flatten().long() % len(rows)
        values = values.reshape(len(slots), rows.shape[1]).to(rows.dtype)
        # On each device, the other of the two adds in whatever order its threads arrive.
        if rows.is_cpu:
            rows.index_add_(0, slots, values)
        else:
            rows.index_put_((slots,), values, accumulate=True)

    def add(self, gradient: Tensor) -> None:
        self._buffer()[:-1].view(self._shape).add_(gradient)

    def clear(self) -> None:
        self._rows = None

    def result(self) -> Tensor | None:
        """Returns what `backward` should for the pages, and starts again from zero."""
        if self.is_borrowed:
            return None
        rows, self._rows = self._buffer(), None
        return rows[:-1].view(self._shape).to(self._dtype)

    def _buffer(self) -> Tensor:
        """Returns a row for each slot, and a last one for what is skipped."""
        if self._lender is not None:
            return self._lender._buffer()
        if self._rows is None:
            size = self._shape[0] * self._shape[1] + 1, self._shape[2]
            self._rows = torch.zeros(size, dtype=wide(self._dtype), device=self._device)
        return self._rows


def rows_of_pages(pages: Tensor, page: Tensor, row: Tensor) -> Tensor:
    """Returns `pages[page, row]`, whose gradient goes to a total. It is for plain reverse mode."""
    rows: Tensor = _Read.apply(pages, page, row)  # type: ignore[no-untyped-call]
    return rows


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pages: Tensor, page: Tensor, row: Tensor) -> Tensor:
        ctx.total, ctx.shape = GradientTotal(pages), pages.shape
        ctx.save_for_backward(page.long() * pages.shape[1] + row)
        return pages[page, row]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (slots,), (pages, page_size, width) = ctx.saved_tensors, ctx.shape
        if is_last_backward(gradient):
            ctx.total.add_rows(slots, gradient)
            return ctx.total.result(), None, None
        rows = gradient.new_zeros((pages * page_size, width), dtype=wide(gradient.dtype))
        rows = rows.index_put((slots,), gradient.to(rows.dtype), accumulate=True)
        return rows.view(ctx.shape).to(gradient.dtype), None, None
