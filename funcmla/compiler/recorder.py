"""The interpreter that writes down each primitive, and what another interpreter would launch."""

import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from funcmla.compiler.backends import (
    NO_PROMISES,
    Chosen,
    InTorch,
    Promises,
    WithoutGpu,
    choose,
    triton_obstacle,
)
from funcmla.compiler.dry_run import NoAddresses, OnShapes, PeakMemory, has_real_tensors, on_meta
from funcmla.compiler.lowered import Lowered, Step
from funcmla.compiler.mods.portability import refuse_uncompilable
from funcmla.core.batch import Batch, on_host, request_window
from funcmla.core.cache import Cache, stored_width
from funcmla.core.call import Call
from funcmla.core.expression import Expression
from funcmla.core.groups import Group
from funcmla.core.indexing import IndexCall, KeyRanges, Selection
from funcmla.core.norm_rope import Projected
from funcmla.core.paging import Gathered, key_count, scored_pairs
from funcmla.core.prefix_split import Cut
from funcmla.core.primitives import TORCH, Primitives
from funcmla.core.recompute import gradients
from funcmla.core.scoring import Keys, Query, Scoring, name_of
from funcmla.core.slots import PackedTokens
from funcmla.core.state import State, empty_state
from funcmla.core.torch_modes import is_plain_reverse_mode
from funcmla.core.weights import Weights
from funcmla.kernels.targets import TARGETS, Target

T = TypeVar("T")


@dataclass
class Tape:
    """The real tensors' `device` decides the backend, unless a `target` is given."""

    device: torch.device
    target: Target | None
    memory: PeakMemory = field(default_factory=PeakMemory)
    in_step: bool = False
    called: dict[str, None] = field(default_factory=dict)  # the names of users' functions
    reasons: dict[str, None] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    launches: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def keep(self, launch: Any) -> None:
        """Records a launch without its tensors, which would otherwise never count as freed."""
        if all(launch.grid):
            self.launches.append(launch.without_tensors())


