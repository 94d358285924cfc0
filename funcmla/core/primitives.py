"""The handful of steps that every transform is written over, in plain PyTorch.

The compiler's interpreters override them: with kernels, or with a recorder.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from einops import einsum
from torch import Tensor

from funcmla.core.batch import Batch, locate
from funcmla.core.cache import Cache
from funcmla.core.call import Call, checked_call
from funcmla.core.extremes import try_extremes
from funcmla.core.groups import Group
from funcmla.core.indexing import (
    IndexCall,
    KeyRanges,
    Selection,
    best_keys,
    keep_best,
    score_ranges,
)
from funcmla.core.new_rows import restore_new_rows
from funcmla.core.norm_rope import Projected, norm_and_rope
from funcmla.core.paging import Gathered, read_rows, write_rows
from funcmla.core.prefix_split import Cut, cut_prefix, split_on_device
from funcmla.core.ragged import attend_batch, attend_varlen, without_unseen
from funcmla.core.scoring import Keys, Query, Scoring, is_device_function, name_of
from funcmla.core.selection import attend_selected
from funcmla.core.slots import PackedTokens, read_tokens, write_slots
from funcmla.core.state import State, add_sinks, checked_state, merge_states, wide
from funcmla.core.varlen import without_keys
from funcmla.core.weights import Weights

if TYPE_CHECKING:
    from funcmla.core.expression import Expression


class Primitives:
    """A `carry` is the wide state of other keys, to be merged in. The caller gives it up, so an
    interpreter may overwrite and return it. `dtype` is that of the resulting `out`."""

    backend = "auto"

    def evaluate(self, f: "Expression", *arguments: Any) -> State:
        """Returns the result of a call to `f` that is made while this interpreter is `ACTIVE`."""
        return f.evaluate(self, checked_call(*arguments))

    def check(self, scoring: Scoring, call: Call) -> None:
        """Raises if this interpreter cannot attend."""
        for name in ("mask_mod", "score_mod"):
            if is_device_function(mod := getattr(scoring, name)):
                raise ValueError(
                    f"{name} {name_of(mod)} is a @triton.jit function, which only kernels can run, "
                    "and this call runs in PyTorch; use jit or mla on a GPU, without float64, "
                    "torch.func or a gradient through a score mod, or write the mod in PyTorch"
                )
        if scoring.has_mods and (call.batch.shard.world > 1 or call.batch.first_head):
            try_extremes(scoring, call)

    def in_sight(self, scoring: Scoring, call: Call) -> Call:
        """Returns the call, less any keys that this interpreter can tell the mask hides."""
        return call

    def without_unseen(self, scoring: Scoring, call: Call, found: Gathered) -> Gathered:
        """Returns gathered rows that are safe to attend, whatever the mask's hidden keys hold."""
        (rows,) = without_unseen(scoring, call.out_shape[1], found, call.batch, found.rows)
        return found._replace(rows=rows)

    def split_at_prefix(self, batch: Batch, cut: Cut) -> tuple[Batch, Batch]:
        """Returns a `device_batch` over each request's own keys, and one over their prefix."""
        return split_on_device(batch, cut_prefix(batch, cut))

    def append(self, cache: Cache, batch: Batch, latent: Tensor, rope: Tensor) -> None:
        write_rows(cache, batch, torch.cat([latent, rope], -1))

    def norm_rope_append(self, cache: Cache, batch: Batch, new: Projected) -> None:
        """Stores the rows of `norm_and_rope`, and leaves its queries in `new.q`: 0 for padding."""
        in_batch = locate(batch)[1]
        q, rows = norm_and_rope(new, in_batch)
        if new.q is not None and q is not None:
            new.q.copy_(q).masked_fill_(in_batch[:, None, None] < 0, 0)
        if len(cache.pages):
            self.append(cache, batch, *rows)

    def gather(self, cache: Cache, batch: Batch, dtype: torch.dtype | None) -> Gathered:
        return read_rows(cache, batch, dtype)

    def write_slots(self, cache: Cache, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
        """Stores row i in `slots[i]`, unless that is negative."""
        write_slots(cache, slots, torch.cat([latent, rope], -1))

    def read_tokens(self, cache: Cache, table: Tensor, tokens: PackedTokens, out: Tensor) -> None:
        """Fills `out`. A token outside its request's span is padding, and its row is left alone."""
        read_tokens(cache, table, tokens, out)

    def expand(self, latent: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        """Returns every head's key content and value, from the latents."""
        latent, uk, uv = (x.to(wide(latent.dtype)) for x in (latent, weights.uk, weights.uv))
        content = einsum(latent, uk, "key latent, head nope latent -> key head nope")
        return content, einsum(latent, uv, "key latent, head value latent -> key head value")

    def project(
        self, x: Tensor, matrices: Tensor, dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor:
        """Returns each head of `x` times its own matrix. The result may be left in `out`."""
        x, matrices = x.to(wide(dtype)), matrices.to(wide(dtype))
        return einsum(x, matrices, "token head a, head a b -> token head b").to(dtype)

    def attend(
        self,
        scoring: Scoring,
        call: Call,
        keys: Keys,
        found: Gathered,
        carry: State | None,
        dtype: torch.dtype,
    ) -> State:
        """Returns attention over `keys`, which were made from the gathered rows `found`."""
        return self.finish(attend_batch(scoring, call.q, keys, found, call.batch), carry, dtype)

    def attend_expanded(
        self, scoring: Scoring, call: Call, carry: State | None, dtype: torch.dtype
    ) -> State:
        """Gathers the keys in range, expands them with the call's weights, and attends."""
        assert call.weights is not None
        found = self.gather(call.cache, call.batch, call.dtype)
        restore_new_rows(self, call, found.rows)
        found = self.without_unseen(scoring, call, found)
        latent, rope = found.rows.split([call.cache.latent_dim, call.cache.rope_dim], -1)
        content, value = self.expand(latent, call.weights)
        return self.attend(scoring, call, Keys(content, rope[:, None], value), found, carry, dtype)

    def attend_latent(self, scoring: Scoring, call: Call, dtype: torch.dtype) -> State:
        """Returns attention with the rows as every head's keys, and their latents as values."""
        found = read_rows(call.cache, call.batch, wide(call.dtype))
        (rows,) = without_unseen(scoring, call.out_shape[1], found, call.batch, found.rows)
        latent, rope = rows[:, None].split([call.cache.latent_dim, call.cache.rope_dim], -1)
        state = attend_batch(scoring, call.q, Keys(latent, rope, latent), found, call.batch)
        return State(state.out.to(dtype), state.lse)

    def attend_selected(
        self, scoring: Scoring, call: Call, dtype: torch.dtype, peaks: Tensor | None = None
    ) -> State:
        """Returns `attend_latent` over each token's selection.

        `peaks` is contiguous and -inf. It receives each token's and head's greatest score.
        """
        state = attend_selected(scoring, call, peaks)
        return State(state.out.to(dtype), state.lse)

    def index(self, k: int, call: IndexCall) -> Selection:
        """Returns each token's k best among this rank's keys."""
        return best_keys(k, call)

    def keep_best(self, k: int, candidates: Selection) -> Selection:
        """Returns the best of k or more candidates, whose real positions ascend."""
        return keep_best(k, candidates)

    def score_ranges(self, q: Tensor, gates: Tensor, found: KeyRanges, width: int) -> Tensor:
        """Returns the indexer's scores, `[tokens, width]`. Columns past a range hold anything."""
        return score_ranges(q, gates, found, width)

    def add_sinks(self, state: State, logits: Tensor) -> State:
        return add_sinks(state, logits)

    def attend_varlen(
        self,
        scoring: Scoring,
        q: Query,
        keys: Keys,
        query_start: Tensor,
        key_start: Tensor,
        dtype: torch.dtype,
    ) -> State:
        if scoring.has_mods:
            Primitives.check(self, scoring, without_keys(q, query_start))
        state = attend_varlen(scoring, q, keys, query_start, key_start)
        return State(state.out.to(dtype), state.lse)

    def merge(self, states: tuple[State, ...], dtype: torch.dtype) -> State:
        return merge_states(states, dtype)

    def merge_ranks(self, stack: State, carry: State | None, dtype: torch.dtype) -> State:
        """Merges states that are stacked on a first axis."""
        states = tuple(map(State, stack.out, stack.lse))
        return merge_states(states if carry is None else (carry, *states), dtype)

    def all_gather(self, group: Group, message: Tensor, what: str) -> Callable[[], Tensor]:
        """Starts sending bytes to every rank. The result waits, and gives `[world, bytes]`."""
        received = message.new_empty((group.size(), len(message)))
        wait = group.all_gather(received, message)
        return lambda: (wait(), received)[1]

    def all_to_all(self, group: Group, messages: Tensor, what: str) -> Tensor:
        received = torch.empty_like(messages)
        group.all_to_all(received, messages)
        return received

    def shift(self, group: Group, message: Tensor) -> Tensor:
        """Sends bytes to the next rank, and returns those of the previous one."""
        received = torch.empty_like(message)
        group.shift(received, message)
        return received

    def call_user(self, function: Callable[..., Any], call: Call) -> State:
        """Returns the function's checked state. Whatever it calls runs under this interpreter."""
        outer = ACTIVE.set(self)
        try:
            result = function(torch.cat(call.q, -1), call.cache, call.batch, call.weights)
        finally:
            ACTIVE.reset(outer)
        state = checked_state(f"the result of {name_of(function)}", result)
        if state.out.shape != call.out_shape or state.out.device != call.device:
            raise ValueError(
                f"{name_of(function)} returned out of shape {list(state.out.shape)} on "
                f"{state.out.device}; this call needs {list(call.out_shape)} on {call.device}"
            )
        # Copies, since the function may keep what it returns, and this may become a carry.
        return State(state.out.clone(), state.lse.to(wide(call.dtype), copy=True))

    def finish(self, state: State, carry: State | None, dtype: torch.dtype) -> State:
        """Returns `state` merged with `carry`, for a step that cannot take a carry in."""
        if carry is not None:
            return self.merge((carry, state), dtype)
        return state if state.out.dtype == dtype else State(state.out.to(dtype), state.lse)


TORCH = Primitives()
# The interpreter of whatever a user's function calls. Each thread has its own.
ACTIVE: ContextVar[Primitives] = ContextVar("funcmla's interpreter", default=TORCH)
