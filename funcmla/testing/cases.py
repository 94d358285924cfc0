"""A test case is a few sizes and a seed; its tensors are made from those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.core.batch import UNSHARDED, Batch, device_batch, host_batch
from funcmla.core.cache import Cache
from funcmla.core.prefixes import Prefix
from funcmla.core.shard import Shard
from funcmla.core.state import State
from funcmla.core.weights import Weights
from funcmla.testing.ranks import SimulatedGroup, simulate_ranks
from funcmla.testing.reference import oracle


class Widths(NamedTuple):
    latent: int = 512
    rope: int = 64
    nope: int = 128
    value: int = 128


MODELS = {
    "deepseek": Widths(512, 64, 128, 128),
    "glm-4.7-flash": Widths(512, 64, 192, 256),
    "glm5-next": Widths(512, 0, 256, 256),
    "mistral-small-4": Widths(256, 64, 64, 128),
    "minicpm3": Widths(256, 32, 64, 64),
    "axk2": Widths(128, 32, 64, 64),
    "smollm2": Widths(192, 192, 0, 64),
    "smollm2-per-group": Widths(512, 64, 0, 64),
    "gpt2": Widths(768, 0, 64, 64),
}


class Inputs(NamedTuple):
    """The arguments of an attention function."""

    q: Tensor
    cache: Cache
    batch: Batch
    weights: Weights | None


class Values(NamedTuple):
    """What a case holds, before it is laid out in pages."""

    q: Tensor
    sequences: list[Tensor]
    weights: Weights | None


@dataclass(frozen=True)
class Case:
    """A ragged batch over a cache whose pages are shuffled, and whose unused slots hold NaN.

    `absorbed` means `weights=None`. All requests have the same first `shared_prefix` rows, and
    share the pages that those fill. So do the requests of each of `prefixes`, and the batch names
    those. A `device_batch` names only one that all the requests are in.
    """

    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    heads: int = 16
    widths: Widths = Widths()  # noqa: RUF009
    page_size: int = 16
    absorbed: bool = False
    shared_prefix: int = 0
    seed: int = 0
    prefixes: tuple[Prefix, ...] = ()

    @property
    def query_width(self) -> int:
        return (self.widths.latent if self.absorbed else self.widths.nope) + self.widths.rope

    @property
    def scale(self) -> float:
        """Gives scores of unit variance. Not the usual default, to expose an ignored scale."""
        return 1.25 / math.sqrt(self.query_width)

    def values(self, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Values:
        generator = torch.Generator().manual_seed(self.seed)
        latent, rope, nope, value = self.widths

        def normal(*shape: int, size: float = 1) -> Tensor:
            return (torch.randn(shape, generator=generator) * size).to(device, dtype)

        q = normal(sum(self.query_lens), self.heads, self.query_width, size=0.8)
        prefix = normal(self.shared_prefix, latent + rope)
        rest = normal(sum(self.seq_lens), latent + rope).split(list(self.seq_lens))
        sequences = [torch.cat([prefix[: len(own)], own[len(prefix) :]]) for own in rest]
        for requests, length in self.prefixes:
            first = max((sequences[i] for i in requests), key=len, default=prefix)[:length].clone()
            for i in requests:
                sequences[i][:length] = first[: len(sequences[i])]
        if self.absorbed:
            return Values(q, sequences, None)
        kv_b = normal(self.heads * (nope + value), latent, size=latent**-0.5)
        return Values(q, sequences, Weights.from_kv_b(kv_b, self.heads, nope))

    def inputs(
        self,
        dtype: torch.dtype = torch.float32,
        device: Any = "cpu",
        shard: Shard = UNSHARDED,
        *,
        on_device: bool = False,
        values: Values | None = None,
    ) -> Inputs:
        """One rank's arguments, with a `device_batch` if `on_device`, from `values` if given."""
        q, sequences, weights = values or self.values(dtype, device)
        pages, table = self._lay_out(sequences, shard, q)
        cache = Cache(pages, latent_dim=self.widths.latent, rope_dim=self.widths.rope)
        if not on_device:
            given = self.query_lens, self.seq_lens, table
            batch = host_batch(*given, shard=shard, prefixes=self.prefixes)
            return Inputs(q, cache, batch, weights)
        starts, lengths = (
            torch.tensor(numbers, dtype=torch.int32, device=q.device)
            for numbers in ([0, *accumulate(self.query_lens)], self.seq_lens)
        )
        sizes: dict[str, Any] = {"tokens": len(q), "max_query_len": max((1, *self.query_lens))}
        for requests, length in self.prefixes:
            if len(requests) == len(lengths):
                sizes["prefix_len"] = lengths.new_tensor(length)
        return Inputs(q, cache, device_batch(starts, lengths, table, **sizes, shard=shard), weights)

    def across_ranks(
        self,
        build: Callable[[SimulatedGroup], Callable[..., State]],
        values: Values,
        world: int,
        interleave: int = 1,
        *,
        sharded_heads: bool = False,
        on_device: bool = False,
    ) -> list[State]:
        """The states of `build(group)` on simulated ranks. Sharded heads are joined into one."""

        def attend(group: SimulatedGroup) -> State:
            shard = Shard(group.rank(), world, interleave)
            q, cache, batch, weights = self.inputs(shard=shard, on_device=on_device, values=values)
            if sharded_heads:
                own = slice(*(self.heads // world * (shard.rank + end) for end in (0, 1)))
                q, weights = q[:, own], weights and Weights(weights.uk[own], weights.uv[own])
            return build(group)(q, cache, batch, weights)

        states = simulate_ranks(world, attend)
        if sharded_heads:
            return [State(*(torch.cat(parts, 1) for parts in zip(*states, strict=True)))]
        return states

    def expected(self, values: Values, **options: Any) -> tuple[Tensor, Tensor]:
        """The oracle's state. `options` are `causal`, `mask_mod` and `score_mod`."""
        q, sequences, weights = values
        if weights is not None:
            options |= {"uk": weights.uk, "uv": weights.uv}
        options |= {"scale": self.scale, "latent_dim": self.widths.latent}
        return oracle(q, sequences, self.query_lens, **options)

    def _lay_out(
        self, sequences: list[Tensor], shard: Shard, like: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Pages and a block table, by arithmetic of its own and not the library's."""
        size, cycle = self.page_size, shard.world * shard.interleave
        # One table serves all ranks, so it is sized for the first, which holds the most.
        most = [
            n // cycle * shard.interleave + min(n % cycle, shard.interleave) for n in self.seq_lens
        ]
        needed = [-(-n // size) for n in most]
        shared = self.shared_prefix // cycle * shard.interleave // size
        generator = torch.Generator().manual_seed(self.seed)
        free = torch.randperm(sum(needed) + shared + 1, generator=generator).int()
        prefix_pages, free = free[:shared], free[shared:]
        shape = (len(free) + shared, size, self.widths.latent + self.widths.rope)
        pages = torch.full(shape, math.nan, dtype=like.dtype, device=like.device)
        table = torch.full((len(needed), max((0, *needed)) + 1), -1, dtype=torch.int32)
        table[:, 1::2] = 2**30
        for entries, own in zip(table, free[:-1].split(needed), strict=True):
            entries[: len(own)] = torch.cat([prefix_pages[: len(own)], own[shared:]])
        for requests, length in self.prefixes:
            for i in requests:
                count = min(length // cycle * shard.interleave // size, needed[i])
                table[i, :count] = table[max(requests, key=self.seq_lens.__getitem__), :count]
        for entries, rows in zip(table, sequences, strict=True):
            held = torch.nonzero(
                torch.arange(len(rows)) // shard.interleave % shard.world == shard.rank
            )
            local = torch.arange(len(held))
            pages[entries[local // size], local % size] = rows[held[:, 0]]
        return pages, table.to(like.device)
