"""The arguments of an attention function, checked once at the public edge."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, view_of, viewed_like
from funcmla.core.cache import Cache, check_operand
from funcmla.core.paging import bound_to
from funcmla.core.scoring import Query, Scoring
from funcmla.core.torch_modes import is_tracked
from funcmla.core.weights import Weights

Queries = (
    Float[Tensor, "tokens heads nope+rope"]
    | tuple[Float[Tensor, "tokens heads nope"], Float[Tensor, "tokens heads rope"]]
)

NewRows = (
    Float[Tensor, "tokens latent+rope"]
    | tuple[Float[Tensor, "tokens latent"], Float[Tensor, "tokens rope"]]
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
    # Where `run` may leave its result's `out`. It is contiguous and overlaps no argument. A call
    # whose result is not the caller's own has none.
    out: Tensor | None = None
    rows: tuple[Tensor, Tensor] | None = None  # the tokens' own rows, if the cache has rounded them
    # Frozen scorings, by `Attention.key`, to use in place of the expression's own.
    mods: Mapping[Hashable, Scoring] | None = None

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
        batch = viewed_like(batch, whole)
        return tuple.__new__(Call, (q, cache, batch, weights, None, *others))

    def narrowed(self, batch: Batch, tokens: slice | Tensor) -> "Call":
        """Returns the call of some `tokens`, on the narrowing of its batch that holds them."""
        selected = self.batch.selected
        batch = view_of(
            batch, self.batch.first_head, None if selected is None else selected[tokens]
        )
        rows = self.rows and (self.rows[0][tokens], self.rows[1][tokens])
        whole = isinstance(tokens, slice) and tokens == slice(0, self.q.content.shape[0])
        q = self.q if whole else self.q.rows(tokens)
        return self._replace(q=q, batch=batch, prefetched=None, out=None, rows=rows)

    def absorbed(self, q: Query) -> "Call":
        """Returns the call without weights, for queries that `uk` has been folded into."""
        _, cache, batch, _, prefetched, _, *others = self
        return tuple.__new__(Call, (q, cache, batch, None, prefetched, None, *others))

    def over(self, cache: Cache, batch: Batch) -> "Call":
        """Returns the call on the same keys, held in another cache."""
        return self._replace(cache=cache, batch=batch, prefetched=None)

    def with_inputs(self, q: Query, weights: Weights | None) -> "Call":
        return self._replace(q=q, weights=weights, out=None)

    def with_mods(self, mods: Mapping[Hashable, Scoring] | None) -> "Call":
        return self._replace(mods=mods)

    def into(self, out: Tensor | None) -> "Call":
        return self if out is None else self._replace(out=out)

    def awaiting(self, prefetched: Callable[[], Tensor] | None) -> "Call":
        """Returns the call with a transfer that `prefetch` has started for it."""
        return self if prefetched is None else self._replace(prefetched=prefetched)


def checked_call(
    q: Queries,
    cache: Cache,
    batch: Batch,
    weights: Weights | None,
    out: Tensor | None = None,
    rows: NewRows | None = None,
) -> Call:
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
    if batch.selected is not None:
        # `tree_map` and `replace` rebuild a batch without the checks of `select`.
        lists = checks.tensor("batch.selected", batch.selected, ("tokens", "k"), (torch.int32,))
        check_tokens("batch.selected", lists.shape[0], batch)
        checks.same_device("batch.selected", lists, "cache.pages", cache.pages)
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
    fields = tuple.__new__(Query, parts), cache, batch, weights, None, None, None, None
    call = tuple.__new__(Call, fields)
    return call if out is None and rows is None else _with_options(call, out, rows)


def _with_options(call: Call, out: Tensor | None, rows: NewRows | None) -> Call:
    pair = None if rows is None else checked_rows(rows, call.cache, call.batch)
    if pair is not None:
        checks.alike("rows", pair[0], "q", call.q.content)
    inputs = *call.tensors(), *(pair or ())
    if is_tracked(out, *inputs):
        raise ValueError(
            "out= and rows= cannot be differentiated or used under torch.func; leave them out, "
            "or call under torch.no_grad()"
        )
    if out is not None:
        checks.tensor("out", out, ("tokens", "heads", "value"))
        checks.alike("out", out, "q", call.q.content)
        if out.shape != call.out_shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must be {list(call.out_shape)}")
        storages = [x.untyped_storage() for x in inputs if isinstance(x, Tensor)]
        if not out.is_contiguous() or out.untyped_storage() in storages:
            out = None
    pair = pair if pair and call.cache.quantized else None
    return tuple.__new__(Call, (*call[:-3], out, pair, None))


def checked_rows(rows: NewRows, cache: Cache, batch: Batch) -> tuple[Tensor, Tensor]:
    widths = ("latent", cache.latent_dim), cache.rope_dim
    latent, rope = checks.split_at_rope("rows", rows, ("tokens",), *widths)
    check_operand("rows", latent, cache)
    check_tokens("rows", len(latent), batch)
    return latent, rope


def check_tokens(name: str, tokens: int, batch: Batch) -> None:
    if tokens != batch._lengths.tokens:
        raise ValueError(
            f"{name} has {tokens} tokens but batch has {batch._lengths.tokens}; "
            "give one row per token of the batch"
        )
