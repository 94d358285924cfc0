"""The drop-ins beside the real functions, on the same inputs.

FUNCMLA_PEERS names an archive from `python -m benchmarks.pack_peers`, and FUNCMLA_INDEX_PEERS one
from `python -m benchmarks.sparse.pack_peers`.
"""

import itertools
import math
import os
from pathlib import Path

import pytest
import torch

from benchmarks.loading import load_peers
from benchmarks.sparse.peers import IndexPeers
from funcmla.interop import deep_gemm, flash_attn, flash_mla, vllm
from funcmla.testing import TOLERANCES
from tests.interop.drop_ins.sparse_calls import (
    logits_call,
    paged_logits_call,
    sparse_decode_call,
    sparse_prefill_call,
)

pytestmark = pytest.mark.hopper

HEADS, SCALE = 16, 192**-0.5
# Both sides sum exact products in float32, so only a weight's rounding could move an LSE.
LSE_TOLERANCE = 2**-8


@pytest.fixture(scope="module")
def peers():
    archive = os.environ.get("FUNCMLA_PEERS")
    return load_peers(Path(archive) if archive else None)


@pytest.fixture(scope="module")
def index_peers():
    archive = os.environ.get("FUNCMLA_INDEX_PEERS")
    return IndexPeers(Path(archive) if archive else None)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def needed(peers, attribute, name):
    if getattr(peers, attribute) is None:
        pytest.skip(f"needs {name}: {peers.missing[name]}")
    return getattr(peers, attribute)


@pytest.fixture
def real_decode(peers):
    return needed(peers, "flashmla", "FlashMLA").dense_decode_fwd


@pytest.fixture
def real_varlen(peers):
    return needed(peers, "fa3", "FlashAttention 3").flash_attn_varlen_func


