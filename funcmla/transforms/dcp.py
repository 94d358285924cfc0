"""Decode context parallelism: each rank holds a shard of the keys, and the answer is one rank's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import (
    UNSHARDED,
    Batch,
    on_host,
    only_requests,
    view_of,
    with_lengths,
)
from funcmla.core.cache import has_whole_rows, stored_width, with_pages, with_tensors
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.groups import Group, as_group, check_rank
from funcmla.core.lengths import Groups, HostLengths
from funcmla.core.memo import EXCHANGE, RECEIVED, memoised
from funcmla.core.paging import check_fits, check_gather
from funcmla.core.prefixes import whole_pages
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import Query
from funcmla.core.shard import Shard
from funcmla.core.state import State, empty_state
from funcmla.core.torch_modes import is_tracked
from funcmla.core.weights import Weights
from funcmla.transforms.freezing import freeze_all
from funcmla.transforms.rank_gradients import (
    linked,
    needs_gradient,
    reads_only,
    scattered_sum,
    sum_of_ranks,
    tied,
    with_shared_gradients,
)


@dataclass(frozen=True, eq=False, repr=False)
class Dcp(Expression):
    f: Expression
    group: Group
    sharded_heads: bool

    def check(self, ops: Primitives, call: Call) -> None:
        check_rank(call.batch.shard, self.group)
        needs_gradient(*call.tensors())
        # Every rank must refuse if any does, and the first holds the most keys.
        check_fits(call.cache, call.batch, 0)

    def _check_inner(self, ops: Primitives, call: Call) -> None:
        """Checks `f` on every rank with the last rank's heads, where a mod indexes furthest."""
        if self.sharded_heads:
            before = (self.group.size() - 1) * call.out_shape[1]
            call = call.over(call.cache, call.batch.from_head(before))
        self.f.check(ops, call)

    @property
    def repeats_work(self) -> bool:
        """Whether every rank computes the whole result, so that its gradients are already whole."""
        return False

    def _as_stack(self, ops: Primitives, received: Tensor, sent: Tensor, what: str) -> Tensor:
        """Returns the bytes of an all-gather as every rank's `sent`, with a gradient for that."""
        stack = received.view(-1).view(sent.dtype).view(self.group.size(), *sent.shape)
        summed = partial(scattered_sum, ops, self.group, f"{what}' gradients", self.repeats_work)
        return linked([stack], [sent], lambda cotangent: [summed(cotangent)])[0]

    def _attend(
        self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype
    ) -> State:
        """Runs `f`. What the ranks hold alike gets the gradient of all of them, on each of them."""
        if not torch.is_grad_enabled() or (self.f.is_fixed and not is_tracked(*call.tensors())):
            state = self.f.run(ops, call, carry, dtype)
            needs_gradient(*state)
            return state
        mods, cache, weights = freeze_all([self.f], call), call.cache, call.weights
        learned = mods.with_own_copies().tensors() if needs_gradient(*mods.tensors()) else []
        own = [*call.q, *((weights.uk, weights.uv) if weights else ())]
        alike = [cache.scale, *learned, *([] if self.sharded_heads else own)]
        if is_tracked(*alike):
            alike = with_shared_gradients(ops, self.group, call.device, self.repeats_work, alike)
            own = own if self.sharded_heads else alike[-len(own) :]
            call = call.with_inputs(Query(*own[:2]), weights and Weights(*own[2:]))
            call = call.over(with_tensors(cache, cache.pages, alike[0]), call.batch)
            call = call.with_mods(mods.holding(alike[1:])) if learned else call
        given = *alike, *own, cache.pages, *(carry or ())
        inputs = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        state = self.f.run(ops, call, carry, dtype)
        accounted_for = not needs_gradient(*state) or mods.complete or self.repeats_work
        if not (accounted_for or reads_only(state, inputs)):
            raise ValueError(
                f"{self.f} captures a tensor that needs a gradient, where dcp cannot find it to "
                "add the other ranks' shares; detach it, use it outside dcp, or capture it in the "
                "score_mod of an attention that dcp is given"
            )
        return tied(state, inputs) if inputs else state

    def __repr__(self) -> str:
        move = "keys" if isinstance(self, MovingKeys) else "states"
        heads = "sharded" if self.sharded_heads else None
        return spell("dcp", self.f, self.group, move=move, heads=heads)


