"""`packed_layer` is `mla_layer` on fresh prompts."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.layer.packing import Paging
from tests.layer.test_layer import CONFIG, assert_close, make_params, normal

SPARSE = replace(CONFIG, top_k=6, index_heads=16, index_dim=32, index_pairing="halves")
CONFIGS = {
    "full": CONFIG,
    "plain": replace(CONFIG, query_rank=None, bias=False, query_growth=None),
    "no nope": replace(CONFIG, nope_dim=0),
    "no rope": replace(CONFIG, rope=fm.Rope(0)),
    "sparse": SPARSE,
}
LENGTHS = [19, 0, 1, 7]
# One-row pages would need a table larger than the rows.
SKEWED = [60, *[0] * 70, 1, 17]


def starts_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], device=device)


def through_a_cache(params, hidden, lengths, **options):
    config, table = params.config, [[i] for i in range(len(lengths))]

    def empty(latent, rope):
        pages = hidden.new_zeros(len(lengths), 64, latent + rope)
        return fm.Cache(pages, latent_dim=latent, rope_dim=rope)

    cache = empty(config.latent_dim, config.rope_dim)
    caches = (cache, empty(config.index_dim, 0)) if config.index_heads else cache
    return fm.mla_layer(params, hidden, caches, fm.host_batch(lengths, lengths, table), **options)[
        0
    ]


def with_gradients(layer, params, hidden, *arguments, **options):
    params, hidden = tree_map(lambda x: x.detach().requires_grad_(), (params, hidden))
    out, leaves = layer(params, hidden, *arguments, **options), tree_leaves((params, hidden))
    direction = normal(*out.shape, like=out)
    return out, *torch.autograd.grad(out, leaves, direction, materialize_grads=True)


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        size = theirs.detach().abs().max().clamp(min=1)
        assert_close(ours / size, theirs / size)


def windowed(config):
    mods = {"mask_mod": lambda r, h, q, k: q - k < 3 + r, "score_mod": fm.soft_cap(2.0)}
    return fm.mla(config.scale, max_keys=64, **mods)


@pytest.mark.parametrize(
    ("name", "own", "lengths"),
    [(name, None, LENGTHS) for name in CONFIGS]
    + [("full", "positions", LENGTHS), ("sparse", "positions", LENGTHS)]
    + [("full", "attend", LENGTHS), ("full", "attend", SKEWED), ("sparse", None, SKEWED)],
)
def test_values_and_gradients_are_those_of_fresh_prompts(name, own, lengths, device):
    params = make_params(device, config=CONFIGS[name])
    hidden = normal(sum(lengths), 24, like=params.o)
    given = {"attend": windowed(CONFIG), "positions": torch.arange(27, device=device) * 3 % 11}
    options = {own: given[own]} if own else {}
    expected = with_gradients(through_a_cache, params, hidden, lengths, **options)
    starts = starts_of(lengths, device)
    assert_all_close(with_gradients(fm.packed_layer, params, hidden, starts, **options), expected)
    with torch.no_grad():
        assert_close(fm.packed_layer(params, hidden, starts.tolist(), **options), expected[0])


def test_a_skewed_packing_needs_no_table_larger_than_its_rows():
    rows = torch.empty(8192, 32), torch.empty(8192, 16)
    table = Paging.of(starts_of([4096, *[1] * 4096], "cpu"), rows).batch.block_table
    assert table.shape == (4097, 4096 // 16)
    assert Paging.of(starts_of([4096, 4096], "cpu"), rows).slots is None


@pytest.mark.parametrize("name", ["full", "sparse"])
@pytest.mark.parametrize("real", [0, 9])
def test_padding_reaches_nothing(name, real, device):
    params = make_params(device, config=CONFIGS[name])
    hidden = normal(12, 24, like=params.o)
    hidden[real:] = torch.nan
    out, *gradients = with_gradients(fm.packed_layer, params, hidden, [0, real][: 1 + bool(real)])
    assert out[real:].equal(params.o_bias.expand(12 - real, -1))
    assert all(x.isfinite().all() for x in gradients) and not gradients[-1][real:].any()
    assert_close(out[:real], fm.packed_layer(params, hidden[:real], [0, real]))


@pytest.mark.parametrize("attend", [None, fm.mla(CONFIG.scale)], ids=["default", "own"])
def test_autocast_gives_float32_gradients_to_float32_parameters(attend, device):
    params = make_params(device)
    step = params, normal(27, 24, like=params.o), starts_of(LENGTHS, device)
    layer = torch.autocast(device, torch.bfloat16)(fm.packed_layer)
    found = with_gradients(layer, *step, attend=attend)
    assert [x.dtype for x in found] == [torch.bfloat16] + [torch.float32] * (len(found) - 1)
    for ours, exact in zip(found, with_gradients(fm.packed_layer, *step), strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()


def test_torch_func_maps_over_samples(device):
    params = make_params(device)
    gradient = torch.func.grad(lambda p, x: fm.packed_layer(p, x, [0, 4, 7]).square().sum())
    samples = normal(2, 7, 24, like=params.o)
    found = torch.func.vmap(gradient, (None, 0))(params, samples)
    assert_all_close([found.kv_b[1]], [gradient(params, samples[1]).kv_b])


@pytest.mark.parametrize(("gradients", "autocast"), [(False, False), (True, True)])
def test_one_graph_serves_every_packing(gradients, autocast, device):
    torch.compiler.reset()
    params, counter = make_params(device), CompileCounterWithBackend("aot_eager")
    layers = fm.packed_layer, torch.compile(fm.packed_layer, backend=counter, fullgraph=True)
    # The second has other sizes, which makes them symbols.
    for lengths in (LENGTHS, [4, 9], [5, 6, 7, 8, 9], [30]):
        step = params, normal(sum(lengths), 24, like=params.o), starts_of(lengths, device)
        cast = map(torch.autocast(device, torch.bfloat16, enabled=autocast), layers)
        expected, found = (with_gradients(f, *step) if gradients else [f(*step)] for f in cast)
        assert_all_close(found, expected)
    assert counter.frame_count == 2


def test_an_expression_compiles_with_a_graph_break(device):
    torch.compiler.reset()
    params, attend = make_params(device), windowed(CONFIG)
    step = params, normal(27, 24, like=params.o), starts_of(LENGTHS, "cpu")
    layers = torch.compile(fm.packed_layer, backend="eager"), fm.packed_layer
    assert_all_close(*(with_gradients(layer, *step, attend=attend) for layer in layers))


@pytest.mark.gpu
def test_the_host_never_waits():
    params = make_params("cuda", torch.bfloat16)
    hidden, starts = normal(27, 24, like=params.o).requires_grad_(), starts_of(LENGTHS, "cuda")
    direction = torch.ones_like(hidden)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            fm.packed_layer(params, hidden, starts).backward(direction)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [5, 3]}, r"rise from 0 .* it is \[0, 5, 8\]"),
        ({"starts": [0, 9]}, "at most the 8 tokens"),
        ({"starts": torch.tensor([0, 6, 5, 8])}, "must rise"),
        ({"starts": []}, "starts is empty"),
        ({"starts": [0, 8.0]}, r"starts\[1\] must be an integer"),
        ({"starts": torch.tensor([0.0, 8.0])}, "starts has dtype"),
        ({"starts": torch.tensor([[0, 8]])}, r"starts must be \[sequences \+ 1\]"),
        ({"hidden": torch.zeros(1, 8, 24)}, r"hidden must be \[tokens, hidden\]"),
        ({"hidden": torch.zeros(8, 24).bfloat16()}, "cast them to one dtype"),
        ({"positions": torch.arange(7)}, "one position per token"),
        ({"index": fm.indexer(6)}, "index is used only"),
        ({"attend": 3}, "attend"),
        ({"params": make_params(config=replace(SPARSE, index_heads=None))}, "use index_layer"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"params": make_params(), "hidden": torch.zeros(8, 24), "starts": [0, 8]}
    with pytest.raises((ValueError, TypeError), match=message):
        fm.packed_layer(**arguments | change)
