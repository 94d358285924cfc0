"""`window_size`, `softcap` and `alibi_slopes`, against FlashAttention's formulas in float64."""

import math

import pytest
import torch

import funcmla as fm
from funcmla.interop import flash_attn, vllm
from funcmla.interop.lse import to_state
from funcmla.testing import TOLERANCES
from tests.interop.drop_ins.calls import (
    HEADS,
    LATENT,
    SCALE,
    WIDTH,
    assert_close,
    decode_call,
    ints,
    starts,
    varlen_call,
)

# Both have a request with no keys, one with no queries, and one with more queries than keys.
PREFILL = (5, 3, 0, 7, 2), (9, 0, 3, 2, 70)
DECODE = (2, 1, 0, 4, 1), (23, 0, 4, 2, 8)
OPTIONS = {
    "left": {"window_size": (2, -1)},
    "right": {"window_size": [-1, 1]},
    "level": {"window_size": (0, 0)},
    "cap": {"softcap": 1.5},
    "slopes": {"alibi_slopes": (HEADS,)},
    "all": {"window_size": (3, 2), "softcap": 1.5, "alibi_slopes": (5, HEADS)},
}
causal_or_not = pytest.mark.parametrize("causal", [False, True])


def options_named(name, device):
    options = dict(OPTIONS[name])
    if "alibi_slopes" in options:
        options["alibi_slopes"] = torch.rand(options["alibi_slopes"]).to(device)
    return options


def exact(requests, causal, empty, window_size=(-1, -1), softcap=0, alibi_slopes=None):
    """The packed out and the LSE, [heads, tokens], from the queries, keys and values by request."""
    outs, lses = [], []
    for request, qkv in enumerate(zip(*requests, strict=True)):
        q, k, v = (
            x.cpu().double().repeat_interleave(qkv[0].shape[1] // x.shape[1], 1) for x in qkv
        )
        scores = torch.einsum("qhd,khd->hqk", q, k) * SCALE
        behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[request]
            scores = scores - slopes.cpu().double()[:, None, None] * behind.abs()
        left, right = (math.inf if side == -1 else side for side in window_size)
        seen = (behind <= left) & (-behind <= (0 if causal else right))
        terms = scores.exp() * seen
        total = terms.sum(-1).masked_fill(~seen.any(-1), 1)
        outs.append(torch.einsum("hqk,khd->qhd", terms / total[..., None], v))
        lses.append(total.log().masked_fill(~seen.any(-1), empty))
    return torch.cat(outs), torch.cat(lses, 1)


def prefill(device):
    call, requests = varlen_call(device, *PREFILL)
    return call | {"softmax_scale": SCALE, "return_softmax_lse": True}, requests


def decode_values(device, query_lens=DECODE[0]):
    sequences = [torch.randn(length, 1, WIDTH) for length in DECODE[1]]
    q = torch.randn(sum(query_lens), HEADS, WIDTH).to(device)
    return q, sequences, (q.split(query_lens), sequences, [k[..., :LATENT] for k in sequences])


def decode(device):
    q, sequences, requests = decode_values(device)
    return decode_call(device, q, DECODE[0], sequences), requests


CALLS = {
    "flash_attn": (flash_attn.flash_attn_varlen_func, prefill, math.inf),
    "vllm": (vllm.flash_attn_varlen_func, prefill, math.inf),
    "decode": (vllm.flash_attn_varlen_func, decode, -math.inf),
}


@pytest.mark.usefixtures("either_backend")
@causal_or_not
@pytest.mark.parametrize(
    ("which", "name"),
    [("vllm", "all"), *[(which, name) for which in ("flash_attn", "decode") for name in OPTIONS]],
)
def test_each_option_has_flash_attentions_meaning(device, which, name, causal):
    function, make, empty = CALLS[which]
    (call, requests), options = make(device), options_named(name, device)
    found = function(**call, **options, causal=causal)
    assert_close(found, exact(requests, causal, empty, **options))


@pytest.mark.usefixtures("either_backend")
@causal_or_not
@pytest.mark.parametrize("query_lens", [DECODE[0], (1, 1, 0, 1, 1)])
def test_context_parallel_ranks_merge_to_the_whole(device, query_lens, causal):
    q, sequences, requests = decode_values(device, query_lens)
    options = options_named("all", device)
    whole = {"cp_world_size": 2, "cp_tot_seqused_k": ints(DECODE[1], device), "causal": causal}
    states = []
    for rank in range(2):
        call = decode_call(device, q, query_lens, [rows[rank::2] for rows in sequences])
        found = vllm.flash_attn_varlen_func(**call, **options, **whole, cp_rank=rank)
        states.append(to_state(*found, heads_first=True))
    out, lse = fm.merge(*states)
    assert_close((out, lse.T), exact(requests, causal, -math.inf, **options))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("which", ["flash_attn", "decode"])
@pytest.mark.parametrize("requests", [0, 5])
def test_tokens_of_no_request_are_empty(device, which, requests):
    function, make, empty = CALLS[which]
    call, options = make(device)[0], options_named("all", device)
    options["alibi_slopes"] = options["alibi_slopes"][:requests]
    call |= {x: torch.cat([call[x], call[x][:2]]) for x in ("q", "q_v") if x in call}
    call |= {x: call[x][: requests + 1] for x in call if x.startswith("cu_seqlens")}
    call |= {x: call[x][:requests] for x in ("seqused_k", "block_table") if x in call}
    out, lse = function(**call, **options)
    assert not out[-2:].any() and (lse[:, -2:] == empty).all()


@causal_or_not
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("which", ["flash_attn", "decode"])
def test_gradients_reach_the_inputs_and_the_slopes(device, which, compiled, causal):
    function, _, empty = CALLS[which]
    query_lens, key_lens = DECODE
    q = torch.randn(sum(query_lens), HEADS, WIDTH, device=device, requires_grad=True)
    pages = torch.randn(5, max(key_lens), 1, WIDTH, device=device, requires_grad=True)
    keys = [page[:length] for page, length in zip(pages, key_lens, strict=True)]
    values, options = [k[..., :LATENT] for k in keys], options_named("all", device)
    inputs = q, pages, options["alibi_slopes"].requires_grad_()
    call = decode_call(device, q, query_lens, [k.detach().cpu() for k in keys])
    if which == "decode":
        call |= {"k": pages[..., LATENT:], "v": pages[..., :LATENT]}
        call["block_table"] = ints([[page] for page in range(5)], device)
    else:
        call = {
            x: call[x] for x in call if x not in ("q_v", "seqused_k", "block_table", "fa_version")
        }
        call |= {"q": q, "k": torch.cat(keys), "v": torch.cat(values)}
        call["cu_seqlens_k"] = starts(key_lens, device)
    torch.compiler.reset()
    run = torch.compile(function, backend="aot_eager") if compiled else function

    def gradients(out, lse):
        loss = out.square().sum() + lse.masked_fill(lse.isinf(), 0).sum()
        return torch.autograd.grad(loss, inputs, retain_graph=True)

    found = gradients(*run(**call, **options, causal=causal))
    expected = gradients(*exact((q.split(query_lens), keys, values), causal, empty, **options))
    assert_close(found, [x.cpu().double() for x in expected])


@causal_or_not
@pytest.mark.parametrize("which", CALLS)
def test_torch_compile_follows_each_calls_own_options(device, which, causal):
    function, make, empty = CALLS[which]
    call, requests = make(device)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=which != "decode", backend="aot_eager")
    for window_size, softcap in ((3, 2), 1.5), ((1, -1), 2.5):
        options = options_named("all", device) | {"window_size": window_size, "softcap": softcap}
        found = compiled(**call, **options, causal=causal)
        assert_close(found, exact(requests, causal, empty, **options))


