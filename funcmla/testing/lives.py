"""One request, served in two ways. Tensors are made on the device, so requests may be long."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.core.batch import UNSHARDED, Batch, device_batch, host_batch
from funcmla.core.block_scaled import BlockScaled
from funcmla.core.cache import Cache, format_of, stored, with_stored_rows
from funcmla.core.expression import AttentionFunction
from funcmla.core.prefixes import Prefix
from funcmla.core.selection import select
from funcmla.core.shard import Shard
from funcmla.core.state import State
from funcmla.core.weights import Weights
from funcmla.testing.cases import Case, Inputs
from funcmla.testing.ranks import SimulatedGroup, simulate_ranks

NAN_BYTE, FINITE_BYTE = 0xFF, 0x47  # what a float made of that byte alone is
_POOL_KEYS = 1024  # of the pages that all the neighbours draw theirs from
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Life(NamedTuple):
    """How an engine served a request. Each step has new pages, which `seed` shuffles.

    A step computes the tokens between two of the `cuts`, and the keys before the first are already
    cached. `neighbours` are the `(query_len, seq_len)` of the other requests, `place` of which come
    first. Those that have cached `shared` keys share the request's pages for them. With `padding`
    tokens, even 0, the batch is a `device_batch`. `junk` is the byte in unused slots.
    """

    cuts: tuple[int, ...]
    neighbours: tuple[tuple[int, int], ...] = ()
    place: int = 0
    shared: int = 0
    padding: int | None = None
    spare_columns: int = 0
    junk: int = NAN_BYTE
    seed: int = 0

    def story(self, position: int) -> str:
        """Returns, in words, how the token at this position was computed."""
        start, stop = next(step for step in pairwise(self.cuts) if position in range(*step))
        step = "decoded" if stop - start == 1 else f"in a step of positions {start} to {stop - 1}"
        company = f"as request {self.place} of {len(self.neighbours) + 1}"
        kind = "host_batch"
        if self.padding is not None:
            kind = f"device_batch with {self.padding} tokens of padding"
        sharing = f", sharing {self.shared} keys" if self.shared else ""
        return f"{step}, {company if self.neighbours else 'alone'} in a {kind}{sharing}"


class _Request(NamedTuple):
    """What both lives have in common. `rows` and `pool` are bytes, as `empty` would store them."""

    q: Tensor
    lists: Tensor
    rows: Tensor
    pool: Tensor
    empty: Cache
    weights: Weights | None


@dataclass(frozen=True)
class InvarianceTrial:
    """Two lives of the one request of `case`, whose queries are those that either may compute.

    `storage` is a float8 dtype or a `BlockScaled`, if the cache is quantised. With `k`, each token
    selects so many keys. With a `shard` of several ranks, `make` is also given each one's group.
    """

    case: Case
    lives: tuple[Life, Life]
    storage: torch.dtype | BlockScaled | None = None
    k: int | None = None
    shard: Shard = UNSHARDED

    def run(
        self,
        make: Callable[..., AttentionFunction],
        *,
        device: Any = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Raises `AssertionError` unless the tokens that both lives compute have equal bits."""
        start = max(life.cuts[0] for life in self.lives)
        stop = min(life.cuts[-1] for life in self.lives)
        self._check_lives(start, stop)
        request = self._request(torch.device(device), dtype)

        def on_rank(f: AttentionFunction, shard: Shard) -> None:
            first, second = (
                self._lived(f, request, life, shard, range(start, stop)) for life in self.lives
            )
            for name, a, b in zip(State._fields, first, second, strict=True):
                self._compare(name, a, b, start)

        def in_group(group: SimulatedGroup) -> None:
            on_rank(make(self.case.scale, group), replace(self.shard, rank=group.rank()))

        if self.shard.world > 1:
            simulate_ranks(self.shard.world, in_group)
        else:
            on_rank(make(self.case.scale), self.shard)

    def _check_lives(self, start: int, stop: int) -> None:
        if len(self.case.seq_lens) != 1:
            raise ValueError(f"case must have one request, got {len(self.case.seq_lens)}")
        (new,), (length,) = self.case.query_lens, self.case.seq_lens
        for life in self.lives:
            if not all(length - new <= a < b <= length for a, b in pairwise(life.cuts)):
                raise ValueError(f"cuts must rise within {length - new} to {length}, got {life}")
            if life.shared > life.cuts[0] or life.place > len(life.neighbours):
                raise ValueError(f"shared is past the first cut, or place past the end, in {life}")
        if start >= stop:
            raise ValueError("the lives compute no token in common; make their cuts overlap")

    def _compare(self, name: str, a: Tensor, b: Tensor, start: int) -> None:
        bits = _INTEGERS[a.itemsize]
        wrong = (a.view(bits) != b.view(bits)) | a.isnan()
        if not wrong.any():
            return
        token, *rest = where = wrong.nonzero()[0].tolist()
        lines = [
            f"{name} differs, or is NaN, for {int(wrong.flatten(1).any(1).sum())} of the {len(a)} "
            f"tokens that both lives compute. The first is at position {start + token}, where "
            f"{name}{rest} is"
        ]
        for x, life in zip((a, b), self.lives, strict=True):
            lines.append(f"  {x[tuple(where)].item()!r} when {life.story(start + token)}")
        raise AssertionError("\n".join(lines))

    def _request(self, device: torch.device, dtype: torch.dtype) -> _Request:
        case, generator = self.case, torch.Generator(device).manual_seed(self.case.seed)
        (new,), (length,) = case.query_lens, case.seq_lens
        latent, rope, nope, value = case.widths

        def normal(*shape: int, size: float = 1) -> Tensor:
            x = torch.empty(shape, dtype=dtype, device=device)
            return x.normal_(std=size, generator=generator)

        empty, pool = self._empty_cache(device, dtype), max(_POOL_KEYS // case.page_size, 2)
        rows = normal(length + pool * case.page_size, latent + rope)
        rows = format_of(empty).quantise(rows, empty.scale).view(torch.uint8)
        q, weights = normal(new, case.heads, case.query_width, size=0.8), None
        if not case.absorbed:
            kv_b = normal(case.heads * (nope + value), latent, size=latent**-0.5)
            weights = Weights.from_kv_b(kv_b, case.heads, nope)
        lists = self._lists(torch.arange(length - new, length, device=device), generator)
        return _Request(q, lists, rows[:length], rows[length:], empty, weights)

    def _empty_cache(self, device: torch.device, dtype: torch.dtype) -> Cache:
        latent, rope = self.case.widths[:2]
        options: dict[str, Any] = {"latent_dim": latent, "rope_dim": rope}
        width = latent + rope
        if isinstance(self.storage, BlockScaled):
            width, dtype = self.storage.width(latent, rope), torch.uint8
            options["format"] = self.storage
        elif self.storage is not None:
            dtype, options["scale"] = self.storage, 0.03
        pages = torch.empty(0, self.case.page_size, width, dtype=dtype, device=device)
        return Cache(pages, **options)

    def _lists(self, positions: Tensor, generator: torch.Generator) -> Tensor:
        """Returns lists with repeats, holes, and later keys that only some steps have cached."""
        shape = len(positions), self.k or 0
        spread = torch.rand(shape, generator=generator, device=positions.device) * 1.2 - 0.1
        return (spread * (positions[:, None] + 1)).floor().int().clamp(min=-1)

    def _lived(
        self, f: AttentionFunction, request: _Request, life: Life, shard: Shard, wanted: range
    ) -> State:
        """Returns the state of the `wanted` positions, from the steps that have any of them."""
        generator = torch.Generator(request.q.device).manual_seed(life.seed)
        before, states = sum(new for new, _ in life.neighbours[: life.place]), []
        for start, stop in pairwise(life.cuts):
            if own := range(max(start, wanted.start), min(stop, wanted.stop)):
                state = f(*self._step(request, life, shard, range(start, stop), generator))
                states.append([x.narrow(0, before + own.start - start, len(own)) for x in state])
        return State(*map(torch.cat, zip(*states, strict=True)))

    def _step(
        self, request: _Request, life: Life, shard: Shard, step: range, generator: torch.Generator
    ) -> Inputs:
        requests = list(life.neighbours)
        requests.insert(life.place, (len(step), step.stop))
        query_lens, seq_lens = ([*column] for column in zip(*requests, strict=True))
        sharers = [i for i, (new, n) in enumerate(requests) if n - new >= life.shared > 0]
        cache, table = self._lay_out(request, life, shard, seq_lens, sharers, generator)
        batch = _batch(life, query_lens, seq_lens, table, sharers, shard)

        real, first = sum(query_lens), len(request.q) - len(request.rows) + step.start
        own, before = slice(first, first + len(step)), sum(query_lens[: life.place])
        q = request.q.new_full((real + (life.padding or 0), *request.q.shape[1:]), torch.nan)
        q[:real].normal_(generator=generator)
        q[before : before + len(step)] = request.q[own]
        if self.k is not None:
            lists = self._lists(batch.positions, generator)
            lists[before : before + len(step)] = request.lists[own]
            batch = select(batch, lists)
        return Inputs(q, cache, batch, request.weights)

    def _lay_out(
        self,
        request: _Request,
        life: Life,
        shard: Shard,
        seq_lens: list[int],
        sharers: list[int],
        generator: torch.Generator,
    ) -> tuple[Cache, Tensor]:
        """Returns this rank's cache, and a table that is wide enough for every rank."""
        size, device, fullest = self.case.page_size, request.q.device, replace(shard, rank=0)
        random: dict[str, Any] = {"generator": generator, "device": device}
        needed = [-(-fullest.local_len(n) // size) for n in seq_lens]
        counts = needed[life.place], len(request.pool) // size, 1 + life.seed % 3
        own, pool, _ = torch.randperm(sum(counts), **random).split(counts)

        pages = request.rows.new_full((sum(counts), size, request.rows.shape[1]), life.junk)
        local = torch.arange(shard.local_len(seq_lens[life.place]), device=device)
        pages[own[local // size], local % size] = request.rows[shard.position(local)]
        pages[pool] = request.pool.unflatten(0, (-1, size))
        cache = with_stored_rows(request.empty, pages.view(stored(request.empty).dtype))

        width = max(needed) + life.spare_columns
        table = pool.int()[torch.randint(len(pool), (len(needed), width), **random)]
        table[life.place, : len(own)] = own
        if shared := life.shared // (shard.world * shard.interleave) * shard.interleave // size:
            table[sharers, :shared] = own[:shared].int()
        unused = torch.arange(width, device=device) >= table.new_tensor(needed)[:, None]
        return cache, table.masked_fill(unused, 2**30 if life.seed % 2 else -1)


def _batch(
    life: Life,
    query_lens: list[int],
    seq_lens: list[int],
    table: Tensor,
    sharers: list[int],
    shard: Shard,
) -> Batch:
    if life.padding is None:
        prefixes = [Prefix(tuple(sharers), life.shared)] if len(sharers) > 1 else []
        return host_batch(query_lens, seq_lens, table, shard=shard, prefixes=prefixes)
    return device_batch(
        table.new_tensor([0, *accumulate(query_lens)]),
        table.new_tensor(seq_lens),
        table,
        tokens=sum(query_lens) + life.padding,
        max_query_len=max(query_lens) + life.padding // 2,
        shard=shard,
        prefix_len=table.new_tensor(life.shared) if len(sharers) == len(table) else None,
    )
