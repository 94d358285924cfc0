"""Each traced operation gives PyTorch's result, and each other one is refused by name."""

import math

import numpy as np
import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths
from funcmla.testing.random_mods import random_mask_mod

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.kernels
SIDE = 32

EXPRESSIONS = [
    "(q - k) // 3 + (q - k) % 3 + (q - k) // -4 + (q - k) % -5 + 100 // (k + 1) + 100 % (-1 - k)",
    "(q * 2**30 + k) * 2**20 % 1000003 + (q * 123456789).int() // 7 + (q - k) ** 3",
    "(q - k) / 4 // 0.75 + (q - k) % -2.5 + torch.div(q - k, 3, rounding_mode='floor')",
    "((q / 3 == k) | (q / (k + 1) >= 2)) + 2 * (q * 0.25 < k) + 4 * ((q > 3) != (k > 5))",
    "(1 << k - 4) % 97 + (bits[q] >> k - 3) % 4 + (~q & k | q ^ 5) + 2**k % 11",
    "(~(q > k) ^ (k > 9)) + torch.logical_and(q, k - 3) + torch.logical_not(k).long()",
    "((q > 3) + (k > 3)) * (q > k) + torch.maximum(q > 5, k > 5).float() + (q.new_ones(()) > 0)",
    "torch.where(q > k, q, 0.5) + s.where(q < 9, k) + s.masked_fill(k == 2, 7) + -abs(q - k)",
    "torch.min(q, k) + q.maximum(k) + (q - k).clamp(-3, 4) + s.clamp_min(0) + k.clip(max=q)",
    "s.exp() + torch.log(q + 1) + torch.exp2(s) + torch.log2(k + 2) + 0.5**k + (q + 1) ** -0.5",
    "1000 * torch.tanh(s / 1000) + (s * 50).tanh() + torch.tanh(s) + s**2 + (k + 1.0) ** -2",
    "table[q % 5, k % 7] + table[-1 - q % 5, -1] + table[1][k % 7]",
    "table[2, k % 7] + table.T[k % 7, 1] + table[1, 2]",
    "small[q] + small[k] + small[q] * 3 + (small[k] > 100) + flags[q] + flags[small[k].long() % 9]",
    "halves[q] * k + (halves[k] > 0.3) + halves[q].float() / 3 + (s * 9).to(torch.float16)",
    "(q.double() / 3 + 0.1).float() + (s * 5).long() + s.bool() + halves.type_as(s)[k]",
    "number * q + one * k + torch.tensor(0.25) * s + np.float32(2) * s",
    "torch.arange(32, device=s.device)[k] + request - head + shorts[q] + integers[k]",
    "torch.where(k > q, -math.inf, s) + torch.full_like(s, 2) + torch.zeros_like(q)",
    "2.5",
]


@triton.jit
def _evaluate(out, scores, tensors, MOD: tl.constexpr, SIDE: tl.constexpr):
    q, k, zero = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :], tl.program_id(0)
    result = MOD(tensors, tl.load(scores + q * SIDE + k), 1.0, zero + 3, zero + 5, q, k)
    tl.store(out + q * SIDE + k, result)


@triton.jit
def _bound(out, tensors, corners, BOUNDS: tl.constexpr):
    at = tl.arange(0, 256)
    q, k, zero = tl.load(corners + at), tl.load(corners + 256 + at), tl.program_id(0)
    every, some = BOUNDS(tensors, zero + 2, (zero, zero + 1), (q, q + 2), (k, k + at % 8))
    tl.store(out + at, every.to(tl.int32) + some.to(tl.int32))