class MovingStates(Dcp):
    """Attends to the local keys, then merges the ranks' states."""

    def check(self, ops: Primitives, call: Call) -> None:
        super().check(ops, call)
        if self.sharded_heads and call.weights is not None:
            raise ValueError(
                'with heads="sharded", move="states" attends for all the heads, and this rank '
                "lacks their weights; use absorb(dcp(...)), or weights=None"
            )
        if call.weights is not None:
            check_gather(call.cache, call.batch.for_rank(0))
        self._check_inner(ops, call)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        if not call.out_shape[0]:
            if is_tracked(*call.tensors()):  # zeros made here would have no link to the arguments
                return self._attend(ops, call, carry, dtype)
            return ops.finish(empty_state(call.out_shape, dtype, call.device), carry, dtype)
        if self.sharded_heads:
            call = call.with_inputs(self._all_heads(ops, call.q), call.weights)
        local = self._attend(ops, call, None, dtype)
        if self.sharded_heads:
            world = self.group.size()
            by_rank = State(*(x.unflatten(1, (world, -1)).transpose(0, 1) for x in local))
        else:
            by_rank = State(local.out[None], local.lse[None])
        if not local.out.requires_grad:
            return ops.merge_ranks(self._exchanged(ops, by_rank), carry, dtype)
        stack = self._exchanged(ops, State(*(x.detach() for x in by_rank)))
        stack = State(*linked(stack, by_rank, partial(self._returned, ops)))
        return ops.merge_ranks(stack, carry, dtype)

    def _exchanged(self, ops: Primitives, by_rank: State) -> State:
        """Returns each rank's state of the heads that this rank answers for."""
        if self.sharded_heads:
            received = ops.all_to_all(self.group, _pack(by_rank), "states")
        else:
            received = ops.all_gather(self.group, _pack(by_rank)[0], "states")()
        return _unpack(received, like=by_rank)

    def _returned(self, ops: Primitives, *cotangents: Tensor) -> list[Tensor]:
        """The transpose of `_exchanged`. Ranks that all have the whole result share one loss."""
        stack = State(*cotangents)
        received = _unpack(ops.all_to_all(self.group, _pack(stack), "states' gradients"), stack)
        return [x if self.sharded_heads else sum_of_ranks(x, mean=True)[None] for x in received]

    def _all_heads(self, ops: Primitives, q: Query) -> Query:
        # Sent heads first, the ranks' queries line up without another copy.
        mine = torch.cat([part.transpose(0, 1) for part in q], -1).contiguous()
        received = ops.all_gather(self.group, mine.view(-1).view(torch.uint8), "queries")()
        stack = self._as_stack(ops, received, mine, "queries") if mine.requires_grad else None
        whole = received.view(-1).view(mine.dtype) if stack is None else stack
        whole = whole.view(-1, *mine.shape[1:]).transpose(0, 1)
        return Query(*whole.split([part.shape[2] for part in q], -1))


class MovingKeys(Dcp):
    """All-gathers the keys in range, then attends to them as an unsharded cache."""

    @property
    def repeats_work(self) -> bool:
        return not self.sharded_heads

    def check(self, ops: Primitives, call: Call) -> None:
        super().check(ops, call)
        if not on_host(call.batch):
            raise ValueError(
                'move="keys" sizes its messages on the host, but batch is a device_batch; '
                'use host_batch, or move="states"'
            )
        if not has_whole_rows(call.cache):
            raise ValueError(
                'move="keys" sends whole rows, but the cache has scales="page", which stores a '
                'row in pieces; use move="states", or scales="row"'
            )
        received = _exchange(call.batch)[1]
        check_gather(call.cache, received)
        self._check_inner(ops, call.on(received))

    def prefetch(self, ops: Primitives, call: Call) -> Callable[[], Tensor]:
        rows = ops.gather(call.cache, _exchange(call.batch)[0], None).rows
        message = rows.view(-1).view(torch.uint8)
        if not len(message):
            return lambda: message
        wait = ops.all_gather(self.group, message, "keys")
        return (lambda: self._as_stack(ops, wait(), rows, "keys")) if rows.requires_grad else wait

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        cache, shard = call.cache, call.batch.shard
        received = (call.prefetched or self.prefetch(ops, call))()
        if received.requires_grad:
            rows = received
        else:
            rows = (
                received.view(-1).view(cache.pages.dtype) if received.numel() else cache.pages[:0]
            )
        # Each run of `interleave` keys is a page, and runs alternate between the ranks.
        width = stored_width(cache)
        runs = rows.numel() // (shard.interleave * width)
        whole = with_pages(cache, rows.view(runs, shard.interleave, width))
        first_head = call.batch.first_head + self.sharded_heads * shard.rank * call.out_shape[1]
        batch = _received(call.batch, runs, cache.page_size)
        batch = view_of(batch, first_head, call.batch.selected)
        return self._attend(ops, call.over(whole, batch), carry, dtype)


