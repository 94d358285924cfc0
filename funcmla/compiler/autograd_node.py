"""Attention on kernels, as one node of autograd's graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.compiler.fallback import warn_of_failure
from funcmla.compiler.gradient_work import Gradients
from funcmla.core.recompute import pullback, saveable
from funcmla.core.state import State
from funcmla.core.torch_modes import is_last_backward
from funcmla.kernels.runtime.launch import CompileError


class Rule(NamedTuple):
    """It holds no large tensor, or activation checkpointing could not free that."""

    kernels: Callable[..., Gradients]  # see `gradient_work`
    definition: Callable[..., State]  # of the inputs, in PyTorch, for derivatives of higher order
    may_fall_back: bool


def with_gradient(rule: Rule, state: State, dtype: torch.dtype, *inputs: Tensor) -> State:
    """Returns a state that has been computed already, as autograd's function of the `inputs`.

    Its `out` should be float32: where one key dominates, a gradient is a small difference from it.
    """
    return State(*_Attended.apply(rule, state, dtype, *map(saveable, inputs)))  # type: ignore[no-untyped-call]


class _Attended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, state: State, dtype: torch.dtype, *x: Tensor) -> Any:
        ctx.rule = rule
        ctx.save_for_backward(*state, *x)
        # Copies, so that the caller may change them in place.
        return state.out.to(dtype, copy=True), state.lse.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Gradients:
        (out, lse, *x), rule, needed = ctx.saved_tensors, ctx.rule, ctx.needs_input_grad[3:]
        if is_last_backward(d_out, d_lse):
            try:
                found = rule.kernels(State(out, lse), State(d_out, d_lse), needed, *x)
                return None, None, None, *found
            except CompileError as error:
                if not rule.may_fall_back:
                    raise
                warn_of_failure(error)
        return (
            None,
            None,
            None,
            *pullback(rule.definition, x, (d_out.to(torch.float32), d_lse), needed),
        )
