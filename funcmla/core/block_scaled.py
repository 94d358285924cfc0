"""Packed rows: a float8 latent with a scale for each block of columns, and a bfloat16 rope key."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.formats import Float8, Scale, same_bits
from funcmla.core.torch_modes import refuse_gradient

LARGEST = 448.0  # in e4m3
LEAST_PEAK = 1e-4  # so that a block of zeros has a finite scale
_E4M3 = Float8(torch.float8_e4m3fn)


@dataclass(frozen=True)
class BlockScaled:
    """A `Cache` format for uint8 pages, with the bytes of vLLM's sparse models.

    The latent is e4m3, with a float32 scale for each `block` columns, and the rope key is bfloat16.
    With `scales="row"` each row holds its latent, its scales and its rope key. With `"page"` a page
    holds all its latents, then all its scales, then all its rope keys. `power_of_two` makes
    `append` round each scale up to one; reads take any positive scale.

    >>> BlockScaled().width(latent_dim=512, rope_dim=64), BlockScaled(scales="page").width(128, 0)
    (656, 132)
    """

    block: int = 128
    scales: str = "row"
    power_of_two: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", checks.integer("block", self.block, 1))
        checks.choice("scales", self.scales, ("row", "page"))
        checks.instance("power_of_two", self.power_of_two, bool)

    def width(self, latent_dim: int, rope_dim: int) -> int:
        """The bytes that a row takes, which is the size of the pages' last axis."""
        latent_dim = checks.integer("latent_dim", latent_dim, 1)
        if latent_dim % self.block:
            raise ValueError(
                f"latent_dim is {latent_dim}, which block={self.block} does not divide; "
                "choose a block that does"
            )
        if latent_dim % 4 or checks.integer("rope_dim", rope_dim) % 2:
            raise ValueError(
                f"latent_dim is {latent_dim} and rope_dim is {rope_dim}; BlockScaled needs a "
                "multiple of 4 and an even number, so that its float32 scales are aligned"
            )
        return sum(Packed(self, latent_dim, rope_dim).sizes)


class Packed(NamedTuple):
    """`BlockScaled` at one cache's widths. Outside the pages, a row's bytes are always adjacent."""

    spec: BlockScaled
    latent: int
    rope: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.latent, 4 * (self.latent // self.spec.block), 2 * self.rope

    def stored_width(self, latent_dim: int, rope_dim: int) -> int:
        return self.spec.width(latent_dim, rope_dim)

    def stored(self, pages: Tensor) -> Tensor:
        return pages

    def parts(self, pages: Tensor) -> list[Tensor]:
        """Returns views of the bytes of the latents, the scales and the rope keys, by row."""
        if self.spec.scales == "row":
            return [*pages.split_with_sizes(self.sizes, -1)]
        rows = pages.shape[1]
        runs = pages.flatten(1).split_with_sizes([rows * size for size in self.sizes], 1)
        return [run.unflatten(1, (rows, size)) for run, size in zip(runs, self.sizes, strict=True)]

    def as_pages(self, rows: Tensor) -> Tensor:
        """Returns the pages that hold `[pages, page_size, width]` rows."""
        if self.spec.scales == "row":
            return rows
        parts = rows.split_with_sizes(self.sizes, -1)
        return torch.cat([part.flatten(1) for part in parts], 1).view(rows.shape)

    def quantise(self, rows: Tensor, scale: Scale) -> Tensor:
        refuse_gradient(
            "rows require a gradient, which packed pages cannot keep; detach them", rows
        )
        latent, rope = rows.detach().split_with_sizes((self.latent, self.rope), -1)
        blocks = latent.float().unflatten(-1, (self.latent // self.spec.block, self.spec.block))
        # A NaN spoils only its own column.
        peaks = blocks.abs().nan_to_num(0).amax(-1).clamp(min=LEAST_PEAK)
        # Divided by a number, a GPU would multiply by its reciprocal, and round differently.
        scales = peaks / torch.full_like(peaks, LARGEST)
        if self.spec.power_of_two:
            fraction = torch.frexp(scales).mantissa
            scales = torch.where(fraction == 0.5, scales, scales / fraction)
        codes = _E4M3.quantise(blocks / scales[..., None], None).flatten(-2)
        rest = (_as(x, torch.uint8) for x in (scales, rope.bfloat16()))
        return torch.cat([codes, *rest], -1)

    def dequantise(self, rows: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
        codes, scales, rope = rows.split_with_sizes(self.sizes, -1)
        exact = torch.promote_types(dtype, torch.float32)
        factors = _as(scales, torch.float32).repeat_interleave(self.spec.block, -1)
        latent = _E4M3.dequantise(codes, None, exact) * factors
        return torch.cat([latent.to(dtype), _as(rope, torch.bfloat16).to(dtype)], -1)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the same bytes as elements of another size."""
    shape = *x.shape[:-1], x.shape[-1] * x.itemsize // dtype.itemsize
    if not x.numel():
        return x.new_empty(shape, dtype=dtype)
    return same_bits(x.flatten().clone(), dtype).view(shape)


def check_packed(pages: Tensor, spec: BlockScaled) -> None:
    """Raises unless the pages' scales can be read in place as float32."""
    (_, rows, width), (page, row, column) = pages.shape, pages.stride()
    whole_pages = spec.scales == "row" or rows == 1 or row == width
    if pages.numel() and (column != 1 or not whole_pages or page % 4 or row % 4):
        needed = "contiguous rows" if spec.scales == "row" else "contiguous pages"
        raise ValueError(
            f"pages has strides {pages.stride()}, but {spec} needs {needed} that each start on a "
            "multiple of 4 bytes; pass pages.contiguous()"
        )
    if not torch.compiler.is_compiling() and pages.storage_offset() % 4:
        raise ValueError(
            f"pages starts at byte {pages.storage_offset()} of its storage, but {spec} needs a "
            "multiple of 4; clone it"
        )
