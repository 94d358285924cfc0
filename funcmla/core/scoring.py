"""Softmax attention of some queries over some keys: the equation that everything else equals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor

from funcmla.core.frozen_mods import FrozenMod, freeze
from funcmla.core.recompute import is_worth_recomputing, recomputed
from funcmla.core.state import State, empty_rows_detached, softmax, wide
from funcmla.core.torch_modes import is_tracked, is_vmapped

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# Queries are taken a block at a time, so that a long prompt's scores are never all in memory.
MAX_SCORES = 2**24
# A backward pass holds several arrays of a block's scores at once, so its blocks are smaller.
MAX_RECOMPUTED_QUERIES = 128


@dataclass(frozen=True)
class Scoring:
    """How a query and a key give a score, and whether the query sees the key."""

    scale: float
    causal: bool = True
    mask_mod: MaskMod | None = None
    score_mod: ScoreMod | None = None

    @property
    def has_mods(self) -> bool:
        return self.mask_mod is not None or self.score_mod is not None


class UncompilableModError(ValueError):
    """A mod uses an operation that PyTorch has and the kernels lack."""


def name_of(function: object) -> str:
    return getattr(function, "__name__", None) or repr(function)


def apply_mod(role: str, mod: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Returns a mod's result as a tensor on its arguments' device. No argument is changed."""
    try:
        result = torch.as_tensor(_on_copies(mod, arguments), device=arguments[-1].device)
    except RuntimeError as error:
        if not str(error).startswith("Boolean value of Tensor"):
            raise
        raise ValueError(
            f"{role} {name_of(mod)} uses a tensor as Python's True or False; write | for or, "
            "& for and, ~ for not and torch.where for if, with each comparison in parentheses"
        ) from error
    if role == "mask_mod" and result.dtype != torch.bool:
        raise TypeError(f"mask_mod must return booleans, got {result.dtype}")
    return result


