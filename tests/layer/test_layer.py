"""The layer as a function: purity, batches, dtypes, gradients, ranks and compilers."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.testing import simulate_ranks
from funcmla.testing.tolerances import TOLERANCES

CONFIG = fm.LayerConfig(
    hidden_dim=24,
    heads=4,
    latent_dim=32,
    nope_dim=16,
    value_dim=16,
    rope=fm.Rope(16, stretch=fm.Yarn(4, 16), amplitude=1.1),
    scale=0.2,
    query_rank=12,
    bias=True,
    latent_scale=0.9,
    query_growth=(0.1, 8),
)
TABLE = [[4, 1, 6], [0, 5, 3]]


def normal(*shape, like):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(like.device, like.dtype)


def make_params(device="cpu", dtype=torch.float32, config=CONFIG):
    """Norms of 1 and biases of 0 would hide their own misuse."""
    params = fm.LayerParams.random(config, dtype=dtype, device=device)
    return tree_map(lambda x: x + normal(len(x), like=x) / 4 if x.ndim == 1 else x, params)


def empty_cache(params, dtype=None, scale=None):
    latent, rope = params.config.latent_dim, params.config.rope_dim
    pages = params.o.new_zeros(7, 8, latent + rope, dtype=dtype)
    return fm.Cache(pages, latent_dim=latent, rope_dim=rope, scale=scale)


def prompts(params, shard=None):
    hidden = normal(26, params.config.hidden_dim, like=params.o)
    batch = fm.host_batch([19, 7], [19, 7], TABLE, shard=shard or fm.Shard())
    return hidden, empty_cache(params), batch


def on_device(query_start, seq_lens, tokens, device, shard=None):
    tensors = (torch.tensor(x, device=device).int() for x in (query_start, seq_lens, TABLE))
    return fm.device_batch(*tensors, tokens=tokens, max_query_len=2, shard=shard or fm.Shard())


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


def test_only_a_donated_cache_is_changed(device):
    params = make_params(device)
    hidden, cache, batch = prompts(params)
    before = tree_map(torch.clone, (params, hidden, cache))
    out, written = fm.mla_layer(params, hidden, cache, batch)
    assert all(map(torch.equal, tree_leaves(before), tree_leaves((params, hidden, cache))))
    again, donated = fm.mla_layer(params, hidden, cache, batch, donate=True)
    assert donated.pages is cache.pages and cache.pages.any()
    assert torch.equal(again, out) and torch.equal(cache.pages, written.pages)


def test_it_takes_any_attention_function(device):
    params, definition = make_params(device), fm.attention(CONFIG.scale)

    def own(q, cache, batch, weights):
        assert q.shape == (26, 4, 32)
        return definition(q, cache, batch, weights)

    expected, _ = fm.mla_layer(params, *prompts(params))
    for attend in (own, fm.absorb(definition), fm.chunked(definition, 8)):
        assert_close(fm.mla_layer(params, *prompts(params), attend=attend)[0], expected)
    blind = fm.attention(CONFIG.scale, mask_mod=lambda request, head, q_pos, k_pos: k_pos < 0)
    out, _ = fm.mla_layer(params, *prompts(params), attend=blind)
    assert torch.equal(out, params.o_bias.expand_as(out))


def test_it_runs_on_every_backend(device, backend):
    params = make_params(device, torch.float16)
    exact = tree_map(torch.Tensor.double, (params, *prompts(params)[:2]))
    expected, _ = fm.mla_layer(*exact, prompts(params)[2])
    attend = fm.mla(CONFIG.scale, backend=backend)
    assert_close(fm.mla_layer(params, *prompts(params), attend=attend)[0], expected)


def test_padding_reaches_neither_the_output_nor_the_cache_nor_a_gradient(device):
    params = make_params(device)
    _, cache = fm.mla_layer(params, *prompts(params))
    hidden = normal(5, 24, like=params.o)
    hidden[3:] = torch.nan
    expected, stored = fm.mla_layer(
        params, hidden[:3], cache, fm.host_batch([2, 1], [21, 8], TABLE)
    )
    batch = on_device([0, 2, 3], [21, 8], 5, device)
    out, written = fm.mla_layer(params, hidden, cache, batch)
    assert_close(out, torch.cat([expected, params.o_bias.expand(2, -1)]))
    assert_close(written.pages, stored.pages)
    grads = torch.func.grad(lambda p: fm.mla_layer(p, hidden, cache, batch)[0].sum())(params)
    assert all(grad.isfinite().all() for grad in tree_leaves(grads))


def test_empty_batches(device):
    params = make_params(device)
    hidden, cache, _ = prompts(params)
    idle = fm.host_batch([0, 0], [5, 0], TABLE), on_device([0, 0, 0], [5, 0], 0, device)
    for batch in (fm.host_batch([], [], []), *idle):
        out, written = fm.mla_layer(params, hidden[:0], cache, batch, donate=True)
        assert out.shape == (0, 24) and not written.pages.any()


@pytest.mark.parametrize("change", [{"nope_dim": 0}, {"rope": fm.Rope(0)}])
def test_either_part_of_a_key_may_be_absent(device, change):
    params = make_params(device, config=replace(CONFIG, **change))
    hidden, cache, batch = prompts(params)
    whole, _ = fm.mla_layer(params, hidden, cache, batch)
    _, cache = fm.mla_layer(params, hidden[:18], cache, fm.host_batch([18], [18], TABLE[:1]))
    last, _ = fm.mla_layer(params, hidden[18:19], cache, fm.host_batch([1], [19], TABLE[:1]))
    assert_close(last, whole[18:19])


def test_bfloat16_is_close_to_float64(device):
    params = make_params(device, torch.bfloat16)
    hidden, cache, batch = prompts(params)
    out, _ = fm.mla_layer(params, hidden, cache, batch)
    exact, _ = fm.mla_layer(*tree_map(torch.Tensor.double, (params, hidden, cache)), batch)
    assert out.dtype == torch.bfloat16
    assert_close(out, exact)


def test_autocast_changes_nothing(device):
    params = make_params(device)
    with torch.autocast(device, torch.bfloat16):
        out, _ = fm.mla_layer(params, *prompts(params))
    assert torch.equal(out, fm.mla_layer(params, *prompts(params))[0])


def test_a_float8_cache_is_read_as_it_was_stored(device):
    params = make_params(device)
    hidden, plain, batch = prompts(params)
    out, cache = fm.mla_layer(params, hidden, empty_cache(params, torch.float8_e4m3fn, 0.5), batch)
    rounded = replace(plain, pages=cache.pages.float() * 0.5)

    def over_rounded(q, _, batch, weights):
        return fm.attention(CONFIG.scale)(q, rounded, batch, weights)

    expected, exact = fm.mla_layer(params, hidden, plain, batch, attend=over_rounded)
    assert_close(out, expected)
    torch.testing.assert_close(rounded.pages, exact.pages, atol=2**-10, rtol=2**-4)


def test_the_gradient_of_each_parameter_is_the_slope_of_the_loss(device):
    params = make_params(device, torch.float64)
    arguments = prompts(params)

    def loss(params):
        return fm.mla_layer(params, *arguments)[0].square().mean()

    grads = torch.func.grad(loss)(params)
    assert grads.config == CONFIG and len(tree_leaves(grads)) == 10
    for name in vars(params).keys() - {"config"}:
        value = getattr(params, name)
        step = 1e-6 * normal(*value.shape, like=value)
        up, down = (loss(replace(params, **{name: value + x})) for x in (step, -step))
        assert (up - down).item() == pytest.approx(
            2 * (getattr(grads, name) * step).sum().item(), rel=1e-6, abs=1e-14
        ), name


@pytest.mark.parametrize("world", [1, 2, 4])
@pytest.mark.parametrize("query_rank", [None, 12])
def test_the_ranks_outputs_sum_to_the_whole(device, world, query_rank):
    params = make_params(device, config=replace(CONFIG, query_rank=query_rank))
    whole, cache = fm.mla_layer(params, *prompts(params))
    shares = [fm.split_heads(params, rank, world) for rank in range(world)]
    outs, caches = zip(*(fm.mla_layer(share, *prompts(params)) for share in shares), strict=True)
    assert_close(sum(outs), whole)
    assert all(torch.equal(own.pages, cache.pages) for own in caches)
    assert torch.equal(torch.cat([share.kv_b for share in shares]), params.kv_b)
    assert shares[0].o.untyped_storage().nbytes() * world == params.o.nbytes


def test_split_heads_go_with_a_split_context(device):
    params = make_params(device)
    token = normal(2, 24, like=params.o)

    def two_steps(params, shard, attend):
        first, cache = fm.mla_layer(params, *prompts(params, shard), attend=attend, donate=True)
        batch = on_device([0, 1, 2], [20, 8], 2, device, shard)
        return torch.cat([first, fm.mla_layer(params, token, cache, batch, attend=attend)[0]])

    def one_rank(group):
        always_expanded = fm.chunked(
            fm.dcp(fm.attention(CONFIG.scale), group, move="keys", heads="sharded"), 8
        )
        own, shard = fm.split_heads(params, group.rank(), 2), fm.Shard(group.rank(), 2)
        expanded, _ = fm.mla_layer(own, *prompts(own, shard), attend=always_expanded)
        return two_steps(own, shard, fm.mla(CONFIG.scale, group=group, heads="sharded")), expanded

    preset, expanded = map(sum, zip(*simulate_ranks(2, one_rank), strict=True))
    expected = two_steps(params, None, None)
    assert_close(preset, expected)
    assert_close(expanded, expected[:26])


@pytest.mark.parametrize("heads", ["replicated", "sharded"])
def test_ranks_that_share_a_context_get_the_gradients_of_one(device, heads):
    def gradients(group):
        params = tree_map(torch.Tensor.requires_grad_, make_params(device))
        shard = group and fm.Shard(group.rank(), 2)
        own = fm.split_heads(params, group.rank(), 2) if group and heads == "sharded" else params
        hidden, *rest = prompts(own, shard)
        attend = group and fm.mla(CONFIG.scale, group=group, heads=heads)
        out, _ = fm.mla_layer(own, hidden.requires_grad_(), *rest, attend=attend)
        leaves = hidden, *tree_leaves(params)
        return torch.autograd.grad(out, leaves, normal(26, 24, like=out), materialize_grads=True)

    found = simulate_ranks(2, gradients)
    if heads == "sharded":
        found = [[*map(sum, zip(*found, strict=True))]]
    for each in found:
        torch.testing.assert_close([*each], [*gradients(None)], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("host", [True, False], ids=["host_batch", "device_batch"])
def test_it_compiles_whole_and_not_for_each_step(device, host):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fm.mla_layer, backend=counter, fullgraph=True)
    layers = make_params(device), make_params(device, config=replace(CONFIG))
    mine, theirs = empty_cache(layers[0]), empty_cache(layers[0])
    for step, params in enumerate(layers * 2, 1):
        hidden, lengths = normal(3, 24, like=params.o) * step, [2 * step, step]
        batch = fm.host_batch([2, 1], lengths, TABLE)
        batch = batch if host else on_device([0, 2, 3], lengths, 3, device)
        out, _ = compiled(params, hidden, mine, batch, donate=True)
        assert_close(out, fm.mla_layer(params, hidden, theirs, batch, donate=True)[0])
    assert_close(mine.pages, theirs.pages)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_cuda_graph_replays_bfloat16_decode(compiled):
    torch.compiler.reset()
    layer = torch.compile(fm.mla_layer, fullgraph=True) if compiled else fm.mla_layer
    config = replace(CONFIG, latent_dim=512, rope=replace(CONFIG.rope, dim=64), scale=80**-0.5)
    params = make_params("cuda", torch.bfloat16, config)
    _, cache = fm.mla_layer(params, *prompts(params))
    hidden = normal(3, 24, like=params.o)
    hidden[2] = torch.nan
    exact = tree_map(torch.Tensor.double, (params, hidden[:2], cache))
    expected, _ = fm.mla_layer(*exact, fm.host_batch([1, 1], [20, 8], TABLE))

    starts, lengths, table = (torch.tensor(x).int().cuda() for x in ([0, 0, 0], [0, 0], TABLE))
    batch = fm.device_batch(starts, lengths, table, tokens=3, max_query_len=1)
    layer(params, hidden, cache, batch, donate=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = layer(params, hidden, cache, batch, donate=True)
    starts.copy_(torch.tensor([0, 1, 2]))
    lengths.copy_(torch.tensor([20, 8]))
    graph.replay()
    assert_close(out[:2], expected)
    assert torch.equal(out[2], params.o_bias)


def test_values_print_and_pickle():
    params = make_params()
    assert eval(repr(CONFIG), vars(fm)) == CONFIG
    assert "kv_b=float32[128, 32]" in repr(params)
    restored = pickle.loads(pickle.dumps(params))
    outs = (fm.mla_layer(own, *prompts(params))[0] for own in (params, restored))
    assert torch.equal(*outs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"hidden": a["hidden"][None]}, r"hidden must be \[tokens, hidden\]"),
        (lambda a: {"hidden": a["hidden"][1:]}, "hidden has 25 tokens but batch has 26"),
        (lambda a: {"hidden": a["hidden"][:, 1:]}, "hidden is 23 wide.* 24"),
        (lambda a: {"hidden": a["hidden"].half()}, "hidden has dtype torch.float16 but params"),
        (lambda a: {"cache": replace(a["cache"], latent_dim=40, rope_dim=8)}, "needs 32 and 16"),
        (lambda a: {"cache": tree_map(torch.Tensor.half, a["cache"])}, "but cache.pages has"),
        (lambda a: {"params": CONFIG}, "params must be a LayerParams"),
        (lambda a: {"params": tree_map(lambda x: x[:24], a["params"])}, "params.q_b has shape"),
        (lambda a: {"batch": fm.host_batch([26], [26], [[0, 1, 2, 9]])}, "not a page"),
        (lambda a: {"batch": prompts(a["params"], fm.Shard(0, 2))[2]}, "only part of the keys"),
        (lambda a: {"attend": fm.chunked(fm.attention(1.0), 3)}, "max_keys"),
        (lambda a: {"attend": "flash"}, "attend must be an attention function"),
        (lambda a: {"donate": 1}, "donate must be a bool"),
    ],
)
def test_bad_input_is_refused_before_the_cache_is_written(change, message):
    hidden, cache, batch = prompts(params := make_params())
    arguments = {"params": params, "hidden": hidden, "cache": cache, "batch": batch, "donate": True}
    arguments |= change(arguments)
    with pytest.raises((ValueError, TypeError), match=message):
        fm.mla_layer(**arguments)
    assert not arguments["cache"].pages.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: fm.split_heads(p, 0, 3), "world must divide the layer's 4 heads, got 3"),
        (lambda p: fm.split_heads(p, 2, 2), "rank must be below world = 2"),
        (lambda p: replace(p, q_norm=None), "params.q_norm must be a Tensor"),
        (lambda p: replace(p, o=p.o.half()), "params.o has dtype torch.float16"),
        (lambda p: replace(p, config=replace(CONFIG, bias=False)), "params.q_a_bias is given"),
        (lambda p: replace(CONFIG, heads=0), "heads must be at least 1"),
        (lambda p: replace(CONFIG, query_growth=0.1), "query_growth must be a pair"),
        (lambda p: fm.LayerParams.random(CONFIG, dtype=torch.int8), "dtype is torch.int8"),
    ],
)
def test_bad_values_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(make_params())
