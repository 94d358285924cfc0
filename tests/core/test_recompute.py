"""Backward passes that run attention again: their values, their memory, and changed inputs."""

import gc
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, hessian, vjp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import funcmla as fm
from funcmla.compiler.dry_run import PeakMemory
from funcmla.core import recompute, scoring
from funcmla.core.page_gradients import GradientTotal
from funcmla.core.scoring import Scoring, captured, frozen
from funcmla.testing import Case, Widths, strategies
from properties.test_gradients import SMALL, assert_gradients_equal_the_oracles, loss
from tests.sparse.inputs import sparse_step

F64 = torch.float64
CASE = Case((1, 5, 0, 3), (9, 12, 0, 3), heads=2, widths=Widths(3, 2, 2, 2), page_size=2)
FORMS = {
    "attention": lambda f: f,
    "chunked": lambda f: fm.chunked(f, 8),
    "nested": lambda f: fm.chunked(fm.route(fm.absorb(f), fm.chunked(f, 4), rule=max_one), 8),
}
every_form = pytest.mark.parametrize("form", FORMS)


def max_one(new, length):
    return new == 1


@pytest.fixture
def always(monkeypatch):
    """Recomputes however few the keys. The result calls a function with recomputation off."""
    monkeypatch.setattr(recompute, "FEW_KEYS", 0)
    monkeypatch.setattr(scoring, "MAX_RECOMPUTED_QUERIES", 3)

    def never(f):
        with monkeypatch.context() as patch:
            patch.setattr(recompute, "FEW_KEYS", math.inf)
            return f()

    return never


def tracked(device, dtype=F64):
    """Returns a call's arguments, and those of them that need a gradient."""
    q, cache, batch, weights = CASE.inputs(dtype, device)
    q, cache, weights = tree_map(
        lambda x: x if x is None else x.clone().requires_grad_(), (q, cache, weights)
    )
    return (q, cache, batch, weights), [q, cache.pages, weights.uk, weights.uv]


@given(data=st.data(), dtype=st.sampled_from([F64, torch.bfloat16]), period=st.integers(1, 3))
def test_any_nesting_has_the_oracles_gradients(always, device, data, dtype, period):
    mods = {
        "mask_mod": lambda request, head, q_pos, k_pos: (head + q_pos) % (period + 1) != period,
        "score_mod": fm.soft_cap(3.0),
    }
    case, mods = data.draw(strategies.cases(**SMALL)), data.draw(st.sampled_from([{}, mods]))
    f = data.draw(strategies.nestings(case)).build(fm.attention(case.scale, **mods))
    f = fm.chunked(f, data.draw(strategies.budgets(case, fm.Shard(), 3)))
    assert_gradients_equal_the_oracles(f, case, dtype, device, **mods)


@pytest.mark.parametrize("k", [2, 21])
@every_form
def test_a_selection_has_the_oracles_gradients(always, form, k):
    sparse = sparse_step("torch", "cpu", (1, 5), (50, 40), k=k)
    q, sequences, _ = sparse.values
    leaves, f = [x.requires_grad_() for x in (q, *sequences)], fm.attention(sparse.case.scale)
    found = {"attention": f, "chunked": fm.chunked(f, 32)}.get(form, fm.absorb(f))(*sparse.inputs())
    assert_close(*(torch.autograd.grad(loss(x), leaves) for x in (found, sparse.expected())))


def test_tokens_that_are_not_consecutive_share_a_prefix(always, device):
    case = replace(
        CASE, query_lens=(1, 2, 3), seq_lens=(9, 6, 12), prefixes=(fm.Prefix((0, 2), 6),)
    )
    q, cache, batch, weights = case.inputs(F64, device)
    attend, leaves = fm.attention(case.scale), [x.requires_grad_() for x in (q, cache.pages)]
    states = (f(q, cache, batch, weights) for f in (fm.shared_prefix(attend), attend))
    assert_close(*(torch.autograd.grad(loss(x), leaves) for x in states))


