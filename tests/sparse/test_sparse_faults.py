"""Kinds of fault that other sparse kernels have shipped.

Under the counting probe, an output is the mean chosen position, and the LSE is ln of their number.
"""

import math
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import assert_equal_states, shard_cache, simulate_ranks
from tests.helpers import BF16, assert_same_bits, counting_probe, ints
from tests.sparse.inputs import best_positions, index_step, scoring, sparse_step


def assert_rows(state, *rows):
    """Each token has one `(out, lse)`, in every head and column."""
    out, lse = torch.tensor(rows, dtype=torch.float64).T
    exact = out[:, None, None].expand(state.out.shape), lse[:, None].expand(state.lse.shape)
    assert_equal_states(state, exact)


def probe_after_nan(device, dtype=BF16):
    """Two tokens on four keys. Slot 0 and the page before the cache are NaN."""
    q, cache, batch, _ = counting_probe(2, 4, device, dtype=dtype)
    memory = torch.cat([cache.pages * math.nan, cache.pages])
    memory[1, 0] = math.nan
    return q, memory, fm.select(batch, *ints(device, [[-1] * 4, [1, 3, -1, -1]]))


def test_a_negative_position_reads_nothing(backend, device):
    q, memory, batch = probe_after_nan(device)
    cache = fm.Cache(memory[1:], latent_dim=512, rope_dim=64)
    assert_rows(fm.mla(0.1, backend=backend)(q, cache, batch), (0, -math.inf), (2, math.log(2)))


def test_a_negative_position_gets_no_gradient():
    q, memory, batch = probe_after_nan("cpu", torch.float32)
    cache = fm.Cache(memory.requires_grad_()[1:], latent_dim=512, rope_dim=64)
    fm.mla(0.1)(q.requires_grad_(), cache, batch).out.sum().backward()
    assert memory.grad.flatten(0, 1).any(1).nonzero().flatten().tolist() == [64 + 1, 64 + 3]
    assert memory.grad.isfinite().all() and q.grad.isfinite().all() and not q.grad[0].any()


@pytest.mark.parametrize("hidden_by", ["causal", "mask_mod"])
def test_a_listed_key_that_is_hidden_may_hold_nan(backend, device, hidden_by):
    q, cache, batch, _ = counting_probe(2, 6, device)
    cache.pages[0, 5 if hidden_by == "causal" else 0] = math.nan
    mask = fm.sliding_window(4) if hidden_by == "mask_mod" else None
    lists = ints(device, [[5, 1, 3, -1 if mask is None else 0], [2, 4, 6, -1]])
    state = fm.mla(0.1, mask_mod=mask, backend=backend)(q, cache, fm.select(batch, *lists))
    assert_rows(state, (2, math.log(2)), (3, math.log(2)))


def test_a_stale_row_past_a_short_context_is_not_chosen(backend, device):
    q, cache, gates = scoring([1, 3, 2, 9], device, tokens=2)
    batch = fm.device_batch(*ints(device, [0, 1, 2], [3, 0], [[0], [0]]), tokens=2, max_query_len=1)
    found = fm.indexer(4, backend=backend)(q, cache, batch, gates)
    assert found.positions.tolist() == [[0, 1, 2, -1], [-1] * 4]
    assert found.scores.tolist() == [[1, 3, 2, -math.inf], [-math.inf] * 4]


def on_two_ranks(k, scores, backend, device, runs=1):
    q, cache, gates = scoring(scores, device)
    shards = shard_cache(cache, fm.host_batch([1], [len(scores)], [[0]]), 2)

    def one_rank(group):
        index = fm.indexer(k, group=group, backend=backend)
        return [index(q, *shards[group.rank()], gates).positions for _ in range(runs)]

    return [positions for rank in simulate_ranks(2, one_rank) for positions in rank]


def test_ties_do_not_go_by_arrival(backend, device):
    scores, runs = [0, 0, 0, 0, 0, 1, 0, 0], 100 if device == "cuda" else 1
    (q, cache, gates), batch = scoring(scores, device), fm.host_batch([1], [8], [[0]])
    alone = [fm.indexer(3, backend=backend)(q, cache, batch, gates).positions for _ in range(runs)]
    for positions in alone + on_two_ranks(3, scores, backend, device, runs):
        assert positions.tolist() == [[0, 1, 5]]


def test_scores_one_bit_apart_are_told_apart(backend, device):
    q, cache, gates = scoring(1 + torch.arange(4096) * 2.0**-23, device, torch.float32)
    batch = fm.host_batch([1], [4096], [[*range(64)]])
    found = fm.indexer(2048, backend=backend)(q, cache, batch, gates)
    assert found.positions.tolist() == [[*range(2048, 4096)]]


def test_nan_is_never_chosen_and_infinities_rank_last_and_first(backend, device):
    q, cache, gates = scoring([2, math.nan, 1, 3e38, math.nan, 0], device, tokens=2)
    gates[:, 0] = torch.tensor([4.0, -4.0])
    batch = fm.host_batch([1, 1], [6, 6], [[0], [0]])
    few, many = (fm.indexer(k, backend=backend)(q, cache, batch, gates) for k in (2, 5))
    assert few.positions.tolist() == [[0, 3], [2, 5]]
    assert many.positions.tolist() == [[0, 2, 3, 5, -1]] * 2
    assert many.scores.tolist() == [
        [8, 4, math.inf, 0, -math.inf],
        [-8, -4, -math.inf, 0, -math.inf],
    ]


