"""A fold's backward pass, which runs each task again and so holds only one task's keys."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from funcmla.core.batch import on_host
from funcmla.core.cache import with_tensors
from funcmla.core.call import Call
from funcmla.core.frozen_mods import version_of
from funcmla.core.page_gradients import GradientTotal
from funcmla.core.primitives import Primitives
from funcmla.core.recompute import gradients, is_worth_recomputing, leaf, pullback, saveable
from funcmla.core.scoring import Query
from funcmla.core.snapshots import Snapshot, anchor_of
from funcmla.core.state import State, rows_of, wide
from funcmla.core.torch_modes import (
    is_last_backward,
    is_plain_reverse_mode,
    is_tracked,
    without_autocast,
)
from funcmla.core.weights import Weights
from funcmla.transforms.freezing import Frozen, freeze_all

if TYPE_CHECKING:
    from funcmla.transforms.fold import Task

PlainFold = Callable[[Primitives, Call, Sequence["Task"], State | None, torch.dtype], State]


class _Plan(NamedTuple):
    """Its methods take the queries' two parts, then any weights, scale and captured tensors."""

    fold: PlainFold
    ops: Primitives
    tasks: Sequence["Task"]
    call: Call  # `call_on` replaces its tensors
    mods: Frozen

    def call_on(self, pages: Tensor, inputs: Sequence[Tensor]) -> Call:
        call, (content, rope, *rest) = self.call, inputs
        weights = call.weights and Weights(rest.pop(0), rest.pop(0))
        scale = rest.pop(0) if isinstance(call.cache.scale, Tensor) else call.cache.scale
        call = call.over(with_tensors(call.cache, pages, scale), call.batch)
        return call.with_inputs(Query(content, rope), weights).with_mods(self.mods.holding(rest))

    def state(self, pages: Tensor, inputs: Sequence[Tensor], carry: Sequence[Tensor]) -> State:
        """Returns the wide result."""
        given = State(*(x.clone() for x in carry)) if carry else None
        call = self.call_on(pages, inputs)
        return self.fold(self.ops, call, self.tasks, given, wide(call.dtype))

    def versions(self) -> list[int | None]:
        batch = self.call.batch
        return [version_of(x) for x in (batch.block_table, batch.selected) if x is not None]


def recomputed_fold(
    fold: PlainFold,
    ops: Primitives,
    call: Call,
    tasks: Sequence["Task"],
    carry: State | None,
    dtype: torch.dtype,
) -> State | None:
    """Returns what `fold` would, or None if no gradient is needed or autograd must keep it all.

    The tasks may hold collectives, so nothing that differs between ranks bears on the choice.
    """
    lengths = on_host(call.batch)
    if lengths is None or call.rows is not None or not is_plain_reverse_mode():
        return None
    if call.cache.quantized and call.cache.pages.requires_grad:
        return None  # the plain fold refuses that at once
    tracked = is_tracked(*call.tensors(), *(carry or ()))
    if not tracked and all(task.f.is_fixed for task in tasks):
        return None
    if not is_worth_recomputing(int(lengths.seq_lens.max(initial=0))):
        return None
    mods = freeze_all((task.f for task in tasks), call)
    if not (mods.complete and (tracked or is_tracked(*mods.tensors()))):
        return None
    mods, cache, weights = mods.with_own_copies(), call.cache, call.weights
    inputs = [*map(saveable, (*call.q, *((weights.uk, weights.uv) if weights else ())))]
    inputs += [cache.scale.clone()] if isinstance(cache.scale, Tensor) else []
    inputs += mods.tensors()
    plan = _Plan(fold, ops, tasks, call, mods)
    tensors = anchor_of(cache.pages), *inputs, *(carry or ())
    return State(*_Fold.apply(plan, len(inputs), dtype, *tensors))  # type: ignore[no-untyped-call]