@pytest.mark.parametrize("which", CALLS)
@pytest.mark.parametrize(
    "off",
    [
        {"window_size": [-1, -1], "softcap": None},
        {"window_size": (None, None), "softcap": -1.0},
        {"window_size": (2**40, -2), "softcap": 0},
    ],
)
def test_options_that_are_off_make_no_mod(device, which, off, monkeypatch):
    function, make, _ = CALLS[which]
    call = make(device)[0]
    expected = function(**call)
    monkeypatch.delattr("funcmla.core.scoring.apply_mod")
    torch.testing.assert_close(function(**call, **off), expected, rtol=0, atol=0)


@pytest.mark.parametrize("which", CALLS)
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("window_size", 8),
        ("window_size", (1, 2, 3)),
        ("window_size", (1.5, 0)),
        ("softcap", math.nan),
        ("softcap", math.inf),
        ("softcap", "30"),
        ("alibi_slopes", [0.5] * HEADS),
        ("alibi_slopes", torch.ones(HEADS + 1)),
        ("alibi_slopes", torch.ones(4, HEADS)),
        ("alibi_slopes", torch.ones(HEADS, dtype=torch.int32)),
        ("alibi_slopes", torch.ones(HEADS, device="meta")),
    ],
)
def test_a_bad_option_is_named(which, option, value):
    function, make, _ = CALLS[which]
    with pytest.raises((ValueError, TypeError), match=option):
        function(**make("cpu")[0], **{option: value})


@pytest.mark.gpu
@causal_or_not
@pytest.mark.parametrize("which", ["flash_attn", "decode"])
def test_a_cuda_graph_replays_the_fastest_kernels_with_new_slopes(which, causal):
    """Capture would fail if the host read anything. These sizes get the Hopper kernels on sm_90."""

    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 2

    function, _, empty = CALLS[which]
    query_lens, key_lens = (3, 1, 4) if which == "decode" else (300, 1, 260), (700, 40, 2)
    call = {"cu_seqlens_q": starts(query_lens, "cuda"), "max_seqlen_q": max(query_lens)}
    if which == "decode":
        q, pages = normal(sum(query_lens), 16, 576), normal(3 * 11, 64, 1, 576)
        keys = [rows[:n] for rows, n in zip(pages.view(3, -1, 1, 576), key_lens, strict=True)]
        requests = q.split(query_lens), keys, [k[..., :512] for k in keys]
        call |= {
            "q": q[..., 512:],
            "q_v": q[..., :512],
            "k": pages[..., 512:],
            "v": pages[..., :512],
        }
        call |= {"block_table": ints(range(33), "cuda").view(3, 11), "fa_version": 3}
        call["seqused_k"] = ints(key_lens, "cuda")
    else:
        q, k, v = normal(sum(query_lens), 16, 192), normal(742, 16, 192), normal(742, 16, 128)
        requests = q.split(query_lens), k.split(key_lens), v.split(key_lens)
        call |= {"q": q, "k": k, "v": v, "cu_seqlens_k": starts(key_lens, "cuda")}
    slopes = torch.zeros(3, 16, device="cuda")
    options = {"window_size": (280, 140), "softcap": 1.5, "alibi_slopes": slopes}
    call |= {"max_seqlen_k": 700, "softmax_scale": SCALE, "return_softmax_lse": True}
    function(**call, **options, causal=causal)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = function(**call, **options, causal=causal)
    slopes.uniform_(0, 0.02)
    graph.replay()
    tolerance = TOLERANCES[torch.bfloat16]
    for mine, theirs in zip(found, exact(requests, causal, empty, **options), strict=True):
        torch.testing.assert_close(mine.cpu().double(), theirs, atol=tolerance, rtol=tolerance)
