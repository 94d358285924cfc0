"""Gradients across ranks: a collective's transpose is another collective.

Autograd runs a graph's nodes in the reverse of the order in which they were made. So the ranks
meet in the same collectives, provided that each of them reaches every one.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from funcmla.core import checks
from funcmla.core.groups import Group, as_group
from funcmla.core.primitives import ACTIVE, Primitives
from funcmla.core.state import State, wide
from funcmla.core.torch_modes import (
    is_last_backward,
    is_plain_reverse_mode,
    is_tracked,
    outside_the_graph,
)

Transpose = Callable[..., Sequence[Tensor | None]]

_FIRST_ORDER_ONLY = (
    "dcp and summed_gradient have only a first derivative, in reverse mode, so they cannot be used "
    "under torch.func, vmap, forward mode or create_graph=True; use backward or "
    "torch.autograd.grad, or one rank"
)


def needs_gradient(*values: object) -> bool:
    """Returns whether any does, and raises if collectives cannot follow how it is being taken."""
    if (tracked := is_tracked(*values)) and not is_plain_reverse_mode():
        raise ValueError(_FIRST_ORDER_ONLY)
    return tracked


def linked(
    results: Sequence[Tensor], inputs: Sequence[Tensor], transpose: Transpose
) -> tuple[Tensor, ...]:
    """Returns `results` as a function of `inputs`. A missing cotangent reaches `transpose` as 0."""
    return tuple(_Linked.apply(results, transpose, *inputs))  # type: ignore[no-untyped-call]


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: Sequence[Tensor], transpose: Transpose, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.transpose = transpose
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if not is_last_backward(*cotangents):
            raise ValueError(_FIRST_ORDER_ONLY)
        return None, None, *ctx.transpose(*cotangents)


def tied(state: State, inputs: Sequence[Tensor]) -> State:
    """Returns the state, whose backward pass reaches `inputs` even on a rank that ignored them."""
    nothing = [None] * len(inputs)
    return State(*linked(state, [*state, *inputs], lambda *cotangents: [*cotangents, *nothing]))


def reads_only(state: State, inputs: Sequence[Tensor]) -> bool:
    """Returns whether all of the state's gradient would pass through `inputs`."""
    seen: set[Any] = {None, *(get_gradient_edge(x).node for x in inputs)}
    waiting: list[Any] = [get_gradient_edge(x).node for x in state if x.requires_grad]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if not node.next_functions:
                return False
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions if earlier not in seen]
    return True


def sum_of_ranks(stack: Tensor, mean: bool) -> Tensor:
    """Returns the sum over the first axis, in float32 or wider and in order, rounded once."""
    total = stack[0].to(wide(stack.dtype), copy=True)
    for part in stack[1:]:
        total += part
    return (total.div_(len(stack)) if mean else total).to(stack.dtype)


def scattered_sum(ops: Primitives, group: Group, what: str, mean: bool, stack: Tensor) -> Tensor:
    """Returns the sum of all the ranks' `stack[group.rank()]`: the transpose of an all-gather."""
    messages = stack.contiguous().view(-1).view(torch.uint8).view(len(stack), -1)
    received = ops.all_to_all(group, messages, what)
    return sum_of_ranks(received.view(-1).view(stack.dtype).view(stack.shape), mean)


def with_shared_gradients(
    ops: Primitives, group: Group, device: torch.device, mean: bool, tensors: Sequence[Any]
) -> list[Any]:
    """Returns the tensors, whose gradients become the sum, or the mean, of all the ranks'."""
    if not (wanted := [x for x in tensors if isinstance(x, Tensor) and x.requires_grad]):
        return list(tensors)
    found = iter(linked(wanted, wanted, partial(_all_reduced, ops, group, device, mean)))
    return [next(found) if isinstance(x, Tensor) and x.requires_grad else x for x in tensors]


def _all_reduced(
    ops: Primitives, group: Group, device: torch.device, mean: bool, *gradients: Tensor
) -> Sequence[Tensor]:
    """Each rank sums one slice for all of them, so they all get the same bits."""
    sizes, world = [x.numel() for x in gradients], group.size()
    if not sum(sizes):
        return gradients
    dtype = reduce(torch.promote_types, (x.dtype for x in gradients))
    flat = [x.to(device, dtype).flatten() for x in gradients]
    stack = torch.cat([*flat, flat[0].new_zeros(-sum(sizes) % world)]).view(world, -1)
    own = scattered_sum(ops, group, "gradients", mean, stack)
    whole = ops.all_gather(group, own.view(torch.uint8), "summed gradients")()
    parts = whole.view(-1).view(dtype)[: sum(sizes)].split(sizes)
    # Under `lower`, a tensor that a mod captures is real, and its part has no values.
    pairs = zip(parts, gradients, strict=True)
    return [x if part.is_meta and not x.is_meta else part.view(x.shape).to(x) for part, x in pairs]


def summed_gradient(group: object, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as they are, but the gradient of each is summed over the ranks of `group`.

    It is for what all ranks hold alike and each uses only part of, such as the `rows` that `append`
    stores in a shard. Every rank must call it with the same shapes, and use a result in its loss.

    >>> import funcmla as fm
    >>> def one_rank(group):
    ...     x = torch.ones(2, requires_grad=True)
    ...     (shared,) = fm.summed_gradient(group, x)
    ...     shared[group.rank()].backward()
    ...     return x.grad.tolist()
    >>> fm.testing.simulate_ranks(2, one_rank)
    [[1.0, 1.0], [1.0, 1.0]]
    """
    if torch.compiler.is_compiling():
        if not is_tracked(*tensors):
            return tensors
        return outside_the_graph(summed_gradient, group, *tensors)
    ranks = as_group(group)
    for i, tensor in enumerate(tensors):
        checks.instance(f"tensors[{i}]", tensor, Tensor)
    if not (tensors and needs_gradient(*tensors)):
        return tensors
    return tuple(with_shared_gradients(ACTIVE.get(), ranks, tensors[0].device, False, tensors))
