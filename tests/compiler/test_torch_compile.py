"""`torch.compile` around append and attention, and that serving compiles no kernel."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

SMALL = Case((1, 40), (90, 70), 2, Widths(32, 16, 16, 16))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def steps(count, longest_query, seed=0):
    """Lengths from 1 to 300 and 1 to 17 requests, and so table widths from 1 to 19."""
    draw = random.Random(seed)
    for _ in range(count):
        longest = draw.randint(1, 300)
        seq_lens = [draw.randint(1, longest) for _ in range(draw.randint(1, 17))]
        query_lens = [draw.choice([1, draw.randint(1, min(n, longest_query))]) for n in seq_lens]
        yield tuple(query_lens), tuple(seq_lens)


def before_append(case, dtype, device, on_device):
    """A step's arguments with its new rows not yet stored, and the state that it must give."""
    values = case.values(dtype, device)
    new = list(zip(values.sequences, case.query_lens, strict=True))
    stale = values._replace(sequences=[torch.cat([s[:-n], 0 * s[-n:]]) for s, n in new])
    q, cache, batch, weights = case.inputs(values=stale, on_device=on_device)
    return (q, torch.cat([s[-n:] for s, n in new]), cache, batch, weights), case.expected(values)


def layer_of(attend, donate=True):
    def layer(q, rows, cache, batch, weights):
        out, lse = attend(q + 0, fm.append(cache, batch, rows + 0, donate=donate), batch, weights)
        return out + 0, lse

    return layer


def with_pages(cache, count):
    """An engine's cache keeps its size."""
    pages = cache.pages.new_zeros(count, *cache.pages.shape[1:])
    pages[: len(cache.pages)] = cache.pages
    return replace(cache, pages=pages)


@pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
def test_changing_lengths_recompile_at_most_three_times(device, on_device):
    on_gpu = device == "cuda"
    base, dtype = (Case((), ()), torch.bfloat16) if on_gpu else (SMALL, torch.float32)
    counter = CompileCounterWithBackend("aot_eager")
    layer = torch.compile(
        layer_of(fm.mla(base.scale, max_keys=512)), fullgraph=True, backend=counter
    )
    for query_lens, seq_lens in steps(300 if on_gpu else 40, 4 if on_device else 300):
        case = replace(base, query_lens=query_lens, seq_lens=seq_lens)
        (q, rows, cache, *rest), expected = before_append(case, dtype, device, on_device)
        assert_equal_states(layer(q, rows, with_pages(cache, 330), *rest), expected)
    assert counter.frame_count <= 4


@pytest.mark.parametrize("donate", [True, False])
def test_inductor_writes_the_cache_only_if_it_is_donated(device, donate):
    arguments, expected = before_append(SMALL, torch.float32, device, on_device=True)
    before = arguments[2].pages.nan_to_num()
    layer = torch.compile(layer_of(fm.mla(SMALL.scale), donate), fullgraph=True)
    assert_equal_states(layer(*arguments), expected)
    assert torch.equal(arguments[2].pages.nan_to_num(), before) != donate


def test_an_expression_is_one_operator_and_equal_ones_share_a_graph():
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def attend(f, *arguments):
        return fm.merge(f(*arguments))

    values = SMALL.values()
    for _ in range(3):
        f = copy.deepcopy(fm.chunked(fm.attention(SMALL.scale), 32))
        assert_equal_states(
            attend(f, *copy.deepcopy(SMALL.inputs(values=values))), SMALL.expected(values)
        )
    (graph,) = graphs
    ours = [str(node.target) for node in graph.graph.nodes if "funcmla" in str(node.target)]
    assert [name.split(".")[1] for name in ours] == ["attend", "merge"]


def test_varlen_attention_compiles():
    q, k, v = torch.randn(3, 9, 2, 16)
    starts = torch.tensor([0, 4, 9], dtype=torch.int32)

    def attend():
        return fm.varlen_attention(
            q, k, v[..., :8], starts, starts, max_query_len=5, scale=0.2, causal=True
        )

    assert_equal_states(torch.compile(attend, fullgraph=True, backend="aot_eager")(), attend())


