"""The drop-ins against float64 references, called as engines call the originals."""

import itertools
import math
import subprocess
import sys

import pytest
import torch

import funcmla as fm
from funcmla.compiler import backends
from funcmla.interop import flash_attn, flash_mla, vllm
from funcmla.interop._vllm_cache import float8_of
from funcmla.interop.lse import to_state
from funcmla.testing import TOLERANCES

LATENT, ROPE, HEADS, PAGE, SCALE = 32, 16, 4, 5, 0.2
WIDTH = LATENT + ROPE


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels(device, monkeypatch):
    """The drop-ins take no backend, so on the CPU "auto" is pointed at Triton's interpreter."""
    if device == "cpu":
        chosen = backends._for_device
        monkeypatch.setattr(backends, "_for_device", lambda _, where: chosen("triton", where))


@pytest.fixture(params=["auto", pytest.param("interpreted", marks=pytest.mark.kernels)])
def either_backend(request, device):
    if request.param == "interpreted":
        if device != "cpu":
            pytest.skip('"auto" already runs the kernels')
        request.getfixturevalue("kernels")


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(lengths, device):
    return ints([0, *itertools.accumulate(lengths)], device)


def exact(q, k, v, scale, causal, empty):
    """One request's out, [queries, heads, value], and LSE, [heads, queries]."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if causal:
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    out, lse = (
        torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v),
        scores.logsumexp(-1),
    )
    return out, lse.masked_fill(lse.isinf(), empty)


def exact_packed(queries, keys, values, scale, causal, empty):
    each = [exact(*qkv, scale, causal, empty) for qkv in zip(queries, keys, values, strict=True)]
    return torch.cat([out for out, _ in each]), torch.cat([lse for _, lse in each], 1)


def assert_close(found, expected):
    tolerance = TOLERANCES[torch.float32]
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.dtype == torch.float32
        torch.testing.assert_close(mine.cpu().double(), theirs, atol=tolerance, rtol=tolerance)


def paged(sequences, device):
    """Shuffled pages that hold NaN wherever no key is, and a table with stray unused entries."""
    width = max(-(-len(rows) // PAGE) for rows in sequences) + 1
    table = torch.randperm(len(sequences) * width, dtype=torch.int32).view(-1, width)
    pages = torch.full((table.numel(), PAGE, *sequences[0].shape[1:]), math.nan)
    for entries, rows in zip(table, sequences, strict=True):
        position = torch.arange(len(rows))
        pages[entries[position // PAGE], position % PAGE] = rows
        entries[-(-len(rows) // PAGE) :] = 2**30
    return pages.to(device), table.to(device)


def mla_call(device, lengths=(7, 3), queries=1, groups=1):
    """Keyword arguments for `flash_mla_with_kvcache`, and each request's keys."""
    sequences = [torch.randn(length, groups, WIDTH) for length in lengths]
    pages, table = paged(sequences, device)
    call = {
        "q": torch.randn(len(lengths), queries, HEADS, WIDTH).to(device),
        "k_cache": pages,
        "block_table": table,
        "cache_seqlens": ints(lengths, device),
        "head_dim_v": LATENT,
        "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0],
    }
    return call, sequences


def exact_mla(q, sequences, scale, causal):
    pairs = zip(q, sequences, strict=True)
    each = [exact(mine, k, k[..., :LATENT], scale, causal, math.inf) for mine, k in pairs]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "groups"), [(1, 1), (3, 1), (3, 2)])
def test_flash_mla_with_empty_and_short_requests(device, causal, queries, groups):
    call, sequences = mla_call(device, (23, 0, 2, 1, 10), queries, groups)
    out, lse = flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    assert_close((out, lse), exact_mla(call["q"], sequences, WIDTH**-0.5, causal))
    assert out.is_contiguous() and lse.is_contiguous()


def test_flash_mla_in_the_old_style_and_into_a_buffer(device):
    call, sequences = mla_call(device, queries=2)
    schedule = flash_mla.get_mla_metadata(call["cache_seqlens"], 2 * HEADS, 1)
    buffer = torch.full((2, 2, HEADS, LATENT), math.nan, device=device)
    positional = (*list(call.values())[:5], *schedule, SCALE, True)
    out, lse = flash_mla.flash_mla_with_kvcache(*positional, out=buffer)
    assert out is buffer
    assert_close((out, lse), exact_mla(call["q"], sequences, SCALE, True))


