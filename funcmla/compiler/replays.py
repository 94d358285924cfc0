"""Repeating, for a step's later layers, the launches that its batch has already made."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcmla.compiler import dispatch, kernel_arguments
from funcmla.compiler.mods.binding import NO_MODS, Mods
from funcmla.core.batch import Batch
from funcmla.core.call import Call
from funcmla.core.memo import REPLAY, memo_of
from funcmla.core.scoring import Scoring
from funcmla.kernels.runtime import replay
from funcmla.kernels.runtime.launch import Launcher

if TYPE_CHECKING:
    from funcmla.compiler.kernel_primitives import KernelPrimitives

_NEW, _SEEN = object(), object()


def replay_for(
    batch: Batch, key: Hashable, prepare: Callable[..., replay.Replay | None], *arguments: Any
) -> replay.Replay | None:
    """Returns the batch's replay for a key, which `prepare(*arguments)` makes at the second call.

    So a batch that is used once does not pay for one. The key begins with `REPLAY`, and holds
    whatever the launches depend on, apart from the batch and the replay's inputs.
    """
    memo = memo_of(batch)
    found = memo.get(key, _NEW)
    if found is _NEW:
        memo[key] = _SEEN
    elif found is _SEEN:
        found = memo[key] = prepare(*arguments)
    return found if isinstance(found, replay.Replay) else None


def decode(
    ops: "KernelPrimitives", scoring: Scoring, mods: Mods, call: Call, dtype: torch.dtype
) -> tuple[Tensor, ...] | None:
    """Returns decode's state by a replay, or None with nothing launched."""
    (content, rope), cache = call.q, call.cache
    pages, (number, pointer) = cache.pages, kernel_arguments.scale(cache)
    captured = () if mods is NO_MODS else mods.tensors
    key = (
        REPLAY,
        ops,
        ops.target,
        len(dispatch.given_up),
        scoring.scale,
        scoring.causal,
        dtype,
        replay.layout(content),
        replay.layout(rope),
        replay.layout(pages),
        kernel_arguments.FORMAT_CODES[pages.dtype],
        None if pointer is None else pointer.dtype,
        mods is not NO_MODS
        and (mods.identity, call.batch.first_head, *map(replay.layout, captured)),
    )
    found = replay_for(call.batch, key, _prepare_decode, ops, scoring, mods, call, dtype)
    if found is None:
        return None
    scale = None if pointer is None else pointer.data_ptr()
    inputs = content.data_ptr(), rope.data_ptr(), pages.data_ptr(), number, scale
    return found.run(*inputs, *map(Tensor.data_ptr, captured))


def _prepare_decode(
    ops: "KernelPrimitives", scoring: Scoring, mods: Mods, call: Call, dtype: torch.dtype
) -> replay.Replay | None:
    if (work := ops.decode_work(scoring, mods, call, dtype)) is None or ops.gpu is None:
        return None
    # Layers differ in their caches' scales, and still share a replay.
    cache = work.cache._replace(scale=work.cache.scale._replace(number=replay.ANY_NUMBER))

    def wrapper(launch: Launcher, empty: replay.Allocator) -> tuple[Tensor, Tensor]:
        return ops.dispatch(work._replace(cache=cache, empty=empty), launch)

    # Asked for again, so that a copy which every call makes anew is not taken to be fixed.
    requests = kernel_arguments.requests(call.batch, work.requests.heads, scoring.causal)
    fields = *requests, *kernel_arguments.table(call.cache, call.batch)
    fixed = {id(field): field for field in fields if isinstance(field, Tensor)}
    inputs = *call.q, cache.pages, *cache.scale, *mods.tensors
    return replay.prepare(wrapper, inputs, [*fixed.values()], ops.gpu)
