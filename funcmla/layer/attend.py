"""What the layer can tell about the attention function that it is given."""

import functools
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch

from funcmla.core.attention import Attention
from funcmla.core.call import Call
from funcmla.core.expression import Expression, parts_of
from funcmla.core.expression_names import identity
from funcmla.core.groups import Group
from funcmla.core.memo import LAYER_PASSED, memo_of
from funcmla.core.primitives import TORCH
from funcmla.core.torch_modes import is_tracked
from funcmla.transforms.dcp import Dcp

# A scale that was copied with six digits, or rounded to float32, is the same scale.
_SAME_SCALE = 1e-5


class _Summary(NamedTuple):
    scales: list[float]
    self_contained: bool


_summaries: weakref.WeakKeyDictionary[Any, _Summary] = weakref.WeakKeyDictionary()


def check_scale(attention: Expression, scale: float) -> None:
    """Warns, once for each pair of values, if some part of `attention` has another scale."""
    compiling = torch.compiler.is_compiling()
    for found in _scales(attention) if compiling else _summary(attention).scales:
        if abs(found - scale) > _SAME_SCALE * scale:
            if compiling:
                from torch.fx.experimental.symbolic_shapes import guard_scalar

                # The compiler makes a symbol of a number once it has seen two values of it.
                _warn_while_tracing(guard_scalar(found), guard_scalar(scale))
            else:
                _warn(found, scale)
            return


def check_call(attention: Expression, call: Call) -> None:
    """Raises what `attention.check` would. Of a step's like layers, one passes for all."""
    if not is_self_contained(attention) or is_tracked(*call.tensors()):
        attention.check(TORCH, call)
        return
    cache, batch, memo = call.cache, call.batch, memo_of(call.batch)
    shapes = call.q.content.shape, call.out_shape, cache.pages.shape, cache.latent_dim
    kinds = call.dtype, cache.pages.dtype, cache.format, batch.selected is None
    facts = identity(attention), batch.first_head, shapes, kinds
    if memo.get(LAYER_PASSED) != facts:
        attention.check(TORCH, call)
        memo[LAYER_PASSED] = facts


def is_self_contained(attention: Expression) -> bool:
    """Returns whether it holds no caller's function, tensor or group, any of which may raise."""
    return _summary(attention).self_contained


def _summary(attention: Expression) -> _Summary:
    if (found := _summaries.get(key := identity(attention))) is None:
        found = _Summary(_scales(attention), all(map(_is_inert, _leaves(attention))))
        _summaries[key] = found
    return found


def _scales(attention: Expression) -> list[float]:
    return [part.scoring.scale for part in parts_of(attention) if isinstance(part, Attention)]


def replicating_group(attention: Expression) -> Group | None:
    """Returns the group of any `dcp` in an expression whose ranks all attend for the same heads."""
    for part in parts_of(attention):
        if isinstance(part, Dcp) and not part.sharded_heads:
            return part.group
    return None


def _leaves(value: Any) -> Iterator[Any]:
    if is_dataclass(value) and type(value).__module__.startswith("funcmla."):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if type(value) is not tuple:
        yield value
        return
    for part in value:
        yield from _leaves(part)


def _is_inert(leaf: object) -> bool:
    if isinstance(leaf, FunctionType):
        return leaf.__closure__ is None and str(leaf.__module__).startswith("funcmla.")
    return leaf is None or isinstance(leaf, int | float | str)


@functools.lru_cache
def _warn(found: float, scale: float) -> None:
    warnings.warn(
        f"attend has the scale {found:.6g}, but the layer's params.config.scale is {scale:.6g}, "
        "and attend's is used. Build attend with params.config.scale, or, if the other is meant, "
        "put it in the config with dataclasses.replace(config, scale=...).",
        stacklevel=4,
    )


def _warn_while_tracing(found: Any, scale: Any) -> None:
    _warn(found, scale)


# The compiler then calls it as it traces. A traced warning would break the graph.
_warn_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
