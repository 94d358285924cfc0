"""Kinds of fault that other MLA implementations have shipped, each as a regression test."""

import math
from dataclasses import replace
from itertools import permutations

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states, shard_cache, simulate_ranks
from tests.helpers import assert_same_bits, both_forms, ints

BF16, INF, NAN = torch.bfloat16, math.inf, math.nan


def state(out, lse, device, dtype=BF16):
    return fm.State(
        torch.full((1, 1, 1), out, dtype=dtype, device=device),
        torch.full((1, 1), lse, device=device),
    )


def paged(sequences, query_lens, page_size=16):
    """A cache that holds `sequences`, and a batch over it."""
    lengths, width = [len(s) for s in sequences], -(-max(map(len, sequences)) // page_size)
    table = torch.arange(len(lengths) * width).view(-1, width)
    pages = sequences[0].new_zeros(table.numel(), page_size, sequences[0].shape[1])
    for i, rows in enumerate(sequences):
        pages[i * width :].flatten(0, 1)[: len(rows)] = rows
    cache = fm.Cache(pages, latent_dim=pages.shape[2] - 64, rope_dim=64)
    return cache, fm.host_batch(query_lens, lengths, table)


def counting(length, device, dtype=BF16, width=576):
    """With a zero query, the output is the mean visible position, and the LSE their log count."""
    return torch.arange(length, device=device, dtype=dtype)[:, None].expand(-1, width)


def on_ranks(world, cache, batch, q, build, backend, interleave=1):
    shards = shard_cache(cache, batch, world, interleave)
    return simulate_ranks(world, lambda g: fm.jit(build(g), backend=backend)(q, *shards[g.rank()]))[
        0
    ]


def plain_dcp(group):
    return fm.dcp(fm.attention(1), group)


@pytest.mark.parametrize("empty", [(0, -INF), (NAN, -INF), (0, INF)], ids=str)
def test_two_empty_states_do_not_merge_to_nan(backend, device, empty):
    nothing, something = state(*empty, device), state(3, 0.0, device)
    assert_same_bits(fm.merge(nothing, nothing, backend=backend), state(0, -INF, device))
    for a, b, c in permutations([nothing, nothing, something]):
        assert_same_bits(fm.merge(fm.merge(a, b, backend=backend), c, backend=backend), something)


def test_a_request_may_run_out_of_context_before_the_others(backend, device):
    for case in both_forms(Case((1, 1), (1, 33))):
        values = case.values(BF16, device)
        attend = fm.jit(fm.chunked(fm.attention(case.scale), 16), backend=backend)
        assert_equal_states(attend(*case.inputs(values=values)), case.expected(values))


def test_the_lse_is_not_in_base_2(backend, device):
    rows = torch.zeros(4, 576, dtype=BF16, device=device)
    rows[3] = 1
    q = rows.new_zeros(1, 16, 576)
    out, lse = on_ranks(2, *paged([rows], [1]), q, plain_dcp, backend, interleave=3)
    assert out.unique().tolist() == [0.25]
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(4)))


def test_the_lse_is_not_rounded_to_bfloat16_between_ranks(backend, device):
    def local(q, cache, batch, weights):
        out, lse = state(batch.shard.rank, 100 + 0.2 * batch.shard.rank, device)
        return fm.State(out.expand(1, 1, 512), lse)

    rows = counting(2, device)
    out, _ = on_ranks(2, *paged([rows], [1]), rows[:1, None], lambda g: fm.dcp(local, g), backend)
    assert out[0, 0, 0].item() == pytest.approx(0.550, abs=0.002)


def test_nan_in_unused_slots_does_not_leak(backend, device):
    for case in both_forms(Case((2,), (17,))):
        q, cache, batch, weights = case.inputs(BF16, device)
        attend = fm.jit(fm.attention(case.scale), backend=backend)
        clean = attend(q, replace(cache, pages=cache.pages.nan_to_num(0)), batch, weights)
        for junk in (cache.pages, cache.pages.nan_to_num(0).masked_fill(cache.pages.isnan(), INF)):
            assert_same_bits(attend(q, replace(cache, pages=junk), batch, weights), clean)


