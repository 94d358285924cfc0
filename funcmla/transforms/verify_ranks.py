"""Finding out, at the cost of two small collectives, whether the ranks of a group agree."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcmla.core.batch import Batch, on_host
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.groups import Group, as_group
from funcmla.core.prefix_split import prefix_len
from funcmla.core.primitives import TORCH, Primitives
from funcmla.core.state import State
from funcmla.transforms.dcp import Dcp

_REPLICATED = (
    '; with heads="replicated" every rank passes all the heads, so if each has its own, as from '
    'split_heads, use heads="sharded"'
)


@dataclass(frozen=True, eq=False, repr=False)
class VerifyRanks(Expression):
    f: Expression
    group: Group

    @property
    def invariant(self) -> bool:  # type: ignore[override]
        return self.f.invariant

    def check(self, ops: Primitives, call: Call) -> None:
        # Before `f`'s own checks, which ranks that disagree might not all fail.
        if call.device.type != "meta":
            _compare(_exchange(self.group, self._facts(call), call.device))
        self.f.check(ops, call)

    def prefetch(self, ops: Primitives, call: Call) -> Callable[[], Tensor] | None:
        return self.f.prefetch(ops, call)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        return self.f.run(ops, call, carry, dtype)

    def _facts(self, call: Call) -> dict[str, Any]:
        q, cache, batch, weights = call.q, call.cache, call.batch, call.weights
        # Only a `device_batch` has padding. A narrowed batch is checked with all the tokens.
        real = slice(None) if on_host(batch) else batch.positions >= 0
        chosen = None if batch.selected is None else batch.selected[real]
        facts = {
            "batch.shard": [batch.shard.rank, batch.shard.world],
            "the function": re.sub(r"<rank \d+ of| at 0x\w+| on cuda:\d+", "", repr(self.f)),
            "the kind of batch": "host_batch" if on_host(batch) else "device_batch",
            "batch.shard.interleave": batch.shard.interleave,
            "batch.query_lens": [int(n) for n in batch.query_lens],
            "batch.seq_lens": [int(n) for n in batch.seq_lens],
            **_prefixes(batch),
            "batch.first_head": batch.first_head,
            "q's dtype": str(call.dtype),
            "q's shape": str([*q.content.shape[:2], q.content.shape[2] + q.rope.shape[2]]),
            "the cache's dtype": str(cache.pages.dtype),
            "the cache's page size and widths": str(
                [cache.page_size, cache.latent_dim, cache.rope_dim]
            ),
            "cache.scale": 1.0 if cache.scale is None else float(cache.scale),
            "cache.format": repr(cache.format),
            "the digest of batch.selected": None if chosen is None else _digest(chosen),
            "the value width": weights and weights.uv.shape[1],
        }
        if any(not spread.sharded_heads for spread in _dcps(self.f)):
            facts["the hash of q"] = _digest(*(part[real] for part in q))
            facts["the hash of the weights"] = weights and _digest(weights.uk, weights.uv)
        return facts

    def __repr__(self) -> str:
        return spell("verify_ranks", self.f, self.group)


def _prefixes(batch: Batch) -> dict[str, Any]:
    if (lengths := on_host(batch)) is None:
        claimed = prefix_len(batch)
        return {"the batch's prefix_len": None if claimed is None else int(claimed)}
    none = [[0] * lengths.total] * 2
    leader, length = [x.tolist() for x in lengths.groups] if lengths.groups else none
    return {"the requests' prefix lengths": length, "the requests' prefix groups": leader}


def _dcps(value: object) -> Iterator[Dcp]:
    if isinstance(value, Dcp):
        yield value
    elif isinstance(value, Expression | tuple):
        for part in value if isinstance(value, tuple) else vars(value).values():
            yield from _dcps(part)


def _digest(*tensors: Tensor) -> str:
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(tensor.detach().cpu().double().numpy().tobytes())
    return found.hexdigest()[:12]


def _exchange(group: Group, facts: dict[str, Any], device: torch.device) -> list[dict[str, Any]]:
    """Returns every rank's facts. Their sizes go first, since a collective's must be equal."""

    def all_gather(message: bytes) -> list[bytes]:
        sent = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
        return [bytes(row) for row in TORCH.all_gather(group, sent, "facts")().tolist()]

    text = json.dumps(facts).encode()
    longest = max(map(int.from_bytes, all_gather(len(text).to_bytes(8))))
    return [*map(json.loads, all_gather(text.ljust(longest)))]


def _compare(ranks: list[dict[str, Any]]) -> None:
    for rank, facts in enumerate(ranks):
        if (shard := facts.pop("batch.shard")) != [rank, len(ranks)]:
            raise ValueError(
                f"rank {rank} of {len(ranks)} has batch.shard = Shard({shard[0]}, {shard[1]}); "
                "give each rank's batch that rank's own shard"
            )
    for name, first in ranks[0].items():
        for rank, facts in enumerate(ranks):
            if (other := facts.get(name)) != first:
                raise ValueError(f"the ranks disagree: {_difference(name, first, rank, other)}")


def _difference(name: str, first: Any, rank: int, other: Any) -> str:
    if isinstance(first, list) and len(first) != len(other):
        name, first, other = f"the length of {name}", len(first), len(other)
    elif isinstance(first, list):
        i = next(i for i in range(len(first)) if first[i] != other[i])
        name, first, other = f"{name}[{i}]", first[i], other[i]
    advice = _REPLICATED if name.startswith("the hash") else ""
    return f"{name} is {first} on rank 0, but {other} on rank {rank}{advice}"


def verify_ranks(f: AttentionFunction, group: object) -> VerifyRanks:
    """Equals `f`, but first raises on every rank if the ranks of `group` disagree on the call.

    The error names a rank and a field. It waits for the GPU, so use it to debug, outermost.

    >>> import funcmla as fm
    >>> def one_rank(group):
    ...     case = fm.testing.Case(query_lens=(1,), seq_lens=(70 + group.rank(),))
    ...     checked = fm.verify_ranks(fm.mla(scale=0.1, group=group), group)
    ...     try:
    ...         checked(*case.inputs(shard=fm.Shard(group.rank(), group.size())))
    ...     except ValueError as error:
    ...         return str(error)
    >>> set(fm.testing.simulate_ranks(2, one_rank))
    {'the ranks disagree: batch.seq_lens[0] is 70 on rank 0, but 71 on rank 1'}
    """
    return VerifyRanks(as_expression("f", f, keeps_bits=True), as_group(group))
