"""A sink is one more key, with a score of its own and a value of zero."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import assert_equal_states, strategies
from properties.sparse_cases import (
    at_all_widths,
    fewer,
    seldom_interpreted,
    sparse_cases,
)

logits = st.sampled_from([0.0, 2.5, -3.0, 90.0, -120.0, -math.inf])


def sinks_of(data, heads, device):
    some = data.draw(st.lists(logits, min_size=1, max_size=5))
    return torch.tensor((some * heads)[:heads], device=device)


def with_one_more_key(state, sinks):
    """The float64 state, from the two sums of exponentials."""
    out, lse = (part.double() for part in state)
    keys, total = lse.exp(), lse.exp() + sinks.double().exp()
    return out * (keys / total).nan_to_num(0)[..., None], total.log()


@seldom_interpreted
@fewer
@given(data=st.data(), shard=st.none() | strategies.shards(max_world=2))
def test_a_sink_after_any_nesting_is_one_more_key(setting, data, shard):
    sparse = data.draw(sparse_cases(setting, max_requests=1))
    sinks = sinks_of(data, sparse.case.heads, setting.device)
    nesting = data.draw(strategies.nestings(sparse.case, shard, 1, setting.nested_moves))

    def build(group):
        attend = nesting.build(fm.attention(sparse.case.scale), group)
        return setting.compiled(lambda *arguments: fm.with_sinks(attend(*arguments), sinks))

    for state in sparse.on_ranks(build, shard):
        assert_equal_states(state, with_one_more_key(sparse.expected(), sinks))


@at_all_widths
@fewer
@given(data=st.data(), tokens=st.integers(0, 40), heads=st.sampled_from([1, 5, 128]))
def test_a_sink_may_join_any_one_part_of_a_merge(setting, data, tokens, heads):
    random = {"generator": torch.Generator().manual_seed(tokens)}
    width, options = 512 if setting.model else 11, {"backend": setting.backend}
    outs = torch.randn(2, tokens, heads, width, **random).to(setting.device, setting.dtype)
    lses = 3 * torch.randn(2, tokens, heads, **random).to(setting.device)
    lses = lses.to(torch.promote_types(lses.dtype, setting.dtype)).where(lses > -2, -math.inf)
    # An empty state's `out` may hold anything.
    a, b = map(fm.State, outs.where(lses.isfinite()[..., None], math.nan), lses)
    sinks = sinks_of(data, heads, setting.device)
    shares = lses.double().softmax(0).nan_to_num(0)
    union = (shares[..., None] * outs).sum(0), lses.double().logsumexp(0)
    expected = with_one_more_key(union, sinks)
    assert_equal_states(fm.with_sinks(fm.merge(a, b, **options), sinks, **options), expected)
    assert_equal_states(fm.merge(fm.with_sinks(a, sinks, **options), b, **options), expected)
