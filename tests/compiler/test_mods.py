"""Mods in the kernels: the shipped ones, captured tensors, skipped tiles, and `@triton.jit`."""

import math
import pickle
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

ON_GPU = torch.cuda.is_available()
# The Hopper kernels need these. In the interpreter, float32 shows what bfloat16 would hide.
WIDTHS, DTYPE = (Widths(), torch.bfloat16) if ON_GPU else (Widths(16, 16, 16, 16), torch.float32)
DECODE = Case((3, 0, 1), (700, 9, 150), 3, WIDTHS, page_size=64, absorbed=True)
PREFILL = Case((140, 0, 5), (560, 9, 150), 2, WIDTHS, page_size=64)
both_forms = pytest.mark.parametrize("case", [DECODE, PREFILL], ids=["decode", "prefill"])


@pytest.fixture(
    params=[
        pytest.param("triton", marks=pytest.mark.kernels),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ]
)
def kernels(request):
    return request.param


def assert_right(case, backend, device, reference=None, causal=True, **mods):
    values = case.values(DTYPE, device)
    attend = fm.jit(fm.attention(case.scale, causal=causal, **mods), backend=backend)
    exact = case.expected(values, causal=causal, **(reference or mods))
    assert_equal_states(attend(*case.inputs(values=values)), exact)


def tree_of(parents):
    ancestors = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            ancestors[node] |= ancestors[parent]
    return ancestors


def test_what_the_shipped_mods_compute():
    zero, index = torch.zeros(1, dtype=torch.int64), torch.arange(12)
    q, k = index[:5, None], index[None, :5]
    assert fm.sliding_window(2)(zero, zero, q, k)[2].tolist() == [0, 1, 1, 1, 0]
    assert fm.soft_cap(2)(torch.tensor(3.0), zero, zero, q, k) == pytest.approx(2 * math.tanh(1.5))
    slopes = -fm.alibi(12)(torch.zeros(12), zero, index, zero + 1, zero)
    assert slopes.log2().tolist() == pytest.approx([*range(-1, -9, -1), -0.5, -1.5, -2.5, -3.5])
    given = fm.alibi(torch.tensor([0.5]).bfloat16())
    assert given(torch.ones(1), zero, zero, zero, zero + 1001) == 1 - 500.5
    tree = fm.tree_mask(tree_of([-1, 0, 0]), torch.tensor([2]))
    expected = [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 0, 1]]
    assert tree(zero, zero, q, k)[1:].tolist() == expected


