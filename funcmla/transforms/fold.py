"""Merging the states of several calls, each over its own keys. Planners say which calls."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcmla.core.attention import Attention
from funcmla.core.batch import Batch, idle, narrow, on_host, send_together
from funcmla.core.call import Call
from funcmla.core.expression import Expression, UserFunction, parts_of
from funcmla.core.lengths import HostLengths
from funcmla.core.plan import Span
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import Query
from funcmla.core.state import State, empty_state, placed_in, rows_of, wide
from funcmla.core.torch_modes import is_tracked
from funcmla.core.weights import Weights
from funcmla.transforms.fold_gradient import recomputed_fold

NO_TOKENS = slice(0, 0)


class Task(NamedTuple):
    """`f` attends some of a call's `tokens` over the keys that `batch` has in range."""

    f: Expression
    batch: Batch
    tokens: slice | Tensor

    def takes(self, tokens: slice) -> bool:
        return isinstance(self.tokens, slice) and self.tokens == tokens


class Fold(Expression):
    """Carries one state through its tasks, in float32 or wider, and rounds it once."""

    @abstractmethod
    def tasks(self, call: Call) -> Sequence[Task]:
        """Returns the tasks, which between them show each token each of its keys once.

        A task with `NO_TOKENS` is checked but not run.
        """

    def check(self, ops: Primitives, call: Call) -> None:
        for task in self.tasks(call):
            task.f.check(ops, call.on(task.batch))

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        return fold(ops, call, self.tasks(call), carry, dtype)


def fold(
    ops: Primitives, call: Call, planned: Sequence[Task], carry: State | None, dtype: torch.dtype
) -> State:
    if len(planned) > 1 and torch.is_grad_enabled():
        tasks = [task for task in planned if not task.takes(NO_TOKENS)]
        if len(tasks) > 1 and (found := recomputed_fold(_fold, ops, call, tasks, carry, dtype)):
            return found
    return _fold(ops, call, planned, carry, dtype)


def _fold(
    ops: Primitives, call: Call, planned: Sequence[Task], carry: State | None, dtype: torch.dtype
) -> State:
    every_token, state = slice(0, call.out_shape[0]), carry
    tasks = [task for task in planned if not task.takes(NO_TOKENS)]
    if len(tasks) == 1 and tasks[0].takes(every_token):
        return tasks[0].f.run(ops, call.on(tasks[0].batch), carry, dtype)
    calls: Iterator[Call] = (call.narrowed(task.batch, task.tokens) for task in tasks)
    if len(tasks) != 1 and torch.is_grad_enabled() and is_tracked(*call.tensors()):
        if planned and not every_token.stop:
            # Zeros made here would have no link to the arguments, and `backward` would raise.
            nothing = idle(call.batch) if on_host(call.batch) else call.batch
            return planned[0].f.run(ops, call.on(nothing), carry, dtype)
        calls = _with_wide_gradients(call, tasks)
    pairs = zip(tasks, calls, strict=True)
    started = (own.awaiting(task.f.prefetch(ops, own)) for task, own in pairs)
    upcoming = next(started, None)
    for task in tasks:
        # The next task's keys travel, if they must, while this one's are attended.
        current = upcoming
        assert current is not None
        upcoming = next(started, None)
        # A state that is replaced whole needs no zeros at the first task or cast at the last.
        if task.takes(every_token) and upcoming:
            state = task.f.run(ops, current, state, wide(dtype))
        elif task.takes(every_token):
            state = task.f.run(ops, current.into(call.out), state, dtype)
        else:
            state = state or empty_state(call.out_shape, wide(dtype), call.device)
            state = _fold_in(ops, task.f, current, state, task.tokens)
    state = state or empty_state(call.out_shape, dtype, call.device)
    return ops.finish(placed_in(call.out, state), None, dtype)


def _fold_in(
    ops: Primitives, f: Expression, call: Call, state: State, tokens: slice | Tensor
) -> State:
    """Returns `state` with the state of `call` merged into its rows `tokens`."""
    before = rows_of(state, tokens)
    after = f.run(ops, call, before, state.out.dtype)
    pairs = zip(state, after, strict=True)
    if isinstance(tokens, Tensor):
        put = Tensor.index_copy if is_tracked(*after) else Tensor.index_copy_
        return State(*(put(old, 0, tokens, new) for old, new in pairs))
    if after is before:
        return state
    if is_tracked(*after):
        return State(*(old.slice_scatter(new, 0, tokens.start, tokens.stop) for old, new in pairs))
    before.out.copy_(after.out)
    before.lse.copy_(after.lse)
    return state


def _with_wide_gradients(call: Call, tasks: Sequence[Task]) -> Iterator[Call]:
    """Yields each task's call.

    Autograd sums the tasks' gradients in the dtype of the tensor that they share. So they share a
    wide copy of the queries and weights, which narrows back exactly.
    """
    dtype, weights = call.dtype, call.weights
    q = Query(*(part.to(wide(dtype)) for part in call.q))
    matrices = [] if weights is None else [x.to(wide(dtype)) for x in (weights.uk, weights.uv)]
    for _, batch, tokens in tasks:
        own = Weights(*(x.to(dtype) for x in matrices)) if matrices else None
        queries = Query(*(part.to(dtype) for part in q.rows(tokens)))
        yield call.narrowed(batch, tokens).with_inputs(queries, own)


def batches_of(
    batch: Batch, lengths: HostLengths, plan: Sequence[Sequence[Span]]
) -> list[tuple[Batch, slice]]:
    """Returns a task's batch and tokens for each list of spans.

    A list is sorted and not empty, has a span a request at most, and counts from each request's
    first key in range. Requests between its spans keep their tokens, so the queries are a view.
    """
    if not plan:
        return []
    windows = [
        slice(spans[0].request - lengths.first, spans[-1].request - lengths.first + 1)
        for spans in plan
    ]
    # All the windows' key ranges are worked out at once, laid end to end.
    key_from = np.concatenate([lengths.key_from[window] for window in windows])
    key_to = key_from.copy()
    bounds = list(accumulate((window.stop - window.start for window in windows), initial=0))
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(plan)), np.int64)
    requests, starts, stops = numbers.reshape(-1, 3).T
    shifts = [at - spans[0].request for at, spans in zip(bounds, plan, strict=False)]
    places = requests + np.repeat(shifts, [len(spans) for spans in plan])
    key_from[places] += starts
    key_to[places] += stops
    found = []
    for window, (at, end) in zip(windows, pairwise(bounds), strict=True):
        part = narrow(batch, window, lengths.query_lens[window], key_from[at:end], key_to[at:end])
        tokens = slice(lengths.starts.item(window.start), lengths.starts.item(window.stop))
        found.append((part, tokens))
    send_together([part for part, _ in found])
    return found


def check_joinable(*functions: Expression) -> None:
    """Raises if any part of them could tell that several requests have been joined into one."""
    for part in parts_of(functions):
        own = isinstance(part, UserFunction)
        if own or (isinstance(part, Attention) and part.scoring.has_mods):
            kind = "a function of your own" if own else "attention with mods"
            raise ValueError(
                f"the shared side of shared_prefix holds {part}, which is {kind}, and would see "
                "wrong requests and positions there; leave shared_prefix out, or put it inside "
                "your function"
            )