@pytest.mark.parametrize("how", ["rebound", "overwritten"])
@every_form
def test_a_mod_is_differentiated_as_it_was_at_the_call(always, device, form, how):
    arguments, leaves = tracked(device)
    base = torch.tensor([0.3, 0.7], dtype=F64, device=device, requires_grad=True)

    def gradients():
        total, hidden = 0, torch.zeros(12, dtype=torch.bool, device=device)

        def mask(request, head, q_pos, k_pos):
            return ~hidden[k_pos] & (q_pos - k_pos < window)

        def score(s, request, head, q_pos, k_pos):  # it is NaN at hidden keys
            return s * (base * window).exp()[head].to(s.dtype) + (q_pos - k_pos + 1).double().log()

        f = FORMS[form](fm.attention(CASE.scale, mask_mod=mask, score_mod=score))
        for window in (2, 4):
            hidden = hidden if how == "overwritten" else hidden.clone()
            hidden[window + 5] = True
            total = total + loss(f(*arguments))
        return torch.autograd.grad(total, [base, *leaves])

    assert_close(gradients(), always(gradients))


@every_form
def test_a_captured_tensor_alone_gets_its_gradient(always, device, form):
    slopes = torch.ones(2, dtype=F64, device=device, requires_grad=True)
    f = FORMS[form](fm.attention(CASE.scale, score_mod=fm.alibi(slopes)))

    def gradient():
        return torch.autograd.grad(loss(f(*CASE.inputs(F64, device))), slopes)

    assert_close(gradient(), always(gradient))


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 0)
    backward = staticmethod(lambda ctx, d: d / 2)


@pytest.mark.parametrize(
    "mod",
    [
        lambda s, *_: torch.nn.functional.dropout(s),
        lambda s, *_: s + torch.rand_like(s),
        lambda s, *_: s / s.shape[2],
        lambda s, *_: s if s.sum() > 0 else -s,
        lambda s, *_: Halved.apply(s),
        lambda s, *_, kept=[]: kept.append(s) or s,
        lambda s, *_: torch.zeros(1).add_(s),
    ],
)
def test_a_mod_that_a_second_run_might_change_is_not_frozen(mod):
    assert frozen(Scoring(1.0, score_mod=mod), torch.device("cpu"), F64) is None


def test_a_frozen_mod_traces_to_the_same_kernel():
    from funcmla.compiler.mods.tracing import trace

    cpu, table = torch.device("cpu"), torch.ones(4)

    def mod(s, request, head, q_pos, k_pos):
        k_pos -= q_pos
        return torch.where(k_pos < 0, 3 * s, 2 / s) + table[head] * (s + 1).to((s * 2).dtype).abs()

    for given_mod in (mod, fm.alibi(12), fm.soft_cap(5.0)):
        fixed = frozen(Scoring(1.0, score_mod=given_mod), cpu, torch.bfloat16)
        mine, theirs = (trace(x, True, cpu) for x in (fixed.score_mod, given_mod))
        assert mine.result is theirs.result and mine.tensors == captured(fixed)


@pytest.mark.parametrize("spare_pages", [0, 100])
@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_pages_may_be_overwritten_before_the_backward_pass(
    always, device, spare_pages, selects, create_graph
):
    (q, cache, batch, weights), leaves = tracked(device)
    rows = torch.ones(len(q), 5).to(q)
    lists = torch.arange(8, dtype=torch.int32, device=device).expand(len(q), 8)
    f = fm.attention(CASE.scale) if selects else FORMS["nested"](fm.attention(CASE.scale))

    def gradients(overwrite):
        pages = torch.cat([cache.pages, cache.pages.new_zeros(spare_pages, 2, 5)])
        own = fm.Cache(pages, latent_dim=3, rope_dim=2)
        state = f(q, own, fm.select(batch, lists) if selects else batch, weights)
        if overwrite:
            fm.append(own, batch, rows, donate=True)
        state.out.mul_(2)
        found = torch.autograd.grad(loss(state), leaves, create_graph=create_graph)
        return torch.autograd.grad(found[0].square().sum(), leaves) if create_graph else found

    assert_close(gradients(True), always(partial(gradients, False)))


