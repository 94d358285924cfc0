"""The indexer, which chooses each token's keys for sparse attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.compiler.backends import check_backend, within
from funcmla.compiler.lowered import Lowered
from funcmla.compiler.recorder import lower
from funcmla.compiler.rehearsal import rehearse_indexer
from funcmla.compiler.warm_up import check_options, compile_all
from funcmla.core import checks, custom_ops, expression_names
from funcmla.core.batch import UNSHARDED, Batch, host_batch
from funcmla.core.cache import Cache, detached
from funcmla.core.expression import spell
from funcmla.core.groups import Group, as_group, check_rank
from funcmla.core.indexing import IndexCall, Selection, checked_index_call
from funcmla.core.limits import Limits
from funcmla.core.paging import check_fits
from funcmla.core.primitives import ACTIVE, Primitives
from funcmla.core.selection import check_k
from funcmla.core.shard import Shard
from funcmla.core.torch_modes import outside_the_graph, without_autocast

# Long enough to need the kernel that merges passes over the keys.
_USUAL_LIMITS = Limits(tokens=64, requests=4, seq_len=2**21)


@dataclass(frozen=True, repr=False)
class Indexer:
    k: int
    group: Group | None
    backend: str

    def __post_init__(self) -> None:
        if self.group is not None and not torch.compiler.is_compiling():
            expression_names.register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Indexer, (self.k, self.group, self.backend)

    def __call__(
        self,
        q: Float[Tensor, "tokens heads width"],
        cache: Cache,
        batch: Batch,
        gates: Float[Tensor, "tokens heads"],
    ) -> Selection:
        """Each token's k best keys at or before its own position. Nothing here has a gradient."""
        if not torch.compiler.is_compiling():
            return self.evaluate(ACTIVE.get(), _checked(q, cache, batch, gates))
        named = getattr(self, "_named", None)
        if self.group is not None and named is None:
            return outside_the_graph(self, q, cache, batch, gates)
        options = "" if named is None else named.name, self.k, self.backend
        cache = detached(cache)
        context = cache.pages, *custom_ops.flatten(cache, batch)
        return Selection(*_INDEX(*options, q.detach(), gates.detach(), *context))

    def evaluate(self, ops: Primitives, call: IndexCall) -> Selection:
        self._check_shard(call)
        ops = within(ops, self.backend, call.q, call.cache.pages)
        with without_autocast(call.device):
            own = ops.index(self.k, call)
        if self.group is None or self.group.size() == 1 or not len(call.q):
            return own
        message = torch.stack([own.positions, own.scores.view(torch.int32)]).view(torch.uint8)
        received = ops.all_gather(self.group, message.view(-1), "best keys")().view(torch.int32)
        positions, scores = (
            received.view(-1, 2, *own.positions.shape).permute(1, 2, 0, 3).flatten(2)
        )
        positions, order = positions.sort(1)
        return ops.keep_best(
            self.k, Selection(positions, scores.gather(1, order).view(torch.float32))
        )

    def _check_shard(self, call: IndexCall) -> None:
        shard, group = call.batch.shard, self.group
        if group is None and shard.world > 1:
            raise ValueError(
                f"batch has {shard}, so this rank holds only part of the keys; "
                "give indexer the ranks' group"
            )
        if group is not None:
            check_rank(shard, group)
            # Every rank must refuse if any does, and the first holds the most keys.
            check_fits(call.cache, call.batch, 0)

    def lower(
        self,
        q: Float[Tensor, "tokens heads width"],
        cache: Cache,
        batch: Batch,
        gates: Float[Tensor, "tokens heads"],
    ) -> Lowered:
        """The steps that this call would take, without running them, as `jit(f).lower` gives."""
        return lower(self, _checked(q, cache, batch, gates))

    def warm_up(
        self,
        q: Float[Tensor, "tokens heads width"],
        cache: Cache,
        gates: Float[Tensor, "tokens heads"],
        limits: Limits = _USUAL_LIMITS,
        *,
        shard: Shard = UNSHARDED,
        log: Callable[[str], object] = print,
    ) -> tuple[str, ...]:
        """Compiles every kernel that this indexer can need, as `fm.warm_up` does for attention."""
        check_options(limits, shard, log)
        empty = [x[:0] if isinstance(x, Tensor) and x.ndim else x for x in (q, gates)]
        example = _checked(empty[0], cache, host_batch([], [], []), empty[1])
        return compile_all(partial(rehearse_indexer, self, example, limits, shard), log)

    def __repr__(self) -> str:
        backend = None if self.backend == "auto" else self.backend
        return spell("indexer", self.k, group=self.group, backend=backend)


def _checked(q: Tensor, cache: Cache, batch: Batch, gates: Tensor) -> IndexCall:
    q, gates, cache, batch = checked_index_call(q, cache, batch, gates)
    return IndexCall(q.detach(), gates.detach(), detached(cache), batch)


def indexer(k: int, *, group: object = None, backend: str = "auto") -> Indexer:
    """The function `index(q, cache, batch, gates) -> Selection` of each token's k best keys.

    A key's score is Σ over heads of `gates * relu(q · key)`. Ties go to the lower position, and a
    NaN score is never chosen. `cache` holds the index keys, with `rope_dim=0`. `q` may be e4m3,
    with its scales folded into `gates`. With a `group`, as in `dcp`, each rank scores its own shard
    and all get the same result. `backend` is as in `jit`.

    >>> import funcmla as fm
    >>> keys = torch.tensor([[[9.0], [1.0], [8.0], [2.0]]])
    >>> cache, batch = fm.Cache(keys, latent_dim=1, rope_dim=0), fm.host_batch([1], [4], [[0]])
    >>> fm.indexer(2)(torch.ones(1, 1, 1), cache, batch, torch.ones(1, 1)).positions
    tensor([[0, 2]], dtype=torch.int32)
    """
    check_k("k", k := checks.integer("k", k, 1))
    return Indexer(k, None if group is None else as_group(group), check_backend(backend))


def _index(name: str, k: int, backend: str, q: Tensor, gates: Tensor, *context: Any) -> Any:
    index = expression_names.by_name(name) if name else Indexer(k, None, backend)
    return tuple(part.contiguous() for part in index(q, *custom_ops.unflatten(*context), gates))


def _index_fake(name: str, k: int, backend: str, q: Tensor, *_: Any) -> Any:
    return tuple(q.new_empty((q.shape[0], k), dtype=x) for x in (torch.int32, torch.float32))


_INDEX = custom_ops.define(
    "index(str name, SymInt k, str backend, Tensor q, Tensor gates, Tensor pages, "
    f"{custom_ops.CONTEXT}) -> (Tensor, Tensor)",
    _index,
    _index_fake,
)
