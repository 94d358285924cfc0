"""Derivatives against finite differences, at the edges, and where they must be refused."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.interop import flash_attn, flash_mla, vllm
from funcmla.testing import Case, Widths

F64, F8 = torch.float64, torch.float8_e4m3fn
CASE = Case((1, 3, 0, 1, 2), (5, 6, 0, 3, 2), heads=2, widths=Widths(3, 2, 2, 2), page_size=2)


def compositions(**mods):
    attend = fm.attention(CASE.scale, **mods)
    return {
        "attention": attend,
        "absorb": fm.absorb(attend),
        "chunked": fm.chunked(attend, 4),
        # The two sides' requests alternate.
        "route": fm.route(fm.absorb(attend), fm.chunked(attend, 4), rule=lambda new, _: new == 1),
        "mla": fm.mla(CASE.scale, max_keys=4, **mods),
        "mla in torch": fm.mla(CASE.scale, max_keys=4, backend="torch", **mods),
    }


EVERY = compositions()
ATTEND, ROUTED = EVERY["attention"], EVERY["route"]
every_composition = pytest.mark.parametrize("name", EVERY)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def cache_of(pages, scale=None):
    return fm.Cache(pages, latent_dim=3, rope_dim=2, scale=scale)


def rows_for(q):
    return torch.randn(len(q), 5).to(q)


def leaves(*tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]


def finite(state):
    return state[0], state[1].masked_fill(state[1].isinf(), 0)


def loss(state):
    return sum(part.sin().sum() for part in finite(state))


def gradcheck(f, *tensors):
    """Both modes, with each output apart, along random directions."""
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(f, leaves(*tensors), check_forward_ad=True, **options)


def ints(device, *numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


@every_composition
def test_gradcheck_of_out_and_lse_in_every_argument(name, device):
    q, cache, batch, weights = CASE.inputs(F64, device)

    def layer(content, rope, pages, rows, uk, uv):
        cache = fm.append(cache_of(pages), batch, (rows[:, :3], rows[:, 3:]), donate=False)
        return EVERY[name]((content, rope), cache, batch, fm.Weights(uk, uv))

    gradcheck(layer, *q.split(2, -1), cache.pages, rows_for(q), weights.uk, weights.uv)


def test_gradcheck_of_tensors_that_mods_capture(device):
    q, *rest = CASE.inputs(F64, device)

    def attend(q, slopes):
        f = fm.mla(
            CASE.scale,
            mask_mod=lambda request, head, q_pos, k_pos: q_pos % 3 != 1,
            score_mod=lambda s, request, head, q_pos, k_pos: s.tanh() + slopes[head] * k_pos,
            max_keys=4,
            backend="torch",
        )
        return finite(f(q, *rest))

    gradcheck(attend, q, torch.randn(2).to(q))


def test_gradcheck_of_gather_and_varlen_attention(device):
    q, cache, *_ = CASE.inputs(F64, device)
    for on_device in (False, True):
        batch = CASE.inputs(F64, device, on_device=on_device).batch
        gradcheck(lambda pages, batch=batch: fm.gather(cache_of(pages), batch).rows, cache.pages)
    # The first request has no keys, the third has fewer keys than queries, and a token is padding.
    starts = ints(device, 0, 2, 2, 6), ints(device, 0, 0, 2, 5)

    def attend(*qkv):
        return finite(fm.varlen_attention(*qkv, *starts, max_query_len=4, scale=0.5, causal=True))

    qkv = q, torch.randn(6, 1, 4).to(q), torch.randn(6, 1, 3).to(q)
    gradcheck(attend, *qkv)
    assert_close(vmap(attend)(*(x[None] for x in qkv)), [x[None] for x in attend(*qkv)])


@pytest.mark.parametrize("out, lse", [(0, -math.inf), (math.nan, -math.inf), (0, math.inf)])
def test_an_empty_state_gets_no_gradient_and_changes_none(device, out, lse):
    outs, lses = (torch.randn(3, 4, 2, *tail, dtype=F64, device=device) for tail in ((5,), ()))
    # The last state is empty throughout, and the first token is empty in every state.
    outs[2], lses[2], outs[:, 0], lses[:, 0] = out, lse, out, lse

    def merged(outs, lses):
        return fm.merge(*map(fm.State, outs, lses))

    def masked_too_late(outs, lses):
        """Hands NaN back to the empty rows' `lse`, as zero times infinity."""
        out, lse = merged(outs, lses)
        return out.square().sum() + torch.where(lse.isfinite(), lse.square(), 0).sum()

    gradcheck(lambda *states: finite(merged(*states)), outs, lses)
    gradient = grad(masked_too_late, (0, 1))
    expected = torch.zeros_like(outs), torch.zeros_like(lses)
    expected[0][:2, 1:], expected[1][:2, 1:] = gradient(outs[:2, 1:], lses[:2, 1:])
    assert_close(gradient(outs, lses), expected)
    assert_close(vmap(gradient)(outs[None], lses[None]), [x[None] for x in expected])