@pytest.mark.parametrize("changed", ["q", "uk", "block_table"])
def test_any_other_change_in_place_raises(always, device, changed):
    (q, cache, batch, weights), _ = tracked(device)
    state = FORMS["chunked"](fm.attention(CASE.scale))(q, cache, batch, weights)
    {"q": q, "uk": weights.uk, "block_table": batch.block_table}[changed].detach().mul_(1)
    with pytest.raises(RuntimeError, match=r"modified.* inplace"):
        loss(state).backward()


@every_form
def test_a_float8_cache_from_inference_mode_and_its_scale(always, device, form):
    q, cache, batch, weights = CASE.inputs(F64, device)
    with torch.inference_mode():
        pages = torch.cat([cache.pages] * 9).to(torch.float8_e4m3fn)
    leaves = [x.requires_grad_() for x in (q, q.new_tensor([0.7]))]
    cache = fm.Cache(pages, latent_dim=3, rope_dim=2, scale=leaves[1])

    def gradients():
        state = FORMS[form](fm.attention(CASE.scale))(q, cache, batch, weights)
        return torch.autograd.grad(loss(state), leaves)

    assert_close(gradients(), always(gradients))


def test_a_gradient_for_float8_pages_is_refused_in_the_forward_pass(always):
    q, cache, *rest = CASE.inputs()
    cache = replace(cache, pages=cache.pages.to(torch.float8_e4m3fn).requires_grad_())
    with pytest.raises(ValueError, match="float8 pages"):
        FORMS["chunked"](fm.attention(CASE.scale))(q, cache, *rest)


def twice(f, q):
    (first,) = torch.autograd.grad(f(q), q, create_graph=True)
    return torch.autograd.grad(first.square().sum(), q)


def under(context, f, q):
    with context:
        return torch.autograd.grad(f(q), q)


def mapped_backward(f, q):
    value = f(q)
    return vmap(lambda d: torch.autograd.grad(value, q, d))(torch.arange(2).to(q))


DERIVATIVES = {
    "vjp": lambda f, q: vjp(f, q)[1](q.new_ones(())),
    "vmap of grad": lambda f, q: vmap(grad(f))(torch.stack([q, 2 * q])),
    "grad of vmap": lambda f, q: grad(lambda x: vmap(f)(x).sum())(torch.stack([q, 2 * q])),
    "grad of grad": lambda f, q: grad(lambda x: grad(f)(x).square().sum())(q),
    "hessian": lambda f, q: hessian(lambda x: f(q * x))(q.new_ones(())),
    "twice": twice,
    "vmap of backward": mapped_backward,
    "batched": lambda f, q: torch.autograd.grad(f(q), q, q.new_ones(2), is_grads_batched=True),
    "checkpoint": lambda f, q: torch.autograd.grad(checkpoint(f, q, use_reentrant=False), q),
    "hooks": lambda f, q: under(torch.autograd.graph.save_on_cpu(), f, q),
}


@pytest.mark.parametrize("how", DERIVATIVES)
@pytest.mark.parametrize("form", ["chunked", "selection"])
def test_every_kind_of_derivative_is_unchanged(always, device, form, how):
    q, cache, batch, weights = CASE.inputs(F64, device)
    lists = torch.arange(8, dtype=torch.int32, device=device).expand(len(q), 8)

    def f(q):
        attend = fm.attention(CASE.scale, score_mod=fm.alibi(q[0, :, 0].sin()))
        own = fm.Cache(cache.pages.nan_to_num() * q[1, 0, 0], latent_dim=3, rope_dim=2)
        if form == "selection":
            return loss(attend(q, own, fm.select(batch, lists), weights)).to(q.dtype)
        return loss(FORMS[form](attend)(q, own, batch, weights)).to(q.dtype)

    derivative = partial(DERIVATIVES[how], f, q.requires_grad_())
    assert_close(tree_leaves(derivative()), tree_leaves(always(derivative)))


