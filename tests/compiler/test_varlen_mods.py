"""Mods in `varlen_attention`."""

import itertools
import math

import pytest
import torch

import funcmla as fm
from funcmla.testing import TOLERANCES
from tests.helpers import ints

QUERY_LENS, KEY_LENS, HEADS = (3, 0, 6, 2, 70), (8, 2, 4, 0, 150), 2


def packed(device, dtype=torch.float32):
    torch.manual_seed(0)
    rows = sum(QUERY_LENS), sum(KEY_LENS), sum(KEY_LENS)
    tensors = [torch.randn(count, HEADS, 64).to(device, dtype) for count in rows]
    starts = ([0, *itertools.accumulate(lengths)] for lengths in (QUERY_LENS, KEY_LENS))
    return *tensors, *ints(device, *starts)


def attend(*tensors, causal=False, **options):
    return fm.varlen_attention(*tensors, max_query_len=70, scale=0.1, causal=causal, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("looks_up", [False, True])
def test_mods_see_the_documented_indices(device, backend, causal, looks_up):
    dtype = torch.bfloat16 if backend == "hopper" else torch.float32
    q, k, v, *starts = packed(device, dtype)
    shown, bias = torch.rand(5, 150, device=device) < 0.7, torch.randn(HEADS, 150, device=device)

    def mask(request, head, q_pos, k_pos):
        return shown[request, k_pos] if looks_up else (k_pos > request) & (q_pos - k_pos < 40)

    def score(s, request, head, q_pos, k_pos):
        return s + bias[head, q_pos] + bias[1, k_pos]

    found = attend(q, k, v, *starts, causal=causal, mask_mod=mask, score_mod=score, backend=backend)
    outs, lses = [], []
    requests = zip(q.double().split(QUERY_LENS), k.split(KEY_LENS), v.split(KEY_LENS), strict=True)
    for request, (mine, keys, values) in enumerate(requests):
        end = len(keys) if causal else max(len(keys), len(mine))
        q_pos, k_pos = (torch.arange(end - len(x), end, device=device) for x in (mine, keys))
        head = torch.arange(HEADS, device=device)[:, None]
        indices = request, head, q_pos[:, None, None], k_pos
        scores = score(torch.einsum("qhd,khd->qhk", mine, keys.double()) * 0.1, *indices)
        seen = mask(*indices) & ((k_pos <= q_pos[:, None, None]) | (not causal))
        scores = scores.masked_fill(~seen, -math.inf)
        outs.append(torch.einsum("qhk,khd->qhd", scores.softmax(-1).nan_to_num(), values.double()))
        lses.append(scores.logsumexp(-1))
    tolerance = TOLERANCES[dtype]
    for mine, theirs in zip(found, (outs, lses), strict=True):
        torch.testing.assert_close(mine.double(), torch.cat(theirs), atol=tolerance, rtol=tolerance)


def test_a_compiled_function_uses_each_calls_own_mod(device):
    tensors, compiled = packed(device), torch.compile(attend, backend="eager")
    for mask in map(fm.sliding_window, (2, 5)):
        torch.testing.assert_close(
            compiled(*tensors, mask_mod=mask), attend(*tensors, mask_mod=mask)
        )


@pytest.mark.kernels
def test_what_is_refused(device):
    import triton

    @triton.jit
    def in_triton(request, head, q_pos, k_pos):
        return k_pos > 0

    tensors, slopes = packed(device), torch.ones(HEADS, device=device, requires_grad=True)
    with pytest.raises(TypeError, match="mask_mod must be a function"):
        attend(*tensors, mask_mod=8)
    with pytest.raises(ValueError, match="mask_mod"):
        attend(*tensors, mask_mod=in_triton, backend="torch")
    with pytest.raises(ValueError, match="head reaches 1"):
        attend(*tensors, score_mod=fm.alibi(slopes.detach()[:1]), backend="triton")
    with pytest.raises(ValueError, match="needs a gradient"):
        attend(*tensors, score_mod=fm.alibi(slopes), backend="triton")


@pytest.mark.kernels
def test_the_hopper_kernel_takes_flash_attentions_options():
    from funcmla.interop.flash_attn import flash_attn_varlen_func

    def prefill(q, cache, batch, weights):
        k, v = q.new_empty(900, 16, 192), q.new_empty(900, 16, 128)
        starts, slopes = q.new_empty(2, dtype=torch.int32), q.new_empty(16, dtype=torch.float32)
        options = {"window_size": (99, 9), "softcap": 30.0, "alibi_slopes": slopes}
        out = flash_attn_varlen_func(k[: len(q)], k, v, starts, starts, 500, 900, **options)
        return fm.State(out, out[..., 0].float())

    case = fm.testing.Case((500,), (900,), widths=fm.testing.MODELS["deepseek"])
    lowered = fm.jit(prefill, backend="hopper").lower(*case.inputs(dtype=torch.bfloat16))
    *_, cost = lowered.compile(target="sm_90").kernels
    assert cost.kernel == "hopper.ragged_prefill" and not cost.spills_in_loop
