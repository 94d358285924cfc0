"""A closure, a partition and a ring keep the answer among the shipped transforms."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from examples.own_transform import by_heads, ring
from funcmla.testing import Nesting, strategies
from properties.settings import everywhere, in_every_dtype


@fm.partition
def at_random(lengths, *functions, seed=0):
    """Cuts each span twice, and deals its pieces to three parts in any order."""
    random, step, parts = Random(seed), lengths.alignment, [[], [], []]
    for request, start, stop in lengths.spans:
        cuts = [start, *sorted(random.randrange(start, stop, step) for _ in range(2)), stop]
        for i, part in enumerate(random.sample(parts, 3)):
            part.insert(0, fm.Span(request, cuts[i], cuts[i + 1]))
    return [fm.Part(random.choice(functions), spans) for spans in parts]


def in_halves(f):
    return lambda q, *rest: by_heads(f, -(-q.shape[1] // 2))(q, *rest)


@in_every_dtype
@given(data=st.data(), seed=st.integers(0, 99), causal=st.booleans())
def test_any_partition_equals_its_functions(setting, data, seed, causal):
    case = data.draw(setting.cases())
    attend = fm.attention(case.scale, causal=causal)
    setting.assert_equals_oracle(
        at_random(attend, fm.absorb(attend), seed=seed), case, causal=causal
    )


@everywhere
@given(data=st.data(), shard=st.none() | strategies.shards(max_world=2))
def test_closures_and_partitions_nest_with_the_shipped_transforms(setting, data, shard):
    case = data.draw(setting.cases(max_requests=3, max_query_len=20))
    own = [in_halves, at_random] * 3
    nesting = data.draw(strategies.nestings(case, shard, 2, setting.nested_moves, own))
    mods = {"score_mod": fm.alibi(case.heads)} if setting.device == "cpu" else {}
    attend = fm.attention(case.scale, **mods)
    setting.assert_nested_equals_oracle(attend, case, shard, nesting, **mods)


@everywhere
@given(data=st.data(), shard=strategies.shards(max_world=3))
def test_a_ring_equals_one_rank(setting, data, shard):
    case = data.draw(setting.cases(max_requests=2, max_query_len=20))
    outside = data.draw(strategies.nestings(case, shard, depth=1, moves=()))
    nesting = outside.around(Nesting(ring, (Nesting(),), "group"))
    setting.assert_nested_equals_oracle(fm.attention(case.scale), case, shard, nesting)
