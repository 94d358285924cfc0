"""Each request to the form of attention that suits it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from funcmla.core.batch import Batch, idle, on_host, only_requests, token_count
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.lengths import HostLengths, upload
from funcmla.core.memo import SPLIT, memoised
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import concatenate
from funcmla.core.state import State, placed_in, rows_of
from funcmla.transforms.cheaper import AbsorbingIsCheaper

Rule = Callable[[int, int], bool]
Mask = NDArray[np.bool_]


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

    def evaluate(self, ops: Primitives, call: Call) -> State:
        if call.weights is None:
            return self.absorbed.evaluate(ops, call)
        return super().evaluate(ops, call)

    def check(self, ops: Primitives, call: Call) -> None:
        if (split := self.split(call)) is None:
            self.absorbed.check(ops, call)
            return
        batches = {side.absorbed: side.batch for side in split.sides}
        # An idle side is checked too, so that a bad budget does not wait for the first prompt.
        for absorbed, f in ((True, self.absorbed), (False, self.expanded)):
            f.check(ops, call.on(batches.get(absorbed) or idle(call.batch)))

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        split = self.split(call)
        if split is None or not split.sides:
            return self.absorbed.run(ops, call, carry, dtype)
        if len(split.sides) == 1:
            absorbed, batch, _ = split.sides[0]
            return (self.absorbed if absorbed else self.expanded).run(
                ops, call.on(batch), carry, dtype
            )
        states, whole = [], call.out if split.order is None else None
        for absorbed, batch, tokens in split.sides:
            f = self.absorbed if absorbed else self.expanded
            share = None if carry is None else rows_of(carry, tokens)
            out = None if whole is None else whole[tokens]
            own = call.narrowed(batch, tokens).into(out)
            states.append(placed_in(out, f.run(ops, own, share, dtype)))
        if whole is not None:
            return State(whole, torch.cat([state.lse for state in states]))
        state = concatenate(states)
        return state if split.order is None else rows_of(state, split.order)

    def split(self, call: Call) -> Split | None:
        batch, weights = call.batch, call.weights
        if weights is None or (lengths := on_host(batch)) is None:
            return None
        if batch.selected is not None and self.rule is None:
            return None
        rule = self.rule or default_rule(call)
        return memoised(batch, (SPLIT, rule), lambda: _split(batch, lengths, rule))

    def __repr__(self) -> str:
        return spell("route", self.absorbed, self.expanded, rule=self.rule)


def default_rule(call: Call) -> AbsorbingIsCheaper:
    assert call.weights is not None
    (heads, nope, latent), value = call.weights.uk.shape, call.weights.uv.shape[1]
    return AbsorbingIsCheaper(heads, latent, call.cache.rope_dim, nope, value)


def _absorbed(lengths: HostLengths, rule: Rule | AbsorbingIsCheaper) -> Mask:
    """Returns the rule's verdict on each request. Those without tokens are not put to it."""
    active = lengths.query_lens > 0
    query_lens, seq_lens = lengths.query_lens[active], lengths.seq_lens[active]
    verdicts = np.zeros(lengths.count, bool)
    if isinstance(rule, AbsorbingIsCheaper):
        verdicts[active] = rule(query_lens.astype(np.float64), seq_lens.astype(np.float64))
    else:
        verdicts[active] = [*map(bool, map(rule, query_lens.tolist(), seq_lens.tolist()))]
    return verdicts


def _split(batch: Batch, lengths: HostLengths, rule: Rule | AbsorbingIsCheaper) -> Split:
    absorbed = _absorbed(lengths, rule)
    members = {True: absorbed, False: (lengths.query_lens > 0) & ~absorbed}
    # From each side's first token to its last, which may take in some of the other side's.
    reach = {}
    for side, mask in members.items():
        if len(requests := mask.nonzero()[0]):
            reach[side] = slice(*lengths.starts[[requests[0], requests[-1] + 1]].tolist())
    sides = [
        Side(side, only_requests(batch, members[side]), reach[side])
        for side in sorted(reach, key=lambda side: reach[side].start)
    ]
    if sum(run.stop - run.start for run in reach.values()) == lengths.tokens:
        return Split(sides, None)
    taken, order = indices = np.empty((2, lengths.tokens), np.int64)
    masks = [members[side.absorbed].repeat(lengths.query_lens) for side in sides]
    np.concatenate([mask.nonzero()[0] for mask in masks], out=taken)
    order[taken] = np.arange(lengths.tokens)
    sent = upload(torch.from_numpy(indices), batch.block_table.device)
    for i, tokens in enumerate(sent[0].split([token_count(side.batch) for side in sides])):
        run = reach[sides[i].absorbed]
        if run.stop - run.start > len(tokens):
            sides[i] = sides[i]._replace(tokens=tokens)
    return Split(sides, sent[1])


def route(
    absorbed: AttentionFunction, expanded: AttentionFunction, *, rule: Rule | None = None
) -> Route:
    """Sends each request to one of two equal functions. Requests may come in any order.

    `rule(query_len, seq_len)` is true for `absorbed`. By default it picks the form that is cheaper
    for those global lengths, and `absorbed` for a selection. A `device_batch`, or `weights=None`,
    goes to `absorbed` whole.

    >>> import funcmla as fm
    >>> inputs = fm.testing.Case(query_lens=(20, 1), seq_lens=(70, 40)).inputs()
    >>> attend = fm.attention(scale=0.1)
    >>> routed = fm.route(fm.absorb(attend), attend, rule=lambda query_len, _: query_len == 1)
    >>> fm.testing.assert_equal_states(routed(*inputs), attend(*inputs))
    """
    if rule is not None and not (callable(rule) and isinstance(rule, Hashable)):
        raise TypeError(f"rule must be a hashable function (query_len, seq_len), got {rule!r}")
    return Route(as_expression("absorbed", absorbed), as_expression("expanded", expanded), rule)
