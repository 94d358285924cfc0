"""Calls that replay a batch's launches, against PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import funcmla as fm
from funcmla.testing import assert_equal_states

pytestmark = pytest.mark.gpu
BF16, SCALE, LAYERS, KEYS = torch.bfloat16, 0.05, 4, 512


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def mla(request):
    return fm.mla(SCALE, backend=request.param)


@pytest.fixture(params=["pages of 64", "pages of 1", "float8, a number", "float8, a tensor"])
def kind(request):
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """Grows by one for each replayed call. A GPU or a Triton without replays skips the test."""
    from funcmla.kernels.runtime import direct_launch, replay

    if torch.version.hip or not direct_launch.KNOWN_RELEASE:
        pytest.skip("every launch takes the full path here")
    found, run = [], replay.Replay.run

    def counted(*arguments):
        if (state := run(*arguments)) is not None:
            found.append(1)
        return state

    monkeypatch.setattr(replay.Replay, "run", counted)
    return found


def page_size(kind):
    return 1 if kind == "pages of 1" else 64


def new_cache(kind, layer=0):
    size, scale = page_size(kind), None
    pages = torch.randn(4 * KEYS // size, size, 576, device="cuda", dtype=BF16)
    if kind.startswith("float8"):
        pages, scale = pages.to(torch.float8_e4m3fn), 0.5 + layer / 8
        scale = torch.tensor(scale, device="cuda") if kind.endswith("tensor") else scale
    return fm.Cache(pages, latent_dim=512, rope_dim=64, scale=scale)


def new_q(tokens, width=576):
    return torch.randn(tokens, 16, width, device="cuda", dtype=BF16)


def new_batch(kind, lengths, on_device=True):
    count = len(lengths)
    table = torch.randperm(4 * KEYS // page_size(kind), device="cuda").int().view(4, -1)[:count]
    if not on_device:
        return fm.host_batch([1] * count, lengths, table)
    starts = torch.arange(count + 1, device="cuda", dtype=torch.int32)
    seq_lens = torch.as_tensor(lengths, device="cuda", dtype=torch.int32)
    return fm.device_batch(starts, seq_lens, table, tokens=count, max_query_len=1)


def assert_right(state, *arguments):
    assert_equal_states(state, fm.mla(SCALE, backend="torch")(*arguments))


@pytest.mark.parametrize("on_device", [True, False])
def test_layers_and_batches_get_their_own_results(mla, kind, replays, on_device):
    caches, calls = [new_cache(kind, layer) for layer in range(LAYERS)], []
    batches = [new_batch(kind, n, on_device) for n in ([500, 3, 70], [9, 512, 65], [200])]
    for cache in caches:
        for batch in batches:
            arguments = new_q(len(batch.block_table)), cache, batch
            calls.append((mla(*arguments), *arguments))
    assert len(replays) == len(batches) * (LAYERS - 1)
    for call in calls:
        assert_right(*call)


def test_layers_with_weights(mla, replays):
    batch = new_batch("pages of 64", [500, 300, 400], on_device=False)
    for _ in range(LAYERS):
        kv_b = torch.randn(16 * 256, 512, device="cuda", dtype=BF16) / 512**0.5
        weights = fm.Weights.from_kv_b(kv_b, 16, 128)
        arguments = new_q(3, 192), new_cache("pages of 64"), batch, weights
        with torch.inference_mode():
            state = mla(*arguments)
        assert_right(state, *arguments)
    assert len(replays) == LAYERS - 1


@pytest.mark.parametrize("max_keys", [256, 4096])
def test_layers_of_prefill_get_their_own_results(mla, kind, replays, max_keys):
    table = new_batch(kind, [1] * 3, on_device=False).block_table
    batch, calls = fm.host_batch([200, 1, 300], [500, 400, 300], table), []
    f = fm.mla(SCALE, max_keys=max_keys, backend=mla.backend)
    for layer in range(LAYERS):
        kv_b = torch.randn(16 * 256, 512, device="cuda", dtype=BF16) / 512**0.5
        arguments = (
            new_q(501, 192),
            new_cache(kind, layer),
            batch,
            fm.Weights.from_kv_b(kv_b, 16, 128),
        )
        replays.clear()
        calls.append((f(*arguments, out=new_q(501, 128)), *arguments))
    # Decode has one replay, and each chunk has one before its expansion and one after.
    assert len(replays) == 1 + 2 * len(fm.plan_chunks([500, 300], max_keys, page_size(kind)))
    for call in calls:
        assert_right(*call)


def test_layers_of_first_prompts_get_their_own_results(mla, kind):
    table = new_batch(kind, [1] * 2, on_device=False).block_table
    batch, calls = fm.host_batch([200, 301], [200, 301], table), []
    for layer in range(LAYERS):
        kv_b = torch.randn(16 * 256, 512, device="cuda", dtype=BF16) / 512**0.5
        weights = fm.Weights.from_kv_b(kv_b, 16, 128)
        arguments = new_q(501, 192), new_cache(kind, layer), batch, weights
        calls.append((mla(*arguments, out=new_q(501, 128)), *arguments))
    for call in calls:
        assert_right(*call)


def test_other_caches_at_the_same_address(mla, replays):
    memory = torch.empty(4 * KEYS * 640, device="cuda", dtype=BF16)
    batch = new_batch("pages of 64", [500, 3, 70])
    for width in (576, 640) * 3:
        pages = memory.normal_()[: 4 * KEYS * width].view(-1, 64, width)[..., :576]
        arguments = new_q(3), fm.Cache(pages, latent_dim=512, rope_dim=64), batch
        assert_right(mla(*arguments), *arguments)
    assert len(replays) == 4


def test_freed_caches_and_results_are_not_held(mla, kind, replays):
    batch, held = new_batch(kind, [500, 3, 70]), set()
    for layer in range(LAYERS):
        arguments = new_q(3), new_cache(kind, layer), batch
        assert_right(mla(*arguments), *arguments)
        del arguments
        held.add(torch.cuda.memory_allocated())
    assert len(replays) == LAYERS - 1 and len(held) == 1


def test_a_side_stream(mla, kind, replays):
    q, cache, batch, later = new_q(3), new_cache(kind), new_batch(kind, [500, 3, 70]), new_q(3)
    for _ in range(2):
        mla(q, cache, batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A launch on any other stream would read `q` before it changes.
        torch.cuda._sleep(50_000_000)
        state = mla(q.copy_(later), cache, batch)
    torch.cuda.synchronize()
    assert len(replays) == 2
    assert_right(state, later, cache, batch)


def test_threads_share_a_batch(mla, replays):
    batch = new_batch("pages of 64", [500, 3, 70])
    layers = [(new_q(3), new_cache("pages of 64"), batch) for _ in range(16)]
    mla(*layers[0])
    torch.cuda.synchronize()

    def attend(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            return mla(*arguments)

    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(attend, layers))
    torch.cuda.synchronize()
    assert len(replays) == len(layers)
    for state, arguments in zip(states, layers, strict=True):
        assert_right(state, *arguments)


@pytest.mark.parametrize("warm_calls", [1, 2])
def test_a_graph_of_replayed_calls_follows_its_inputs(mla, kind, replays, warm_calls):
    seq_lens = torch.tensor([500, 3, 70], device="cuda", dtype=torch.int32)
    batch = new_batch(kind, seq_lens)
    layers = [(new_q(3), new_cache(kind, layer), batch) for layer in range(LAYERS)]
    for _ in range(warm_calls):
        mla(*layers[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        states = [mla(*arguments) for arguments in layers]
    assert len(replays) == warm_calls - 1 + LAYERS
    for lengths in ([500, 3, 70], [1, 512, 130]):
        seq_lens.copy_(torch.tensor(lengths))
        for q, _, _ in layers:
            q.normal_()
        graph.replay()
        for state, arguments in zip(states, layers, strict=True):
            assert_right(state, *arguments)
            assert_right(mla(*arguments), *arguments)
