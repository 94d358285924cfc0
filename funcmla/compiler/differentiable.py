"""The kernel primitives for a call that needs a gradient. Importing this module imports Triton.

Attention's transpose is a kernel. The other steps are copies, sums and matrix products, which
autograd transposes itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from funcmla.compiler import gradient_work, kernel_arguments, layout_replays
from funcmla.compiler.autograd_node import Rule, with_gradient
from funcmla.compiler.backends import Promises
from funcmla.compiler.fallback import Fallback, or_in_pytorch
from funcmla.compiler.gradient_work import Setting
from funcmla.compiler.invariance import GRADIENTS
from funcmla.compiler.kernel_primitives import KernelPrimitives
from funcmla.compiler.mods.binding import NO_MODS, Mods, bind
from funcmla.core import ragged, selection
from funcmla.core.batch import locate, on_host, request_window
from funcmla.core.cache import Cache, format_of
from funcmla.core.call import Call
from funcmla.core.paging import Gathered, key_count, scored_pairs
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import (
    Keys,
    Query,
    Scoring,
    UncompilableModError,
    frozen,
    is_device_function,
    name_of,
    recorded,
)
from funcmla.core.state import State
from funcmla.core.torch_modes import is_tracked
from funcmla.core.varlen import without_keys
from funcmla.core.weights import Weights
from funcmla.kernels.arguments import Requests
from funcmla.kernels.backward_call import Backward, in_cheapest_parts, seen_keys
from funcmla.kernels.backward_tiles import backward_tiles

WIDE = torch.float32


def _copying_step(name: str) -> Callable[..., Any]:
    """Returns a primitive that only copies. Autograd follows PyTorch's, if it must."""

    def step(ops: KernelPrimitives, cache: Cache, *others: Any) -> Any:
        tracked = is_tracked(cache.pages, cache.scale, *others)
        return getattr(Primitives if tracked else KernelPrimitives, name)(ops, cache, *others)

    return step


