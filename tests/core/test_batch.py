"""A batch's lengths and views, and the errors about its table."""

import gc
import pickle
import weakref

import pytest
import torch

import funcmla as fm
from examples.own_transform import by_heads
from funcmla.testing import Case, Widths, assert_equal_states

CASE = Case((1, 20, 0, 2), (30, 50, 4, 2), heads=4, widths=Widths(16, 8, 4, 6), page_size=4)
ATTEND = fm.attention(CASE.scale)


def test_lengths_are_integers_on_the_host_and_tensors_on_a_device():
    host, device = (CASE.inputs(on_device=on_device).batch for on_device in (False, True))
    assert (host.query_lens, host.seq_lens) == (CASE.query_lens, CASE.seq_lens)
    assert {type(n) for n in host.query_lens + host.seq_lens} == {int}
    for found, lengths in ((device.query_lens, CASE.query_lens), (device.seq_lens, CASE.seq_lens)):
        assert found.dtype == torch.int32 and tuple(found.tolist()) == lengths


def test_a_narrowed_batch_has_every_requests_whole_length():
    seen = set()

    def spy(q, cache, batch, weights):
        seen.add((batch.query_lens, batch.seq_lens))
        return ATTEND(q, cache, batch, weights)

    fm.route(ATTEND, fm.chunked(spy, 32), rule=lambda new, _: new < 20)(*CASE.inputs())
    assert seen == {((0, 20, 0, 0), CASE.seq_lens)}


def test_from_head_adds_and_leaves_the_batch_alone():
    batch = CASE.inputs().batch
    view = batch.from_head(2).from_head(3)
    assert (batch.first_head, view.first_head, view.for_rank(0).first_head) == (0, 5, 5)
    assert "first_head=5" in repr(pickle.loads(pickle.dumps(view)))
    for bad, error in ((-1, ValueError), (2**30, ValueError), (1.0, TypeError)):
        with pytest.raises(error, match=r"^n "):
            batch.from_head(bad)
    with pytest.raises(ValueError, match="rank must be below world=1"):
        batch.for_rank(1)


@pytest.mark.parametrize("first", [0, 2])
def test_views_share_one_plan_and_keep_their_own_heads(backend, device, first):
    plans, values = [], CASE.values(torch.float32, device)
    mods = {"score_mod": fm.alibi(4), "mask_mod": lambda r, h, q, k: q - k < 3 + 9 * h}
    attend = fm.attention(CASE.scale, **mods)
    prefill = fm.chunked(attend, 32, planner=lambda *x: plans.append(x) or fm.plan_chunks(*x))
    f = fm.jit(fm.route(fm.absorb(attend), prefill, rule=lambda n, _: n < 9), backend=backend)
    q, cache, batch, weights = CASE.inputs(values=values)
    batch = fm.host_batch(CASE.query_lens, CASE.seq_lens, batch.block_table.cpu())
    # Whichever view makes the plan, the others must not inherit its heads.
    f(q[:, :1], cache, batch.from_head(first), fm.Weights(weights.uk[:1], weights.uv[:1]))
    for _ in range(2):
        assert_equal_states(by_heads(f, 1)(q, cache, batch, weights), CASE.expected(values, **mods))
    assert len(plans) == 1


@pytest.mark.kernels
def test_mla_checks_a_view_again(device):
    q, cache, batch, weights = CASE.inputs(device=device)
    mla = fm.mla(0.1, score_mod=fm.alibi(torch.ones(4, device=device)), backend="triton")
    mla(q, cache, batch, weights)
    with pytest.raises(ValueError, match="head reaches 4"):
        mla(q, cache, batch.from_head(1), weights)


def test_a_batch_with_views_is_freed_without_the_collector():
    q, cache, batch, weights = CASE.inputs()
    by_heads(fm.mla(0.1, max_keys=16), 1)(q, cache, batch.for_rank(0).from_head(1), weights)
    alive = weakref.ref(batch.block_table)
    gc.disable()
    try:
        del batch
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("on_device", [False, True])
def test_views_keep_their_heads_under_torch_compile(on_device):
    values, mods = CASE.values(), {"score_mod": fm.alibi(4)}
    f = by_heads(fm.mla(CASE.scale, **mods), 2)
    torch.compiler.reset()
    for whole in (f, fm.jit(f)):
        compiled = torch.compile(lambda *x, whole=whole: whole(*x), fullgraph=True, backend="eager")
        state = compiled(*CASE.inputs(values=values, on_device=on_device))
        assert_equal_states(state, CASE.expected(values, **mods))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1], [2]], r"seq_lens\[1\] = 5 needs 2 pages of 4, but block_table\[1\] lists 1;"),
        ([[0], [2]], r"block_table\[0\] lists 1;"),
        ([[0, 1], []], r"block_table\[1\] lists 0;"),
        ([[0, 1], [2, -1]], r"block_table\[1, 1\] = -1 is not"),
        ([[0, 1], [2, -7]], r"block_table\[1, 1\] = -7 is not"),
        ([[0, 1], [2, 2**40]], r"block_table\[1, 1\] is not"),
    ],
)
def test_a_tables_error_blames_only_what_the_user_wrote(table, message):
    cache = fm.Cache(torch.zeros(4, 4, 8), latent_dim=8, rope_dim=0)
    with pytest.raises(ValueError, match=message):
        fm.gather(cache, fm.host_batch([1, 1], [8, 5], table))
