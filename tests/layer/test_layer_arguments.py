"""`positions`, the scale of `attend`, and what an error leaves of a donated cache."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcmla as fm
from funcmla.layer import attend as inspection
from funcmla.layer import donation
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


@pytest.fixture(autouse=True)
def nothing_warned_of_yet():
    inspection._warn.cache_clear()


def whole(params, hidden, **options):
    batch = fm.host_batch([len(hidden)], [len(hidden)], TABLE[:1])
    return fm.mla_layer(params, hidden, empty_cache(params), batch, **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_branch_of_a_tree_equals_its_own_sequence(device, compiled):
    params = make_params(device)
    hidden = normal(9, 24, like=params.o)
    _, cache = whole(params, hidden[:6])
    ancestors = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], device=device).bool()
    tree = fm.tree_mask(ancestors, torch.tensor([6], device=device))
    layer = fm.mla_layer
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    # The second child is stored at 8, where `query_growth` would take effect.
    out, _ = layer(
        params,
        hidden[6:],
        cache,
        fm.host_batch([3], [9], TABLE[:1]),
        attend=fm.mla(CONFIG.scale, mask_mod=tree),
        positions=torch.tensor([6, 7, 7], device=device),
    )
    assert_close(out[:2], whole(params, hidden[:8])[0][6:])
    assert_close(out[2], whole(params, hidden[[0, 1, 2, 3, 4, 5, 6, 8]])[0][7])


def test_packed_documents_equal_separate_ones(device):
    params = make_params(device)
    hidden = normal(20, 24, like=params.o)
    apart = fm.attention(CONFIG.scale, mask_mod=lambda r, h, q, k: q // 10 == k // 10)
    positions = torch.arange(20, dtype=torch.int32, device=device) % 10
    out, _ = whole(params, hidden, attend=apart, positions=positions)
    assert_close(out, torch.cat([whole(params, part)[0] for part in hidden.split(10)]))


def test_the_batch_and_not_positions_says_what_is_padding(device):
    params = make_params(device, config=replace(CONFIG, query_growth=None))
    hidden = normal(3, 24, like=params.o)
    hidden[2] = torch.nan
    arguments = hidden, empty_cache(params), on_device([0, 2, 2], [2, 0], 3, device)
    shifted = torch.tensor([-1, 0, 5], device=device)
    out, _ = fm.mla_layer(params, *arguments, positions=shifted)
    assert_close(out, fm.mla_layer(params, *arguments)[0])


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (torch.zeros(1).long(), "positions has 1 entries but hidden has 26"),
        (torch.zeros(1, 26).long(), r"positions must be \[tokens\]"),
        (torch.zeros(26), "positions has dtype torch.float32"),
        (torch.zeros(26, device="meta").long(), "positions is on device meta"),
        (list(range(26)), "positions must be a Tensor"),
    ],
)
def test_bad_positions_are_named(positions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fm.mla_layer(params := make_params(), *prompts(params), positions=positions)


@fm.partition
def all_to_the_last(lengths, first, last):
    return [fm.Part(last, lengths.spans)]


NESTINGS = {
    "attention": fm.attention,
    "mla": fm.mla,
    "deep": lambda scale: fm.jit(fm.chunked(fm.absorb(fm.attention(scale)), 8)),
    "one side": lambda scale: fm.route(fm.absorb(fm.attention(CONFIG.scale)), fm.attention(scale)),
    "partition": lambda scale: all_to_the_last(fm.attention(CONFIG.scale), fm.attention(scale)),
}


def scale_warnings(caught):
    return [str(warning.message) for warning in caught if "scale" in str(warning.message)]


@pytest.mark.parametrize("nesting", NESTINGS)
def test_another_scale_gets_one_warning_that_names_both(nesting, recwarn):
    warnings.simplefilter("always")
    params = make_params()
    for scale in (0.2, 0.2000001, 0.125, 0.125):
        fm.mla_layer(params, *prompts(params), attend=NESTINGS[nesting](scale))
    (message,) = scale_warnings(recwarn)
    assert "scale 0.125" in message and "scale is 0.2," in message
    assert recwarn[0].filename == __file__


@pytest.mark.parametrize("built_inside", [False, True])
def test_another_scale_is_warned_of_in_a_whole_graph(built_inside, recwarn):
    warnings.simplefilter("always")
    torch.compiler.reset()
    params = make_params()

    @torch.compile(backend="eager", fullgraph=True)
    def layer(arguments, attend):
        attend = fm.absorb(fm.attention(0.5)) if built_inside else attend
        return fm.mla_layer(params, *arguments, attend=attend)[0]

    for scale in (0.2, 0.5, 0.5):
        out = layer(prompts(params), fm.mla(scale))
    (message,) = scale_warnings(recwarn)
    assert "scale 0.5" in message and "scale is 0.2," in message
    assert_close(out, fm.mla_layer(params, *prompts(params), attend=fm.mla(0.5))[0])


def fails(*_):
    raise KeyboardInterrupt


def filled(params, dtype=torch.float32):
    cache = empty_cache(params, dtype)
    cache.pages.copy_(normal(*cache.pages.shape, like=params.o))
    return cache, cache.pages.clone()


FAILING = {
    "function": lambda backend: fm.jit(fails, backend=backend),
    "result": lambda backend: fm.jit(lambda *_: None, backend=backend),
    "nested": lambda backend: fm.jit(fm.absorb(fails), backend=backend),
    "mod": lambda backend: fm.mla(CONFIG.scale, mask_mod=fails, backend=backend),
}


@pytest.mark.parametrize("host", [True, False], ids=["host_batch", "device_batch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("fault", FAILING)
def test_an_error_leaves_a_donated_cache_as_it_was(device, backend, fault, dtype, host):
    params = make_params(device)
    cache, before = filled(params, dtype)
    batch = (
        fm.host_batch([2, 2], [9, 2], TABLE) if host else on_device([0, 2, 3], [9, 2], 4, device)
    )
    hidden, attend = normal(4, 24, like=params.o), FAILING[fault](backend)
    with pytest.raises((KeyboardInterrupt, TypeError, ValueError)):
        fm.mla_layer(params, hidden, cache, batch, attend=attend, donate=True)
    assert torch.equal(cache.pages.view(torch.uint8), before.view(torch.uint8))


def test_too_few_slopes_leave_a_donated_cache_as_it_was(device, backend):
    # On a GPU, PyTorch's own indexing would end the process's use of CUDA.
    device = "cpu" if backend == "torch" else device
    params = make_params(device)
    (cache, before), (hidden, _, batch) = filled(params), prompts(params)
    attend = fm.mla(CONFIG.scale, score_mod=fm.alibi(hidden.new_ones(2)), backend=backend)
    with pytest.raises((IndexError, ValueError)):
        fm.mla_layer(params, hidden, cache, batch, attend=attend, donate=True)
    assert torch.equal(cache.pages, before)


def test_a_prefill_that_runs_out_of_memory_leaves_a_donated_cache_as_it_was():
    params = make_params()
    (cache, before), (hidden, _, batch) = filled(params), prompts(params)

    class FullOnceWritten(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bmm.default and not torch.equal(cache.pages, before):
                raise torch.OutOfMemoryError
            return func(*args, **(kwargs or {}))

    with pytest.raises(torch.OutOfMemoryError), FullOnceWritten():
        fm.mla_layer(params, hidden, cache, batch, donate=True)
    assert torch.equal(cache.pages, before)


def test_a_refusal_under_gradients_leaves_a_donated_cache_out_of_the_graph():
    params = make_params(dtype=torch.float64)
    params.kv_a.requires_grad_()
    (cache, before), (hidden, _, batch) = filled(params, torch.float64), prompts(params)
    attend = fm.mla(CONFIG.scale, backend="triton")
    with pytest.raises(ValueError, match="cannot run"):
        fm.mla_layer(params, hidden, cache, batch, attend=attend, donate=True)
    assert torch.equal(cache.pages, before) and not cache.pages.requires_grad
    expected = fm.mla_layer(params, hidden, cache, batch)
    out, _ = fm.mla_layer(params, hidden, cache, batch, donate=True)
    assert torch.equal(cache.pages, expected[1].pages)
    assert_close(*(torch.autograd.grad(x.sum(), params.kv_a)[0] for x in (out, expected[0])))


@pytest.mark.parametrize("name", ["hidden", "kv_a", "kv_b", "o", "o_bias"])
def test_arguments_that_lie_in_the_donated_pages_are_read_first(device, name):
    params = make_params(device)
    hidden, _, _ = prompts(params)
    pages = normal(12, 8, 48, like=hidden) / 8
    cache = fm.Cache(pages, latent_dim=32, rope_dim=16)
    batch = fm.host_batch([26], [26], [[0, 1, 2, 3]])
    value = hidden if name == "hidden" else getattr(params, name)
    inside = pages.flatten()[: value.numel()].view(value.shape)
    if name == "hidden":
        hidden = inside
    else:
        params = replace(params, **{name: inside})
    expected, written = fm.mla_layer(params, hidden, cache, batch)
    out, _ = fm.mla_layer(params, hidden, cache, batch, donate=True)
    assert_close(out, expected)
    assert torch.equal(pages, written.pages)


def test_plain_decode_saves_no_rows(monkeypatch):
    monkeypatch.setattr(donation, "slots", None)
    params = make_params()
    step = normal(2, 24, like=params.o), empty_cache(params), fm.host_batch([1, 1], [9, 2], TABLE)
    mods = {"mask_mod": fm.sliding_window(4), "score_mod": fm.soft_cap(9.0)}
    for attend in (None, fm.mla(CONFIG.scale, **mods)):
        fm.mla_layer(params, *step, attend=attend, donate=True)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_donating_step_with_a_users_mod():
    params = make_params("cuda")
    (cache, before), hidden = filled(params), normal(3, 24, like=params.o)
    attend = fm.mla(CONFIG.scale, mask_mod=lambda request, head, q_pos, k_pos: k_pos != 1)
    step = params, hidden, cache, on_device([0, 2, 3], [9, 3], 3, "cuda")
    expected, _ = fm.mla_layer(*step, attend=attend, donate=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = fm.mla_layer(*step, attend=attend, donate=True)
    cache.pages.copy_(before)
    graph.replay()
    assert_close(out, expected)
