"""Writing and reading rows at addresses that an engine has worked out, in PyTorch.

An address that is out of range raises here. A kernel skips it, since the host never waits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from funcmla.core.cache import Cache, format_of, read_stored, write_stored


class PackedTokens(NamedTuple):
    """Token i of request b = `request[i]` is at position `first_position[b] + i - start[b]`."""

    request: Tensor
    start: Tensor
    first_position: Tensor | None


def write_slots(cache: Cache, slots: Tensor, rows: Tensor) -> None:
    kept = slots >= 0
    slots, rows = slots[kept], rows[kept]
    _check_range("slot_mapping holds slot", slots, len(cache.pages) * cache.page_size)
    rows = format_of(cache).quantise(rows, cache.scale)
    write_stored(cache, slots // cache.page_size, slots % cache.page_size, rows)


def read_tokens(cache: Cache, table: Tensor, tokens: PackedTokens, out: Tensor) -> None:
    request, start, first_position = tokens
    _check_range("token_to_seq holds request", request, len(start) - 1)
    token = torch.arange(len(request), device=out.device)
    kept = (token >= start[request]) & (token < start[request + 1])
    token, request = token[kept], request[kept]
    position = token - start[request] + (0 if first_position is None else first_position[request])
    column = position // cache.page_size
    _check_range("seq_starts and cu_seq_lens reach block_table's column", column, table.shape[1])
    page = table[request, column]
    _check_range("block_table holds page", page, len(cache.pages))
    rows = read_stored(cache, page, position % cache.page_size)
    out[token] = format_of(cache).dequantise(rows, cache.scale, out.dtype)


def _check_range(what: str, values: Tensor, count: int) -> None:
    if len(stray := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{what} {int(stray[0])}, but only 0 to {count - 1} exist")
