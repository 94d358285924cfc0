"""Attention over a selection equals attention under the matching mask, however it is run."""

from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from examples.own_transform import ring
from funcmla.testing import assert_equal_states, simulate_ranks, strategies
from properties.sparse_cases import (
    at_all_widths,
    at_real_widths,
    fewer,
    seldom_interpreted,
    sparse_cases,
    stored_cases,
)
from properties.test_mods import mods
from properties.test_own_transforms import at_random, in_halves

ANY_STORAGE = ("row", "plain", "float8", "page")
some_ranks = strategies.shards(max_world=3)


def two_in_three(request, head, q_pos, k_pos):
    return (request + head + q_pos - k_pos) % 3 > 0


def by_distance(s, request, head, q_pos, k_pos):
    return s * 0.7 - (q_pos - k_pos + head) % 9 / 8


@at_all_widths
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_a_selection_equals_the_matching_mask(setting, data, causal, on_device):
    sparse = data.draw(sparse_cases(setting))
    attend = fm.attention(sparse.case.scale, causal=causal)
    sparse.assert_equals_oracle(lambda _: attend, on_device=on_device, causal=causal)


@at_real_widths
@fewer
@given(data=st.data(), on_device=st.booleans())
def test_a_repeated_position_counts_each_time(setting, data, on_device):
    sparse = data.draw(sparse_cases(setting, ANY_STORAGE, repeats=True))
    sparse.assert_equals_oracle(lambda _: fm.mla(sparse.case.scale), on_device=on_device)


@seldom_interpreted
@given(data=st.data(), shard=st.none() | some_ranks)
def test_any_nesting_keeps_a_selection(setting, data, shard):
    sparse = data.draw(sparse_cases(setting, ANY_STORAGE, max_requests=2))
    in_pieces = getattr(sparse.storage, "scales", None) == "page"
    moves = ["states"] if in_pieces else setting.nested_moves
    # Halving would give a GPU new numbers of heads to compile for.
    own = [at_random] * 2 + [in_halves] * (setting.device == "cpu")
    nesting = data.draw(strategies.nestings(sparse.case, shard, 2, moves, own))
    attend = fm.attention(sparse.case.scale)
    sparse.assert_equals_oracle(lambda group: nesting.build(attend, group), shard)


@seldom_interpreted
@fewer
@given(data=st.data(), shard=some_ranks, how=st.sampled_from(["keys", "states", "ring"]))
def test_a_selection_over_ranks_equals_one_rank(setting, data, shard, how):
    sparse = data.draw(sparse_cases(setting, ANY_STORAGE[:3], max_requests=1))
    if how == "keys" and setting.device == "cuda":
        shard = replace(shard, interleave=sparse.case.page_size)
    attend = fm.attention(sparse.case.scale)

    def build(group):
        return ring(attend, group) if how == "ring" else fm.dcp(attend, group, move=how)

    sparse.assert_equals_oracle(build, shard, how == "states" and data.draw(st.booleans()))


@seldom_interpreted
@fewer
@given(data=st.data(), interleave=st.sampled_from([1, 3, 16]))
def test_the_preset_keeps_a_selection_with_sharded_heads(setting, data, interleave):
    heads = [16] if setting.model else [2, 6]
    sparse = data.draw(sparse_cases(setting, absorbed=False, max_requests=1, of_heads=heads))

    def one_rank(group):
        q, cache, batch, weights = sparse.inputs(fm.Shard(group.rank(), 2, interleave))
        own = fm.Weights(*(x.chunk(2)[group.rank()] for x in (weights.uk, weights.uv)))
        mla = fm.mla(sparse.case.scale, group=group, heads="sharded", backend=setting.backend)
        return mla(q.chunk(2, 1)[group.rank()], cache, batch, own)

    joined = [torch.cat(parts, 1) for parts in zip(*simulate_ranks(2, one_rank), strict=True)]
    assert_equal_states(joined, sparse.expected())


@seldom_interpreted
@fewer
@given(data=st.data(), shard=st.none() | strategies.shards(max_world=2))
def test_mods_see_a_selections_true_positions(setting, data, shard):
    # A GPU would compile kernels for each pair of mods and each number of heads.
    on_gpu, fixed = setting.device == "cuda", {"mask_mod": two_in_three, "score_mod": by_distance}
    drawn, heads = (fixed, [20]) if on_gpu else (data.draw(mods), None)
    sparse = data.draw(sparse_cases(setting, max_requests=2, of_heads=heads))
    nestings = strategies.nestings(sparse.case, shard, 1, setting.nested_moves, [in_halves])
    nesting = data.draw(nestings)
    attend = fm.attention(sparse.case.scale, **drawn)
    sparse.assert_equals_oracle(lambda group: nesting.build(attend, group), shard, **drawn)


@seldom_interpreted
@fewer
@given(data=st.data(), spare=st.sampled_from([0, 1, 50]))
def test_with_k_at_least_the_context_sparse_equals_dense(setting, data, spare):
    stored = data.draw(stored_cases(setting, ["plain", "row"]))
    q, cache, batch, weights = stored.inputs()
    keys = fm.Cache(q.new_ones(*cache.pages.shape[:2], 128), latent_dim=128, rope_dim=0)
    index = fm.indexer(max(1, *stored.case.seq_lens) + spare, backend=setting.backend)
    gates = torch.randn(len(q), 32, generator=torch.Generator().manual_seed(0)).to(q.device)
    chosen = fm.select(batch, index(q.new_ones(len(q), 32, 128), keys, batch, gates).positions)
    mla = fm.mla(stored.case.scale, backend=setting.backend)
    assert_equal_states(mla(q, cache, chosen, weights), stored.expected())
