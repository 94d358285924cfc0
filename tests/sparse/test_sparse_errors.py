"""Bad input raises an error that names it, before anything is written."""

from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import shard_cache, simulate_ranks

ROW, PAGE = fm.BlockScaled(4), fm.BlockScaled(4, "page")
BATCH, Q, GATES = fm.host_batch([2], [5], [[1, 0]]), torch.ones(2, 3, 8), torch.ones(2, 3)
KEYS = fm.Cache(torch.ones(2, 4, 8), latent_dim=8, rope_dim=0)
LISTS, STATE = torch.zeros(2, 3, dtype=torch.int32), fm.State(Q, GATES)
SHARDED = fm.host_batch([2], [5], [[1, 0]], shard=fm.Shard(0, 2))


def packed(spec=ROW, pages=None, **options):
    pages = torch.zeros(2, 4, 16, dtype=torch.uint8) if pages is None else pages
    return fm.Cache(pages, **{"latent_dim": 8, "rope_dim": 0} | options, format=spec)


def wider(by):
    return torch.zeros(2, 4, 16 + by, dtype=torch.uint8)


def index(q=Q, cache=KEYS, batch=BATCH, gates=GATES):
    return fm.indexer(2)(q, cache, batch, gates)


def rebuilt_with(lists):
    """`replace`, like `tree_map`, does not go through `select`."""
    return fm.mla(0.1)(Q, KEYS, replace(BATCH, selected=lists))


def moving_keys(group):
    shard = shard_cache(packed(PAGE), BATCH, 2)[group.rank()]
    return fm.dcp(fm.attention(0.1), group, move="keys")(Q, *shard)


def as_the_other_rank(group):
    return fm.indexer(2, group=group)(Q, KEYS, SHARDED.for_rank(1 - group.rank()), GATES)


BAD_VALUES = {
    "block": lambda: fm.BlockScaled(0),
    "scales": lambda: fm.BlockScaled(scales="column"),
    "does not divide": lambda: packed(fm.BlockScaled(3)),
    "an even number": lambda: packed(rope_dim=1),
    "rows of 20 bytes.*needs 16": lambda: packed(pages=wider(4)),
    "leave scale out": lambda: packed(scale=0.5),
    "contiguous rows": lambda: packed(pages=wider(2)[..., :16]),
    "contiguous pages": lambda: packed(PAGE, wider(4)[..., :16]),
    "starts at byte 2": lambda: packed(pages=wider(4)[..., 2:18]),
    "require a gradient": lambda: fm.append(
        packed(), BATCH, Q[:, 0].requires_grad_(), donate=False
    ),
    'scales="page"': lambda: simulate_ranks(2, moving_keys),
    "positions has 1": lambda: fm.select(BATCH, LISTS[:1]),
    "positions.*tokens, k": lambda: fm.select(BATCH, LISTS[0]),
    "batch.selected is on device": lambda: fm.mla(0.1)(Q, KEYS, fm.select(BATCH, LISTS.to("meta"))),
    "batch.selected has 1": lambda: rebuilt_with(LISTS[:1]),
    "batch.selected.*tokens, k": lambda: rebuilt_with(LISTS[:, 0]),
    "k must be": lambda: fm.indexer(0),
    r"at most 2\*\*30": lambda: fm.indexer(2**31),
    "backend": lambda: fm.indexer(2, backend="cuda"),
    "rope_dim=2": lambda: index(cache=replace(KEYS, latent_dim=6, rope_dim=2)),
    "as wide as the cache's keys": lambda: index(q=Q[..., :4]),
    "heads >= 1": lambda: index(q=Q[:, :0], gates=GATES[:, :0]),
    "q has 1": lambda: index(q=Q[:1], gates=GATES[:1]),
    "gates has shape": lambda: index(gates=GATES[:, :2]),
    "gates is on device": lambda: index(gates=GATES.to("meta")),
    "has a selection": lambda: index(batch=fm.select(BATCH, LISTS)),
    "the ranks' group": lambda: index(batch=SHARDED),
    "rank": lambda: simulate_ranks(2, as_the_other_rank),
    "not a page of the cache": lambda: index(batch=fm.host_batch([2], [5], [[1, 2]])),
    "one for each head": lambda: fm.with_sinks(STATE, torch.zeros(2)),
    "logits.*heads": lambda: fm.with_sinks(STATE, GATES),
    "logits is on device": lambda: fm.with_sinks(STATE, GATES[0].to("meta")),
}
BAD_TYPES = {
    "power_of_two": lambda: fm.BlockScaled(power_of_two=1),
    "format": lambda: packed("fp8_ds_mla"),
    "pages.*uint8": lambda: packed(pages=torch.zeros(2, 4, 16)),
    "pages has dtype torch.uint8": lambda: packed(None),
    "batch": lambda: fm.select(LISTS, BATCH),
    "positions.*int32": lambda: fm.select(BATCH, LISTS.long()),
    "positions.*Selection": lambda: fm.select(BATCH, index()),
    "batch.selected.*int32": lambda: rebuilt_with(LISTS.float()),
    "k must be": lambda: fm.indexer(2.0),
    "q has dtype torch.bfloat16": lambda: index(q=Q.bfloat16()),
    "gates has dtype": lambda: index(gates=LISTS),
    "state must be": lambda: fm.with_sinks(Q[0].T, GATES[0]),
    "logits": lambda: fm.with_sinks(STATE, [0.0] * 3),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values(message):
    with pytest.raises(ValueError, match=message):
        BAD_VALUES[message]()


@pytest.mark.parametrize("message", BAD_TYPES)
def test_bad_types(message):
    with pytest.raises(TypeError, match=message):
        BAD_TYPES[message]()


def test_a_refused_append_leaves_packed_pages_alone(backend, device):
    cache = packed(pages=wider(0).to(device))
    with pytest.raises(ValueError, match="rows"):
        fm.append(cache, BATCH, torch.ones(2, 16, device=device), donate=True, backend=backend)
    assert not cache.pages.any()
