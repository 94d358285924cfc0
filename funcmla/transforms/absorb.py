"""Attention in the latent space."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funcmla.core.absorbed import run_absorbed
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.primitives import Primitives
from funcmla.core.state import State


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
        return run_absorbed(self.f.run, ops, call, carry, dtype)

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
