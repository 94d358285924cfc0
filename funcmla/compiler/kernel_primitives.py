"""The primitives as kernel launches. Importing this module imports Triton."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler import dispatch, kernel_arguments, layout_replays, replays
from funcmla.compiler.backends import NO_PROMISES, Promises
from funcmla.compiler.expansion import content_and_value, expanded
from funcmla.compiler.fallback import Fallback, or_in_pytorch
from funcmla.compiler.invariance import EXPANSION, in_pytorch
from funcmla.compiler.mods.binding import NO_MODS, Mods, bind
from funcmla.compiler.mods.narrowing import without_hidden_keys
from funcmla.compiler.norm_rope_launch import launch_norm_rope
from funcmla.compiler.shortcut import Shortcut, facts_of
from funcmla.core.batch import Batch, on_host, request_window
from funcmla.core.cache import Cache, clear_of
from funcmla.core.call import Call
from funcmla.core.indexing import IndexCall, KeyRanges, Selection, nothing_selected
from funcmla.core.memo import PREFIX_BUFFER, memoised
from funcmla.core.new_rows import restore_new_rows
from funcmla.core.norm_rope import Projected
from funcmla.core.paging import Gathered, key_count, key_start
from funcmla.core.prefix_split import Cut, split_on_device
from funcmla.core.scoring import Keys, Query, Scoring
from funcmla.core.slots import PackedTokens
from funcmla.core.state import State, empty_state, rows_of
from funcmla.core.torch_modes import is_tracked, raw_stream
from funcmla.core.varlen import without_keys
from funcmla.core.weights import Weights
from funcmla.kernels import index_call
from funcmla.kernels.arguments import Paged, Requests
from funcmla.kernels.backward_call import Backward
from funcmla.kernels.decode_call import Decode, Sparse
from funcmla.kernels.portable import cache as cache_kernels
from funcmla.kernels.portable import merge, prefill, project
from funcmla.kernels.portable import slots as slot_kernels
from funcmla.kernels.prefill_call import Prefill
from funcmla.kernels.runtime.launch import Launcher
from funcmla.kernels.runtime.replay import Allocator
from funcmla.kernels.targets import INTERPRETER, Target


class KernelPrimitives(Fallback):
    """`explain` hears why a step did not take the fastest kind of kernel.

    Given the index of the `gpu` that `launch` runs kernels on, it replays a batch's launches there.
    """

    def __init__(
        self,
        backend: str,
        target: Target,
        launch: Launcher,
        explain: Callable[[str], None] = lambda _: None,
        gpu: int | None = None,
    ) -> None:
        self.backend, self.target, self.launch, self.explain = backend, target, launch, explain
        self.gpu = gpu
        # They are kept, because a replay belongs to one interpreter.
        self._twins: dict[Promises, KernelPrimitives] = {}

    def keeping(self, promises: Promises) -> "KernelPrimitives":
        if promises == NO_PROMISES:
            return self
        if (twin := self._twins.get(promises)) is None:
            twin = KernelPrimitives(self.backend, self.target, self.launch, self.explain, self.gpu)
            twin.promises = promises.added_to(self.promises)
            twin = self._twins.setdefault(promises, twin)
        return twin

    @cached_property
    def for_gradients(self) -> "KernelPrimitives":
        from funcmla.compiler.differentiable import DifferentiableKernels

        return DifferentiableKernels(self.backend, self.target, self.launch, self.explain, self.gpu)

    def check(self, scoring: Scoring, call: Call) -> None:
        if self.promises.invariant and call.weights is not None:
            raise ValueError(EXPANSION)
        obstacle = bind(scoring, call, self.target).obstacle
        if call.weights is not None:
            widths = call.weights.uk.shape[1], call.cache.rope_dim, call.weights.uv.shape[1]
            obstacle = obstacle or self.obstacle(widths, call.dtype)
        if self._declines(obstacle):
            super().check(scoring, call)

    def in_sight(self, scoring: Scoring, call: Call) -> Call:
        if scoring.mask_mod is None:
            return call
        mask = bind(replace(scoring, score_mod=None), call, self.target).mask_graph
        if mask is None:
            return call
        return call.on(without_hidden_keys(call.batch, mask, call.out_shape[1]))

    def obstacle(self, widths: tuple[int, int, int], dtype: torch.dtype) -> str | None:
        if not prefill.tile_for(self.target, *widths, dtype.itemsize):
            return f"keys {widths[0] + widths[1]} and values {widths[2]} wide fit no kernel's tile"
        return None

    def _declines(self, obstacle: str | None) -> bool:
        """Returns whether a step is left to PyTorch, which only "auto" may do."""
        if obstacle is None:
            return False
        if self.promises.invariant:
            raise in_pytorch(obstacle)
        if self.backend != "auto":
            raise ValueError(
                f'backend="{self.backend}" cannot run: {obstacle}; use backend="torch"'
            )
        self.explain(obstacle)
        return True

    @or_in_pytorch
    def split_at_prefix(self, batch: Batch, cut: Cut) -> tuple[Batch, Batch]:
        def allocate() -> tuple[Tensor, tuple[Batch, Batch]]:
            numbers = batch.block_table.new_empty(4 + 2 * len(request_window(batch)))
            return numbers, split_on_device(batch, numbers)

        # Kept, the batches let later layers replay. But a graph may outlive the batch's memo.
        if self.gpu is None or torch.cuda.is_current_stream_capturing():
            numbers, batches = allocate()
        else:
            numbers, batches = memoised(batch, (PREFIX_BUFFER, cut, raw_stream(self.gpu)), allocate)
        replays.cut_prefix(self, batch, cut, numbers)
        return batches

    @or_in_pytorch
    def append(self, cache: Cache, batch: Batch, latent: Tensor, rope: Tensor) -> None:
        paged, table = (
            kernel_arguments.paged(cache, self.target),
            kernel_arguments.table(cache, batch),
        )
        requests, new = kernel_arguments.requests(batch), clear_of(cache.pages, latent, rope)
        cache_kernels.append(self.launch, self.target, paged, requests, table, new)
        torch.autograd.graph.increment_version(cache.pages)

    @or_in_pytorch
    def norm_rope_append(self, cache: Cache, batch: Batch, new: Projected) -> None:
        if self.gpu is None or not replays.norm_rope(self, cache, batch, new):
            paged = kernel_arguments.paged(cache, self.target)
            launch_norm_rope(self.launch, paged, cache, batch, new)
        torch.autograd.graph.increment_version(cache.pages)

    @or_in_pytorch
    def gather(self, cache: Cache, batch: Batch, dtype: torch.dtype | None) -> Gathered:
        paged = (
            kernel_arguments.as_stored(cache)
            if dtype is None
            else kernel_arguments.paged(cache, self.target)
        )
        return self.read(paged, cache, batch, dtype, self.launch, torch.empty)

    def read(
        self,
        paged: Paged,
        cache: Cache,
        batch: Batch,
        dtype: torch.dtype | None,
        launch: Launcher,
        empty: Allocator,
    ) -> Gathered:
        where = paged, kernel_arguments.requests(batch), kernel_arguments.table(cache, batch)
        starts, keys = key_start(cache, batch), key_count(cache, batch)
        found = cache_kernels.gather(launch, self.target, *where, starts, keys, dtype, empty)
        return Gathered(*found, starts)

    @or_in_pytorch
    def write_slots(self, cache: Cache, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
        paged = kernel_arguments.paged(cache, self.target)
        new = clear_of(cache.pages, latent, rope)
        slot_kernels.write(self.launch, self.target, paged, slots, new)
        torch.autograd.graph.increment_version(cache.pages)

    @or_in_pytorch
    def read_tokens(self, cache: Cache, table: Tensor, tokens: PackedTokens, out: Tensor) -> None:
        request, start, first_position = tokens
        first, shifted = (start, 0) if first_position is None else (first_position, 1)
        columns = request.contiguous(), start.contiguous(), first.contiguous()
        owners = slot_kernels.Owners(*columns, shifted, len(start) - 1, len(request))
        paged = kernel_arguments.paged(cache, self.target)
        slot_kernels.read(self.launch, self.target, paged, table, owners, out)
        torch.autograd.graph.increment_version(out)

    def expand(self, latent: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        return content_and_value(expanded(latent, weights), weights)

    def project(
        self, x: Tensor, matrices: Tensor, dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor:
        if is_tracked(x, matrices):
            by_head = x.to(dtype).transpose(0, 1) @ matrices.to(dtype)
            return by_head.transpose(0, 1).contiguous()
        tokens, heads, width = x.shape
        if out is None:
            out = x.new_empty((tokens, heads, matrices.shape[2]), dtype=dtype)
        if not width:
            return out.zero_()
        if self.promises.invariant:
            project.project(self.launch, self.target, x, matrices, out)
            return out
        if x.dtype != dtype and x.dtype == matrices.dtype and self.target is not INTERPRETER:
            # Narrow operands keep to the matrix units. PyTorch 2.11 cannot do this on meta.
            if not x.is_meta:
                torch.bmm(x.transpose(0, 1), matrices, out_dtype=dtype, out=out.transpose(0, 1))
            return out
        if x.dtype != dtype or matrices.dtype != dtype:
            x, matrices = x.to(dtype), matrices.to(dtype)
        torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out

    @or_in_pytorch
    def attend(
        self,
        scoring: Scoring,
        call: Call,
        keys: Keys,
        found: Gathered,
        carry: State | None,
        dtype: torch.dtype,
    ) -> State:
        mods = bind(scoring, call, self.target)
        if self._declines(mods.obstacle or self.obstacle(keys.widths, call.dtype)):
            return super().attend(scoring, call, keys, found, carry, dtype)
        if not (len(keys.value) and call.out_shape[0]):
            return self.finish(
                carry or empty_state(call.out_shape, dtype, call.device), None, dtype
            )
        if not _can_resume(carry):
            alone = self.attend(scoring, call, keys, found, None, torch.float32)
            return self.finish(alone, carry, dtype)
        state = _destination(call.q.content, keys.value.shape[2], carry, dtype, call.out)
        work = self.prefill_work(scoring, mods, call, keys, found.key_start, carry, state)
        self.dispatch(work, self.launch)
        return state

    def attend_expanded(
        self, scoring: Scoring, call: Call, carry: State | None, dtype: torch.dtype
    ) -> State:
        state = self._by_replay(scoring, call, carry, dtype)
        return state or super().attend_expanded(scoring, call, carry, dtype)

    def _by_replay(
        self, scoring: Scoring, call: Call, carry: State | None, dtype: torch.dtype
    ) -> State | None:
        if self.gpu is None or not (call.weights and on_host(call.batch) and _can_resume(carry)):
            return None
        mods = bind(scoring, call, self.target)
        state = _destination(call.q.content, call.out_shape[2], carry, dtype, call.out)
        if mods.obstacle or not (found := replays.prefill(self, scoring, mods, call, carry, state)):
            return None
        addresses = map(Tensor.data_ptr, replays.prefill_inputs(mods, call, carry, state))
        restore = call.rows and partial(restore_new_rows, self, call)
        return state if found.run(call.cache, call.weights, addresses, restore) else None

    def shortcut(self, scoring: Scoring, call: Call, q: Any, state: State) -> Shortcut | None:
        if self.gpu is None or scoring.has_mods or call.weights is None:
            return None
        if (facts := facts_of(q, call.cache, call.weights, state.out)) is None:
            return None
        found = replays.prefill(self, scoring, NO_MODS, call, None, state)
        return found and Shortcut(facts, found)

    def prefill_work(
        self,
        scoring: Scoring,
        mods: Mods,
        call: Call,
        keys: Keys,
        starts: Tensor,
        carry: State | None,
        state: State,
    ) -> Prefill:
        """Returns the work that fills `state`. All that it reads is in a replay's key."""
        requests = kernel_arguments.requests(call.batch, call.out_shape[1], scoring.causal)
        queries = mods.added_to(requests, call.batch), scoring.scale
        carried = None if carry is None else carry.out
        most_keys = kernel_arguments.most_keys(call.cache, call.batch)
        masking: Any = mods.functions, mods.wants_stencil, mods.wants_scan, most_keys
        return Prefill(*call.q, *keys, starts, *queries, *state, carried, *masking)

    @or_in_pytorch
    def attend_latent(self, scoring: Scoring, call: Call, dtype: torch.dtype) -> State:
        mods = bind(scoring, call, self.target)
        if mods is not NO_MODS and self._declines(mods.obstacle):
            return super().attend_latent(scoring, call, dtype)
        if self.gpu is not None and (state := replays.decode(self, scoring, mods, call, dtype)):
            return tuple.__new__(State, state)
        if (work := self.decode_work(scoring, mods, call, dtype)) is None:
            return empty_state(call.out_shape, dtype, call.device)
        return State(*self.dispatch(work, self.launch))

    @or_in_pytorch
    def attend_selected(
        self, scoring: Scoring, call: Call, dtype: torch.dtype, peaks: Tensor | None = None
    ) -> State:
        mods = bind(scoring, call, self.target)
        if mods is not NO_MODS and self._declines(mods.obstacle):
            return super().attend_selected(scoring, call, dtype, peaks)
        replayable = self.gpu is not None and peaks is None
        if replayable and (state := replays.decode(self, scoring, mods, call, dtype)):
            return tuple.__new__(State, state)
        if (work := self.decode_work(scoring, mods, call, dtype, peaks)) is None:
            return empty_state(call.out_shape, dtype, call.device)
        return State(*self.dispatch(work, self.launch))

    def decode_work(
        self,
        scoring: Scoring,
        mods: Mods,
        call: Call,
        dtype: torch.dtype,
        peaks: Tensor | None = None,
    ) -> Decode | None:
        """Returns None if there is nothing to attend. All that it reads is in a replay's key."""
        q, cache, batch = call.q, call.cache, call.batch
        (tokens, heads, _), table = q.content.shape, kernel_arguments.table(cache, batch)
        if not (tokens and table.capacity and request_window(batch)):
            return None
        requests = mods.added_to(kernel_arguments.requests(batch, heads, scoring.causal), batch)
        kind, rows = Decode, kernel_arguments.typical_query_len(batch) * heads
        if batch.selected is not None:
            if not batch.selected.shape[1]:
                return None
            selected = kernel_arguments.selected(batch.selected)
            requests = requests._replace(selected=selected, peaks=peaks)
            kind, rows = Sparse, heads
        return kind(
            *q,
            kernel_arguments.paged(cache, self.target),
            requests,
            table,
            scoring.scale,
            rows,
            key_count(cache, batch),
            dtype,
            mods.functions,
            self.promises.products == "float8",
            self.promises.invariant,
        )

    @or_in_pytorch
    def attend_varlen(
        self,
        scoring: Scoring,
        q: Query,
        keys: Keys,
        query_start: Tensor,
        key_start: Tensor,
        dtype: torch.dtype,
    ) -> State:
        starts = query_start.contiguous(), key_start.contiguous()
        call = without_keys(q, starts[0]) if scoring.has_mods and len(key_start) > 1 else None
        mods = NO_MODS if call is None else bind(scoring, call, self.target)
        if self._declines(mods.obstacle or self.obstacle(keys.widths, q.content.dtype)):
            return super().attend_varlen(scoring, q, keys, *starts, dtype)
        tokens, heads, _ = q.content.shape
        requests = kernel_arguments.varlen_requests(starts[0], tokens, heads, scoring.causal)
        if call is not None:
            requests = mods.added_to(
                kernel_arguments.with_positions(requests, starts[1]), call.batch
            )
        return self.attend_packed(scoring.scale, mods, q, keys, requests, starts[1], dtype)

    def attend_packed(
        self,
        scale: float,
        mods: Mods,
        q: Query,
        keys: Keys,
        requests: Requests,
        key_start: Tensor,
        dtype: torch.dtype,
    ) -> State:
        count, _, value = keys.value.shape
        if not (requests.tokens and count):
            return empty_state((requests.tokens, requests.heads, value), dtype, q.content.device)
        state = _destination(q.content, value, None, dtype, None)
        masking: Any = mods.functions, mods.wants_stencil, mods.wants_scan
        work = Prefill(*q, *keys, key_start, requests, scale, *state, None, *masking)
        layout_replays.launch(self, work)
        return state

    def _leaves_to_pytorch(self, *states: State) -> bool:
        """Returns whether a merge is PyTorch's, as it is when autograd must transpose it."""
        parts = [part for state in states for part in state]
        float64 = any(part.dtype == torch.float64 for part in parts)
        return self._declines("a state is float64" if float64 else None) or is_tracked(*parts)

    @or_in_pytorch
    def merge(self, states: tuple[State, ...], dtype: torch.dtype) -> State:
        if self._leaves_to_pytorch(*states):
            return super().merge(states, dtype)
        replayable = self.gpu is not None and len(states) == 2
        if replayable and (state := replays.merge(self, states[0], states[1], dtype)):
            return tuple.__new__(State, state)
        merged, rest = states[0], [(out[None], lse[None]) for out, lse in states[1:]]
        for stack in (rest := rest or [(merged.out[None][:0], merged.lse[None][:0])]):
            rounded = dtype if stack is rest[-1] else torch.float32
            merged = State(*merge.merge(self.launch, self.target, merged, stack, rounded))
        return merged

    @or_in_pytorch
    def merge_ranks(self, stack: State, carry: State | None, dtype: torch.dtype) -> State:
        if self._leaves_to_pytorch(stack, carry or stack):
            return super().merge_ranks(stack, carry, dtype)
        if carry is None:
            carry, stack = rows_of(stack, 0), rows_of(stack, slice(1, None))
        return State(*merge.merge(self.launch, self.target, carry, stack, dtype))

    @or_in_pytorch
    def add_sinks(self, state: State, logits: Tensor) -> State:
        if self._leaves_to_pytorch(state) or is_tracked(logits):
            return super().add_sinks(state, logits)
        return State(*merge.with_sinks(self.launch, state, logits))

    @or_in_pytorch
    def index(self, k: int, call: IndexCall) -> Selection:
        work, q, cache, batch = (
            kernel_arguments.index(call, self.target),
            call.q,
            call.cache,
            call.batch,
        )
        if self._declines(index_call.obstacle(self.target, work)):
            return super().index(k, call)
        if not (
            len(q) and request_window(batch) and (keys := kernel_arguments.most_keys(cache, batch))
        ):
            return nothing_selected(len(q), k, q.device)
        requests = kernel_arguments.requests(batch)
        return Selection(*index_call.best_keys(self.launch, self.target, work, requests, k, keys))

    @or_in_pytorch
    def keep_best(self, k: int, candidates: Selection) -> Selection:
        return Selection(*index_call.keep_best(self.launch, self.target, candidates, k))

    @or_in_pytorch
    def score_ranges(self, q: Tensor, gates: Tensor, found: KeyRanges, width: int) -> Tensor:
        work = kernel_arguments.index_of_ranges(q, gates, found, self.target)
        if self._declines(index_call.obstacle(self.target, work)):
            return super().score_ranges(q, gates, found, width)
        out = q.new_empty((len(q), width), dtype=torch.float32)
        if out.numel() and found.keys.numel():
            index_call.scores_in_ranges(
                self.launch, self.target, work, found.starts, found.ends, out
            )
        return out

    def dispatch(
        self, work: Decode | Prefill | Backward, launch: Launcher
    ) -> tuple[Tensor, Tensor]:
        return dispatch.attend(work, launch, self.backend, self.target, self.explain)


def _can_resume(carry: State | None) -> bool:
    """Returns whether the prefill kernel can take the carry in."""
    return carry is None or (not is_tracked(*carry) and all(x.is_contiguous() for x in carry))


def _destination(
    q: Tensor, value: int, carry: State | None, dtype: torch.dtype, out: Tensor | None
) -> State:
    """Returns the state that prefill is to fill, which is as much of `carry` as it can reuse."""
    if carry is not None and dtype == torch.float32:
        return carry
    tokens, heads, _ = q.shape
    # A misaligned `out` would compile another kernel.
    if out is None or out.dtype != dtype or out.data_ptr() % 16:
        out = q.new_empty((tokens, heads, value), dtype=dtype)
    return State(out, carry.lse if carry else q.new_empty((tokens, heads), dtype=torch.float32))
