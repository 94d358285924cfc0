"""The portable kernels widen every float8 exactly, and lose nothing by working in float16."""

import pytest
import torch

import funcmla as fm
from funcmla.testing import assert_equal_states, oracle

pytestmark = pytest.mark.kernels
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
formats = pytest.mark.parametrize("stored", [FN, FNUZ], ids=str)


def attend(q, rows, scale=1.0, selected=False):
    """Each token is a request, whose keys are its own page of `rows`."""
    count, length, width = rows.shape
    cache = fm.Cache(rows, latent_dim=width - 16, rope_dim=16)
    batch = fm.host_batch([1] * count, [length] * count, torch.arange(count)[:, None])
    if selected:
        every = torch.arange(length, dtype=torch.int32, device=q.device)
        batch = fm.select(batch, every.repeat(count, 1))
    return fm.mla(scale, backend="triton")(q, cache, batch)


def one_key_for_each_code(stored, device, dtype=torch.bfloat16):
    """Each request's key has a code in an even column, in an odd one, or in the rope."""
    # The interpreter takes each request in turn, so it gets only the edge cases.
    edges = [0, 1, 7, 8, 0x55, 0x7E, 0x7F, 0x80, 0x81, 0xFE, 0xFF]
    wanted = torch.tensor(edges if device == "cpu" else range(256), device=device)
    codes = torch.zeros(3, len(wanted), 1, 48, dtype=torch.uint8, device=device)
    for kind, column in enumerate((4, 7, 33)):
        codes[kind, :, 0, column] = wanted
    rows = codes.flatten(0, 1).view(stored)
    return torch.ones(len(rows), 1, 48, dtype=dtype, device=device), rows


def assert_exact(q, rows, **options):
    (out, lse), values = attend(q, rows, **options), rows.float()
    score = values.sum(-1)
    torch.testing.assert_close(lse, score, rtol=1e-6, atol=1e-6, equal_nan=True)
    expected = torch.where(score.isnan()[..., None], torch.nan, values[..., :32])
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("selected", [False, True], ids=["dense", "sparse"])
def test_each_code_is_its_value_and_nan_stays_nan(device, stored, selected):
    assert_exact(*one_key_for_each_code(stored, device), selected=selected)


@formats
def test_the_form_for_matrix_units_without_subnormals(device, stored, monkeypatch):
    from funcmla.kernels.portable import tiling

    monkeypatch.setattr(tiling, "_widening", lambda *_: tiling.WITHOUT_SUBNORMALS.value)
    assert_exact(*one_key_for_each_code(stored, device, torch.float16))


def test_rows_at_odd_addresses_are_read_a_byte_at_a_time(device):
    q, rows = one_key_for_each_code(FN, device)
    shifted = torch.nn.functional.pad(rows.view(torch.uint8), (1, 0)).view(FN)[..., 1:]
    assert_exact(q, shifted)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_queries_may_be_far_outside_float16(device, size):
    torch.manual_seed(0)
    q, rows = torch.randn(2, 3, 48, device=device).bfloat16(), torch.randn(2, 70, 48).to(FN)
    exact = oracle(q, list(rows.to(device).double()), [1, 1], scale=0.2, latent_dim=32)
    assert_equal_states(attend(q * size, rows.to(device), 0.2 / size), exact)


def test_weights_too_small_for_float16_still_add_up(device):
    """Some keys have nearly all the weight, and the others, at e^-19 each, have all the value."""
    rows = torch.zeros(1, 512, 48, device=device)
    rows[0, :, 0], rows[0, ::16, 0], rows[0, ::16, 32] = 448, 0, 1
    q = torch.zeros(1, 1, 48, dtype=torch.bfloat16, device=device)
    q[..., 32] = 19
    exact, _ = oracle(q, list(rows.double()), [1], scale=1.0, latent_dim=32)
    torch.testing.assert_close(attend(q, rows.to(FN)).out.double(), exact, rtol=1e-2, atol=0)
