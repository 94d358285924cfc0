"""The positions of a step's tokens, without a graph break under `torch.compile`."""

from typing import Any

import torch
from jaxtyping import Int64
from torch import Tensor

from funcmla.core import custom_ops
from funcmla.core.batch import Batch, locate, traced_on_host
from funcmla.core.cache import Cache
from funcmla.core.call import check_tokens
from funcmla.core.paging import bound_to


def positions_of(tokens: int, cache: Cache, batch: Batch) -> Int64[Tensor, " tokens"]:
    """`batch.positions` on the cache's device, for hidden states of `tokens` rows."""
    if traced_on_host(batch):
        found: Tensor = _OPERATOR(tokens, cache.pages.detach(), *custom_ops.flatten(cache, batch))
        return found
    batch = bound_to(cache, batch)
    check_tokens("hidden", tokens, batch)
    return locate(batch)[1]


def _positions(tokens: int, *context: Any) -> Tensor:
    # The compiler may write over a result, and the batch has memoised this one.
    return positions_of(tokens, *custom_ops.unflatten(*context)).clone()


_OPERATOR = custom_ops.define(
    f"positions(SymInt tokens, Tensor pages, {custom_ops.CONTEXT}) -> Tensor",
    _positions,
    lambda tokens, pages, *_: pages.new_empty(tokens, dtype=torch.int64),
)