class Recorder(Chosen):
    def __init__(self, tape: Tape, inner: Primitives) -> None:
        self.tape, self.inner, self.backend = tape, inner, inner.backend
        self.promises = inner.promises if isinstance(inner, Chosen) else NO_PROMISES

    def keeping(self, promises: Promises) -> "Recorder":
        inner = self.inner
        return Recorder(self.tape, inner.keeping(promises)) if isinstance(inner, Chosen) else self

    def evaluate(self, f: Expression, *arguments: Any) -> State:
        # A user's function may pass on a cache or weights that it captured.
        return super().evaluate(f, *[on_meta(x) if has_real_tensors(x) else x for x in arguments])

    def using(self, backend: str, *tensors: Any) -> "Recorder":
        tape = self.tape
        if not tensors[0].is_meta:
            raise ValueError("it calls funcmla on tensors that do not come from its arguments")
        absent = tape.target or _absent_target(backend, tape.device)
        inner = choose(backend, *tensors, device=tape.device, absent=absent)
        if isinstance(inner, InTorch):
            tape.reasons[f'backend "{backend}": PyTorch, because {inner.reason}'] = None
            return Recorder(tape, inner.keeping(self.promises))
        from funcmla.compiler.differentiable import DifferentiableKernels
        from funcmla.compiler.kernel_primitives import KernelPrimitives

        assert isinstance(inner, KernelPrimitives)
        tape.reasons[f'backend "{backend}": kernels for {inner.target.name}'] = None
        kernels = type(inner)(backend, inner.target, tape.keep, tape.notes.append)
        if isinstance(kernels, DifferentiableKernels):
            kernels.record = self._step
        return Recorder(tape, kernels.keeping(self.promises))

    def _step(self, name: str, what: str, flops: int, read: int, run: Callable[[], T]) -> T:
        tape = self.tape
        tape.notes.clear()
        tape.launches.clear()
        tape.in_step = True
        try:
            result = run()
        finally:
            tape.in_step = False
        families = [launch.name.split(".")[0] for launch in tape.launches]
        backend = "hopper" if "hopper" in families else "triton" if families else "torch"
        moved = read + _size(result)
        tape.steps.append(
            Step(name, backend, what, flops, moved, (*tape.notes,), (*tape.launches,))
        )
        return result

    def check(self, scoring: Scoring, call: Call) -> None:
        if isinstance(self.inner, WithoutGpu):
            TORCH.check(scoring, call)
            refuse_uncompilable(scoring, call.device)
        else:
            self.inner.check(scoring, call)

    def in_sight(self, scoring: Scoring, call: Call) -> Call:
        return self.inner.in_sight(scoring, call)

    def without_unseen(self, scoring: Scoring, call: Call, found: Gathered) -> Gathered:
        return self.inner.without_unseen(scoring, call, found)

    def split_at_prefix(self, batch: Batch, cut: Cut) -> tuple[Batch, Batch]:
        count, found = len(request_window(batch)), []
        what = f"the prefix that {count} requests can share"
        self._step(
            "plan",
            what,
            0,
            16 * count,
            lambda: found.append(self.inner.split_at_prefix(batch, cut)),
        )
        return found[0]

    def append(self, cache: Cache, batch: Batch, latent: Tensor, rope: Tensor) -> None:
        run = partial(self.inner.append, cache, batch, latent, rope)
        self._copy("append", cache, len(latent), _size(latent, rope), run)

    def norm_rope_append(self, cache: Cache, batch: Batch, new: Projected) -> None:
        what = f"{len(new.rows)} rows, after their norm and RoPE"
        moved = _size(new, new.q) + _cache_bytes(cache, len(new.rows))
        run = partial(self.inner.norm_rope_append, cache, batch, new)
        self._step("append", what, 0, moved, run)

    def write_slots(self, cache: Cache, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
        run = partial(self.inner.write_slots, cache, slots, latent, rope)
        self._copy("append", cache, len(slots), _size(latent, rope), run)

    def read_tokens(self, cache: Cache, table: Tensor, tokens: PackedTokens, out: Tensor) -> None:
        run, count = partial(self.inner.read_tokens, cache, table, tokens, out), len(tokens.request)
        self._copy("gather", cache, count, _size(out[:count]), run)

    def _copy(self, name: str, cache: Cache, rows: int, size: int, run: Callable[[], None]) -> None:
        """Records a copy between some rows of the cache and a tensor of `size` bytes."""
        self._step(name, f"{rows} rows", 0, size + _cache_bytes(cache, rows), run)

    def gather(self, cache: Cache, batch: Batch, dtype: torch.dtype | None) -> Gathered:
        what, read = _keys(cache, batch), _cache_bytes(cache, key_count(cache, batch))
        return self._step("gather", what, 0, read, lambda: self.inner.gather(cache, batch, dtype))

    def expand(self, latent: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        what = f"{len(latent)} latents to {len(weights.uk)} heads' keys and values"
        flops, read = (
            2 * len(latent) * (weights.uk.numel() + weights.uv.numel()),
            _size(latent, weights),
        )
        return self._step("expand", what, flops, read, lambda: self.inner.expand(latent, weights))

    def project(
        self, x: Tensor, matrices: Tensor, dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor:
        what = f"{len(x)} tokens from width {x.shape[2]} to {matrices.shape[2]}"
        flops, read = 2 * len(x) * matrices.numel(), _size(x, matrices)
        return self._step(
            "project", what, flops, read, lambda: self.inner.project(x, matrices, dtype, out)
        )

    def attend(
        self,
        scoring: Scoring,
        call: Call,
        keys: Keys,
        found: Gathered,
        carry: State | None,
        dtype: torch.dtype,
    ) -> State:
        form = "expanded" + ", state carried" * (carry is not None)
        run = partial(self.inner.attend, scoring, call, keys, found, carry, dtype)
        return self._attention(form, scoring, call, _size(keys, carry), run)

    def attend_latent(self, scoring: Scoring, call: Call, dtype: torch.dtype) -> State:
        run = partial(self.inner.attend_latent, scoring, call, dtype)
        read = _cache_bytes(call.cache, key_count(call.cache, call.batch))
        return self._attention("absorbed", scoring, call, read, run)

    def attend_selected(
        self, scoring: Scoring, call: Call, dtype: torch.dtype, peaks: Tensor | None = None
    ) -> State:
        (tokens, heads, value), selected = call.out_shape, call.batch.selected
        assert selected is not None
        flops = 2 * heads * (2 * value + call.cache.rope_dim) * selected.numel()
        read = _cache_bytes(call.cache, min(selected.numel(), key_count(call.cache, call.batch)))
        what = f"{tokens} tokens on at most {selected.shape[1]} selected keys each, absorbed"
        run = partial(self.inner.attend_selected, scoring, call, dtype, peaks)
        return self._step("attend", what, flops, read + _size(call.q, selected), run)

    def index(self, k: int, call: IndexCall) -> Selection:
        q, gates, cache, batch = call.q, call.gates, call.cache, call.batch
        flops = 2 * q.shape[1] * q.shape[2] * scored_pairs(cache, batch, causal=True)
        read = _size(q, gates) + _cache_bytes(cache, key_count(cache, batch))
        what = f"the best {k} of {_keys(cache, batch)} for {len(q)} tokens"
        return self._step("index", what, flops, read, lambda: self.inner.index(k, call))

    def keep_best(self, k: int, candidates: Selection) -> Selection:
        tokens, count = candidates.positions.shape
        what, run = f"the best {k} of {count} for {tokens} tokens", self.inner.keep_best
        return self._step("merge", what, 0, _size(candidates), partial(run, k, candidates))

    def score_ranges(self, q: Tensor, gates: Tensor, found: KeyRanges, width: int) -> Tensor:
        what = f"the scores of at most {width} keys for {len(q)} tokens"
        run = partial(self.inner.score_ranges, q, gates, found, width)
        return self._step("index", what, 2 * q.numel() * width, _size(q, gates, found), run)

    def add_sinks(self, state: State, logits: Tensor) -> State:
        what, run = f"a state of {len(state.out)} tokens with its sinks", self.inner.add_sinks
        return self._step("merge", what, 0, _size(state, logits), partial(run, state, logits))

    def attend_varlen(
        self,
        scoring: Scoring,
        q: Query,
        keys: Keys,
        query_start: Tensor,
        key_start: Tensor,
        dtype: torch.dtype,
    ) -> State:
        (tokens, heads, width), (count, _, value) = q.content.shape, keys.value.shape
        # The offsets cannot be read, so every token is taken to see every key.
        flops = 2 * heads * (width + q.rope.shape[2] + value) * tokens * count
        run = partial(self.inner.attend_varlen, scoring, q, keys, query_start, key_start, dtype)
        what = f"{tokens} tokens on at most {count} keys, packed"
        return self._step("attend", what, flops, _size(q, keys), run)

    def _attention(
        self, form: str, scoring: Scoring, call: Call, read: int, run: Callable[[], State]
    ) -> State:
        tokens, heads, value = call.out_shape
        width = call.q.content.shape[2] + call.q.rope.shape[2] + value
        what = f"{tokens} tokens on {_keys(call.cache, call.batch)}, {form}"
        flops = 2 * heads * width * scored_pairs(call.cache, call.batch, scoring.causal)
        return self._step("attend", what, flops, read + _size(call.q), run)

    def merge(self, states: tuple[State, ...], dtype: torch.dtype) -> State:
        what = f"{len(states)} states of {len(states[0].out)} tokens"
        return self._step("merge", what, 0, _size(states), lambda: self.inner.merge(states, dtype))

    def merge_ranks(self, stack: State, carry: State | None, dtype: torch.dtype) -> State:
        what = f"{len(stack.out)} ranks' states of {stack.out.shape[1]} tokens"
        run = partial(self.inner.merge_ranks, stack, carry, dtype)
        return self._step("merge", what, 0, _size(stack, carry), run)

    def all_gather(self, group: Group, message: Tensor, what: str) -> Callable[[], Tensor]:
        what = f"all-gather of {what}, {len(message)} bytes from each of {group.size()} ranks"
        received = self._step("send", what, 0, 0, lambda: message.repeat(group.size(), 1))
        return lambda: received

    def all_to_all(self, group: Group, messages: Tensor, what: str) -> Tensor:
        what = f"all-to-all of {what}, {messages.shape[1]} bytes to each of {group.size()} ranks"
        return self._step("send", what, 0, 0, messages.clone)

    def shift(self, group: Group, message: Tensor) -> Tensor:
        what = f"ring shift, {len(message)} bytes to the next of {group.size()} ranks"
        return self._step("send", what, 0, 0, lambda: torch.empty_like(message, device="meta"))

    def call_user(self, function: Callable[..., Any], call: Call) -> State:
        """Runs the function on meta tensors, to record the calls that it makes."""
        tape, name = self.tape, name_of(function)
        tape.called[name] = None
        first, reasons, peak, notes = len(tape.steps), dict(tape.reasons), tape.memory.peak, []
        try:
            with NoAddresses(lambda: tape.in_step), OnShapes():  # type: ignore[no-untyped-call]
                state = super().call_user(function, call)
            if any(step.name == "attend" for step in tape.steps[first:]):
                tape.reasons[f"{name}: its own PyTorch operations are not counted"] = None
                return state
            del state
        except Exception as error:
            del tape.steps[first:]
            tape.reasons, tape.memory.peak = reasons, peak
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            notes = [f"on shapes alone it raised: {cause}"]

        def run() -> State:
            tape.notes.extend(notes)
            return empty_state(call.out_shape, call.dtype, call.device)

        what = f"{name}, not compiled, on {_keys(call.cache, call.batch)}"
        return self._step("attend", what, 0, _size(call.q), run)


def lower(f: Any, call: Call | IndexCall, target: Target | None = None) -> Lowered:
    """`f` is an expression or an indexer."""
    tape = Tape(call.device, target)
    meta, kept = on_meta(call), on_meta(call)
    with tape.memory:
        _forward_and_backward(f, Recorder(tape, TORCH), meta)
    del meta
    if tape.called and tape.memory.live:
        gc.collect()
    if tape.called and tape.memory.live:
        warnings.warn(
            f"lower ran {' and '.join(tape.called)} on meta tensors, and one of those has been "
            "kept; it has no values, so do not let a real call use it",
            RuntimeWarning,
            stacklevel=3,
        )
    again = torch.set_grad_enabled(torch.is_grad_enabled())(partial(lower, f, kept))
    return Lowered(repr(f), tuple(tape.reasons), tuple(tape.steps), tape.memory.peak, again)


def _forward_and_backward(f: Any, ops: Recorder, call: Call | IndexCall) -> None:
    results = [x for x in f.evaluate(ops, call) if x.requires_grad]
    if results and is_plain_reverse_mode():
        inputs = [x for x in tree_leaves(call) if isinstance(x, Tensor)]
        with torch.no_grad():
            gradients(results, inputs, [torch.empty_like(x) for x in results])


def _absent_target(backend: str, device: torch.device) -> Target | None:
    """Returns the GPU to plan for if a kernel backend is named but cannot run on `device`."""
    if backend in ("auto", "torch") or device.type == "cuda" or triton_obstacle():
        return None
    import triton

    interpreted = triton.knobs.runtime.interpret and device.type == "cpu"
    return None if interpreted and backend == "triton" else TARGETS["sm_90"]


def _size(*values: object) -> int:
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, Tensor))


def _cache_bytes(cache: Cache, rows: int) -> int:
    return rows * stored_width(cache) * cache.pages.element_size()


def _keys(cache: Cache, batch: Batch) -> str:
    bound = "" if on_host(batch) else "at most "
    return f"{bound}{key_count(cache, batch)} keys"
