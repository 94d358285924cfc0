"""Repeating, for a step's later layers, the launches that its batch has already made."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from funcmla.compiler import dispatch, kernel_arguments
from funcmla.compiler.expansion import expanded
from funcmla.compiler.mods.binding import NO_MODS, Mods
from funcmla.compiler.norm_rope_launch import launch_norm_rope
from funcmla.core.batch import Batch, ranges
from funcmla.core.cache import Cache
from funcmla.core.call import Call
from funcmla.core.memo import REPLAY, memo_of
from funcmla.core.norm_rope import Projected
from funcmla.core.paging import key_count, key_start
from funcmla.core.prefix_split import Cut, prefix_len
from funcmla.core.scoring import Keys, Scoring
from funcmla.core.state import State
from funcmla.core.weights import Weights
from funcmla.kernels.arguments import Paged
from funcmla.kernels.portable import merge as merge_kernels
from funcmla.kernels.portable import prefix
from funcmla.kernels.runtime import replay
from funcmla.kernels.runtime.launch import Launcher

if TYPE_CHECKING:
    from funcmla.compiler.kernel_primitives import KernelPrimitives

T = TypeVar("T")

_NEW, _SEEN = object(), object()


def replay_for(
    memo: dict[Hashable, Any],
    key: Hashable,
    at_once: bool,
    prepare: Callable[..., T | None],
    *arguments: Any,
) -> T | None:
    """Returns what `prepare(*arguments)` makes for a key, at the second call with that key.

    So a batch that is used once does not pay for it. `at_once` tries at the first call too, which
    succeeds if the kernels are loaded. The key begins with `REPLAY`, and holds whatever the
    launches depend on, apart from the batch and the replay's inputs.
    """
    found = memo.get(key, _NEW)
    if found is _NEW:
        found = memo[key] = (at_once and prepare(*arguments)) or _SEEN
    elif found is _SEEN:
        found = memo[key] = prepare(*arguments)
    return None if found is _SEEN else cast("T | None", found)


def decode(
    ops: "KernelPrimitives", scoring: Scoring, mods: Mods, call: Call, dtype: torch.dtype
) -> tuple[Tensor, ...] | None:
    """Returns decode's state by a replay, or None with nothing launched."""
    (content, rope), cache = call.q, call.cache
    pages, (number, pointer) = cache.pages, kernel_arguments.scale(cache)
    captured = _other_inputs(mods, call)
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
        cache.format,
        call.batch.selected is None,
        mods is not NO_MODS and (mods.identity, call.batch.first_head),
        *map(replay.layout, captured),
    )
    found = replay_for(
        memo_of(call.batch), key, False, _prepare_decode, ops, scoring, mods, call, dtype
    )
    if found is None:
        return None
    scale = None if pointer is None else pointer.data_ptr()
    inputs = content.data_ptr(), rope.data_ptr(), pages.data_ptr(), number, scale
    return found.run(*inputs, *map(Tensor.data_ptr, captured))


def _other_inputs(mods: Mods, call: Call) -> tuple[Tensor, ...]:
    captured, selected = () if mods is NO_MODS else mods.tensors, call.batch.selected
    return captured if selected is None else (selected, *captured)


def _prepare_decode(
    ops: "KernelPrimitives", scoring: Scoring, mods: Mods, call: Call, dtype: torch.dtype
) -> replay.Replay | None:
    if (work := ops.decode_work(scoring, mods, call, dtype)) is None or ops.gpu is None:
        return None
    cache = _with_any_scale(work.cache)

    def wrapper(launch: Launcher, empty: replay.Allocator) -> tuple[Tensor, Tensor]:
        return ops.dispatch(work._replace(cache=cache, empty=empty), launch)

    inputs = *call.q, cache.pages, *cache.scale, *_other_inputs(mods, call)
    return replay.prepare(wrapper, inputs, _fixed(call.batch, call.cache), ops.gpu)


