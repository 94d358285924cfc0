"""The 656-byte and 132-byte rows are vLLM's, byte for byte."""

import math

import pytest
import torch

import funcmla as fm
from funcmla.testing import assert_equal_states, shard_cache
from properties.storage import E4M3, pack, rounded
from tests.helpers import BF16, ints
from tests.sparse.inputs import index_step, sparse_step

ROWS = {656: (512, 64, fm.BlockScaled()), 132: (128, 0, fm.BlockScaled(scales="page"))}


def appended(rows, size, backend, spec=None):
    """The cache of pages of 64 after `rows` were written from slot 0 on."""
    latent, rope, usual = ROWS[size]
    pages = torch.zeros(-(-len(rows) // 64), 64, size, dtype=torch.uint8, device=rows.device)
    cache = fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=spec or usual)
    batch = fm.host_batch([len(rows)], [len(rows)], [[*range(len(pages))]])
    return fm.append(cache, batch, rows, donate=True, backend=backend), batch


def hard_rows(width, dtype):
    """Blocks of any size, of zeros, with peaks around 448 × 2**n, and with ties in rounding."""
    random = {"generator": torch.Generator().manual_seed(0)}
    rows = torch.randn(64, width, **random) * 2.0 ** torch.randint(-30, 30, (64, 1), **random)
    rows[:8] = torch.rand(8, width, **random)
    rows[:6, ::128] = torch.tensor([448, -448, 450, 446, 3.5, 448.00004])[:, None]
    rows[6], rows[7, 1::2] = 0, -0.0
    rows[0, 1:128] = torch.arange(127) * 2**-10
    rows[1, 1:128] = torch.arange(127) * -0.5 - 8
    return rows.to(dtype)


@pytest.mark.parametrize("size", ROWS)
@pytest.mark.parametrize(
    ("dtype", "power_of_two"), [(BF16, True), (torch.float32, True), (BF16, False)]
)
def test_append_writes_the_bytes_of_an_independent_packer(
    backend, device, size, dtype, power_of_two
):
    latent, rope, usual = ROWS[size]
    spec = fm.BlockScaled(scales=usual.scales, power_of_two=power_of_two)
    rows = hard_rows(latent + rope, dtype).to(device)
    cache, batch = appended(rows, size, backend, spec)
    assert torch.equal(cache.pages, pack(rows[None], latent, spec))
    found = fm.gather(cache, batch, backend=backend).rows
    assert torch.equal(found, rounded(rows, latent, spec).float())


def test_where_each_byte_lies(backend, device):
    # 448 is 0x7e in e4m3. 1, 2, 4 and 8 are 0x3f80, 0x4000, 0x4080 and 0x4100 in their top bytes.
    row = torch.tensor([448.0, 896, 1792, 3584, 1]).repeat_interleave(128)[:576].to(device, BF16)
    scales = [0, 0, 0x80, 0x3F, 0, 0, 0, 0x40, 0, 0, 0x80, 0x40, 0, 0, 0, 0x41]
    pages = appended(row[None], 656, backend)[0].pages
    assert pages[0, 0].tolist() == [0x7E] * 512 + scales + [0x80, 0x3F] * 64
    page = appended(row[:256].view(2, 128), 132, backend)[0].pages.flatten().tolist()
    assert page == [0x7E] * 256 + [0] * 62 * 128 + scales[:8] + [0] * 62 * 4


def test_writer_and_reader_agree_on_the_scales(backend, device):
    row = torch.zeros(1, 576, dtype=BF16, device=device)
    row[0, :128] = 336
    cache, batch = appended(row, 656, backend)
    scales = cache.pages[0, 0, 512:528].view(torch.float32)
    assert scales[0] == 1 and 0 < scales[1] < math.inf and not cache.pages[0, 0, 128:512].any()

    # Another writer's row, with a scale that is no power of two.
    cache.pages[0, 0, :128].view(E4M3).fill_(448)
    scales[0] = 0.75
    assert torch.equal(fm.gather(cache, batch, backend=backend).rows, row.float())
    for seen in batch, fm.select(batch, *ints(device, [[0]])):
        out, _ = fm.mla(0.1, backend=backend)(row.new_zeros(1, 16, 576), cache, seen)
        assert torch.equal(out[0], row[:, :512].expand(16, -1))


def test_a_nan_spoils_only_its_own_column(backend, device):
    rows = torch.ones(1, 576, dtype=BF16, device=device)
    rows[0, 130] = math.nan
    found = fm.gather(*appended(rows, 656, backend), backend=backend).rows
    torch.testing.assert_close(found, rows.float(), rtol=0, atol=0, equal_nan=True)


def test_append_without_donation_leaves_the_pages_as_they_were(backend, device):
    rows = torch.ones(3, 128, dtype=BF16, device=device)
    cache, batch = appended(rows, 132, backend)
    other = fm.append(cache, batch, 2 * rows, donate=False, backend=backend)
    assert (fm.gather(cache, batch).rows == 1).all() and (fm.gather(other, batch).rows == 2).all()


def test_shard_cache_splits_pages_whose_rows_are_in_pieces():
    indexed = index_step("torch", "cpu", (1, 3), (90, 40))
    _, cache, batch, _ = indexed.inputs()
    for rank, shard in enumerate(shard_cache(cache, batch, 3, interleave=2)):
        held = [rows[torch.arange(len(rows)) // 2 % 3 == rank] for rows in indexed.held]
        assert torch.equal(fm.gather(*shard).rows, torch.cat(held).float())


def test_shard_cache_keeps_a_selection():
    sparse = sparse_step("torch", "cpu", (1, 3), (90, 40), packed=True)
    q, cache, batch, weights = sparse.inputs()
    attend = fm.attention(sparse.case.scale)
    states = [attend(q, *shard, weights) for shard in shard_cache(cache, batch, 3)]
    assert_equal_states(fm.merge(*states), sparse.expected())
