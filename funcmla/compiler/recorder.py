"""The interpreter that writes down each primitive, and what another interpreter would launch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from funcmla.compiler.backends import InTorch, choose
from funcmla.compiler.dry_run import PeakMemory, on_meta
from funcmla.compiler.lowered import Lowered, Step
from funcmla.core.batch import Batch, on_host, token_count
from funcmla.core.cache import Cache, stored_width
from funcmla.core.call import Call
from funcmla.core.expression import Expression
from funcmla.core.groups import Group
from funcmla.core.paging import Gathered, capacity, key_count
from funcmla.core.primitives import TORCH, Primitives, name_of
from funcmla.core.scoring import Keys, Scoring
from funcmla.core.state import State, empty_state
from funcmla.core.weights import Weights
from funcmla.kernels.targets import TARGETS, Target

T = TypeVar("T")


@dataclass
class Tape:
    """`call` is the real one, whose tensors decide the backend unless a `target` is given."""

    call: Call
    target: Target | None
    reasons: dict[str, None] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    launches: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def keep(self, launch: Any) -> None:
        """Without its tensors, which would otherwise never count as freed."""
        self.launches.append(launch.without_tensors())


class Recorder(Primitives):
    def __init__(self, tape: Tape, inner: Primitives) -> None:
        self.tape, self.inner, self.backend = tape, inner, inner.backend

    def using(self, backend: str) -> "Recorder":
        tape = self.tape
        absent = tape.target or _absent_target(backend, tape.call)
        inner = choose(backend, *tape.call.tensors(), absent=absent)
        if isinstance(inner, InTorch):
            tape.reasons[f'backend "{backend}": PyTorch, because {inner.reason}'] = None
            return Recorder(tape, inner)
        from funcmla.compiler.kernel_primitives import KernelPrimitives

        assert isinstance(inner, KernelPrimitives)
        tape.reasons[f'backend "{backend}": kernels for {inner.target.name}'] = None
        return Recorder(tape, KernelPrimitives(backend, inner.target, tape.keep, tape.notes.append))

    def _step(self, name: str, what: str, flops: int, read: int, run: Callable[[], T]) -> T:
        tape = self.tape
        tape.notes.clear()
        result = run()
        families = [launch.name.split(".")[0] for launch in tape.launches]
        backend = "hopper" if "hopper" in families else "triton" if families else "torch"
        moved = read + _size(result)
        tape.steps.append(
            Step(name, backend, what, flops, moved, (*tape.notes,), (*tape.launches,))
        )
        tape.launches.clear()
        return result

    def check(self, scoring: Scoring, call: Call) -> None:
        self.inner.check(scoring, call)

    def in_sight(self, scoring: Scoring, call: Call) -> Call:
        return self.inner.in_sight(scoring, call)

    def gather(self, cache: Cache, batch: Batch, dtype: torch.dtype | None) -> Gathered:
        what, read = _keys(cache, batch), _cache_bytes(cache, batch)
        return self._step("gather", what, 0, read, lambda: self.inner.gather(cache, batch, dtype))

    def expand(self, latent: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        what = f"{len(latent)} latents to {len(weights.uk)} heads' keys and values"
        flops, read = (
            2 * len(latent) * (weights.uk.numel() + weights.uv.numel()),
            _size(latent, weights),
        )
        return self._step("expand", what, flops, read, lambda: self.inner.expand(latent, weights))

    def project(self, x: Tensor, matrices: Tensor, dtype: torch.dtype) -> Tensor:
        what = f"{len(x)} tokens from width {x.shape[2]} to {matrices.shape[2]}"
        flops, read = 2 * len(x) * matrices.numel(), _size(x, matrices)
        return self._step(
            "project", what, flops, read, lambda: self.inner.project(x, matrices, dtype)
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
        return self._attention("absorbed", scoring, call, _cache_bytes(call.cache, call.batch), run)

    def _attention(
        self, form: str, scoring: Scoring, call: Call, read: int, run: Callable[[], State]
    ) -> State:
        tokens, heads, value = call.out_shape
        width = call.q.content.shape[2] + call.q.rope.shape[2] + value
        what = f"{tokens} tokens on {_keys(call.cache, call.batch)}, {form}"
        flops = 2 * heads * width * _pairs(call, scoring.causal)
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

    def call_user(self, function: Callable[..., Any], call: Call) -> State:
        what = f"{name_of(function)}, not compiled, on {_keys(call.cache, call.batch)}"
        run = partial(empty_state, call.out_shape, call.dtype, call.device)
        return self._step("attend", what, 0, _size(call.q), run)


def lower(f: Expression, call: Call, target: Target | None = None) -> Lowered:
    tape, meta = Tape(call, target), on_meta(call)
    with PeakMemory() as memory:
        f.evaluate(Recorder(tape, TORCH), meta)
    again = torch.set_grad_enabled(torch.is_grad_enabled())(partial(lower, f, meta))
    return Lowered(repr(f), tuple(tape.reasons), tuple(tape.steps), memory.peak, again)


def _absent_target(backend: str, call: Call) -> Target | None:
    """The GPU to plan for when a kernel backend is named but could not run on these tensors."""
    if backend in ("auto", "torch") or call.device.type == "cuda":
        return None
    try:
        import triton
    except ImportError:
        return None
    interpreted = triton.knobs.runtime.interpret and call.device.type == "cpu"
    return None if interpreted and backend == "triton" else TARGETS["sm_90"]


def _size(*values: object) -> int:
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, Tensor))


def _cache_bytes(cache: Cache, batch: Batch) -> int:
    return key_count(cache, batch) * stored_width(cache) * cache.pages.element_size()


def _keys(cache: Cache, batch: Batch) -> str:
    bound = "" if on_host(batch) else "at most "
    return f"{bound}{key_count(cache, batch)} keys"


def _pairs(call: Call, causal: bool) -> int:
    """How many pairs of a query and a key are scored: the most, if the host cannot know."""
    batch, lengths = call.batch, on_host(call.batch)
    if lengths is None:
        return token_count(batch) * capacity(call.cache, batch)
    pairs = 0
    columns = lengths.query_lens, lengths.seq_lens, lengths.key_from, lengths.key_to
    for new, length, start, stop in zip(*(column.tolist() for column in columns), strict=True):
        ends = torch.arange(length - new + 1, length + 1, device="cpu") + (0 if causal else stop)
        seen = batch.shard.local_len(ends.clamp(start, stop)) - batch.shard.local_len(start)
        pairs += int(seen.sum())
    return pairs
