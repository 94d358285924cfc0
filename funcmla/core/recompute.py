"""Differentiating a function by running it again, so that only its inputs are kept."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funcmla.core.torch_modes import (
    is_in_forward_mode,
    is_in_torch_func,
    is_tracked,
    without_autocast,
)

Pure = Callable[..., Sequence[Tensor]]

# With no more keys than this, the scores take no more memory than the queries do.
FEW_KEYS = 64


def is_worth_recomputing(keys: int) -> bool:
    """Returns whether, if a gradient is needed, attention over so many keys is run again for it."""
    return keys > FEW_KEYS and torch.is_grad_enabled() and not is_in_forward_mode()


def recomputed(fn: Pure, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Returns `fn(*tensors)`, for which derivatives of any order keep only `tensors`.

    `fn` returns new floating-point tensors, and reads no tensor but its arguments.
    """
    if is_in_forward_mode() or not (torch.is_grad_enabled() and is_tracked(*tensors)):
        return tuple(fn(*tensors))
    return tuple(_Recomputed.apply(fn, *map(saveable, tensors)))  # type: ignore[no-untyped-call]


def saveable(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if it was made in inference mode, which autograd refuses."""
    return tensor.clone() if tensor.is_inference() else tensor


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(fn: Pure, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A view, or an input, that is returned as it is could not be changed in place.
        return tuple(x.detach() for x in fn(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.fn, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        transposed = partial(_needed_gradients, ctx.fn, needed)
        found = iter(recomputed(transposed, *ctx.saved_tensors, *cotangents))
        return None, *(next(found) if wanted else None for wanted in needed)


def _needed_gradients(fn: Pure, needed: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
    inputs, cotangents = tensors[: len(needed)], tensors[len(needed) :]
    return [x for x in pullback(fn, inputs, cotangents, needed) if x is not None]


def pullback(
    fn: Pure, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Runs `fn`, and returns the gradient of each input that is `needed`, and None for the others.

    The gradients can be differentiated in turn if grad mode is on. Autocast is off throughout.
    """
    differentiable = torch.is_grad_enabled()
    given = [x if differentiable else x.detach() for x in inputs]
    places = [i for i, wanted in enumerate(needed) if wanted]

    def of_needed(*chosen: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(places, chosen, strict=True))
        return tuple(fn(*[replaced.get(i, x) for i, x in enumerate(given)]))

    chosen = [given[i] for i in places]
    with without_autocast(cotangents[0].device):
        if is_in_torch_func():
            found = torch.func.vjp(of_needed, *chosen)[1](tuple(cotangents))
        else:  # `torch.func` refuses to run under hooks on saved tensors
            with torch.enable_grad():
                # An alias gets only its own share, even if it was made from another input.
                chosen = [x.view_as(x) if x.requires_grad else leaf(x) for x in chosen]
                results = of_needed(*chosen)
            partials = gradients(results, chosen, cotangents)
            pairs = zip(chosen, partials, strict=True)
            found = [torch.zeros_like(x) if d is None else d for x, d in pairs]
    by_place = dict(zip(places, found, strict=True))
    return tuple(by_place.get(i) for i in range(len(inputs)))


def leaf(tensor: Tensor, needed: bool = True) -> Tensor:
    return tensor.detach().requires_grad_(needed)


def gradients(
    results: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Returns what `autograd.grad` does, but any result or input may be without a gradient."""
    linked = [(x, d) for x, d in zip(results, cotangents, strict=True) if x.requires_grad]
    if not (linked and (wanted := [x for x in inputs if x.requires_grad])):
        return [None] * len(inputs)
    outputs, seeds = zip(*linked, strict=True)
    again = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=again, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]
