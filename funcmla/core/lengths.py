"""A batch's lengths and key ranges, known on the host or living on a device. Internal."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from funcmla.core.pytree import node
from funcmla.core.shard import Shard

T = TypeVar("T")


class Ranges(NamedTuple):
    """int32 tensors with an entry per request. Keys in range are `key_from <= p < key_to`."""

    query_start: Tensor
    seq_lens: Tensor
    key_from: Tensor | None  # None: from position 0
    key_to: Tensor
    origin: Tensor | None  # the local key at which each table row begins; None: key 0
    key_start: Tensor | None  # where each request's local keys begin once packed, if known


@contextmanager
def outliving_the_call() -> Iterator[None]:
    """Tensors made here are tied to neither inference mode nor a `torch.func` transform."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        yield


def memoised(owner: object, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, computed once for this owner."""
    memo: dict[Hashable, Any] = owner.__dict__.setdefault("_memo", {})
    if key not in memo:
        with outliving_the_call():
            memo[key] = make()
    found: T = memo[key]
    return found


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to `device` without waiting for the work that is queued there."""
    if device.type == "cuda":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


@node()
@dataclass(frozen=True)
class HostLengths:
    """Consecutive requests from `first` on, out of the caller's `total`.

    Transforms narrow a batch to such a window; requests outside it have no tokens or keys.
    With `padded`, a gather fills each request up with zeros to the same length on every rank.
    """

    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    key_from: tuple[int, ...]
    key_to: tuple[int, ...]
    origins: tuple[int, ...]
    total: int
    first: int = 0
    padded: bool = False

    @property
    def count(self) -> int:
        return len(self.seq_lens)

    @property
    def starts(self) -> tuple[int, ...]:
        return memoised(self, "starts", lambda: tuple(accumulate(self.query_lens, initial=0)))

    @property
    def tokens(self) -> int:
        return self.starts[-1]

    @property
    def max_query_len(self) -> int:
        return memoised(self, "max_query_len", lambda: max(self.query_lens, default=0))

    def key_starts(self, shard: Shard) -> tuple[int, ...]:
        def add_up() -> tuple[int, ...]:
            pairs: Iterable[tuple[int, int]] = zip(self.key_from, self.key_to, strict=True)
            if self.padded:
                cycle = shard.world * shard.interleave
                pairs = ((start, stop + -stop % cycle) for start, stop in pairs)
            counts = (shard.local_len(stop) - shard.local_len(start) for start, stop in pairs)
            return tuple(accumulate(counts, initial=0))

        return memoised(self, ("key_starts", shard), add_up)

    def ranges(self, shard: Shard, device: torch.device) -> Ranges:
        def send() -> Ranges:
            columns: list[Sequence[int]] = [self.starts, self.seq_lens, self.key_from, self.key_to]
            columns += [self.origins, self.key_starts(shard)]
            # Only a gather reads `key_start`, and it refuses a batch whose keys pass 2**31.
            packed = torch.from_numpy(np.concatenate(columns).astype(np.int32))
            return Ranges(*upload(packed, device).split_with_sizes([len(c) for c in columns]))

        return memoised(self, ("ranges", shard, device), send)


@node("query_start", "seq_lens")
@dataclass(frozen=True, eq=False)
class DeviceLengths:
    """Lengths that are never read on the host. Every key of every request is in range."""

    query_start: Tensor
    seq_lens: Tensor
    tokens: int
    max_query_len: int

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
        return Ranges(self.query_start.contiguous(), seq_lens, None, seq_lens, None, None)