def launch(kernel, tensors, **arguments):
    from funcmla.kernels.arguments import Captured
    from funcmla.kernels.runtime.launch import Launch, run

    device = arguments["out"].device
    arguments["tensors"] = tuple(Captured(x, tuple(x.shape), x.stride()) for x in tensors)
    run(Launch(kernel, (1, 1), arguments, {}), device)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_equals_pytorchs(expression, device):
    from funcmla.compiler.mods import emit, tracing
    from funcmla.kernels.generated import device_function

    torch.manual_seed(0)
    tensors = {
        "table": torch.randn(7, 5).T,
        "bits": torch.randint(-(2**62), 2**62, (SIDE,)),
        "small": torch.randint(256, (SIDE,), dtype=torch.uint8),
        "shorts": torch.randint(-999, 999, (SIDE,), dtype=torch.int16),
        "integers": torch.randint(-128, 128, (SIDE,), dtype=torch.int8),
        "flags": torch.rand(SIDE) < 0.5,
        "halves": torch.randn(SIDE).bfloat16(),
        "number": torch.tensor(1.5, dtype=torch.float64),
        "one": torch.tensor([3]),
    }
    scope = {name: tensor.to(device) for name, tensor in tensors.items()}
    mod = eval(f"lambda s, request, head, q, k: {expression}", globals() | scope)
    scores, index = torch.randn(SIDE, SIDE, device=device), torch.arange(SIDE, device=device)
    exact = mod(scores, index[3:4], index[5:6], index[:, None], index[None])
    graph, captured = tracing.trace(mod, True, scores.device)
    source = emit.source(graph, True, device == "cuda" and not torch.version.hip, False)
    function, out = device_function(source), torch.empty_like(scores)
    captured = [tensor.to(device) for tensor in captured]
    launch(_evaluate, captured, out=out, scores=scores, MOD=function, SIDE=SIDE)
    exact = torch.as_tensor(exact, device=device).float().expand_as(out)
    torch.testing.assert_close(out, exact, rtol=2e-6, atol=2e-6)


def test_bounds_are_sound_and_often_decisive(device):
    from funcmla.compiler.mods import bounds, tracing
    from funcmla.kernels.generated import device_function

    torch.manual_seed(0)
    at, decided = torch.arange(256, device=device), 0
    corners = torch.randint(200, (2, 256), device=device, dtype=torch.int32)
    q, k = corners.long()[:, :, None, None, None]
    k = k + torch.minimum(at[:8], at[:, None, None, None] % 8)
    for seed in range(count := 20 if device == "cuda" else 150):
        mask = random_mask_mod(seed, seed % 4)
        graph, captured = tracing.trace(mask, False, at.device)
        if source := bounds.source(graph, reads_tensors=True):
            out = torch.empty_like(corners[0])
            launch(_bound, captured, out=out, corners=corners, BOUNDS=device_function(source))
            shown = mask(at[2:3], at[:2, None, None], q + at[:3, None], k).expand(256, 2, 3, 8)
            assert shown[out == 2].all() and not shown[out == 0].any(), mask
            decided += int((out != 1).sum())
    assert decided > count * 256 / 2


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("torch.tan(s)", "tan"),
        ("s.erf()", "erf"),
        ("torch.nn.functional.softplus(s)", "softplus"),
        ("s - s.max()", "max with those arguments"),
        ("s - s.max(-1).values", "max"),
        ("s.cumsum(-1)", "cumsum"),
        ("s @ s", "matmul"),
        ("s + table[0, head] + table.add_(1)[0, 0]", "write to a captured"),
        ("torch.stack([s, s])[0]", "stack"),
        ("s + torch.rand_like(s)", "rand_like"),
        ("s if q > k else -s", "Python's if"),
        ("s + min(q, k)", "torch.minimum"),
        ("math.exp(s)", "math module"),
        ("s * [1.0, 2.0][head]", "Python integer"),
        ("s[..., :1]", "indexing of an argument"),
        ("s / s.shape[-1]", "shape"),
        ("s + table", r"shape \[2, 3\] without indexing"),
        ("s + table[head]", "fewer indices"),
        ("s + table[:, head]", "indexing with slice"),
        ("s + table[q > k, 0]", "indexing with torch.bool"),
        ("s + np.ones(2)", "NumPy"),
        ("np.exp(s)", "real tensor"),
        ("torch.tensor(q)", "tensor"),
        ("s + table.to_sparse()[0, head]", "sparse"),
        ("q**k", "pow"),
        ("s.to(torch.float8_e4m3fn)", "float8_e4m3fn"),
    ],
)
def test_anything_else_is_refused_by_name(expression, named, device):
    scope = {"torch": torch, "np": np, "math": math, "table": torch.ones(2, 3, device=device)}
    mod = eval(f"lambda s, request, head, q, k: {expression}", scope)
    inputs = Case((1,), (5,), 2, Widths(16, 16, 16, 16)).inputs(device=device)
    with pytest.raises(ValueError, match=f'score_mod .*{named}.*backend="torch"'):
        fm.mla(1.0, score_mod=mod, backend="triton")(*inputs)
