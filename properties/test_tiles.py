"""The answer does not depend on the tiles, so AMD's can be tried on whatever is here."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import funcmla as fm
from funcmla.kernels import tiles
from funcmla.testing import strategies
from properties.settings import BF16, Setting


def forget_tiles():
    tiles.decode_tile.cache_clear()
    tiles.prefill_tile.cache_clear()


@pytest.fixture
def borrowed_tiles(request, monkeypatch):
    monkeypatch.setattr(tiles, "_table", lambda *_: tiles.TILES[request.param])
    forget_tiles()
    yield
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
