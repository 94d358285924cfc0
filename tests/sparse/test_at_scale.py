"""Long rows, far pages and many tokens, which only a GPU can run."""

import math

import pytest
import torch

import funcmla as fm
from funcmla.testing import assert_equal_states
from properties.storage import E4M3
from tests.helpers import BF16, assert_same_bits, peak_bytes
from tests.sparse.inputs import index_step, sparse_step

pytestmark = pytest.mark.gpu
K, KEYS = 2048, fm.BlockScaled(scales="page")


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def backend(request):
    yield request.param
    torch.cuda.empty_cache()


def with_specials(t):
    scores = (t * 7919 % 10007).float()
    scores[3::5], scores[4::1001] = math.nan, math.inf
    return scores


PATTERNS = {
    "ascending": lambda t: t + 1.0,
    "descending": lambda t: len(t) - t + 0.0,
    "periodic": lambda t: t % 1024 + 1.0,
    "best at multiples of 256": lambda t: (t % 256 == 0) * (t + 1.0) + 1,
    "all equal": lambda t: torch.ones_like(t) * 1.0,
    "one bit apart": lambda t: 1 + t * 7919 % 4099 * 2.0**-23,
    "random": lambda t: (
        torch.rand(len(t), generator=torch.Generator().manual_seed(0)).cuda() + 1e-3
    ),
    "NaN and infinite": with_specials,
    "nearly all NaN": lambda t: torch.where(t % 1000 == 999, t + 1.0, math.nan),
}


def index_inputs(scores, tokens):
    """Key t is 1 in one column, with the scale `scores[t]`. Odd tokens negate their scores."""
    scales = torch.nn.functional.pad(scores, (0, -len(scores) % 64), value=9e9).view(-1, 64)
    codes = torch.zeros(len(scales), 64, 128, dtype=torch.uint8, device="cuda")
    q = torch.zeros(tokens, 32, 128, dtype=torch.uint8, device="cuda")
    codes[..., 0] = q[:, 0, 0] = 0x38  # 1 in e4m3
    # An infinite scale would make NaN of the zeros, so such a score comes from an overflow.
    codes[..., 0][scales.isinf()] = 0x7E
    pages = torch.cat([codes.flatten(1), scales.nan_to_num(math.nan, 3e38).view(torch.uint8)], 1)
    gates = torch.zeros(tokens, 32, device="cuda")
    gates[0::2, 0], gates[1::2, 0] = 1, -1
    cache = fm.Cache(pages.view(-1, 64, 132), latent_dim=128, rope_dim=0, format=KEYS)
    batch = fm.host_batch([tokens], [len(scores)], torch.arange(len(pages))[None])
    return q.view(E4M3), cache, batch, gates


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("keys", "tokens"), [(300_000, 2), (1_100_000, 2), (300_000, 600)])
def test_long_rows_give_exactly_the_best_keys(backend, pattern, keys, tokens):
    scores = PATTERNS[pattern](torch.arange(keys, device="cuda"))
    found = fm.indexer(K, backend=backend)(*index_inputs(scores, tokens))
    for token in {0, 1, tokens // 2, tokens - 1}:
        own = scores[: keys - tokens + token + 1] * (-1) ** token
        (real,) = own.isnan().logical_not().nonzero(as_tuple=True)
        best = real[own[real].argsort(descending=True, stable=True)[:K]].sort().values
        assert torch.equal(found.positions[token, : len(best)].long(), best)
        assert torch.equal(found.scores[token, : len(best)], own[best])
        assert (found.positions[token, len(best) :] == -1).all()


def test_the_indexers_workspace_does_not_grow_with_the_context(backend):
    index, peaks = fm.indexer(K, backend=backend), []
    for keys in (300_000, 1_100_000):
        arguments = index_inputs(torch.rand(keys, device="cuda"), 2048)
        peaks.append(peak_bytes(index, arguments))
        assert peaks[-1] == pytest.approx(index.lower(*arguments).workspace_bytes, rel=0.1)
    # All the scores at once would take 2.5 and 9 GB.
    assert peaks[1] <= 1.1 * peaks[0] and peaks[1] < 2**30


@pytest.mark.parametrize(("size", "latent", "rope"), [(656, 512, 64), (132, 128, 0)])
def test_offsets_into_packed_pages_do_not_wrap(backend, size, latent, rope):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    far = [2**n // (64 * size) + 1 for n in (31, 32, 33)]
    pages = torch.zeros(far[-1] + 1, 64, size, dtype=torch.uint8, device="cuda")
    cache = fm.Cache(
        pages, latent_dim=latent, rope_dim=rope, format=KEYS if size == 132 else fm.BlockScaled()
    )
    rows = torch.tensor([[1.0], [2], [3]], device="cuda").repeat(1, latent + rope).to(BF16)
    batch = fm.host_batch([1] * 3, [1] * 3, [[page] for page in far])
    fm.append(cache, batch, rows, donate=True, backend=backend)
    assert pages.flatten(1).amax(1).nonzero().flatten().tolist() == far
    if size == 656:
        chosen = fm.select(batch, torch.zeros(3, 1, dtype=torch.int32, device="cuda"))
        out, _ = fm.mla(0.1, backend=backend)(rows.new_zeros(3, 16, 576), cache, chosen)
        assert torch.equal(out, rows[:, None, :512].expand_as(out))
    else:
        q, gates = rows.new_ones(3, 32, 128).to(E4M3), torch.ones(3, 32, device="cuda")
        found = fm.indexer(1, backend=backend)(q, cache, batch, gates)
        assert found.scores.tolist() == [[4096], [8192], [12288]]


def test_more_tokens_than_a_grids_second_axis_allows(backend):
    count = 70_000
    rows = torch.randn(1, 64, 576, dtype=BF16, device="cuda")
    lengths = torch.arange(count) % 64 + 1
    batch = fm.host_batch([1] * count, lengths.tolist(), [[0]] * count)
    q, keys, _, gates = index_inputs(torch.arange(1.0, 65, device="cuda"), 1)
    q = q.view(torch.uint8).repeat(count, 1, 1).view(E4M3)
    lists = fm.indexer(1, backend=backend)(q, keys, batch, gates.repeat(count, 1)).positions
    assert torch.equal(lists[:, 0].cpu().long(), lengths - 1)
    cache, mla = fm.Cache(rows, latent_dim=512, rope_dim=64), fm.mla(0.1, backend=backend)
    state = mla(rows.new_zeros(count, 1, 576), cache, fm.select(batch, lists))
    out, _ = fm.with_sinks(state, torch.zeros(1, device="cuda"), backend=backend)
    assert torch.equal(out[:, 0], rows[0, lengths - 1, :512] / 2)


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("new", [1, 300])
def test_the_same_attention_gives_the_same_bits(backend, packed, new):
    sparse = sparse_step(backend, "cuda", (1, new), (9000, 3000), packed=packed, k=K)
    arguments, mla = sparse.inputs(), fm.mla(sparse.case.scale, backend=backend)
    first = mla(*arguments)
    assert_equal_states(first, sparse.expected())
    for _ in range(100):
        assert_same_bits(mla(*arguments), first)


@pytest.mark.parametrize("new", [1, 300])
def test_the_same_indexer_call_gives_the_same_list(backend, new):
    indexed = index_step(backend, "cuda", (1, new), (40_000, 9000), k=K)
    arguments, index = indexed.inputs(), indexed.index()
    first = index(*arguments)
    for _ in range(100):
        assert all(map(torch.equal, index(*arguments), first))
