"""The kinds of fault that only a GPU can show."""

import pytest
import torch

import funcmla as fm
from funcmla.doctor.timing import race_graphs
from funcmla.testing import Case, assert_equal_states
from tests.helpers import assert_same_bits, both_forms, ints, long_prefill, peak_bytes

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def backend(request):
    yield request.param
    torch.cuda.empty_cache()


def zeros(*shape):
    return torch.zeros(shape, dtype=BF16, device="cuda")


def cache_of(pages):
    return fm.Cache(pages, latent_dim=512, rope_dim=64)


def need_gib(amount):
    if torch.cuda.mem_get_info()[0] < amount * 2**30:
        pytest.skip(f"needs {amount} GiB of free GPU memory")


def captured(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return graph, result


def test_offsets_into_the_cache_do_not_wrap(backend):
    need_gib(10)
    far = [29_128, 58_255, 116_509]
    cache, rows = cache_of(zeros(116_510, 64, 576)), zeros(3, 576).uniform_(1, 2)
    batch = fm.host_batch([1] * 3, [1] * 3, [[page] for page in far])
    fm.append(cache, batch, rows, donate=True, backend=backend)
    assert cache.pages.flatten(1).amax(1).nonzero().flatten().tolist() == far
    assert torch.equal(fm.gather(cache, batch, backend=backend).rows, rows)
    out, _ = fm.mla(0.1, backend=backend)(zeros(3, 16, 576), cache, batch)
    assert torch.equal(out, rows[:, None, :512].expand_as(out))


@pytest.mark.parametrize("width", [576, 192], ids=["absorbed", "expanded"])
def test_offsets_into_the_queries_do_not_wrap(backend, width):
    need_gib(14)
    requests = 2**31 // (128 * 64 * width) + 2
    small = Case((64,), (64,), 128, page_size=64, absorbed=width == 576)
    values = small.values(BF16, "cuda")
    last, cache, one, weights = small.inputs(values=values)
    q = zeros(requests * 64, 128, width)
    q[-64:] = last
    batch = fm.host_batch([64] * requests, [64] * requests, one.block_table.expand(requests, -1))
    out, lse = fm.jit(fm.attention(small.scale), backend=backend)(q, cache, batch, weights)
    assert q.numel() > 2**31
    assert_equal_states((out[-64:], lse[-64:]), small.expected(values))


def test_a_graphs_padding_is_written_as_empty(backend):
    case = Case((1, 1, 1, 1), (5, 17, 1, 9), absorbed=True)
    values = case.values(BF16, "cuda")
    q, cache, batch, _ = case.inputs(values=values)
    starts, lengths = ints("cuda", range(5), case.seq_lens)
    batch = fm.device_batch(starts, lengths, batch.block_table, tokens=4, max_query_len=1)
    graph, (out, lse) = captured(lambda: fm.mla(case.scale, backend=backend)(q, cache, batch))
    graph.replay()
    lengths[3] = 0
    graph.replay()
    assert_equal_states((out[:3], lse[:3]), [x[:3] for x in case.expected(values)])
    assert not out[3].any() and lse[3].isneginf().all()


def test_splits_are_not_frozen_at_capture(backend):
    case = Case((1,), (100_000,), page_size=64, absorbed=True)
    values = case.values(BF16, "cuda")
    q, cache, batch, _ = case.inputs(values=values)
    starts, lengths = ints("cuda", [0, 1], [1])
    batch = fm.device_batch(starts, lengths, batch.block_table, tokens=1, max_query_len=1)
    mla = fm.mla(case.scale, backend=backend)
    short, state = captured(lambda: mla(q, cache, batch))
    lengths.fill_(100_000)
    long, _ = captured(lambda: mla(q, cache, batch))
    short.replay()
    assert_equal_states(state, case.expected(values))
    times = race_graphs({"short": short, "long": long}, rounds=101)
    assert times["short"] < 1.2 * times["long"]


def test_more_requests_than_a_grids_second_axis_allows(backend):
    count = 65_536
    cache, rows = cache_of(zeros(count, 16, 576)), zeros(count, 576).normal_()
    batch = fm.host_batch([1] * count, [1] * count, torch.randperm(count)[:, None])
    fm.append(cache, batch, rows, donate=True, backend=backend)
    assert torch.equal(fm.gather(cache, batch, backend=backend).rows, rows)
    attend = fm.jit(fm.attention(0.1), backend=backend)
    state = attend(zeros(count, 1, 576), cache, batch)
    assert torch.equal(state.out[:, 0], rows[:, :512]) and not state.lse.any()
    assert torch.equal(fm.merge(state, state, backend=backend).out, state.out)
    copying = fm.Weights.from_kv_b(torch.eye(256, 512, dtype=BF16, device="cuda"), 1, 128)
    assert torch.equal(
        attend(zeros(count, 1, 192), cache, batch, copying).out[:, 0], rows[:, 128:256]
    )


def test_a_long_context_does_not_run_out_of_memory(backend):
    mla, peaks = fm.mla(0.07, max_keys=8192, backend=backend), []
    for context in (16_384, 131_072):
        arguments = long_prefill(context, heads=128)
        peaks.append(peak_bytes(mla, arguments))
        assert peaks[-1] == pytest.approx(mla.lower(*arguments).workspace_bytes, rel=0.1)
    assert peaks[1] <= peaks[0]


def test_the_same_launch_gives_the_same_bits(backend):
    for case in both_forms(Case((1, 4, 300, 2), (9000, 70, 3000, 700), page_size=64)):
        arguments = case.inputs(BF16, "cuda")
        attend = fm.jit(fm.chunked(fm.attention(case.scale), 8192), backend=backend)
        first, *others = [attend(*arguments) for _ in range(200)]
        for other in others:
            assert_same_bits(other, first)


def test_a_side_stream(backend):
    case = Case((1, 300), (900, 1000), page_size=64)
    values = case.values(BF16, "cuda")
    q, *rest = case.inputs(values=values)
    mla, late = fm.mla(case.scale, backend=backend), torch.zeros_like(q)
    mla(q, *rest)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would read the queries before they arrive.
        torch.cuda._sleep(10**8)
        state = mla(late.copy_(q), *rest)
    torch.cuda.synchronize()
    assert_equal_states(state, case.expected(values))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(backend):
    case = Case((1, 300), (900, 1000), page_size=64)
    values = case.values(BF16, "cuda:1")
    state = fm.mla(case.scale, backend=backend)(*case.inputs(values=values))
    assert_equal_states(state, case.expected(values))
