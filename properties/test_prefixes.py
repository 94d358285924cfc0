"""Attending to a shared prefix once gives the same answer as attending to it for each request."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import Nesting, assert_equal_states, strategies
from funcmla.transforms import sharing_cost
from properties import storage
from properties.settings import everywhere, in_every_dtype

SHARED = Nesting("shared_prefix", (Nesting(),))


def prefixed(setting, together=False, **options):
    cases = setting.cases(**{"max_requests": 5, "max_query_len": 20, "max_context": 70} | options)
    return cases.flatmap(lambda case: strategies.with_prefixes(case, together))


@in_every_dtype
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_a_shared_prefix_equals_the_definition(setting, data, causal, on_device):
    case = data.draw(prefixed(setting, on_device))
    once = fm.shared_prefix(fm.attention(case.scale, causal=causal))
    once = data.draw(st.sampled_from([once, fm.absorb(once)]))
    setting.assert_equals_oracle(once, case, causal=causal, on_device=on_device)


@everywhere
@given(data=st.data(), shard=st.none() | strategies.shards(max_world=3))
def test_any_nesting_with_a_shared_prefix_equals_the_definition(setting, data, shard):
    case = data.draw(prefixed(setting, max_requests=4))
    if shard is not None:  # a prefix must fill a page on every rank
        unit = shard.world * math.lcm(case.page_size, shard.interleave) % 800
        grown = tuple(p._replace(length=p.length + unit) for p in case.prefixes)
        case = replace(case, seq_lens=tuple(n + unit for n in case.seq_lens), prefixes=grown)
    nesting = data.draw(strategies.nestings(case, shard, moves=setting.nested_moves))
    setting.assert_nested_equals_oracle(
        fm.attention(case.scale), case, shard, nesting.around(SHARED)
    )


@everywhere
@given(data=st.data(), world=st.integers(2, 3), inside=st.booleans(), split=st.booleans())
def test_a_prefix_on_the_device_equals_the_definition_under_dcp(
    setting, data, world, inside, split
):
    case = data.draw(prefixed(setting, True, max_query_len=4, of_heads=[6]))
    values, attend = case.values(setting.dtype, setting.device), fm.attention(case.scale)

    def build(group):
        def spread(f):
            return fm.dcp(f, group, heads="sharded" if split else "replicated")

        f = spread(fm.shared_prefix(attend)) if inside else fm.shared_prefix(spread(attend))
        return setting.compiled(fm.absorb(f))

    for state in case.across_ranks(build, values, world, sharded_heads=split, on_device=True):
        assert_equal_states(state, case.expected(values))


@everywhere
@given(data=st.data(), on_device=st.booleans(), packed=st.booleans())
def test_a_shared_prefix_reads_float8_and_packed_rows(setting, data, on_device, packed):
    widths = {} if setting.model else {"of_widths": [(32, 16, 8, 8)]}
    case = data.draw(prefixed(setting, on_device, absorbed=True, **widths))
    latent = case.widths.latent
    stored = fm.BlockScaled(math.gcd(latent, 128)) if packed else 0.25
    values = case.values(setting.dtype, setting.device)
    q, cache, batch, _ = case.inputs(values=values, on_device=on_device)
    once = setting.compiled(fm.shared_prefix(fm.attention(case.scale)))
    held = [storage.rounded(rows, latent, stored) for rows in values.sequences]
    state = once(q, storage.converted(cache, stored), batch)
    assert_equal_states(state, case.expected(values._replace(sequences=held)))


@everywhere
@given(data=st.data(), world=st.sampled_from([1, 1, 2]), on_device=st.booleans())
def test_mla_equals_the_definition_whichever_way_it_shares(setting, data, world, on_device):
    """Launches are made free, since no batch this small would be worth sharing."""
    case = data.draw(prefixed(setting, on_device))
    values = case.values(setting.dtype, setting.device)

    def build(group):
        return fm.mla(case.scale, group=group if world > 1 else None, backend=setting.backend)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing_cost, "LAUNCHES", -1.0)
        patch.setattr(sharing_cost, "IDLE_LAUNCHES", -1.0)
        states = case.across_ranks(build, values, world, on_device=on_device)
    for state in states:
        assert_equal_states(state, case.expected(values))


@given(data=st.data(), on_device=st.booleans(), absorbing=st.booleans())
def test_a_shared_prefix_has_the_gradients_of_the_definition(data, on_device, absorbing):
    cases = strategies.cases(max_query_len=5, max_context=20, of_page_sizes=[1, 4], absorbed=False)
    case = data.draw(cases.flatmap(lambda case: strategies.with_prefixes(case, on_device)))
    q, cache, batch, weights = case.inputs(torch.float64, on_device=on_device)
    leaves = [x.nan_to_num().requires_grad_() for x in (q, cache.pages, weights.uk, weights.uv)]

    def gradients(f):
        out, lse = f(leaves[0], replace(cache, pages=leaves[1]), batch, fm.Weights(*leaves[2:]))
        return torch.autograd.grad(out.sin().sum() + lse.sum(), leaves, materialize_grads=True)

    attend = fm.attention(case.scale)
    once = fm.shared_prefix(attend, fm.absorb(attend) if absorbing else attend)
    torch.testing.assert_close(gradients(once), gradients(attend))


@given(
    rows=st.lists(st.lists(st.integers(0, 1), max_size=6), max_size=8),
    page_size=st.integers(1, 3),
    shard=st.builds(fm.Shard, st.just(0), st.integers(1, 2), st.integers(1, 2)),
    data=st.data(),
)
def test_found_prefixes_are_shared_and_save_as_much_as_any_one_group(rows, page_size, shard, data):
    unit = shard.world * math.lcm(page_size, shard.interleave)
    each = unit // shard.world // page_size
    table = [[page for page in row for _ in range(each)] for row in rows]
    seq_lens = [len(row) * unit for row in rows]
    query_lens = [data.draw(st.integers(0, min(n, 2))) for n in seq_lens]
    cached = [
        tuple(row[: (n - new) // unit if new else 0])
        for row, n, new in zip(rows, seq_lens, query_lens, strict=True)
    ]
    found = fm.find_prefixes(query_lens, seq_lens, table, page_size, shard=shard)
    fm.slots(fm.host_batch(query_lens, seq_lens, table, shard=shard, prefixes=found), page_size)
    for requests, length in found:
        (common,) = {cached[i][: length // unit] for i in requests}
        assert len(requests) > 1 and len(common) * unit == length > 0
    starts = {row[:n] for row in cached for n in range(len(row) + 1)}
    best = max((len(s) * (sum(r[: len(s)] == s for r in cached) - 1) for s in starts), default=0)
    assert sum((len(requests) - 1) * length for requests, length in found) >= best * unit
