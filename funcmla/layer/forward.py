"""From hidden states to hidden states."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from funcmla.compiler.functions import append
from funcmla.core import checks
from funcmla.core.batch import Batch, on_host
from funcmla.core.cache import Cache, check_operand
from funcmla.core.call import checked_call
from funcmla.core.expression import AttentionFunction, Expression, as_expression
from funcmla.core.primitives import TORCH
from funcmla.core.rope import cos_and_sin, turn
from funcmla.core.state import wide
from funcmla.core.torch_modes import is_tracked, without_autocast
from funcmla.core.weights import Weights
from funcmla.layer.attend import check_scale
from funcmla.layer.donation import appended, clear_of
from funcmla.layer.params import LayerParams, check_params
from funcmla.layer.positions import positions_of

Pair = tuple[Tensor, Tensor]


def mla_layer(
    params: LayerParams,
    hidden: Float[Tensor, "tokens hidden"],
    cache: Cache,
    batch: Batch,
    *,
    attend: AttentionFunction | None = None,
    positions: Int[Tensor, " tokens"] | None = None,
    donate: bool = False,
) -> tuple[Float[Tensor, "tokens hidden"], Cache]:
    """Returns the attention layer's output, and the cache with these tokens' rows stored.

    The norm before the layer and the residual after it are the caller's. `attend` defaults to
    `mla(params.config.scale)`; give your own that scale too. No argument is changed unless
    `donate=True`, which writes the cache in place where the default copies all its pages.

    `positions` are for RoPE and `query_growth`, and default to `batch.positions`. Give them for a
    tree or for packed documents. The batch still decides where rows go and what masks see.
    """
    _check(params, hidden, cache, batch, positions, donate)
    config = params.config
    attention: Expression = config._attend
    if attend is not None:
        check_scale(attention := as_expression("attend", attend), config.scale)
    in_batch = positions_of(hidden.shape[0], cache, batch)
    positions = in_batch if positions is None else positions
    with without_autocast(hidden.device):
        if on_host(batch) is None:
            # Padding may hold NaN, which even a zero gradient would carry into the parameters'.
            hidden = torch.where(in_batch[:, None] < 0, 0, hidden)
        rotation = cos_and_sin(config.rope, positions, hidden.dtype)
        q, rows = _queries(params, hidden, positions, rotation), _rows(params, hidden, rotation)
        if donate and not torch.compiler.is_compiling():
            return _in_place(params, attention, q, rows, cache, batch)
        cache = append(cache, batch, rows, donate=donate)
        return _output(params, attention, q, cache, batch), cache


def _output(
    params: LayerParams, attention: Expression, q: Pair, cache: Cache, batch: Batch
) -> Tensor:
    weights = Weights.from_kv_b(params.kv_b, params.config.heads, params.config.nope_dim)
    return linear(attention(q, cache, batch, weights).out.flatten(1), params.o, params.o_bias)


def _in_place(
    params: LayerParams, attention: Expression, q: Pair, rows: Pair, cache: Cache, batch: Batch
) -> tuple[Tensor, Cache]:
    """Returns the output and the caller's cache, whose pages an error leaves as they were."""
    if is_tracked(*rows, cache.pages, cache.scale):
        # Autograd's record of a write cannot be undone, so the write comes last.
        out = _output(params, attention, q, append(cache, batch, rows, donate=False), batch)
        return out, append(cache, batch, rows, donate=True)
    kv_b, o, o_bias = clear_of(cache.pages, params.kv_b, params.o, params.o_bias)
    weights = Weights.from_kv_b(kv_b, params.config.heads, params.config.nope_dim)
    attention.check(TORCH, checked_call(q, cache, batch, weights))
    with appended(cache, batch, rows, attention) as cache:
        return linear(attention(q, cache, batch, weights).out.flatten(1), o, o_bias), cache


def _queries(params: LayerParams, hidden: Tensor, positions: Tensor, rotation: Pair) -> Pair:
    config = params.config
    if params.q_a is not None:
        narrow = linear(hidden, params.q_a, params.q_a_bias)
        hidden = rms_norm(narrow, params.q_a.shape[:1], params.q_norm, config.norm_eps)
    q = linear(hidden, params.q_b).unflatten(1, (config.heads, config.nope_dim + config.rope_dim))
    if config.query_growth is not None:
        beta, period = config.query_growth
        periods = (positions.clamp(min=0) // period).to(wide(q.dtype))
        q = (q * (1 + beta * periods.log1p())[:, None, None]).to(q.dtype)
    nope, rope = q.split([config.nope_dim, config.rope_dim], -1)
    return nope, turn(config.rope, rope, *rotation)


def _rows(params: LayerParams, hidden: Tensor, rotation: Pair) -> Pair:
    config = params.config
    rows = linear(hidden, params.kv_a, params.kv_a_bias)
    latent, rope = rows.split([config.latent_dim, config.rope_dim], -1)
    latent = rms_norm(latent, params.kv_norm.shape, params.kv_norm, config.norm_eps)
    if config.latent_scale != 1:
        latent = latent * config.latent_scale
    return latent, turn(config.rope, rope, *rotation)


def _check(
    params: LayerParams, hidden: Tensor, cache: Cache, batch: Batch, positions: object, donate: bool
) -> None:
    # `tree_map` rebuilds parameters without their constructor's checks.
    check_params(checks.instance("params", params, LayerParams))
    checks.tensor("hidden", hidden, ("tokens", "hidden"))
    checks.instance("cache", cache, Cache)
    checks.instance("batch", batch, Batch)
    checks.instance("donate", donate, bool)
    config = params.config
    if hidden.shape[1] != config.hidden_dim:
        raise ValueError(
            f"hidden is {hidden.shape[1]} wide, but must be hidden_dim = {config.hidden_dim} wide"
        )
    if cache.latent_dim != config.latent_dim or cache.rope_dim != config.rope_dim:
        raise ValueError(
            f"cache has latent_dim={cache.latent_dim} and rope_dim={cache.rope_dim}; this layer "
            f"needs {config.latent_dim} and {config.rope_dim}"
        )
    checks.alike("hidden", hidden, "params", params.kv_b)
    check_operand("hidden", hidden, cache)
    if positions is not None:
        given = checks.tensor("positions", positions, ("tokens",), (torch.int32, torch.int64))
        checks.same_device("positions", given, "hidden", hidden)
        if given.shape[0] != hidden.shape[0]:
            raise ValueError(
                f"positions has {given.shape[0]} entries but hidden has {hidden.shape[0]} tokens; "
                "give one position per token"
            )
