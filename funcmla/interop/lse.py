"""Converting between `State` and the ways in which other kernels report a log-sum-exp."""

import math

from jaxtyping import Float
from torch import Tensor

from funcmla.core import checks
from funcmla.core.state import State, wide
from funcmla.interop._arguments import check_shape

__all__ = ["heads_first_lse", "to_state"]


def to_state(
    out: Float[Tensor, "*tokens heads value"],
    lse: Float[Tensor, "..."],
    *,
    heads_first: bool,
    base: float = math.e,
) -> State:
    """Returns another kernel's result as a `State`, ready for `merge`. `base` is `math.e` or 2.

    With `out` of `[tokens, heads, value]`, `lse` is `[heads, tokens]` if `heads_first`, else
    `[tokens, heads]`. Both may have a batch axis in front, which is folded into the tokens.
    A row whose `lse` is +inf, -inf or NaN is empty, and becomes `(0, -inf)` whatever `out` holds.

    >>> import torch
    >>> lse = torch.tensor([[1, math.inf]])
    >>> state = to_state(torch.ones(2, 1, 1), lse, heads_first=True, base=2)
    >>> state.out.flatten(), state.lse.flatten()
    (tensor([1., 0.]), tensor([0.6931,   -inf]))
    """
    checks.instance("heads_first", heads_first, bool)
    if checks.positive("base", base) not in (2, math.e):
        raise ValueError(f"base must be math.e or 2, got {base}")
    batch = ("batch",) if checks.instance("out", out, Tensor).ndim == 4 else ()
    checks.tensor("out", out, (*batch, "tokens", "heads", "value"))
    axes = ("heads", "tokens") if heads_first else ("tokens", "heads")
    checks.same_device("lse", checks.tensor("lse", lse, (*batch, *axes)), "out", out)
    *outer, tokens, heads, _ = out.shape
    check_shape("lse", lse, (*outer, heads, tokens) if heads_first else (*outer, tokens, heads))
    natural = (lse.mT if heads_first else lse).flatten(0, -2).to(wide(out.dtype)) * math.log(base)
    empty = ~natural.isfinite()
    return State(
        out.flatten(0, -3).masked_fill(empty[..., None], 0), natural.masked_fill(empty, -math.inf)
    )


def heads_first_lse(
    lse: Float[Tensor, "*batch tokens heads"], *, empty: float = -math.inf
) -> Float[Tensor, "*batch heads tokens"]:
    """Returns a state's `lse` as FlashAttention and FlashMLA lay it out, with `empty` for -inf."""
    if empty != -math.inf:
        lse = lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=empty)
    return lse.mT.contiguous()
