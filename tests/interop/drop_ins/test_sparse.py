"""FlashMLA's sparse calls and DeepGEMM's logits, against float64 arithmetic."""

import math
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from funcmla.interop import deep_gemm
from funcmla.interop.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache
from funcmla.testing import assert_equal_states
from tests.interop.drop_ins.sparse_calls import (
    attention_over,
    listed_rows,
    logits_call,
    paged_logits_call,
    sparse_decode_call,
    sparse_prefill_call,
)

CALLS = {
    "prefill": (flash_mla_sparse_fwd, sparse_prefill_call),
    "decode": (flash_mla_with_kvcache, sparse_decode_call),
    "V4": (flash_mla_with_kvcache, partial(sparse_decode_call, size=584, extra=True)),
    "logits": (deep_gemm.fp8_fp4_mqa_logits, logits_call),
    "paged": (deep_gemm.fp8_fp4_paged_mqa_logits, paged_logits_call),
}


def assert_right(found, expected):
    if isinstance(found, torch.Tensor):
        assert found.dtype == torch.float32 and found.shape == (4, 256)
        for row, exact in zip(found.cpu(), expected, strict=True):
            assert torch.equal(row[: len(exact)], exact)
        return
    assert [x.dtype for x in found] == [torch.bfloat16, *[torch.float32] * (len(expected) - 1)]
    for statistic, exact in zip(found[1:], expected[1:], strict=True):
        assert_equal_states((found[0], statistic), (expected[0], exact))


@pytest.mark.parametrize("options", [False, True], ids=["plain", "sinks and lengths"])
def test_sparse_prefill(either_backend, device, options):
    call, expected = sparse_prefill_call(device, options=options)
    assert_right(flash_mla_sparse_fwd(**call), expected)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        pytest.param(656, {"sinks": False, "lengths": False}, id="656 bytes"),
        pytest.param(656, {"extra": True}, id="656 bytes, every option"),
        pytest.param(528, {}, id="528 bytes"),
        pytest.param(584, {"lengths": False}, id="584 bytes"),
        pytest.param(584, {"extra": True}, id="584 bytes, every option"),
        pytest.param(None, {}, id="bfloat16"),
    ],
)
def test_sparse_decode(either_backend, device, size, options):
    call, expected = sparse_decode_call(device, size, **options)
    assert_right(flash_mla_with_kvcache(**call), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_packed_rows_may_have_any_of_flashmlas_dtypes(device, dtype):
    call, expected = sparse_decode_call(device)
    call |= {"k_cache": call["k_cache"].view(dtype), "is_fp8_kvcache": None}
    assert_right(flash_mla_with_kvcache(**call), expected)


@pytest.mark.parametrize("which", ["prefill", "decode"])
def test_out_receives_the_result(device, which):
    function, make = CALLS[which]
    call, expected = make(device)
    found = function(**call, out=(out := torch.empty_like(expected[0], dtype=torch.bfloat16)))
    assert found[0] is out
    assert_right(found, expected)


def test_more_tokens_than_rows_and_no_rows_or_tokens(either_backend, device):
    call, _ = sparse_prefill_call(device, options=False)
    call["indices"] = torch.zeros_like(call["indices"][..., :1])
    row = call["kv"][1:2]
    assert torch.equal(
        flash_mla_sparse_fwd(**call | {"kv": row})[0], row[..., :512].expand(4, 16, -1)
    )
    out, peaks, lse = flash_mla_sparse_fwd(**call | {"kv": row[:0]})
    assert not out.any() and peaks.isneginf().all() and lse.isposinf().all()
    nothing = flash_mla_sparse_fwd(**call | {"q": call["q"][:0], "indices": call["indices"][:0]})
    assert [x.shape for x in nothing] == [(0, 16, 512), (0, 16), (0, 16)]


def test_an_empty_second_cache_adds_nothing(device):
    call, expected = sparse_decode_call(device, 584)
    call |= {"extra_k_cache": call["k_cache"][:0], "extra_indices_in_kvcache": call["indices"]}
    assert_right(flash_mla_with_kvcache(**call), expected)


def test_sparse_prefill_has_gradients():
    call, _ = sparse_prefill_call("cpu")
    call["attn_sink"] = call["attn_sink"].clamp(-5, 5)
    leaves = {k: call[k].double().requires_grad_() for k in ("q", "kv", "attn_sink")}
    rows = listed_rows(leaves["kv"][:, 0], call["indices"][:, 0], call["topk_length"])
    outs = (
        flash_mla_sparse_fwd(**call | leaves),
        attention_over(leaves["q"], rows, leaves["attn_sink"]),
    )
    mine, exact = (torch.autograd.grad(x[0].sin().sum(), [*leaves.values()]) for x in outs)
    torch.testing.assert_close(mine, exact)


@pytest.mark.parametrize("which", ["logits", "paged"])
def test_logits(either_backend, device, which):
    function, make = CALLS[which]
    call, expected = make(device)
    call["weights"].requires_grad_()
    assert_right(function(**call), expected)


def padded(rows, starts, width):
    pairs = zip(rows, starts, strict=True)
    pad = partial(torch.nn.functional.pad, value=-math.inf)
    return torch.stack([pad(row, (start, width - start - len(row))) for row, start in pairs])


def test_the_older_call_numbers_columns_by_key_and_cleans_them(either_backend, device):
    call, expected = logits_call(device)
    call["q"], starts = call["q"][0], call["cu_seq_len_k_start"].tolist()
    assert torch.equal(deep_gemm.fp8_mqa_logits(**call).cpu(), padded(expected, [0] * 4, 256))
    del call["max_seqlen_k"]
    assert torch.equal(deep_gemm.fp8_mqa_logits(**call).cpu(), padded(expected, starts, 300))


def test_the_older_paged_call_takes_one_length_for_each_request(either_backend, device):
    call, expected = paged_logits_call(device)
    lengths, cores = call["context_lens"][:, -1], deep_gemm.get_num_sms()
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, cores)
    assert (schedule.shape, schedule.dtype) == ((cores + 1, 2), torch.int32)
    call |= {"q": call["q"][0], "context_lens": lengths, "schedule_meta": schedule}
    found = deep_gemm.fp8_paged_mqa_logits(**call, clean_logits=True)
    assert torch.equal(found.cpu(), padded(expected, [0] * 4, 256))


