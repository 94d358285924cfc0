"""The layer on whole sequences, one after another, as training has them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear

from funcmla.compiler.functions import varlen_attention
from funcmla.compiler.indexer import Indexer
from funcmla.core import checks
from funcmla.core.expression import AttentionFunction, Expression, as_expression
from funcmla.core.lengths import upload
from funcmla.core.norm_rope import Pair, Projected, norm_and_rope
from funcmla.core.torch_modes import outside_the_graph, without_autocast
from funcmla.layer.attend import check_scale
from funcmla.layer.forward import projected, weights_of
from funcmla.layer.indexing import checked_index, indexing_of
from funcmla.layer.inputs import Inputs, check_hidden, inputs_of
from funcmla.layer.packing import Paging, checked_starts, places
from funcmla.layer.params import INDEXER_STORED_AS, STORED_AS, LayerParams, check_params
from funcmla.layer.positions import keeps_all


def packed_layer(
    params: LayerParams,
    hidden: Float[Tensor, "tokens hidden"],
    starts: Int[Tensor, " sequences+1"] | Sequence[int],
    *,
    attend: AttentionFunction | None = None,
    positions: Int[Tensor, " tokens"] | None = None,
    index: Indexer | None = None,
) -> Float[Tensor, "tokens hidden"]:
    """Returns what `mla_layer` does for fresh prompts, without a cache or a batch.

    Sequence i is tokens `starts[i]` to `starts[i + 1]`, and any later tokens are padding.
    `positions` default to counting from 0 in each sequence. Under autocast, the layer runs in
    autocast's dtype. `attend` and `index` are as in `mla_layer`. With `attend`, or for a sparse
    layer, the host reads `starts`, so give it as a list or on the CPU.

    >>> import funcmla as fm
    >>> sizes = {"hidden_dim": 8, "heads": 2, "latent_dim": 4, "nope_dim": 4, "value_dim": 4}
    >>> params = fm.LayerParams.random(fm.LayerConfig(**sizes, rope=fm.Rope(2), scale=0.4))
    >>> hidden = torch.randn(7, 8)
    >>> both = fm.packed_layer(params, hidden, [0, 4, 7])
    >>> torch.testing.assert_close(both[4:], fm.packed_layer(params, hidden[4:], [0, 3]))
    """
    check_params(checks.instance("params", params, LayerParams))
    params, hidden = _autocast(params, checks.tensor("hidden", hidden, ("tokens", "hidden")))
    check_hidden(params, hidden, positions)
    config, given = params.config, checked_starts(starts, hidden)
    if index is not None or config.index_heads is not None:
        if config.index_heads is None:
            raise ValueError("index is used only by a layer with index_heads; leave it out")
        index = checked_index(config, index)
    attention: Expression = config._attend
    if attend is not None:
        attention = as_expression("attend", attend, keeps_bits=True)
        check_scale(attention, config.scale)
    on_device = _beside(hidden, given)
    with without_autocast(hidden.device):
        own, padding = places(on_device, hidden.shape[0])
        # Padding may hold NaN, which even a zero gradient would carry into the parameters'.
        hidden = torch.where(padding[:, None], 0, hidden)
        positions = own if positions is None else positions
        inputs = inputs_of(params, hidden, positions, tracked=True)
        q, rows = norm_and_rope(projected(params, inputs), positions)
        assert q is not None
        if attend is None and config.top_k is None:
            out = _expanded(params, q, rows, on_device)
        else:
            out = outside_the_graph(_paged, params, inputs, q, rows, given, attention, index)
        return linear(out.flatten(1), params.o, params.o_bias)


def _autocast(params: LayerParams, hidden: Tensor) -> tuple[LayerParams, Tensor]:
    """Casts what autocast would, which leaves float64 alone."""
    kind = hidden.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return params, hidden
    if torch.float64 in (hidden.dtype, params.kv_b.dtype):
        return params, hidden
    dtype = torch.get_autocast_dtype(kind)
    held = {name: getattr(params, name, None) for name in (*STORED_AS, *INDEXER_STORED_AS)}
    cast = {name: x.to(dtype) for name, x in held.items() if x is not None}
    return replace(params, **cast), hidden.to(dtype)


def _beside(hidden: Tensor, starts: Tensor) -> Tensor:
    if starts.device == hidden.device or torch.compiler.is_compiling():
        return starts.to(hidden.device)
    return upload(starts, hidden.device)


def _expanded(params: LayerParams, q: Tensor, rows: Pair, starts: Tensor) -> Tensor:
    config, (latent, rope) = params.config, rows
    weights = weights_of(config, params.kv_b)
    # As a view of one product, the values would keep a second copy of the keys until the backward.
    nope, v = (
        linear(latent, up.flatten(0, 1)).unflatten(1, up.shape[:2])
        for up in (weights.uk, weights.uv)
    )
    k = torch.cat([nope, rope[:, None].expand(-1, config.heads, -1)], 2)
    return varlen_attention(
        q, k, v, starts, starts, max_query_len=q.shape[0], scale=config.scale, causal=True
    ).out


def _paged(
    params: LayerParams,
    inputs: Inputs,
    q: Tensor,
    rows: Pair,
    starts: Tensor,
    attention: Expression,
    index: Indexer | None,
) -> Tensor:
    config, paging = params.config, Paging.of(starts, rows)
    batch, real = paging.batch, slice(paging.tokens)
    cache = paging.cache(rows)
    if index is not None:
        hidden, low_rank, frequencies, positions, _ = inputs
        assert positions is not None
        inputs = Inputs(hidden[real], low_rank[real], frequencies, positions[real], True)
        # It writes no cache, so any will do until its keys are known.
        indexing = indexing_of(params, inputs, index, cache, batch, attention.invariant)
        assert not isinstance(indexing.keys, Projected)
        batch = indexing.chosen(paging.cache(indexing.keys), batch)
    elif config.top_k is not None and (attention.invariant or not keeps_all(batch, config.top_k)):
        raise ValueError(
            f"this layer attends to top_k = {config.top_k} keys that another layer chooses, and "
            "packed_layer takes no selection; use index_layer and mla_layer"
        )
    out = attention(q[real], cache, batch, weights_of(config, params.kv_b)).out
    if padding := len(q) - paging.tokens:
        out = torch.cat([out, out.new_zeros(padding, *out.shape[1:])])
    return out
