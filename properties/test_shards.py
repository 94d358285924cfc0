"""Shards partition the positions, and what a rank appends is what it gathers."""

from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import strategies
from properties.settings import everywhere


def dealt(length, shard):
    return [p for p in range(length) if p // shard.interleave % shard.world == shard.rank]


def assert_partition(length, world, interleave):
    shards = [fm.Shard(rank, world, interleave) for rank in range(world)]
    held = [[shard.position(i) for i in range(shard.local_len(length))] for shard in shards]
    assert held == [dealt(length, shard) for shard in shards]
    assert sorted(p for hand in held for p in hand) == list(range(length))
    assert [int(shard.local_len(torch.tensor(length))) for shard in shards] == list(map(len, held))


@given(length=st.integers(0, 2000), shard=strategies.shards())
def test_shards_partition_the_positions(length, shard):
    assert_partition(length, shard.world, shard.interleave)


def test_every_small_set_of_shards_does():
    for length, world, interleave in product(range(100), range(1, 9), range(1, 7)):
        assert_partition(length, world, interleave)


@everywhere
@given(
    data=st.data(),
    lengths=strategies.lengths(),
    shard=strategies.shards(),
    size=strategies.page_sizes(),
)
def test_a_rank_gathers_what_it_appended(setting, data, lengths, shard, size):
    _, seq_lens = lengths
    table = data.draw(strategies.page_tables(seq_lens, size))
    batch = fm.host_batch(seq_lens, seq_lens, table, shard=shard)
    rows = torch.randn(sum(seq_lens), 24).to(setting.device, setting.dtype)
    cache = fm.Cache(rows.new_full((table.numel(), size, 24), torch.nan), latent_dim=16, rope_dim=8)
    cache = fm.append(cache, batch, rows, donate=True, backend=setting.backend)
    found, positions, key_start = fm.gather(cache, batch, backend=setting.backend)

    hands = [dealt(length, shard) for length in seq_lens]
    assert positions.tolist() == [p for hand in hands for p in hand]
    assert key_start.diff().tolist() == list(map(len, hands))
    own = [sequence[hand] for sequence, hand in zip(rows.split(seq_lens), hands, strict=True)]
    assert torch.equal(found, torch.cat(own))
    written = cache.pages.flatten(0, 1)[:, 0].isfinite().nonzero().flatten().tolist()
    assert written == sorted(slot for slot in fm.slots(batch, size).tolist() if slot >= 0)