def test_shipped_mods_print_compare_and_pickle():
    def build():
        return fm.attention(0.5, mask_mod=fm.sliding_window(9), score_mod=fm.soft_cap(30))

    assert repr(build()) == "attention(0.5, mask_mod=sliding_window(9), score_mod=soft_cap(30.0))"
    assert pickle.loads(pickle.dumps(build())) == build()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fm.sliding_window(0), "size must be at least 1"),
        (lambda: fm.soft_cap(-1), "cap must be positive"),
        (lambda: fm.alibi(torch.ones(2, 2)), r"slopes must be \[heads\]"),
        (lambda: fm.alibi(0.5), "slopes must be an integer"),
        (lambda: fm.tree_mask(torch.eye(2), torch.tensor([1])), "ancestors has dtype"),
        (lambda: fm.tree_mask(torch.ones(2, 3) > 0, torch.tensor([1])), "ancestors has shape"),
        (lambda: fm.tree_mask(torch.ones(2, 3, 3) > 0, torch.tensor([1])), "each entry of start"),
        (lambda: fm.tree_mask(torch.ones(3, 3) > 0, [1]), "start must be a Tensor"),
    ],
)
def test_bad_arguments_of_shipped_mods(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@both_forms
def test_a_tree_mask_with_a_soft_cap(case, backend, device):
    nodes, generator = max(case.query_lens) // 2 + 2, torch.Generator().manual_seed(0)
    trees = torch.rand(3, nodes, nodes, generator=generator) < 0.5
    start = torch.tensor(case.seq_lens) - nodes
    mask = fm.tree_mask(trees.to(device), start.to(device))
    assert_right(case, backend, device, mask_mod=mask, score_mod=fm.soft_cap(1.5))


@both_forms
@pytest.mark.parametrize("causal", [True, False])
def test_a_sliding_window_with_alibi(case, backend, device, causal):
    mods = {"mask_mod": fm.sliding_window(300), "score_mod": fm.alibi(case.heads)}
    assert_right(case, backend, device, causal=causal, **mods)


@pytest.mark.parametrize("heads", [3, 72] if ON_GPU else [3])
@pytest.mark.parametrize("capped", [False, True])
def test_mods_over_a_float8_cache(kernels, device, heads, capped):
    case, slopes = replace(DECODE, heads=heads), torch.linspace(0, 0.1, heads, device=device)
    values = case.values(DTYPE, device)
    stored = [(rows * 2).to(torch.float8_e4m3fn).to(DTYPE) for rows in values.sequences]
    q, cache, batch, _ = case.inputs(values=values._replace(sequences=stored))
    cache = replace(cache, pages=cache.pages.to(torch.float8_e4m3fn), scale=0.5)
    mods = {
        "mask_mod": lambda r, h, q, k: (q - k < 400) & ((k > 500) | ((k + h + r) % 5 > 0)),
        "score_mod": lambda s, r, h, q, k: torch.where(k % 7 > 0, s - slopes[h] * (q - k), -1e30),
    }
    mods |= {"score_mod": fm.soft_cap(1.5)} if capped else {}
    exact = case.expected(values._replace(sequences=[rows / 2 for rows in stored]), **mods)
    assert_equal_states(fm.mla(case.scale, backend=kernels, **mods)(q, cache, batch), exact)


@both_forms
def test_a_huge_negative_score_hides_like_a_mask(case, kernels, device):
    def mod(s, request, head, q_pos, k_pos):
        lowest = torch.where(k_pos < 64, torch.finfo(torch.float32).min, -1e30)
        return torch.where(q_pos - k_pos < 20, s, torch.where(k_pos % 3 == 0, -math.inf, lowest))

    assert_right(case, kernels, device, {"mask_mod": fm.sliding_window(20)}, score_mod=mod)


@both_forms
@pytest.mark.parametrize("kind", ["shipped", "per request"])
def test_hidden_tiles_are_not_read(case, kernels, device, kind):
    sizes = torch.tensor([100, 1, 100], device=device)
    masks = {"shipped": fm.sliding_window(100), "per request": lambda r, h, q, k: k > q - sizes[r]}
    values = case.values(DTYPE, device)
    exact = case.expected(values, mask_mod=masks[kind])
    values.sequences[0][: case.seq_lens[0] - case.query_lens[0] - 100 - 128] = math.nan
    attend = fm.jit(fm.attention(case.scale, mask_mod=masks[kind]), backend=kernels)
    assert_equal_states(attend(*case.inputs(values=values)), exact)


@pytest.mark.kernels
def test_a_window_neither_gathers_nor_expands_what_it_hides():
    q, pages, kv_b = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in [(2048, 16, 192), (2048, 64, 576), (4096, 512)]
    )
    cache, weights = (
        fm.Cache(pages, latent_dim=512, rope_dim=64),
        fm.Weights.from_kv_b(kv_b, 16, 128),
    )
    batch = fm.host_batch([2048], [131072], torch.arange(2048)[None])

    def gathered(**mods):
        steps = fm.mla(0.1, backend="hopper", **mods).lower(q, cache, batch, weights).steps
        return sum(step.bytes for step in steps if step.name == "gather")

    assert gathered(mask_mod=fm.sliding_window(4096)) < 0.05 * gathered()


