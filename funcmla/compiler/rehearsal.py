"""Finding every launch that a function can make, by running extreme batches on meta tensors."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler.backends import InTorch, Promises
from funcmla.compiler.dry_run import on_meta
from funcmla.compiler.jit import Jit
from funcmla.compiler.recorder import Recorder, Tape
from funcmla.core.batch import Batch, device_batch, host_batch, on_host, token_count
from funcmla.core.cache import Cache, with_pages
from funcmla.core.call import checked_call, checked_rows
from funcmla.core.expression import Expression
from funcmla.core.indexing import E4M3, IndexCall, checked_index_call
from funcmla.core.limits import Limits
from funcmla.core.prefixes import Prefix
from funcmla.core.primitives import TORCH
from funcmla.core.selection import select
from funcmla.core.shard import Shard
from funcmla.core.weights import Weights
from funcmla.transforms.prefix_route import PrefixRoute
from funcmla.transforms.route import Route, Rule
from funcmla.transforms.shared_prefix import SharedPrefix

# Each side of `route` alone, and both with their requests interleaved.
_RULES: tuple[Rule, ...] = (lambda *_: True, lambda *_: False, lambda new, _: new == 1)


class _Tape(Tape):
    def keep(self, launch: Any) -> None:
        """A kernel that has failed to build raises here too, so the same fallback is found."""
        from funcmla.kernels.runtime.launch import raise_if_failed

        raise_if_failed(launch, self.device.index)
        self.launches.append(launch)


def rehearse(
    f: Jit,
    q: tuple[Tensor, Tensor],
    cache: Cache,
    weights: Weights | None,
    limits: Limits,
    shard: Shard,
    selected: int | None = None,
) -> Tape:
    """Returns the steps of `f` and of `append`, for queries that are laid out like `q`.

    With `selected`, each token has a list of that many keys.
    """
    tape = _Tape(q[0].device, None)
    q, cache, weights = on_meta((q, cache, weights))
    cache = _with_a_page(cache)
    ops, widths = Recorder(tape, TORCH), [cache.latent_dim, cache.rope_dim]
    chosen = ops.using(f.backend, *q, cache.pages).keeping(Promises(invariant=f.invariant))

    def calls(g: Any, prefixes: bool) -> Iterator[tuple[Any, Batch]]:
        routed = [g] if weights is None else dict.fromkeys(_with_rule(g, rule) for rule in _RULES)
        return product(routed, _batches(limits, shard, cache.page_size, prefixes))

    sharing = _prefix_forms(f) if limits.prefixes and selected is None else ()
    for g, batch in chain(calls(f, False), *(calls(form, True) for form in sharing)):
        tokens = token_count(batch)
        if selected is not None:
            batch = select(batch, q[0].new_empty((tokens, selected), dtype=torch.int32))
        queries = tuple(_with_length(part, tokens) for part in q)
        rows = q[0].new_empty(tokens, sum(widths)).split(widths, -1)
        call = checked_call(queries, cache, batch, weights, None, rows)  # type: ignore[arg-type]
        if isinstance(chosen.inner, InTorch):
            f.check(TORCH, call)
            break
        try:
            g.evaluate(ops, call)
        except ValueError:
            # A function that plans on the host refuses a device batch, and so never runs one.
            if on_host(batch):
                raise
        chosen.append(cache, batch, *rows)
    return tape


def rehearse_indexer(index: Any, example: IndexCall, limits: Limits, shard: Shard) -> Tape:
    """Returns the steps of an indexer and of `append`, for arguments laid out like these."""
    tape = _Tape(example.device, None)
    q, gates, cache = on_meta((example.q, example.gates, example.cache))
    ops, cache = Recorder(tape, TORCH), _with_a_page(cache)
    chosen = ops.using(index.backend, q, cache.pages)
    if isinstance(chosen.inner, InTorch):
        return tape
    # Queries in float8 do not tell the dtype of the keys that are appended.
    dtype = torch.bfloat16 if q.dtype == E4M3 else q.dtype
    dtype = dtype if cache.quantized else cache.pages.dtype
    for batch in _batches(limits, shard, cache.page_size):
        queries, own_gates = (_with_length(x, token_count(batch)) for x in (q, gates))
        index.evaluate(ops, checked_index_call(queries, cache, batch, own_gates))
        keys = q.new_empty((len(queries), cache.latent_dim), dtype=dtype)
        chosen.append(cache, batch, *checked_rows(keys, cache, batch))
    return tape


def _with_a_page(cache: Cache) -> Cache:
    """An engine's cache may have no pages yet, and a call over none would launch nothing."""
    return with_pages(cache, _with_length(cache.pages, max(len(cache.pages), 1)))


