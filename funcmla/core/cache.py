"""The paged latent cache."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from funcmla.core import checks
from funcmla.core.block_scaled import BlockScaled, Packed, check_packed
from funcmla.core.formats import DTYPES, FORMATS, Float8, Plain, same_bits
from funcmla.core.page_gradients import rows_of_pages
from funcmla.core.pytree import describe, node
from funcmla.core.torch_modes import is_in_torch_func, is_plain_reverse_mode, is_tracked

_FLOAT32 = torch.finfo(torch.float32)


@node("pages", "scale", checked=True)
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """One layer's cache rows, each a latent followed by a rope key.

    Wraps `pages` without a copy, whatever its page size and strides. With float8 pages,
    value = stored × `scale`, which defaults to 1. With a `format`, the pages are bytes.
    """

    pages: Float[Tensor, "pages page_size latent+rope"] | UInt8[Tensor, "pages page_size bytes"]
    _: KW_ONLY
    latent_dim: int
    rope_dim: int
    scale: float | Float[Tensor, "..."] | None = None
    format: BlockScaled | None = None

    def __post_init__(self) -> None:
        if self.format is None:
            checks.tensor("pages", self.pages, ("pages", "page_size", "latent + rope"), DTYPES)
        else:
            checks.tensor("pages", self.pages, ("pages", "page_size", "bytes"), (torch.uint8,))
        object.__setattr__(self, "latent_dim", checks.integer("latent_dim", self.latent_dim, 1))
        object.__setattr__(self, "rope_dim", checks.integer("rope_dim", self.rope_dim))
        checks.integer("the page size, pages.shape[1],", self.page_size, 1)
        if self.format is not None:
            self._check_format(checks.instance("format", self.format, BlockScaled))
        elif self.pages.shape[2] != stored_width(self):
            raise ValueError(
                f"pages has rows {self.pages.shape[2]} wide, but latent_dim + rope_dim = "
                f"{self.latent_dim} + {self.rope_dim} = {self.latent_dim + self.rope_dim}"
            )
        if self.scale is not None:
            self._check_scale()

    def _check_format(self, spec: BlockScaled) -> None:
        if self.scale is not None:
            raise ValueError(f"{spec} keeps its scales in the pages; leave scale out")
        if self.pages.shape[2] != (width := stored_width(self)):
            raise ValueError(
                f"pages has rows of {self.pages.shape[2]} bytes, but {spec} needs {width} for "
                f"latent_dim={self.latent_dim} and rope_dim={self.rope_dim}"
            )
        check_packed(self.pages, spec)

    def _check_scale(self) -> None:
        if not self.quantized:
            raise ValueError(
                f"scale applies to float8 pages, but pages has dtype {self.pages.dtype}; "
                "leave scale out"
            )
        if not isinstance(self.scale, Tensor):
            object.__setattr__(self, "scale", checks.positive("scale", self.scale))
            return
        if self.scale.numel() != 1:
            raise ValueError(f"scale must have one element, got shape {list(self.scale.shape)}")
        if self.scale.dtype not in checks.COMPUTE_DTYPES:
            raise TypeError(f"scale has dtype {self.scale.dtype}; use torch.float32")
        checks.same_device("scale", self.scale, "pages", self.pages)

    @property
    def page_size(self) -> int:
        return self.pages.shape[1]

    @property
    def quantized(self) -> bool:
        return self.format is not None or self.pages.dtype in checks.FLOAT8_DTYPES

    def __repr__(self) -> str:
        scale = "" if self.scale is None else f", scale={describe(self.scale)}"
        widths = f"latent_dim={self.latent_dim}, rope_dim={self.rope_dim}"
        packed = "" if self.format is None else f", format={self.format}"
        return f"Cache({describe(self.pages)}, {widths}{scale}{packed})"


def check_operand(name: str, value: Tensor, cache: Cache) -> None:
    """Queries and new rows live with the cache, in its dtype unless that is quantised."""
    pages = cache.pages
    if value.dtype != pages.dtype or value.device != pages.device:
        check = checks.same_device if cache.quantized else checks.alike
        check(name, value, "cache.pages", pages)


def check_scale(cache: Cache) -> None:
    """Raises for a scale that the host can see is of no use. A tensor's may have changed."""
    scale = cache.scale
    if isinstance(scale, Tensor):
        if not scale.is_cpu or is_in_torch_func() or torch.compiler.is_compiling():
            return
        scale = scale.item()
    if scale is not None and not _FLOAT32.tiny <= scale <= _FLOAT32.max:
        raise ValueError(f"cache.scale must be positive and finite in float32, got {scale}")