@pytest.mark.parametrize("form", ["attention", "chunked"])
def test_autocast_does_not_round_the_second_run(always, device, form):
    q, *rest = replace(CASE, absorbed=True).inputs(torch.float32, device)

    def f(q):
        return loss(FORMS[form](fm.attention(CASE.scale))(q, *rest))

    assert_close(under(torch.autocast(device), f, q.requires_grad_()), (grad(f)(q),))


def test_packed_pages_are_restored(always):
    sparse = sparse_step("torch", "cpu", (1, 3), (90, 40), packed=True)
    q, (_, cache, batch, weights) = sparse.values.q.requires_grad_(), sparse.inputs()
    cache = replace(cache, pages=torch.cat([cache.pages] * 9))
    found = fm.chunked(fm.attention(sparse.case.scale), 32)(q, cache, batch, weights)
    cache.pages.zero_()
    assert_close(*(torch.autograd.grad(loss(x), q) for x in (found, sparse.expected())))


def test_nan_in_an_empty_rows_cotangent_reaches_no_gradient(always, device):
    arguments, leaves = tracked(device)
    f = fm.attention(CASE.scale, mask_mod=lambda request, head, q_pos, k_pos: q_pos % 2 == 0)
    state = FORMS["nested"](f)(*arguments)
    seeds = torch.ones_like(state.out), torch.where(state.lse.isinf(), math.nan, 1.0).to(F64)
    assert_close(*(torch.autograd.grad(x, leaves, seeds) for x in (state, f(*arguments))))


def test_rows_are_summed_wide_and_rounded_once(device):
    pages = torch.zeros(2, 2, 3, dtype=torch.bfloat16, device=device)
    total, slots = GradientTotal(pages), torch.tensor([3, -1], device=device).repeat(512)
    total.add_rows(slots, pages.new_ones(1024, 3))
    assert total.result().flatten(0, 1)[:, 0].tolist() == [0, 0, 0, 512]


def memory(f, tokens, keys, k=None):
    """Returns the bytes held between the two passes, and the peak, besides the arguments."""
    new = partial(torch.empty, device="meta", requires_grad=True)
    q, pages, weights = new(tokens, 8, 16), new(keys // 16, 16, 16), [new(8, 8, 8), new(8, 8, 8)]
    batch = fm.host_batch([tokens], [keys], [range(keys // 16)])
    if k:
        batch = fm.select(batch, torch.empty(tokens, k, dtype=torch.int32, device="meta"))
    gc.disable()
    try:
        with PeakMemory() as seen:
            out = f(q, fm.Cache(pages, latent_dim=8, rope_dim=8), batch, fm.Weights(*weights)).out
            saved = seen.live
            out.sum().backward()
    finally:
        gc.enable()
    return saved, seen.peak


def test_memory_is_linear_in_the_tokens():
    f = fm.attention(1.0, mask_mod=fm.sliding_window(500), score_mod=fm.soft_cap(5.0))
    small, large = (memory(f, n, n) for n in (512, 1024))
    assert all(b <= 2.1 * a for a, b in zip(small, large, strict=True))


def test_a_selection_keeps_neither_rows_nor_scores():
    tokens, k = 512, 256
    assert memory(fm.attention(1.0), tokens, tokens, k)[0] < tokens * k * 24


def test_max_keys_bounds_the_backward_pass():
    f, row_bytes = fm.chunked(fm.attention(1.0), 1024), 16 * 4
    small, large = (memory(f, 64, keys) for keys in (2048, 8192))
    # Only the pages' snapshot, their total and their gradient grow with the context.
    assert large[0] - small[0] <= 1.1 * 6144 * row_bytes
    assert large[1] - small[1] <= 3.1 * 6144 * row_bytes