class PrefillReplay(NamedTuple):
    """The launches before the expansion, and those after it."""

    gather: replay.Replay
    attend: replay.Replay

    def run(
        self,
        cache: Cache,
        weights: Weights,
        addresses: Iterable[int],
        restore: Callable[[Tensor], None] | None = None,
    ) -> bool:
        """Returns whether it filled the state, given the addresses of `prefill_inputs`.

        `restore` may write to the gathered rows.
        """
        number, pointer = kernel_arguments.scale(cache)
        scale = None if pointer is None else pointer.data_ptr()
        if not (gathered := self.gather.run(cache.pages.data_ptr(), number, scale)):
            return False
        (rows,), latent = gathered, cache.latent_dim
        if restore is not None:
            restore(rows)
        both = expanded(rows.as_strided((rows.shape[0], latent), rows.stride()), weights)
        content, nope, size = both.data_ptr(), weights.uk.shape[1], rows.itemsize
        keys = content, rows.data_ptr() + latent * size, content + nope * size
        return self.attend.run(*keys, *addresses) is not None


def prefill(
    ops: "KernelPrimitives",
    scoring: Scoring,
    mods: Mods,
    call: Call,
    carry: State | None,
    state: State,
) -> PrefillReplay | None:
    """Returns the replay that gathers, expands and attends into a state like this one."""
    pointer = kernel_arguments.scale(call.cache).pointer
    key = (
        REPLAY,
        ops,
        len(dispatch.given_up),
        scoring.scale,
        scoring.causal,
        carry is None,
        replay.layout(call.cache.pages),
        call.cache.format,
        None if pointer is None else pointer.dtype,
        mods is not NO_MODS and (mods.identity, call.batch.first_head),
        *map(replay.layout, prefill_inputs(mods, call, carry, state)),
    )
    arguments = ops, scoring, mods, call, carry, state
    return replay_for(memo_of(call.batch), key, True, _prepare_prefill, *arguments)


def prefill_inputs(mods: Mods, call: Call, carry: State | None, state: State) -> list[Tensor]:
    carried = () if carry is None or carry.out is state.out else (carry.out,)
    return [*call.q, *state, *carried, *(() if mods is NO_MODS else mods.tensors)]


def _prepare_prefill(
    ops: "KernelPrimitives",
    scoring: Scoring,
    mods: Mods,
    call: Call,
    carry: State | None,
    state: State,
) -> PrefillReplay | None:
    cache, batch, dtype, (tokens, heads, value) = call.cache, call.batch, call.dtype, call.out_shape
    count, widths = key_count(cache, batch), (call.q.content.shape[2], cache.rope_dim, value)
    if not (tokens and count) or ops.obstacle(widths, dtype) or ops.gpu is None:
        return None
    paged, fixed = _with_any_scale(kernel_arguments.paged(cache, ops.target)), _fixed(batch, cache)

    def read(launch: Launcher, empty: replay.Allocator) -> tuple[Tensor]:
        return (ops.read(paged, cache, batch, dtype, launch, empty).rows,)

    def attend(launch: Launcher, empty: replay.Allocator) -> tuple[()]:
        work = ops.prefill_work(scoring, mods, call, keys, key_start(cache, batch), carry, state)
        ops.dispatch(work._replace(empty=empty), launch)
        return ()

    if not (first := replay.prepare(read, (paged.pages, *paged.scale), fixed, ops.gpu)):
        return None
    keys = _keys_on_meta(count, heads, cache.latent_dim, *widths, dtype)
    inputs = *keys, *prefill_inputs(mods, call, carry, state)
    second = replay.prepare(attend, inputs, fixed, ops.gpu)
    return second and PrefillReplay(first, second)


def _keys_on_meta(
    count: int, heads: int, latent: int, nope: int, rope: int, value: int, dtype: torch.dtype
) -> Keys:
    """Returns keys with the strides and offsets of those that `prefill` makes."""
    rows = torch.empty(count, latent + rope, dtype=dtype, device="meta")
    both = torch.empty(count, heads, nope + value, dtype=dtype, device="meta")
    content, values = both.split_with_sizes((nope, value), -1)
    return Keys(content, rows[:, latent:][:, None], values)


