"""No transform changes the answer, in `out` or in `lse`."""

from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from properties.settings import budgets, everywhere


@everywhere
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_attention_equals_the_oracle(setting, data, causal, on_device):
    case = data.draw(setting.cases())
    attend = fm.attention(case.scale, causal=causal)
    setting.assert_equals_oracle(attend, case, causal=causal, on_device=on_device)


@everywhere
@given(data=st.data(), causal=st.booleans())
def test_chunked_attention_equals_unchunked(setting, data, causal):
    case = data.draw(setting.cases())
    attend = fm.chunked(fm.attention(case.scale, causal=causal), data.draw(budgets(case)))
    setting.assert_equals_oracle(attend, case, causal=causal)


@everywhere
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_absorbed_attention_equals_expanded(setting, data, causal, on_device):
    case = data.draw(setting.cases(absorbed=False))
    attend = fm.absorb(fm.attention(case.scale, causal=causal))
    setting.assert_equals_oracle(attend, case, causal=causal, on_device=on_device)


@everywhere
@given(data=st.data(), parity=st.sampled_from([None, 0, 1]))
def test_routed_attention_equals_either_side(setting, data, parity):
    case = data.draw(setting.cases(absorbed=False, max_requests=6))
    attend = fm.attention(case.scale)
    rule = None if parity is None else lambda new, length: (new + length) % 2 == parity
    routed = fm.route(fm.absorb(attend), fm.chunked(attend, data.draw(budgets(case))), rule=rule)
    setting.assert_equals_oracle(routed, case)