def test_a_gradient_is_not_dropped():
    q, *rest = SMALL.inputs()
    mla = fm.mla(SMALL.scale)

    def loss(q):
        return mla(q * 2, *rest).out.square().sum()

    q.requires_grad_()
    eager, compiled = (
        torch.autograd.grad(f(q), q) for f in (loss, torch.compile(loss, backend="aot_eager"))
    )
    torch.testing.assert_close(compiled, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_serving_compiles_no_kernel_after_warm_up(monkeypatch, kernels):
    import triton

    def step(query_lens, seq_lens, on_device):
        case = Case(query_lens, seq_lens)
        (q, rows, cache, batch, weights), expected = before_append(
            case, torch.bfloat16, "cuda", on_device
        )
        mla = fm.mla(case.scale, max_keys=512, backend=kernels)
        assert_equal_states(layer_of(mla)(q, rows, cache, batch, weights), expected)

    step((1, 290), (50, 300), False)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for i, lengths in enumerate(steps(300, 300)):
        step(*lengths, on_device=i % 3 == 0)
    assert not compiled


@pytest.mark.gpu
def test_a_graph_of_append_and_attention_replays_with_changed_lengths():
    cases = [Case((1, 2, 1), (5, 9, 1)), Case((2, 1), (700, 64)), Case((1, 1, 2), (3, 200, 33))]
    fixed = [torch.zeros(n, dtype=torch.int32, device="cuda") for n in ((4,), (3,), (3, 50))]
    batch = fm.device_batch(*fixed, tokens=4, max_query_len=2)
    (q, rows, cache, _, weights), _ = before_append(cases[0], torch.bfloat16, "cuda", True)
    cache, layer = with_pages(cache, 60), layer_of(fm.mla(cases[0].scale))
    layer(q, rows, cache, batch, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = layer(q, rows, cache, batch, weights)
    for case in cases:
        new, expected = before_append(case, torch.bfloat16, "cuda", False)
        idle, table, tokens = 3 - len(case.seq_lens), new[3].block_table, len(new[0])
        q[:tokens], rows[:tokens], cache.pages[: len(new[2].pages)] = new[0], new[1], new[2].pages
        weights.uk[:], weights.uv[:] = new[4].uk, new[4].uv
        fixed[0].copy_(torch.tensor([0, *case.query_lens, *[0] * idle]).cumsum(0))
        fixed[1].copy_(torch.tensor([*case.seq_lens, *[0] * idle]))
        fixed[2][: len(table), : table.shape[1]] = table
        graph.replay()
        assert_equal_states((out[:tokens], lse[:tokens]), expected)
        assert not out[tokens:].any() and lse[tokens:].isneginf().all()


def test_an_expression_may_be_built_inside_the_compiled_function():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(*arguments):
        return fm.mla(0.25, max_keys=32)(*arguments)

    assert_equal_states(attend(*SMALL.inputs()), fm.attention(0.25)(*SMALL.inputs()))


def test_shipped_mods_may_be_built_inside_the_compiled_function():
    def windowed(*arguments):
        return fm.mla(0.25, mask_mod=fm.sliding_window(9), score_mod=fm.soft_cap(2))(*arguments)

    def sloped(slopes, *arguments):
        return fm.mla(0.25, score_mod=fm.alibi(slopes * 2))(*arguments)

    inputs = SMALL.inputs()
    found = torch.compile(windowed, fullgraph=True, backend="eager")(*inputs)
    assert_equal_states(found, windowed(*inputs))
    compiled = torch.compile(sloped, backend="eager")
    for slopes in torch.tensor([[0.1, 0.2], [0.5, 0.0]]):
        assert_equal_states(compiled(slopes, *inputs), sloped(slopes, *inputs))