def test_jacobians_and_second_derivatives(device):
    q, cache, batch, weights = CASE.inputs(F64, device)
    attend, routed = (lambda q, c, w, f=f: f(q, c, batch, w) for f in (ATTEND, ROUTED))
    expected = tree_leaves(jacrev(attend, (0, 1, 2))(q, cache, weights))
    for jacobian in (jacrev, jacfwd):
        assert_close(tree_leaves(jacobian(routed, (0, 1, 2))(q, cache, weights)), expected)
    assert_close(*(hessian(lambda q, f=f: loss(f(q, cache, weights)))(q) for f in (routed, attend)))

    def layer(q, rows, uk, uv):
        return routed(q, fm.append(cache, batch, rows, donate=False), fm.Weights(uk, uv))

    arguments = leaves(q, rows_for(q), weights.uk, weights.uv)
    assert torch.autograd.gradgradcheck(layer, arguments, fast_mode=True, nondet_tol=1e-12)


def test_many_chunks_round_a_bfloat16_gradient_no_worse_than_one(device):
    case = Case((4,), (256,), heads=2, widths=Widths(16, 8, 8, 8), page_size=2)
    q, cache, batch, weights = case.inputs(torch.bfloat16, device)
    attend = fm.attention(case.scale)

    def gradients(f, dtype):
        arguments = tree_map(lambda x: x.detach().to(dtype).requires_grad_(), (q, cache, weights))
        state = f(*arguments[:2], batch, arguments[2])
        return torch.autograd.grad(loss(state), tree_leaves(arguments))

    found = gradients(fm.chunked(attend, 2), torch.bfloat16)
    for mine, exact in zip(found, gradients(attend, F64), strict=True):
        # Summed in bfloat16, 128 chunks' gradients would err by over 2**-7.
        assert (mine - exact).norm() < 2**-8 * exact.norm()


@every_composition
@pytest.mark.parametrize("lengths", [((), ()), ((0, 0), (0, 5))])
def test_a_batch_without_tokens_has_gradients_of_zero(name, lengths, device):
    q, cache, full, weights = CASE.inputs(F64, device)
    batch = fm.host_batch(*lengths, full.block_table[: len(lengths[0])])
    q, pages, uk, uv = arguments = leaves(q[:0], cache.pages, weights.uk, weights.uv)
    state = EVERY[name](q, cache_of(pages), batch, fm.Weights(uk, uv))
    assert not any(x.any() for x in torch.autograd.grad(loss(state), arguments))


