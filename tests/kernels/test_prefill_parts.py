"""Prefill cuts the keys into parts when its blocks of queries alone would leave cores idle."""

import math
from itertools import accumulate

import pytest
import torch

import funcmla as fm
from funcmla.kernels.prefill_parts import MOST_WAVES, Parts, Work, most_rows, parts_for
from funcmla.testing import Case, Widths, assert_equal_states
from tests.helpers import ints

pytestmark = pytest.mark.kernels
F16 = torch.float16
NARROW = Widths(32, 16, 16, 16)


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def kernels(request):
    return request.param


@pytest.fixture(params=[Parts(2), Parts(9), Parts(3, 300), Parts(1, 0, 1), Parts(9, 0, 1)], ids=str)
def in_parts(request, monkeypatch):
    monkeypatch.setattr("funcmla.kernels.prefill_call.parts_for", lambda *_: request.param)


@pytest.mark.parametrize("causal", [True, False])
def test_parts_of_packed_keys_merge_to_the_whole(kernels, device, in_parts, causal):
    starts = ints(device, [0, 140, 140, 141, 150, 153], [0, 300, 320, 1500, 1504, 1504])
    q, k, v = (torch.randn(shape).to(device, F16) for shape in [(155, 2, 32), *[(1510, 1, 32)] * 2])
    q[153:], k[1504:], v[1504:], k[300:320], v[300:320] = [math.nan] * 5
    options = {"max_query_len": 140, "scale": 0.2, "causal": causal}
    state = fm.varlen_attention(q, k, v, *starts, **options, backend=kernels)
    exact = fm.varlen_attention(q.double(), k.double(), v.double(), *starts, **options)
    assert_equal_states(state, exact)


@pytest.mark.parametrize(
    "mods",
    [
        {},
        {"mask_mod": fm.sliding_window(420), "score_mod": fm.alibi(2)},
        {"score_mod": fm.soft_cap(5.0)},
    ],
    ids=["", "mods", "cap"],
)
def test_parts_merge_into_a_carry_on_every_rank(kernels, device, in_parts, mods):
    case = Case((3, 0, 130), (1400, 50, 700), 2, NARROW, page_size=16)
    values = case.values(F16, device)
    attend = fm.jit(fm.chunked(fm.attention(case.scale, **mods), 768), backend=kernels)
    shards = [fm.Shard(rank, 2, 16) for rank in range(2)]
    states = [attend(*case.inputs(shard=shard, values=values)) for shard in shards]
    assert_equal_states(fm.merge(*states), case.expected(values, **mods))


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_parts_are_weighed_exactly_however_large_the_scores(kernels, device, in_parts, scale):
    # The scores are exact in float32, but an LSE near them could not hold a part's total.
    q, k = (torch.zeros(n, 1, 16, dtype=F16, device=device) for n in (1, 1100))
    q[..., 0], k[..., 0], q[..., 1], k[::5, :, 1] = 2048, 4096, 1, 2
    v = torch.linspace(-2, 2, 1100).to(device, F16)[:, None, None].repeat(1, 1, 16)
    starts = ints(device, [0, 1], [0, 1100])
    options = {"max_query_len": 1, "scale": scale, "causal": False}
    state = fm.varlen_attention(q, k, v, *starts, **options, backend=kernels)
    exact = fm.varlen_attention(q.double(), k.double(), v.double(), *starts, **options)
    torch.testing.assert_close(state.out.double(), exact.out, atol=1e-3, rtol=0)
    torch.testing.assert_close(state.lse, exact.lse.float())


def test_few_queries_on_long_keys_are_split_unasked(kernels, device):
    case = Case((2,), (3000,), 1, NARROW, page_size=16)
    values, attend = case.values(F16, device), fm.jit(fm.attention(case.scale), backend=kernels)
    assert "portable.merge_parts" in attend.lower(*case.inputs(values=values)).kernels
    assert_equal_states(attend(*case.inputs(values=values)), case.expected(values))


