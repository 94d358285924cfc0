"""The public operations outside an expression. On a GPU they run as kernels."""

import functools

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from funcmla.compiler.backends import inherit
from funcmla.core import checks, custom_ops
from funcmla.core.attention import checked_scoring
from funcmla.core.batch import Batch, for_all_requests, traced_on_host
from funcmla.core.cache import Cache, check_writable, with_pages
from funcmla.core.call import NewRows, checked_rows
from funcmla.core.groups import as_group
from funcmla.core.paging import Gathered, bound_to, check_gather, with_rows
from funcmla.core.primitives import ACTIVE
from funcmla.core.scoring import MaskMod, ScoreMod
from funcmla.core.state import State, checked_state
from funcmla.core.torch_modes import (
    is_in_forward_mode,
    is_in_torch_func,
    is_tracked,
    outside_the_graph,
    without_autocast,
)
from funcmla.core.varlen import checked_varlen


def append(
    cache: Cache, batch: Batch, rows: NewRows, *, donate: bool, backend: str = "auto"
) -> Cache:
    """The cache with each token's row stored in its slot. Float8 saturates.

    `donate=True` writes to the cache's own buffer.
    `donate=False` copies all the pages and leaves `cache` as it was.
    """
    checks.instance("donate", donate, bool)
    if torch.compiler.is_compiling():
        if is_tracked(*(parts := custom_ops.as_list(rows)), cache.pages, cache.scale):
            return outside_the_graph(append, cache, batch, rows, donate=donate, backend=backend)
        cache = cache if donate else with_pages(cache, cache.pages.clone())
        torch.ops.funcmla.append(backend, parts, cache.pages, *custom_ops.flatten(cache, batch))
        return cache
    batch = bound_to(cache, batch)
    latent, rope = checked_rows(rows, cache, batch)
    if donate:
        check_writable(cache)
    ops = inherit(backend, latent, rope, cache.pages, cache.scale)
    if is_tracked(latent, rope, cache.pages, cache.scale):
        written = with_rows(cache, batch, torch.cat([latent, rope], -1))
        return _overwrite(cache, written) if donate else written
    cache = cache if donate else with_pages(cache, cache.pages.clone())
    if len(latent) and len(cache.pages):
        ops.append(cache, batch, latent, rope)
    return cache


def _overwrite(cache: Cache, written: Cache) -> Cache:
    try:
        cache.pages.copy_(written.pages)
    except RuntimeError as error:
        raise ValueError(
            "donate=True writes to cache.pages, which autograd or torch.func does not allow for "
            "this tensor; use donate=False"
        ) from error
    return cache


def gather(
    cache: Cache, batch: Batch, *, dtype: torch.dtype | None = None, backend: str = "auto"
) -> Gathered:
    """`(rows, positions, key_start)`: this rank's keys in range, packed by request.

    Rows come as `dtype`. By default that is the cache's own, or float32 if it is quantised.
    """
    if traced_on_host(checks.instance("batch", batch, Batch)):
        return outside_the_graph(gather, cache, batch, dtype=dtype, backend=backend)
    batch = bound_to(cache, batch)
    check_gather(cache, batch)
    dtype = dtype or (torch.float32 if cache.quantized else cache.pages.dtype)
    if dtype not in checks.COMPUTE_DTYPES:
        raise TypeError(f"dtype is {dtype}; use {' or '.join(map(str, checks.COMPUTE_DTYPES))}")
    found = inherit(backend, cache.pages, cache.scale).gather(cache, batch, dtype)
    return found._replace(key_start=for_all_requests(batch, found.key_start))


def merge(*states: State, backend: str = "auto") -> State:
    """The state of the union of disjoint key sets. Associative and commutative up to rounding.

    An `lse` of -inf or +inf means empty, whatever `out` holds.

    >>> ones = State(torch.ones(1, 1, 1), torch.zeros(1, 1))
    >>> merge(ones, State(torch.zeros(1, 1, 1), torch.tensor([[3.0]]).log())).out
    tensor([[[0.2500]]])
    """
    if not states:
        raise ValueError("merge needs at least one state")
    if torch.compiler.is_compiling():
        outs, lses = [state[0] for state in states], [state[1] for state in states]
        if is_tracked(*outs, *lses):
            return outside_the_graph(merge, *states, backend=backend)
        return State(*torch.ops.funcmla.merge(backend, outs, lses))
    states = tuple(checked_state(f"states[{i}]", state) for i, state in enumerate(states))
    first = states[0].out
    for i, (out, _) in enumerate(states):
        checks.same_device(f"states[{i}]", out, "states[0]", first)
        if out.shape != first.shape:
            raise ValueError(
                f"states[{i}].out has shape {list(out.shape)} but states[0].out has "
                f"{list(first.shape)}; merged states must be of the same queries"
            )
    dtype = functools.reduce(torch.promote_types, (out.dtype for out, _ in states))
    return inherit(backend, *(part for state in states for part in state)).merge(states, dtype)


