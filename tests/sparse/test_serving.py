"""One batch over many layers, under `torch.compile`, and in CUDA graphs."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import funcmla as fm
from funcmla.testing import assert_equal_states
from properties.test_sinks import with_one_more_key
from tests.helpers import assert_same_bits
from tests.sparse.inputs import best_positions, index_step, sparse_step

batches = pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
storages = pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layers_of(sparse):
    """Layers with lists of their own. The third's are shorter, and the last shares the first's."""
    lists = sparse.lists
    others = lists.flip(0), lists[:, 3:].contiguous(), lists.where(lists % 2 == 0, -1), lists
    return [sparse, *(sparse.having(lists=x) for x in others)]


@batches
@pytest.mark.parametrize("into", [False, True], ids=["returned", "out"])
def test_layers_share_a_batch_but_not_its_selection(backend, device, on_device, into):
    first = sparse_step(backend, device, (1, 2), (70, 40))
    batch, mla = (
        first.case.inputs(device=device, on_device=on_device).batch,
        fm.mla(first.case.scale, backend=backend),
    )
    dense = first.case.inputs(values=first.values)
    states, expected = [], []
    for i, layer in enumerate(layers_of(first)):
        q, cache, _, weights = layer.inputs()
        out = {"out": q.new_empty(3, *weights.uv.shape[:2])} if into else {}
        states.append(mla(q, cache, fm.select(batch, layer.lists), weights, **out))
        expected.append(layer.expected())
        assert not into or states[-1].out is out["out"]
        if i % 2:
            out = {"out": torch.empty_like(states[-1].out)} if into else {}
            states.append(mla(q, dense.cache, batch, weights, **out))
            expected.append(first.case.expected(first.values))
    for state, exact in zip(states, expected, strict=True):
        assert_equal_states(state, exact)


@batches
def test_layers_index_their_own_keys_through_one_batch(backend, device, on_device):
    first = index_step(backend, device, (1, 2), (70, 40))
    batch, found = first.inputs(on_device=on_device)[2], []
    negated = first.values._replace(sequences=[-rows for rows in first.values.sequences])
    layers = first, first.having(values=negated), replace(first, k=8)
    for layer in layers:
        q, cache, _, gates = layer.inputs()
        found.append(layer.index()(q, cache, batch, gates).positions)
    assert [x.tolist() for x in found] == [*map(best_positions, layers)]


def test_positions_changed_in_place_are_read_again_and_not_kept(backend, device):
    sparse = sparse_step(backend, device, (1, 2), (70, 40))
    (q, cache, batch, weights), mla = sparse.inputs(), fm.mla(sparse.case.scale, backend=backend)
    chosen = fm.select(batch, lists := sparse.lists.clone())
    mla(q, cache, chosen, weights)
    lists[:, ::2] = -1
    assert_equal_states(mla(q, cache, chosen, weights), sparse.having(lists=lists).expected())
    kept = weakref.ref(lists)
    del chosen, lists
    gc.collect()
    assert kept() is None


class Step:
    """A layer's step: it stores an index key, chooses keys, attends to them and adds sinks."""

    def __init__(self, backend, device, query_lens, seq_lens, packed, seed=0):
        self.indexed = index_step(backend, device, query_lens, seq_lens, seed=seed)
        sparse = sparse_step(backend, device, query_lens, seq_lens, packed=packed, seed=seed)
        lists = torch.tensor(best_positions(self.indexed), dtype=torch.int32, device=device)
        self.sparse = sparse.having(lists=lists)
        self.sinks = torch.linspace(-1, 3, sparse.case.heads, device=device)
        self.expected = with_one_more_key(self.sparse.expected(), self.sinks)

    def arguments(self, on_device):
        """The new tokens' index keys are not yet in the cache."""
        (index_q, keys, batch, gates), case = (
            self.indexed.inputs(on_device=on_device),
            self.sparse.case,
        )
        pairs = zip(self.indexed.values.sequences, case.query_lens, strict=True)
        new = torch.cat([rows[len(rows) - n :] for rows, n in pairs])
        keys = fm.append(keys, batch, -new, donate=True, backend="torch")
        q, cache, _, weights = self.sparse.inputs()
        return index_q, new, keys, gates, q, cache, batch, weights

    def function(self):
        backend, sinks = self.sparse.setting.backend, self.sinks
        index, mla = self.indexed.index(), fm.mla(self.sparse.case.scale, backend=backend)

        def layer(index_q, new, keys, gates, q, cache, batch, weights):
            keys = fm.append(keys, batch, new, donate=True, backend=backend)
            chosen = fm.select(batch, index(index_q, keys, batch, gates).positions)
            return fm.with_sinks(mla(q, cache, chosen, weights), sinks, backend=backend)

        return layer


