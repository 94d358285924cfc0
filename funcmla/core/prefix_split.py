"""Splitting a batch at its prefixes: each group as one request, and each request's own keys."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcmla.core.batch import Batch, narrow, on_host, ranges, send_together, with_lengths
from funcmla.core.cache import Cache
from funcmla.core.checks import MAX_LENGTH
from funcmla.core.lengths import (
    DeviceLengths,
    HostLengths,
    Integers,
    ragged_indices,
    upload,
)
from funcmla.core.memo import SHARING, memoised
from funcmla.core.paging import capacity
from funcmla.core.prefixes import whole_pages


class Sharing(NamedTuple):
    """The requests that have shared keys in range, group by group, by their place in the window."""

    members: Integers
    firsts: Integers  # where each group begins among the members
    query_lens: Integers  # of each group
    keys: Integers  # each member's shared keys, which are the first in its range

    @property
    def leaders(self) -> Integers:
        return self.members[self.firsts]


class Cut(NamedTuple):
    """How a `device_batch`'s `prefix_len` is cut down."""

    unit: int  # it is rounded down to a multiple of this
    most: int
    least: int  # it becomes 0 if the requests after the first share fewer keys than this in all


def names_prefixes(batch: Batch) -> bool:
    lengths = batch._lengths
    return (lengths.groups if isinstance(lengths, HostLengths) else lengths.prefix_len) is not None


def prefix_len(batch: Batch) -> Tensor | None:
    return None if isinstance(lengths := batch._lengths, HostLengths) else lengths.prefix_len


def is_joined_on_device(batch: Batch) -> bool:
    return isinstance(lengths := batch._lengths, DeviceLengths) and lengths.key_to is not None


def sharing(batch: Batch, page_size: int) -> Sharing | None:
    """Returns what a host batch's requests share within their ranges, if anything."""
    lengths, unit = on_host(batch), whole_pages(page_size, batch.shard)
    if lengths is None or lengths.groups is None:
        return None
    return memoised(batch, (SHARING, unit), lambda: _sharing(lengths, unit))


def _sharing(lengths: HostLengths, unit: int) -> Sharing | None:
    assert lengths.groups is not None
    leader, length = (x[lengths.first : lengths.first + lengths.count] for x in lengths.groups)
    keys = np.minimum(length, lengths.key_to) // unit * unit - lengths.key_from
    if not len(members := np.flatnonzero((keys > 0) & (lengths.query_lens > 0))):
        return None
    # An enclosing transform may give a group's requests different ranges, which then part it.
    traits = np.stack([keys, lengths.key_from, leader])[:, members]
    order = np.lexsort(traits)
    firsts = np.flatnonzero(np.diff(traits[:, order], prepend=-1).any(0))
    members = members[order]
    return Sharing(
        members, firsts, np.add.reduceat(lengths.query_lens[members], firsts), keys[members]
    )


def split_on_host(batch: Batch, found: Sharing) -> tuple[Batch, Batch, slice | Tensor]:
    """Returns the batch of own keys, the batch of the groups, and the latter's tokens."""
    lengths, table = on_host(batch), batch.block_table
    assert lengths is not None
    key_from = lengths.key_from.copy()
    key_from[found.members] += found.keys
    own = narrow(batch, slice(0, lengths.count), lengths.query_lens, key_from, lengths.key_to)
    own = with_lengths(own, replace(own._lengths, groups=None))  # type: ignore[arg-type]

    leaders, counts = found.leaders, found.query_lens
    start, stop = lengths.key_from[leaders], key_from[leaders]
    # The queries sit after the prefix, so a causal mask hides none of it.
    columns = counts, stop + counts, start, stop, lengths.origins[leaders]
    joined = HostLengths(*columns, total=len(leaders), joined=True)
    rows = table[_index(leaders + lengths.first, table.device)]
    shared = Batch(rows, batch.shard, 0, joined)
    send_together([own, shared])

    member, token = ragged_indices(lengths.query_lens[found.members])
    return own, shared, _index(lengths.starts[found.members][member] + token, table.device)


def _index(numbers: Integers, device: torch.device) -> slice | Tensor:
    """Returns a slice if the numbers are consecutive, so that indexing copies nothing."""
    if (np.diff(numbers) == 1).all():
        return slice(numbers.item(0), numbers.item(-1) + 1)
    return upload(torch.from_numpy(numbers), device)


def cut_for(cache: Cache, batch: Batch, least: int) -> Cut:
    most = min(capacity(cache, batch) * batch.shard.world, MAX_LENGTH - batch._lengths.tokens)
    return Cut(min(whole_pages(cache.page_size, batch.shard), MAX_LENGTH), most, least)


def cut_prefix(batch: Batch, cut: Cut) -> Tensor:
    """Returns what `split_on_device` takes, for a `device_batch` with requests and a `prefix_len`.

    The group is the tokens up to the last request that has keys. A request before that one with
    tokens but no keys is padding, which must see nothing, so nothing is then shared.
    """
    found, tokens, claimed = ranges(batch), batch._lengths.tokens, prefix_len(batch)
    assert claimed is not None
    stop = found.query_start[1:].clamp(0, tokens)
    start, length = torch.nn.functional.pad(stop[:-1], (1, 0)), found.seq_lens.clamp(0, MAX_LENGTH)
    real = (stop > start) & (length > 0)
    end = (stop * real).max()
    # The first request counts even without queries, as the keys are read through its pages.
    counted = (stop > start) & (start < end) | (torch.arange(len(stop), device=stop.device) == 0)
    cached = torch.where(counted, length - (stop - start).clamp(min=0), MAX_LENGTH).min()
    keys = torch.minimum(claimed, cached).clamp(0, cut.most) // cut.unit * cut.unit
    keys = keys * ((real.sum() - 1) * keys >= cut.least)
    group = torch.stack([end * 0, end, keys + end, keys])
    return torch.cat([group, torch.minimum(length, keys), torch.zeros_like(length)])


def split_on_device(batch: Batch, numbers: Tensor) -> tuple[Batch, Batch]:
    """Returns the batch of own keys and the group's batch, whose lengths are views of `numbers`."""
    lengths = batch._lengths
    assert isinstance(lengths, DeviceLengths)
    sizes = 2, 1, 1, lengths.count, lengths.count
    query_start, seq_len, keys, key_from, zeros = numbers.split_with_sizes(sizes)
    own = replace(lengths, prefix_len=None, key_from=key_from, origin=zeros)
    joined = DeviceLengths(query_start, seq_len, lengths.tokens, lengths.tokens, key_to=keys)
    table, shard = batch.block_table, batch.shard
    return Batch(table, shard, 0, own), Batch(table[:1], shard, 0, joined)
