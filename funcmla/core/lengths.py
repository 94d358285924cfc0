"""A batch's lengths and key ranges, known on the host or living on a device. Internal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from funcmla.core.pytree import node
from funcmla.core.shard import Shard
from funcmla.core.torch_modes import outliving_the_call

Integers = NDArray[np.int64]


class Ranges(NamedTuple):
    """int32 tensors with an entry per request. Keys in range are `key_from <= p < key_to`."""

    query_start: Tensor
    seq_lens: Tensor
    key_from: Tensor | None  # None: from position 0
    key_to: Tensor
    origin: Tensor | None  # the local key at which each table row begins; None: key 0
    key_start: Tensor | None  # where each request's local keys begin once packed, if known


class Groups(NamedTuple):
    """For each of the caller's requests, its group's first one and its prefix's length, or 0."""

    leader: Integers
    length: Integers


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to `device` without waiting for the work that is queued there."""
    if device.type == "cuda":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def offsets(counts: Integers) -> Integers:
    """Returns where each of these runs begins when they are packed, and where the last one ends."""
    found = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=found[1:])
    return found


def ragged_indices(counts: Integers) -> tuple[Integers, Integers]:
    """Returns the row and column of each of the first `counts[i]` entries of every row i."""
    starts = offsets(counts)
    return np.arange(len(counts)).repeat(counts), np.arange(starts[-1]) - starts[:-1].repeat(counts)


@dataclass(frozen=True, eq=False)
class HostLengths:
    """Consecutive requests from `first` on, out of the caller's `total`.

    Transforms narrow a batch to such a window; requests outside it have no tokens or keys.
    With `padded`, a gather fills each request up with zeros to the same length on every rank.
    Windows share their arrays, so none is ever written to.
    """

    query_lens: Integers
    seq_lens: Integers
    key_from: Integers
    key_to: Integers
    origins: Integers
    total: int
    first: int = 0
    padded: bool = False
    whole_seq_lens: Integers | None = None  # of a narrowed batch, those of all `total` requests
    row_lens: Integers | None = None  # of a block table that was given as lists
    groups: Groups | None = None
    joined: bool = False  # its requests are whole groups, so their numbers and positions are false

    starts: Integers = field(init=False)
    count: int = field(init=False)
    tokens: int = field(init=False)
    _key_starts: dict[Shard, Integers] = field(init=False, default_factory=dict)
    _sent: dict[tuple[Shard, torch.device], Ranges] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        starts = offsets(self.query_lens)
        self.__dict__.update(starts=starts, count=len(starts) - 1, tokens=starts.item(-1))

    def _identity(self) -> tuple[object, ...]:
        arrays = self.query_lens, self.all_seq_lens(), self.key_from, self.key_to, self.origins
        contents = (array.tobytes() for array in (*arrays, *(self.groups or ())))
        return self.total, self.first, self.padded, *contents

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostLengths) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def all_seq_lens(self) -> Integers:
        return self.seq_lens if self.whole_seq_lens is None else self.whole_seq_lens

    def all_query_lens(self) -> tuple[int, ...]:
        after = self.total - self.first - self.count
        return (*[0] * self.first, *self.query_lens.tolist(), *[0] * after)

    @cached_property
    def max_query_len(self) -> int:
        return int(self.query_lens.max(initial=0))

    @cached_property
    def active(self) -> int:
        """How many requests have tokens."""
        return int(np.count_nonzero(self.query_lens))

    def key_starts(self, shard: Shard) -> Integers:
        if (found := self._key_starts.get(shard)) is None:
            stops = self.key_to
            if self.padded:
                stops = stops + -stops % (shard.world * shard.interleave)
            counts = shard.local_len(stops) - shard.local_len(self.key_from)
            found = self._key_starts[shard] = offsets(counts)
        return found

    def ranges(self, shard: Shard, device: torch.device) -> Ranges:
        if (found := self._sent.get((shard, device))) is None:
            send_ranges([self], shard, device)
            found = self._sent[shard, device]
        return found


# Copies, so that neither a tree's structure nor a rebuilt batch holds on to this one's uploads.
register_pytree_node(
    HostLengths, lambda value: ([], replace(value)), lambda _, value: replace(value)
)


def send_ranges(windows: Sequence[HostLengths], shard: Shard, device: torch.device) -> None:
    """Uploads every window's `ranges` in one copy."""
    columns = [
        column
        for w in windows
        for column in (w.starts, w.seq_lens, w.key_from, w.key_to, w.origins, w.key_starts(shard))
    ]
    # Only a gather reads `key_start`, and it refuses a batch whose keys pass 2**31.
    packed = np.concatenate(columns).astype(np.int32)
    with outliving_the_call():
        parts = upload(torch.from_numpy(packed), device).split_with_sizes([*map(len, columns)])
    width = len(Ranges._fields)
    for i, window in enumerate(windows):
        found = Ranges(*parts[i * width : (i + 1) * width])
        window._sent.setdefault((shard, device), found)


@node("query_start", "seq_lens", "prefix_len", "key_from", "origin", "key_to")
@dataclass(frozen=True, eq=False)
class DeviceLengths:
    """Lengths that are never read on the host. Only `shared_prefix` narrows their ranges."""

    query_start: Tensor
    seq_lens: Tensor
    tokens: int
    max_query_len: int
    prefix_len: Tensor | None = None
    key_from: Tensor | None = None
    origin: Tensor | None = None  # zeros, which kernels read wherever there is a `key_from`
    # Of a group as one request. If this is 0, the state's `out` may hold anything.
    key_to: Tensor | None = None

    first = 0
    padded = False

    @property
    def count(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def total(self) -> int:
        return self.count

    def ranges(self, shard: Shard, device: torch.device) -> Ranges:
        seq_lens = self.seq_lens.contiguous()
        key_to = seq_lens if self.key_to is None else self.key_to
        starts = self.query_start.contiguous()
        return Ranges(starts, seq_lens, self.key_from, key_to, self.origin, None)