@pytest.mark.parametrize("name", ["attention", "absorb"])
def test_nan_in_padding_reaches_no_gradient(name, device):
    q, cache, batch, weights = CASE.inputs(F64, device)
    rows = rows_for(q)

    def gradients(batch, q, rows):
        def layer(q, rows, cache, weights):
            return loss(EVERY[name](q, fm.append(cache, batch, rows, donate=False), batch, weights))

        return tree_leaves(grad(layer, (0, 1, 2, 3))(q, rows, cache, weights))

    def padded(x, value):
        """One more query before the last request's position 0, and one after the last request."""
        fill = torch.full_like(x[:1], value)
        return torch.cat([x[:5], fill, x[5:], fill])

    lengths = ints(device, 0, 1, 4, 4, 5, 8), ints(device, *CASE.seq_lens)
    with_padding = fm.device_batch(*lengths, batch.block_table, tokens=9, max_query_len=4)
    expected = gradients(batch, q, rows)
    expected[:2] = [padded(x, 0) for x in expected[:2]]
    assert_close(gradients(with_padding, padded(q, math.nan), padded(rows, math.nan)), expected)


@pytest.mark.parametrize("donate", [False, True])
def test_gradcheck_of_append_where_slots_are_missing_or_shared(device, donate):
    # Odd positions are another rank's, and both requests write position 2 to the same slot.
    batch = fm.host_batch([3, 2], [3, 4], [[1], [1]], shard=fm.Shard(0, 2))

    def appended(pages, rows):
        return fm.append(cache_of(pages.clone()), batch, rows, donate=donate).pages

    pages = torch.randn(2, 2, 5, dtype=F64, device=device)
    rows = torch.randn(5, 5).to(pages)
    assert torch.autograd.gradcheck(appended, leaves(pages, rows), check_forward_ad=True)


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_vmap_over_lengths_and_tables_needs_a_device_batch():
    q, cache, batch, weights = CASE.inputs(F64)
    rows, tables = rows_for(q), torch.stack([batch.block_table] * 2)

    def layer(batch):
        return ROUTED(q, fm.append(cache, batch, rows, donate=False), batch, weights)

    build = partial(fm.device_batch, block_table=batch.block_table, tokens=7, max_query_len=3)
    batches = [
        build(ints("cpu", 0, 1, 4, 4, 5, 7), ints("cpu", *CASE.seq_lens)),
        build(ints("cpu", 0, 2, 2, 2, 5, 6), ints("cpu", 4, 6, 0, 3, 1)),
    ]
    stack = partial(tree_map, lambda *x: torch.stack(x))
    assert_close(vmap(layer)(stack(*batches)), stack(*map(layer, batches)))
    with pytest.raises(ValueError, match="use device_batch"):
        vmap(lambda table: layer(fm.host_batch(CASE.query_lens, CASE.seq_lens, table)))(tables)


@pytest.mark.parametrize("built_inside", [False, True])
@pytest.mark.parametrize("mode", [torch.inference_mode, grad, vmap])
def test_a_batch_outlives_the_mode_of_its_first_use(backend, device, mode, built_inside):
    q, cache, reference, weights = CASE.inputs(device=device)
    build = partial(fm.host_batch, CASE.query_lens, CASE.seq_lens, reference.block_table.tolist())
    batches = [] if built_inside else [build()]

    def first_use(queries):
        batches.append(build())
        return loss(ROUTED(queries.reshape(q.shape), cache, batches[0], weights))

    mode(first_use)(q[None])
    (q,) = leaves(q)
    found, expected = (ROUTED(q, cache, batch, weights) for batch in (batches[0], reference))
    assert_close(*(torch.autograd.grad(loss(state), q) for state in (found, expected)))
    # A kernel takes the address of the table and of what was memoised, which a wrapper lacks.
    rows = fm.gather(cache, batches[0], backend=backend).rows
    assert_close(rows, fm.gather(cache, reference, backend="torch").rows)


