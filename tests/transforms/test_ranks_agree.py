"""Ranks with equal arguments all refuse, and `verify_ranks` finds those whose arguments differ."""

from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states, shard_cache, simulate_ranks

CASE = Case((1, 3), (40, 90), heads=4, widths=Widths(16, 8, 8, 8), page_size=4)
ATTEND = fm.attention(CASE.scale)


def refusals(call, world=2):
    def one_rank(group):
        with pytest.raises(ValueError) as refusal:
            call(group)
        return str(refusal.value)

    return simulate_ranks(world, one_rank)


@pytest.mark.parametrize(
    "build",
    [
        lambda group: fm.dcp(ATTEND, group),
        lambda group: fm.dcp(ATTEND, group, move="keys"),
        lambda group: fm.mla(CASE.scale, group=group),
    ],
)
@pytest.mark.parametrize("table", [[[0]], [[0, 7]]], ids=["too narrow", "no such page"])
def test_all_refuse_a_table_that_fails_only_the_first_rank(build, table):
    q, _, _, weights = replace(CASE, query_lens=(1,), seq_lens=(17,)).inputs()
    cache = fm.Cache(torch.zeros(2, 8, 24), latent_dim=16, rope_dim=8)

    def call(group):
        batch = fm.host_batch([1], [17], table, shard=fm.Shard(group.rank(), 2))
        build(group)(q, cache, batch, weights)

    assert len(set(refusals(call))) == 1


@pytest.mark.parametrize("move", ["states", "keys"])
@pytest.mark.parametrize(
    "mod",
    [
        fm.alibi(torch.ones(3)),
        lambda s, request, head, q_pos, k_pos: s + torch.zeros(89)[k_pos],
        lambda s, request, head, q_pos, k_pos: s + torch.zeros(89)[q_pos - k_pos],
    ],
    ids=["head", "key", "distance"],
)
def test_all_refuse_a_captured_tensor_that_is_too_short_for_one_rank(mod, move):
    q, cache, batch, _ = replace(CASE, absorbed=True).inputs()
    shards = fm.testing.shard_cache(cache, batch, 2)

    def one_rank(group):
        f = fm.dcp(fm.attention(1.0, score_mod=mod), group, move=move, heads="sharded")
        with pytest.raises(IndexError):
            f(q.chunk(2, 1)[group.rank()], *shards[group.rank()])

    simulate_ranks(2, one_rank)


def test_verify_ranks_equals_its_function():
    values = CASE.values()
    for heads in ("replicated", "sharded"):

        def build(group, heads=heads):
            return fm.verify_ranks(fm.mla(CASE.scale, group=group, heads=heads), group)

        for state in CASE.across_ranks(build, values, 2, sharded_heads=heads == "sharded"):
            assert_equal_states(state, CASE.expected(values))


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"case": replace(CASE, seq_lens=(40, 91))}, "batch.seq_lens[1] is 90 on rank 0, but 91"),
        ({"case": replace(CASE, query_lens=(2, 2))}, "batch.query_lens[0] is 1"),
        ({"case": replace(CASE, query_lens=(4,), seq_lens=(9,))}, "the length of batch.query_lens"),
        ({"case": replace(CASE, page_size=8)}, "page size"),
        ({"case": replace(CASE, seed=1)}, 'use heads="sharded"'),
        ({"interleave": 2}, "batch.shard.interleave is 1"),
        ({"dtype": torch.bfloat16}, "q's dtype is torch.float32"),
        ({"scale": 0.5}, "the function"),
        ({"rank": 0}, "Shard(0, 3)"),
    ],
)
def test_verify_ranks_names_the_rank_and_the_field(odd, named):
    def attend(group, case=CASE, interleave=1, dtype=torch.float32, scale=1.0, rank=None):
        shard = fm.Shard(group.rank() if rank is None else rank, 3, interleave)
        fm.verify_ranks(fm.mla(scale, group=group), group)(*case.inputs(dtype, shard=shard))

    (message,) = set(refusals(lambda g: attend(g, **(odd if g.rank() == 2 else {})), 3))
    assert named in message and "rank 2" in message


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_it_may_go_under_a_transform_that_leaves_out_some_requests(sparse):
    q, cache, batch, weights = Case(query_lens=(2, 1), seq_lens=(9, 70), heads=2).inputs()
    lists = torch.tensor([[0, 7], [8, 3], [69, 5]], dtype=torch.int32)
    batch, attend = fm.select(batch, lists) if sparse else batch, fm.attention(0.1)
    shards = shard_cache(cache, batch, world=2)

    def one_rank(group):
        checked = fm.verify_ranks(fm.dcp(attend, group, move="states"), group)
        return fm.chunked(checked, 32)(q, *shards[group.rank()], weights)

    for state in simulate_ranks(2, one_rank):
        assert_equal_states(state, attend(q, cache, batch, weights))
