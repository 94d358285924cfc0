"""The answer does not depend on the tiles, so other GPUs' can be tried on whatever is here."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.kernels import tiles
from funcmla.testing import Case, assert_equal_states, strategies
from properties.settings import BF16, Setting


def forget_tiles():
    tiles.decode_tile.cache_clear()
    tiles.prefill_tile.cache_clear()


@pytest.fixture
def borrowed_tiles(request, monkeypatch):
    monkeypatch.setattr(tiles, "_table", lambda *_: tiles.TILES[request.param])
    forget_tiles()
    yield request.param
    forget_tiles()


@pytest.mark.kernels
@pytest.mark.parametrize("borrowed_tiles", ["gfx90a", "gfx942", "gfx950", "gfx1100"], indirect=True)
@given(data=st.data(), causal=st.booleans())
def test_amd_tiles_equal_the_oracle(borrowed_tiles, data, causal):
    setting = Setting("triton", "cpu", BF16)
    if torch.cuda.is_available():
        setting = Setting("triton", "cuda", BF16, "deepseek", (16,))
    absorbed = data.draw(st.booleans())
    sizes = {"of_heads": [1, 20] if absorbed else [2], "max_query_len": 5 if absorbed else 140}
    case = data.draw(setting.cases(absorbed=absorbed, max_requests=2, **sizes))
    max_keys = data.draw(strategies.budgets(case, chunks=2))
    attend = fm.chunked(fm.attention(case.scale, causal=causal), max_keys)
    setting.assert_equals_oracle(attend, case, causal=causal)


@pytest.mark.kernels
@pytest.mark.parametrize("borrowed_tiles", ["gfx942", "sm_80", "sm_90"], indirect=True)
@pytest.mark.parametrize("stored", [BF16, torch.float8_e4m3fn], ids=str)
def test_every_decode_tile_equals_the_oracle(borrowed_tiles, device, stored):
    """A request's rows choose the tile. The padding's queries are NaN, and must give empty rows."""
    if device == "cuda" and borrowed_tiles.startswith("sm_"):
        pytest.skip("on a GPU these are tested natively, or with --stand-in")
    for new in (1, 2, 5):
        case = Case((new, new), (150, 70), page_size=64, absorbed=True)
        values = case.values(BF16, device)
        values = values._replace(sequences=[rows.to(stored).to(BF16) for rows in values.sequences])
        q, cache, batch, _ = case.inputs(values=values, on_device=True)
        starts = torch.arange(3, dtype=torch.int32, device=device) * new
        sizes = {"tokens": 2 * new + 1, "max_query_len": new}
        batch = fm.device_batch(starts, batch.seq_lens, batch.block_table, **sizes)
        q, cache = torch.cat([q, q[:1] * torch.nan]), replace(cache, pages=cache.pages.to(stored))
        out, lse = fm.mla(case.scale, backend="triton")(q, cache, batch)
        assert_equal_states((out[:-1], lse[:-1]), case.expected(values))
        assert not out[-1].any() and lse[-1].isneginf().all()