def test_a_float8_caches_scale_has_a_gradient_and_vmap_maps_over_the_cache(device):
    q, cache, batch, weights = CASE.inputs(F64, device)
    pages, scale, rows = cache.pages.to(F8), q.new_tensor([0.7]), rows_for(q)

    def layer(pages, scale, rows):
        cache = fm.append(cache_of(pages, scale), batch, rows, donate=False)
        return ROUTED(q, cache, batch, weights)

    gradcheck(lambda scale: layer(pages, scale, rows), scale)
    first, second = (pages, scale, rows), ((cache.pages / 2).to(F8), scale * 2, rows + 1)
    gradient = grad(lambda *arguments: loss(layer(*arguments)), 1)
    for axes in [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)]:
        triples = list(zip(first, second, axes, strict=True))
        other = [a if axis is None else b for a, b, axis in triples]
        both = [a if axis is None else torch.stack([a, b]) for a, b, axis in triples]
        assert_close(vmap(gradient, axes)(*both), torch.stack([gradient(*first), gradient(*other)]))


def with_duals(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


DERIVATIVES = {
    "backward": lambda f, x: torch.autograd.grad(f(*(x := leaves(x))), x)[0],
    "duals": with_duals,
    "grad": lambda f, x: grad(f)(x),
    "jvp": lambda f, x: jvp(f, (x,), (x,))[1],
    "grad of vmap": lambda f, x: grad(lambda x: vmap(f)(x).sum())(x[None]),
}


def refusals():
    """name: (a function, its argument, what the error says)"""
    q, cache, batch, weights = CASE.inputs()
    float8, rows, one = cache_of(cache.pages.to(F8)), rows_for(q), torch.ones(1)
    out, lse = ATTEND(q, cache, batch, weights)

    def vllm_store(rows):
        where = float8.pages.clone(), torch.arange(len(rows))
        vllm.concat_and_cache_mla(rows[:, :3], rows[:, 3:], *where, "fp8", one)

    def vllm_merge(out):
        vllm.merge_attn_states(out.detach().to(F8), out, lse.T, out, lse.T, output_scale=one)

    def attend_in_kernels(uv):
        return fm.mla(1, backend="triton")(q, cache, batch, replace(weights, uv=uv))

    def append_in_kernels(rows):
        return fm.append(cache, batch, rows, donate=False, backend="triton")

    return {
        "a kernel's attention": (attend_in_kernels, weights.uv, 'use backend="torch"'),
        "a kernel's append": (append_in_kernels, rows, 'use backend="torch"'),
        "float8 rows": (partial(fm.append, float8, batch, donate=False), rows, "float8 cache"),
        "float8 pages": (lambda p: fm.gather(cache_of(p), batch), float8.pages, "float8 pages"),
        "vLLM's float8 store": (vllm_store, rows, "float8 cannot keep"),
        "vLLM's float8 merge": (vllm_merge, out, "float8 output"),
    }


REFUSALS = refusals()


@pytest.mark.parametrize(
    "name, how",
    [
        (name, how)
        for name in REFUSALS
        for how in DERIVATIVES
        if not ("kernel" in name and how == "backward")
    ],
)
def test_what_cannot_differentiate_raises(name, how):
    f, x, message = REFUSALS[name]
    with pytest.raises(ValueError, match=message):
        DERIVATIVES[how](f, x)


def test_an_outer_derivative_is_refused_through_an_inner_one():
    store, rows, message = REFUSALS["float8 rows"]

    def inner(rows):
        return grad(lambda x: x * store(rows).pages.float().sum())(torch.tensor(1.0))

    for how in ("grad", "jvp"):
        with pytest.raises(ValueError, match=message):
            DERIVATIVES[how](inner, rows)
    with torch.no_grad():
        assert_close(store(*leaves(rows)).pages.float(), store(rows).pages.float(), equal_nan=True)


def test_a_donation_that_cannot_be_followed_raises_and_writes_nothing():
    q, cache, batch, _ = CASE.inputs()
    before, rows = cache.pages.clone(), rows_for(q)

    def donate(rows, cache=cache):
        return fm.append(cache, batch, rows, donate=True).pages.sum()

    for attempt in (
        lambda: grad(donate)(rows),
        lambda: vmap(donate)(rows[None]),
        lambda: donate(rows, cache_of(cache.pages.detach().requires_grad_())),
    ):
        with pytest.raises(ValueError, match="use donate=False"):
            attempt()
        assert_close(cache.pages, before, equal_nan=True)


@pytest.mark.parametrize("how", ["duals", "grad"])
def test_a_derivative_inside_torch_compile_is_not_zero(how):
    q, *rest = CASE.inputs()

    def derivative(q):
        return DERIVATIVES[how](lambda q: ROUTED(q, *rest).out.square().sum(), q)

    torch.compiler.reset()
    assert_close(torch.compile(derivative, backend="aot_eager")(q), derivative(q))


def test_torch_compile_refuses_to_drop_a_captured_tensors_gradient():
    arguments, (slopes,) = CASE.inputs(), leaves(torch.ones(2))
    mla = fm.mla(1, score_mod=lambda s, request, head, q_pos, k_pos: s * slopes[head])
    compiled = torch.compile(lambda: mla(*arguments), backend="aot_eager", fullgraph=True)
    # The first call of a compiled graph and the later ones are dispatched differently.
    for _ in range(2):
        with pytest.raises(ValueError, match="captures a tensor that requires a gradient"):
            compiled()
    with torch.no_grad():
        assert_close(compiled(), mla(*arguments))
    outside = torch.compiler.disable(lambda: mla(*arguments))
    compiled = torch.compile(lambda: outside().out.sum(), backend="aot_eager")
    assert_close(*(torch.autograd.grad(x, slopes) for x in (compiled(), outside().out.sum())))


@pytest.mark.parametrize("causal", [True, False])
def test_gradcheck_of_the_attention_drop_ins(device, causal):
    pages, q = (torch.randn(*shape, 5, dtype=F64, device=device) for shape in ((3, 2, 1), (4, 2)))
    table, lengths = ints(device, [2, 0], [1, 1]), ints(device, 3, 1)
    starts, options = ints(device, 0, 2, 3), {"causal": causal, "return_softmax_lse": True}

    def flash_mla_decode(q, pages):
        arguments = q.view(2, 2, 2, 5), pages, table, lengths, 3, None
        return finite(flash_mla.flash_mla_with_kvcache(*arguments, causal=causal))

    def vllm_decode(q, pages):
        q = torch.cat([q[:3], torch.full_like(q[3:], math.nan)])
        paged = {"q_v": q[..., :3], "block_table": table, "seqused_k": lengths}
        arguments = q[..., 3:], pages[..., 3:], pages[..., :3], 2, starts, 3
        return finite(vllm.flash_attn_varlen_func(*arguments, **paged, **options))

    def prefill(q, pages):
        arguments = q, pages[:, 0], pages[:, 1, :, :3], starts, starts, 2, 2
        return finite(flash_attn.flash_attn_varlen_func(*arguments, **options))

    for f in (flash_mla_decode, vllm_decode, prefill):
        gradcheck(f, q, pages)


def test_gradcheck_of_the_drop_ins_that_write_in_place(device):
    table, starts, owners = ints(device, [1, 0]), ints(device, 0, 3), ints(device, 0, 0, 0)

    def store_read_and_merge(rows, pages, lse):
        pages, read, merged = pages.clone(), torch.empty_like(rows), torch.empty_like(rows[:, None])
        slots, one = torch.tensor([2, -1, 0], device=device), torch.ones(1, device=device)
        vllm.concat_and_cache_mla(rows[:, :3], rows[:, 3:], pages, slots, "auto", one)
        vllm.gather_and_maybe_dequant_cache(pages, read, table, starts, owners, 3, "auto", one)
        vllm.merge_attn_states(merged, read[:, None], lse[:1], rows[:, None].cos(), lse[1:])
        return merged

    shapes = (3, 5), (2, 2, 5), (2, 3)
    gradcheck(store_read_and_merge, *(torch.randn(s, dtype=F64, device=device) for s in shapes))
