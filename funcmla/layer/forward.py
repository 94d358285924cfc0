"""From hidden states to hidden states."""

from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear

from funcmla.compiler.indexer import Indexer
from funcmla.core.batch import Batch
from funcmla.core.cache import Cache, check_writable, clear_of
from funcmla.core.call import checked_call
from funcmla.core.expression import AttentionFunction, Expression, as_expression
from funcmla.core.norm_rope import Constants, Projected
from funcmla.core.paging import bound_to
from funcmla.core.primitives import ACTIVE, TORCH
from funcmla.core.torch_modes import is_tracked, without_autocast
from funcmla.core.weights import Weights
from funcmla.layer.attend import check_call, check_scale, is_self_contained, replicating_group
from funcmla.layer.config import LayerConfig
from funcmla.layer.donation import appended
from funcmla.layer.indexing import Indexing, checked_index, indexing_of
from funcmla.layer.inputs import Inputs, check_inputs, checked_cache, prepared
from funcmla.layer.params import LayerParams
from funcmla.layer.storing import Rows, safe_from, store
from funcmla.transforms.rank_gradients import summed_gradient

Caches = TypeVar("Caches", Cache, tuple[Cache, Cache])


def mla_layer(
    params: LayerParams,
    hidden: Float[Tensor, "tokens hidden"],
    cache: Caches,
    batch: Batch,
    *,
    attend: AttentionFunction | None = None,
    positions: Int[Tensor, " tokens"] | None = None,
    donate: bool = False,
    index: Indexer | None = None,
) -> tuple[Float[Tensor, "tokens hidden"], Caches]:
    """Returns the attention layer's output, and the cache with these tokens' rows stored.

    The norm before the layer and the residual after it are the caller's. `attend` defaults to
    `mla(params.config.scale)`; give your own that scale too. No argument is changed unless
    `donate=True`, which writes the cache in place where the default copies all its pages.

    `positions` are for RoPE and `query_growth`, and default to `batch.positions`. Give them for a
    tree or for packed documents. The batch still decides where rows go and what masks see.

    A layer with an indexer takes and returns the pair `(cache, index_cache)`. It stores its index
    keys, and unless the batch has a selection, makes one with `index`, which defaults to
    `indexer(params.config.top_k)`. Given one `Cache`, it needs a batch from `index_layer`.
    """
    check_inputs(params, hidden, batch, positions, donate)
    config = params.config
    latents, indexed = _checked_caches(config, cache, index, hidden)
    attention: Expression = config._attend
    if attend is not None:
        attention = as_expression("attend", attend, keeps_bits=True)
        check_scale(attention, config.scale)
    caches, top_k = ([latents], config.top_k) if indexed is None else ([latents, indexed[1]], None)
    if (invariant := attention.invariant) and top_k is not None and batch.selected is None:
        raise ValueError(
            "attend is invariant, but batch has no selection, so this sparse layer's bits would "
            "change once a request passed top_k keys; give index_layer invariant=True"
        )
    with without_autocast(hidden.device):
        inputs = prepared(params, hidden, caches, batch, positions, top_k)
        indexing = (
            None if indexed is None else indexing_of(params, inputs, *indexed, batch, invariant)
        )
        q, rows = inputs.to_store(projected(params, inputs))
        assert q is not None
        if not isinstance(rows, Projected) and (group := replicating_group(attention)):
            latent, rope = summed_gradient(group, *rows)  # each rank stores only some of them
            rows = latent, rope
        step = params, attention, q, rows, latents, batch
        if donate and not torch.compiler.is_compiling():
            out, written = _in_place(*step, indexing), cache
        else:
            out, written = _stored_and_attended(*step, indexing, donate)
    return out, written


