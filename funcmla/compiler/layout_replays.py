"""Repeating the launches of work that has no batch to keep them in, as training's has not."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from funcmla.compiler import dispatch
from funcmla.compiler.replays import memo_for, replay_for
from funcmla.core.memo import REPLAY
from funcmla.kernels.backward_call import Backward
from funcmla.kernels.prefill_call import Prefill
from funcmla.kernels.runtime import replay
from funcmla.kernels.runtime.launch import Launcher

if TYPE_CHECKING:
    from funcmla.compiler.kernel_primitives import KernelPrimitives

Work = TypeVar("Work", Prefill, Backward)
Places = list[tuple[int, int]]  # for each input of a replay, a tensor's number and an offset


def launch(ops: "KernelPrimitives", work: Work, cut: Callable[[Work], Work] = lambda x: x) -> None:
    """Launches `cut(work)`, by a replay if work that differs only in its addresses has run before.

    `cut` may replace tensors by views of them.
    """
    if ops.gpu is not None:
        facts: list[Any] = [ops, len(dispatch.given_up)]
        tensors: list[Tensor] = _flattened(work, [], facts)
        found = replay_for(memo_for(*facts), REPLAY, False, _prepare, ops, work, cut)
        if found is not None:
            addresses = [*map(Tensor.data_ptr, tensors)]
            if found[0].run(*[addresses[i] + offset for i, offset in found[1]]) is not None:
                return
    ops.dispatch(cut(work), ops.launch)


def _flattened(values: Any, tensors: list[Tensor], facts: list[Any]) -> list[Tensor]:
    """Returns `tensors` with those of a record. All else about the record is added to `facts`."""
    for value in values:
        if isinstance(value, tuple):
            facts.append(len(value))
            _flattened(value, tensors, facts)
        elif isinstance(value, Tensor):
            tensors.append(value)
            facts.append(replay.layout(value))
        else:
            facts.append(value)
    return tensors


def _with_aliases(value: Any) -> Any:
    """A trace knows a tensor by its identity, and two of these may be one only in this call."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_with_aliases, value))
    return value.detach() if isinstance(value, Tensor) else value


def _prepare(
    ops: "KernelPrimitives", work: Work, cut: Callable[[Work], Work]
) -> tuple[replay.Replay, Places] | None:
    assert ops.gpu is not None
    given = _flattened(work := _with_aliases(work), [], [])
    inputs = _flattened(work := cut(work), [], [])
    numbers, places = {id(x): i for i, x in enumerate(given)}, []
    for x in inputs:
        if (i := numbers.get(id(x), numbers.get(id(x._base)))) is None:
            return None
        places.append((i, x.data_ptr() - given[i].data_ptr()))

    def wrapper(launch: Launcher, empty: replay.Allocator) -> tuple[()]:
        ops.dispatch(work._replace(empty=empty), launch)
        return ()

    found = replay.prepare(wrapper, inputs, [], ops.gpu)
    return found and (found, places)
