"""The backward kernels give the oracle's gradients, about as accurately as PyTorch's own."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.core import recompute
from funcmla.testing import Case, Widths, strategies
from properties.settings import BF16, F16, F32, SETTINGS
from properties.sparse_cases import sparse_cases
from properties.test_gradients import (
    assert_equal_gradients,
    assert_gradients_equal_the_oracles,
    loss,
)
from properties.test_mods import mods

ON_GPU = torch.cuda.is_available()
# On a CPU float32 suffices, as it shows a wrong key that bfloat16's tolerance would hide.
_ON_KERNELS = [
    param
    for param in SETTINGS
    if param.values[0].backend != "torch" and (ON_GPU or param.values[0].dtype == F32)
]
on_kernels = pytest.mark.parametrize("setting", _ON_KERNELS)
# On a GPU each example may compile kernels of its own, and the interpreter is slow.
fewer = settings(max_examples=settings().max_examples // (8 if ON_GPU else 2))
few_keys = st.sampled_from([0, recompute.FEW_KEYS])


def mods_for(setting):
    """Rounding to 16 bits moves scores across a score mod's corner, where the gradient jumps."""

    def is_smooth(drawn):
        source = str(drawn.get("score_mod"))
        return not any(corner in source for corner in (".abs()", "minimum", "clamp(min"))

    return mods if setting.dtype == F32 else mods.filter(is_smooth)


@on_kernels
@given(data=st.data(), causal=st.booleans(), few=few_keys)
def test_any_nesting_has_the_oracles_gradients(setting, data, causal, few):
    case = data.draw(setting.cases(max_requests=3, **{"of_heads": [3, 16]} if ON_GPU else {}))
    f = data.draw(strategies.nestings(case)).build(fm.attention(case.scale, causal=causal))
    with patch.object(recompute, "FEW_KEYS", few):
        assert_gradients_equal_the_oracles(
            setting.compiled(f), case, setting.dtype, setting.device, causal=causal
        )


@on_kernels
@fewer
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_mods_have_the_oracles_gradients(setting, data, causal, on_device):
    case, mods = data.draw(setting.cases(max_requests=2)), data.draw(mods_for(setting))
    case = replace(case, seq_lens=(case.seq_lens[0] + 200, *case.seq_lens[1:]))
    f = fm.attention(case.scale, causal=causal, **mods)
    if not on_device:
        f = fm.chunked(f, data.draw(strategies.budgets(case, fm.Shard(), 2)))
    arguments = setting.compiled(f), case, setting.dtype, setting.device, {"on_device": on_device}
    assert_gradients_equal_the_oracles(*arguments, causal=causal, **mods)


@on_kernels
@fewer
@given(data=st.data(), causal=st.booleans(), on_device=st.booleans())
def test_a_selection_has_the_oracles_gradients(setting, data, causal, on_device):
    mods = data.draw(st.just({}) | mods_for(setting))
    sparse = data.draw(sparse_cases(setting, repeats=data.draw(st.booleans())))
    f = fm.attention(sparse.case.scale, causal=causal, **mods)
    if not on_device and data.draw(st.booleans()):
        f = fm.chunked(f, data.draw(strategies.budgets(sparse.case, fm.Shard(), 2)))

    def gradients(state_of, dtype):
        values = tree_map(lambda x: x if x is None else x.to(dtype).clone(), sparse.values)
        leaves = [x.requires_grad_() for x in tree_leaves(values) if x is not None]
        state = state_of(sparse.having(values=values))
        return torch.autograd.grad(loss(state), leaves, materialize_grads=True)

    assert_equal_gradients(
        gradients(lambda x: setting.compiled(f)(*x.inputs(on_device=on_device)), setting.dtype),
        gradients(lambda x: x.expected(causal=causal, **mods), torch.float64),
        setting.dtype,
    )


def in_pytorch(case, values):
    """Returns `out` as a model that does not use funcmla computes it."""
    (q, sequences, weights), latent, outs = values, case.widths.latent, []
    for own, rows in zip(q.split(case.query_lens), sequences, strict=True):
        content, value = (rows[:, :latent] @ matrix.mT for matrix in (weights.uk, weights.uv))
        keys = torch.cat([content, rows[:, latent:].expand(case.heads, -1, -1)], -1)
        seen = torch.ones(len(own), len(rows), device=q.device).tril(len(rows) - len(own)).bool()
        arguments = own.transpose(0, 1)[None], keys[None], value[None], seen
        outs.append(scaled_dot_product_attention(*arguments, scale=case.scale)[0].transpose(0, 1))
    return torch.cat(outs)


COMPOSITIONS = {
    "attention": lambda f: f,
    "absorb": fm.absorb,
    "chunked": partial(fm.chunked, max_keys=64),
    "chunks of absorb": lambda f: fm.chunked(fm.absorb(f), 64),
    "absorbed chunks": lambda f: fm.absorb(fm.chunked(f, 64)),
}


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("sharpness", [1, 6])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_the_error_is_at_most_twice_pytorchs(backend, device, name, sharpness, dtype):
    widths = Widths() if ON_GPU else Widths(64, 16, 32, 32)
    case = Case((60, 1), (200, 70), 16 if ON_GPU else 2, widths, page_size=64)
    values = case.values(dtype, device)
    values = values._replace(q=values.q * sharpness)
    d_out = torch.randn(61, case.heads, widths.value, generator=torch.Generator().manual_seed(0))

    def gradients(out_of, as_dtype):
        leaves = tree_map(lambda x: x.to(as_dtype).clone().requires_grad_(), values)
        given = d_out.to(device, dtype).to(as_dtype)
        q, *rows, uk, uv = torch.autograd.grad(out_of(leaves), tree_leaves(leaves), given)
        return q, torch.cat(rows), uk, uv

    f = fm.jit(COMPOSITIONS[name](fm.attention(case.scale)), backend=backend)
    ours = gradients(lambda x: f(*case.inputs(values=x)).out, dtype)
    theirs, exact = (gradients(partial(in_pytorch, case), x) for x in (dtype, torch.float64))
    ratios = [
        float((a - c).norm() / (b - c).norm()) for a, b, c in zip(ours, theirs, exact, strict=True)
    ]
    assert max(ratios) <= 2, ratios
