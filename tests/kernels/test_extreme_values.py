"""Scores, scales and junk at the edges of what a float can hold."""

import math
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, assert_equal_states
from tests.helpers import both_forms, counting_probe

BF16, FLOAT32 = torch.bfloat16, torch.finfo(torch.float32)
FORMS = pytest.mark.parametrize("expanded", [False, True], ids=["absorbed", "expanded"])


@FORMS
@pytest.mark.parametrize("shift", [FLOAT32.min, -1e30, 1e30, FLOAT32.max])
def test_a_huge_shift_of_every_score_changes_no_output(backend, device, expanded, shift):
    attend = fm.attention(1, score_mod=lambda s, *_: s + shift)
    out, lse = fm.jit(attend, backend=backend)(*counting_probe(1, 3, device, expanded))
    assert (out == 1).all()
    torch.testing.assert_close(lse, torch.full_like(lse, shift))


@FORMS
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_rows_of_small_and_of_large_scores_share_a_tile(backend, device, expanded, dtype):
    # The scores are exact in float32. With a shift of 300 they grow from small to large.
    # Decode merges a request's splits by their LSEs, which float32 must then hold closely too.
    large = [1e5, -1e6, 2**24 - 200] if expanded else [1000, -2000, 3000]
    shifts = torch.tensor([0, 300, -400, *large, 0], device=device)

    def rising(score, request, head, q_pos, k_pos):
        return (k_pos // 3 + k_pos % 2).float()

    def shifted(score, request, head, q_pos, k_pos):
        return rising(score, request, head, q_pos, k_pos) + shifts[(head + q_pos) % 7]

    case = both_forms(Case((20, 1), (400, 290), heads=4, page_size=64))[expanded]
    values = case.values(dtype, device)
    attend = fm.jit(fm.attention(case.scale, score_mod=shifted), backend=backend)
    out, lse = attend(*case.inputs(values=values))
    exact = case.expected(values, score_mod=rising)
    assert_equal_states(fm.State(out, exact[1].float()), exact)
    torch.testing.assert_close(lse, case.expected(values, score_mod=shifted)[1].float())


@FORMS
@pytest.mark.parametrize(
    ("dtype", "size"), [(BF16, 133_120), (BF16, 2.0**55), (BF16, 16), (torch.float16, 16)], ids=str
)
@pytest.mark.parametrize("sign", [1, -1])
def test_one_key_gives_its_value_whatever_its_score(backend, device, expanded, dtype, size, sign):
    q, cache, batch, weights = counting_probe(1, 1, device, expanded, dtype)
    cache.pages[0, 0] = size
    for scale in (0.7, 1.0, 576**-0.5):
        attend = fm.jit(fm.attention(scale), backend=backend)
        out, lse = attend(q + sign * size, cache, batch, weights)
        assert (out == size).all()
        torch.testing.assert_close(lse, torch.full_like(lse, sign * q.shape[2] * size**2 * scale))


def test_one_float8_key_gives_its_value_whatever_its_score(backend, device):
    q, cache, batch, _ = counting_probe(1, 1, device)
    pages = torch.full_like(cache.pages, 16).to(torch.float8_e4m3fn)
    cache = fm.Cache(pages, latent_dim=512, rope_dim=64, scale=64.0)
    for size in (16, 133_120, -133_120):
        assert (fm.mla(0.7, backend=backend)(q + size, cache, batch).out == 1024).all()


@FORMS
@pytest.mark.parametrize("scale", [1e-60, 1e-40, 3e38])
def test_any_scale_weighs_equal_scores_equally(backend, device, expanded, scale):
    out, lse = fm.jit(fm.attention(scale), backend=backend)(*counting_probe(2, 3, device, expanded))
    assert out[:, 0, 0].tolist() == [0.5, 1]
    assert lse[:, 0].tolist() == pytest.approx([math.log(2), math.log(3)])


@FORMS
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_keys_that_a_window_has_left_behind_are_not_used(backend, device, expanded, junk):
    q, cache, batch, weights = counting_probe(1, 24, device, expanded)
    cache.pages[0, :16] = junk
    attend = fm.jit(fm.attention(1, mask_mod=fm.sliding_window(8)), backend=backend)
    out, lse = attend(q, cache, batch, weights)
    assert (out == 19.5).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)))


@pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
@pytest.mark.parametrize("float8", [False, True], ids=["bfloat16", "float8"])
def test_junk_behind_a_window_is_unused_under_any_transform(backend, device, on_device, float8):
    window, lengths = 37, ((1, 3, 70), (200, 130, 150))
    for case in both_forms(Case(*lengths, heads=4, page_size=64)):
        values = case.values(BF16, device)
        values = values._replace(
            sequences=[rows.to(torch.float8_e4m3fn).to(BF16) for rows in values.sequences]
        )
        expected = case.expected(values, mask_mod=fm.sliding_window(window))
        for rows, new in zip(values.sequences, case.query_lens, strict=True):
            rows[: len(rows) - new - window + 1] = math.nan
        q, cache, batch, weights = case.inputs(values=values, on_device=on_device)
        if float8:
            cache = replace(cache, pages=cache.pages.to(torch.float8_e4m3fn), scale=1.0)
        attend = fm.attention(case.scale, mask_mod=fm.sliding_window(window))
        for f in [attend] if on_device else [attend, fm.chunked(attend, 128)]:
            assert_equal_states(fm.jit(f, backend=backend)(q, cache, batch, weights), expected)


def test_junk_behind_a_window_reaches_no_gradient(device):
    q, cache, batch, weights = counting_probe(2, 24, device, True, torch.float64)
    cache.pages[0, :15] = math.nan
    leaves = [x.requires_grad_() for x in (q, cache.pages, weights.uk, weights.uv)]
    out, _ = fm.mla(1, mask_mod=fm.sliding_window(8))(q, cache, batch, weights)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), leaves))