def test_top_k_is_global_and_a_rank_may_own_none_of_it(backend, device):
    lists = on_two_ranks(2, [9, 1, 8, 2], backend, device)
    assert [positions.tolist() for positions in lists] == [[[0, 2]]] * 2
    q, cache, batch, _ = counting_probe(1, 4, device)
    shards = shard_cache(cache, fm.select(batch, lists[0]), 2)

    def one_rank(group):
        return fm.mla(0.1, group=group, backend=backend)(q, *shards[group.rank()])

    for state in simulate_ranks(2, one_rank):
        assert_rows(state, (1, math.log(2)))


@pytest.mark.parametrize("parts", ["splits", "chunks", "ranks"])
def test_a_sink_counts_once_and_is_not_scaled(backend, device, parts):
    # The two keys lie far apart in the list and in the cache, and on different ranks.
    cache = fm.Cache(torch.ones(2, 64, 576, dtype=BF16, device=device), latent_dim=512, rope_dim=64)
    lists = torch.full((2, 2048 if device == "cuda" else 130), -1, dtype=torch.int32, device=device)
    lists[1, 0], lists[1, -1] = 0, 127
    q, batch = cache.pages.new_zeros(2, 16, 576), fm.host_batch([2], [128], [[0, 1]])
    shards = shard_cache(cache, fm.select(batch, lists), 2 if parts == "ranks" else 1)

    def one_rank(group):
        f = fm.dcp(fm.attention(0.1), group) if parts == "ranks" else fm.attention(0.1)
        f = fm.jit(fm.chunked(f, 64) if parts == "chunks" else f, backend=backend)
        state = f(q, *shards[group.rank()])
        return [fm.with_sinks(state, q.new_full((16,), x), backend=backend) for x in (0, 2)]

    for zero, two in simulate_ranks(len(shards), one_rank):
        assert_rows(zero, (0, 0), (2 / 3, math.log(3)))
        assert_rows(two, (0, 2), (2 / (2 + math.e**2), math.log(2 + math.e**2)))


def test_infinite_sinks_and_empty_states(backend, device):
    out = torch.tensor([3, math.nan, math.nan], device=device)[:, None, None].repeat(1, 3, 512)
    lse = torch.tensor([0, -math.inf, math.inf], device=device)[:, None].repeat(1, 3)
    sinks = torch.tensor([-math.inf, math.inf, 0], device=device)
    found = fm.with_sinks(fm.State(out.to(BF16), lse), sinks, backend=backend)
    assert (found.out == found.out[..., :1]).all()
    assert found.out[..., 0].tolist() == [[3, 0, 1.5], [0, 0, 0], [0, 0, 0]]
    expected = [[0, math.inf, math.log(2)], *[[-math.inf, math.inf, 0]] * 2]
    torch.testing.assert_close(found.lse.cpu(), torch.tensor(expected))


def spread_out(x):
    """The same values, as one layer of three."""
    return torch.stack([x, x.flip(0), x], 1)[:, 2]


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_attention_takes_strides_from_the_tensors(backend, device, packed):
    sparse = sparse_step(backend, device, (1, 3), (90, 40), packed=packed, absorbed=True)
    (q, cache, batch, _), mla = sparse.inputs(), fm.mla(sparse.case.scale, backend=backend)
    strided = spread_out(q), replace(cache, pages=spread_out(cache.pages))
    for lists in spread_out(sparse.lists), sparse.lists.T.contiguous().T:
        assert_same_bits(mla(*strided, fm.select(batch, lists)), mla(q, cache, batch))


def test_the_indexer_takes_strides_from_the_tensors(backend, device):
    indexed = index_step(backend, device, (1, 3), (90, 40))
    q, cache, batch, gates = indexed.inputs()
    q = spread_out(q.view(torch.uint8)).view(q.dtype)
    cache, gates = replace(cache, pages=spread_out(cache.pages)), gates.T.contiguous().T
    assert indexed.index()(q, cache, batch, gates).positions.tolist() == best_positions(indexed)


def test_a_device_length_past_the_table_is_not_followed(backend, device):
    q, cache, _, _ = counting_probe(1, 4, device)
    starts, lengths, table, lists = ints(device, [0, 1], [10**9], [[0, 0]], [[5, 64, 10**8, 7]])
    batch = fm.device_batch(starts, lengths, table[:, :1], tokens=1, max_query_len=1)
    assert_rows(fm.mla(0.1, backend=backend)(q, cache, fm.select(batch, lists)), (6, math.log(2)))
    q, keys, gates = scoring(range(64), device)
    assert fm.indexer(2, backend=backend)(q, keys, batch, gates).positions.tolist() == [[62, 63]]


@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "k"), [((), (), 5), ((0, 0), (9, 0), 5), ((1, 2), (9, 2), 0)]
)
def test_no_requests_no_tokens_and_empty_lists(backend, device, query_lens, seq_lens, k):
    sparse = sparse_step(backend, device, query_lens, seq_lens, k=k)
    out, lse = fm.mla(0.1, backend=backend)(*sparse.inputs())
    assert len(out) == sum(query_lens) and not out.any() and lse.isneginf().all()
    indexed = index_step(backend, device, query_lens, seq_lens, k=3)
    positions = indexed.index()(*indexed.inputs()).positions
    assert positions.shape == (len(out), 3) and positions.tolist() == best_positions(indexed)
