"""Spreading the keys over ranks does not change the gradients."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import funcmla as fm
from funcmla.core import recompute
from funcmla.testing import Case, Widths, simulate_ranks, strategies
from properties.rank_gradients import assert_has_the_oracles_gradients
from properties.settings import BF16, F32, F64
from properties.test_gradients import SMALL, loss

BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.kernels)]
CASE = Case((1, 3, 2), (1, 20, 9), heads=6, widths=Widths(4, 2, 2, 2), page_size=2)
SHARDS = st.sampled_from([fm.Shard(0, 1), fm.Shard(0, 2), fm.Shard(0, 3), fm.Shard(0, 2, 4)])
# A GPU compiles kernels for each set of widths and each page size.
ONE_LAYOUT = {"of_widths": [Widths(32, 16, 16, 16)], "of_page_sizes": (8,)}
both_moves = pytest.mark.parametrize("move", ["states", "keys"])
both_heads = pytest.mark.parametrize("heads", ["replicated", "sharded"])


def on_ranks(world, *arguments, **options):
    """Checks the law, and that all ranks get the same bits."""
    first, *others = simulate_ranks(
        world, lambda group: assert_has_the_oracles_gradients(group, *arguments, **options)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)


def spread(f, group, move, heads):
    f = fm.dcp(f, group, move=move, heads=heads)
    return fm.absorb(f) if (move, heads) == ("states", "sharded") else f


@pytest.mark.parametrize("backend", BACKENDS)
@both_moves
@given(data=st.data(), shard=SHARDS, learned=st.booleans(), few_keys=st.sampled_from([0, 0, 64]))
def test_dcp_has_the_oracles_gradients(backend, device, move, data, shard, learned, few_keys):
    sizes = SMALL if device == "cpu" else SMALL | ONE_LAYOUT
    case = data.draw(strategies.cases(max_requests=3, of_heads=[1, 2], **sizes))
    case = replace(case, heads=case.heads * shard.world, shared_prefix=0)
    heads = data.draw(st.sampled_from(["replicated", "sharded"]))
    dtype = data.draw(st.sampled_from([F32, BF16] + [F64] * (backend == "torch")))
    inner, outer = (data.draw(st.none() | strategies.budgets(case, shard, 3)) for _ in range(2))

    def build(group, **mods):
        f = fm.attention(case.scale, **mods)
        f = spread(fm.chunked(f, inner) if inner else f, group, move, heads)
        # No kernel gives a captured tensor's gradient.
        return fm.jit(fm.chunked(f, outer) if outer else f, backend="auto" if learned else backend)

    with patch.object(recompute, "FEW_KEYS", few_keys):
        options = {"interleave": shard.interleave, "learned": learned}
        on_ranks(shard.world, case, build, heads, dtype, device, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@both_heads
def test_the_preset_with_ranks_that_see_no_key(backend, device, heads):
    def build(group, **mods):
        return fm.mla(CASE.scale, max_keys=12, group=group, heads=heads, backend=backend, **mods)

    def first_rank_only(request, head, q_pos, k_pos):
        return k_pos % 3 == 0

    with patch.object(recompute, "FEW_KEYS", 0):
        on_ranks(3, CASE, build, heads, F32, device, mask_mod=first_rank_only)


@both_moves
@both_heads
def test_a_batch_without_tokens_has_gradients_of_zero(device, move, heads):
    def build(group, **mods):
        return spread(fm.attention(CASE.scale, **mods), group, move, heads)

    on_ranks(2, replace(CASE, query_lens=(0, 0, 0)), build, heads, F32, device, learned=True)


@both_moves
@pytest.mark.parametrize("few_keys", [0, 64])
def test_unequal_losses_give_the_gradient_of_their_mean(device, move, few_keys):
    def build(group, **mods):
        f = fm.chunked(fm.dcp(fm.attention(CASE.scale, **mods), group, move=move), 12)
        return partial(checkpoint, f, use_reentrant=False)

    with patch.object(recompute, "FEW_KEYS", few_keys):
        on_ranks(3, CASE, build, "replicated", F64, device, learned=True, unequal=True)


@both_moves
@both_heads
def test_a_float8_scale_and_a_selection(device, move, heads):
    case, world = replace(CASE, absorbed=True), 2
    lists = torch.arange(0, 20, 3, dtype=torch.int32, device=device).expand(6, -1)

    def gradient(f, shard, own):
        q, cache, batch, _ = case.inputs(F64, device, shard)
        scale = q.new_tensor(0.7, requires_grad=True)
        cache = replace(cache, pages=cache.pages.to(torch.float8_e4m3fn), scale=scale)
        return torch.autograd.grad(
            f(q[:, own], cache, fm.select(batch, lists)).out.sin().sum(), scale
        )

    def one_rank(group):
        own = slice(3 * group.rank(), 3 * group.rank() + 3) if heads == "sharded" else slice(None)
        f = fm.dcp(fm.attention(case.scale), group, move=move, heads=heads)
        return gradient(f, fm.Shard(group.rank(), world), own)

    expected = gradient(fm.attention(case.scale), fm.Shard(), slice(None))
    torch.testing.assert_close(simulate_ranks(world, one_rank), [expected] * world)


def test_a_rank_whose_function_ignores_its_arguments_joins_the_backward_pass():
    attend = fm.attention(CASE.scale)

    def build(group):
        def own(*arguments):
            state = attend(*arguments)
            return fm.State(*(x.detach() for x in state)) if group.rank() else state

        return fm.dcp(own, group)

    def one_rank(group):
        q, *rest = CASE.inputs(shard=fm.Shard(group.rank(), 2, 32))  # the first holds every key
        return torch.autograd.grad(loss(build(group)(q.requires_grad_(), *rest)), q)

    q, *rest = CASE.inputs()
    expected = torch.autograd.grad(loss(attend(q.requires_grad_(), *rest)), q)
    torch.testing.assert_close(simulate_ranks(2, one_rank), [expected] * 2)


def test_a_gradient_that_dcp_cannot_sum_is_refused():
    factor, attend = torch.ones((), requires_grad=True), fm.attention(CASE.scale)
    with pytest.raises(ValueError, match="where dcp cannot find it"):
        CASE.across_ranks(
            lambda group: fm.dcp(lambda q, *rest: attend(q * factor, *rest), group),
            CASE.values(),
            2,
        )


def with_duals(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.vmap(f)(x[None]),
        lambda f, x: torch.autograd.grad(f(x), x, create_graph=True),
        with_duals,
    ],
)
@both_moves
def test_only_a_first_derivative_in_reverse_mode(move, derivative):
    def one_rank(group):
        q, *rest = CASE.inputs(shard=fm.Shard(group.rank(), 2))
        f = fm.dcp(fm.attention(CASE.scale), group, move=move)
        with pytest.raises(ValueError, match="only a first derivative"):
            derivative(lambda q: loss(f(q, *rest)), q.requires_grad_())

    simulate_ranks(2, one_rank)
