"""The caller's promise that some requests begin with the same pages, and its checks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from funcmla.core import checks
from funcmla.core.lengths import Groups, HostLengths, Integers
from funcmla.core.shard import Shard


class Prefix(NamedTuple):
    """The `requests` have the same first `length` keys, and share the pages that those fill."""

    requests: Sequence[int]
    length: int


def whole_pages(page_size: int, shard: Shard) -> int:
    """Returns the fewest positions that fill whole pages on every rank. Only those are shared."""
    return shard.world * math.lcm(page_size, shard.interleave)


def checked_groups(prefixes: Any, query_lens: Integers, seq_lens: Integers) -> Groups | None:
    """Returns the groups, without their idle requests and cut to their shortest cached context."""
    if isinstance(prefixes, Prefix | str) or not isinstance(prefixes, Iterable):
        raise TypeError(
            f"prefixes must be a sequence of Prefix(requests, length), got {prefixes!r}"
        )
    if not (prefixes := list(prefixes)):
        return None
    leader, length = np.zeros((2, len(query_lens)), np.int64)
    named: dict[int, int] = {}
    for i, prefix in enumerate(prefixes):
        requests, claimed = _checked_prefix(f"prefixes[{i}]", prefix, len(query_lens))
        for request in requests:
            if request in named:
                raise ValueError(
                    f"prefixes[{i}] names request {request}, which prefixes[{named[request]}] has "
                    "named already; name each request once at most"
                )
            named[request] = i
        members = np.array(requests, np.int64)
        if len(members := members[query_lens[members] > 0]):
            cached = seq_lens[members] - query_lens[members]
            leader[members], length[members] = members.min(), min(claimed, cached.min())
    # The group's queries are placed after its prefix, where they must still fit a sequence.
    length = np.minimum(length, checks.MAX_LENGTH - query_lens.sum())
    return Groups(leader, length) if length.any() else None


def _checked_prefix(name: str, prefix: Any, count: int) -> tuple[tuple[int, ...], int]:
    if not (isinstance(prefix, tuple | list) and len(prefix) == 2):
        raise TypeError(f"{name} must be a Prefix(requests, length), got {prefix!r}")
    requests = checks.lengths(f"{name}.requests", prefix[0])
    if (last := max(requests, default=-1)) >= count:
        raise ValueError(f"{name} names request {last}, but the batch has {count} requests")
    return requests, min(checks.integer(f"{name}.length", prefix[1]), checks.MAX_LENGTH)


def check_shared(lengths: HostLengths, table: Tensor, page_size: int, shard: Shard) -> None:
    """Raises unless a table on the CPU gives the requests of each group the same first pages."""
    # A narrowed batch has passed as part of its whole one.
    if lengths.groups is None or lengths.whole_seq_lens is not None:
        return
    (leader, length), unit = lengths.groups, whole_pages(page_size, shard)
    pages = length // unit * (unit // shard.world // page_size)
    entries = table.numpy()[:, : pages.max()]
    strays = (entries != entries[leader]) & (np.arange(entries.shape[1]) < pages[:, None])
    if strays.any():
        row, column = np.argwhere(strays)[0]
        raise ValueError(
            f"prefixes puts request {row} in a group with request {leader[row]}, but "
            f"block_table[{row}, {column}] is page {entries[row, column]} and "
            f"block_table[{leader[row]}, {column}] is page {entries[leader[row], column]}; they "
            f"share {column * page_size * shard.world // unit * unit} keys, so shorten that Prefix"
        )
