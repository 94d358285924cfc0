"""Packed sequences' offsets, and their rows seen as a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, host_batch
from funcmla.core.cache import Cache
from funcmla.core.lengths import offsets, ragged_indices, upload

# Pages of one row need no padding, but a table entry for each sequence and each row of the longest.
# Where that table would outweigh the rows, each sequence starts a page of this size instead.
_LARGER_PAGE = 16


def checked_starts(starts: object, hidden: Tensor) -> Tensor:
    """Returns them as a tensor. Their values are checked only where that takes no wait."""
    if isinstance(starts, list | tuple):
        numbers = starts if torch.compiler.is_compiling() else checks.lengths("starts", starts)
        starts = torch.tensor(numbers, dtype=torch.int32, device="cpu")
    found = checks.tensor("starts", starts, ("sequences + 1",), (torch.int32, torch.int64))
    if not found.shape[0]:
        raise ValueError("starts is empty; it needs one more entry than there are sequences")
    if not found.is_cpu:
        checks.same_device("starts", found, "hidden", hidden)
    elif not torch.compiler.is_compiling():
        _checked_lengths(found, len(hidden))
    return found


def _checked_lengths(starts: Tensor, tokens: int) -> list[int]:
    given = starts.tolist()
    lengths: list[int] = np.diff(given).tolist()
    if given[0] != 0 or given[-1] > tokens or min(lengths, default=0) < 0:
        raise ValueError(
            f"starts must rise from 0 to at most the {tokens} tokens of hidden, got {starts}; "
            "for sequences of 5 and 3 tokens it is [0, 5, 8]"
        )
    return lengths


def places(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns each token's position in its sequence, and whether it is padding."""
    token, starts = torch.arange(tokens, device=starts.device), starts.long().contiguous()
    sequence = (torch.searchsorted(starts, token, right=True) - 1).clamp(min=0)
    return token - starts[sequence], token >= starts[-1]


class Paging(NamedTuple):
    batch: Batch
    tokens: int  # without the padding
    pages: int
    slots: Tensor | None  # None if each row is a page

    @classmethod
    def of(cls, starts: Tensor, rows: Sequence[Tensor]) -> "Paging":
        lengths = _checked_lengths(starts, len(rows[0]))
        table_bytes = 4 * len(lengths) * max(lengths, default=0)
        row_bytes = sum(part.numel() * part.element_size() for part in rows)
        size = 1 if table_bytes <= row_bytes else _LARGER_PAGE
        counts = np.array(lengths, np.int64)
        first = offsets(needed := -(-counts // size)).astype(np.int32)
        table = first[:-1, None] + np.arange(needed.max(initial=0), dtype=np.int32)
        batch = host_batch(lengths, lengths, torch.from_numpy(table.clip(max=first[-1] - 1)))
        slots = None
        if size > 1:
            sequence, position = ragged_indices(counts)
            slots = upload(torch.from_numpy(first[sequence] * size + position), rows[0].device)
        return cls(batch, sum(lengths), int(first[-1]), slots)

    def cache(self, rows: Sequence[Tensor]) -> Cache:
        """`rows` are the latents and the rope keys."""
        pages = torch.cat(list(rows), 1)[: self.tokens, None]
        if self.slots is not None:
            spread = pages.new_zeros(self.pages * _LARGER_PAGE, *pages.shape[1:])
            pages = spread.index_put((self.slots,), pages).view(self.pages, _LARGER_PAGE, -1)
        return Cache(pages, latent_dim=rows[0].shape[1], rope_dim=rows[1].shape[1])
