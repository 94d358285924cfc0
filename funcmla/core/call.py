"""The arguments of an attention function, checked once at the public edge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, with_first_head
from funcmla.core.cache import Cache, check_operand
from funcmla.core.paging import bound_to
from funcmla.core.scoring import Query
from funcmla.core.weights import Weights

Queries = (
    Float[Tensor, "tokens heads nope+rope"]
    | tuple[Float[Tensor, "tokens heads nope"], Float[Tensor, "tokens heads rope"]]
)

_WITHOUT_WEIGHTS = ", since weights is None; for queries that are nope + rope wide, pass weights"
_WITH_WEIGHTS = ", since weights is given; for queries that are latent + rope wide, leave it out"


class Call(NamedTuple):
    """Only this file builds or unpacks one. Each method keeps every field that it does not name,
    so a new field reaches the primitives through every transform."""

    q: Query
    cache: Cache
    batch: Batch
    weights: Weights | None
    prefetched: Callable[[], Tensor] | None = None  # from `prefetch`, for this very batch

    @property
    def dtype(self) -> torch.dtype:
        return self.q.content.dtype

    @property
    def device(self) -> torch.device:
        return self.q.content.device

    @property
    def out_shape(self) -> tuple[int, int, int]:
        tokens, heads, _ = self.q.content.shape
        value = self.cache.latent_dim if self.weights is None else self.weights.uv.shape[1]
        return tokens, heads, value

    def tensors(self) -> tuple[Any, ...]:
        """Returns everything through which a gradient could flow, the queries first."""
        (content, rope), cache, weights = self.q, self.cache, self.weights
        if weights is None:
            return content, rope, cache.pages, cache.scale
        return content, rope, cache.pages, cache.scale, weights.uk, weights.uv

    def on(self, batch: Batch) -> "Call":
        """Returns the call of the same queries on a narrowing of its batch."""
        # This and `absorbed` are on decode's path, where `_replace` would take a microsecond.
        others: list[Any]
        q, cache, whole, weights, _, *others = self
        batch = with_first_head(batch, whole.first_head)
        return tuple.__new__(Call, (q, cache, batch, weights, None, *others))

    def narrowed(self, batch: Batch, tokens: slice | Tensor) -> "Call":
        """Returns the call of some `tokens`, on the narrowing of its batch that holds them."""
        batch = with_first_head(batch, self.batch.first_head)
        return self._replace(q=self.q.rows(tokens), batch=batch, prefetched=None)

    def absorbed(self, q: Query) -> "Call":
        """Returns the call without weights, for queries that `uk` has been folded into."""
        _, cache, batch, _, *others = self
        return tuple.__new__(Call, (q, cache, batch, None, *others))

    def over(self, cache: Cache, batch: Batch) -> "Call":
        """Returns the call on the same keys, held in another cache."""
        return self._replace(cache=cache, batch=batch, prefetched=None)

    def with_inputs(self, q: Query, weights: Weights | None) -> "Call":
        return self._replace(q=q, weights=weights)

    def awaiting(self, prefetched: Callable[[], Tensor] | None) -> "Call":
        """Returns the call with a transfer that `prefetch` has started for it."""
        return self if prefetched is None else self._replace(prefetched=prefetched)


def checked_call(q: Queries, cache: Cache, batch: Batch, weights: Weights | None) -> Call:
    batch = bound_to(cache, batch)
    if weights is None:
        content, hint = ("latent", cache.latent_dim), _WITHOUT_WEIGHTS
    else:
        their_heads, nope, latent = checks.instance("weights", weights, Weights).uk.shape
        content, hint = ("nope", nope), _WITH_WEIGHTS
    parts = checks.split_at_rope("q", q, ("tokens", "heads"), content, cache.rope_dim, hint)
    check_operand("q", parts[0], cache)
    tokens, heads, _ = parts[0].shape
    check_tokens("q", tokens, batch)
    if not heads:
        raise ValueError("q has no heads; it must be [tokens, heads >= 1, width]")
    if weights is not None:
        checks.alike("weights", weights.uk, "q", parts[0])
        if their_heads != heads or latent != cache.latent_dim:
            raise ValueError(
                f"weights has {their_heads} heads and latent width {latent}; "
                f"q and cache need {heads} heads and latent width {cache.latent_dim}"
            )
    # Half the time of the constructors, which go through Python functions.
    return tuple.__new__(Call, (tuple.__new__(Query, parts), cache, batch, weights, None))


def check_tokens(name: str, tokens: int, batch: Batch) -> None:
    if tokens != batch._lengths.tokens:
        raise ValueError(
            f"{name} has {tokens} tokens but batch has {batch._lengths.tokens}; "
            "give one row per token of the batch"
        )
