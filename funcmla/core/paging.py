"""From positions to cache slots and back: `slots`, and appending and gathering in PyTorch."""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int32, Int64
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import (
    Batch,
    locate,
    on_host,
    on_this_stream,
    ranges,
    token_count,
    traced_on_host,
    viewed_like,
)
from funcmla.core.cache import (
    Cache,
    check_scale,
    format_of,
    read_stored,
    with_stored_rows,
    write_stored,
)
from funcmla.core.lengths import HostLengths, Integers, ragged_indices, upload
from funcmla.core.memo import FITS, UPLOADED, memo_of, memoised
from funcmla.core.prefixes import check_shared
from funcmla.core.pytree import describe
from funcmla.core.torch_modes import is_vmapped, outside_the_graph


class Gathered(NamedTuple):
    """Keys packed by request: request i's are `key_start[i]` to `key_start[i + 1]`.

    From a `device_batch`, rows past `key_start[-1]` are zeros at position -1.
    """

    rows: Float[Tensor, "keys latent+rope"]
    positions: Int64[Tensor, " keys"]
    key_start: Int32[Tensor, " requests+1"]

    def __repr__(self) -> str:
        return f"Gathered({', '.join(f'{k}={describe(v)}' for k, v in self._asdict().items())})"


def slots(batch: Batch, page_size: int) -> Int64[Tensor, " tokens"]:
    """Each token's page × page_size + row, or -1 for padding and other ranks' tokens."""
    if traced_on_host(checks.instance("batch", batch, Batch)):
        return outside_the_graph(slots, batch, page_size)
    page_size = checks.integer("page_size", page_size, 1)
    _check_table(batch, page_size, 2**31 - 1, batch.shard.rank)
    batch = on_this_stream(batch)
    table, (request, position) = batch.block_table, locate(batch)
    if not table.numel():
        return torch.full_like(position, -1)
    local = batch.shard.local_len(position.clamp(min=0))
    column, row = local // page_size, request.clamp(min=0)
    page = table[row, column.clamp(max=table.shape[1] - 1)].long()
    here = (batch.shard.position(local) == position) & (column < table.shape[1]) & (page >= 0)
    return torch.where(here, page * page_size + local % page_size, -1)


def bound_to(cache: Cache, batch: Batch) -> Batch:
    """Returns the batch on the cache's device, once the host has checked all that it can see."""
    if type(cache) is not Cache or type(batch) is not Batch:
        checks.instance("cache", cache, Cache)
        checks.instance("batch", batch, Batch)
    pages = cache.pages
    if cache.scale is not None:
        check_scale(cache)
    if pages.is_cuda and isinstance(batch._lengths, HostLengths):
        batch = on_this_stream(batch, pages.device)
    table = batch.block_table
    if isinstance(batch._lengths, HostLengths):
        check_fits(cache, batch, batch.shard.rank)
        if table.is_cpu and not pages.is_cpu:
            moved = memoised(
                batch,
                (UPLOADED, pages.device),
                lambda: replace(batch, block_table=upload(table, pages.device), selected=None),
            )
            return viewed_like(moved, batch)
    checks.same_device("block_table", table, "cache.pages", pages)
    return batch


def check_fits(cache: Cache, batch: Batch, rank: int) -> None:
    """Raises if the host can see that the table lacks a page for one of `rank`'s keys."""
    pages, page_size, _ = cache.pages.shape
    key = FITS, pages, page_size, rank
    if key not in memo_of(batch):
        memoised(batch, key, lambda: _check_table(batch, page_size, pages, rank))


