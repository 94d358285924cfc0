"""The result of attention over a set of keys, and how such results combine."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.core import checks
from funcmla.core.pytree import describe


class State(NamedTuple):
    """Attention over some keys: the weighted mean of their values, and ln Σ exp(score).

    `lse` is float32, or float64 for float64 queries. A row with no visible key is `(0, -inf)`.
    """

    out: Float[Tensor, "tokens heads value"]
    lse: Float[Tensor, "tokens heads"]

    def __repr__(self) -> str:
        return f"State(out={describe(self.out)}, lse={describe(self.lse)})"


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which results of `dtype` are summed and merged."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_state(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> State:
    lse = torch.full(shape[:2], -math.inf, dtype=wide(dtype), device=device)
    return State(torch.zeros(shape, dtype=dtype, device=device), lse)


def rows_of(state: State, tokens: int | slice | Tensor) -> State:
    return State(state.out[tokens], state.lse[tokens])


def placed_in(out: Tensor | None, state: State) -> State:
    """Returns the state with `out` as its own, after a copy unless a kernel has written there."""
    if out is None or state.out is out:
        return state
    return State(out.copy_(state.out), state.lse)


def softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and LSE over the last axis. Rows of -inf give zeros and -inf, with no NaN in
    the gradient either."""
    top = scores.detach().amax(-1) if scores.shape[-1] else scores.new_zeros(scores.shape[:-1])
    top = top.masked_fill(top.isneginf(), 0)
    weights = (scores - top[..., None]).exp()
    total = weights.sum(-1)
    empty = total == 0
    total = total.masked_fill(empty, 1)
    return weights / total[..., None], (top + total.log()).masked_fill(empty, -math.inf)


def empty_rows_detached(out: Tensor, lse: Tensor) -> Tensor:
    """An empty row's gradient may be NaN, which would reach the values' even at a weight of 0."""
    return out.masked_fill(lse.isneginf()[..., None], 0) if out.requires_grad else out


def merge_states(states: tuple[State, ...], dtype: torch.dtype) -> State:
    """The state of the union of disjoint key sets, rounded once to `dtype`."""
    lse = torch.stack([state.lse for state in states], -1)
    empty = lse.isinf()
    shares, total = softmax(lse.masked_fill(empty, -math.inf))
    out = torch.zeros((), dtype=wide(dtype), device=lse.device)
    for i, state in enumerate(states):
        # Selected, not multiplied by zero: an empty state's `out` may hold NaN.
        out = out + shares[..., i, None] * state.out.masked_fill(empty[..., i, None], 0)
    return State(out.to(dtype), total.to(torch.promote_types(total.dtype, wide(dtype))))


def add_sinks(state: State, logits: Tensor) -> State:
    """The state with one more key for each head, which has that score and a value of zero."""
    lse = state.lse.to(torch.promote_types(state.lse.dtype, wide(state.out.dtype)))
    empty, logits = lse.isinf(), logits.to(lse.dtype).expand(lse.shape)
    drained = logits.isposinf()
    scores = lse.masked_fill(empty, -math.inf), logits.masked_fill(drained, 0)
    shares, total = softmax(torch.stack(scores, -1))
    out = shares[..., :1] * state.out.masked_fill((empty | drained)[..., None], 0)
    return State(out.to(state.out.dtype), total.masked_fill(drained, math.inf))


def checked_state(name: str, value: object) -> State:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a State(out, lse), got {type(value).__name__}")
    out = checks.tensor(f"{name}.out", value[0], ("tokens", "heads", "value"))
    lse_dtypes = (torch.float32, torch.float64)
    lse = checks.tensor(f"{name}.lse", value[1], ("tokens", "heads"), lse_dtypes)
    checks.same_device(f"{name}.lse", lse, f"{name}.out", out)
    if lse.shape != out.shape[:2]:
        raise ValueError(
            f"{name}.lse has shape {list(lse.shape)}; with out of shape {list(out.shape)} "
            f"it must be [tokens, heads] = {list(out.shape[:2])}"
        )
    return State(out, lse)
