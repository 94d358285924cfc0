"""Rotary embedding alone, and the faults that peers shipped in it."""

import cmath
import math
import pickle

import pytest
import torch

import funcmla as fm

DEEPSEEK = {
    "model_type": "deepseek_v3", "hidden_size": 7168, "num_attention_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}  # fmt: skip


@pytest.mark.parametrize(
    ("pairing", "expected"),
    [("adjacent", [0.5403, 0.8415, 0, 0]), ("halves", [0.5403, 0, 0.8415, 0])],
)
def test_pairs_are_not_mixed_up(device, pairing, expected):
    x, position = torch.tensor([[1.0, 0, 0, 0]], device=device), torch.tensor([1], device=device)
    assert fm.Rope(4, pairing=pairing)(x, position)[0].tolist() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("factor", "weight", "scale"), [(40, 0.707, 0.11472), (40, 1.0, 0.13523), (32, 1.0, 0.13086)]
)
def test_yarn_is_in_the_scale(factor, weight, scale):
    yarn = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    yarn |= {"mscale": weight, "mscale_all_dim": weight}
    config = fm.LayerConfig.from_hf(DEEPSEEK | {"rope_scaling": yarn})
    assert config.scale == pytest.approx(scale, abs=5e-6)
    assert config.rope == fm.Rope(64, stretch=fm.Yarn(factor, 4096))


def test_float64_follows_the_formula_at_a_large_position(device):
    rope, position = fm.Rope(64, stretch=fm.Yarn(40, 4096), amplitude=1.25), 2**24 + 1
    expected = []
    for pair in range(32):
        slowed = min(max((pair - 10) / (23 - 10), 0), 1)  # DeepSeek blends pairs 10 to 23
        angle = position * 1e4 ** (-pair / 32) * (1 - slowed + slowed / 40)
        turned = (2 + 3j) * cmath.rect(1.25, angle)
        expected += [turned.real, turned.imag]
    x = torch.tensor([[2.0, 3.0] * 32], dtype=torch.float64, device=device)
    found = rope(x, torch.tensor([position], device=device))
    assert found[0].tolist() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_rounded_once(device, dtype):
    rope, positions = fm.Rope(8, pairing="halves"), torch.tensor([0, 257, 100_001], device=device)
    x = torch.randn(3, 5, 8, device=device).to(dtype)
    assert torch.equal(rope(x, positions), rope(x.float(), positions).to(dtype))


def test_frequencies_first_used_in_inference_mode_serve_gradients():
    rope, positions = fm.Rope(6, 123.0), torch.arange(3)
    with torch.inference_mode():
        rope(torch.ones(3, 6, dtype=torch.float64), positions)
    x = torch.randn(3, 2, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: rope(x, positions), x)


def test_it_is_a_value():
    for stretch in (None, [1, 2], fm.Yarn(4, 64, truncate=False)):
        rope = fm.Rope(4, 500, pairing="halves", stretch=stretch, amplitude=1.5)
        assert {rope} == {eval(repr(rope), vars(fm)), pickle.loads(pickle.dumps(rope))}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fm.Rope(5), "dim must be even.* 5"),
        (lambda: fm.Rope(4, 1), "theta must be above 1"),
        (lambda: fm.Rope(4, pairing="neox"), "'adjacent', 'halves', got 'neox'"),
        (lambda: fm.Rope(4, stretch=[1.0]), "1 divisors; give one per pair, 2"),
        (lambda: fm.Rope(4, stretch="yarn"), "stretch must be a Yarn"),
        (lambda: fm.Yarn(math.nan, 64), "factor must be positive"),
        (lambda: fm.Rope(4)(torch.ones(2, 6), torch.arange(2)), r"\[2, 6\].*dim = 4"),
        (lambda: fm.Rope(4)(torch.ones(2, 4), torch.arange(1)), "tokens = 1"),
        (lambda: fm.Rope(4)(torch.ones(4), torch.arange(4)), r"x must be \[tokens, dim\]"),
        (lambda: fm.Rope(4)(torch.ones(2, 4), torch.ones(2)), "positions has dtype"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