def _check_table(batch: Batch, page_size: int, pages: int, rank: int) -> None:
    lengths, width = batch._lengths, batch.block_table.shape[1]
    if not isinstance(lengths, HostLengths):
        return
    if is_vmapped(batch.block_table):
        raise ValueError("vmap cannot map over a host_batch's block_table; use device_batch")
    shard = batch.shard if rank == batch.shard.rank else replace(batch.shard, rank=rank)
    needed = -((lengths.origins - shard.local_len(lengths.key_to)) // page_size)
    if (most := int(needed.max(initial=0))) > width:
        i = int(needed.argmax())
        _check_row(lengths, i, needed, page_size)
        raise ValueError(
            f"seq_lens[{lengths.first + i}] = {lengths.seq_lens[i]} needs {most} pages of "
            f"{page_size}, but block_table has {width} columns; widen the table"
        )
    if batch.block_table.device.type != "cpu":
        return
    table = batch.block_table[lengths.first :]
    rows, columns = map(torch.from_numpy, ragged_indices(needed.clip(min=0)))
    used = table[rows, columns]
    if len(stray := ((used < 0) | (used >= pages)).nonzero()):
        row, column = int(rows[stray[0]]), int(columns[stray[0]])
        _check_row(lengths, row, needed, page_size)
        page = int(table[row, column])
        # An int64 entry that int32 cannot hold was clamped, so its own value is not known.
        entry = "" if page in (-(2**31), 2**31 - 1) else f" = {page}"
        raise ValueError(
            f"block_table[{lengths.first + row}, {column}]{entry} "
            f"is not a page of the cache; use page numbers from 0 to {pages - 1}"
        )
    check_shared(lengths, batch.block_table, page_size, batch.shard)


def _check_row(lengths: HostLengths, i: int, needed: Integers, page_size: int) -> None:
    """Raises if a faulty row of the table was given as too short a list, and was then padded."""
    if lengths.row_lens is not None and needed[i] > lengths.row_lens[i]:
        raise ValueError(
            f"seq_lens[{i}] = {lengths.seq_lens[i]} needs {needed[i]} pages of {page_size}, but "
            f"block_table[{i}] lists {lengths.row_lens[i]}; add pages to that row"
        )


def capacity(cache: Cache, batch: Batch) -> int:
    """Returns the most local keys that one request's table row can reach."""
    pages, page_size, _ = cache.pages.shape
    return min(batch.block_table.shape[1] * page_size, checks.MAX_LENGTH) if pages else 0


def key_count(cache: Cache, batch: Batch) -> int:
    """Returns how many rows a gather gives: all that there could be, if the host cannot know."""
    if isinstance(batch._lengths, HostLengths):
        return batch._lengths.key_starts(batch.shard).item(-1)
    return batch._lengths.count * capacity(cache, batch)


def check_gather(cache: Cache, batch: Batch) -> None:
    if (count := key_count(cache, batch)) > checks.MAX_LENGTH:
        raise ValueError(
            f"this batch would gather {count} keys at once, and the limit is 2**30; "
            "use chunked, or a narrower block_table"
        )


def key_start(cache: Cache, batch: Batch) -> Tensor:
    """Returns where each request of the batch's window begins among the gathered rows."""
    found = ranges(batch)
    if found.key_start is not None:
        return found.key_start
    held = batch.shard.local_len(found.key_to.clamp(0, checks.MAX_LENGTH))
    held = held.clamp(max=capacity(cache, batch))
    if found.key_from is not None:
        held = (held - batch.shard.local_len(found.key_from)).clamp(min=0)
    return torch.nn.functional.pad(held.cumsum(0, dtype=torch.int32), (1, 0))


def read_rows(cache: Cache, batch: Batch, dtype: torch.dtype | None) -> Gathered:
    """Returns the keys in range, as `dtype` or else as stored. `key_start` spans the window."""
    found, table, starts = ranges(batch), batch.block_table, key_start(cache, batch)
    key = torch.arange(key_count(cache, batch), device=table.device)
    request = torch.searchsorted(starts[1:].long(), key, right=True)
    padding, request = request == len(starts) - 1, request.clamp(max=len(starts) - 2)
    local = in_table = key - starts[request]
    if found.key_from is not None and found.origin is not None:
        local = local + batch.shard.local_len(found.key_from)[request]
        in_table = local - found.origin[request]
    column = (in_table // cache.page_size).clamp(max=table.shape[1] - 1)
    page = table[request + batch._lengths.first, column].clamp(0, len(cache.pages) - 1)
    rows = read_stored(cache, page, in_table % cache.page_size)
    if batch._lengths.padded:
        padding = local >= batch.shard.local_len(found.key_to)[request]
    if batch._lengths.padded or found.key_start is None:
        rows = rows.masked_fill(padding[:, None], 0)
    positions = batch.shard.position(local).masked_fill(padding, -1)
    if dtype is not None:
        rows = format_of(cache).dequantise(rows, cache.scale, dtype)
    return Gathered(rows, positions, starts)


def write_rows(cache: Cache, batch: Batch, rows: Tensor) -> None:
    """Stores `rows` in place. Shapes never depend on values, so the host does not wait."""
    slot = slots(batch, cache.page_size)
    kept = (slot >= 0) & (slot < len(cache.pages) * cache.page_size)
    # A token without a slot repeats the first real write, or if there is none, rewrites slot 0.
    token = torch.arange(len(slot), device=slot.device)
    source = torch.where(kept, token, kept.int().argmax())
    slot = torch.where(kept[source], slot[source], 0)
    rows = format_of(cache).quantise(rows, cache.scale)
    values = torch.where(kept[source, None], rows[source], read_stored(cache, 0, 0))
    write_stored(cache, slot // cache.page_size, slot % cache.page_size, values)


def with_rows(cache: Cache, batch: Batch, rows: Tensor) -> Cache:
    """Returns a copy with `rows` stored, made in steps that autograd and `vmap` can follow.

    Autograd credits every write to a slot, not just the one that lasts. So only a slot's last token
    is written to it, and all the other tokens go to a spare row, which is dropped.
    """
    pages, slot = read_stored(cache, slice(None), slice(None)), slots(batch, cache.page_size)
    spare, token = len(pages) * cache.page_size, torch.arange(len(slot), device=slot.device)
    slot = torch.where((slot >= 0) & (slot < spare), slot, spare)
    last = token.new_zeros(spare + 1).scatter_reduce(0, slot, token, "amax")
    slot = torch.where(last[slot] == token, slot, spare)
    flat = torch.cat([pages.flatten(0, 1), pages.new_zeros(1, pages.shape[2])])
    written = flat.index_put((slot,), format_of(cache).quantise(rows, cache.scale))
    return with_stored_rows(cache, written[:spare].view(pages.shape))


def scored_pairs(cache: Cache, batch: Batch, causal: bool) -> int:
    """Returns how many pairs of a query and a key are scored, or the most that could be."""
    if (lengths := on_host(batch)) is None:
        return token_count(batch) * capacity(cache, batch)
    pairs = 0
    columns = lengths.query_lens, lengths.seq_lens, lengths.key_from, lengths.key_to
    for new, length, start, stop in zip(*(column.tolist() for column in columns), strict=True):
        ends = torch.arange(length - new + 1, length + 1, device="cpu") + (0 if causal else stop)
        seen = batch.shard.local_len(ends.clamp(start, stop)) - batch.shard.local_len(start)
        pairs += int(seen.sum())
    return pairs