@pytest.mark.parametrize(
    "lengths", [([0, 1], [5]), ([0, 1, 2], [5, 0])], ids=["past the end", "length 0"]
)
def test_padding_is_not_written_into_the_cache(backend, device, lengths):
    cache = fm.Cache(
        torch.zeros(3, 16, 576, dtype=BF16, device=device), latent_dim=512, rope_dim=64
    )
    table = [[1]] * len(lengths[1])
    batch = fm.device_batch(*ints(device, *lengths, table), tokens=2, max_query_len=1)
    rows = torch.tensor([1, NAN], dtype=BF16, device=device)[:, None].expand(2, 576)
    fm.append(cache, batch, rows, donate=True, backend=backend)
    assert (cache.pages != 0).any(-1).nonzero().tolist() == [[1, 4]]
    kv_b = fm.Weights.from_kv_b(cache.pages.new_ones(256, 512), 1, 128)
    for q, weights in ((rows[:, None], None), (rows[:, None, :192], kv_b)):
        out, lse = fm.jit(fm.attention(0.01), backend=backend)(q, cache, batch, weights)
        assert out[0].all() and not out[1].any() and lse[1].item() == -INF


@pytest.mark.parametrize("heads", [1, 5, 8, 12, 20, 96])
def test_odd_head_counts(backend, device, heads):
    # A row written past one token's last head would land in the next token's first.
    for case in both_forms(Case((3, 1), (70, 9), heads)):
        values = case.values(BF16, device)
        attend = fm.jit(fm.attention(case.scale), backend=backend)
        assert_equal_states(attend(*case.inputs(values=values)), case.expected(values))


@pytest.mark.parametrize(
    "widths",
    [(256, 64, 64, 128), (256, 32, 64, 64), (512, 0, 256, 256), (512, 64, 192, 256)],
    ids=str,
)
def test_other_widths(backend, device, widths):
    case = Case((1, 40), (90, 70), 2, Widths(*widths), page_size=64)
    values, attend = case.values(BF16, device), fm.attention(case.scale)
    routed = fm.route(fm.absorb(attend), fm.chunked(attend, 64), rule=lambda new, _: new == 1)
    assert_equal_states(
        fm.jit(routed, backend=backend)(*case.inputs(values=values)), case.expected(values)
    )


def test_strides_are_not_taken_from_shapes(backend, device):
    for case in both_forms(Case((2, 5), (40, 33))):
        q, cache, batch, weights = case.inputs(BF16, device)
        attend = fm.jit(fm.attention(case.scale), backend=backend)
        packed = attend(q, cache, batch, weights)
        layer = cache.pages.new_full((len(cache.pages), 3, 16, 576), NAN)[:, 1].copy_(cache.pages)
        strided = replace(cache, pages=layer)
        assert strided.pages.data_ptr() == layer.data_ptr()
        heads_first = (
            q.new_full((16, 9, q.shape[2] + 64), NAN).transpose(0, 1)[1:8, :, :-64].copy_(q)
        )
        assert_same_bits(attend(heads_first, strided, batch, weights), packed)
        pair = tuple(part.contiguous() for part in q.split([q.shape[2] - 64, 64], -1))
        assert_same_bits(attend(pair, strided, batch, weights), packed)
        turned = fm.State(*(x.transpose(0, 1).contiguous().transpose(0, 1) for x in packed))
        assert_same_bits(
            fm.merge(turned, packed, backend=backend), fm.merge(packed, packed, backend=backend)
        )


@pytest.mark.parametrize("move", ["states", "keys"])
@pytest.mark.parametrize(
    ("size", "budget", "contexts"), [(1, 256, [100] * 3), (64, 65536, [29701, 2050, 939])]
)
def test_chunks_are_aligned(backend, device, move, size, budget, contexts):
    sequences = [counting(n + 1, device, torch.float32, 65) for n in contexts]
    cache, batch = paged(sequences, [1] * 3, max(size, 16))

    def build(group):
        return fm.chunked(fm.dcp(fm.attention(1), group, move=move), budget)

    out, lse = on_ranks(4, cache, batch, cache.pages.new_zeros(3, 1, 65), build, backend, size)
    assert lse.double().exp().round().flatten().tolist() == [n + 1 for n in contexts]
    assert out.flatten().tolist() == pytest.approx([n / 2 for n in contexts], abs=0.05)