@pytest.fixture
def real_merge(peers):
    return needed(peers, "merge", "vLLM's merge")


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def starts(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def paged(lengths, groups=1):
    """Every entry of the table is a real page, as the peers do not clamp theirs."""
    count = len(lengths) * (max(lengths) // 256 + 1) * 4
    table = torch.randperm(count, device="cuda").int().view(len(lengths), -1)
    return normal(count, 64, groups, 576), table


def assert_agree(mine, theirs):
    """In shape, dtype and value. Infinities must match in sign."""
    tolerance = TOLERANCES[torch.bfloat16]
    torch.testing.assert_close(mine[0], theirs[0], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(mine[1], theirs[1], atol=LSE_TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("queries", "groups", "causal", "lengths"),
    [
        pytest.param(1, 1, False, (1, 64, 65, 3000), id="one query"),
        pytest.param(3, 1, True, (3, 66, 3000), id="causal"),
        pytest.param(3, 1, False, (3, 66, 3000), id="unmasked"),
        pytest.param(1, 1, False, (0, 200, 0), id="length 0"),
        pytest.param(3, 1, True, (1, 200, 2), id="shorter than the query, causal"),
        pytest.param(3, 1, False, (1, 200, 2), id="shorter than the query, unmasked"),
        pytest.param(2, 2, True, (5, 700), id="two KV heads"),
    ],
)
def test_flash_mla(real_decode, queries, groups, causal, lengths):
    q, (pages, table) = normal(len(lengths), queries, HEADS, 576), paged(lengths, groups)
    theirs = real_decode(q, pages, 512, ints(lengths), table, SCALE, causal, None, None)
    mine = flash_mla.flash_mla_with_kvcache(
        q, pages, table, ints(lengths), 512, *flash_mla.get_mla_metadata(), SCALE, causal
    )
    assert_agree(mine, theirs)


def prefill_call(groups, causal, query_lens, key_lens):
    return {
        "q": normal(sum(query_lens), HEADS, 192),
        "k": normal(sum(key_lens), groups, 192),
        "v": normal(sum(key_lens), groups, 256)[..., 128:],
        "cu_seqlens_q": starts(query_lens),
        "cu_seqlens_k": starts(key_lens),
        "max_seqlen_q": max(query_lens),
        "max_seqlen_k": max(key_lens),
        "causal": causal,
        "return_softmax_lse": True,
    }


PREFILLS = [
    pytest.param((HEADS, True, (300, 1, 129), (300, 700, 200)), id="causal"),
    pytest.param((HEADS, False, (300, 1, 129), (5, 700, 200)), id="unmasked"),
    pytest.param((HEADS, False, (40, 130, 7), (300, 0, 9)), id="a request without keys"),
    pytest.param((HEADS, True, (200, 5), (30, 64)), id="fewer keys than queries"),
    pytest.param((4, True, (300, 17), (300, 90)), id="grouped heads"),
]


@pytest.mark.parametrize(
    "case", [*PREFILLS, pytest.param((HEADS, False, (5, 3), (0, 0)), id="no keys at all")]
)
def test_vllm_prefill(real_varlen, case):
    call = prefill_call(*case) | {"fa_version": 3}
    assert_agree(vllm.flash_attn_varlen_func(**call), real_varlen(**call))


@pytest.mark.parametrize("case", PREFILLS)
def test_flash_attn(real_varlen, case):
    call = prefill_call(*case)
    out, lse = real_varlen(**call, fa_version=3)
    # This signature is FlashAttention 2's, which marks an empty row with the other infinity.
    theirs = out, lse.masked_fill(lse.isneginf(), math.inf)
    assert_agree(flash_attn.flash_attn_varlen_func(**call), theirs)


def decode_call(causal, query_lens, lengths):
    q, (pages, table) = normal(sum(query_lens), HEADS, 576), paged(lengths)
    return {
        "q": q[..., 512:],
        "k": pages[..., 512:],
        "v": pages[..., :512],
        "q_v": q[..., :512],
        "max_seqlen_q": max(query_lens),
        "cu_seqlens_q": starts(query_lens),
        "max_seqlen_k": max(lengths),
        "seqused_k": ints(lengths),
        "block_table": table,
        "softmax_scale": SCALE,
        "causal": causal,
        "return_softmax_lse": True,
        "fa_version": 3,
    }


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((True, (1, 3, 2), (3000, 66, 2)), id="causal"),
        pytest.param((False, (1, 3, 2), (3000, 2, 66)), id="unmasked"),
        pytest.param((True, (1, 3, 2), (0, 2, 100)), id="empty rows"),
    ],
)
def test_vllm_decode(real_varlen, case):
    call = decode_call(*case)
    assert_agree(vllm.flash_attn_varlen_func(**call), real_varlen(**call))


@pytest.mark.parametrize(("rank", "local"), [(0, (151, 5)), (1, (150, 5))])
def test_vllm_decode_on_a_context_parallel_rank(real_varlen, rank, local):
    call = decode_call(True, (3, 2), local)
    call |= {"cp_world_size": 2, "cp_rank": rank, "cp_tot_seqused_k": ints([301, 10])}
    assert_agree(vllm.flash_attn_varlen_func(**call), real_varlen(**call))


@pytest.mark.parametrize("with_context", [None, 20])
@pytest.mark.parametrize("empty", [None, math.inf, -math.inf])
def test_merge_attn_states(real_merge, empty, with_context):
    outs, lses = normal(2, 37, HEADS, 128), torch.randn(2, HEADS, 37, device="cuda") * 3
    if empty is not None:
        # The prefix alone, both, the suffix alone, and a suffix that is only copied.
        lses[0, :, :8], lses[1, :, 4:12], lses[1, :, 30] = empty, empty, empty
    results = []
    for merge in (vllm.merge_attn_states, real_merge):
        out, lse = torch.full_like(outs[0], math.nan), torch.full_like(lses[0], math.nan)
        merge(out, outs[0], lses[0], outs[1], lses[1], lse, with_context)
        results.append((out, lse))
    assert_agree(*results)


# FlashMLA takes 64 or 128 heads, lists in whole tiles, and no index past the cache.
AS_FLASHMLA_NEEDS = {"heads": 64, "k": 128, "beyond": False}


@pytest.mark.parametrize("options", [False, True], ids=["plain", "sinks and lengths"])
def test_flash_mla_sparse_prefill(peers, options):
    real = needed(peers, "flashmla", "FlashMLA").sparse_prefill_fwd
    call, _ = sparse_prefill_call("cuda", options=options, **AS_FLASHMLA_NEEDS)
    q, kv, indices, scale, sinks, lengths = call.values()
    out, peaks, lse = flash_mla.flash_mla_sparse_fwd(**call)
    theirs = real(q, kv, indices, scale, 512, sinks, lengths)
    assert_agree((out, peaks), theirs[:2])
    assert_agree((out, lse), theirs[::2])


@pytest.mark.parametrize(("size", "extra"), [(656, False), (528, False), (584, False), (584, True)])
def test_flash_mla_sparse_decode(peers, size, extra):
    real = needed(peers, "flashmla", "FlashMLA").sparse_decode_fwd
    call, _ = sparse_decode_call(
        "cuda", size, lengths=size == 584, extra=extra, **AS_FLASHMLA_NEEDS
    )
    first = map(call.get, ["q", "k_cache", "indices", "topk_length", "attn_sink"])
    second = map(call.get, ["extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"])
    theirs = real(*first, None, None, *second, 512, call["softmax_scale"], call.get("kv_format"))
    assert_agree(flash_mla.flash_mla_with_kvcache(**call), theirs)


@pytest.mark.parametrize("in_pages", [False, True], ids=["flat", "paged"])
def test_deep_gemm(index_peers, in_pages):
    if (real := index_peers.deep_gemm) is None:
        pytest.skip("needs DeepGEMM, from FUNCMLA_INDEX_PEERS or an installed vLLM")
    call, expected = (paged_logits_call if in_pages else logits_call)("cuda")
    results = []
    for module in (deep_gemm, real):
        if in_pages:
            schedule = call["context_lens"], 64, module.get_num_sms()
            call["schedule_meta"] = module.get_paged_mqa_logits_metadata(*schedule)
        function = module.fp8_fp4_paged_mqa_logits if in_pages else module.fp8_fp4_mqa_logits
        results.append(function(**call))
    assert results[0].shape == results[1].shape
    for mine, theirs, exact in zip(*results, expected, strict=True):
        assert torch.equal(mine[: len(exact)], theirs[: len(exact)])
