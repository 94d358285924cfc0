"""States under `merge` form a commutative monoid."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import assert_equal_states
from properties.settings import F64, everywhere

shapes = st.tuples(st.integers(0, 5), st.integers(1, 3), st.sampled_from([1, 24, 128]))
seeds = st.integers(0, 2**16)
# What an empty row may hold.
empties = st.sampled_from(
    [(0, -math.inf), (math.nan, -math.inf), (0, math.inf), (math.inf, math.inf)]
)


def states(setting, shape, seed, empty, count):
    """A third of the rows are empty. The LSEs are too large for a bare exp in float32."""
    generator = torch.Generator().manual_seed(seed)
    out = torch.randn(count, *shape, generator=generator)
    lse = torch.randn(count, *shape[:2], generator=generator) * 3
    lse[:, :1] += 100
    blank = torch.rand(lse.shape, generator=generator) < 1 / 3
    out[blank], lse[blank] = empty
    lse = lse.to(setting.device, F64 if setting.dtype == F64 else torch.float32)
    return list(map(fm.State, out.to(setting.device, setting.dtype), lse))


def merger(setting):
    return lambda *parts: fm.merge(*parts, backend=setting.backend)


@everywhere
@given(shape=shapes, seed=seeds, empty=empties)
def test_merge_is_associative(setting, shape, seed, empty):
    (a, b, c), merge = states(setting, shape, seed, empty, 3), merger(setting)
    assert_equal_states(merge(merge(a, b), c), merge(a, merge(b, c)))
    assert_equal_states(merge(merge(a, b), c), merge(a, b, c))


@everywhere
@given(shape=shapes, seed=seeds, empty=empties)
def test_merge_is_commutative(setting, shape, seed, empty):
    (a, b), merge = states(setting, shape, seed, empty, 2), merger(setting)
    assert_equal_states(merge(a, b), merge(b, a))


@everywhere
@given(shape=shapes, seed=seeds, empty=empties)
def test_the_empty_state_is_the_identity(setting, shape, seed, empty):
    (a,), merge = states(setting, shape, seed, (0, -math.inf), 1), merger(setting)
    nothing = fm.State(torch.full_like(a.out, empty[0]), torch.full_like(a.lse, empty[1]))
    for merged in (merge(a, nothing), merge(nothing, a)):
        assert torch.equal(merged.out, a.out) and torch.equal(merged.lse, a.lse)