@both_forms
def test_captured_tensors_are_read_at_each_call_and_compile_nothing(case, kernels, device):
    from funcmla.kernels import generated
    from funcmla.kernels.runtime import launch

    def mod(request, head, q_pos, k_pos):
        return shown[request, k_pos % 16] & (k_pos + size > q_pos)

    values = case.values(DTYPE, device)
    attend, inputs = fm.mla(case.scale, mask_mod=mod, backend=kernels), case.inputs(values=values)
    attend, counts = attend if case.absorbed else fm.jit(attend.f.expanded, backend=kernels), set()
    size, shown = torch.tensor(30), torch.rand(3, 16, device=device) < 0.5
    for step in range(6 if ON_GPU else 3):
        assert_equal_states(attend(*inputs), case.expected(values, mask_mod=mod))
        counts.add((len(generated._by_name), len(launch._loaded)))
        if step % 2:
            shown = (torch.rand(3, 16 + step // 5, device=device) < 0.5)[:, :16]
        else:
            shown.logical_not_(), size.add_(25)
        if step == 1 and not ON_GPU:
            shown = torch.rand(40, 3).T < 0.5
    assert len(counts) == 1


@both_forms
def test_mods_of_one_name_do_not_share_a_kernel(case, kernels, device):
    import triton
    import triton.language as tl

    def every(n):
        def mod(request, head, q_pos, k_pos):
            return k_pos % n == 0

        return mod

    def halves():
        def mod(request, head, q_pos, k_pos):
            return k_pos % 2 == 0

        return mod

    def thirds():
        def mod(request, head, q_pos, k_pos):
            return k_pos % 3 == 0

        return mod

    case = replace(case, query_lens=(3, 0, 1), seq_lens=(70, 9, 20))
    for n, plain in ((2, halves()), (3, thirds())):
        # The interpreter cannot run a closure.
        plain.__qualname__, written = "mod", every(tl.constexpr(n)) if ON_GPU else plain
        for mod in (every(n), triton.jit(written)):
            assert_right(case, kernels, device, {"mask_mod": plain}, mask_mod=mod)


@pytest.fixture
def halved():
    import triton
    import triton.language as tl

    @triton.jit
    def halved(s, request, head, q_pos, k_pos):
        return tl.where(q_pos - k_pos < 50, s, tl.erf(s / 2))

    return halved


@both_forms
def test_a_score_mod_written_in_triton(case, kernels, device, halved):
    reference = {"score_mod": lambda s, r, h, q, k: torch.where(q - k < 50, s, torch.erf(s / 2))}
    assert_right(case, kernels, device, reference, score_mod=halved)


@pytest.mark.kernels
def test_what_a_triton_mod_cannot_do(device, halved):
    q, *rest = DECODE.inputs(DTYPE, device)
    with pytest.raises(ValueError, match=r"score_mod halved is a @triton\.jit function"):
        fm.mla(1.0, score_mod=halved, backend="torch")(q, *rest)
    with pytest.raises(ValueError, match="only kernels can run"):
        fm.mla(1.0, score_mod=halved)(q.requires_grad_(), *rest)
    with pytest.raises(TypeError, match=r"mask_mod halved must take \(request, head"):
        fm.mla(1.0, mask_mod=halved, backend="triton")(q.detach(), *rest)


def test_a_mask_must_be_boolean(backend, device):
    with pytest.raises(TypeError, match=r"mask_mod must return booleans, got torch\.int64"):
        assert_right(
            DECODE, backend, device, {"score_mod": None}, mask_mod=lambda r, h, q, k: q - k
        )


@both_forms
def test_a_captured_tensors_gradient_is_not_dropped(case, kernels, device):
    slopes = torch.full((case.heads,), 0.01, device=device, requires_grad=True)
    attend, inputs = (
        fm.attention(case.scale, score_mod=fm.alibi(slopes)),
        case.inputs(DTYPE, device),
    )
    with pytest.raises(ValueError, match=r'needs a gradient; use backend="torch"'):
        fm.jit(attend, backend=kernels)(*inputs)
    found, exact = (
        torch.autograd.grad(f(*inputs).lse.sum(), slopes)[0]
        for f in (fm.jit(fm.chunked(attend, 256)), attend)
    )
    torch.testing.assert_close(found, exact, rtol=2e-2 if ON_GPU else 1e-5, atol=0)


@pytest.mark.gpu
def test_a_captured_tensor_on_another_device_is_refused():
    with pytest.raises(ValueError, match="score_mod captures a tensor on cpu, but q is on cuda"):
        fm.mla(1.0, score_mod=fm.alibi(torch.ones(3)))(*DECODE.inputs(DTYPE, "cuda"))


@pytest.mark.gpu
def test_a_graph_replays_with_other_trees_and_lengths(kernels):
    case = replace(DECODE, query_lens=(3, 3, 3))
    values = case.values(DTYPE, "cuda")
    q, cache, batch, _ = case.inputs(values=values, on_device=True)
    lengths = batch._lengths.seq_lens
    trees, start = tree_of([-1, 0, 1]).repeat(3, 1, 1).cuda(), lengths.long() - 3
    mods = {"mask_mod": fm.tree_mask(trees, start), "score_mod": fm.soft_cap(1.5)}
    attend = fm.mla(case.scale, backend=kernels, **mods)
    attend(q, cache, batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        state = attend(q, cache, batch)
    trees.copy_(tree_of([-1, 0, 0])), lengths.sub_(5), start.sub_(5)
    graph.replay()
    shorter = values._replace(sequences=[rows[:-5] for rows in values.sequences])
    assert_equal_states(state, case.expected(shorter, **mods))


@pytest.mark.hopper
def test_a_mod_that_gluon_refuses_leaves_other_calls_on_hopper(monkeypatch):
    import triton
    import triton.language as tl

    from funcmla.compiler import dispatch

    @triton.jit
    def mod(s, request, head, q_pos, k_pos):
        return s + tl.full(s.shape, 1.0, tl.float32)

    monkeypatch.setattr(dispatch, "given_up", set())
    with pytest.warns(RuntimeWarning, match="this call's mods"):
        assert_right(DECODE, "auto", "cuda", {"score_mod": lambda s, *_: s + 1}, score_mod=mod)
    assert "hopper.paged_decode" in fm.mla(1.0).lower(*DECODE.inputs(DTYPE, "cuda")).kernels


def test_a_mod_is_asked_only_about_its_own_requests_positions():
    case, bias = Case((1, 3), (4, 90), 2, Widths(8, 8, 8, 8)), torch.randn(94)
    first = torch.tensor([90, 0])
    mods = {"score_mod": lambda s, request, head, q_pos, k_pos: s + bias[first[request] + q_pos]}
    values = case.values()
    state = fm.attention(case.scale, **mods)(*case.inputs(values=values, on_device=True))
    assert_equal_states(state, case.expected(values, **mods))


def test_a_mods_infinite_slope_at_a_hidden_key_spoils_no_gradient():
    q, *rest = Case((5,), (9,), 2, Widths(8, 8, 8, 8)).inputs()
    attend = fm.attention(1.0, score_mod=lambda s, r, h, q, k: s / (1 + q - k))
    assert torch.func.grad(lambda q: attend(q, *rest).out.sum())(q).isfinite().all()


@pytest.mark.kernels
def test_soft_caps_that_differ_in_the_last_factor_alone(device):
    for cap in (1.0, 2.0):
        assert_right(DECODE, "triton", device, score_mod=lambda s, *_, cap=cap: s.tanh() * cap)


@both_forms
@pytest.mark.parametrize(
    ("index", "reached"),
    [(0, "request reaches 2"), (1, "head reaches"), (3, "k_pos reaches"), (4, "index reaches -2")],
)
def test_a_captured_tensor_that_is_plainly_too_short(case, kernels, device, index, reached):
    short, inputs = torch.zeros(1, 1, device=device), case.inputs(DTYPE, device)
    attend = fm.mla(1.0, score_mod=lambda s, *x: short[(*x, -2)[index], x[0] * 0], backend=kernels)
    with pytest.raises(ValueError, match=rf"score_mod indexes axis 0 .*\[1, 1\].*{reached}"):
        attend(*inputs)


@pytest.mark.kernels
def test_flex_attentions_combinators_compile(device):
    from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

    sinks = or_masks(fm.sliding_window(70), lambda request, head, q_pos, k_pos: k_pos < 4)
    assert_right(DECODE, "triton", device, mask_mod=and_masks(noop_mask, sinks))


@pytest.mark.parametrize("how", ["stencil", "too large", "device_batch", "clear run"])
def test_a_mask_that_is_a_table_of_every_query_and_key(kernels, device, how, monkeypatch):
    from funcmla.kernels.portable import mask_bits

    if how == "too large":
        monkeypatch.setattr(mask_bits, "MOST_MASK_BYTES", 0)
    case, generator = replace(PREFILL, seq_lens=(1100, 9, 512)), torch.Generator().manual_seed(0)
    table = (torch.rand(3, 1100, 1100, generator=generator) < 0.3).to(device)

    def mod(request, head, q_pos, k_pos):
        if how != "clear run":
            return table[request, q_pos, k_pos]
        return (k_pos > 37) & (table[request, q_pos, k_pos] | ((k_pos > 150) & (k_pos < 900)))

    values = case.values(DTYPE, device)
    inputs = case.inputs(values=values, on_device=how == "device_batch")
    attend = fm.jit(fm.attention(case.scale, mask_mod=mod), backend=kernels)
    assert ("portable.draw_stencil" in attend.lower(*inputs).kernels) == (how != "too large")
    assert_equal_states(attend(*inputs), case.expected(values, mask_mod=mod))