@pytest.mark.parametrize("end", [7, 2**31 - 1])
def test_cleaning_covers_the_part_of_a_range_that_has_no_keys(either_backend, device, end):
    ones = partial(torch.ones, device=device)
    q, keys = (ones(shape).to(torch.float8_e4m3fn) for shape in ((1, 2, 32), (4, 32)))
    starts, ends, table = (ones(1, dtype=torch.int32) * n for n in (-5, end, 0))
    page = torch.cat([x.view(torch.uint8).flatten() for x in (keys, ones(4))]).view(1, 4, 1, 36)
    flat = deep_gemm.fp8_mqa_logits(q, (keys, ones(4)), ones(1, 2), starts, ends, True, 6)
    paged = deep_gemm.fp8_paged_mqa_logits(
        q[None], page, ones(1, 2), ends, table[None], None, 6, True
    )
    assert flat.tolist() == paged.tolist() == [[64] * 4 + [-math.inf] * 2]


@pytest.mark.parametrize("which", CALLS)
def test_torch_compile_traces_one_graph(device, which):
    function, make = CALLS[which]
    call, expected = make(device)
    torch.compiler.reset()
    assert_right(torch.compile(function, fullgraph=True, backend="aot_eager")(**call), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("which", CALLS)
def test_a_cuda_graph_replays_with_other_values(which):
    function, make = CALLS[which]
    (call, _), (other, expected) = make("cuda"), make("cuda")
    pairs = zip(tree_leaves(call), tree_leaves(other), strict=True)
    pairs = [pair for pair in pairs if isinstance(pair[0], torch.Tensor)]
    # At capture, every length and every list holds zeros.
    for tensor in (x for x, _ in pairs if x.dtype == torch.int32):
        tensor.zero_()
    function(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = function(**call)
    for tensor, values in pairs:
        tensor.copy_(values)
    graph.replay()
    assert_right(found, expected)


def rows_of(size):
    return torch.zeros(2, 64, 1, size, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("which", "message", "changes"),
    [
        ("decode", "causal", {"causal": True}),
        ("decode", "352 bytes", {"k_cache": rows_of(352)}),
        ("V4", "k_cache.*V41", {"k_cache": rows_of(528)}),
        ("V4", "extra_k_cache.*V41_FP4", {"extra_k_cache": rows_of(288)}),
        ("logits", "MXFP4", {"q": (rows_of(64), rows_of(1))}),
        ("logits", "logits_dtype", {"logits_dtype": torch.bfloat16}),
        ("paged", "indices", {"indices": torch.zeros(2)}),
    ],
)
def test_other_formats_and_options_are_refused_by_name(which, message, changes):
    function, make = CALLS[which]
    with pytest.raises(NotImplementedError, match=message):
        function(**make("cpu")[0] | changes)


@pytest.mark.parametrize(
    ("which", "argument", "spoil"),
    [
        ("prefill", "kv", lambda kv: kv.expand(-1, 2, -1)),
        ("prefill", "kv", lambda kv: kv.float()),
        ("prefill", "indices", lambda lists: lists[:, 0]),
        ("prefill", "indices", lambda lists: lists.long()),
        ("prefill", "d_v", lambda _: 577),
        ("prefill", "sm_scale", lambda _: None),
        ("prefill", "attn_sink", lambda sinks: sinks[1:]),
        ("prefill", "topk_length", lambda lengths: lengths[1:]),
        ("prefill", "out", lambda _: torch.zeros(4, 16, 512)),
        ("decode", "k_cache", lambda _: torch.zeros(2, 64, 1, 576).bfloat16()),
        ("decode", "k_cache", lambda _: rows_of(584)),
        ("decode", "k_cache", lambda pages: pages.expand(-1, -1, 2, -1)),
        ("decode", "head_dim_v", lambda _: 256),
        ("decode", "indices", lambda lists: lists[:1]),
        ("decode", "topk_length", lambda lengths: lengths.repeat(2)),
        ("V4", "k_cache", lambda pages: pages[:, ::2]),
        ("V4", "extra_k_cache", lambda _: None),
        ("V4", "extra_indices_in_kvcache", lambda _: None),
        ("V4", "extra_topk_length", lambda lengths: lengths.to("meta")),
        ("logits", "q", lambda q: q[0]),
        ("logits", "q", lambda q: (q[0].bfloat16(), None)),
        ("logits", "kv", lambda kv: (kv[0][:, :64], kv[1])),
        ("logits", "kv", lambda kv: (kv[0], kv[1][1:])),
        ("logits", "weights", lambda weights: weights.T),
        ("logits", "cu_seq_len_k_end", lambda ends: ends[1:]),
        ("logits", "max_seqlen_k", lambda _: 0),
        ("paged", "kv_cache", lambda _: rows_of(68)),
        ("paged", "context_lens", lambda lengths: lengths.flatten()),
        ("paged", "block_table", lambda table: table[:1]),
    ],
)
def test_a_bad_argument_is_named(which, argument, spoil):
    function, make = CALLS[which]
    call = make("cpu")[0]
    with pytest.raises((ValueError, TypeError), match=argument):
        function(**call | {argument: spoil(call.get(argument))})
