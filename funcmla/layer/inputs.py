"""What a layer and its indexer both make of a step's hidden states."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from funcmla.core import checks
from funcmla.core.batch import Batch, on_host, traced_on_host
from funcmla.core.cache import Cache, check_operand
from funcmla.core.norm_rope import Projected, norm_and_rope
from funcmla.core.rope import frequencies_for
from funcmla.core.torch_modes import is_tracked
from funcmla.layer.params import LayerParams, check_params, tensors_of
from funcmla.layer.positions import checked_batch, positions_of
from funcmla.layer.storing import Rows


class Inputs(NamedTuple):
    hidden: Tensor
    low_rank: Tensor  # what queries are projected from
    frequencies: Tensor
    positions: Tensor | None  # None: the batch's own
    tracked: bool  # by autograd or `torch.func`, which cannot follow a kernel

    def to_store(self, new: Projected) -> tuple[Tensor | None, Rows]:
        """Returns the queries and the rows. The queries may be read only once those are stored."""
        if not self.tracked:
            return new.q, new
        assert self.positions is not None
        return norm_and_rope(new, self.positions)


def prepared(
    params: LayerParams,
    hidden: Tensor,
    caches: list[Cache],
    batch: Batch,
    positions: Tensor | None,
    top_k: int | None = None,
) -> Inputs:
    """Raises unless the batch suits `hidden`, the first cache and any `top_k`."""
    step = hidden.shape[0], caches[0], batch, top_k
    stored = [x for cache in caches for x in (cache.pages, cache.scale)]
    tracked = is_tracked(hidden, *tensors_of(params), *stored)
    # Padding may hold NaN, which even a zero gradient would carry into the parameters'. Only on a
    # GPU are the launches that clear it worth saving.
    clears = on_host(batch) is None and (tracked or hidden.device.type == "cpu")
    if tracked or clears or traced_on_host(batch):
        in_batch = positions_of(*step)
        positions = in_batch if positions is None else positions
        hidden = torch.where(in_batch[:, None] < 0, 0, hidden) if clears else hidden
    else:
        checked_batch(*step)
    return inputs_of(params, hidden, positions, tracked)


def inputs_of(
    params: LayerParams, hidden: Tensor, positions: Tensor | None, tracked: bool
) -> Inputs:
    config, low_rank = params.config, hidden
    if params.q_a is not None:
        narrow = linear(hidden, params.q_a, params.q_a_bias)
        low_rank = rms_norm(narrow, params.q_a.shape[:1], params.q_norm, config.norm_eps)
    return Inputs(hidden, low_rank, frequencies_for(config.rope, hidden), positions, tracked)


def check_inputs(
    params: LayerParams, hidden: Tensor, batch: Batch, positions: object, donate: bool
) -> None:
    # `tree_map` rebuilds parameters without their constructor's checks.
    check_params(checks.instance("params", params, LayerParams))
    checks.tensor("hidden", hidden, ("tokens", "hidden"))
    checks.instance("batch", batch, Batch)
    checks.instance("donate", donate, bool)
    check_hidden(params, hidden, positions)


def check_hidden(params: LayerParams, hidden: Tensor, positions: object) -> None:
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