def with_sinks(state: State, logits: Float[Tensor, " heads"], *, backend: str = "auto") -> State:
    """The state with one more key for each head, whose score is its logit and whose value is zero.

    Apply it once, to the finished state: inside `chunked` or `dcp` a sink would count once for
    each chunk or rank. A logit of -inf means no sink, and +inf gives zeros.

    >>> with_sinks(State(torch.ones(1, 1, 1), torch.zeros(1, 1)), torch.zeros(1)).out
    tensor([[[0.5000]]])
    """
    if torch.compiler.is_compiling():
        if is_tracked(*state, logits):
            return outside_the_graph(with_sinks, state, logits, backend=backend)
        return State(*torch.ops.funcmla.with_sinks(backend, *state, logits))
    state = checked_state("state", state)
    checks.tensor("logits", logits, ("heads",))
    checks.same_device("logits", logits, "state.out", state.out)
    if len(logits) != state.out.shape[1]:
        raise ValueError(
            f"logits has {len(logits)} entries but state has {state.out.shape[1]} heads; "
            "give one for each head"
        )
    return inherit(backend, *state, logits).add_sinks(state, logits)


def varlen_attention(
    q: Float[Tensor, "tokens heads width"],
    k: Float[Tensor, "keys groups width"],
    v: Float[Tensor, "keys groups value"],
    query_start: Int[Tensor, " requests+1"],
    key_start: Int[Tensor, " requests+1"],
    *,
    max_query_len: int,
    scale: float,
    causal: bool,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    backend: str = "auto",
) -> State:
    """Attention over expanded keys and values, packed by request. Their widths may differ.

    A causal mask aligns bottom-right: a request's last query sees all of its keys. `groups` divides
    `heads`. Tokens past `query_start[-1]` get the empty state.

    The mods are as in `attention`. A request's keys are at positions from 0, and its last query is
    at its last key's. If it has more queries than keys and is not causal, all of its positions are
    raised, so that its first query is at 0.
    """
    if torch.compiler.is_compiling():
        tensors = [q, k, v, query_start, key_start]
        only_in_eager = is_in_torch_func() or is_in_forward_mode()
        if only_in_eager or mask_mod is not None or score_mod is not None:
            options = {"max_query_len": max_query_len, "scale": scale, "causal": causal}
            mods = {"mask_mod": mask_mod, "score_mod": score_mod}
            return outside_the_graph(varlen_attention, *tensors, **options, **mods, backend=backend)
        operator = (
            torch.ops.funcmla.varlen_forward if is_tracked(q, k, v) else torch.ops.funcmla.varlen
        )
        return State(*operator(backend, tensors, max_query_len, scale, causal)[:2])
    scoring = checked_scoring(scale, causal, mask_mod, score_mod)
    query, keys = checked_varlen(q, k, v, query_start, key_start, max_query_len)
    ops = inherit(backend, q, k, v)
    with without_autocast(q.device):
        return ops.attend_varlen(scoring, query, keys, query_start.int(), key_start.int(), q.dtype)


def ring_shift(x: Shaped[Tensor, "*shape"], group: object) -> Shaped[Tensor, "*shape"]:
    """Sends `x` to the next rank of `group`, and returns what the previous rank sent.

    Every rank must call it, with the same shape and dtype. `group` is as in `dcp`.

    >>> import funcmla as fm
    >>> fm.testing.simulate_ranks(3, lambda g: int(fm.ring_shift(torch.tensor(g.rank()), g)))
    [2, 0, 1]
    """
    if torch.compiler.is_compiling():
        return outside_the_graph(ring_shift, x, group)
    if is_tracked(checks.instance("x", x, Tensor)):
        raise ValueError(
            "ring_shift cannot be differentiated or used under torch.func, as it would drop the "
            "other ranks' gradients; call it under torch.no_grad()"
        )
    message = x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
    return ACTIVE.get().shift(as_group(group), message).view(x.dtype).view(x.shape)
