"""Spreading the keys over ranks does not change the answer."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import Case, assert_equal_states, strategies
from properties.settings import Setting, everywhere

moves = st.sampled_from(["states", "keys"])
mostly_true = st.sampled_from([True, True, False])


def assert_equals_one_rank(setting, case, shard, build, *, causal=True, **how):
    values = case.values(setting.dtype, setting.device)

    def compiled(group):
        return setting.compiled(build(group))

    states = case.across_ranks(compiled, values, shard.world, shard.interleave, **how)
    assert_equal_states(states[0], case.expected(values, causal=causal))
    for other in states[1:]:
        assert torch.equal(other.out, states[0].out) and torch.equal(other.lse, states[0].lse)


@everywhere
@given(data=st.data(), shard=strategies.shards(), move=moves, causal=mostly_true)
def test_dcp_equals_one_rank(setting, data, shard, move, causal):
    case = data.draw(setting.cases(max_requests=2, **setting.moving(move)))
    # Only several queries of one request show a causal mask that was built from local lengths.
    case = replace(case, query_lens=(*case.query_lens, 4), seq_lens=(*case.seq_lens, 70))
    attend = fm.attention(case.scale, causal=causal)
    on_device = move == "states" and data.draw(st.booleans())

    def build(group):
        return fm.dcp(attend, group, move=move)

    assert_equals_one_rank(setting, case, shard, build, causal=causal, on_device=on_device)


@everywhere
@given(data=st.data(), shard=strategies.shards(), move=st.sampled_from(["keys", "states"]))
def test_chunked_dcp_equals_one_rank_unchunked(setting, data, shard, move):
    case = data.draw(setting.cases(max_requests=2, **setting.moving(move)))
    # The first request is long enough to be cut, wherever the alignment puts the cuts.
    longer = case.seq_lens[0] + min(math.lcm(case.page_size, shard.world * shard.interleave), 600)
    case = replace(case, seq_lens=(longer, *case.seq_lens[1:]))
    max_keys = data.draw(strategies.budgets(case, shard, chunks=4))

    def build(group):
        return fm.chunked(fm.dcp(fm.attention(case.scale), group, move=move), max_keys)

    assert_equals_one_rank(setting, case, shard, build)


@everywhere
@given(data=st.data(), shard=strategies.shards(), heads=st.sampled_from(["replicated", "sharded"]))
def test_the_preset_with_a_group_equals_one_rank(setting, data, shard, heads):
    case = data.draw(setting.cases(absorbed=False, max_requests=3, of_heads=[1, 3]))
    case = replace(case, heads=case.heads * (shard.world if heads == "sharded" else 1))
    max_keys = data.draw(strategies.budgets(case, shard, chunks=3))

    def build(group):
        return fm.mla(case.scale, max_keys=max_keys, group=group, heads=heads)

    assert_equals_one_rank(setting, case, shard, build, sharded_heads=heads == "sharded")


@pytest.mark.parametrize("move", ["states", "keys"])
@pytest.mark.parametrize(
    ("case", "shard"),
    [
        pytest.param(
            Case((1, 2), (1, 2), 2, page_size=64), fm.Shard(0, 8), id="shorter than the group"
        ),
        pytest.param(Case((4,), (66,), 2, page_size=64), fm.Shard(0, 4, 64), id="empty ranks"),
        pytest.param(
            Case((3, 5), (700, 260), 2, page_size=64),
            fm.Shard(0, 3, 64),
            id="page = interleave = 64",
        ),
        pytest.param(
            Case((2, 3), (300, 290), 2, page_size=64, shared_prefix=270),
            fm.Shard(0, 2),
            id="shared prefix pages",
        ),
    ],
)
def test_the_cases_that_broke_other_engines(backend, device, case, shard, move):
    def build(group):
        spread = fm.dcp(fm.attention(case.scale), group, move=move)
        return fm.chunked(fm.absorb(spread) if move == "states" else spread, 256)

    assert_equals_one_rank(Setting(backend, device, torch.bfloat16), case, shard, build)
