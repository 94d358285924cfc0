"""The indexer keeps each token's best keys, and gives the same list however it is run."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import TOLERANCES, strategies
from properties.sparse_cases import at_real_widths, fewer, indexed_cases, seldom_interpreted

# Hopper sums float8 products in about 14 bits, and drops the rest at each of several steps.
FLOAT8_SUMS = 2**-11


def assert_same_selection(found, expected):
    assert torch.equal(found.positions, expected.positions)
    assert torch.equal(found.scores, expected.scores)


def taken_by(selection, token, count):
    """A token's first `count` positions and scores. They must ascend, and padding must follow."""
    positions, scores = (part[token] for part in selection)
    assert (positions[count:] == -1).all() and (scores[count:] == -math.inf).all()
    assert positions[0] >= 0 and (positions[:count].diff() > 0).all()
    return positions[:count].long(), scores[:count].double()


@at_real_widths
@fewer
@given(data=st.data(), on_device=st.booleans())
def test_no_key_left_out_beats_one_taken(setting, data, on_device):
    indexed = data.draw(indexed_cases(setting))
    found = indexed.index()(*indexed.inputs(on_device=on_device))
    assert (found.positions.dtype, found.scores.dtype) == (torch.int32, torch.float32)
    assert found.positions.shape == found.scores.shape == (len(indexed.gates), indexed.k)
    tolerance = FLOAT8_SUMS if indexed.float8_queries else TOLERANCES[torch.float32]
    for token, (exact, sizes) in enumerate(indexed.scores()):
        positions, scores = taken_by(found, token, min(indexed.k, len(exact)))
        assert positions[-1] < len(exact)
        assert ((scores - exact[positions]).abs() <= tolerance * sizes[positions]).all()
        left_out = (exact - tolerance * sizes).index_fill(0, positions, -math.inf)
        assert left_out.max() <= scores.min()


@seldom_interpreted
@fewer
@given(data=st.data())
def test_ties_go_to_the_lower_position(setting, data):
    indexed = data.draw(indexed_cases(setting, whole_numbers=True))
    found = indexed.index()(*indexed.inputs())
    for token, (exact, _) in enumerate(indexed.scores()):
        ranked = sorted(enumerate(exact.tolist()), key=lambda pair: (-pair[1], pair[0]))
        positions, scores = taken_by(found, token, min(indexed.k, len(exact)))
        pairs = zip(positions.tolist(), scores.tolist(), strict=True)
        assert list(pairs) == sorted(ranked[: indexed.k])


@seldom_interpreted
@fewer
@given(data=st.data(), whole_numbers=st.booleans())
def test_the_list_is_the_same_however_a_prompt_is_cut_into_steps(setting, data, whole_numbers):
    indexed = data.draw(indexed_cases(setting, whole_numbers))
    case, index, (q, cache, batch, gates) = indexed.case, indexed.index(), indexed.inputs()
    whole = index(q, cache, batch, gates)
    for request, (first, last) in enumerate(pairwise(accumulate(case.query_lens, initial=0))):
        # Each request runs alone, and its last token as a decode.
        cuts = {first, data.draw(st.integers(first, last)), max(first, last - 1), last}
        for start, stop in pairwise(sorted(cuts)):
            length, own = case.seq_lens[request] - last + stop, slice(start, stop)
            step = fm.host_batch([stop - start], [length], batch.block_table[request, None])
            found = index(q[own], cache, step, gates[own])
            assert_same_selection(found, fm.Selection(*(part[own] for part in whole)))


@seldom_interpreted
@fewer
@given(
    data=st.data(),
    shard=strategies.shards(max_world=3),
    on_device=st.booleans(),
    whole_numbers=st.booleans(),
)
def test_every_rank_gets_the_list_of_one_rank(setting, data, shard, on_device, whole_numbers):
    indexed = data.draw(indexed_cases(setting, whole_numbers))
    shard = replace(shard, world=max(shard.world, 2))
    expected = indexed.index()(*indexed.inputs())
    for found in indexed.on_ranks(indexed.index, shard, on_device):
        assert_same_selection(found, expected)


@seldom_interpreted
@fewer
@given(data=st.data(), padding=st.integers(0, 3), spare=st.integers(0, 9))
def test_a_padded_device_batch_gives_the_list_of_a_host_batch(setting, data, padding, spare):
    indexed = data.draw(indexed_cases(setting))
    expected = indexed.index()(*indexed.inputs())
    q, cache, batch, gates = indexed.inputs(on_device=True)
    tokens, longest = len(q), max(indexed.case.query_lens) + spare
    parts = batch.query_start, batch.seq_lens, batch.block_table
    padded = fm.device_batch(*parts, tokens=tokens + padding, max_query_len=longest)
    q, gates = (torch.cat([x, x[:padding]]) for x in (q, gates))
    found = indexed.index()(q, cache, padded, gates)
    assert_same_selection(fm.Selection(*(part[:tokens] for part in found)), expected)
    assert (found.positions[tokens:] == -1).all() and found.scores[tokens:].isneginf().all()
