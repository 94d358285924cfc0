"""Kernels under autograd: what stays in PyTorch, what may change before `backward`, and `lower`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcmla as fm
from funcmla.compiler.mods import emit
from funcmla.compiler.mods.slope import slope_of
from funcmla.compiler.mods.tracing import trace
from funcmla.testing import Case, Widths
from properties.test_gradients import assert_equal_gradients, loss
from tests.kernels.test_backward import gradients, qkv, varlen

pytestmark = pytest.mark.kernels
F32 = torch.float32
CASE = Case((3, 1), (9, 5), 2, Widths(16, 16, 16, 16), page_size=4)
FORMS = {"expanded": lambda f: f, "absorbed": fm.absorb, "selected": lambda f: f}
every_form = pytest.mark.parametrize("form", FORMS)


def layer_and_inputs(form, backend, device, on_device=False, **mods):
    q, cache, batch, weights = CASE.inputs(F32, device, on_device=on_device)
    if form == "selected":
        batch = fm.select(batch, torch.tensor([[4, 0, -1]] * 4, dtype=torch.int32, device=device))
    f = fm.jit(FORMS[form](fm.attention(CASE.scale, **mods)), backend=backend)

    def layer(q, pages, uk, uv):
        return f(q, replace(cache, pages=pages), batch, fm.Weights(uk, uv))

    layer.batch = batch
    return layer, (q, cache.pages.nan_to_num(), weights.uk, weights.uv)


@every_form
def test_second_derivatives_and_batched_gradients(form, device):
    def derivatives(backend):
        layer, inputs = layer_and_inputs(form, backend, device, score_mod=fm.soft_cap(2))
        leaves = [x.clone().requires_grad_() for x in inputs]
        first = torch.autograd.grad(loss(layer(*leaves)), leaves, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), leaves)
        lse = layer(*leaves).lse.flatten()
        rows = torch.eye(len(lse), device=device)
        return *second, *torch.autograd.grad(lse, leaves[0], rows, is_grads_batched=True)

    assert_equal_gradients(derivatives("triton"), derivatives("torch"), F32)


@every_form
def test_what_changes_before_the_backward_pass_does_not_change_it(form, device):
    def run(disturbed):
        shown, size = torch.arange(9, device=device) != 2, 7
        layer, inputs = layer_and_inputs(
            form, "triton", device, True, mask_mod=lambda r, h, q, k: shown[k] & (q - k < size)
        )
        leaves = [x.clone().requires_grad_() for x in inputs]
        out, lse = layer(leaves[0], pages := leaves[1].clone(), *leaves[2:])
        total = out.mul_(2).sum() + lse.add_(1).sum()
        if disturbed:
            size = 1
            for x in shown, pages.detach(), layer.batch.seq_lens, layer.batch.block_table:
                x.zero_()
        return torch.autograd.grad(total, leaves)

    assert all(map(torch.equal, run(True), run(False)))


def test_activation_checkpointing_and_autocast(device):
    layer, inputs = layer_and_inputs("expanded", "triton", device)
    with torch.autocast(device):
        found = gradients(partial(checkpoint, layer, use_reentrant=False), *inputs)
    assert_equal_gradients(found, gradients(layer, *inputs), torch.bfloat16)


def test_sinks_and_a_float8_scale(device):
    def run(backend):
        q, cache, batch, weights = CASE.inputs(F32, device)
        pages = cache.pages.nan_to_num().to(torch.float8_e4m3fn)

        def layer(q, scale, sinks):
            stored = replace(cache, pages=pages, scale=scale)
            state = fm.mla(CASE.scale, backend=backend)(q, stored, batch, weights)
            return fm.with_sinks(state, sinks, backend=backend)

        return gradients(layer, q, q.new_tensor(0.7), q.new_tensor([0.5, -1]))

    assert_equal_gradients(run("triton"), run("torch"), F32)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_varlen_attention_is_differentiated_inside_a_whole_graph(backend, device):
    attend, tensors = (
        varlen(backend, device, [5, 2], [5, 4]),
        qkv(device, 7, 9, dtype=torch.float16),
    )
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, gradients(compiled, *tensors), gradients(attend, *tensors)))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, s: s.clamp(-0.5, 0.5))
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    "mods",
    [
        {"score_mod": lambda s, *_: StraightThrough.apply(s)},
        {"score_mod": lambda s, *_: s - torch.no_grad()(torch.tanh)(s)},
        {"mask_mod": torch.no_grad()(lambda request, head, q, k: q - k < 3)},
    ],
)
def test_a_mod_that_changes_the_grad_mode_stays_in_pytorch(mods, device, monkeypatch):
    from funcmla.compiler import backends

    def of(backend):
        layer, inputs = layer_and_inputs("expanded", backend, device, **mods)
        attend = varlen(backend, device, [7], [9], **mods)
        return *gradients(layer, *inputs), *gradients(attend, *tensors)

    tensors = qkv(device, 7, 9, dtype=F32)
    with pytest.raises(ValueError, match="changes the grad mode"):
        of("triton")
    if device == "cpu":
        kernels = backends._kernels("auto", backends.INTERPRETER, torch.device(device))
        monkeypatch.setattr(backends, "_for_device", lambda *_: kernels)
    assert_equal_gradients(of("auto"), of("torch"), F32)


def test_a_mask_in_triton_has_first_derivatives_only(device):
    import triton

    @triton.jit
    def near(request, head, q_pos, k_pos):
        return q_pos - k_pos < 3

    tensors = qkv(device, 7, 9, dtype=F32)
    attend = varlen("triton", device, [7], [9], mask_mod=near)
    window = varlen("torch", device, [7], [9], mask_mod=fm.sliding_window(3))
    assert_equal_gradients(gradients(attend, *tensors), gradients(window, *tensors), F32)
    state = attend(tensors[0].requires_grad_(), *tensors[1:])
    with pytest.raises(ValueError, match="write the mask in PyTorch"):
        torch.autograd.grad(loss(state), tensors[0], create_graph=True)


SCORE_MODS = """
    s.exp(); s.exp2(); (s * s + 1).log(); (s * s + 1).log2(); (s * s).log1p(); (s + 200).sqrt()
    (s + 200).rsqrt(); s.sin(); s.cos(); s.tanh(); s.sigmoid(); (s * 29.4).sigmoid(); s.abs()
    s.relu(); -s; s**3; s.clamp(-1, 0); s.maximum(s * 0); s.minimum(s * s); 1 / (s * s + 1); s / 3
    2**s; s % 0.7; (s * s + 1) ** 0.3; (s * 0 + 3) % (s * s + 1.7); s * s.detach()
    s.add(s * s, alpha=3); torch.where(s > 0, s * 2, 1.0); s.double().sin().float(); s * s.long()
    s * 0 + q; (q - k) * 1.0; s.clamp_min(0); s.clamp(min=s * s); s.clamp(q * 0 - 1.0, q * 0.0)