@batches
def test_a_step_is_one_graph_that_new_positions_do_not_recompile(device, on_device):
    steps = [Step("auto", device, (1, 2), (70 + i, 40 - i), True, seed=i) for i in range(3)]
    counter = CompileCounterWithBackend("aot_eager")
    layer = torch.compile(steps[0].function(), fullgraph=True, backend=counter)
    for step in steps:
        assert_equal_states(layer(*step.arguments(on_device)), step.expected)
    assert counter.frame_count == 1


@batches
def test_a_selection_made_outside_is_an_input_of_the_graph(device, on_device):
    first, counter = (
        sparse_step("auto", device, (1, 2), (70, 40)),
        CompileCounterWithBackend("aot_eager"),
    )
    mla = fm.mla(first.case.scale)
    attend = torch.compile(lambda *x: mla(*x), fullgraph=True, backend=counter)
    for layer in layers_of(first)[:2]:
        assert_equal_states(attend(*layer.inputs(on_device=on_device)), layer.expected())
    assert counter.frame_count == 1


def test_a_compiled_step_keeps_its_gradients():
    step = Step("auto", "cpu", (1, 2), (70, 40), packed=False)
    arguments, layer = step.arguments(on_device=False), step.function()
    leaves = arguments[4].requires_grad_(), step.sinks.requires_grad_()
    eager, compiled = (
        torch.autograd.grad(f(*arguments).out.square().sum(), leaves)
        for f in (layer, torch.compile(layer, backend="eager"))
    )
    torch.testing.assert_close(compiled, eager)


@pytest.mark.gpu
@storages
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_a_graph_replays_with_changed_positions_and_lengths(kernels, packed):
    lengths = [((1, 2, 1), (5, 9, 1)), ((2, 1), (3000, 64)), ((1, 1, 2), (3, 200, 33))]
    steps = [Step(kernels, "cuda", *x, packed, seed=i) for i, x in enumerate(lengths)]
    starts, seq_lens, table = (
        torch.zeros(n, dtype=torch.int32, device="cuda") for n in ((4,), (3,), (3, 50))
    )
    index_q, new, keys, gates, q, cache, _, weights = steps[0].arguments(True)
    keys, cache = (
        replace(x, pages=x.pages.new_zeros(60, *x.pages.shape[1:])) for x in (keys, cache)
    )
    batch = fm.device_batch(starts, seq_lens, table, tokens=4, max_query_len=2)
    fixed, layer = (index_q, new, keys, gates, q, cache, batch, weights), steps[0].function()

    def tensors(index_q, new, keys, gates, q, cache, batch, weights):
        return index_q, new, keys.pages, gates, q, cache.pages, weights.uk, weights.uv

    layer(*fixed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = layer(*fixed)
    # The first step's tensors are the graph's own, so it runs before they are overwritten.
    for step in steps:
        given, case = step.arguments(True), step.sparse.case
        for target, source in zip(tensors(*fixed), tensors(*given), strict=True):
            target[: len(source)] = source
        idle, pages, tokens = [0] * (3 - len(case.seq_lens)), given[6].block_table, len(given[0])
        starts.copy_(torch.tensor([0, *case.query_lens, *idle]).cumsum(0))
        seq_lens.copy_(torch.tensor([*case.seq_lens, *idle]))
        table[: len(pages), : pages.shape[1]] = pages
        graph.replay()
        assert_equal_states((out[:tokens], lse[:tokens]), step.expected)
        assert not out[tokens:].any() and torch.allclose(lse[tokens:], step.sinks)


@pytest.mark.gpu
@batches
def test_a_step_never_waits_for_the_gpu(on_device):
    step = Step("auto", "cuda", (1, 2), (70, 40), packed=True)
    layer, arguments = step.function(), step.arguments(on_device)
    layer(*step.arguments(on_device))
    torch.cuda.set_sync_debug_mode("error")
    try:
        state = layer(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal_states(state, step.expected)


@batches
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_copies_keep_the_selection_and_the_format(on_device, copied):
    sparse = sparse_step("torch", "cpu", (1, 2), (70, 40), packed=True)
    inputs, mla = sparse.inputs(on_device=on_device), fm.mla(sparse.case.scale)
    assert_same_bits(mla(*inputs), mla(*copied(inputs)))
    index = fm.indexer(5, backend="torch")
    assert copied(index) == index != fm.indexer(6) and hash(copied(index)) == hash(index)