def test_a_length_past_the_block_table(backend, device):
    pages = torch.full((4, 16, 576), NAN, dtype=BF16, device=device)
    pages[1:3] = counting(32, device).view(2, 16, 576)
    cache, q = fm.Cache(pages, latent_dim=512, rope_dim=64), pages.new_zeros(1, 16, 576)
    mla = fm.mla(1, backend=backend)
    starts, lengths, wider = ints(device, [0, 1], [33], [[1, 2, 3]])
    with pytest.raises(ValueError, match="block_table has 2 columns"):
        mla(q, cache, fm.host_batch([1], [33], wider[:, :2]))
    batch = fm.device_batch(starts, lengths, wider[:, :2], tokens=1, max_query_len=1)
    assert mla(q, cache, batch).out.unique().tolist() == [15.5]
    assert fm.append(cache, batch, q[:, 0], donate=True, backend=backend).pages[3].isnan().all()


@pytest.mark.parametrize(
    ("world", "length", "means"),
    [(4, 2, [0.5]), (2, 4, [1.0, 1.5])],
    ids=["shorter than the group", "mask by global position"],
)
def test_dcp_counts_each_visible_key_once(backend, device, world, length, means):
    cache, batch = paged([counting(length, device)], [len(means)])
    q = cache.pages.new_zeros(len(means), 16, 576)
    out, lse = on_ranks(world, cache, batch, q, plain_dcp, backend)
    assert [row.unique().item() for row in out] == means
    assert lse[:, 0].tolist() == pytest.approx([math.log(2 * mean + 1) for mean in means])


@pytest.mark.parametrize("move", ["states", "keys"])
def test_the_float8_scale_is_not_lost_between_ranks(backend, device, move):
    case = Case((2,), (42,))
    q, cache, batch, weights = case.inputs(BF16, device)
    cache = replace(
        cache, pages=(cache.pages.cpu() * 2).to(torch.float8_e4m3fn).to(device), scale=0.5
    )
    attend, shards = fm.attention(case.scale), shard_cache(cache, batch, 2)

    def spread(group):
        f = fm.jit(fm.chunked(fm.dcp(attend, group, move=move), 32), backend=backend)
        return f(q, *shards[group.rank()], weights)

    assert_equal_states(simulate_ranks(2, spread)[0], attend(q, cache, batch, weights))


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_float8_saturates_and_every_byte_reads_back(backend, device, stored):
    every = torch.arange(256, dtype=torch.uint8).view(stored).view(1, 1, 256)
    cache = fm.Cache(every.to(device), latent_dim=256, rope_dim=0)
    batch = fm.host_batch([1], [1], [[0]])
    rows = fm.gather(cache, batch, backend=backend).rows
    torch.testing.assert_close(rows.cpu(), every[0].float(), rtol=0, atol=0, equal_nan=True)
    largest, wanted = torch.finfo(stored).max, rows.clone()
    rows[0, :3], wanted[0, :3] = torch.tensor([[500, -1e30, INF], [largest, -largest, largest]])
    again = fm.gather(
        fm.append(cache, batch, rows, donate=False, backend=backend), batch, backend=backend
    )
    torch.testing.assert_close(again.rows, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param("triton", marks=pytest.mark.kernels),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ],
)
def test_invariance_holds_at_prefix_hits_and_step_boundaries(kernels, device):
    sizes = (16, Widths()) if device == "cuda" else (1, Widths(32, 16, 16, 16))
    case = Case((1500,), (1500,), *sizes)
    q, cache, batch, weights = case.inputs(BF16, device)
    mla = fm.mla(case.scale, backend=kernels, invariant=True)
    whole = mla(q, cache, batch, weights)
    for cached in (1024, 1499):
        step = fm.host_batch([1500 - cached], [1500], batch.block_table)
        rest = fm.State(whole.out[cached:], whole.lse[cached:])
        assert_same_bits(mla(q[cached:], cache, step, weights), rest)