"""


@pytest.mark.parametrize(
    "text", [x.strip() for x in SCORE_MODS.strip().replace("\n", ";").split(";")]
)
def test_a_score_mods_slope_is_pytorchs(text, device):
    from properties.test_mod_arithmetic import SIDE, _evaluate, launch

    mod = eval(f"lambda s, request, head, q, k: {text}")
    scores = torch.linspace(-3, 3, SIDE * SIDE).view(SIDE, SIDE)
    scores[0, :4] = torch.tensor([0, -1, 1, -100])
    source = emit.source(slope_of(trace(mod, True, scores.device).result), True, False, False)
    source = source.rstrip() + ",\n"
    (found,) = launch(_evaluate, source, [F32], (), device, scores=scores.to(device))
    index = torch.arange(SIDE)
    result = mod(s := scores.clone().requires_grad_(), None, None, index[:, None], index)
    assert_close(found, torch.autograd.grad((result + s * 0).sum(), s)[0], atol=1e-5, rtol=1e-5)


def on_meta(new, length, heads=16):
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta", requires_grad=True)
    table = torch.empty(1, length // 64, dtype=torch.int32, device="meta")
    cache = fm.Cache(empty(length // 64, 64, 576), latent_dim=512, rope_dim=64)
    weights = fm.Weights(empty(heads, 128, 512), empty(heads, 128, 512))
    return empty(new, heads, 192), cache, fm.host_batch([new], [length], table), weights


def test_lower_shows_the_backward_pass_and_max_keys_bounds_it():
    def lowered(length, max_keys):
        return fm.mla(0.1, max_keys=max_keys, backend="hopper").lower(*on_meta(8192, length, 128))

    short, long, whole = lowered(32768, 8192), lowered(65536, 8192), lowered(65536, 65536)
    assert [step.backend for step in long.steps if step.name == "backward"] == ["hopper"] * 8
    # A key adds its row's copy, and its gradient in float32 and as it is returned.
    assert long.workspace_bytes - short.workspace_bytes <= 32768 * 576 * (2 + 4 + 2) * 1.01
    assert whole.workspace_bytes > 2 * long.workspace_bytes


@pytest.mark.parametrize(
    "reason, score_mod",
    [
        ("captures a tensor that needs a gradient", fm.alibi(torch.ones(16, requires_grad=True))),
        ("uses erf", lambda s, *_: s.erf()),
    ],
)
def test_lower_says_why_a_gradient_stays_in_pytorch(reason, score_mod):
    from funcmla.compiler.recorder import lower
    from funcmla.core.call import checked_call
    from funcmla.kernels.targets import TARGETS

    call = checked_call(*on_meta(256, 256))
    lowered = lower(fm.mla(0.1, score_mod=score_mod), call, TARGETS["sm_90"])
    (step,) = (step for step in lowered.steps if step.name == "attend")
    assert step.backend == "torch" and reason in str(step)
    with pytest.raises(ValueError, match=reason):
        fm.mla(0.1, score_mod=score_mod, backend="hopper").lower(*on_meta(256, 256))


@pytest.mark.gpu
def test_lower_predicts_the_peak_of_both_passes():
    case = Case((2048,), (20480,), page_size=64)
    q, cache, batch, weights = case.inputs(torch.bfloat16, "cuda")
    leaves = [x.detach().requires_grad_() for x in (q, cache.pages, weights.uk, weights.uv)]
    arguments = leaves[0], replace(cache, pages=leaves[1]), batch, fm.Weights(*leaves[2:])
    mla = fm.mla(case.scale, max_keys=4096)
    for _ in range(2):  # the first run allocates cuBLAS's standing workspace
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = mla(*arguments).out
        torch.autograd.grad(out, leaves, torch.ones_like(out))
        peak = torch.cuda.max_memory_allocated() - before
        del out
    assert peak == pytest.approx(mla.lower(*arguments).workspace_bytes, rel=0.05)
