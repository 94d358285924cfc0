"""Attending to a prefix once, for all the requests that share it."""

from dataclasses import dataclass

import torch

from funcmla.core.batch import idle, on_host, request_window, token_count
from funcmla.core.call import Call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.memo import PREFIX_SPLIT, memoised
from funcmla.core.prefix_split import Sharing, cut_for, names_prefixes, sharing, split_on_host
from funcmla.core.primitives import Primitives
from funcmla.core.state import State
from funcmla.transforms.fold import NO_TOKENS, Fold, Task, check_joinable, fold


@dataclass(frozen=True, eq=False, repr=False)
class SharedPrefix(Fold):
    shared: Expression
    own: Expression

    def shares_on_host(self, call: Call, found: Sharing) -> bool:
        return True

    def least_on_device(self, call: Call) -> int | None:
        """Returns `Cut.least`, or None to ignore a `device_batch`'s prefix."""
        return 0

    def tasks(self, call: Call) -> list[Task]:
        """A `device_batch` is split only when it runs, so both functions are checked on it."""
        batch, page_size = call.batch, call.cache.page_size
        everything = slice(0, token_count(batch))
        if not on_host(batch):
            unused = [Task(self.shared, batch, NO_TOKENS)] * names_prefixes(batch)
            return [Task(self.own, batch, everything), *unused]
        found = sharing(batch, page_size)
        if found is None or not self.shares_on_host(call, found):
            return [Task(self.own, batch, everything), Task(self.shared, idle(batch), NO_TOKENS)]
        key = PREFIX_SPLIT, page_size
        own, joined, tokens = memoised(batch, key, lambda: split_on_host(batch, found))
        return [Task(self.own, own, everything), Task(self.shared, joined, tokens)]

    def check(self, ops: Primitives, call: Call) -> None:
        if call.batch.selected is not None and names_prefixes(call.batch):
            raise ValueError(
                "shared_prefix cannot take a batch that has both prefixes and a selection, since "
                "each token then has keys of its own; use mla, which ignores the prefixes"
            )
        super().check(ops, call)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        batch, everything = call.batch, slice(0, token_count(call.batch))
        splits = names_prefixes(batch) and everything.stop and request_window(batch)
        if on_host(batch) or not splits or (least := self.least_on_device(call)) is None:
            return super().run(ops, call, carry, dtype)
        own, joined = ops.split_at_prefix(batch, cut_for(call.cache, batch, least))
        tasks = [Task(self.own, own, everything), Task(self.shared, joined, everything)]
        return fold(ops, call, tasks, carry, dtype)

    def __repr__(self) -> str:
        return spell("shared_prefix", self.shared, *[self.own] * (self.own != self.shared))


def shared_prefix(shared: AttentionFunction, own: AttentionFunction | None = None) -> SharedPrefix:
    """Equals two equal functions, but attends to each of the batch's prefixes only once.

    `shared` sees a group's queries as one request, over the prefix. `own`, which defaults to
    `shared`, sees each request over its other keys. With no prefixes, it is `own`.

    `shared` is not given true requests or positions, so it may hold no mods and no function of
    your own.

    >>> import funcmla as fm
    >>> prefixes = (fm.Prefix((0, 2), length=48),)
    >>> inputs = fm.testing.Case((1, 1, 3), (70, 40, 60), prefixes=prefixes).inputs()
    >>> attend = fm.attention(scale=0.1)
    >>> once = fm.absorb(fm.shared_prefix(attend))
    >>> fm.testing.assert_equal_states(once(*inputs), attend(*inputs))
    """
    first = as_expression("shared", shared)
    check_joinable(first)
    return SharedPrefix(first, first if own is None else as_expression("own", own))
