"""Finding the prefixes that a block table shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import UNSHARDED, host_batch, on_host
from funcmla.core.prefixes import Prefix, whole_pages
from funcmla.core.shard import Shard


@dataclass
class _Branch:
    """Requests that share at least `length` keys: some in groups, and the rest in none so far."""

    length: int
    loose: list[int] = field(default_factory=list)
    groups: list[Prefix] = field(default_factory=list)

    def take(self, other: "_Branch") -> None:
        self.loose += other.loose
        self.groups += other.groups

    def settled(self) -> "_Branch":
        """Returns the branch with a new group of this length, if that saves more keys."""
        kept, members, lost = [], self.loose.copy(), 0
        for group in self.groups:
            if _saving(group) < len(group.requests) * self.length:
                members += group.requests
                lost += _saving(group)
            else:
                kept.append(group)
        if self.length and _saving(new := Prefix(members, self.length)) > lost:
            return _Branch(self.length, [], [*kept, new])
        return self


def _saving(group: Prefix) -> int:
    return (len(group.requests) - 1) * group.length


def find_prefixes(
    query_lens: Sequence[int],
    seq_lens: Sequence[int],
    block_table: Int[Tensor, "requests table_width"] | Sequence[Sequence[int]],
    page_size: int,
    *,
    shard: Shard = UNSHARDED,
) -> list[Prefix]:
    """Returns `prefixes` for the `host_batch` of these arguments, from a table on the CPU.

    A request can be in one group only. So where prefixes nest, it prefers the groups that leave
    the fewest keys to read.

    >>> find_prefixes([1, 1, 1], [40, 20, 35], [[7, 2, 0], [5, 1], [7, 2, 3]], page_size=16)
    [Prefix(requests=(0, 2), length=32)]
    """
    batch = host_batch(query_lens, seq_lens, block_table, shard=shard)
    lengths, page_size = on_host(batch), checks.integer("page_size", page_size, 1)
    assert lengths is not None
    if not batch.block_table.is_cpu:
        raise TypeError(
            f"block_table is on {batch.block_table.device}, and reading it would wait for that "
            "device; pass the host's copy, or name the prefixes yourself"
        )
    unit = whole_pages(page_size, shard)
    cached = (lengths.seq_lens - lengths.query_lens) // unit * unit * (lengths.query_lens > 0)
    pages = cached // shard.world // page_size
    table = batch.block_table.numpy()[:, : pages.max(initial=0)]
    # In this order, the requests that share any prefix are next to each other.
    order = sorted(pages.nonzero()[0].tolist(), key=lambda i: table[i, : pages[i]].tobytes())
    differs = np.pad(np.diff(table[order], axis=0) != 0, ((0, 0), (0, 1)), constant_values=True)
    same = differs.argmax(1)
    common = np.minimum(same * page_size * shard.world // unit * unit, cached[order[:-1]])
    common = np.minimum(common, cached[order[1:]])

    open_branches = [_Branch(0)]
    for request, with_next in zip(order, [*common.tolist(), 0], strict=False):
        last = _Branch(0, [request])
        while open_branches[-1].length > with_next:
            open_branches[-1].take(last)
            last = open_branches.pop().settled()
        if open_branches[-1].length < with_next:
            open_branches.append(_Branch(with_next))
        open_branches[-1].take(last)
    return sorted(Prefix(tuple(sorted(members)), n) for members, n in open_branches[0].groups)
