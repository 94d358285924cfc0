"""Whatever the mods, no transform or backend changes the answer."""

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import funcmla as fm
from funcmla.compiler.mods.narrowing import without_hidden_keys
from funcmla.compiler.mods.tracing import trace
from funcmla.core.batch import on_host
from funcmla.testing import assert_equal_states, strategies
from properties.settings import everywhere

masks, scores = strategies.mask_mods(), strategies.score_mods()
mods = st.one_of(
    st.fixed_dictionaries({"mask_mod": masks, "score_mod": scores}),
    st.fixed_dictionaries({"mask_mod": masks}),
    st.fixed_dictionaries({"score_mod": scores}),
)
# On a GPU each example compiles kernels of its own, and the interpreter is slow.
fewer = settings(max_examples=settings().max_examples // (8 if torch.cuda.is_available() else 2))


@everywhere
@fewer
@given(data=st.data(), mods=mods, causal=st.booleans(), on_device=st.booleans())
def test_attention_with_mods_equals_the_oracle(setting, data, mods, causal, on_device):
    case = data.draw(setting.cases(max_requests=3))
    case = replace(case, seq_lens=(case.seq_lens[0] + 200, *case.seq_lens[1:]))
    attend = fm.attention(case.scale, causal=causal, **mods)
    setting.assert_equals_oracle(attend, case, causal=causal, on_device=on_device, **mods)


@everywhere
@fewer
@given(data=st.data(), mods=mods, shard=st.none() | strategies.shards(max_world=3))
def test_any_nesting_keeps_the_indices_that_mods_see(setting, data, mods, shard):
    case = data.draw(setting.cases(max_requests=3))
    nesting = data.draw(strategies.nestings(case, shard, moves=setting.nested_moves))
    setting.assert_nested_equals_oracle(
        fm.attention(case.scale, **mods), case, shard, nesting, **mods
    )


@everywhere
@fewer
@given(data=st.data(), mods=mods, world=st.integers(2, 3), interleave=st.sampled_from([1, 3, 16]))
def test_with_sharded_heads_mods_count_heads_across_the_group(
    setting, data, mods, world, interleave
):
    case = data.draw(setting.cases(absorbed=False, max_requests=3, of_heads=[world, 2 * world]))
    case = replace(case, query_lens=(1, *case.query_lens, 9), seq_lens=(90, *case.seq_lens, 70))
    max_keys = data.draw(strategies.budgets(case, fm.Shard(0, world, interleave), chunks=2))
    values, attend = case.values(setting.dtype, setting.device), fm.attention(case.scale, **mods)

    def build(group):
        states, keys = (fm.dcp(attend, group, move=x, heads="sharded") for x in ("states", "keys"))
        sides = fm.absorb(states), fm.chunked(keys, max_keys)
        return setting.compiled(fm.route(*sides, rule=lambda new, length: new < 4))

    (state,) = case.across_ranks(build, values, world, interleave, sharded_heads=True)
    assert_equal_states(state, case.expected(values, **mods))


@settings(max_examples=12 * settings().max_examples)
@given(mask=masks, lengths=strategies.lengths(max_query_len=20, max_context=300))
def test_no_key_that_a_mask_shows_is_left_out(mask, lengths):
    batch = fm.host_batch(*lengths, [[]] * len(lengths[0]))
    graph = trace(mask, False, torch.device("cpu")).result
    kept = on_host(without_hidden_keys(batch, graph, heads=3))
    for request, (new, length) in enumerate(zip(*lengths, strict=True)):
        head, key = torch.arange(3)[:, None, None], torch.arange(length)[None, None]
        shown = mask(head[:1] + request, head, key[..., length - new :].mT, key)
        (seen,) = np.nonzero(shown.expand(3, new, length).any((0, 1)).numpy())
        assert ((kept.key_from[request] <= seen) & (seen < kept.key_to[request])).all()