@pytest.mark.parametrize(
    "tokens, heads, keys, parts",
    [(256, 16, 65536, 4), (512, 16, 32768, 2), (16, 128, 32768, 1), (8192, 16, 8192, 1)],
)
def test_the_parts_fill_the_cores_once(tokens, heads, keys, parts):
    assert parts_for(Work(1, tokens, heads, keys, keys, False), 128, 132).most == parts


def test_the_partial_states_stay_within_their_bound():
    for requests in (1, 3, 40):
        for tokens in (1, 100, 129, 5000):
            for heads in (1, 5, 16, 128):
                parts = parts_for(Work(requests, tokens, heads, 2**20, 0, False), 128, 132).most
                assert parts == 1 or parts * tokens * heads <= most_rows(tokens * heads, 132)


def schedule_of(device, query_lens, key_lens, heads):
    """Each request's first job and count of parts, and the count of jobs, on 132 cores."""
    from funcmla.kernels.device import schedule as rows
    from funcmla.kernels.portable.schedule import schedule_blocks
    from funcmla.kernels.runtime.launch import Launch, run

    size, tokens, keys = len(query_lens), sum(query_lens), sum(key_lens)
    parts = parts_for(Work(size, tokens, heads, keys, 0, False), 128, 132)
    table = torch.empty(rows.SIZE.value, dtype=torch.int32, device=device)
    starts = ints(device, *([*accumulate(n, initial=0)] for n in (query_lens, key_lens)))
    values = table, *starts, size, tokens, heads, keys, parts.most, 128, 132, False
    arguments = dict(zip(schedule_blocks.arg_names, values, strict=True))
    run(Launch(schedule_blocks, (1, 1), arguments, {}), table.device)
    firsts, counts = (table[row.value :][:size].tolist() for row in (rows.FIRST_JOB, rows.PARTS))
    return firsts, counts, int(table[rows.TOTAL.value])


def test_a_long_context_among_short_ones_is_the_one_that_is_cut(device):
    firsts, parts, jobs = schedule_of(device, [100] * 4, [900, 60_000, 1000, 800], heads=16)
    assert parts == [1, 7, 1, 1]  # an eighth part would not read the keys any sooner
    assert (firsts, jobs) == ([128, 0, 112, 144], 160)


def test_equal_contexts_that_fill_the_cores_stay_whole(device):
    assert schedule_of(device, [256] * 4, [4096] * 4, heads=16) == ([0, 32, 64, 96], [1] * 4, 128)


@pytest.mark.parametrize("size, heads", [(2, 1), (5, 7), (31, 2), (31, 128)])
def test_every_job_has_its_own_number_within_the_grid(device, size, heads):
    generator = torch.Generator().manual_seed(size)
    query_lens = torch.randint(300, (size,), generator=generator).tolist()
    key_lens = (2 ** torch.randint(8, 18, (size,), generator=generator)).tolist()
    firsts, parts, jobs = schedule_of(device, query_lens, key_lens, heads)
    blocks = [-(-n // 128) * heads for n in query_lens]
    spans = zip(firsts, blocks, parts, strict=True)
    assert sorted(j for first, n, p in spans for j in range(first, first + n * p)) == [*range(jobs)]
    assert jobs <= sum(blocks) + MOST_WAVES * 132


@pytest.mark.parametrize("size", [31, 32])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_most_requests_that_are_scheduled_and_one_more(kernels, device, size, dtype):
    lengths = [[1, 0, 3, 2] * 8, [40, 9, 0, 70] * 7 + [1300, 5, 600, 20]]
    starts = [torch.tensor([0, *accumulate(n[:size])], dtype=dtype, device=device) for n in lengths]
    q, k, v = (torch.randn(shape).to(device, F16) for shape in [(50, 1, 16), *[(2800, 1, 16)] * 2])
    options = {"max_query_len": 3, "scale": 0.2, "causal": False}
    state = fm.varlen_attention(q, k, v, *starts, **options, backend=kernels)
    exact = fm.varlen_attention(q.double(), k.double(), v.double(), *starts, **options)
    assert_equal_states(state, exact)


def test_lengths_that_the_host_knows_to_be_nearly_equal_need_no_schedule():
    assert parts_for(Work(4, 1024, 16, 16288, 4096, False), 128, 132) == Parts(1)
