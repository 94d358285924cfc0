"""`mla`'s route, which uses a batch's prefixes wherever that is faster."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from funcmla.core.attention import Attention
from funcmla.core.batch import on_host, request_window, token_count
from funcmla.core.call import Call
from funcmla.core.expression import Expression
from funcmla.core.memo import WORTH_SHARING, memoised
from funcmla.core.paging import capacity
from funcmla.core.prefix_split import Sharing, names_prefixes, sharing
from funcmla.core.primitives import Primitives
from funcmla.core.state import State
from funcmla.transforms.absorb import Absorb
from funcmla.transforms.dcp import Dcp
from funcmla.transforms.route import Route, default_rule
from funcmla.transforms.shared_prefix import SharedPrefix
from funcmla.transforms.sharing_cost import (
    Shapes,
    absorbed_saving,
    expanded_saving,
    least_keys_on_device,
)


def _shapes(call: Call, heads: int) -> Shapes:
    cache = call.cache
    return Shapes(heads, cache.latent_dim, cache.rope_dim, cache.quantized, call.batch.shard.world)


class SharedIfCheaper(SharedPrefix):
    """It goes inside `absorb` and `dcp`, and so sees the heads and the keys that decode does."""

    def shares_on_host(self, call: Call, found: Sharing) -> bool:
        shapes, lengths = _shapes(call, call.out_shape[1]), on_host(call.batch)
        assert lengths is not None
        key = WORTH_SHARING, shapes, call.cache.page_size
        return memoised(call.batch, key, lambda: absorbed_saving(shapes, lengths, found) > 0)

    def least_on_device(self, call: Call) -> int | None:
        batch, shapes = call.batch, _shapes(call, call.out_shape[1])
        sizes = token_count(batch), len(request_window(batch)), capacity(call.cache, batch)
        key = WORTH_SHARING, shapes, sizes
        return memoised(batch, key, lambda: least_keys_on_device(shapes, *sizes))


@dataclass(frozen=True, eq=False, repr=False)
class PrefixRoute(Route):
    """A `route` of `absorb(attend)`, with or without `dcp` between the two, and without mods."""

    def evaluate(self, ops: Primitives, call: Call) -> State:
        if self.uses_prefixes(call):
            return self._for_prefixes(call).evaluate(ops, call)
        return super().evaluate(ops, call)

    def check(self, ops: Primitives, call: Call) -> None:
        if self.uses_prefixes(call):
            return self._for_prefixes(call).check(ops, call)
        return super().check(ops, call)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        if self.uses_prefixes(call):
            return self._for_prefixes(call).run(ops, call, carry, dtype)
        return super().run(ops, call, carry, dtype)

    @staticmethod
    def uses_prefixes(call: Call) -> bool:
        return names_prefixes(call.batch) and call.batch.selected is None

    def with_absorbed_prefix(self, kind: type[SharedPrefix]) -> Route:
        def inside(f: Expression) -> Expression:
            return replace(f, f=inside(f.f)) if isinstance(f, Absorb | Dcp) else kind(f, f)

        return Route(inside(self.absorbed), self.expanded, self.rule)

    def with_routed_prefix(self) -> SharedPrefix:
        plain = Route(self.absorbed, self.expanded, self.rule)
        return SharedPrefix(plain, plain)

    @cached_property
    def _forms(self) -> tuple[Route, SharedPrefix]:
        return self.with_absorbed_prefix(SharedIfCheaper), self.with_routed_prefix()

    def _for_prefixes(self, call: Call) -> Expression:
        batch, (absorbed, routed), page_size = call.batch, self._forms, call.cache.page_size
        lengths, found = on_host(batch), sharing(batch, page_size)
        if call.weights is None or lengths is None or found is None:
            return absorbed
        inner, rule = getattr(self.absorbed, "f", None), default_rule(call)
        ranks = inner.group.size() if isinstance(inner, Dcp) and inner.sharded_heads else 1
        shapes = _shapes(call, rule.heads * ranks)

        def expanding_is_cheaper() -> bool:
            to_beat = max(absorbed_saving(shapes, lengths, found), 0)
            return expanded_saving(shapes, rule, lengths, found) > to_beat

        key = WORTH_SHARING, shapes, page_size, rule
        return routed if memoised(batch, key, expanding_is_cheaper) else absorbed


def prefix_route(attend: Attention, absorbed: Expression, expanded: Expression) -> Route:
    """Mods would see wrong positions on a shared prefix, so with them it is a plain `route`."""
    return (Route if attend.scoring.has_mods else PrefixRoute)(absorbed, expanded, None)
