"""The library's values, as the records that kernels take."""

from functools import lru_cache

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
from funcmla.core.block_scaled import Packed
from funcmla.core.cache import Cache, stored, stored_width
from funcmla.core.checks import MAX_LENGTH
from funcmla.core.formats import FORMATS, Float8, Plain
from funcmla.core.indexing import E4M3, IndexCall, KeyRanges
from funcmla.core.memo import REQUESTS, TABLE, memo_of
from funcmla.core.paging import capacity
from funcmla.core.prefix_split import is_joined_on_device
from funcmla.kernels.arguments import Packing, Paged, Requests, Scale, Selected, Table
from funcmla.kernels.index_call import Index, IndexKeys
from funcmla.kernels.targets import Target

# Kernels name a float8 format by its exponent bias.
_FORMAT_CODES = {Plain(): 0, Float8(torch.float8_e4m3fn): 7, Float8(torch.float8_e4m3fnuz): 8}
FORMAT_CODES = {dtype: _FORMAT_CODES[row_format] for dtype, row_format in FORMATS.items()}
FORMAT_CODES[torch.uint8] = FORMAT_CODES[E4M3]  # packed rows' latents
_UNSCALED = Scale(1.0, None)


def paged(cache: Cache, target: Target) -> Paged:
    pages, widths, code = (
        cache.pages,
        (cache.latent_dim, cache.rope_dim),
        FORMAT_CODES[cache.pages.dtype],
    )
    if cache.format is not None:
        packing = _packing(Packed(cache.format, *widths), cache.page_size, pages.stride(1))
        return Paged(_as_e4m3(pages, target), *widths, code, _UNSCALED, packing)
    if code and not target.converts(pages.dtype):
        pages = pages.view(torch.uint8)
    return Paged(pages, *widths, code, scale(cache))


def _as_e4m3(codes: Tensor, target: Target) -> Tensor:
    """Returns e4m3 values in the dtype that the target can load."""
    return codes.view(E4M3 if target.converts(E4M3) else torch.uint8)


@lru_cache(64)
def _packing(packed: Packed, page_size: int, stride: int) -> Packing:
    (latent, scales, rope), spec = packed.sizes, packed.spec
    if spec.scales == "row":
        places = stride, latent, stride, latent + scales, stride
    else:
        places = latent, page_size * latent, scales, page_size * (latent + scales), rope
    return Packing(spec.block, spec.power_of_two, *places)


def index(call: IndexCall, target: Target) -> Index:
    q, gates, cache, batch = call.q, call.gates, call.cache, call.batch
    pages, _, _, code, factor, _ = paged(cache, target)
    keys = IndexKeys(pages, None, factor, code)
    if cache.format is not None:
        codes, scales, _ = Packed(cache.format, cache.latent_dim, 0).parts(cache.pages)
        keys = keys._replace(keys=_as_e4m3(codes, target), scales=scales.view(torch.float32))
    return Index(q, gates, keys, table(cache, batch))


def index_of_ranges(q: Tensor, gates: Tensor, found: KeyRanges, target: Target) -> Index:
    scales, (pages, page_size, _) = found.scales[..., None], found.keys.shape
    keys = IndexKeys(_as_e4m3(found.keys, target), scales, _UNSCALED, FORMAT_CODES[E4M3])
    if found.table is None:
        return Index(q, gates, keys, None)
    entries = found.table if found.table.stride(1) == 1 else found.table.contiguous()
    reach = min(entries.shape[1] * page_size, MAX_LENGTH)
    return Index(q, gates, keys, Table(entries, entries.stride(0), 0, pages, reach))


def selected(positions: Tensor) -> Selected:
    entries = positions if positions.stride(1) == 1 else positions.contiguous()
    return Selected(entries, entries.stride(0), entries.shape[1])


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
        any_keys=found.key_to if is_joined_on_device(batch) else None,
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
