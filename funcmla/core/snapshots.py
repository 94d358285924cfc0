"""Keeping pages for a backward pass, though `append` may overwrite them before it."""

from typing import Any

import torch
from torch import Tensor

from funcmla.core.frozen_mods import version_of
from funcmla.core.page_gradients import GradientTotal


class Snapshot:
    """`take` gives tensors to save with autograd, so that its hooks can move or drop them."""

    def __init__(self, pages: Tensor | None, version: int | None = None) -> None:
        self._pages, self._version = pages, version

    @staticmethod
    def take(pages: Tensor, table: Tensor) -> tuple["Snapshot", tuple[Tensor, ...]]:
        """Copies the pages that the table names, or all of them if that is no more."""
        if GradientTotal(pages).is_borrowed:  # they are an enclosing fold's snapshot
            return Snapshot(pages.detach(), version_of(pages)), ()
        if table.numel() >= len(pages):
            return Snapshot(None), (pages.detach().clone(),)
        named, pages = table.flatten().long().clamp(0, len(pages) - 1), pages.detach()
        return Snapshot(pages, version_of(pages)), (_as_indexable(pages)[named], named)

    def pages(self, *saved: Tensor) -> Tensor:
        """Returns pages that are as they were, wherever the table led. They have no gradient."""
        if self._pages is None:
            return saved[0]
        if not saved or (self._version is not None and self._version == version_of(self._pages)):
            return self._pages
        restored = torch.zeros_like(self._pages)
        _as_indexable(restored)[saved[1]] = saved[0]
        return restored


def _as_indexable(pages: Tensor) -> Tensor:
    return pages.view(torch.uint8) if pages.itemsize == 1 else pages


def anchor_of(pages: Tensor) -> Tensor | None:
    """Returns zeros that take no memory, and pass their gradient to the pages as those are now."""
    return _Anchor.apply(pages) if pages.requires_grad else None  # type: ignore[no-untyped-call]


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pages: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return pages.new_zeros(()).expand(pages.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
