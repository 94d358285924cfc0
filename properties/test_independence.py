"""What must not matter: how keys are laid out, who else is in the batch, and what comes later."""

from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import funcmla as fm
from funcmla.testing import assert_equal_states, strategies
from properties.settings import everywhere


def drawn(setting, data):
    case = data.draw(setting.cases(max_requests=3))
    mla = fm.mla(case.scale, max_keys=256, backend=setting.backend)
    return case, case.values(setting.dtype, setting.device), mla


@everywhere
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_page_order_does_not_change_a_bit(setting, data, seed):
    case, values, mla = drawn(setting, data)
    first, second = (mla(*c.inputs(values=values)) for c in (case, replace(case, seed=seed)))
    assert torch.equal(first.out, second.out) and torch.equal(first.lse, second.lse)


@everywhere
@given(data=st.data())
def test_page_size_does_not_matter(setting, data):
    case, values, mla = drawn(setting, data)
    size = data.draw(
        st.sampled_from((64, *setting.page_sizes))
        if setting.page_sizes
        else strategies.page_sizes()
    )
    repaged = replace(case, page_size=size)
    assert_equal_states(mla(*repaged.inputs(values=values)), mla(*case.inputs(values=values)))


@everywhere
@given(data=st.data())
def test_request_order_does_not_matter(setting, data):
    case, values, mla = drawn(setting, data)
    order = data.draw(st.permutations(range(len(case.seq_lens))))

    def reordered(items):
        return tuple(items[i] for i in order)

    def by_request(tensor):
        return torch.cat(reordered(tensor.split(case.query_lens)))

    other = replace(case, query_lens=reordered(case.query_lens), seq_lens=reordered(case.seq_lens))
    moved = values._replace(q=by_request(values.q), sequences=list(reordered(values.sequences)))
    expected = [by_request(part) for part in mla(*case.inputs(values=values))]
    assert_equal_states(mla(*other.inputs(values=moved)), expected)


@everywhere
@given(data=st.data())
def test_later_keys_do_not_affect_earlier_queries(setting, data):
    case, values, mla = drawn(setting, data)
    cut = data.draw(st.integers(case.shared_prefix, max(case.seq_lens)))
    changed = [torch.cat([rows[:cut], 3 - rows[cut:]]) for rows in values.sequences]
    before = case.inputs(values=values)
    earlier = before.batch.positions < cut
    after = mla(*case.inputs(values=values._replace(sequences=changed)))
    for old, new in zip(mla(*before), after, strict=True):
        assert torch.equal(old[earlier], new[earlier])


@everywhere
@given(data=st.data(), on_device=st.booleans())
def test_no_argument_is_changed(setting, data, on_device):
    case, values, mla = drawn(setting, data)
    q, cache, batch, _ = arguments = case.inputs(values=values, on_device=on_device)
    rows = q.new_ones(len(q), cache.pages.shape[2])
    state = mla(*arguments)
    watched = tree_leaves((q, cache, batch, arguments.weights or (), rows, state))
    before = [tensor.clone() for tensor in watched]
    mla(*arguments)
    fm.append(cache, batch, rows, donate=False, backend=setting.backend)
    fm.gather(cache, batch, backend=setting.backend)
    fm.merge(state, state, backend=setting.backend)
    torch.testing.assert_close(watched, before, rtol=0, atol=0, equal_nan=True)