def check_writable(cache: Cache) -> None:
    """Raises if two elements of the pages may share memory, as those of an expanded tensor do."""
    pages, reach = cache.pages, 0
    if pages.is_contiguous():
        return
    for stride, size in sorted(zip(pages.stride(), pages.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"cache.pages has shape {list(pages.shape)} and strides {pages.stride()}, so its "
                "rows overlap and one write would change others; clone it"
            )
        reach += stride * (size - 1)


def clear_of(pages: Tensor, *tensors: Any) -> Any:
    """Returns the tensors, with a copy in place of any that a write to `pages` could change."""
    start, stop = pages.data_ptr(), _end(pages)

    def overlaps(x: Tensor | None) -> bool:
        return x is not None and 0 < x.data_ptr() < stop and start < _end(x)

    return [x.clone() if overlaps(x) else x for x in tensors]


def _end(x: Tensor) -> int:
    """Returns the address that follows a tensor's last element."""
    if x.is_contiguous():
        return x.data_ptr() + x.nbytes
    last = sum([(size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)])
    return x.data_ptr() + (last + 1) * x.itemsize


def format_of(cache: Cache) -> Plain | Float8 | Packed:
    if cache.format is None:
        return FORMATS[cache.pages.dtype]
    return Packed(cache.format, cache.latent_dim, cache.rope_dim)


def has_whole_rows(cache: Cache) -> bool:
    """Whether `stored(cache)[page, row]` is that row."""
    return cache.format is None or cache.format.scales == "row"


def stored(cache: Cache) -> Tensor:
    """Returns the pages in a dtype that PyTorch can index and send: float8 as bytes."""
    return format_of(cache).stored(cache.pages)


def _parts(cache: Cache) -> list[Tensor]:
    """Returns views of the stored pages which, side by side, are their rows."""
    found = format_of(cache)
    if isinstance(found, Packed) and not has_whole_rows(cache):
        return found.parts(cache.pages)
    return [stored(cache)]


def read_stored(cache: Cache, page: Any, row: Any) -> Tensor:
    """Returns some rows as they are stored, given indices or slices."""
    if cache.pages.requires_grad and _has_summed_gradient(cache, page, row):
        return rows_of_pages(cache.pages, page, row)
    parts = [part[page, row] for part in _parts(cache)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _has_summed_gradient(cache: Cache, page: Any, row: Any) -> bool:
    by_index = isinstance(page, Tensor) and isinstance(row, Tensor) and not cache.quantized
    return by_index and not torch.compiler.is_compiling() and is_plain_reverse_mode()


def write_stored(cache: Cache, page: Any, row: Any, rows: Tensor) -> None:
    """Writes rows that are in the form that `read_stored` gives."""
    parts = _parts(cache)
    for part, values in zip(parts, rows.split([x.shape[2] for x in parts], -1), strict=True):
        part[page, row] = values


def with_stored_rows(cache: Cache, rows: Tensor) -> Cache:
    """Returns the cache of these `[pages, page_size, width]` rows, as `read_stored` gives them."""
    found = format_of(cache)
    return with_pages(cache, found.as_pages(rows) if isinstance(found, Packed) else rows)


def stored_width(cache: Cache) -> int:
    return format_of(cache).stored_width(cache.latent_dim, cache.rope_dim)


def with_pages(cache: Cache, pages: Tensor) -> Cache:
    """Returns the cache with other pages. Float8 ones may be bytes, as `stored` gives them."""
    if pages.dtype == torch.uint8 and cache.format is None:
        pages = same_bits(pages, cache.pages.dtype)
    widths = {"latent_dim": cache.latent_dim, "rope_dim": cache.rope_dim}
    return Cache(pages, **widths, scale=cache.scale, format=cache.format)


def with_tensors(cache: Cache, pages: Tensor, scale: float | Tensor | None) -> Cache:
    return replace(cache, pages=pages, scale=scale)


def detached(cache: Cache) -> Cache:
    """Returns the cache cut off from autograd."""
    if not is_tracked(cache.pages, cache.scale):
        return cache
    scale = cache.scale.detach() if isinstance(cache.scale, Tensor) else cache.scale
    return replace(cache, pages=cache.pages.detach(), scale=scale)
