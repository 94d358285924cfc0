"""Repeating, for a step's later layers, the launches that its batch has already made."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcmla.compiler import dispatch, kernel_arguments
from funcmla.compiler.mods.binding import NO_MODS, Mods
from funcmla.core.batch import Batch, on_host, ranges
from funcmla.core.cache import Cache
from funcmla.core.call import Call
from funcmla.core.memo import REPLAY, memo_of
from funcmla.core.scoring import Scoring
from funcmla.kernels.arguments import Paged
from funcmla.kernels.prefill_call import Prefill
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
    cache = _with_any_scale(work.cache)

    def wrapper(launch: Launcher, empty: replay.Allocator) -> tuple[Tensor, Tensor]:
        return ops.dispatch(work._replace(cache=cache, empty=empty), launch)

    inputs = *call.q, cache.pages, *cache.scale, *mods.tensors
    return replay.prepare(wrapper, inputs, _fixed(call.batch, call.cache), ops.gpu)


def gather(
    ops: "KernelPrimitives",
    cache: Cache,
    batch: Batch,
    paged: Paged,
    dtype: torch.dtype | None,
    read: Callable[[Paged, Launcher, replay.Allocator], Sequence[Tensor]],
) -> tuple[Tensor, ...] | None:
    """Returns the result of `read` by a replay, or None with nothing launched."""
    if (gpu := ops.gpu) is None or on_host(batch) is None:
        return None
    pages, _, _, code, (number, pointer) = paged

    def prepare() -> replay.Replay | None:
        traced = _with_any_scale(paged)
        inputs = pages, *traced.scale
        return replay.prepare(partial(read, traced), inputs, _fixed(batch, cache), gpu)

    key = REPLAY, ops, dtype, replay.layout(pages), code, None if pointer is None else pointer.dtype
    if (found := replay_for(batch, key, prepare)) is None:
        return None
    return found.run(pages.data_ptr(), number, None if pointer is None else pointer.data_ptr())


def prefill(ops: "KernelPrimitives", batch: Batch, mods: Mods, work: Prefill) -> bool:
    """Does the work by a replay and returns True, or returns False with nothing launched."""
    if (gpu := ops.gpu) is None or on_host(batch) is None:
        return False
    inputs = [*work[:5], work.out, work.lse]
    if work.carry is not None and work.carry is not work.out:
        inputs.append(work.carry)
    facts = work.scale, work.requests.causal, work.carry is None, len(dispatch.given_up)
    if mods is not NO_MODS:
        inputs += mods.tensors
    of_mods = mods is not NO_MODS and (mods.identity, batch.first_head)

    def wrapper(launch: Launcher, empty: replay.Allocator) -> tuple[()]:
        ops.dispatch(work._replace(empty=empty), launch)
        return ()

    key = REPLAY, ops, *facts, of_mods, *map(replay.layout, inputs)
    found = replay_for(batch, key, lambda: replay.prepare(wrapper, inputs, _fixed(batch), gpu))
    return found is not None and found.run(*map(Tensor.data_ptr, inputs)) is not None


def _with_any_scale(paged: Paged) -> Paged:
    """Layers differ in their caches' scales, and still share a replay."""
    return paged._replace(scale=paged.scale._replace(number=replay.ANY_NUMBER))


def _fixed(batch: Batch, cache: Cache | None = None) -> list[Tensor]:
    """Returns the batch's own tensors, with its table if a cache is read.

    They are asked for again, so that a copy which every call makes anew is not taken to be fixed.
    """
    fields = *ranges(batch), *(() if cache is None else kernel_arguments.table(cache, batch))
    return [*{id(field): field for field in fields if isinstance(field, Tensor)}.values()]
