"""Plans cover each key once, aligned and within budget, in no more chunks than vLLM's."""

import math
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from properties.vllm_plans import padded, vllm_chunk_count


def assert_sound(lengths, max_keys, page_size, world, interleave):
    plan = fm.plan_chunks(lengths, max_keys, page_size, world, interleave)
    cycle = world * interleave
    unit, reached = math.lcm(page_size, cycle), [0] * len(lengths)
    for chunk in plan:
        assert 0 < sum(padded(stop - start, cycle) for _, start, stop in chunk) <= max_keys
        for request, start, stop in chunk:
            assert start == reached[request] < stop and start % unit == 0
            reached[request] = stop
    assert reached == list(lengths)
    assert len(plan) <= vllm_chunk_count(lengths, max_keys, unit, cycle)


@given(
    lengths=st.lists(st.integers(0, 40) | st.integers(0, 100_000), max_size=12),
    page_size=st.integers(1, 128),
    world=st.integers(1, 8),
    interleave=st.integers(1, 64),
    spare=st.integers(0, 70_000),
)
def test_a_plan_covers_each_key_once_aligned_and_within_budget(
    lengths, page_size, world, interleave, spare
):
    max_keys = max(math.lcm(page_size, world * interleave), 64) + spare
    assert_sound(lengths, max_keys, page_size, world, interleave)


def test_every_small_plan_does():
    for page_size, world, interleave in product(range(1, 5), range(1, 5), range(1, 4)):
        unit = math.lcm(page_size, world * interleave)
        for max_keys, lengths in product(
            range(unit, 2 * unit + 2), product(range(10), range(10), (0, 1, 13))
        ):
            assert_sound(lengths, max_keys, page_size, world, interleave)