def _on_copies(mod: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Tensor:
    try:
        return mod(*[x.clone() for x in arguments])
    except RuntimeError as error:
        if "match the broadcast shape" not in str(error):
            raise
    # An operator in place, as in `k_pos -= q_pos`, needs an element for every query and key.
    return mod(*[x.clone() for x in torch.broadcast_tensors(*arguments)])


def is_device_function(mod: object) -> bool:
    """Returns whether `@triton.jit` made it, found out without importing Triton."""
    return type(mod).__module__.startswith("triton.")


def frozen(scoring: Scoring, device: torch.device, dtype: torch.dtype) -> Scoring | None:
    """Returns the scoring with mods that can be run again later, or None if they cannot.

    They hold copies of what they captured. `dtype` is that of the queries.
    """
    found = recorded(scoring, device, dtype)
    return found and with_own_copies(found, scoring)


def recorded(scoring: Scoring, device: torch.device, dtype: torch.dtype) -> Scoring | None:
    """Returns what `frozen` does, but it holds the captured tensors themselves."""
    mods: dict[str, Any] = {}
    for role, first in (("mask_mod", ()), ("score_mod", (wide(dtype),))):
        mod = getattr(scoring, role)
        if not (mod is None or isinstance(mod, FrozenMod) or is_device_function(mod)):
            mods[role] = freeze(mod, name_of(mod), first + (torch.int64,) * 4, device)
            if mods[role] is None:
                return None
    if mask := mods.get("mask_mod"):
        mods["mask_mod"] = replace(mask, tensors=tuple(x.detach() for x in mask.tensors))
    return replace(scoring, **mods) if mods else scoring


def with_own_copies(found: Scoring, given: Scoring) -> Scoring:
    """Returns what `recorded` found for the `given` scoring, safe from writes to its tensors."""
    return found if found is given else with_captured(found, [*map(_copy, captured(found))])


def _copy(x: Tensor) -> Tensor:
    if is_tracked(x) or x.layout != torch.strided:
        return x.clone()
    # A mask that was expanded over the heads takes no more memory than it did.
    return x[tuple(slice(None if step else 1) for step in x.stride())].clone().expand(x.shape)


def captured(scoring: Scoring) -> tuple[Tensor, ...]:
    """Returns the tensors of a frozen scoring. Only the score mod's can need a gradient."""
    mods = scoring.mask_mod, scoring.score_mod
    return tuple(x for mod in mods if isinstance(mod, FrozenMod) for x in mod.tensors)


def with_captured(scoring: Scoring, tensors: Sequence[Tensor]) -> Scoring:
    """Returns a frozen scoring with other tensors in place of those that `captured` gives."""
    mods: dict[str, Any] = {}
    for role in ("mask_mod", "score_mod"):
        if isinstance(mod := getattr(scoring, role), FrozenMod):
            mods[role] = replace(mod, tensors=tuple(tensors[: len(mod.tensors)]))
            tensors = tensors[len(mod.tensors) :]
    return replace(scoring, **mods) if mods else scoring


def for_recomputing(scoring: Scoring, keys: int, q: Tensor, *others: object) -> Scoring | None:
    """Returns the frozen scoring, if attention over so many keys is to be run again."""
    if not is_worth_recomputing(keys) or (scoring.score_mod is None and not is_tracked(q, *others)):
        return None
    found = recorded(scoring, q.device, q.dtype)
    if found is None or not is_tracked(q, *others, *captured(found)):
        return None
    return with_own_copies(found, scoring)


def block_size(scores_per_query: int, small: bool) -> int:
    """Returns how many queries to take at a time."""
    most = max(1, MAX_SCORES // max(1, scores_per_query))
    return min(most, MAX_RECOMPUTED_QUERIES) if small else most


class Query(NamedTuple):
    """`[tokens, heads, width]` each. `content` is the nope part, or once absorbed, the latent."""

    content: Tensor
    rope: Tensor

    def rows(self, tokens: slice | Tensor) -> "Query":
        return Query(self.content[tokens], self.rope[tokens])


class Keys(NamedTuple):
    """`[keys, groups, width]` each. Consecutive heads share a group; one group serves them all."""

    content: Tensor
    rope: Tensor
    value: Tensor

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.content.shape[2], self.rope.shape[2], self.value.shape[2]


class Places(NamedTuple):
    """Where one request's queries and keys sit. A negative position marks padding.

    Under a selection each query has its own `request`, and its own row of `k_pos`.
    """

    request: int | Tensor
    first_head: int
    q_pos: Tensor
    k_pos: Tensor


def attend_request(scoring: Scoring, q: Query, keys: Keys, places: Places) -> State:
    """Returns one request's state, in float32 or wider."""
    dtype = wide(q.content.dtype)
    keys = Keys(*(part.to(dtype) for part in keys))
    fixed = for_recomputing(scoring, len(places.k_pos), *q, *keys)
    step = block_size(q.content.shape[1] * len(places.k_pos), small=fixed is not None)
    if fixed is None and len(places.q_pos) <= step:
        return _attend_block(scoring, q, keys, places)
    blocks = []
    for content, rope, q_pos in zip(*(x.split(step) for x in (*q, places.q_pos)), strict=True):
        if fixed is None:
            here = places._replace(q_pos=q_pos)
            blocks.append(_attend_block(scoring, Query(content, rope), keys, here))
        else:
            attend = partial(_attend_tensors, fixed, places.request, places.first_head)
            inputs = content, rope, *keys, q_pos, places.k_pos, *captured(fixed)
            blocks.append(State(*recomputed(attend, *inputs)))
    return concatenate(blocks)


def _attend_block(scoring: Scoring, q: Query, keys: Keys, places: Places) -> State:
    content, rope = (part.to(keys.value.dtype) for part in q)
    scores = (_dot(content, keys.content) + _dot(rope, keys.rope)) * scoring.scale
    weights, lse = softmax(masked(scoring, scores, places))
    return State(empty_rows_detached(_average(weights, keys.value), lse), lse)


def _attend_tensors(scoring: Scoring, request: int | Tensor, first_head: int, *x: Tensor) -> State:
    places = Places(request, first_head, *x[5:7])
    return _attend_block(with_captured(scoring, x[7:]), Query(*x[:2]), Keys(*x[2:5]), places)


def seen_keys(scoring: Scoring, heads: int, places: Places, small: bool = False) -> Tensor:
    """Returns, for each of a request's keys, whether any head of any of its queries sees it."""
    seen, mask = places.k_pos < -1, replace(scoring, score_mod=None)
    blank = torch.zeros((), dtype=torch.float16, device=seen.device)
    step = block_size(heads * len(seen), small)
    for start in range(0, len(places.q_pos), step):
        q_pos = places.q_pos[start : start + step]
        scores = blank.expand(len(q_pos), heads, len(seen))
        visible = masked(mask, scores, places._replace(q_pos=q_pos)) == 0
        seen = seen | visible.flatten(0, 1).any(0)
    return seen


def concatenate(states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    return State(torch.cat([s.out for s in states]), torch.cat([s.lse for s in states]))


def _dot(q: Tensor, k: Tensor) -> Tensor:
    grouped = q.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = einsum(grouped, k, "query group head width, key group width -> query group head key")
    return scores.flatten(1, 2)


def _average(weights: Tensor, v: Tensor) -> Tensor:
    grouped = weights.unflatten(1, (v.shape[1], weights.shape[1] // v.shape[1]))
    out = einsum(grouped, v, "query group head key, key group value -> query group head value")
    return out.flatten(1, 2)


def masked(scoring: Scoring, scores: Tensor, places: Places) -> Tensor:
    """Returns `[query, head, key]` scores after the score mod, with -inf at hidden keys."""
    q_pos = rearrange(places.q_pos, "query -> query 1 1")
    k_pos = places.k_pos[None, None] if places.k_pos.ndim == 1 else places.k_pos[:, None]
    visible = (q_pos >= 0) & (k_pos >= 0)
    if scoring.causal:
        visible = visible & (k_pos <= q_pos)
    # `lower` runs a call on meta tensors, which could not index the real ones that mods capture.
    if (scoring.mask_mod is not None or scoring.score_mod is not None) and not scores.is_meta:
        if isinstance(places.request, Tensor):
            request = places.request.clamp(min=0)[:, None, None]
        else:
            request = torch.full((1, 1, 1), places.request, device=scores.device)
        head = places.first_head + torch.arange(scores.shape[1], device=scores.device)
        # Padding must not index a captured tensor out of range.
        indices = request, head[None, :, None], q_pos.clamp(min=0), k_pos.clamp(min=0)
        if scoring.mask_mod is not None:
            visible = visible & apply_mod("mask_mod", scoring.mask_mod, *indices)
        if scoring.score_mod is not None:
            scores = _rescored(scoring.score_mod, scores, indices, visible)
    return scores.masked_fill(~visible, -math.inf)


def _rescored(
    mod: Callable[..., Tensor], scores: Tensor, indices: tuple[Tensor, ...], visible: Tensor
) -> Tensor:
    """Returns the mod's scores, which at hidden keys are arbitrary and reach no gradient.

    The mod's slope may be infinite at a hidden key, and zero times that is NaN.
    """
    changed = apply_mod("score_mod", mod, scores.detach(), *indices)
    if is_tracked(changed) and scores.numel():
        # A captured tensor's gradient cannot be masked, so a visible pair stands in for the hidden.
        arguments = _only_visible(visible.expand(scores.shape), scores, *indices)
        if _is_known_to_be_blind(visible):
            return scores + apply_mod("score_mod", mod, *[x[:0] for x in arguments]).sum()
        changed = apply_mod("score_mod", mod, *arguments)
    elif is_tracked(scores):
        shielded = torch.where(visible, scores, scores.detach())
        changed = apply_mod("score_mod", mod, shielded, *indices)
    return changed.to(scores.dtype).expand(scores.shape)


def _only_visible(
    visible: Tensor, scores: Tensor, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor
) -> list[Tensor]:
    """Returns a score mod's arguments, with each hidden pair replaced by one that its head sees.

    `head` keeps its shape, so that the gradient of `slopes[head]` is an accurate sum.
    """
    by_head = visible.transpose(0, 1).flatten(1).byte()
    sees = by_head.amax(1)
    source = torch.where(sees > 0, torch.arange(len(sees), device=sees.device), sees.argmax())
    first, keys = by_head.argmax(1)[source], scores.shape[2]
    pair = first // keys, source, first % keys

    def standing_in(x: Tensor) -> Tensor:
        return torch.where(visible, x, x.expand(visible.shape)[pair][:, None])

    request = standing_in(request) if len(request) > 1 else request
    return [standing_in(scores), request, head[:, source], standing_in(q_pos), standing_in(k_pos)]


def _is_known_to_be_blind(visible: Tensor) -> bool:
    capturing = visible.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (capturing or is_vmapped(visible) or visible.any())
