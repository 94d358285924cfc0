"""Attention in the latent space."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funcmla.core.batch import on_host
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import Query
from funcmla.core.state import State
from funcmla.core.torch_modes import is_tracked


@dataclass(frozen=True, eq=False, repr=False)
class Absorb(Expression):
    f: Expression

    def evaluate(self, ops: Primitives, call: Call) -> State:
        return self.f.evaluate(ops, call) if call.weights is None else super().evaluate(ops, call)

    def check(self, ops: Primitives, call: Call) -> None:
        self.f.check(ops, call if call.weights is None else call.absorbed(call.q))

    def prefetch(self, ops: Primitives, call: Call) -> Callable[[], Tensor] | None:
        return self.f.prefetch(ops, call)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        q, batch, weights = call.q, call.batch, call.weights
        if weights is None:
            return self.f.run(ops, call, carry, dtype)
        content = q.content
        if torch.is_grad_enabled() and not on_host(batch) and is_tracked(weights.uk):
            # Padding may hold NaN, which would reach `uk`'s gradient even at a weight of zero.
            content = content.masked_fill(batch.positions[:, None, None] < 0, 0)
        absorbed = Query(ops.project(content, weights.uk, call.dtype), q.rope)
        unrounded = dtype if carry is None else carry.out.dtype
        latent, lse = self.f.run(ops, call.absorbed(absorbed), None, unrounded)
        out = ops.project(latent, weights.uv.mT, unrounded, call.out if carry is None else None)
        return ops.finish(State(out, lse), carry, dtype)

    def __repr__(self) -> str:
        return spell("absorb", self.f)


def absorb(f: AttentionFunction) -> Absorb:
    """Equals `f`, but never expands the keys: q · (uk c) = (ukᵀ q) · c, and Σ p uv c = uv Σ p c.

    It folds `uk` into the queries, calls `f` with `weights=None`, and applies `uv`.

    >>> import funcmla as fm
    >>> inputs = fm.testing.Case(query_lens=(20, 1), seq_lens=(70, 40)).inputs()
    >>> attend = fm.attention(scale=0.1)
    >>> fm.testing.assert_equal_states(fm.absorb(attend)(*inputs), attend(*inputs))
    """
    return Absorb(as_expression("f", f))
