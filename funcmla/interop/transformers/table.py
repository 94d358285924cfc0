"""Which page holds which token: host integers only, shared by all layers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from funcmla.core.batch import Batch, host_batch
from funcmla.core.prefix_search import find_prefixes
from funcmla.core.shard import Shard

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

NO_PAGE = -1
# Of a query and a key, for a shared prefix to be named. Using one takes more of the host's time,
# which is what a step without CUDA graphs waits for until it is very large.
FEWEST_PAIRS, FEWEST_PAIRS_IN_GRAPHS = 2**23, 2**18


class Copies(NamedTuple):
    """Pages whose rows must be duplicated before a new table is used."""

    source: list[int]
    target: list[int]


@dataclass(frozen=True, eq=False)
class PageTable:
    """The layout of a padded batch whose real tokens alone are stored.

    Methods return new tables, so a forward that fails leaves its cache as it was. Requests may
    share a page that every rank has filled, but never one that some rank has yet to write.
    All ranks hold the same table, apart from `shard`.
    """

    page_size: int
    shard: Shard
    real: Mask  # [requests, columns]: the padding mask so far
    lengths: Integers  # [requests]: real tokens, over all ranks
    pages: NDArray[np.int32]  # [requests, table_width]
    pool_size: int

    @classmethod
    def empty(cls, page_size: int, shard: Shard, requests: int = 0) -> "PageTable":
        real, pages = np.empty((requests, 0), np.bool_), np.empty((requests, 0), np.int32)
        return cls(page_size, shard, real, np.zeros(requests, np.int64), pages, pool_size=0)

    @property
    def columns(self) -> int:
        """The length that transformers counts, which includes padding."""
        return int(self.real.shape[1])

    def batch(self, query_lens: Integers) -> Batch:
        given = query_lens.tolist(), self.lengths.tolist(), torch.from_numpy(self.pages)
        firsts = self.pages[:, :1].ravel().tolist()
        shares = len(set(firsts)) < len(firsts)  # as beams do; the search takes far longer
        shares = shares and int(query_lens @ self.lengths) >= FEWEST_PAIRS
        prefixes = find_prefixes(*given, self.page_size, shard=self.shard) if shares else []
        return host_batch(*given, shard=self.shard, prefixes=prefixes)

    def common_keys(self) -> int:
        """How many first keys all the requests share on one rank, if a decode could gain."""
        if len(self.pages) < 2 or self.lengths.sum() < FEWEST_PAIRS_IN_GRAPHS:
            return 0
        same = (self.pages == self.pages[0]).all(0) & (self.pages[0] != NO_PAGE)
        return int(np.logical_and.accumulate(same).sum()) * self.page_size

    def extended(self, real: Mask) -> "PageTable":
        """With pages for the new columns of `real`, whose earlier columns are this table's."""
        return self.holding(real, self.lengths + real[:, self.columns :].sum(1))

    def holding(self, real: Mask, lengths: Integers) -> "PageTable":
        held, needed = self._entries(self.lengths), self._entries(lengths)
        if np.array_equal(held, needed):
            return replace(self, real=real, lengths=lengths)
        entry = np.arange(needed.max())
        pages = np.full((len(lengths), len(entry)), NO_PAGE, np.int32)
        pages[:, : self.pages.shape[1]] = self.pages
        fresh = (held[:, None] <= entry) & (entry < needed[:, None])
        pages[fresh], pool_size = self._free_pages(int(fresh.sum()))
        return replace(self, real=real, lengths=lengths, pages=pages, pool_size=pool_size)

    def selected(self, requests: Integers) -> tuple["PageTable", Copies]:
        """These requests, in this order. Repeats share their full pages."""
        return self._keeping(self.real[requests], self.lengths[requests], self.pages[requests])

    def cropped(self, columns: int) -> tuple["PageTable", Copies]:
        lengths = self.lengths - self.real[:, columns:].sum(1)
        return self._keeping(self.real[:, :columns], lengths, self.pages)

    def _keeping(
        self, real: Mask, lengths: Integers, pages: NDArray[np.int32]
    ) -> tuple["PageTable", Copies]:
        entries = self._entries(lengths)
        entry = np.arange(entries.max(initial=0))
        pages = np.where(entry < entries[:, None], pages[:, : len(entry)], np.int32(NO_PAGE))
        kept = replace(self, real=real, lengths=lengths, pages=pages)
        # Of the requests that hold the same unfilled page, the first keeps it.
        rows, columns = np.nonzero((entry >= self._filled(lengths)[:, None]) & (pages != NO_PAGE))
        _, owners = np.unique(pages[rows, columns], return_index=True)
        movers = np.delete(rows, owners), np.delete(columns, owners)
        source = pages[movers]
        target, pool_size = kept._free_pages(len(source))
        pages[movers] = target
        return replace(kept, pool_size=pool_size), Copies(source.tolist(), target.tolist())

    def _entries(self, lengths: Integers) -> Integers:
        """The pages that the first rank needs. No rank holds more keys."""
        return -(-self._local_lens(0, lengths) // self.page_size)

    def _filled(self, lengths: Integers) -> Integers:
        """The pages that the last rank has filled. No rank holds fewer keys."""
        return self._local_lens(self.shard.world - 1, lengths) // self.page_size

    def _local_lens(self, rank: int, lengths: Integers) -> Integers:
        shard = self.shard if rank == self.shard.rank else replace(self.shard, rank=rank)
        return shard.local_len(lengths)

    def _free_pages(self, count: int) -> tuple[Integers, int]:
        """Pages that no request uses, and the size of a pool that has them."""
        used = np.zeros(self.pool_size + count, np.bool_)
        used[self.pages[self.pages != NO_PAGE]] = True
        free = np.flatnonzero(~used)[:count]
        needed = int(free.max(initial=NO_PAGE)) + 1
        if needed <= self.pool_size:
            return free, self.pool_size
        # Growing by a quarter copies each row a bounded number of times, and wastes little.
        return free, needed + needed // 4