def _received(batch: Batch, runs: int, page_size: int) -> Batch:
    """Returns the batch that reads the received runs as pages, in the order of their positions."""

    def derive() -> Batch:
        table, world = batch.block_table, batch.shard.world
        order = torch.arange(runs, dtype=torch.int32, device=table.device)
        order = order.view(world, runs // world).T.flatten()
        received = _exchange(batch)[1]
        if (given := on_host(received)) and given.groups:
            # The runs are smaller pages, and the caller has promised only the cache's own.
            unit, (leader, length) = whole_pages(page_size, batch.shard), given.groups
            groups = Groups(leader, length // unit * unit)
            received = with_lengths(received, replace(given, groups=groups))
        return replace(received, block_table=order.expand(len(table), runs))

    lengths = on_host(batch)
    assert lengths is not None
    # Kept, it lets later layers replay. Kept for every chunk, it would grow with the context.
    whole = lengths.whole_seq_lens is None
    return memoised(batch, (RECEIVED, runs, page_size), derive) if whole else derive()


def _exchange(batch: Batch) -> tuple[Batch, Batch]:
    """Returns the batch of the keys that this rank sends, and an unsharded one of all received.

    A key range must start on a multiple of world × interleave. Padded to end on one too, the
    ranges are equally long on all ranks and follow each other.
    """

    def derive() -> tuple[Batch, Batch]:
        given = on_host(batch)
        assert given is not None
        wanted = on_host(only_requests(batch, given.query_lens > 0))
        assert wanted is not None
        _check_starts(wanted, batch.shard)
        sent = replace(wanted, padded=True)
        origins = wanted.key_from - sent.key_starts(batch.shard)[:-1] * batch.shard.world
        received = with_lengths(batch, replace(wanted, origins=origins))
        return with_lengths(batch, sent), replace(received, shard=UNSHARDED)

    return memoised(batch, EXCHANGE, derive)


def _check_starts(lengths: HostLengths, shard: Shard) -> None:
    """Raises for a key range of which the ranks would send messages of different sizes."""
    cycle = shard.world * shard.interleave
    if len(stray := np.flatnonzero(lengths.key_from % cycle)):
        raise ValueError(
            f'move="keys" needs key ranges that start on a multiple of world={shard.world} × '
            f"interleave={shard.interleave} = {cycle}, but that of request "
            f'{lengths.first + stray[0]} starts at {lengths.key_from[stray[0]]}; use move="states"'
        )


def _pack(states: State) -> Tensor:
    """Returns each state of a stack as one message: its output, then its LSE."""
    size = sum(_padded_bytes(x[0]) for x in states)
    messages = states.out.new_empty((len(states.out), size), dtype=torch.uint8)
    for into, part in zip(_unpack(messages, like=states), states, strict=True):
        into.copy_(part)
    return messages


def _unpack(messages: Tensor, like: State) -> State:
    parts = messages.split([_padded_bytes(x[0]) for x in like], 1)
    return State(
        *(
            part.view(x.dtype)[:, : math.prod(x.shape[1:])].unflatten(1, x.shape[1:])
            for part, x in zip(parts, like, strict=True)
        )
    )


def _padded_bytes(tensor: Tensor) -> int:
    """Returns a size that keeps every part of every message aligned for wide loads."""
    return -(-tensor.numel() * tensor.element_size() // 64) * 64


def dcp(
    f: AttentionFunction, group: object, *, move: str = "states", heads: str = "replicated"
) -> Dcp:
    """Equals `f` on the whole cache, while each rank of `group` holds only its `batch.shard`.

    `group` is a `torch.distributed` process group or a 1-D `DeviceMesh`. All ranks must make the
    same calls with the same lengths.

    `move="states"` attends locally and merges across ranks: it suits few queries, and never waits
    for the host. `move="keys"` all-gathers the keys in range, and needs a `host_batch`.

    With `heads="sharded"` a rank passes and gets back only its own heads, as under tensor
    parallelism. With `"states"` that needs `weights=None`, so put `absorb` outside.

    It has `f`'s first derivatives, if every rank runs the backward pass. The loss is the mean of
    the ranks' losses, or with `heads="sharded"` their sum.

    >>> import funcmla as fm
    >>> q, cache, batch, weights = fm.testing.Case(query_lens=(1,), seq_lens=(70,)).inputs()
    >>> attend, shards = fm.attention(scale=0.1), fm.testing.shard_cache(cache, batch, world=2)
    >>> def one_rank(group):
    ...     own_cache, own_batch = shards[group.rank()]
    ...     return fm.dcp(attend, group)(q, own_cache, own_batch, weights)
    >>> for state in fm.testing.simulate_ranks(2, one_rank):
    ...     fm.testing.assert_equal_states(state, attend(q, cache, batch, weights))
    """
    checks.choice("move", move, ("states", "keys"))
    checks.choice("heads", heads, ("replicated", "sharded"))
    kind = MovingKeys if move == "keys" else MovingStates
    return kind(as_expression("f", f), as_group(group), heads == "sharded")
