"""Calls as single operators, for `torch.compile`.

Traced code must not read a batch's host lengths or plan its chunks, or it would recompile for
each. So an operator is given an expression's blueprint and a host batch's handle to look up.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from funcmla.core.batch import BY_HANDLE, Batch, base_of, view_of
from funcmla.core.block_scaled import BlockScaled
from funcmla.core.blueprints import put_together
from funcmla.core.cache import Cache
from funcmla.core.lengths import DeviceLengths
from funcmla.core.selection import select
from funcmla.core.shard import Shard
from funcmla.core.state import State, wide
from funcmla.core.torch_modes import with_autograd
from funcmla.core.weights import Weights

_LIBRARY = torch.library.Library("funcmla", "FRAGMENT")
# What `flatten` gives, apart from the pages.
CONTEXT = "Tensor? scale, float? scale_number, Tensor? selected, Tensor[] batch, SymInt[] sizes"


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"funcmla::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.funcmla, name).default


def flatten(cache: Cache, batch: Batch) -> tuple[Any, ...]:
    scale = (cache.scale, None) if isinstance(cache.scale, Tensor) else (None, cache.scale)
    spec = cache.format
    packing = (
        (spec.block, int(spec.scales == "page"), int(spec.power_of_two)) if spec else (0, 0, 0)
    )
    sizes = [cache.latent_dim, cache.rope_dim, *packing, batch.first_head]
    if not isinstance(lengths := batch._lengths, DeviceLengths):
        return *scale, batch.selected, [base_of(batch)._handle], sizes
    shard = batch.shard
    sizes += [lengths.tokens, lengths.max_query_len, shard.rank, shard.world, shard.interleave]
    # A batch has a prefix, or key ranges that leave one out, but never both.
    optional = [x for x in (lengths.prefix_len, lengths.key_from, lengths.origin) if x is not None]
    tensors = [lengths.query_start, lengths.seq_lens, batch.block_table, *optional]
    return *scale, batch.selected, tensors, sizes


def unflatten(
    pages: Tensor,
    scale: Tensor | None,
    number: float | None,
    selected: Tensor | None,
    batch: list[Tensor],
    sizes: list[int],
) -> tuple[Cache, Batch]:
    latent, rope, block, by_page, rounded, first_head, *rest = sizes
    spec = BlockScaled(block, "page" if by_page else "row", bool(rounded)) if block else None
    cache = Cache(pages, latent_dim=latent, rope_dim=rope, scale=number or scale, format=spec)
    if rest:
        tokens, longest, *shard = rest
        starts, seq_lens, table, *optional = batch
        names = ("key_from", "origin") if len(optional) == 2 else ("prefix_len",)
        named = dict(zip(names, optional, strict=False))
        lengths = DeviceLengths(starts, seq_lens, tokens, longest, **named)
        found = Batch(table, Shard(*shard), 0, lengths)
    else:
        found = BY_HANDLE[int(batch[0])]
    found = view_of(found, first_head, None)
    return cache, found if selected is None else select(found, selected)


def as_list(value: Any) -> list[Tensor]:
    """Returns the tensors of queries or of new rows, which may be whole or a pair."""
    return [value] if isinstance(value, Tensor) else list(value)


def from_list(parts: list[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def contiguous(state: State) -> tuple[Tensor, Tensor]:
    return state.out.contiguous(), state.lse.contiguous()


def fake_state(like: Tensor, value: int) -> tuple[Tensor, Tensor]:
    rows = like.shape[:2]
    return like.new_empty((*rows, value)), like.new_empty(rows, dtype=wide(like.dtype))


def _attend(name: str, recording: bool, held: list[Tensor], integers: list[int], *rest: Any) -> Any:
    """`recording` is whether gradients were enabled in the traced code."""
    if not recording:
        return _call(put_together(name, held, integers), *rest)
    # No argument needs a gradient, or the graph would have broken. So a result that needs one has
    # it from a tensor that the graph does not know of.
    held, rest = tree_map_only(Tensor, Tensor.detach, (held, rest))
    expression = put_together(name, held, integers)
    with with_autograd():
        out, lse = _call(expression, *rest)
    if out.requires_grad or lse.requires_grad:
        raise ValueError(
            f"{expression} captures a tensor that requires a gradient, which torch.compile "
            "cannot see; call it through torch.compiler.disable, or under torch.no_grad()"
        )
    return out, lse


def _call(expression: Any, q: list[Tensor], weights: list[Tensor], *context: Any) -> Any:
    return contiguous(
        expression(from_list(q), *unflatten(*context), Weights(*weights) if weights else None)
    )


def _attend_fake(name: str, recording: bool, held: Any, integers: Any, *rest: Any) -> Any:
    q, weights, *context = rest
    return fake_state(q[0], weights[1].shape[1] if weights else context[-1][0])


ATTEND = define(
    "attend(str name, bool recording, Tensor[] held, SymInt[] integers, Tensor[] q, "
    f"Tensor[] weights, Tensor pages, {CONTEXT}) -> (Tensor, Tensor)",
    _attend,
    _attend_fake,
)
