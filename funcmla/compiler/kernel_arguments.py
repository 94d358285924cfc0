"""The library's values, as the records that kernels take."""

import numpy as np
import torch
from torch import Tensor

from funcmla.core.batch import (
    Batch,
    max_query_len,
    on_host,
    ranges,
    ranges_are_copies,
    request_window,
    token_count,
)
from funcmla.core.cache import Cache, stored, stored_width
from funcmla.core.formats import FORMATS, Float8, Plain
from funcmla.core.memo import REQUESTS, TABLE, memo_of
from funcmla.core.paging import capacity
from funcmla.kernels.arguments import Paged, Requests, Scale, Table
from funcmla.kernels.targets import Target

# Kernels name a float8 format by its exponent bias.
_FORMAT_CODES = {Plain(): 0, Float8(torch.float8_e4m3fn): 7, Float8(torch.float8_e4m3fnuz): 8}
FORMAT_CODES = {dtype: _FORMAT_CODES[row_format] for dtype, row_format in FORMATS.items()}
_UNSCALED = Scale(1.0, None)


def paged(cache: Cache, target: Target) -> Paged:
    pages = cache.pages
    if (code := FORMAT_CODES[pages.dtype]) and not target.converts(pages.dtype):
        pages = pages.view(torch.uint8)
    return Paged(pages, cache.latent_dim, cache.rope_dim, code, scale(cache))


def as_stored(cache: Cache) -> Paged:
    """Returns a plain cache whose rows are this one's stored elements, to be copied unchanged."""
    return Paged(stored(cache), stored_width(cache), 0, 0, _UNSCALED)


def scale(cache: Cache) -> Scale:
    if (given := cache.scale) is None:
        return _UNSCALED
    return Scale(1.0, given) if isinstance(given, Tensor) else Scale(given, None)


def requests(batch: Batch, heads: int = 1, causal: bool = True) -> Requests:
    memo, key = memo_of(batch), (REQUESTS, heads, causal)
    if (record := memo.get(key)) is None:
        record = _requests(batch, heads, causal)
        if not ranges_are_copies(batch):
            memo[key] = record
    return record


def _requests(batch: Batch, heads: int, causal: bool) -> Requests:
    found, shard = ranges(batch), batch.shard
    return Requests(
        query_start=found.query_start,
        seq_lens=found.seq_lens,
        # Any pointer will do where there is none, and keeps to one compiled kernel.
        key_from=found.seq_lens if found.key_from is None else found.key_from,
        key_to=found.key_to,
        origin=found.seq_lens if found.origin is None else found.origin,
        narrowed=int(found.key_from is not None),
        size=len(request_window(batch)),
        tokens=token_count(batch),
        heads=heads,
        causal=int(causal),
        shard=(shard.rank, shard.world, shard.interleave) if shard.world > 1 else None,
    )


def varlen_requests(query_start: Tensor, tokens: int, heads: int, causal: bool) -> Requests:
    size = len(query_start) - 1
    return Requests(query_start, None, None, None, None, 0, size, tokens, heads, int(causal), None)


def with_positions(requests: Requests, key_start: Tensor) -> Requests:
    """Returns `varlen_requests` with the positions that mods see.

    Without a causal mask, the kernel would only put every query somewhere past the keys.
    """
    if requests.causal:
        return requests
    keys = key_start.diff()
    ends = torch.maximum(keys, requests.query_start.diff())
    first = ends - keys
    return requests._replace(seq_lens=ends, key_from=first, key_to=ends, origin=first, narrowed=1)


def table(cache: Cache, batch: Batch) -> Table:
    pages, page_size, _ = cache.pages.shape
    memo, key = memo_of(batch), (TABLE, pages, page_size)
    if (record := memo.get(key)) is None:
        given = batch.block_table
        entries = given if given.stride(1) == 1 else given.contiguous()
        first_row, reach = request_window(batch).start, capacity(cache, batch)
        record = Table(entries, entries.stride(0), first_row, pages, reach)
        if entries is given:
            memo[key] = record
    return record


def most_keys(cache: Cache, batch: Batch) -> int:
    """Returns the most keys that a gather gives any one request."""
    if lengths := on_host(batch):
        return int(np.diff(lengths.key_starts(batch.shard)).max())
    return capacity(cache, batch)


def typical_query_len(batch: Batch) -> int:
    if lengths := on_host(batch):
        return -(-lengths.tokens // max(lengths.active, 1))
    return min(-(-token_count(batch) // max(len(request_window(batch)), 1)), max_query_len(batch))
