"""`jit` sets the interpreter of whatever a user's function calls."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import funcmla as fm
from examples.own_transform import by_heads, near_and_far, ring
from funcmla.testing import Case, Widths, assert_equal_states, simulate_ranks

CASE = Case((1, 20), (30, 50), heads=2, widths=Widths(16, 8, 4, 6), page_size=4)
ATTEND = fm.attention(CASE.scale)
NESTINGS = {
    "alone": lambda wrap: wrap(ATTEND),
    "deep": lambda wrap: wrap(wrap(wrap(ATTEND))),
    "around jit": lambda wrap: wrap(fm.jit(ATTEND)),
    "around mla": lambda wrap: wrap(fm.mla(CASE.scale)),
    "absorb": lambda wrap: wrap(fm.absorb(wrap(ATTEND))),
    "around chunked": lambda wrap: wrap(fm.chunked(ATTEND, 32)),
    "route": lambda wrap: wrap(fm.route(wrap(fm.absorb(ATTEND)), wrap(ATTEND))),
    "around a partition": lambda wrap: wrap(near_and_far(ATTEND, fm.absorb(ATTEND), window=8)),
}


def mine(f):
    return lambda *arguments: f(*arguments)


@pytest.fixture
def launched(monkeypatch):
    """The name of each kernel that is launched."""
    from funcmla.kernels.runtime import interpreter, launch, replay

    monkeypatch.setattr(replay, "is_hooked", lambda: True)  # or a replay would go unseen
    names, run, load = [], interpreter.run, launch.Loaded.start
    monkeypatch.setattr(interpreter, "run", lambda k, *x: names.append(k.fn.__name__) or run(k, *x))
    monkeypatch.setattr(
        launch.Loaded, "start", lambda k, *x: names.append(k.compiled.name) or load(k, *x)
    )
    return names


@pytest.mark.kernels
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_closure_launches_and_lowers_what_its_function_would(launched, device, nesting):
    values, runs = CASE.values(torch.float32, device), []
    for wrap in (lambda f: f, mine):
        f = fm.jit(NESTINGS[nesting](wrap), backend="triton")
        assert_equal_states(f(*CASE.inputs(values=values)), CASE.expected(values))
        lowered = f.lower(*CASE.inputs(values=values))
        runs.append((launched.copy(), lowered.steps))
        launched.clear()
    assert runs[0] == runs[1] and runs[0][0]
    assert "<lambda>: its own PyTorch operations are not counted" in str(lowered)


@pytest.mark.kernels
@pytest.mark.parametrize("move", ["states", "keys"])
def test_a_closure_compiles_inside_and_outside_chunked_and_dcp(launched, device, move):
    values = CASE.values(torch.float32, device)

    def build(group):
        spread = fm.dcp(mine(ATTEND), group, move=move)
        return fm.jit(mine(fm.chunked(mine(spread), 32)), backend="triton")

    for state in CASE.across_ranks(build, values, 2):
        assert_equal_states(state, CASE.expected(values))
    assert launched.count("ragged_prefill") == 2 * 3


@pytest.mark.kernels
def test_functions_left_at_auto_follow_the_enclosing_jit(launched, device):
    def everything(q, cache, batch, weights):
        rows, _, key_start = fm.gather(cache, batch)
        fm.append(cache, batch, rows[: len(q)], donate=False)
        keys = rows[:, None].expand(-1, 2, -1)
        options = {"max_query_len": 20, "scale": CASE.scale, "causal": True}
        state = fm.varlen_attention(
            q, keys, keys[..., :16], batch.query_start, key_start, **options
        )
        return fm.merge(state)

    inputs = Case((1, 20), (30, 50), 2, CASE.widths, absorbed=True).inputs(device=device)
    fm.jit(everything, backend="torch")(*inputs)
    assert launched == []
    f = fm.jit(everything, backend="triton")
    assert_equal_states(f(*inputs), ATTEND(*inputs))
    assert launched == ["gather_rows", "append_rows", "ragged_prefill", "merge_states"]
    assert [name.split(".")[1] for name in f.lower(*inputs).kernels] == launched


@pytest.mark.kernels
def test_the_interpreter_is_per_thread_and_ends_with_the_call(launched, device):
    inputs, both_inside = CASE.inputs(device=device), threading.Barrier(2, timeout=60)

    def waiting(*arguments):
        both_inside.wait()
        state = ATTEND(*arguments)
        both_inside.wait()
        return state

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(f, *inputs) for f in (waiting, fm.jit(waiting, backend="triton"))]
        assert_equal_states(*(call.result() for call in calls))
    with pytest.raises(ZeroDivisionError):
        fm.jit(lambda *_: 1 / 0, backend="triton")(*inputs)
    ATTEND(*inputs)
    assert launched == ["gather_rows", "ragged_prefill"]


@pytest.mark.kernels
def test_each_inner_call_chooses_for_its_own_tensors(device):
    inputs, factor = CASE.inputs(device=device), torch.ones((), device=device, requires_grad=True)

    def scaled(f):
        return lambda q, *rest: f(q * factor, *rest)

    with pytest.raises(ValueError, match="do not take float64"):
        fm.jit(lambda *_: ATTEND(*CASE.inputs(torch.float64, device)), backend="triton")(*inputs)
    (exact,) = torch.autograd.grad(scaled(ATTEND)(*inputs).lse.sum(), factor)
    in_torch = scaled(fm.jit(ATTEND, backend="torch"))
    on_kernels = (fm.jit(g, backend="triton") for g in (scaled(ATTEND), in_torch))
    for f in (fm.jit(scaled(ATTEND)), *on_kernels):
        torch.testing.assert_close(torch.autograd.grad(f(*inputs).lse.sum(), factor)[0], exact)


@pytest.mark.kernels
def test_a_mod_that_does_not_compile_in_a_closure_warns_unless_a_backend_is_named(
    monkeypatch, device
):
    from funcmla.compiler import backends

    inputs = CASE.inputs(device=device)
    attend = fm.attention(CASE.scale, score_mod=lambda s, *_: s.erf())
    with pytest.raises(ValueError, match="uses erf"):
        fm.jit(mine(attend), backend="triton")(*inputs)
    if device == "cpu":
        kernels = backends._kernels("auto", backends.INTERPRETER, torch.device(device))
        monkeypatch.setattr(backends, "_for_device", lambda *_: kernels)
    with pytest.warns(RuntimeWarning, match="runs in PyTorch.*uses erf"):
        assert_equal_states(fm.jit(mine(attend))(*inputs), attend(*inputs))


def test_lower_counts_each_inner_call_even_with_captured_tensors(device):
    q, cache, batch, weights = CASE.inputs(device=device)
    factors, whole = torch.ones(2, 1, device=device), fm.jit(ATTEND).lower(q, cache, batch, weights)
    halves = fm.jit(by_heads(ATTEND, 1)).lower(q, cache, batch, weights)
    assert (halves.flops, len(halves.steps)) == (whole.flops, 2 * len(whole.steps))
    captures = fm.jit(lambda q, *_: ATTEND(q * factors, cache, batch, weights))
    assert captures.lower(q, cache, batch, weights).flops == whole.flops


@pytest.mark.parametrize(
    ("look", "cause"),
    [(lambda x: float(x.sum()), "meta"), (lambda x: x.data_ptr(), "a kernel of its own")],
)
def test_a_body_that_needs_real_tensors_is_reported_as_not_compiled(look, cause):
    def curious(*arguments):
        state = ATTEND(*arguments)
        look(state.out)
        return state

    lowered = fm.jit(curious).lower(*CASE.inputs())
    (step,) = lowered.steps
    assert "curious, not compiled" in step.what and cause in step.notes[0] and not lowered.flops


def test_lower_counts_a_rings_messages_and_sends_none():
    def lower(group):
        inputs = CASE.inputs(shard=fm.Shard(group.rank(), 3))
        steps = fm.jit(ring(ATTEND, group)).lower(*inputs).steps
        sent = [step.bytes for step in steps if step.name == "send"]
        assert sent == [inputs.cache.pages.nbytes] * 2
        return group.collectives

    assert simulate_ranks(3, lower) == [[]] * 3


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.int64, torch.bool])
def test_ring_shift_moves_any_tensor(dtype):
    def sent(rank):
        whole = (torch.arange(12).view(3, 4) % (rank + 2)).to(dtype)
        return [whole.T, whole[:0], whole[1, 2], whole[1:2, 1]]

    found = simulate_ranks(3, lambda g: [fm.ring_shift(x, g) for x in sent(g.rank())])
    torch.testing.assert_close(found, [sent(2), sent(0), sent(1)], atol=0, rtol=0)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        simulate_ranks(1, lambda g: fm.ring_shift(torch.ones(1, requires_grad=True), g))


def test_a_closure_reads_moved_keys_of_a_table_that_was_given_as_lists():
    q, cache, batch, weights = CASE.inputs()
    shards = fm.testing.shard_cache(cache, batch, 2)

    def one_rank(group):
        return fm.dcp(mine(ATTEND), group, move="keys")(q, *shards[group.rank()], weights)

    for state in simulate_ranks(2, one_rank):
        assert_equal_states(state, ATTEND(q, cache, batch, weights))


def test_lower_writes_to_no_captured_tensor_and_warns_of_a_kept_one():
    calls, kept = torch.zeros(1), []

    def counting(*arguments):
        calls.add_(1)
        return ATTEND(*arguments)

    def keeping(q, *rest):
        kept.append(q.new_ones(3))
        return ATTEND(q, *rest)

    with warnings.catch_warnings(action="error"):
        assert "not compiled" in str(fm.jit(counting).lower(*CASE.inputs())) and calls == 0
        fm.jit(mine(fm.chunked(by_heads(ATTEND, 1), 32))).lower(*CASE.inputs())
    with pytest.warns(RuntimeWarning, match="ran keeping on meta tensors"):
        fm.jit(keeping).lower(*CASE.inputs())