@pytest.mark.parametrize(("requests", "queries"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_mla_without_queries(device, requests, queries, causal):
    call, _ = mla_call(device, queries=queries)
    call |= {name: call[name][:requests] for name in ("q", "block_table", "cache_seqlens")}
    out, lse = flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    assert out.shape == (requests, queries, HEADS, LATENT)
    assert lse.shape == (requests, HEADS, queries)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_flash_mla_replays_in_a_graph_after_its_lengths_change(device, causal):
    call, sequences = mla_call(device, (23, 9), queries=3)
    flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    call["cache_seqlens"].copy_(ints([2, 7], device))
    graph.replay()
    shorter = [sequences[0][:2], sequences[1][:7]]
    assert_close(found, exact_mla(call["q"], shorter, WIDTH**-0.5, causal))


def varlen_call(device, query_lens=(5, 3, 0, 4, 1), key_lens=(9, 0, 3, 2, 70)):
    """Keyword arguments that both varlen functions take, and q, k and v split by request."""
    q = torch.randn(sum(query_lens), HEADS, WIDTH).to(device)
    k, v = torch.randn(sum(key_lens), 2, WIDTH + LATENT).to(device).split([WIDTH, LATENT], -1)
    call = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": starts(query_lens, device),
        "cu_seqlens_k": starts(key_lens, device),
        "max_seqlen_q": max(query_lens),
        "max_seqlen_k": max(key_lens),
    }
    return call, (q.split(query_lens), k.split(key_lens), v.split(key_lens))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn_with_grouped_heads_and_unequal_widths(device, causal):
    call, requests = varlen_call(device)
    positional = (*call.values(), 0.0, SCALE, causal)
    out, lse = flash_attn.flash_attn_varlen_func(*positional, return_softmax_lse=True)
    assert_close((out, lse), exact_packed(*requests, SCALE, causal, math.inf))
    assert lse.is_contiguous()


def test_flash_attn_returns_what_its_flags_ask_for(device):
    call, requests = varlen_call(device)
    out, lse, mask = flash_attn.flash_attn_varlen_func(**call, return_attn_probs=True)
    assert_close((out, lse), exact_packed(*requests, WIDTH**-0.5, False, math.inf))
    assert mask.numel() == 0
    assert torch.equal(flash_attn.flash_attn_varlen_func(**call, window_size=[-1, -1]), out)


@pytest.mark.parametrize(("version", "empty"), [(2, math.inf), (3, -math.inf), (4, -math.inf)])
def test_vllm_prefill_marks_empty_rows_as_its_version_does(device, version, empty):
    call, requests = varlen_call(device)
    order = ("q", "k", "v", "max_seqlen_q", "cu_seqlens_q", "max_seqlen_k", "cu_seqlens_k")
    buffer = torch.full((13, HEADS, 2 * LATENT), math.nan, device=device)[..., :LATENT]
    out, lse = vllm.flash_attn_varlen_func(
        *map(call.get, order), causal=True, return_softmax_lse=True, out=buffer, fa_version=version
    )
    assert out is buffer
    assert_close((out, lse), exact_packed(*requests, WIDTH**-0.5, True, empty))


@pytest.mark.parametrize(("version", "empty"), [(2, math.inf), (3, math.inf), (4, -math.inf)])
def test_vllm_prefill_with_no_keys_at_all(device, version, empty):
    call, requests = varlen_call(device, (2, 1), (0, 0))
    found = vllm.flash_attn_varlen_func(**call, return_softmax_lse=True, fa_version=version)
    assert_close(found, exact_packed(*requests, 1, False, empty))


def decode_call(device, q, query_lens, sequences):
    pages, table = paged(sequences, device)
    return {
        "q": q[..., LATENT:],
        "k": pages[..., LATENT:],
        "v": pages[..., :LATENT],
        "q_v": q[..., :LATENT],
        "max_seqlen_q": max(query_lens),
        "cu_seqlens_q": starts(query_lens, device),
        "max_seqlen_k": max(map(len, sequences)),
        "seqused_k": ints([len(rows) for rows in sequences], device),
        "block_table": table,
        "softmax_scale": SCALE,
        "return_softmax_lse": True,
        "fa_version": 3,
    }


def decode_case(device, causal):
    query_lens = (3, 1, 0, 2, 3)
    sequences = [torch.randn(length, 1, WIDTH) for length in (23, 0, 4, 1, 8)]
    q, values = torch.randn(9, HEADS, WIDTH).to(device), [k[..., :LATENT] for k in sequences]
    expected = exact_packed(q.split(query_lens), sequences, values, SCALE, causal, -math.inf)
    return q, query_lens, sequences, expected


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("causal", [False, True])
def test_vllm_decode_with_padding_tokens(device, causal):
    q, query_lens, sequences, expected = decode_case(device, causal)
    call = decode_call(device, torch.cat([q, q[:2]]), query_lens, sequences)
    out, lse = vllm.flash_attn_varlen_func(**call, causal=causal)
    assert_close((out[:9], lse[:, :9]), expected)
    assert not out[9:].any() and lse[:, 9:].isneginf().all()


def test_vllm_decode_puts_tokens_first_in_version_4(device):
    *case, (out, lse) = decode_case(device, True)
    call = decode_call(device, *case) | {"fa_version": 4}
    assert_close(vllm.flash_attn_varlen_func(**call, causal=True), (out, lse.T))


@pytest.mark.parametrize("causal", [False, True])
def test_vllm_decode_on_context_parallel_ranks_merges_to_the_whole(device, causal):
    q, query_lens, sequences, expected = decode_case(device, causal)
    whole = {"cp_world_size": 3, "cp_tot_seqused_k": ints([*map(len, sequences)], device)}
    states = []
    for rank in range(3):
        call = decode_call(device, q, query_lens, [rows[rank::3] for rows in sequences])
        found = vllm.flash_attn_varlen_func(**call, **whole, cp_rank=rank, causal=causal)
        states.append(to_state(*found, heads_first=True))
    out, lse = fm.merge(*states)
    assert_close((out, lse.T), expected)


def test_vllm_decode_refuses_keys_and_values_of_different_caches(device):
    call = decode_call(device, *decode_case(device, True)[:3])
    with pytest.raises(NotImplementedError, match="views of one cache"):
        vllm.flash_attn_varlen_func(**call | {"k": call["k"].clone()})


def merge_call(device):
    """Tokens 0 to 2 have an empty prefix, suffix or both, with NaN for an output."""
    outs, lses = torch.randn(2, 6, HEADS, LATENT), torch.randn(2, 6, HEADS).mT * 3
    for side, token, marker in ((0, 0, 1), (1, 1, -1), (0, 2, -1), (1, 2, 1)):
        outs[side, token], lses[side, :, token] = math.nan, marker * math.inf
    logs = lses.double().masked_fill(lses.isinf(), -math.inf)
    shares = logs.softmax(0).nan_to_num().mT[..., None]
    expected = (outs.nan_to_num() * shares).sum(0), logs.logsumexp(0)
    outs, lses = outs.to(device), lses.to(device)
    call = {
        "output": torch.full_like(outs[0], math.nan),
        "prefix_output": outs[0],
        "prefix_lse": lses[0],
        "suffix_output": outs[1],
        "suffix_lse": lses[1],
        "output_lse": torch.full((HEADS, 6), math.nan, device=device),
    }
    return call, expected


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("output", ["output", "prefix_output", "suffix_output"])
def test_merge_with_empty_sides_and_in_place(device, output):
    call, expected = merge_call(device)
    call["output"] = call[output]
    assert vllm.merge_attn_states(*call.values()) is None
    assert_close((call["output"], call["output_lse"]), expected)


@pytest.mark.parametrize("count", [0, 4, 6])
def test_merge_copies_the_suffix_for_tokens_without_context(device, count):
    call, (out, lse) = merge_call(device)
    vllm.merge_attn_states(**call, prefill_tokens_with_context=count)
    merged = call["output"][:count], call["output_lse"][:, :count]
    assert_close(merged, (out[:count], lse[:, :count]))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(call["output"][count:], call["suffix_output"][count:], **exactly)
    assert torch.equal(call["output_lse"][:, count:], call["suffix_lse"][:, count:])


def test_merge_into_float8_saturates(device):
    call, (out, _) = merge_call(device)
    output = torch.empty(out.shape, dtype=torch.float8_e4m3fn, device=device)
    scale = torch.tensor([2**-8], device=device)
    vllm.merge_attn_states(**call | {"output": output, "output_lse": None}, output_scale=scale)
    assert (out * 2**8).max() > 448
    expected = (out * 2**8).clamp(-448, 448)
    torch.testing.assert_close(output.cpu().double(), expected, rtol=2**-4, atol=2**-9)


FORMATS = [
    ("auto", torch.bfloat16),
    ("fp8", torch.uint8),
    ("fp8_e4m3", torch.float8_e4m3fn),
    ("fp8", torch.float8_e4m3fnuz),
]
# More than one block of the kernels' columns, with the rope columns across the boundary.
CACHED_LATENT, CACHED_WIDTH = 250, 270


def strided_cache(dtype, device):
    """A buffer, the cache of 6 pages that is a view into it, and the dtype of its values."""
    meaning = float8_of(torch.device(device)) if dtype == torch.uint8 else dtype
    buffer = torch.randn(6, 2, PAGE, CACHED_WIDTH + 3).to(meaning).view(dtype).to(device)
    return buffer, buffer[:, 1, :, :CACHED_WIDTH], meaning


def write_call(device, name="auto", dtype=torch.bfloat16):
    buffer, cache, meaning = strided_cache(dtype, device)
    rows = (torch.randn(7, CACHED_WIDTH) * 50).bfloat16().to(device)
    call = {
        "kv_c": rows[:, :CACHED_LATENT],
        "k_pe": rows[:, CACHED_LATENT:].contiguous(),
        "kv_cache": cache,
        "slot_mapping": torch.tensor([7, -1, 0, 28, -1], device=device),
        "kv_cache_dtype": name,
        "scale": torch.tensor(0.3, device=device),
    }
    return call, buffer, meaning


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize(
    ("name", "dtype", "skip_scale"), [*((*f, False) for f in FORMATS), (*FORMATS[1], True)]
)
def test_concat_and_cache_writes_its_slots_and_nothing_else(device, name, dtype, skip_scale):
    call, buffer, meaning = write_call(device, name, dtype)
    rows = torch.cat([call["kv_c"], call["k_pe"]], 1).cpu()
    if name != "auto":
        scale, largest = 1 if skip_scale else call["scale"].item(), torch.finfo(meaning).max
        rows = (rows.double() / scale).float().clamp(-largest, largest).to(meaning)
    expected = buffer.view(torch.uint8).cpu().clone()
    for token, slot in ((0, 7), (2, 0), (3, 28)):
        stored = rows[token].view(torch.uint8)
        expected[slot // PAGE, 1, slot % PAGE, : len(stored)] = stored
    assert vllm.concat_and_cache_mla(*call.values(), skip_scale) is None
    assert torch.equal(buffer.view(torch.uint8).cpu(), expected)


def read_call(device, name="auto", dtype=torch.bfloat16):
    _, cache, meaning = strided_cache(dtype, device)
    call = {
        "src_cache": cache,
        "dst": torch.full((14, CACHED_WIDTH + 2), 7, dtype=torch.bfloat16, device=device)[:, 2:],
        "block_table": ints([[4, 0, 2], [9, 9, 9], [5, 1, -1]], device),
        "cu_seq_lens": starts([8, 0, 4], device),
        "token_to_seq": ints([0] * 8 + [2] * 4 + [99], device),
        "num_tokens": 12,
        "kv_cache_dtype": name,
        "scale": torch.tensor([0.3], device=device),
    }
    return call, meaning


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("first", [None, (7, 0, 3)])
@pytest.mark.parametrize(("name", "dtype"), FORMATS)
def test_gather_reads_from_any_start(device, name, dtype, first):
    call, meaning = read_call(device, name, dtype)
    assert (
        vllm.gather_and_maybe_dequant_cache(*call.values(), first and ints(first, device)) is None
    )
    values = call["src_cache"].cpu().view(meaning).double()
    values *= 1 if name == "auto" else call["scale"].item()
    a, _, b = first or (0, 0, 0)
    rows = values[[4, 0, 2]].flatten(0, 1)[a : a + 8], values[[5, 1]].flatten(0, 1)[b : b + 4]
    assert torch.equal(call["dst"][:12].cpu(), torch.cat(rows).float().bfloat16())
    assert (call["dst"][12:] == 7).all()


@pytest.mark.kernels
@pytest.mark.usefixtures("kernels")
def test_cache_kernels_skip_addresses_out_of_range(device):
    call, buffer, _ = write_call(device)
    before, slots = buffer.clone(), torch.tensor([30, -7, 2**32, 2**62], device=device)
    vllm.concat_and_cache_mla(**call | {"slot_mapping": slots})
    assert torch.equal(buffer, before)
    call, _ = read_call(device)
    stray = {"num_tokens": 13, "seq_starts": ints([15, 0, 10], device)}
    vllm.gather_and_maybe_dequant_cache(**call | stray)
    assert (call["dst"] == 7).all()


@pytest.mark.gpu
def test_cache_operations_reach_past_4_gib_without_waiting_for_the_gpu(device):
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GiB of free memory")
    pages = 2**32 // (64 * 576) + 2
    cache = torch.empty(pages, 64, 576, dtype=torch.uint8, device=device)
    rows = torch.randint(-8, 8, (1, 576), device=device).bfloat16()
    dst, one = torch.zeros_like(rows), torch.ones(1, device=device)
    slot = torch.tensor([(pages - 1) * 64], device=device)
    where = ints([[pages - 1]], device), ints([0, 1], device), ints([0], device)

    def round_trip():
        vllm.concat_and_cache_mla(rows[:, :512], rows[:, 512:], cache, slot, "fp8", one)
        vllm.gather_and_maybe_dequant_cache(cache, dst, *where, 1, "fp8", one)

    round_trip()
    # A capture fails if anything in it waits for the GPU.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        round_trip()
    rows += 1
    graph.replay()
    assert torch.equal(dst, rows)
    assert torch.equal(cache[-1, :1].view(float8_of(cache.device)).bfloat16(), rows)


@pytest.mark.parametrize("base", [2, math.e])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_other_kernels_results_become_states(device, base, heads_first, batch):
    out, natural = torch.randn(*batch, 4, 4, 3), torch.randn(*batch, 4, 4)
    theirs, lse = out.clone(), natural / math.log(base)
    theirs[..., :3, 1, :], lse[..., :3, 1] = math.nan, torch.tensor([math.inf, -math.inf, math.nan])
    out[..., :3, 1, :], natural[..., :3, 1] = 0, -math.inf
    lse = lse.mT.contiguous() if heads_first else lse
    state = to_state(theirs.to(device), lse.to(device), heads_first=heads_first, base=base)
    assert isinstance(state, fm.State)
    assert_close(state, (out.view(-1, 4, 3).double(), natural.view(-1, 4).double()))


def state_call(device):
    out = torch.zeros(3, 2, 1, device=device)
    return {"out": out, "lse": out[..., 0].T, "heads_first": True}, None


CALLS = {
    "flash_mla": (flash_mla.flash_mla_with_kvcache, mla_call),
    "flash_attn": (flash_attn.flash_attn_varlen_func, varlen_call),
    "vllm": (vllm.flash_attn_varlen_func, varlen_call),
    "merge": (vllm.merge_attn_states, merge_call),
    "write": (vllm.concat_and_cache_mla, write_call),
    "read": (vllm.gather_and_maybe_dequant_cache, read_call),
    "to_state": (to_state, state_call),
}
SOME = torch.ones(1)
SCORE_OPTIONS = {"dropout_p": 0.1, "window_size": (8, 0), "softcap": 30.0, "alibi_slopes": SOME}
UNSUPPORTED = {
    "flash_mla": {
        "is_fp8_kvcache": True,
        "enable_batch_invariant": True,
        **dict.fromkeys(["indices", "attn_sink", "topk_length", "extra_topk_length"], SOME),
        **dict.fromkeys(["extra_k_cache", "extra_indices_in_kvcache"], SOME),
    },
    "flash_attn": SCORE_OPTIONS | {"block_table": SOME},
    "vllm": {
        **SCORE_OPTIONS,
        "return_attn_probs": True,
        "cp_world_size": 2,
        "cp_rank": 1,
        **dict.fromkeys(["block_table", "q_v", "seqused_k", "cp_tot_seqused_k", "s_aux"], SOME),
        **dict.fromkeys(["q_descale", "k_descale", "v_descale", "output_scale", "mask_mod"], SOME),
        **dict.fromkeys(["block_sparse_tensors", "aux_tensors", "aux_tensor_leading_dims"], SOME),
        **dict.fromkeys(["dynamic_causal", "gather_kv_indices", "gather_kv_valid_length"], SOME),
    },
    "write": {"kv_cache_dtype": "fp8_ds_mla"},
    "read": {"kv_cache_dtype": "fp8_e5m2"},
}


@pytest.mark.parametrize(
    ("which", "option"), [(which, option) for which, all_ in UNSUPPORTED.items() for option in all_]
)
def test_an_unsupported_option_is_named(device, which, option):
    function, make = CALLS[which]
    with pytest.raises(NotImplementedError, match=option):
        function(**make(device)[0] | {option: UNSUPPORTED[which][option]})


@pytest.mark.parametrize(
    ("which", "argument", "spoil"),
    [
        ("flash_mla", "q", lambda q: q[0]),
        ("flash_mla", "k_cache", lambda cache: cache[..., 1:]),
        ("flash_mla", "k_cache", lambda cache: cache.expand(-1, -1, 3, -1)),
        ("flash_mla", "k_cache", lambda cache: cache.to(torch.float8_e4m3fn)),
        ("flash_mla", "cache_seqlens", lambda lengths: lengths[:1]),
        ("flash_mla", "block_table", lambda table: table[:1]),
        ("flash_mla", "block_table", lambda table: table.to("meta")),
        ("flash_mla", "head_dim_v", lambda _: WIDTH + 1),
        ("flash_mla", "out", lambda _: torch.zeros(2, 1, HEADS, WIDTH)),
        ("flash_attn", "cu_seqlens_q", lambda offsets: offsets.long()),
        ("vllm", "cu_seqlens_k", lambda _: None),
        ("vllm", "out", lambda _: torch.zeros(13, HEADS, LATENT).half()),
        ("vllm", "fa_version", lambda _: 1),
        ("merge", "suffix_lse", lambda lse: lse.T),
        ("merge", "output_lse", lambda lse: lse[:, 1:]),
        ("merge", "prefix_output", lambda out: out[..., :1]),
        ("merge", "output", lambda out: out.half()),
        ("merge", "output_scale", lambda _: SOME),
        ("write", "k_pe", lambda rope: rope[:4]),
        ("write", "kv_cache", lambda cache: cache[..., 1:]),
        ("write", "kv_cache_dtype", lambda _: "fp8"),
        ("write", "slot_mapping", lambda slots: slots.float()),
        ("write", "slot_mapping", lambda slots: slots + 2),
        ("read", "dst", lambda dst: dst[:11]),
        ("read", "dst", lambda dst: dst.float()),
        ("read", "token_to_seq", lambda requests: requests + 1),
        ("read", "block_table", lambda table: table + 1),
        ("read", "seq_starts", lambda _: ints([8, 0, 0], "cpu")),
        ("to_state", "lse", lambda lse: lse.T),
        ("to_state", "base", lambda _: 10),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(which, argument, spoil):
    function, make = CALLS[which]
    call = make("cpu")[0]
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises((ValueError, TypeError), match=argument):
        function(**call | {argument: spoil(call.get(argument))})
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("which", CALLS)
def test_torch_compile_traces_one_graph_with_the_same_effect(device, which):
    function, make = CALLS[which]
    effects = []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        call = make(device)[0]
        effects.append((run(**call), [x for x in call.values() if isinstance(x, torch.Tensor)]))
    torch.testing.assert_close(*effects, rtol=0, atol=0, equal_nan=True)


def test_the_drop_ins_import_without_triton():
    modules = ", ".join(f"funcmla.interop.{name}" for name in ("flash_mla", "flash_attn", "vllm"))
    program = f"import sys; sys.modules['triton'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", program], check=True)
