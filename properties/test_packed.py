"""Packed rows hold the bytes of an independent packer, and attention reads what they hold."""

from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import strategies
from properties.sparse_cases import at_real_widths, fewer, seldom_interpreted, stored_cases
from properties.storage import pack, rounded

PACKED = ("row", "page")


@at_real_widths
@fewer
@given(data=st.data(), shard=strategies.shards(max_world=3), size=st.sampled_from([1, 1e-6, 3e4]))
def test_a_rank_gathers_the_rounding_of_what_it_appended(setting, data, shard, size):
    stored = data.draw(stored_cases(setting, PACKED, absorbed=True))
    case, spec, backend = stored.case, stored.storage, setting.backend
    sequences = [rows * size for rows in stored.values.sequences]
    values = stored.values._replace(sequences=sequences)
    _, plain, batch, _ = case.inputs(shard=shard, values=values)
    # Unused slots hold ones, which no write may change.
    before, after = (
        pack(pages, plain.latent_dim, spec)
        for pages in (torch.ones_like(plain.pages), plain.pages.nan_to_num(1))
    )
    everything = fm.host_batch(case.seq_lens, case.seq_lens, batch.block_table, shard=shard)
    cache = replace(plain, pages=before, format=spec)
    cache = fm.append(cache, everything, torch.cat(sequences), donate=True, backend=backend)
    assert torch.equal(cache.pages, after)

    found = fm.gather(cache, everything, backend=backend)
    owners = [torch.arange(len(rows)) // shard.interleave % shard.world for rows in sequences]
    own = torch.cat(owners) == shard.rank
    rows = torch.cat(sequences)[own]
    assert torch.equal(found.rows, rounded(rows, plain.latent_dim, spec).float())
    # e4m3 keeps 3 bits after the first, and its least step is 2**-9 of a scale.
    largest_scale = 2 * max(6 * size, 1e-4) / 448
    torch.testing.assert_close(found.rows, rows.float(), rtol=2**-4, atol=2**-9 * largest_scale)


@seldom_interpreted
@fewer
@given(data=st.data(), shard=st.none() | strategies.shards(max_world=2))
def test_dense_attention_equals_the_oracle_over_what_is_packed(setting, data, shard):
    stored = data.draw(stored_cases(setting, PACKED, of_heads=[16, 3]))
    moves = setting.nested_moves if stored.storage.scales == "row" else ["states"]
    nesting = data.draw(strategies.nestings(stored.case, shard, 2, moves))
    attend = fm.attention(stored.case.scale)
    stored.assert_equals_oracle(lambda group: nesting.build(attend, group), shard)
