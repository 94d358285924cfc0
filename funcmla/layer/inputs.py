"""What a layer and its indexer both make of a step's hidden states."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from funcmla.core import checks
from funcmla.core.batch import Batch, on_host
from funcmla.core.cache import Cache, check_operand
from funcmla.core.rope import cos_and_sin
from funcmla.layer.params import LayerParams, check_params

Pair = tuple[Tensor, Tensor]


class Inputs(NamedTuple):
    hidden: Tensor  # with zeros for padding
    low_rank: Tensor  # what queries are projected from
    positions: Tensor
    rotation: Pair


def prepared(
    params: LayerParams, hidden: Tensor, batch: Batch, in_batch: Tensor, positions: Tensor | None
) -> Inputs:
    """`in_batch` are the batch's own positions, and `positions` any that the caller gave."""
    config, positions = params.config, in_batch if positions is None else positions
    if on_host(batch) is None:
        # Padding may hold NaN, which even a zero gradient would carry into the parameters'.
        hidden = torch.where(in_batch[:, None] < 0, 0, hidden)
    low_rank = hidden
    if params.q_a is not None:
        narrow = linear(hidden, params.q_a, params.q_a_bias)
        low_rank = rms_norm(narrow, params.q_a.shape[:1], params.q_norm, config.norm_eps)
    return Inputs(hidden, low_rank, positions, cos_and_sin(config.rope, positions, hidden.dtype))


def check_inputs(
    params: LayerParams, hidden: Tensor, batch: Batch, positions: object, donate: bool
) -> None:
    # `tree_map` rebuilds parameters without their constructor's checks.
    check_params(checks.instance("params", params, LayerParams))
    checks.tensor("hidden", hidden, ("tokens", "hidden"))
    checks.instance("batch", batch, Batch)
    checks.instance("donate", donate, bool)
    if hidden.shape[1] != (width := params.config.hidden_dim):
        raise ValueError(f"hidden is {hidden.shape[1]} wide, but must be hidden_dim = {width} wide")
    checks.alike("hidden", hidden, "params", params.kv_b)
    if positions is not None:
        given = checks.tensor("positions", positions, ("tokens",), (torch.int32, torch.int64))
        checks.same_device("positions", given, "hidden", hidden)
        if given.shape[0] != hidden.shape[0]:
            raise ValueError(
                f"positions has {given.shape[0]} entries but hidden has {hidden.shape[0]} tokens; "
                "give one position per token"
            )


def checked_cache(name: str, value: object, latent: int, rope: int, hidden: Tensor) -> Cache:
    cache = checks.instance(name, value, Cache)
    if cache.latent_dim != latent or cache.rope_dim != rope:
        raise ValueError(
            f"{name} has latent_dim={cache.latent_dim} and rope_dim={cache.rope_dim}; this layer "
            f"needs {latent} and {rope}"
        )
    check_operand("hidden", hidden, cache)
    return cache
