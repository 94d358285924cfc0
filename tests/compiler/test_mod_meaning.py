"""A mod means the same on every backend, and what a GPU would refuse is reported on a CPU."""

import math

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

CASE = Case((3, 1), (40, 27), 2, Widths(16, 16, 16, 16), absorbed=True)


def blocks(request, head, q, k):
    k //= 4
    return k % 2 == 0


def behind(request, head, q, k):
    alias = k
    alias -= q
    return k > -9


# Each mask, and one that says the same without the doubtful operation.
MASKS = {
    "cast": (lambda r, h, q, k: (k / 8).to(int) == (q / 8).to(int), "k // 8 == q // 8"),
    "root": (lambda r, h, q, k: (q - k) ** 0.5 >= 5, "q - k >= 25"),
    "narrow": (lambda r, h, q, k: (k * 8).to(torch.int8) >= 0, "k % 32 < 16"),
    "in place": (blocks, "k % 8 < 4"),
    "alias": (behind, "q - k < 9"),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.kernels)])
def test_a_mask_means_what_it_does_in_pytorch_and_leaves_alibi_alone(kind, backend, device):
    mask, plain = MASKS[kind]
    values, alibi = CASE.values(device=device), fm.alibi(2)
    attend = fm.mla(CASE.scale, mask_mod=mask, score_mod=alibi, backend=backend)
    expected = CASE.expected(values, mask_mod=eval(f"lambda r, h, q, k: {plain}"), score_mod=alibi)
    assert_equal_states(attend(*CASE.inputs(values=values)), expected)


def test_a_cpu_warns_of_a_mod_that_a_gpu_would_refuse():
    attend = fm.mla(1.0, score_mod=lambda s, *_: s.erf())
    with pytest.warns(RuntimeWarning, match="would be refused on a GPU.*erf"):
        attend(*CASE.inputs())


@pytest.mark.parametrize("effect", [lambda: torch.rand(()), torch.zeros(()).neg_])
def test_a_side_effect_gives_a_warning(effect):
    with pytest.warns(RuntimeWarning, match="do that outside the mod"):
        fm.mla(1.0, score_mod=lambda s, *_: s + effect())(*CASE.inputs())


@pytest.mark.parametrize("expanded", [False, True])
def test_hidden_keys_reach_no_gradient(expanded):
    like = {"dtype": torch.float64}
    a = torch.ones((), requires_grad=True, **like)
    rows = torch.arange(2, **like)[None, :, None].repeat(1, 1, 2)
    inputs = fm.Cache(rows, latent_dim=1, rope_dim=1), fm.host_batch([2], [2], [[0]])
    weights = fm.Weights(*torch.ones(2, 1, 1, 1, **like)) if expanded else None
    attend = fm.attention(1.0, score_mod=lambda s, r, h, q, k: s - a * (1 + q - k).double().log())
    second = attend(torch.zeros(2, 1, 2, **like), *inputs, weights).out[1].sum()
    assert second.item() == pytest.approx(2 / 3)
    assert torch.autograd.grad(second, a)[0].item() == pytest.approx(2 / 9 * math.log(2))