def _without_values(plan: _Plan, inputs: Sequence[Tensor]) -> _Plan:
    """Returns the plan with meta tensors, since autograd's hooks decide what is kept, and where."""
    pages = plan.call.cache.pages
    pages = pages.new_empty((0, *pages.shape[1:]), device="meta")
    inputs = [x.new_empty((), device="meta").expand(x.shape) for x in inputs]
    mods = plan.mods.holding(inputs[len(inputs) - len(plan.mods.tensors()) :])
    call = plan.call_on(pages, inputs).with_mods(None)
    return plan._replace(call=call, mods=Frozen(mods, mods, True))


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, count: int, dtype: torch.dtype, anchor: Tensor | None, *given: Tensor
    ) -> tuple[Tensor, Tensor]:
        pages, inputs, carry = plan.call.cache.pages, given[:count], given[count:]
        state = plan.state(pages, inputs, carry)
        ctx.snapshot, kept = Snapshot.take(pages, plan.call.batch.block_table)
        ctx.plan, ctx.count, ctx.versions = _without_values(plan, inputs), count, plan.versions()
        ctx.total = GradientTotal(pages)
        ctx.save_for_backward(*state, anchor, *given, *kept)
        return state.out.to(dtype, copy=True), state.lse.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        plan, count, needed = ctx.plan, ctx.count, ctx.needs_input_grad[3:]
        out, lse, anchor, *saved = ctx.saved_tensors
        given, pages = saved[: len(needed) - 1], ctx.snapshot.pages(*saved[len(needed) - 1 :])
        if plan.versions() != ctx.versions:
            raise RuntimeError(
                "the batch's block_table or selection was modified by an inplace operation before "
                "the backward pass, which reads it again; give each batch its own copy"
            )
        if not is_last_backward(d_out, d_lse):

            def whole(pages: Tensor, *given: Tensor) -> State:
                return plan.state(pages, given[:count], given[count:])  # type: ignore[no-any-return]

            pages = pages.detach() if anchor is None else pages.detach() + anchor
            cotangent = d_out.to(out.dtype), d_lse
            return None, None, None, *pullback(whole, (pages, *given), cotangent, needed)
        merged = _Merged(State(out, lse), State(d_out, d_lse))
        ctx.total.clear()  # an earlier pass over a retained graph may have failed halfway
        with without_autocast(out.device):
            lent = ctx.total.lend(pages, needed[0])
            sums = _summed(plan, merged, lent, given[:count], needed[1 : count + 1])
            of_carry = (
                merged.transposed(State(*given[count:]), slice(None)) if given[count:] else ()
            )
        return None, None, None, ctx.total.result() if needed[0] else None, *sums, *of_carry


class _Merged(NamedTuple):
    state: State
    cotangent: State

    def transposed(self, part: State, tokens: slice | Tensor) -> State:
        """Returns the cotangent of a state that was merged into these tokens' rows."""
        (out, lse), (d_out, d_lse) = rows_of(self.state, tokens), rows_of(self.cotangent, tokens)
        empty, share = part.lse.isinf(), (part.lse - lse).exp()
        d_lse = share * ((part.out - out).mul_(d_out).sum(-1) + d_lse)
        # Selected, not multiplied by zero: an empty row's `out` and cotangents may hold NaN.
        d_out = (share[..., None] * d_out).masked_fill_(empty[..., None], 0)
        return State(d_out, d_lse.masked_fill(empty, 0))


def _summed(
    plan: _Plan, merged: _Merged, pages: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Returns the gradients of `inputs`. That of `pages` goes to the total that lent them."""
    totals = [
        torch.zeros_like(x, dtype=wide(x.dtype)) if wanted else None
        for x, wanted in zip(inputs, needed, strict=True)
    ]
    others = [*map(leaf, inputs[2:], needed[2:])]
    call = plan.call_on(pages, [*(x.detach() for x in inputs[:2]), *others])

    def add(task: "Task") -> None:
        own = call.narrowed(task.batch, task.tokens)
        q = Query(*map(leaf, own.q, needed))
        with torch.enable_grad():
            own = own.with_inputs(q, own.weights)
            state = task.f.run(plan.ops, own, None, wide(call.dtype))
        cotangent = merged.transposed(state, task.tokens)
        *found, d_pages = gradients(state, (*q, *others, pages), cotangent)
        if d_pages is not None:
            GradientTotal(pages).add(d_pages)
        for i, (total, gradient) in enumerate(zip(totals, found, strict=True)):
            if total is not None and gradient is not None:
                total[task.tokens if i < len(q) else ...] += gradient

    if pages.requires_grad or any(needed):
        for task in plan.tasks:
            add(task)  # in a function, so that each task's tensors are freed before the next runs
    return [
        None if total is None else total.to(x.dtype)
        for total, x in zip(totals, inputs, strict=True)
    ]
