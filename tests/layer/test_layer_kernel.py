"""The layer's use of its one kernel for the norm, RoPE and the cache write."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.compiler import backends
from funcmla.compiler.recorder import Recorder, Tape
from funcmla.core.norm_rope import Constants, Projected
from funcmla.core.primitives import TORCH
from funcmla.kernels.targets import TARGETS
from tests.compiler.test_fallback import broken  # noqa: F401
from tests.helpers import BF16, ints
from tests.kernels.test_replays import decodes, driver  # noqa: F401
from tests.layer.test_layer import (
    CONFIG,
    TABLE,
    assert_close,
    empty_cache,
    make_params,
    normal,
    on_device,
    prompts,
)
from tests.layer.test_sparse_layer import SPARSE, caches

pytestmark = pytest.mark.kernels
KERNEL = "portable.norm_rope_append"
LITE = fm.LayerConfig(
    hidden_dim=2048,
    heads=16,
    latent_dim=512,
    nope_dim=128,
    value_dim=128,
    rope=fm.Rope(64),
    scale=192**-0.5,
)


def use_kernels(monkeypatch, target, launch):
    from funcmla.compiler.kernel_primitives import KernelPrimitives

    ops = KernelPrimitives("auto", target, launch)
    monkeypatch.setattr(backends, "_for_device", lambda *_: ops)


@pytest.fixture
def launched(monkeypatch, device):
    """Makes "auto" run kernels, in the interpreter if need be, and lists their names."""
    ops, names = backends.choose("triton", torch.empty(0, device=device)), []
    use_kernels(monkeypatch, ops.target, lambda x: (names.append(x.name), ops.launch(x)))
    return names


def lite_step(requests, kind, device, config=LITE, keys=128):
    params = fm.LayerParams.random(config, dtype=BF16, device=device)
    pages = normal(requests * keys // 64, 64, 576, like=params.o)
    table = torch.arange(len(pages), dtype=torch.int32, device=device).view(requests, -1)
    batch = fm.host_batch([1] * requests, [keys] * requests, table)
    if kind == "device_batch":
        lengths = ints(device, range(requests + 1), [keys] * requests)
        batch = fm.device_batch(*lengths, table, tokens=requests, max_query_len=1)
    hidden = normal(requests, config.hidden_dim, like=params.o)
    return params, hidden, fm.Cache(pages, latent_dim=512, rope_dim=64), batch


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("host", [True, False], ids=["host_batch", "device_batch"])
@pytest.mark.parametrize("config", [CONFIG, SPARSE], ids=["dense", "sparse"])
def test_it_gives_what_the_differentiable_steps_do(device, launched, config, host, donate):
    params = make_params(device, config=config)
    cache = caches(params) if config.top_k else empty_cache(params)
    cache = tree_map(lambda pages: normal(*pages.shape, like=pages), cache)
    hidden, batch = normal(3, 24, like=params.o), fm.host_batch([2, 1], [21, 8], TABLE)
    if not host:
        hidden = torch.cat([hidden, hidden[:2] * torch.nan])
        batch = on_device([0, 2, 3], [21, 8], 5, device)
    expected = fm.mla_layer(params, hidden.clone().requires_grad_(), cache, batch)
    assert KERNEL not in launched
    found = fm.mla_layer(params, hidden, cache, batch, donate=donate)
    assert launched.count(KERNEL) == len(tree_leaves(cache))
    for mine, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert_close(mine, theirs.detach())


def test_a_norm_that_lies_in_the_donated_pages_is_read_first(device, launched):
    params = make_params(device, config=SPARSE)
    pair = tree_map(lambda pages: normal(*pages.shape, like=pages), caches(params))
    first_row = pair[0].pages[0, 0, :32]
    params = replace(params, kv_norm=first_row, index_norm=first_row)
    step = params, normal(3, 24, like=params.o), pair, fm.host_batch([3], [3], [[0]])
    expected, found = (fm.mla_layer(*step, donate=donate) for donate in (False, True))
    assert KERNEL in launched
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), atol=0, rtol=0)


def test_an_indexer_that_needs_gradients_leaves_its_cache_out_of_the_graph(device):
    params = tree_map(torch.Tensor.requires_grad_, make_params(device, config=SPARSE))
    hidden, _, batch = prompts(params)
    _, written = fm.index_layer(params, hidden, caches(params)[1], batch, donate=True)
    assert written.pages.any() and not written.pages.requires_grad


class Computations(TorchDispatchMode):
    """Lists the PyTorch operations that would run something on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["host_batch", "device_batch"])
def test_decode_is_eight_steps_and_one_variant_of_the_kernel(monkeypatch, kind):
    steps, variants = Computations(), set()

    def launch(what):
        steps.names.extend([what.name] * all(what.grid))  # an empty grid only loads a kernel
        variants.update([what.variant] * (what.name == KERNEL))

    use_kernels(monkeypatch, TARGETS["sm_90"], launch)
    for requests, keys in ((1, 2048), (16, 64), (33, 128)):
        step = lite_step(requests, kind, "meta", keys=keys)
        fm.mla_layer(*step, donate=True)
        steps.names.clear()
        with steps:
            fm.mla_layer(*step, donate=True)
        attention = ["bmm", "hopper.paged_decode", "portable.combine", "bmm"]
        assert steps.names == ["mm", "mm", KERNEL, *attention, "mm"]
    assert len(variants) == 1