def _with_length(part: Tensor, length: int) -> Tensor:
    """Returns a tensor with the same strides and alignment, and that length."""
    shape, strides = (length, *part.shape[1:]), part.stride()
    extent = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    memory = part.new_empty(int(part.storage_offset()) + extent)
    return memory.as_strided(shape, strides, part.storage_offset())


def _rewritten(f: Any, kind: type, change: Callable[[Any], Expression]) -> Any:
    """Returns an expression in which every part of that kind has been changed."""
    if type(f) is tuple:
        return tuple(_rewritten(part, kind, change) for part in f)
    if not isinstance(f, Expression):
        return f
    node: Any = f
    parts = {x.name: _rewritten(getattr(f, x.name), kind, change) for x in fields(node)}
    return change(replace(node, **parts)) if isinstance(f, kind) else replace(node, **parts)


def _with_rule(f: Any, rule: Rule) -> Any:
    return _rewritten(f, Route, partial(replace, rule=rule))


def _prefix_forms(f: Any) -> list[Any]:
    """Returns `f` with each way in which `mla` can use a prefix, whatever that costs."""
    absorbed = partial(PrefixRoute.with_absorbed_prefix, kind=SharedPrefix)
    return [_rewritten(f, PrefixRoute, way) for way in (absorbed, PrefixRoute.with_routed_prefix)]


def _batches(
    limits: Limits, shard: Shard, page_size: int, prefixes: bool = False
) -> Iterator[Batch]:
    """Yields the least and the greatest batches, on the host and on the device.

    Kernels are compiled for no length, but a large enough batch takes 64-bit arithmetic.
    """
    longest = min(limits.tokens, limits.seq_len)
    most = min(limits.tokens, limits.requests * longest)
    ragged = [1, min(2, longest), 1][: limits.requests]
    # Requests without tokens cost nothing to plan, and still count towards a batch's size.
    full = [min(longest, max(most - i * longest, 0)) for i in range(limits.requests)]
    # An engine's table may be wider than its longest sequence needs.
    widest = 2 * (limits.seq_len // (page_size * shard.world) + shard.interleave + 1)
    for query_lens, seq_lens, width in (
        ([1], [1], 1),
        (ragged, ragged, 2),
        (ragged, [limits.seq_len, *ragged[1:]], widest),
        (full, [limits.seq_len, *full[1:]], widest),
    ):
        table = torch.empty(len(seq_lens), width, dtype=torch.int32, device="meta")
        if prefixes:
            count, table = len(table), table.new_empty(len(table), widest)
            # A group of all the requests, and one of every other, whose queries are copied.
            for requests in (range(count), range(0, count, 2)):
                given = query_lens, [limits.seq_len] * count, table
                yield host_batch(*given, shard=shard, prefixes=[Prefix(requests, limits.seq_len)])
        else:
            yield host_batch(query_lens, seq_lens, table, shard=shard)
        starts, lengths = table.new_empty(len(table) + 1), table.new_empty(len(table))
        sizes = {"tokens": sum(query_lens), "max_query_len": longest}
        claimed = table.new_empty(()) if prefixes else None
        yield device_batch(starts, lengths, table, **sizes, shard=shard, prefix_len=claimed)
