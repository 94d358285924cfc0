"""Raising where a step would otherwise drop a derivative without a word."""

from typing import Any

import torch
from torch import Tensor

from funcmla.core.modes import is_followed, outside_the_graph


def refuse_gradient(message: str, *values: Tensor) -> None:
    """Raises `ValueError` if a value is being differentiated, in either mode. `vmap` passes."""
    if is_followed(*values):
        outside_the_graph(_Tripwire.apply, message, torch.is_grad_enabled(), *values)


class _Tripwire(torch.autograd.Function):
    """`requires_grad` tells only of the innermost transform, but each one in turn meets this."""

    @staticmethod
    def forward(message: str, recording: bool, *values: Tensor) -> Tensor:
        return values[0].new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, recording, *_ = inputs
        if recording and any(ctx.needs_input_grad):
            raise ValueError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ValueError(ctx.message)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, None]:
        return _Tripwire.apply(*inputs), None  # type: ignore[no-untyped-call]
