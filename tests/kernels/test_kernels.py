"""The kernels on every model's widths, on odd layouts, and against the torch backend."""

import math
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import MODELS, Case, Widths, assert_equal_states

pytestmark = pytest.mark.kernels
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SMALL = Case((1, 0, 9, 3), (70, 5, 9, 140), heads=3, widths=Widths(24, 8, 8, 12), page_size=4)


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def kernels(request):
    return request.param


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("absorbed", [True, False], ids=["absorbed", "expanded"])
def test_every_models_widths(kernels, device, model, absorbed):
    case = Case((1, 2, 40), (200, 65, 170), 3, MODELS[model], page_size=64, absorbed=absorbed)
    values = case.values(BF16, device)
    state = fm.jit(fm.attention(case.scale), backend=kernels)(*case.inputs(values=values))
    assert_equal_states(state, case.expected(values))


@pytest.mark.parametrize("model", ["deepseek", "glm-4.7-flash", "smollm2", "gpt2"])
@pytest.mark.parametrize("absorbed", [True, False], ids=["absorbed", "expanded"])
def test_float32_is_not_rounded_to_fewer_bits(device, model, absorbed):
    case = Case((1, 40), (200, 170), 3, MODELS[model], page_size=64, absorbed=absorbed)
    values = case.values(F32, device)
    state = fm.jit(fm.attention(case.scale), backend="triton")(*case.inputs(values=values))
    assert_equal_states(state, case.expected(values))


@pytest.mark.parametrize("absorbed", [True, False], ids=["absorbed", "expanded"])
@pytest.mark.parametrize("world, interleave", [(2, 1), (3, 64)])
def test_shards_give_partial_states_that_merge_to_the_whole(
    kernels, device, absorbed, world, interleave
):
    case = Case((1, 4, 70), (1, 300, 200), 3, page_size=64, absorbed=absorbed)
    values = case.values(BF16, device)
    attend = fm.jit(fm.chunked(fm.attention(case.scale), 384), backend=kernels)
    shards = [fm.Shard(rank, world, interleave) for rank in range(world)]
    states = [attend(*case.inputs(shard=shard, values=values)) for shard in shards]
    assert_equal_states(fm.merge(*states, backend=kernels), case.expected(values))


@pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
@pytest.mark.parametrize("shard", [fm.Shard(), fm.Shard(1, 3, 2)], ids=str)
@pytest.mark.parametrize("stored", [F32, torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_append_and_gather_give_the_torch_backends_bits(device, on_device, shard, stored):
    _, cache, batch, _ = SMALL.inputs(F32, device, shard, on_device=on_device)
    scale = None if stored == F32 else torch.tensor(0.75, device=device)
    cache = replace(cache, pages=cache.pages.cpu().to(stored).to(device), scale=scale)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(13, 32, generator=generator) * torch.logspace(-4, 3, 32)
    results = []
    for backend in ("torch", "triton"):
        written = fm.append(cache, batch, rows.to(device), donate=False, backend=backend)
        results.append(
            [written.pages.view(torch.uint8), *fm.gather(written, batch, backend=backend)]
        )
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_merge_ignores_what_empty_states_hold(device, count):
    out, lse = (
        torch.randn(count, 5, 3, 20, device=device).half(),
        torch.randn(count, 5, 3, device=device),
    )
    out[0, :2], lse[0, 0], lse[0, 1], lse[:, 4] = math.nan, -math.inf, math.inf, -math.inf
    states = list(map(fm.State, out, lse))
    merged = fm.merge(*states, backend="triton")
    assert_equal_states(merged, fm.merge(*states, backend="torch"))
    assert not merged.out[4].any() and merged.lse[4].isneginf().all()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("width, value, groups", [(192, 128, 4), (64, 64, 2), (20, 7, 1)])
def test_varlen_attention_aligns_bottom_right(backend, device, causal, width, value, groups):
    query_start, key_start = [0, 150, 150, 151, 160, 163], [0, 150, 170, 400, 404, 404]
    q, k, v = (
        torch.randn(shape).to(device, F16)
        for shape in [(165, 4, width), (410, groups, width), (410, groups, value)]
    )
    q[163:], k[404:], v[404:], k[150:170], v[150:170] = [math.nan] * 5
    starts = [torch.tensor(s, dtype=torch.int32, device=device) for s in (query_start, key_start)]
    options = {"max_query_len": 150, "scale": width**-0.5, "causal": causal, "backend": backend}
    state = fm.varlen_attention(q, k, v, *starts, **options)

    out, lse = torch.zeros(165, 4, value).double(), torch.full((165, 4), -math.inf).double()
    for i in range(5):
        tokens, held = slice(*query_start[i : i + 2]), slice(*key_start[i : i + 2])
        keys, values = (x[held].double().cpu().repeat_interleave(4 // groups, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[tokens].double().cpu(), keys) * width**-0.5
        if causal:
            seen = torch.ones(scores.shape[1:]).tril(scores.shape[2] - scores.shape[1]).bool()
            scores = scores.masked_fill(~seen, -math.inf)
        out[tokens] = torch.einsum("hqk,khv->qhv", scores.softmax(-1).nan_to_num(), values)
        lse[tokens] = scores.logsumexp(-1).T
    assert_equal_states(state, (out, lse))


@pytest.mark.parametrize("cores", [2, 5, 12, 40])
def test_decode_is_right_however_many_cores_share_the_keys(monkeypatch, device, cores):
    from funcmla.compiler import backends

    ops = backends.choose("triton", torch.empty(0, device=device))
    monkeypatch.setattr(ops, "target", ops.target._replace(cores=cores))
    for seq_lens in [(2600,), (700, 20, 640), (130, 131)]:
        case = Case((1,) * len(seq_lens), seq_lens, 3, Widths(40, 8, 0, 1), 16, absorbed=True)
        values = case.values(F32, device)
        state = fm.jit(fm.attention(case.scale), backend="triton")(*case.inputs(values=values))
        assert_equal_states(state, case.expected(values))


@pytest.mark.parametrize(
    "widths", [(32, 16, 16, 16), (48, 16, 32, 48), (80, 0, 16, 32), (24, 8, 8, 12)], ids=str
)
def test_narrow_16_bit_rows_aligned_or_not(kernels, device, widths):
    case = Case((1, 150), (200, 300), 2, Widths(*widths), page_size=16)
    values, attend = case.values(F16, device), fm.attention(case.scale)
    routed = fm.jit(
        fm.route(fm.absorb(attend), attend, rule=lambda new, _: new == 1), backend=kernels
    )
    assert_equal_states(routed(*case.inputs(values=values)), case.expected(values))


@pytest.mark.parametrize("adjacent", [True, False])
def test_a_large_expansion_takes_a_product_for_each_head(adjacent, kernels, device, monkeypatch):
    monkeypatch.setattr("funcmla.compiler.expansion.BATCHED_FROM", 0)
    case = Case((5, 20), (70, 40), heads=3, page_size=64)
    values = case.values(torch.bfloat16, device)
    q, cache, batch, weights = case.inputs(values=values)
    weights = weights if adjacent else fm.Weights(weights.uk.clone(), weights.uv.clone())
    state = fm.jit(fm.attention(case.scale), backend=kernels)(q, cache, batch, weights)
    assert_equal_states(state, case.expected(values))
