"""A sparse layer's indexer: from hidden states to each token's keys."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear

from funcmla.compiler.indexer import Indexer
from funcmla.core import checks
from funcmla.core.batch import Batch, view_of
from funcmla.core.cache import Cache
from funcmla.core.norm_rope import Constants, Projected
from funcmla.core.selection import select
from funcmla.core.torch_modes import is_tracked, without_autocast
from funcmla.layer.config import LayerConfig
from funcmla.layer.donation import appended
from funcmla.layer.inputs import Inputs, check_inputs, checked_cache, prepared
from funcmla.layer.params import IndexedLayerParams, LayerParams
from funcmla.layer.positions import keeps_all
from funcmla.layer.storing import Rows, store

# The models fix it, whatever the epsilon of their other norms.
_NORM_EPS = 1e-6


def index_layer(
    params: LayerParams,
    hidden: Float[Tensor, "tokens hidden"],
    index_cache: Cache,
    batch: Batch,
    *,
    index: Indexer | None = None,
    positions: Int[Tensor, " tokens"] | None = None,
    donate: bool = False,
    invariant: bool = False,
) -> tuple[Batch, Cache]:
    """Returns the batch with the layer's selection, and the cache with these tokens' index keys.

    Give that batch to `mla_layer`, for this layer and for those that share its selection. It has
    no selection if the host can see that no request has more than `top_k` keys, unless it is for
    `invariant` attention, whose bits differ with and without one. The other arguments are as in
    `mla_layer`, and any selection in `batch` is replaced.
    """
    check_inputs(params, hidden, batch, positions, donate)
    index = checked_index(params.config, index)
    checks.instance("invariant", invariant, bool)
    index_cache = checked_cache("index_cache", index_cache, params.config.index_dim, 0, hidden)
    batch = view_of(batch, batch.first_head, None)
    with without_autocast(hidden.device):
        inputs = prepared(params, hidden, [index_cache], batch, positions)
        indexing = indexing_of(params, inputs, index, index_cache, batch, invariant)
    if donate and not torch.compiler.is_compiling() and not is_tracked(index_cache.pages):
        with indexing.in_place(batch, trusted=True) as index_cache:
            return indexing.chosen(index_cache, batch), index_cache
    index_cache = store(index_cache, batch, indexing.keys, donate=donate)
    return indexing.chosen(index_cache, batch), index_cache


class Indexing(NamedTuple):
    """One step of an indexer, before anything is written."""

    indexer: Indexer
    cache: Cache
    keys: Rows
    queries: tuple[Tensor, Tensor] | None  # and their gates; None if there is nothing to choose

    def chosen(self, written: Cache, batch: Batch) -> Batch:
        if self.queries is None:
            return batch
        q, gates = self.queries
        return select(batch, self.indexer(q, written, batch, gates).positions)

    def stand_in(self, batch: Batch) -> Batch:
        """Returns a batch that passes the same checks as the one that `chosen` will give."""
        if self.queries is None:
            return batch
        q, _ = self.queries
        return select(batch, q.new_empty(q.shape[0], self.indexer.k, dtype=torch.int32))

    def may_raise(self, batch: Batch) -> bool:
        """Whether the indexer could refuse the call, or autograd the write of its keys."""
        return (
            self.indexer.group is not None
            or self.indexer.backend != "auto"
            or batch.shard.world > 1
            or is_tracked(self.cache.pages, self.cache.scale)
        )

    def in_place(self, batch: Batch, *, trusted: bool) -> AbstractContextManager[Cache]:
        return appended(self.cache, batch, self.keys, trusted=trusted and not self.may_raise(batch))


def indexing_of(
    params: LayerParams, inputs: Inputs, index: Indexer, cache: Cache, batch: Batch, invariant: bool
) -> Indexing:
    config, hidden = params.config, inputs.hidden
    assert isinstance(params, IndexedLayerParams)
    q = gates = None
    with torch.no_grad():
        if batch.selected is None and (invariant or not keeps_all(batch, index.k)):
            q = linear(inputs.low_rank, params.index_q).unflatten(1, (-1, config.index_dim))
            gates = linear(hidden, params.index_gates).float() * params.index_q.shape[0] ** -0.5
        constants = Constants(str(config.index_pairing), config.rope.amplitude, _NORM_EPS)
        rows, norm = linear(hidden, params.index_k), (params.index_norm, params.index_norm_bias)
        new = Projected(q, rows, *norm, inputs.frequencies, inputs.positions, constants)
        q, keys = inputs.to_store(new)
    if not isinstance(keys, Projected):
        # `no_grad` does not stop forward mode.
        q, keys = None if q is None else q.detach(), (keys[0].detach(), keys[1].detach())
    return Indexing(index, cache, keys, None if q is None or gates is None else (q, gates))


def checked_index(config: LayerConfig, index: object) -> Indexer:
    if config.index_heads is None:
        raise ValueError(
            "this layer's config has no index_heads, so it has no indexer; give mla_layer one "
            "Cache, no index, and for a sparse layer the batch that another's index_layer returned"
        )
    if index is None:
        return config._index
    if not isinstance(index, Indexer):
        raise TypeError(f"index must be made by funcmla.indexer, got {type(index).__name__}")
    if index.k != config.top_k:
        raise ValueError(
            f"index keeps {index.k} keys, but params.config.top_k is {config.top_k}; build it with "
            "that, or change the config with dataclasses.replace"
        )
    return index
