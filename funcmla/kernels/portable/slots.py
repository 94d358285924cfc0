"""Writing and reading cache rows whose addresses an engine has already worked out."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import Paged, view
from funcmla.kernels.device.cache_rows import COLUMNS, load_values, store_packed, store_values
from funcmla.kernels.device.rows import offsets, pointers, within
from funcmla.kernels.portable.cache import cache_arguments
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import INTERPRETER, Target

OPTIONS = {"num_warps": 4, "num_stages": 1}


class Owners(NamedTuple):
    """Whose row each packed token is. The tensors are int32 and contiguous."""

    request: Tensor  # [tokens]
    token_start: Tensor  # [requests + 1]
    first_position: Tensor  # [requests]
    shifted: int  # 0: `first_position` is all zero, whatever it points at
    requests: int
    tokens: int


@triton.jit
def write_slots(
    latent, rope, pages, cache_scale, slots, tokens, page_count, page_size,
    LATENT: tl.constexpr, ROPE: tl.constexpr, FORMAT: tl.constexpr, PACKING: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(slots + token, token < tokens, -1)
    kept = (slot >= 0) & (slot // page_size < page_count)
    if PACKING is None:
        at = pointers(latent, token * latent.strides[0], columns)
        values = tl.load(at, kept[:, None] & (columns < LATENT)[None, :], 0.0)
        if ROPE > 0:
            in_rope = ((columns >= LATENT) & (columns < LATENT + ROPE))[None, :]
            at = pointers(rope, token * rope.strides[0], columns - LATENT)
            values = tl.where(in_rope, tl.load(at, kept[:, None] & in_rope, 0.0), values)
        rows = offsets(pages, slot // page_size, slot % page_size)
        store_values(pages, rows, kept, columns, values, cache_scale, LATENT + ROPE, FORMAT)
    else:
        place = slot // page_size, slot % page_size
        store_packed((latent, rope), token, pages, place, kept, LATENT, ROPE, PACKING)


@triton.jit
def read_tokens(
    pages, cache_scale, owners, table, table_stride, table_width, page_count, page_size, out,
    LATENT: tl.constexpr, ROPE: tl.constexpr, FORMAT: tl.constexpr, PACKING: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    request = tl.load(owners.request + token, token < owners.tokens, -1).to(tl.int64)
    kept = (request >= 0) & (request < owners.requests)
    start = tl.load(owners.token_start + request, kept, 0)
    kept &= (token >= start) & (token < tl.load(owners.token_start + request + 1, kept, 0))
    first = tl.load(owners.first_position + request, kept & (owners.shifted != 0), 0)
    position = token - start + first
    kept &= (position >= 0) & (position // page_size < table_width)
    page = tl.load(table + request * table_stride + position // page_size, kept, -1)
    kept &= (page >= 0) & (page < page_count)
    place, column = (page, position % page_size), tl.program_id(1) * COLUMNS
    values = load_values(pages, place, kept, column, cache_scale, LATENT, ROPE, FORMAT, PACKING)
    at = pointers(out, token * out.strides[0], columns)
    tl.store(at, values.to(out.base.dtype.element_ty), within(kept, columns, LATENT + ROPE))


def _tiling(target: Target, tokens: int, cache: Paged) -> tuple[int, tuple[int, int]]:
    """Returns how many rows each program takes, and the grid."""
    rows = 128 if target == INTERPRETER else 8
    return rows, (-(-tokens // rows), -(-(cache.latent + cache.rope) // COLUMNS.value))


def write(
    launch: Launcher, target: Target, cache: Paged, slots: Tensor, new: tuple[Tensor, Tensor]
) -> None:
    """Stores row i in `slots[i]`, unless the cache has no such slot."""
    rows, grid = _tiling(target, len(slots), cache)
    arguments = {
        "latent": view(new[0]),
        "rope": view(new[1]),
        **cache_arguments(cache, writing=True),
        "slots": slots.contiguous(),
        "tokens": len(slots),
        "page_count": cache.pages.shape[0],
        "ROWS": rows,
    }
    # A block's scale depends on all of its columns, so one program packs a whole row.
    launch(Launch(write_slots, (grid[0], 1) if cache.packing else grid, arguments, OPTIONS))


def read(
    launch: Launcher, target: Target, cache: Paged, table: Tensor, owners: Owners, out: Tensor
) -> None:
    """Fills `out` with each token's dequantised row. A token that has none is left as it was."""
    rows, grid = _tiling(target, owners.tokens, cache)
    table = table if table.stride(1) == 1 else table.contiguous()
    arguments = {
        **cache_arguments(cache),
        "owners": owners,
        "table": table,
        "table_stride": table.stride(0),
        "table_width": table.shape[1],
        "page_count": cache.pages.shape[0],
        "out": view(out),
        "ROWS": rows,
    }
    launch(Launch(read_tokens, grid, arguments, OPTIONS))
