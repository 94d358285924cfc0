"""FlashMLA's `enable_batch_invariant`: a query has the same bits alone as in a batch."""

from functools import partial

import pytest
import torch

from funcmla.interop.flash_mla import flash_mla_with_kvcache
from funcmla.testing import assert_equal_states
from tests.helpers import BF16
from tests.interop.drop_ins.calls import ints, mla_call
from tests.interop.drop_ins.sparse_calls import sparse_decode_call

invariant = partial(flash_mla_with_kvcache, enable_batch_invariant=True)
BY_QUERY = "q", "indices", "extra_indices_in_kvcache"
BY_REQUEST = "block_table", "cache_seqlens", "topk_length", "extra_topk_length"


def one_query(call, request, query):
    own = slice(request, request + 1)
    alone = {x: call[x][own, query : query + 1] for x in BY_QUERY if x in call}
    alone |= {x: call[x][own] for x in BY_REQUEST if call.get(x) is not None}
    if call.get("causal"):
        alone["cache_seqlens"] = alone["cache_seqlens"] - (call["q"].shape[1] - 1 - query)
    return call | alone


def assert_invariant(call, places):
    out, lse = invariant(**call)
    for request, query in places:
        own_out, own_lse = invariant(**one_query(call, request, query))
        assert torch.equal(own_out[0, 0], out[request, query])
        assert torch.equal(own_lse[0, :, 0], lse[request, :, query])
    expected = flash_mla_with_kvcache(**call)
    assert_equal_states((out, lse.mT), (expected[0], expected[1].mT))


@pytest.mark.kernels
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_dense_decode(kernels, device, causal, groups):
    call, _ = mla_call(device, (40, 385, 0, 150), queries=3, groups=groups)
    assert_invariant(call | {"causal": causal}, [(1, 0), (1, 2), (3, 1)])


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [16, 64, 128])
def test_dense_decode_at_a_models_sizes(causal, heads):
    call = {
        "q": torch.randn(4, 3, heads, 576, dtype=BF16, device="cuda"),
        "k_cache": torch.randn(1280, 64, 1, 576, dtype=BF16, device="cuda"),
        "block_table": torch.randperm(1280, dtype=torch.int32, device="cuda").view(4, -1),
        "cache_seqlens": ints([700, 20000, 0, 4097], "cuda"),
        "head_dim_v": 512,
        "tile_scheduler_metadata": None,
    }
    assert_invariant(call | {"causal": causal}, [(0, 1), (1, 0), (3, 0), (3, 2)])


@pytest.mark.kernels
@pytest.mark.parametrize(("size", "extra"), [(656, True), (528, False), (584, True), (None, False)])
def test_sparse_decode_with_sinks_and_lengths(kernels, device, size, extra):
    call, _ = sparse_decode_call(device, size, k=200 if device == "cpu" else 2048, extra=extra)
    assert_invariant(call, [(0, 0), (1, 1)])


def dense_call(device):
    return mla_call(device, (300, 3), queries=2)


@pytest.mark.kernels
@pytest.mark.parametrize("make", [dense_call, partial(sparse_decode_call, k=200)])
def test_torch_compile_keeps_the_bits(kernels, device, make):
    call, _ = make(device)
    torch.compiler.reset()
    compiled = torch.compile(flash_mla_with_kvcache, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(**call, enable_batch_invariant=True), invariant(**call)))


@pytest.mark.parametrize("make", [dense_call, sparse_decode_call])
def test_a_call_that_would_run_in_pytorch_is_refused(device, make):
    with pytest.raises(NotImplementedError, match=r"enable_batch_invariant .* are on cpu"):
        invariant(**make("cpu")[0])
    call, _ = make(device)
    with pytest.raises(NotImplementedError, match=r"enable_batch_invariant .* gradients"):
        invariant(**call | {"q": call["q"].requires_grad_()})
