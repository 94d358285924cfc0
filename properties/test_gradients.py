"""No transform changes the gradients, and `torch.func` agrees with autograd and with a loop."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jvp, vmap
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.testing import TOLERANCES, Values, strategies
from funcmla.testing.strategies import budgets
from properties.settings import BF16, F32, F64

SMALL = {"max_query_len": 9, "max_context": 24, "of_page_sizes": (1, 2, 3, 8)}
SHARDS = st.just(fm.Shard()) | st.sampled_from([fm.Shard(0, 2), fm.Shard(1, 3), fm.Shard(2, 3, 4)])


def loss(state):
    """Each element has a factor of its own, so that no two errors cancel."""
    out, lse = state
    parts = torch.cat([out.double().flatten(), lse.double().nan_to_num(neginf=0).flatten()])
    return (parts * torch.arange(len(parts), device=parts.device).cos()).sum()


def assert_equal_gradients(found, exact, dtype=F64):
    """An element is a sum over many rows, so its error goes with its tensor's largest element."""
    for mine, theirs in zip(tree_leaves(found), tree_leaves(exact), strict=True):
        largest = float(theirs.abs().max()) if theirs.numel() else 0
        tolerance = TOLERANCES[dtype] * (1 + largest)
        torch.testing.assert_close(mine.double(), theirs.double(), atol=tolerance, rtol=0)


def assert_gradients_equal_the_oracles(f, case, dtype, device, inputs=None, **options):
    def gradients(state_of, values):
        leaves = tree_map(lambda x: x if x is None else x.clone().requires_grad_(), values)
        # Requests that share pages must share the rows that those are made from.
        prefix = max(leaves.sequences, key=len)[: case.shared_prefix]
        sequences = [torch.cat([prefix[: len(s)], s[len(prefix) :]]) for s in leaves.sequences]
        state = state_of(Values(leaves.q, sequences, leaves.weights))
        inputs = [x for x in tree_leaves(leaves) if x is not None]
        return torch.autograd.grad(loss(state), inputs, materialize_grads=True)

    values = case.values(dtype, device)
    exact = tree_map(lambda x: x if x is None else x.double(), values)
    assert_equal_gradients(
        gradients(lambda values: f(*case.inputs(values=values, **inputs or {})), values),
        gradients(lambda values: case.expected(values, **options), exact),
        dtype,
    )


@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=str)
@given(data=st.data(), causal=st.booleans())
def test_any_nesting_has_the_oracles_gradients(device, dtype, data, causal):
    case = data.draw(strategies.cases(**SMALL))
    f = data.draw(strategies.nestings(case)).build(fm.attention(case.scale, causal=causal))
    assert_gradients_equal_the_oracles(f, case, dtype, device, causal=causal)


@given(data=st.data(), shard=SHARDS, on_device=st.booleans(), period=st.integers(1, 3))
def test_rows_without_keys_add_nothing_to_the_gradients(device, data, shard, on_device, period):
    def shown(request, head, q_pos, k_pos):
        return (request + head + q_pos) % (period + 1) != period

    def held_and_shown(request, head, q_pos, k_pos):
        held = k_pos // shard.interleave % shard.world == shard.rank
        return held & shown(request, head, q_pos, k_pos)

    case = data.draw(strategies.cases(**SMALL))
    attend = fm.attention(case.scale, mask_mod=shown)
    expanded = attend if on_device else fm.chunked(attend, data.draw(budgets(case, shard, 4)))
    routed = fm.route(fm.absorb(attend), expanded, rule=lambda new, length: length % 2)
    f = data.draw(st.sampled_from([expanded, routed]))
    inputs = {"shard": shard, "on_device": on_device}
    assert_gradients_equal_the_oracles(f, case, F64, device, inputs, mask_mod=held_and_shown)


@st.composite
def layers(draw, device):
    """A function that appends and then attends, and its arguments: rows, q, cache and weights."""
    case = draw(strategies.cases(absorbed=False, max_requests=3, **SMALL))
    # New tokens stay off the shared pages: of different rows for one slot, any may be stored.
    contexts = (n - new for new, n in zip(case.query_lens, case.seq_lens, strict=True) if new)
    case = replace(case, shared_prefix=min((case.shared_prefix, *contexts)))
    shard, attend = draw(SHARDS), fm.attention(case.scale)
    q, cache, batch, weights = case.inputs(F64, device, shard, on_device=draw(st.booleans()))
    chunks = fm.chunked(attend, draw(budgets(case, shard, 3)))
    f = fm.jit(fm.route(fm.absorb(attend), chunks, rule=lambda new, length: length % 2))

    def layer(rows, q, cache, weights):
        return f(q, fm.append(cache, batch, rows, donate=False), batch, weights)

    rows = noise(q.new_empty(len(q), cache.pages.shape[2]))
    return layer, (rows, q, cache, weights)


def noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


@given(data=st.data(), mapped=st.sets(st.integers(0, 3), min_size=1), of_gradient=st.booleans())
def test_vmap_equals_a_loop(device, data, mapped, of_gradient):
    layer, first = data.draw(layers(device))
    f = grad(lambda *x: loss(layer(*x)), (0, 1, 2, 3)) if of_gradient else layer
    axes = tuple(0 if i in mapped else None for i in range(4))
    second, both = list(first), list(first)
    for i in mapped:
        second[i] = tree_map(lambda x: x + noise(x) / 4, first[i])
        both[i] = tree_map(lambda *x: torch.stack(x), first[i], second[i])
    looped = tree_map(lambda *x: torch.stack(x), f(*first), f(*second))
    found, tolerance = tree_leaves(vmap(f, axes)(*both)), TOLERANCES[F64]
    torch.testing.assert_close(found, tree_leaves(looped), atol=tolerance, rtol=tolerance)


@given(data=st.data())
def test_forward_mode_agrees_with_reverse_mode(device, data):
    layer, arguments = data.draw(layers(device))
    tangents = tree_map(noise, arguments)
    gradients = grad(lambda *x: loss(layer(*x)), (0, 1, 2, 3))(*arguments)
    pairs = zip(tree_leaves(gradients), tree_leaves(tangents), strict=True)
    _, found = jvp(lambda *x: loss(layer(*x)), arguments, tangents)
    assert_equal_gradients(found, sum((gradient * tangent).sum() for gradient, tangent in pairs))