def test_without_the_kernel_it_warns_and_runs_in_pytorch(broken):  # noqa: F811
    params = make_params()
    hidden, cache, batch = prompts(params)
    in_torch = fm.mla(params.config.scale, backend="torch")
    tracked = hidden.clone().requires_grad_()
    expected, stored = fm.mla_layer(params, tracked, cache, batch, attend=in_torch)
    with pytest.warns(RuntimeWarning, match=KERNEL):
        out, _ = fm.mla_layer(params, hidden, cache, batch, donate=True)
    assert_close(out, expected.detach())
    assert_close(cache.pages, stored.pages.detach())


def projected(tokens, constants, positions=None, device="cpu"):
    q, rows, weight = (
        torch.empty(shape, dtype=BF16, device=device)
        for shape in ((tokens, 4, 96), (tokens, 320), 256)
    )
    return Projected(q, rows, weight, None, torch.empty(32, device=device), positions, constants)


@pytest.mark.parametrize("kind", ["plain", "number", "tensor", "packed"])
def test_a_replay_launches_what_the_full_path_would(driver, kind):  # noqa: F811
    ops, full, batch, alive = driver.ops(), driver.ops(gpu=None), decodes(), []
    spec = fm.BlockScaled() if kind == "packed" else None
    dtype = {"plain": BF16, "packed": torch.uint8}.get(kind, torch.float8_e4m3fn)
    for layer, eps, given in itertools.product(range(3), (1e-5, 1e-6), (False, True)):
        scale = {"number": 0.5 * (layer + 1), "tensor": torch.ones(1)}.get(kind)
        pages = torch.empty(4, 16, spec.width(256, 64) if spec else 320, dtype=dtype)
        cache = fm.Cache(pages, latent_dim=256, rope_dim=64, scale=scale, format=spec)
        positions = torch.arange(2) if given else None
        alive.append((cache, batch, projected(2, Constants("halves", 1.0, eps), positions)))
        driver.launched, driver.built = [], 0
        ops.norm_rope_append(*alive[-1])
        assert driver.built == (layer == 0)
        full.norm_rope_append(*alive[-1])
        mine, theirs = driver.launched
        assert mine == theirs


def test_the_recorder_lists_it_as_one_step():
    tape = Tape(torch.device("meta"), TARGETS["sm_90"])
    new = projected(2, Constants("adjacent", 1.0, 1e-6), device="meta")
    cache = fm.Cache(new.rows.new_empty(4, 16, 320), latent_dim=256, rope_dim=64)
    batch = tree_map(lambda x: x.to("meta"), decodes())
    Recorder(tape, TORCH).using("triton", new.rows).norm_rope_append(cache, batch, new)
    (step,) = tape.steps
    assert (step.name, [launch.name for launch in step.launches]) == ("append", [KERNEL])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["host_batch", "device_batch"])
@pytest.mark.parametrize("query_rank", [None, 1536])
def test_a_decode_step_runs_few_kernels(kind, query_rank):
    from benchmarks.layer import kernels_of

    step = lite_step(1, kind, "cuda", replace(LITE, query_rank=query_rank), keys=2048)
    fm.mla_layer(*step, donate=True)
    names = [name for name, _ in kernels_of(lambda: fm.mla_layer(*step, donate=True))]
    assert names.count("norm_rope_append") == 1, names
    # A query rank adds a product and a norm, which is the only kernel of PyTorch's own.
    assert len(names) <= 12 + 2 * bool(query_rank), names
    assert sum("at::native" in name for name in names) == bool(query_rank), names


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["host_batch", "device_batch"])
@pytest.mark.parametrize("stored", [BF16, torch.float8_e4m3fn, fm.BlockScaled()], ids=str)
def test_a_cuda_graph_gives_the_bits_of_an_eager_step(kind, stored):
    params, hidden, plain, batch = lite_step(3, kind, "cuda")
    if isinstance(stored, fm.BlockScaled):
        pages = hidden.new_zeros(6, 64, stored.width(512, 64), dtype=torch.uint8)
        cache = replace(plain, pages=pages, format=stored)
    else:
        cache = replace(plain, pages=plain.pages.to(stored))
    before = cache.pages.clone()
    expected, written = fm.mla_layer(params, hidden, cache, batch)
    given = torch.zeros_like(hidden)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = fm.mla_layer(params, given, cache, batch, donate=True)
    assert torch.equal(cache.pages.view(torch.uint8), before.view(torch.uint8))
    given.copy_(hidden)
    graph.replay()
    assert torch.equal(out, expected)
    assert torch.equal(cache.pages.view(torch.uint8), written.pages.view(torch.uint8))