def _stored_and_attended(
    params: LayerParams,
    attention: Expression,
    q: Tensor,
    rows: Rows,
    cache: Cache,
    batch: Batch,
    indexing: Indexing | None,
    donate: bool,
) -> tuple[Tensor, Any]:
    written: Any = store(cache, batch, rows, donate=donate)
    cache = written
    if indexing is not None:
        index_cache = store(indexing.cache, batch, indexing.keys, donate=donate)
        batch, written = indexing.chosen(index_cache, batch), (cache, index_cache)
    state = attention(q, cache, batch, weights_of(params.config, params.kv_b))
    return linear(state.out.flatten(1), params.o, params.o_bias), written


def _in_place(
    params: LayerParams,
    attention: Expression,
    q: Tensor,
    rows: Rows,
    cache: Cache,
    batch: Batch,
    indexing: Indexing | None,
) -> Tensor:
    """Returns the output. It writes the caller's pages, which an error leaves as they were."""
    if indexing is not None:
        # What the second `store` would raise only after the first had written.
        bound_to(indexing.cache, batch)
        check_writable(indexing.cache)
        indexing = indexing._replace(keys=safe_from(cache, indexing.keys))
    if not isinstance(rows, Projected) and is_tracked(*rows, cache.pages, cache.scale):
        # Autograd's record of a write cannot be undone, so the write comes last.
        out, _ = _stored_and_attended(params, attention, q, rows, cache, batch, indexing, False)
        with nullcontext() if indexing is None else indexing.in_place(batch, trusted=False):
            store(cache, batch, rows, donate=True)
        return out
    kv_b, o, o_bias = clear_of(cache.pages, params.kv_b, params.o, params.o_bias)
    weights = weights_of(params.config, kv_b)
    like = batch if indexing is None else indexing.stand_in(batch)
    check_call(attention, call := checked_call(q, cache, like, weights))
    trusted = is_self_contained(attention) and not (indexing and indexing.may_raise(batch))

    def output(batch: Batch) -> Tensor:
        checked = batch is like and ACTIVE.get() is TORCH
        state = attention.evaluate(TORCH, call) if checked else attention(q, cache, batch, weights)
        return linear(state.out.flatten(1), o, o_bias)

    with appended(cache, batch, rows, trusted=trusted):
        if indexing is None:
            return output(batch)
        with indexing.in_place(batch, trusted=trusted) as index_cache:
            return output(indexing.chosen(index_cache, batch))


def weights_of(config: LayerConfig, kv_b: Tensor) -> Weights:
    """Returns `Weights.from_kv_b` of a checked weight, in fewer operations."""
    by_head = kv_b.view(config.heads, -1, config.latent_dim)
    return Weights(*by_head.split_with_sizes((config.nope_dim, config.value_dim), 1))


def projected(params: LayerParams, inputs: Inputs) -> Projected:
    config, rope = params.config, params.config.rope
    shape = inputs.hidden.shape[0], config.heads, config.nope_dim + rope.dim
    q = linear(inputs.low_rank, params.q_b).view(shape)
    rows = linear(inputs.hidden, params.kv_a, params.kv_a_bias)
    factors = config.latent_scale, *(config.query_growth or (0.0, 1))
    constants = Constants(rope.pairing, rope.amplitude, config.norm_eps, *factors)
    return Projected(q, rows, params.kv_norm, None, inputs.frequencies, inputs.positions, constants)


def _checked_caches(
    config: LayerConfig, cache: object, index: object, hidden: Tensor
) -> tuple[Cache, tuple[Indexer, Cache] | None]:
    """Returns the cache of latent rows and, for a pair, the indexer and the cache of its keys."""
    widths = config.latent_dim, config.rope_dim
    if config.top_k is None or not isinstance(cache, tuple):
        if index is not None:
            raise ValueError(
                "index is used only by a layer with index_heads that is given the pair (cache, "
                "index_cache); leave it out"
            )
        return checked_cache("cache", cache, *widths, hidden), None
    if len(cache) != 2:
        raise ValueError(f"cache must be the pair (cache, index_cache), got {len(cache)} items")
    indexer = checked_index(config, index)
    index_cache = checked_cache("cache[1]", cache[1], config.index_dim, 0, hidden)
    return checked_cache("cache[0]", cache[0], *widths, hidden), (indexer, index_cache)
