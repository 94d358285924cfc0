"""How a cache stores its rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.torch_modes import is_in_torch_func, refuse_gradient

Scale = float | Tensor | None


@dataclass(frozen=True)
class Plain:
    """Rows are stored as they are."""

    def stored_width(self, latent_dim: int, rope_dim: int) -> int:
        return latent_dim + rope_dim

    def stored(self, pages: Tensor) -> Tensor:
        return pages

    def quantise(self, rows: Tensor, scale: Scale) -> Tensor:
        return rows

    def dequantise(self, rows: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        return rows.to(dtype)


@dataclass(frozen=True)
class Float8:
    """Each element is one byte, and its value is that float8 times the cache's scale."""

    dtype: torch.dtype

    def stored_width(self, latent_dim: int, rope_dim: int) -> int:
        return latent_dim + rope_dim

    def stored(self, pages: Tensor) -> Tensor:
        """Returns the pages as bytes, which PyTorch can index and send."""
        refuse_gradient("float8 pages cannot have a gradient; detach them", pages)
        return same_bits(pages, torch.uint8)

    def quantise(self, rows: Tensor, scale: Scale) -> Tensor:
        """Returns the rows' bytes. It saturates, where a bare cast would overflow to NaN."""
        message = "rows require a gradient, which a float8 cache cannot keep; detach them"
        refuse_gradient(message, rows)
        largest = torch.finfo(self.dtype).max
        # Rounded values are piecewise constant in the scale, so only reads give it a gradient.
        scaled = (rows.float() / _factor(scale)).detach().clamp(-largest, largest)
        return same_bits(scaled.to(self.dtype), torch.uint8)

    def dequantise(self, rows: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        """Returns the values of rows taken from `stored`."""
        exact = torch.promote_types(dtype, torch.float32)
        return (same_bits(rows, self.dtype).to(exact) * _factor(scale)).to(dtype)


FORMATS: dict[torch.dtype, Plain | Float8] = {
    **dict.fromkeys(checks.COMPUTE_DTYPES, Plain()),
    **{dtype: Float8(dtype) for dtype in checks.FLOAT8_DTYPES},
}
DTYPES = tuple(FORMATS)


def _factor(scale: Scale) -> float | Tensor:
    return scale.reshape(()) if isinstance(scale, Tensor) else scale or 1.0


def same_bits(value: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_in_torch_func():
        return value.view(dtype)
    viewed: Tensor = _SameBits.apply(value, dtype)  # type: ignore[no-untyped-call]
    return viewed


class _SameBits(torch.autograd.Function):
    """`Tensor.view` between dtypes, for which PyTorch 2.11's `vmap` has no rule."""

    @staticmethod
    def forward(value: Tensor, dtype: torch.dtype) -> Tensor:
        return value.view(dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, value: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
        if value.itemsize == dtype.itemsize:
            return same_bits(value, dtype), in_dims[0]
        return same_bits(value.movedim(in_dims[0], 0).contiguous(), dtype), 0
