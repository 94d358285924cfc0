"""Cache rows addressed by an engine's own index tensors, in a kernel or else in PyTorch.

A kernel skips an address that is out of range, since the host never waits for it. PyTorch raises.
"""

from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from funcmla.compiler import records
from funcmla.compiler.backends import InTorch, choose
from funcmla.core.cache import Cache, decode, encode, stored

if TYPE_CHECKING:
    from funcmla.compiler.kernel_primitives import KernelPrimitives


class PackedTokens(NamedTuple):
    """Token i of request b = `request[i]` is at position `first_position[b] + i - start[b]`."""

    request: Tensor
    start: Tensor
    first_position: Tensor | None


def _kernels(cache: Cache, *rows: Tensor) -> "KernelPrimitives | None":
    ops = choose("auto", *rows, cache.pages, cache.scale)
    return None if isinstance(ops, InTorch) else cast("KernelPrimitives", ops)


def write_slots(cache: Cache, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
    if ops := _kernels(cache, latent, rope):
        from funcmla.kernels.portable.slots import write

        write(ops.launch, ops.target, records.paged(cache, ops.target), slots, (latent, rope))
        torch.autograd.graph.increment_version(cache.pages)
        return
    kept = slots >= 0
    slots, rows = slots[kept], torch.cat([latent, rope], -1)[kept]
    _check_range("slot_mapping holds slot", slots, len(cache.pages) * cache.page_size)
    stored(cache)[slots // cache.page_size, slots % cache.page_size] = encode(cache, rows)


def read_tokens(cache: Cache, table: Tensor, tokens: PackedTokens, out: Tensor) -> None:
    """A token that lies outside its request's span is padding, and its row is left as it was."""
    request, start, first_position = tokens
    if ops := _kernels(cache, out):
        from funcmla.kernels.portable.slots import Owners, read

        first = start if first_position is None else first_position
        columns = request.contiguous(), start.contiguous(), first.contiguous()
        owners = Owners(*columns, int(first_position is not None), len(start) - 1, len(request))
        read(ops.launch, ops.target, records.paged(cache, ops.target), table, owners, out)
        torch.autograd.graph.increment_version(out)
        return
    _check_range("token_to_seq holds request", request, len(start) - 1)
    token = torch.arange(len(request), device=out.device)
    kept = (token >= start[request]) & (token < start[request + 1])
    token, request = token[kept], request[kept]
    position = token - start[request] + (0 if first_position is None else first_position[request])
    column = position // cache.page_size
    _check_range("seq_starts and cu_seq_lens reach block_table's column", column, table.shape[1])
    page = table[request, column]
    _check_range("block_table holds page", page, len(cache.pages))
    out[token] = decode(cache, stored(cache)[page, position % cache.page_size], out.dtype)


def _check_range(what: str, values: Tensor, count: int) -> None:
    if len(stray := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{what} {int(stray[0])}, but only 0 to {count - 1} exist")
