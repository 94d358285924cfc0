"""The laws for a user's mods, reference and transform, and the rule that states merge."""

import pytest
import torch

import funcmla as fm
from examples.own_transform import by_heads
from funcmla.testing import Nesting, check, check_merges, check_transform

SMALL = {"absorbed": True, "max_query_len": 9, "max_context": 30, "max_examples": 15}
MODS = {"mask_mod": fm.sliding_window(5), "score_mod": fm.alibi(8)}


def by_hand(change):
    """`make` for attention whose visible scores go through `change`."""

    def make(scale):
        def attend(q, cache, batch, weights=None):
            rows, positions, key_start = fm.gather(cache, batch)
            owners = torch.repeat_interleave(key_start.diff())
            seen = (owners == batch.requests[:, None]) & (positions <= batch.positions[:, None])
            scores = change((scale * q @ rows.T).masked_fill(~seen[:, None], -torch.inf))
            out = scores.softmax(-1).nan_to_num()[..., : len(rows)] @ rows[:, : cache.latent_dim]
            return fm.State(out, scores.logsumexp(-1))

        return attend

    return make


def best_three(scores):
    return scores.masked_fill(scores.argsort(-1, descending=True).argsort(-1) >= 3, -torch.inf)


def and_a_sink(scores):
    return torch.nn.functional.pad(scores, (0, 1), value=1.0)


def repeat(failure, **names):
    exec(str(failure.value).rpartition("\n\n")[2], names)


def test_a_function_with_mods_is_judged_with_them():
    check(lambda scale: fm.attention(scale, **MODS), **MODS, **SMALL)
    make = lambda scale: fm.attention(scale, mask_mod=fm.sliding_window(4))  # noqa: E731
    with pytest.raises(AssertionError, match=r"key \d+ of request \d+ was dropped") as failure:
        check(make, mask_mod=MODS["mask_mod"], **SMALL)
    assert "top-k" not in str(failure.value)
    with pytest.raises(AssertionError):
        repeat(failure, make=make, mask_mod=MODS["mask_mod"])


def test_a_function_is_judged_against_a_reference():
    doubled = by_hand(lambda scores: 2 * scores)
    check(lambda scale: fm.attention(2 * scale), reference=doubled, **SMALL)
    check_merges(doubled, **SMALL)
    with pytest.raises(AssertionError, match="f equals the reference") as failure:
        check(fm.attention, reference=doubled, **SMALL)
    repeat(failure, make=doubled, reference=doubled)


@pytest.mark.parametrize("change", [best_three, and_a_sink])
def test_a_top_k_or_a_sink_is_told_the_rule(change):
    make = by_hand(change)
    check(make, reference=make, chunks=False, max_world=1, **SMALL)
    for run, options in ((check, {}), (check, {"reference": make}), (check_merges, {})):
        with pytest.raises(AssertionError, match=r"do not merge.*top-k.*sink") as failure:
            run(make, **options, **SMALL)
        assert "look at the scores" not in str(failure.value)
    with pytest.raises(AssertionError):
        repeat(failure, make=make)


def forgets_from_head(f):
    return by_heads(lambda q, cache, batch, weights: f(q, cache, batch.from_head(1), weights), 9)


def rebuilds_the_batch(f):
    def g(q, cache, batch, weights):
        lengths = batch.query_lens, batch.seq_lens, batch.block_table
        return f(q, cache, fm.host_batch(*lengths, shard=batch.shard), weights)

    return g


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f: lambda *x: fm.merge(f(*x), f(*x)), "each of its keys once"),
        (forgets_from_head, "from_head"),
        (rebuilds_the_batch, "a new one loses its range of keys"),
    ],
)
def test_a_wrong_transform_is_explained_with_a_case_that_can_be_pasted(transform, message):
    with pytest.raises(AssertionError, match=message) as failure:
        check_transform(transform, max_query_len=9, max_context=30, max_examples=100)
    with pytest.raises((AssertionError, ValueError)):
        repeat(failure, transform=transform)
    repeat(failure, transform=fm.absorb)


def test_a_distributed_transform_must_see_every_rank():
    with pytest.raises(TypeError, match="distributed=True"):
        check_transform(fm.dcp)
    check_transform(fm.dcp, distributed=True, **SMALL)
    with pytest.raises(AssertionError, match="each of its keys once"):
        check_transform(lambda f, group: f, distributed=True, **SMALL)


def test_a_nesting_takes_any_transform_and_no_unknown_name():
    attend = fm.attention(1.0)
    assert Nesting(fm.absorb, (Nesting(),)).build(attend) == fm.absorb(attend)
    with pytest.raises(ValueError, match="got 'chunk'"):
        Nesting("chunk", (Nesting(),), 8).build(attend)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reference": fm.attention(1.0)}, TypeError, "reference must take a scale"),
        ({"mask_mod": 3}, TypeError, "mask_mod"),
        ({"reference": fm.attention, **MODS}, ValueError, "give one"),
        ({"against_itself": True, "chunks": False, "max_world": 1}, ValueError, "never split"),
    ],
)
def test_options_that_cannot_work_are_named(options, error, message):
    with pytest.raises(error, match=message):
        check(fm.attention, **options)
