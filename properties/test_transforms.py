"""No transform changes the answer, in `out` or in `lse`."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import strategies
from funcmla.testing.strategies import budgets
from properties.settings import everywhere, in_every_dtype


@in_every_dtype
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_attention_equals_the_oracle(setting, data, causal, on_device):
    case = data.draw(setting.cases())
    attend = fm.attention(case.scale, causal=causal)
    setting.assert_equals_oracle(attend, case, causal=causal, on_device=on_device)


@everywhere
@given(data=st.data(), context=st.integers(200, 700))
def test_decode_equals_the_oracle_where_cores_share_a_request(setting, data, context):
    case = data.draw(setting.cases(absorbed=True, max_requests=2, max_query_len=4))
    case = replace(case, seq_lens=(case.seq_lens[0] + context, *case.seq_lens[1:]))
    setting.assert_equals_oracle(fm.attention(case.scale), case)


@in_every_dtype
@given(data=st.data(), causal=st.booleans())
def test_chunked_attention_equals_unchunked(setting, data, causal):
    case = data.draw(setting.cases())
    attend = fm.chunked(fm.attention(case.scale, causal=causal), data.draw(budgets(case)))
    setting.assert_equals_oracle(attend, case, causal=causal)


@in_every_dtype
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_absorbed_attention_equals_expanded(setting, data, causal, on_device):
    case = data.draw(setting.cases(absorbed=False))
    attend = fm.absorb(fm.attention(case.scale, causal=causal))
    setting.assert_equals_oracle(attend, case, causal=causal, on_device=on_device)


@in_every_dtype
@given(data=st.data(), parity=st.sampled_from([None, 0, 1]))
def test_routed_attention_equals_either_side(setting, data, parity):
    case = data.draw(setting.cases(absorbed=False, max_requests=6))
    attend = fm.attention(case.scale)
    rule = None if parity is None else lambda new, length: (new + length) % 2 == parity
    routed = fm.route(fm.absorb(attend), fm.chunked(attend, data.draw(budgets(case))), rule=rule)
    setting.assert_equals_oracle(routed, case)


@everywhere
@given(data=st.data())
def test_any_valid_plan_gives_the_same_answer(setting, data):
    case = data.draw(setting.cases())
    max_keys = data.draw(budgets(case, chunks=3))
    plan = data.draw(strategies.plans(case, max_keys))
    attend = fm.chunked(fm.attention(case.scale), max_keys, planner=lambda *_: plan)
    setting.assert_equals_oracle(attend, case)


@everywhere
@given(data=st.data(), shard=st.none() | strategies.shards(max_world=3))
def test_any_nesting_of_the_transforms_equals_the_definition(setting, data, shard):
    case = data.draw(setting.cases(max_requests=3))
    nesting = data.draw(strategies.nestings(case, shard, moves=setting.nested_moves))
    setting.assert_nested_equals_oracle(fm.attention(case.scale), case, shard, nesting)
