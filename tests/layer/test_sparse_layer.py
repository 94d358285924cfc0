"""The layer with an indexer: its selection, its two caches, ranks and compilers."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.testing import simulate_ranks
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

K, WIDTH = 5, 32
SPARSE = replace(CONFIG, top_k=K, index_heads=16, index_dim=WIDTH, index_pairing="halves")
PACKED = fm.BlockScaled(block=WIDTH, scales="page")


def without_indexer(params, top_k=K):
    config = replace(params.config, top_k=top_k, index_heads=None)
    tensors = {name: x for name, x in vars(params).items() if not name.startswith("index_")}
    return fm.LayerParams(**tensors | {"config": config})


def caches(params, packed=False):
    width, dtype = (PACKED.width(WIDTH, 0), torch.uint8) if packed else (WIDTH, None)
    pages, spec = params.o.new_zeros(7, 8, width, dtype=dtype), PACKED if packed else None
    return empty_cache(params), fm.Cache(pages, latent_dim=WIDTH, rope_dim=0, format=spec)


def sparse_prompts(params, shard=None, packed=False):
    hidden, _, batch = prompts(params, shard)
    return hidden, caches(params, packed), batch


def assert_same(found, expected):
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), atol=0, rtol=0)


@pytest.fixture
def params(device):
    return make_params(device, config=SPARSE)


@pytest.mark.parametrize(("kind", "picked"), [("deepseek_v32", 1), ("glm_moe_dsa", 0)])
def test_each_model_pairs_its_indexers_columns_in_its_own_way(device, kind, picked):
    """At position 1, (1, 0, 0, 0) turns towards column 2 by halves and column 1 by neighbours."""
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "q_lora_rank": 4, "qk_rope_head_dim": 4}
    index = {"index_topk": 1, "index_n_heads": 1, "index_head_dim": 4}
    config = fm.LayerConfig.from_hf({"model_type": kind} | sizes | index)
    eye = torch.eye(4, device=device)
    params = replace(
        fm.LayerParams.random(config, device=device),
        q_a=eye,
        index_q=eye,
        index_gates=eye[:1],
        index_norm=eye[0] * 0,
        index_norm_bias=eye[0] / 2,  # which is then the new token's key
    )
    cache = fm.Cache(torch.stack([eye[1], eye[0] * 0])[None], latent_dim=4, rope_dim=0)
    chosen, _ = fm.index_layer(params, eye[:1], cache, fm.host_batch([1], [2], [[0]]))
    assert chosen.selected.tolist() == [[picked]]


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_it_is_the_dense_layer_under_the_mask_of_its_selection(params, packed):
    hidden, pair, batch = sparse_prompts(params, packed=packed)
    chosen, index_cache = fm.index_layer(params, hidden, pair[1], batch)
    assert (chosen.selected >= 0).sum(1).tolist() == (batch.positions + 1).clamp(max=K).tolist()
    seen = torch.zeros(2, 19, 20, dtype=torch.bool, device=hidden.device)
    seen[batch.requests[:, None], batch.positions[:, None], chosen.selected] = True
    masked = fm.attention(SPARSE.scale, mask_mod=lambda request, head, q, k: seen[request, q, k])
    dense = without_indexer(params, None)
    expected, cache = fm.mla_layer(dense, hidden, pair[0], batch, attend=masked)
    out, written = fm.mla_layer(params, hidden, pair, batch)
    assert_close(out, expected)
    assert_same(written, (cache, index_cache))
    assert not any(pages.any() for pages in tree_leaves(pair))
    for sharing in (params, without_indexer(params)):
        assert_same(fm.mla_layer(sharing, hidden, pair[0], chosen), (out, cache))
    assert_same(fm.mla_layer(params, hidden, pair, batch, donate=True)[0], out)
    assert_same(pair, written)


def test_a_packed_cache_gives_the_selection_of_its_rounded_keys(params):
    hidden, (_, plain), batch = sparse_prompts(params)
    _, packed = fm.index_layer(params, hidden, caches(params, packed=True)[1], batch, donate=True)
    rounded = fm.gather(packed, batch).rows
    exact = fm.gather(fm.index_layer(params, hidden, plain, batch)[1], batch).rows
    torch.testing.assert_close(rounded, exact, atol=2**-10, rtol=2**-4)
    # A key of zeros is the same in both formats.
    blank = replace(params, index_norm=params.index_norm * 0, index_norm_bias=params.index_norm * 0)
    step, plain = (
        fm.host_batch([1, 1], [20, 8], TABLE),
        fm.append(plain, batch, rounded, donate=True),
    )
    found, expected = (fm.index_layer(blank, hidden[:2], x, step)[0] for x in (packed, plain))
    assert torch.equal(found.selected, expected.selected)


def test_short_contexts_run_densely_and_still_store_their_index_keys(params):
    hidden, pair, batch = sparse_prompts(params)
    short = fm.host_batch([K, 0], [K, 7], TABLE)
    assert fm.index_layer(params, hidden[:K], pair[1], short)[0].selected is None
    first, pair = fm.mla_layer(params, hidden[:K], pair, short)
    assert_same(fm.mla_layer(without_indexer(params), hidden[:K], pair[0], short)[0], first)
    rest, _ = fm.mla_layer(params, hidden[K:], pair, fm.host_batch([19 - K, 7], [19, 7], TABLE))
    assert_close(torch.cat([first, rest]), fm.mla_layer(params, hidden, caches(params), batch)[0])


def test_a_given_selection_is_used_and_index_keys_are_still_stored(params):
    hidden, pair, batch = sparse_prompts(params)
    own = fm.select(batch, batch.positions[:, None].int().to(hidden.device))
    out, written = fm.mla_layer(params, hidden, pair, own)
    alone = fm.mla(SPARSE.scale, mask_mod=fm.sliding_window(1))
    dense = without_indexer(params, None)
    assert_close(out, fm.mla_layer(dense, hidden, pair[0], batch, attend=alone)[0])
    chosen, index_cache = fm.index_layer(params, hidden, pair[1], own)
    assert_same(written[1], index_cache)
    assert chosen.selected.shape == (26, K)


def test_padding_in_a_device_batch_and_empty_batches(params, device):
    _, pair = fm.mla_layer(params, *sparse_prompts(params))
    hidden = normal(5, 24, like=params.o)
    hidden[3:] = torch.nan
    expected, stored = fm.mla_layer(params, hidden[:3], pair, fm.host_batch([2, 1], [21, 8], TABLE))
    out, written = fm.mla_layer(params, hidden, pair, on_device([0, 2, 3], [21, 8], 5, device))
    assert_close(out, torch.cat([expected, params.o_bias.expand(2, -1)]))
    torch.testing.assert_close(tree_leaves(written), tree_leaves(stored))
    for batch in (fm.host_batch([], [], []), on_device([0, 0, 0], [9, 0], 0, device)):
        assert fm.mla_layer(params, hidden[:0], pair, batch, donate=True)[0].shape == (0, 24)


def test_it_runs_on_every_backend(device, backend):
    params = make_params(device, torch.float16, SPARSE)
    hidden, pair, batch = sparse_prompts(params)
    index, attend = fm.indexer(K, backend=backend), fm.mla(SPARSE.scale, backend=backend)
    chosen, _ = fm.index_layer(params, hidden, pair[1], batch, index=index)
    expected, _ = fm.mla_layer(*tree_map(torch.Tensor.double, (params, hidden, pair[0])), chosen)
    assert_close(fm.mla_layer(params, hidden, pair, batch, attend=attend, index=index)[0], expected)


def test_gradients_are_those_of_a_fixed_selection(params):
    hidden, pair, batch = sparse_prompts(params)
    chosen, _ = fm.index_layer(params, hidden, pair[1], batch)

    def loss(params, *arguments):
        return fm.mla_layer(params, hidden, *arguments)[0].square().sum()

    found = torch.func.grad(loss)(params, pair, batch)
    assert_same(found, torch.func.grad(loss)(params, pair[0], chosen))
    assert found.q_a.any() and not found.index_q.any() and not found.index_k.any()
    params.kv_a.requires_grad_(), params.index_k.requires_grad_()
    out, (cache, index_cache) = fm.mla_layer(params, hidden, pair, batch, donate=True)
    assert cache.pages.requires_grad and not index_cache.pages.requires_grad
    assert index_cache.pages.any()
    assert_close(torch.autograd.grad(out.square().sum(), params.kv_a)[0], found.kv_a)


def test_split_heads_go_with_a_split_context(params, device):
    token = normal(2, 24, like=params.o)

    def two_steps(params, shard, **options):
        first, pair = fm.mla_layer(params, *sparse_prompts(params, shard), **options, donate=True)
        batch = on_device([0, 1, 2], [20, 8], 2, device, shard)
        return torch.cat([first, fm.mla_layer(params, token, pair, batch, **options)[0]])

    def one_rank(group):
        own, shard = fm.split_heads(params, group.rank(), 2), fm.Shard(group.rank(), 2)
        assert own.index_q is params.index_q
        attend = fm.mla(SPARSE.scale, group=group, heads="sharded")
        return two_steps(own, shard, attend=attend, index=fm.indexer(K, group=group))

    assert_close(sum(simulate_ranks(2, one_rank)), two_steps(params, None))


def two_layers(params, shared, hidden, pair, second, batch):
    out, _ = fm.mla_layer(params, hidden, pair, batch, donate=True)
    chosen, _ = fm.index_layer(params, hidden, pair[1], batch, donate=True)
    return out + fm.mla_layer(shared, out, second, chosen, donate=True)[0]


@pytest.mark.parametrize(
    "host", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["host", "device"]
)
def test_it_compiles_whole_and_not_for_each_step(params, device, host):
    torch.compiler.reset()
    counter, layers = CompileCounterWithBackend("aot_eager"), (params, without_indexer(params))
    compiled = torch.compile(two_layers, backend=counter, fullgraph=True)
    mine, theirs = ((caches(params, packed=host), empty_cache(params)) for _ in range(2))
    for step in range(1, 6):
        hidden, lengths = normal(3, 24, like=params.o).roll(step, 1), [2 * step, step]
        batch = fm.host_batch([2, 1], lengths, TABLE)
        batch = batch if host else on_device([0, 2, 3], lengths, 3, device)
        expected = two_layers(*layers, hidden, *theirs, batch)
        assert_close(compiled(*layers, hidden, *mine, batch), expected)
    assert counter.frame_count == 1


@pytest.mark.thorough
def test_a_compiled_layer_notices_when_it_comes_to_need_a_selection(params):
    torch.compiler.reset()
    compiled = torch.compile(fm.mla_layer, backend="aot_eager", fullgraph=True)
    arguments = without_indexer(params), normal(1, 24, like=params.o), empty_cache(params)
    short, long = (fm.host_batch([1], [length], TABLE[:1]) for length in (K, K + 1))
    assert_close(compiled(*arguments, short)[0], fm.mla_layer(*arguments, short)[0])
    with pytest.raises(ValueError, match="has no selection"):
        compiled(*arguments, long)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_cuda_graph_replays_decode(compiled, packed):
    torch.compiler.reset()
    layer = torch.compile(fm.mla_layer, fullgraph=True) if compiled else fm.mla_layer
    params = make_params("cuda", config=SPARSE)
    _, pair = fm.mla_layer(params, *sparse_prompts(params, packed=packed))
    hidden = normal(3, 24, like=params.o)
    hidden[2] = torch.nan
    expected, _ = fm.mla_layer(params, hidden[:2], pair, fm.host_batch([1, 1], [20, 8], TABLE))

    starts, lengths, table = (torch.tensor(x).int().cuda() for x in ([0, 0, 0], [0, 0], TABLE))
    batch = fm.device_batch(starts, lengths, table, tokens=3, max_query_len=1)
    layer(params, hidden, pair, batch, donate=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = layer(params, hidden, pair, batch, donate=True)
    starts.copy_(torch.tensor([0, 1, 2]))
    lengths.copy_(torch.tensor([20, 8]))
    graph.replay()
    assert_close(out[:2], expected)
    assert torch.equal(out[2], params.o_bias)


def failing(*arguments):
    raise ValueError("my own")


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, c: {"cache": c[0]}, "top_k = 5 keys.*has no selection"),
        (lambda p, c: {"cache": c[0], "index": fm.indexer(K)}, "index is used only"),
        (lambda p, c: {"cache": c[::-1]}, r"cache\[1\] has latent_dim=32 and rope_dim=16"),
        (lambda p, c: {"cache": (c[0], None)}, r"cache\[1\] must be a Cache"),
        (lambda p, c: {"cache": (*c, c[1])}, "got 3 items"),
        (lambda p, c: {"cache": (c[0], replace(c[1], pages=c[1].pages[:2]))}, "not a page"),
        (lambda p, c: {"params": without_indexer(p)}, "has no indexer"),
        (lambda p, c: {"index": fm.indexer(K + 1)}, "index keeps 6 keys"),
        (lambda p, c: {"index": failing}, "index must be made by"),
        (lambda p, c: {"attend": failing}, "my own"),
        (lambda p, c: {"attend": fm.chunked(fm.attention(SPARSE.scale), 3)}, "max_keys"),
        (
            lambda p, c: {
                "batch": fm.host_batch([1, 1], [19, 7], TABLE, shard=fm.Shard(0, 2)),
                "attend": fm.attention(SPARSE.scale),
            },
            "give indexer the ranks' group",
        ),
    ],
)
def test_an_error_leaves_both_caches_as_they_were(change, message, packed):
    hidden, pair, _ = sparse_prompts(params := make_params(config=SPARSE), packed=packed)
    batch = fm.host_batch([1, 1], [19, 7], TABLE)
    arguments = {"params": params, "hidden": hidden[:2], "cache": pair, "batch": batch}
    with pytest.raises((ValueError, TypeError), match=message):
        fm.mla_layer(**arguments | change(params, pair), donate=True)
    assert not any(pages.any() for pages in tree_leaves(pair))


@pytest.mark.parametrize("training", [False, True], ids=["serving", "training"])
@pytest.mark.parametrize("leaf", [0, 1], ids=["cache", "index_cache"])
def test_if_autograd_forbids_one_write_neither_cache_changes(leaf, training):
    hidden, pair, _ = sparse_prompts(params := make_params(config=SPARSE))
    batch, hidden = fm.host_batch([1, 1], [19, 7], TABLE), hidden[:2].requires_grad_(training)
    pair[leaf].pages.requires_grad_()
    with pytest.raises(ValueError, match="use donate=False"):
        fm.mla_layer(params, hidden, pair, batch, donate=True)
    assert not any(pages.any() for pages in tree_leaves(pair))
    assert all(pages.grad_fn is None for pages in tree_leaves(pair))


@pytest.mark.parametrize("captured", [0, 1], ids=["cache", "index_cache"])
def test_if_torch_func_forbids_one_write_neither_cache_changes(captured):
    hidden, outer, batch = sparse_prompts(params := make_params(config=SPARSE))

    def loss(hidden):
        pair = [*caches(params)]
        pair[captured] = outer[captured]
        with pytest.raises(ValueError, match="use donate=False"):
            fm.mla_layer(params, hidden, tuple(pair), batch, donate=True)
        assert not any(pages.any() for pages in tree_leaves(pair))
        return hidden.sum()

    torch.func.grad(loss)(hidden)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": None}, "index_heads needs a top_k"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"query_rank": None}, "and a query_rank"),
        ({"index_dim": 8}, "index_dim is 8"),
        ({"index_pairing": None}, "index_pairing must be one of"),
    ],
)
def test_bad_configs_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        replace(SPARSE, **change)


def test_values_print_and_pickle():
    params = make_params(config=SPARSE)
    assert eval(repr(SPARSE), vars(fm)) == SPARSE
    restored = pickle.loads(pickle.dumps(params))
    assert_same(*(fm.mla_layer(own, *sparse_prompts(params)) for own in (params, restored)))
    with pytest.raises(ValueError, match=r"class IndexedLayerParams.*index_heads=None"):
        replace(params, config=CONFIG)
