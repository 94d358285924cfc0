"""Each request to the form of attention that suits it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcmla.core.batch import Batch, narrow
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.lengths import HostLengths, memoised, upload
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import concatenate
from funcmla.core.state import State, rows_of

Rule = Callable[[int, int], bool]


@dataclass(frozen=True)
class FewerFlops:
    """The default rule: whether absorbing costs no more arithmetic than expanding."""

    latent: int
    nope: int
    value: int

    def __call__(self, query_len: int, seq_len: int) -> bool:
        # The rope term costs the same either way, so it is left out.
        pairs = query_len * seq_len - query_len * (query_len - 1) // 2
        projection = self.latent * (self.nope + self.value)
        absorbed = query_len * projection + pairs * 2 * self.latent
        return absorbed <= seq_len * projection + pairs * (self.nope + self.value)


class Side(NamedTuple):
    absorbed: bool
    batch: Batch
    tokens: slice | Tensor


class Split(NamedTuple):
    sides: list[Side]  # those with tokens, the first token's first
    order: Tensor | None  # puts the sides' tokens back in place; None if they are in place


@dataclass(frozen=True, eq=False, repr=False)
class Route(Expression):
    absorbed: Expression
    expanded: Expression
    rule: Rule | None

    def check(self, ops: Primitives, call: Call) -> None:
        if (split := self._split(call)) is None:
            self.absorbed.check(ops, call)
            return
        batches = {side.absorbed: side.batch for side in split.sides}
        # An idle side is checked too, so that a bad budget does not wait for the first prompt.
        idle = memoised(call.batch, "idle", lambda: narrow(call.batch, []))
        self.absorbed.check(ops, call._replace(batch=batches.get(True, idle)))
        self.expanded.check(ops, call._replace(batch=batches.get(False, idle)))

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        split = self._split(call)
        if split is None or not split.sides:
            return self.absorbed.run(ops, call, carry, dtype)
        states = []
        for absorbed, batch, tokens in split.sides:
            f = self.absorbed if absorbed else self.expanded
            share = None if carry is None else rows_of(carry, tokens)
            states.append(f.run(ops, call.narrowed(batch, tokens), share, dtype))
        state = concatenate(states)
        return state if split.order is None else rows_of(state, split.order)

    def _split(self, call: Call) -> Split | None:
        batch, weights = call.batch, call.weights
        if weights is None or not isinstance(lengths := batch._lengths, HostLengths):
            return None
        rule = self.rule or FewerFlops(
            call.cache.latent_dim, weights.uk.shape[1], call.out_shape[2]
        )
        return memoised(batch, ("route", rule), lambda: _split(batch, lengths, rule))

    def __repr__(self) -> str:
        return spell("route", self.absorbed, self.expanded, rule=self.rule)


def _split(batch: Batch, lengths: HostLengths, rule: Rule) -> Split:
    groups: dict[bool, list[tuple[int, int, int, int]]] = {}
    for i, query_len in enumerate(lengths.query_lens):
        if query_len:
            entry = (i, query_len, lengths.key_from[i], lengths.key_to[i])
            groups.setdefault(bool(rule(query_len, lengths.seq_lens[i])), []).append(entry)
    sides, taken, starts = [], [], lengths.starts
    for absorbed, entries in groups.items():
        part = narrow(batch, entries)
        tokens: slice | Tensor = slice(starts[entries[0][0]], starts[entries[-1][0] + 1])
        if isinstance(tokens, slice) and tokens.stop - tokens.start > part._lengths.tokens:
            tokens = upload(_tokens_of(entries, lengths), batch.block_table.device)
        sides.append(Side(absorbed, part, tokens))
        taken += entries
    if all(isinstance(side.tokens, slice) for side in sides):
        return Split(sides, None)
    return Split(sides, upload(_tokens_of(taken, lengths).argsort(), batch.block_table.device))


def _tokens_of(entries: list[tuple[int, int, int, int]], lengths: HostLengths) -> Tensor:
    runs = [np.arange(lengths.starts[i], lengths.starts[i + 1]) for i, *_ in entries]
    return torch.from_numpy(np.concatenate(runs))


def route(
    absorbed: AttentionFunction, expanded: AttentionFunction, *, rule: Rule | None = None
) -> Route:
    """Sends each request to one of two equal functions. Requests may come in any order.

    `rule(query_len, seq_len)` is true for `absorbed`. By default it picks the form that is cheaper
    for those global lengths. A `device_batch`, or `weights=None`, goes to `absorbed` whole.
    """
    if rule is not None and not (callable(rule) and isinstance(rule, Hashable)):
        raise TypeError(f"rule must be a hashable function (query_len, seq_len), got {rule!r}")
    return Route(as_expression("absorbed", absorbed), as_expression("expanded", expanded), rule)
