"""One forward's batch, and the packing of its padded tokens."""

from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.core.batch import Batch, host_batch
from funcmla.core.lengths import upload
from funcmla.interop.transformers.table import Integers, Mask, PageTable


@dataclass(frozen=True, eq=False)
class Tokens:
    """Some of a forward's requests × columns tokens, and the batch that describes them."""

    batch: Batch
    index: Tensor | None  # None if these are all the tokens
    _uploads: dict[torch.device, Tensor] = field(default_factory=dict)

    def index_on(self, device: torch.device) -> Tensor:
        assert self.index is not None
        if device not in self._uploads:
            self._uploads[device] = upload(self.index, device)
        return self._uploads[device]

    def pack(self, padded: Float[Tensor, "all ..."]) -> Float[Tensor, "tokens ..."]:
        return padded if self.index is None else padded[self.index_on(padded.device)]

    def unpack(self, packed: Tensor, count: int, fill: int) -> Tensor:
        """Undoes `pack` for `count` tokens in all, and gives the others `fill`."""
        if self.index is None:
            return packed
        padded = packed.new_full((count, *packed.shape[1:]), fill)
        padded[self.index_on(packed.device)] = packed
        return padded


@dataclass(frozen=True, eq=False)
class Step:
    """`table` is the layout once the `real` tokens are stored.

    Padding is never a key, but it is still a query: `generate` reads the last column even if it
    is padding. `padding` holds those queries that follow a real token; the rest see nothing.
    """

    table: PageTable
    real: Tokens
    padding: Tokens | None

    @classmethod
    def after(cls, past: PageTable, real: Mask) -> "Step":
        """The step that takes `past` to the padding mask `real`."""
        table, new = past.extended(real), real[:, past.columns :]
        batch = table.batch(table.lengths - past.lengths)
        if new.all():
            return cls(table, Tokens(batch, None), None)
        visible = past.lengths[:, None] + new.cumsum(1)
        return cls(
            table, Tokens(batch, _index(new)), _padding(table, ~new & (visible > 0), visible)
        )

    @classmethod
    def packed(cls, empty: PageTable, lengths: Integers) -> "Step":
        """The step in which each document is a request. No cache outlives it, so it has no mask."""
        table = empty.holding(empty.real, lengths)
        return cls(table, Tokens(table.batch(lengths), None), None)


def _index(mask: Mask) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask))


def _padding(table: PageTable, queries: Mask, visible: Integers) -> Tokens | None:
    """Each run of padding is a request that sees, without a causal mask, the keys before it."""
    requests, query_lens, seq_lens = [], [], []
    for request in np.flatnonzero(queries.any(1)).tolist():
        keys, runs = np.unique(visible[request, queries[request]], return_counts=True)
        for seq_len, run in zip(keys.tolist(), runs.tolist(), strict=True):
            # A request cannot have more queries than keys, so a long run becomes several.
            for start in range(0, run, seq_len):
                requests.append(request)
                query_lens.append(min(seq_len, run - start))
                seq_lens.append(seq_len)
    if not requests:
        return None
    pages = torch.from_numpy(table.pages[requests])
    return Tokens(host_batch(query_lens, seq_lens, pages, shard=table.shard), _index(queries))
