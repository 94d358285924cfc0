"""The kernels' ways of dividing their work change no result, and write nothing outside it."""

import math

import pytest
import torch

import funcmla as fm
from funcmla.testing import assert_equal_states
from tests.sparse.inputs import best_positions, index_step, scoring, sparse_step

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def backend(request):
    return request.param


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_a_last_share_that_passes_the_last_list_writes_nothing_there(
    backend, device, packed, monkeypatch
):
    from funcmla.compiler import dispatch, replays

    attend, buffers = dispatch.attend, []

    def guarded(*shape, **options):
        buffers.append(torch.full((shape[0] + 1, *shape[1:]), 7, **options))
        return buffers[-1][:-1]

    monkeypatch.setattr(replays, "decode", lambda *_: None)
    monkeypatch.setattr(
        dispatch, "attend", lambda x, *rest: attend(x._replace(empty=guarded), *rest)
    )
    # These lists are long and many enough to be cut anywhere, and the shares do not divide them.
    tokens, k = (277, 2048) if device == "cuda" else (4, 1024)
    sparse = sparse_step(backend, device, (tokens,), (2 * k,), packed=packed, k=k, absorbed=True)
    state = fm.mla(sparse.case.scale, backend=backend)(*sparse.inputs())
    assert_equal_states(state, sparse.expected())
    assert len(buffers) >= 3 and all((buffer[-1] == 7).all() for buffer in buffers)


PATTERNS = {
    "random": lambda t: torch.rand(len(t), generator=torch.Generator().manual_seed(0)),
    "the best all in the last part": lambda t: t + 1.0,
    "the best all in the first part": lambda t: len(t) - t + 0.0,
    "ties in every part": lambda t: t % 1000 + 1.0,
    "more ties than candidates fit": lambda t: t % 3 + 1.0,
    "infinite": lambda t: torch.where(t % 5000 == 0, math.inf, t * 7919 % 10007 + 1.0),
    "fewer than k that are not NaN": lambda t: torch.where(t % 1001 == 0, t % 77 + 0.0, math.nan),
    "the sample too high": lambda t: (t % 32 == 0) * 1e5 + t * 7919 % 10007,
    "the sample too low": lambda t: (t % 32 > 0) * 1e5 + t * 7919 % 10007,
    "negative": lambda t: -1.0 - t * 7919 % 10007,
    "minus infinity at the cut": lambda t: torch.where(t % 1001 == 0, -1.0, -math.inf),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("k", [50, 3000])  # the second's candidates do not fit in shared memory
def test_programs_that_share_a_long_row_find_its_best_keys(backend, device, pattern, k):
    if k > 50 and device == "cpu" and pattern != "random":
        pytest.skip("the interpreter keeps candidates in one way for any k")
    scores = PATTERNS[pattern](torch.arange(33_003))
    q, keys, gates = scoring(scores.abs(), device, torch.float32)
    q, gates = q[:, :1], gates[:, :1] * (-1 if scores[0] < 0 else 1)
    batch = fm.host_batch([1], [len(scores)], [range(len(keys.pages))])
    found = fm.indexer(k, backend=backend)(q, keys, batch, gates)
    real = (~scores.isnan()).nonzero()[:, 0]
    best = real[scores[real].argsort(descending=True, stable=True)[:k]].sort().values
    assert found.positions[0].tolist() == best.tolist() + [-1] * (k - len(best))
    assert found.scores[0, : len(best)].tolist() == scores[best].tolist()


def test_the_indexer_finds_its_work_among_many_requests_without_tokens(backend, device):
    query_lens = (0,) * 127 + (1, 3) + (0,) * 130 + (2,)
    seq_lens = (0,) * 127 + (300, 700) + (0,) * 130 + (500,)
    indexed = index_step(backend, device, query_lens, seq_lens)
    found = indexed.index()(*indexed.inputs(on_device=True))
    assert found.positions.tolist() == best_positions(indexed)


def packed_cache(rows, latent, spec):
    """A cache that holds `rows` as one request, and its block table."""
    count, rope = len(rows), rows.shape[1] - latent
    pages = rows.new_zeros(count // 64, 64, spec.width(latent, rope), dtype=torch.uint8)
    empty, table = (
        fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=spec),
        [range(len(pages))],
    )
    return fm.append(empty, fm.host_batch([count], [count], table), rows, donate=True), table


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("heads", [3, 7, 32, 64])
def test_a_score_is_right_and_has_the_same_bits_in_a_product_of_any_width(device, heads, dtype):
    rows = torch.randn(128, 128, device=device).bfloat16()
    keys, table = packed_cache(rows, 128, fm.BlockScaled(scales="page"))
    q = torch.randn(9, heads, 128, device=device).to(dtype)
    gates = torch.rand(9, heads, device=device)

    def last(new, backend="triton"):
        batch = fm.host_batch([new], [128], table)
        return fm.indexer(128, backend=backend)(q[-new:], keys, batch, gates[-new:]).scores

    whole = last(9)
    torch.testing.assert_close(whole, last(9, "torch"), rtol=2**-8, atol=2**-5)
    for new in (1, 2, 3):
        assert torch.equal(last(new), whole[-new:])


@pytest.mark.parametrize("size", [2.0**-16, 2.0**40])
@pytest.mark.parametrize("power_of_two", [True, False])
def test_packed_blocks_of_very_different_sizes_keep_their_precision(
    backend, device, size, power_of_two
):
    rows, q = torch.randn(256, 576, device=device), torch.randn(1, 16, 576, device=device)
    rows[:, 128:256] *= size
    q[..., 128:256] = 0
    cache, table = packed_cache(rows.bfloat16(), 512, fm.BlockScaled(power_of_two=power_of_two))
    q, batch = q.bfloat16(), fm.host_batch([1], [256], table)
    lists = torch.randperm(256, device=device).int()[None]
    out = fm.mla(0.07, backend=backend)(q, cache, fm.select(batch, lists)).out
    held = fm.gather(cache, batch, dtype=torch.float64, backend="torch").rows
    exact = ((q.double() @ held.T * 0.07).softmax(-1) @ held[:, :512]).view(16, 4, 128)
    errors = (out.double().view(16, 4, 128) - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))
    assert errors.max() < 2**-7


def test_infinite_scores_do_not_make_the_search_read_the_whole_row(monkeypatch):
    from funcmla.kernels.portable import top_k

    if torch.cuda.is_available():
        pytest.skip("watches Triton's interpreter")
    scores, find_cut, ranked = PATTERNS["random"](range(16_000)), top_k.find_cut, []
    scores[::200] = math.inf

    def watched(held, entries, *rest):
        ranked.append(entries.count)
        return find_cut(held, entries, *rest)

    monkeypatch.setattr(top_k, "find_cut", watched)
    q, keys, gates = scoring(scores, "cpu", torch.float32)
    batch = fm.host_batch([1], [len(scores)], [range(len(keys.pages))])
    fm.indexer(500, backend="triton")(q[:, :1], keys, batch, gates[:, :1])
    assert 500 <= ranked[-1].handle.data.item() < 2000
