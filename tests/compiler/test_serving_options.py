"""`out=`, `rows=`, `warm_up` and the arguments of `workspace_bound`."""

from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states, shard_cache, simulate_ranks

ON_GPU = torch.cuda.is_available()
WIDTHS = Widths() if ON_GPU else Widths(16, 16, 16, 16)
CASE = Case((1, 40, 2, 30), (50, 100, 9, 30), 2, WIDTHS)
ATTEND, BF16, FLOAT8 = fm.attention(CASE.scale), torch.bfloat16, torch.float8_e4m3fn
LIMITS = fm.Limits(tokens=300, requests=4, seq_len=1000)


def routed(rule, max_keys=64):
    return fm.route(fm.absorb(ATTEND), fm.chunked(ATTEND, max_keys), rule=rule)


FUNCTIONS = {
    "expanded": ATTEND,
    "absorbed": fm.absorb(ATTEND),
    "chunks of absorbed": fm.chunked(fm.absorb(ATTEND), 64),
    "chunks of chunks": fm.chunked(fm.chunked(ATTEND, 32), 64),
    "two runs": routed(lambda new, _: new == 1),
    "interleaved": routed(lambda new, _: new < 9),
    "closure": lambda *arguments: ATTEND(*arguments),
}


@pytest.mark.parametrize("dtype", [BF16] if ON_GPU else [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("case", [CASE, replace(CASE, query_lens=(9,), seq_lens=(150,))])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_out_receives_the_same_bits(name, case, dtype, backend, device):
    f, inputs = fm.jit(FUNCTIONS[name], backend=backend), case.inputs(dtype, device)
    expected = f(*inputs)
    state = f(*inputs, out=(out := torch.full_like(expected.out, torch.nan)))
    assert state.out is out
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["strided", "misaligned", "q itself"])
def test_any_out_of_the_right_shape_will_do(kind, backend, device):
    f, (q, *rest) = fm.jit(ATTEND, backend=backend), CASE.inputs(BF16, device)
    q = [part.contiguous() for part in q.split([WIDTHS.nope, WIDTHS.rope], -1)]
    expected = f(q, *rest)
    room = expected.out.new_empty(2 * expected.out.numel())
    places = {"strided": room[::2], "misaligned": room[1 : len(room) // 2 + 1], "q itself": q[0]}
    out = places[kind].view(expected.out.shape)
    f(q, *rest, out=out)
    assert torch.equal(out, expected.out)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["expanded", "absorbed", "two runs"])
def test_kernels_write_to_out_without_a_copy(name, device, monkeypatch):
    inputs = replace(CASE, query_lens=(1, 40), seq_lens=(9, 60)).inputs(BF16, device)
    f = fm.jit(FUNCTIONS[name], backend="triton")
    out, copy = torch.empty_like(f(*inputs).out), torch.Tensor.copy_

    def spy(into, source):
        assert into.untyped_storage() is not out.untyped_storage() or not into.is_floating_point()
        return copy(into, source)

    monkeypatch.setattr(torch.Tensor, "copy_", spy)
    assert f(*inputs, out=out).out is out


def test_autograd_notices_that_out_was_overwritten(backend, device):
    inputs = replace(CASE, query_lens=(9,), seq_lens=(9,)).inputs(BF16, device)
    out = inputs.q.new_ones(9, 2, WIDTHS.value)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    fm.jit(ATTEND, backend=backend)(*inputs, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_out_or_rows_is_refused():
    inputs, shape = CASE.inputs(), (73, 2, WIDTHS.value)
    for options, error, message in [
        ({"out": torch.empty(1, *shape[1:])}, ValueError, "out has shape"),
        ({"out": torch.empty(shape, dtype=BF16)}, TypeError, "out has dtype"),
        ({"out": torch.empty(shape, requires_grad=True)}, ValueError, "cannot be differentiated"),
        ({"rows": torch.empty(72, WIDTHS.latent + WIDTHS.rope)}, ValueError, "rows has 72 tokens"),
    ]:
        with pytest.raises(error, match=message):
            ATTEND(*inputs, **options)


@pytest.mark.parametrize("world", [1, 2])
def test_rows_replace_their_float8_copies_in_expanded_attention(world, backend, device):
    values = CASE.values(BF16, device)
    q, cache, batch, weights = CASE.inputs(values=values)
    cache = replace(cache, pages=cache.pages.to(FLOAT8))
    new = [x[-n:] for x, n in zip(values.sequences, CASE.query_lens, strict=True)]
    seen = [
        torch.cat([whole[: -len(own)].to(FLOAT8).to(BF16), own])
        for whole, own in zip(values.sequences, new, strict=True)
    ]
    exact = CASE.inputs(values=values._replace(sequences=seen))
    shards = [shard_cache(*pair, world) for pair in ((cache, batch), exact[1:3])]

    def one_rank(group):
        f = fm.chunked(fm.dcp(ATTEND, group, move="keys") if world > 1 else ATTEND, 64)
        f = fm.jit(fm.route(f, f, rule=lambda new, _: new < 9), backend=backend)
        rounded, plain = (each[group.rank()] for each in shards)
        return f(q, *rounded, weights, rows=torch.cat(new)), f(q, *plain, weights)

    for found, expected in simulate_ranks(world, one_rank):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_bad_arguments_of_the_serving_functions():
    q, cache, _, weights = CASE.inputs()
    with pytest.raises(ValueError, match="tokens"):
        fm.Limits(tokens=0, requests=1, seq_len=1)
    with pytest.raises(TypeError, match=r"takes a function from mla.*lower"):
        fm.workspace_bound(fm.jit(ATTEND), cache, weights, LIMITS)
    with pytest.raises(TypeError, match="jit or mla"):
        fm.warm_up(ATTEND, q, cache, weights, LIMITS)
    with pytest.raises(ValueError, match="max_keys=8 is below"):
        fm.warm_up(fm.mla(1.0, max_keys=8), q, cache, weights, LIMITS)
    with pytest.raises(TypeError, match="log must be a function"):
        fm.warm_up(fm.mla(1.0), q, cache, weights, LIMITS, log=None)
    for bad, message in [(None, "q must be a Tensor"), (q[0], r"got shape \[2, ")]:
        with pytest.raises((TypeError, ValueError), match=message):
            fm.warm_up(fm.mla(1.0), bad, cache, weights, LIMITS)


def test_no_bound_is_given_where_it_would_not_hold():
    (_, cache, _, weights), mla = CASE.inputs(), fm.mla(1.0)
    _, double_cache, _, double_weights = CASE.inputs(torch.float64)
    narrow = replace(cache, latent_dim=8, rope_dim=cache.pages.shape[2] - 8)
    for arguments, message in [
        ((fm.mla(1.0, backend="torch"), cache, weights), 'backend="torch" runs in PyTorch'),
        ((mla, double_cache, double_weights), "float64 runs in PyTorch"),
        ((mla, narrow, weights), "latent width"),
        ((mla, cache, CASE.inputs(BF16).weights), "weights has dtype"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fm.workspace_bound(*arguments, LIMITS)


def test_a_warm_up_without_a_gpu_says_why_it_does_nothing(capsys):
    q, cache, _, weights = CASE.inputs()
    assert fm.warm_up(fm.mla(1.0), q, cache, weights, LIMITS) == ()
    assert "the tensors are on cpu" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [BF16, FLOAT8], ids=str)
def test_after_a_warm_up_nothing_compiles_and_the_bound_holds(stored, monkeypatch):
    from funcmla.kernels.runtime import launch

    monkeypatch.setattr(launch, "_loaded", {})
    mla, said = fm.mla(CASE.scale, max_keys=256), []
    for query_lens, seq_lens in [((1,), (5,)), ((290,), (999,)), ((1, 280, 2), (700, 280, 900))]:
        case = replace(CASE, query_lens=query_lens, seq_lens=seq_lens, heads=16)
        q, cache, batch, weights = case.inputs(BF16, "cuda")
        cache, rows = replace(cache, pages=cache.pages.to(stored)), q.new_ones(len(q), 576)
        if not said:
            empty = replace(cache, pages=cache.pages[:0])
            assert fm.warm_up(mla, q, empty, weights, LIMITS, log=said.append)
            monkeypatch.setattr(launch, "load", lambda x: pytest.fail(f"{x.name} was cold"))
        fm.append(cache, batch, rows, donate=True)
        mla(q, cache, batch, weights, rows=rows)  # BLAS takes its standing workspace
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        mla(q, cache, batch, weights, rows=rows)
        used = torch.cuda.max_memory_allocated() - before
        assert used <= fm.workspace_bound(mla, cache, weights, LIMITS)
    assert "is compiling" in said[0] and "ready" in said[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("mask", [None, fm.sliding_window(70)], ids=str)
def test_later_layers_replay_prefill(kernels, mask, monkeypatch):
    from funcmla.kernels.runtime import launch

    case = replace(CASE, query_lens=(40, 130), seq_lens=(100, 300))
    f = fm.jit(fm.chunked(fm.attention(case.scale, mask_mod=mask), 128), backend=kernels)
    _, cache, batch, _ = case.inputs(BF16, "cuda")
    for layer in range(4):
        if layer == 2:
            monkeypatch.setattr(launch.Loaded, "start", lambda *_: pytest.fail("not replayed"))
        q, _, _, weights = replace(case, seed=layer).inputs(BF16, "cuda")
        cache = replace(cache, pages=torch.randn_like(cache.pages))
        expected = fm.jit(f.f, backend="torch")(q, cache, batch, weights)
        out = torch.empty_like(expected.out)
        assert_equal_states(f(q, cache, batch, weights, out=out), expected)