def norm_rope(ops: "KernelPrimitives", cache: Cache, batch: Batch, new: Projected) -> bool:
    """Returns whether a replay has done `norm_rope_append`. If not, nothing was launched."""
    number, pointer = kernel_arguments.scale(cache)
    tensors = cache.pages, pointer, *new[:-1]
    layouts = [None if x is None else replay.layout(x) for x in tensors]
    key = REPLAY, ops, new.constants, cache.format, *layouts
    if (
        found := replay_for(memo_of(batch), key, False, _prepare_norm_rope, ops, cache, batch, new)
    ) is None:
        return False
    return found.run(number, *[None if x is None else x.data_ptr() for x in tensors]) is not None


def _prepare_norm_rope(
    ops: "KernelPrimitives", cache: Cache, batch: Batch, new: Projected
) -> replay.Replay | None:
    assert ops.gpu is not None
    paged = _with_any_scale(kernel_arguments.paged(cache, ops.target))
    # The trace knows a tensor by its identity, so it is given the very view that is written.
    paged = paged._replace(pages=paged.rows(writing=True).base)

    def wrapper(launch: Launcher, _: replay.Allocator) -> tuple[()]:
        launch_norm_rope(launch, paged, cache, batch, new)
        return ()

    inputs = paged.scale.number, paged.pages, paged.scale.pointer, *new[:-1]
    return replay.prepare(wrapper, inputs, _fixed(batch, cache), ops.gpu)


def cut_prefix(ops: "KernelPrimitives", batch: Batch, cut: Cut, numbers: Tensor) -> None:
    """Fills `numbers`, by a replay if there is one."""
    claimed = prefix_len(batch)
    assert claimed is not None

    def wrapper(launch: Launcher, _: object = None) -> tuple[()]:
        prefix.cut(launch, kernel_arguments.requests(batch), claimed, cut, numbers)
        return ()

    def prepare(gpu: int) -> replay.Replay | None:
        return replay.prepare(wrapper, [numbers], [*ranges(batch)[:2], claimed], gpu)

    found = None
    if ops.gpu is not None:
        found = replay_for(memo_of(batch), (REPLAY, ops, cut), False, prepare, ops.gpu)
    if found is None or found.run(numbers.data_ptr()) is None:
        wrapper(ops.launch)


@lru_cache(64)
def memo_for(*facts: Hashable) -> dict[Hashable, Any]:
    """Returns the memo of work that has no batch. Those of the latest layouts are kept."""
    return {}


def merge(
    ops: "KernelPrimitives", first: State, second: State, dtype: torch.dtype
) -> tuple[Tensor, ...] | None:
    """Returns the merged state by a replay, or None with nothing launched."""
    parts = *first, *second

    def prepare() -> replay.Replay | None:
        assert ops.gpu is not None
        stack = second.out[None], second.lse[None]

        def wrapper(launch: Launcher, empty: replay.Allocator) -> tuple[Tensor, Tensor]:
            return merge_kernels.merge(launch, ops.target, first, stack, dtype, empty)

        return replay.prepare(wrapper, [*first, *stack], [], ops.gpu)

    memo = memo_for(ops, dtype, *map(replay.layout, parts))
    found = replay_for(memo, REPLAY, False, prepare)
    return found and found.run(*map(Tensor.data_ptr, parts))


def _with_any_scale(paged: Paged) -> Paged:
    """Layers differ in their caches' scales, and still share a replay."""
    return paged._replace(scale=paged.scale._replace(number=replay.ANY_NUMBER))


def _fixed(batch: Batch, cache: Cache) -> list[Tensor]:
    """Returns the batch's own tensors.

    They are asked for again, so that a copy which every call makes anew is not taken to be fixed.
    """
    fields = *ranges(batch), *kernel_arguments.table(cache, batch)
    return [*{id(field): field for field in fields if isinstance(field, Tensor)}.values()]
