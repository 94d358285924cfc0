"""The composition that most callers want."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from funcmla.compiler.backends import Chosen
from funcmla.compiler.jit import Jit, jit
from funcmla.compiler.recorder import Recorder
from funcmla.core import checks
from funcmla.core.attention import Attention, attention
from funcmla.core.batch import Batch
from funcmla.core.cache import Cache
from funcmla.core.call import Call, NewRows, Queries, checked_call
from funcmla.core.memo import PASSED, SHORTCUT, memo_of
from funcmla.core.paging import bound_to
from funcmla.core.prefix_split import names_prefixes
from funcmla.core.primitives import ACTIVE, TORCH, Primitives
from funcmla.core.scoring import MaskMod, ScoreMod
from funcmla.core.state import State, placed_in
from funcmla.core.weights import Weights
from funcmla.transforms.absorb import Absorb, absorb
from funcmla.transforms.chunked import Chunked, chunked
from funcmla.transforms.dcp import dcp
from funcmla.transforms.fold import Task
from funcmla.transforms.prefix_route import prefix_route
from funcmla.transforms.route import Route, Side, Split


@dataclass(frozen=True, eq=False, repr=False)
class WholeCache(Jit):
    """Refuses a shard, whose partial state would look like an answer."""

    f: Route | Absorb

    def with_options(
        self,
        q: Queries,
        cache: Cache,
        batch: Batch,
        weights: Weights | None,
        out: Tensor | None,
        rows: NewRows | None,
    ) -> State:
        if weights is None or rows is not None or self.invariant or ACTIVE.get() is not TORCH:
            return super().with_options(q, cache, batch, weights, out, rows)
        memo = memo_of(bound_to(cache, batch))
        if batch.selected is not None or names_prefixes(batch):
            return super().with_options(q, cache, batch, weights, out, rows)
        owner, shortcut = memo.get(SHORTCUT, (None, None))
        if owner is self and shortcut and (found := shortcut.run(q, cache, weights, out)):
            return cast(State, found)
        call = checked_call(q, cache, batch, weights, out)
        state = self.evaluate(TORCH, call)
        if owner is None and state.out is out:
            memo[SHORTCUT] = self, self._shortcut(call, q, state)
        return placed_in(out, state)

    def _shortcut(self, call: Call, q: Queries, state: State) -> object:
        """Returns the interpreter's shortcut, if the call came to one chunk's attention alone."""
        assert isinstance(self.f, Route)
        match self._interpreter(TORCH, call), self.f.expanded, self.f.split(call):
            case Chosen() as ops, Chunked() as in_chunks, Split([Side(False, side)]):
                match in_chunks.tasks(call.on(side)):
                    case [Task(Attention(scoring), chunk)]:
                        return ops.shortcut(scoring, call.on(chunk), q, state)
        return None

    def evaluate(self, ops: Primitives, call: Call) -> State:
        ops, weights = self._interpreter(ops, call), call.weights
        # A recorder holds the call's tensors, which the batch must not.
        if weights is None or isinstance(ops, Recorder):
            return self.f.evaluate(ops, call)
        # All that `mla`'s parts check, which the layers of a step have in common.
        shapes = call.cache.pages.shape, weights.uk.shape, weights.uv.shape
        dense = call.batch.selected is None
        facts = self, ops, call.q.content.dtype, call.batch.first_head, shapes, dense
        memo = memo_of(call.batch)
        if memo.get(PASSED) != facts:
            self.f.check(ops, call)
            memo[PASSED] = facts
        return self.f.run_checked(ops, call)

    def _interpreter(self, ops: Primitives, call: Call) -> Primitives:
        if call.batch.shard.world > 1:
            raise ValueError(
                f"batch has {call.batch.shard}, so this rank holds only part of the keys; "
                "give mla the ranks' group, or use attention for a partial state"
            )
        return super()._interpreter(ops, call)


def mla(
    scale: float,
    *,
    causal: bool = True,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    max_keys: int = 16384,
    group: object = None,
    heads: str = "replicated",
    backend: str = "auto",
    invariant: bool = False,
    products: str | None = None,
) -> Jit:
    """`jit(route(absorb(attend), chunked(attend, max_keys)))` of `attention(scale, ...)`.

    Decode reads the pages in place. Prefill expands at most `max_keys` keys at a time. Without
    mods or a selection, it also uses `shared_prefix` on a batch's prefixes if that is faster.

    With a `group`, decode is `dcp(attend, group, move="states", heads=heads)` and prefill is the
    same with `move="keys"`. Without one, a sharded batch is refused.

    `backend`, `invariant` and `products` are as in `jit`. With `invariant=True`, prompts run as
    decode does, so `max_keys` and a batch's prefixes are ignored.

    >>> import funcmla as fm
    >>> inputs = fm.testing.Case(query_lens=(20, 1), seq_lens=(70, 40)).inputs()
    >>> attend = fm.attention(scale=0.1)
    >>> fm.testing.assert_equal_states(fm.mla(scale=0.1, max_keys=32)(*inputs), attend(*inputs))
    """
    attend = attention(scale, causal=causal, mask_mod=mask_mod, score_mod=score_mod)
    checks.choice("heads", heads, ("replicated", "sharded"))
    decode, prefill = (
        attend if group is None else dcp(attend, group, move=move, heads=heads)
        for move in ("states", "keys")
    )
    # It is built either way, so that a bad `max_keys` is always refused.
    routed = prefix_route(attend, absorb(decode), chunked(prefill, max_keys))
    f = absorb(decode) if invariant else routed
    compiled = jit(f, backend=backend, invariant=invariant, products=products)
    return compiled if group is not None else WholeCache(f, backend, products, invariant)