class DifferentiableKernels(KernelPrimitives):
    """A fold first runs its tasks without gradients, so each step looks at its own tensors."""

    record: Callable[..., Any] | None = None  # `lower`'s, for the steps that no primitive names
    gather = _copying_step("gather")
    write_slots = _copying_step("write_slots")
    read_tokens = _copying_step("read_tokens")

    def keeping(self, promises: Promises) -> KernelPrimitives:
        if promises.invariant:
            raise ValueError(GRADIENTS)
        return self

    def _obstacle(self, scoring: Scoring, call: Call) -> str | None:
        mods, cache, weights = self._bound(scoring, call), call.cache, call.weights
        if isinstance(mods, str):
            return mods
        content = cache.latent_dim if weights is None else weights.uk.shape[1]
        widths, tied = (content, cache.rope_dim, call.out_shape[2]), weights is None
        decodes = tied and (scoring.mask_mod is None or call.batch.selected is not None)
        forward = None if decodes else self.obstacle(widths, call.dtype)
        return forward or self._too_wide(widths, call.dtype, tied)

    def _bound(self, scoring: Scoring, call: Call) -> Mods | str:
        """Returns the mods, or why they must run in PyTorch."""
        if is_device_function(mod := scoring.score_mod):
            return f"score_mod {name_of(mod)} is a @triton.jit function, which has no derivative"
        try:
            mods = bind(scoring, call, self.target, backward=True)
        except UncompilableModError as error:
            if self.backend != "auto":
                raise
            return str(error).partition(";")[0]
        if recorded(scoring, call.device, call.dtype) is None:
            # A kernel would ignore its `no_grad` block, or its `autograd.Function`'s `backward`.
            return "a mod changes the grad mode, or does something else that cannot be repeated"
        return mods.obstacle or mods

    def _too_wide(self, widths: tuple[int, int, int], dtype: torch.dtype, tied: bool) -> str | None:
        if backward_tiles(self.target, widths, dtype.itemsize, tied):
            return None
        return f"keys {widths[0] + widths[1]} and values {widths[2]} wide fit no backward tile"

    def check(self, scoring: Scoring, call: Call) -> None:
        if self._declines(self._obstacle(scoring, call)):
            Primitives.check(self, scoring, call)

    def in_sight(self, scoring: Scoring, call: Call) -> Call:
        if scoring.mask_mod is None or self._obstacle(scoring, call):
            return call
        return super().in_sight(scoring, call)

    def without_unseen(self, scoring: Scoring, call: Call, found: Gathered) -> Gathered:
        if scoring.mask_mod is None or not (len(found.rows) and call.out_shape[0]):
            return found
        if self._obstacle(scoring, call):
            return Primitives.without_unseen(self, scoring, call, found)
        mods, keys = bind(scoring, call, self.target), len(found.rows)
        scan = self.launch, _requests(scoring, mods, call), found.key_start, keys, mods.functions
        what = f"which of {keys} keys the mask shows"
        run = partial(seen_keys, *scan)
        seen = self.record("plan", what, 0, 0, run) if self.record else run()
        return found._replace(rows=found.rows.masked_fill(~seen[:, None], 0))

    def expand(self, latent: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        uk, uv = weights.uk, weights.uv
        if not is_tracked(latent, uk, uv):
            return super().expand(latent, weights)
        both = latent @ torch.cat([uk, uv], 1).flatten(0, 1).T
        content, value = both.unflatten(1, (len(uk), -1)).split([uk.shape[1], uv.shape[1]], -1)
        return content, value

    def attend_expanded(
        self, scoring: Scoring, call: Call, carry: State | None, dtype: torch.dtype
    ) -> State:
        # A replay would skip `without_unseen`.
        replayable = not (scoring.has_mods or is_tracked(*call.tensors()))
        attend = KernelPrimitives if replayable else Primitives
        return attend.attend_expanded(self, _frozen(scoring, call), call, carry, dtype)

    def attend(
        self,
        scoring: Scoring,
        call: Call,
        keys: Keys,
        found: Gathered,
        carry: State | None,
        dtype: torch.dtype,
    ) -> State:
        if self._declines(self._obstacle(scoring, call)):
            return Fallback.attend(self, scoring, call, keys, found, carry, dtype)
        if not is_tracked(*call.q, *keys):
            return super().attend(scoring, call, keys, found, carry, dtype)
        with torch.no_grad():
            state = super().attend(scoring, call, keys, found, None, WIDE)
        state = self._over_batch(scoring, call, keys, found, state, WIDE if carry else dtype)
        return self.finish(state, carry, dtype)

    def attend_latent(self, scoring: Scoring, call: Call, dtype: torch.dtype) -> State:
        if self._declines(self._obstacle(scoring := _frozen(scoring, call), call)):
            return Primitives.attend_latent(self, scoring, call, dtype)
        if scoring.mask_mod is None and not is_tracked(*call.tensors()):
            return super().attend_latent(scoring, call, dtype)
        found = self.without_unseen(scoring, call, self.gather(call.cache, call.batch, call.dtype))
        latent, rope = found.rows[:, None].split([call.cache.latent_dim, call.cache.rope_dim], -1)
        keys = Keys(latent, rope, latent)
        with torch.no_grad():
            if scoring.mask_mod is None:
                state = super().attend_latent(scoring, call, WIDE)
            else:  # in the pages, a hidden key may hold NaN
                state = super().attend(scoring, call, keys, found, None, WIDE)
        return self._over_batch(scoring, call, keys[:2], found, state, dtype)

    def _over_batch(
        self,
        scoring: Scoring,
        call: Call,
        keys: Sequence[Tensor],
        found: Gathered,
        state: State,
        dtype: torch.dtype,
    ) -> State:
        scoring = _frozen(scoring, call)
        # An engine rewrites a `device_batch`'s tensors for its next step.
        batch = (
            call.batch if on_host(call.batch) else tree_map_only(Tensor, torch.clone, call.batch)
        )
        mods = bind(scoring, call, self.target, backward=True)
        requests = _requests(scoring, mods, call.over(call.cache, batch))
        places = found._replace(rows=found.rows.new_empty(len(found.rows), 0))

        def definition(content: Tensor, rope: Tensor, *own: Tensor) -> State:
            whole = Keys(*(*own, own[0])[:3])
            return ragged.attend_batch(scoring, Query(content, rope), whole, places, batch)

        pairs = scored_pairs(call.cache, call.batch, scoring.causal) if self.record else 0
        setting = self._setting(scoring, mods, requests, pairs)
        kernels = partial(gradient_work.of_packed_keys, setting, found.key_start)
        return with_gradient(self._rule(scoring, kernels, definition), state, dtype, *call.q, *keys)

    @or_in_pytorch
    def attend_varlen(
        self,
        scoring: Scoring,
        q: Query,
        keys: Keys,
        query_start: Tensor,
        key_start: Tensor,
        dtype: torch.dtype,
        known: State | None = None,
    ) -> State:
        """A `known` result is only given its gradient."""
        copies = torch.stack([query_start, key_start])  # the caller may overwrite its own
        starts, narrow = (copies[0], copies[1]), q.content.dtype
        tokens, heads, _ = q.content.shape
        requests = kernel_arguments.varlen_requests(starts[0], tokens, heads, scoring.causal)
        mods, obstacle = NO_MODS, self.obstacle(keys.widths, narrow)
        if scoring.has_mods and requests.size:
            call = without_keys(q, starts[0])
            scoring = _frozen(scoring, call)
            if isinstance(bound := self._bound(scoring, call), str):
                obstacle = bound
            else:
                mods, requests = bound, kernel_arguments.with_positions(requests, starts[1])
                requests = mods.added_to(requests, call.batch)
        if self._declines(obstacle or self._too_wide(keys.widths, narrow, False)):
            return Primitives.attend_varlen(self, scoring, q, keys, *starts, dtype)
        with torch.no_grad():
            forward = scoring.scale, mods, q, keys, requests, starts[1], WIDE
            state = known or self.attend_packed(*forward)

        def definition(*x: Tensor) -> State:
            return ragged.attend_varlen(scoring, Query(*x[:2]), Keys(*x[2:]), *starts)

        setting = self._setting(scoring, mods, requests, tokens * keys.value.shape[0])
        kernels = partial(gradient_work.of_packed_keys, setting, starts[1])
        return with_gradient(self._rule(scoring, kernels, definition), state, dtype, *q, *keys)

    def attend_selected(
        self, scoring: Scoring, call: Call, dtype: torch.dtype, peaks: Tensor | None = None
    ) -> State:
        cache, batch, lists = call.cache, call.batch, call.batch.selected
        assert lists is not None
        idle = not (lists.numel() and request_window(batch) and key_count(cache, batch))
        if self._declines(self._obstacle(scoring := _frozen(scoring, call), call)) or idle:
            return Primitives.attend_selected(self, scoring, call, dtype, peaks)
        if not is_tracked(*call.tensors()):
            return super().attend_selected(scoring, call, dtype, peaks)
        with torch.no_grad():
            state = super().attend_selected(scoring, call, WIDE, peaks)
        request, q_pos = locate(batch)
        stored, index, k_pos = selection.pooled(call, request[:, None], lists.long())
        pool = format_of(cache).dequantise(stored, cache.scale, call.dtype)
        hidden = (q_pos[:, None] < 0) | (scoring.causal & (k_pos > q_pos[:, None]))
        listed = request, q_pos, k_pos.masked_fill(hidden, -1)
        mods = bind(scoring, call, self.target, backward=True)
        setting = self._setting(scoring, mods, _requests(scoring, mods, call), 0)
        definition = partial(selection.attend_listed, scoring, batch.first_head)
        numbers = [x.int().contiguous() for x in (index, *listed)]
        kernels = partial(gradient_work.of_selection, setting)
        return with_gradient(
            self._rule(scoring, kernels, definition),
            state,
            dtype,
            *call.q,
            pool,
            *numbers,
        )

    def _rule(self, scoring: Scoring, kernels: Any, definition: Callable[..., State]) -> Rule:
        if is_device_function(scoring.mask_mod):
            return Rule(kernels, _refuse_higher_order, False)
        return Rule(kernels, definition, self.backend == "auto")

    def _setting(self, scoring: Scoring, mods: Mods, requests: Requests, pairs: int) -> Setting:
        """`pairs` of a query and a key are scored. If it is 0, then one for each packed key."""

        def run(work: Backward) -> None:
            tokens, keys = work.requests.tokens, work.keys.content.shape[0]
            if not (tokens and keys and work.requests.size):
                for part in (*(work.d_queries or ()), *(work.d_keys or ())):
                    if part is not None and part.numel():
                        part.zero_()
                return
            if self.record is None:
                layout_replays.launch(self, work, in_cheapest_parts)
                return
            what = f"the gradients of {tokens} tokens on {keys} keys"
            flops = 2 * work.width_multiplied * work.requests.heads * (pairs or keys)
            launches = partial(self.dispatch, in_cheapest_parts(work), self.launch)
            self.record("backward", what, flops, work.bytes_moved, launches)

        return Setting(run, requests, scoring.scale, mods.functions)


def _requests(scoring: Scoring, mods: Mods, call: Call) -> Requests:
    plain = kernel_arguments.requests(call.batch, call.out_shape[1], scoring.causal)
    return mods.added_to(plain, call.batch)


def _frozen(scoring: Scoring, call: Call) -> Scoring:
    """A mod that cannot be frozen is left as it is, and is an obstacle."""
    return frozen(scoring, call.device, call.dtype) or scoring


def _refuse_higher_order(*_: Tensor) -> State:
    raise ValueError(
        "create_graph=True and is_grads_batched=True run in PyTorch, which cannot run a mask_mod "
        "that is a @triton.jit function; write the mask in PyTorch"
    )
