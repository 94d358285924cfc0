"""The backward kernels at their edges: layouts, padding, hidden keys, large scores and bits."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

import funcmla as fm
from funcmla.compiler import gradient_work
from funcmla.testing import Case, Widths
from properties.settings import BF16, F16, F32, F64
from properties.test_gradients import assert_equal_gradients, loss

ON_GPU = torch.cuda.is_available()
NARROW = BF16 if ON_GPU else F32  # Hopper's kernels take only 16 bits
WIDTHS = Widths() if ON_GPU else Widths(16, 8, 8, 8)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def starts(device, lengths):
    return torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32, device=device)


def varlen(backend, device, query_lens, key_lens, scale=0.1, **options):
    offsets = starts(device, query_lens), starts(device, key_lens)
    options = {"max_query_len": max(query_lens), "scale": scale, "causal": True} | options
    return lambda *qkv: fm.varlen_attention(*qkv, *offsets, **options, backend=backend)


def gradients(f, *tensors, of=loss):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(of(f(*leaves)), leaves)


def qkv(device, tokens, keys, heads=2, groups=2, widths=(192, 128), dtype=NARROW):
    shapes = (tokens, heads, widths[0]), (keys, groups, widths[0]), (keys, groups, widths[1])
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def assert_right(backend, device, lengths, tensors, **options):
    found = gradients(varlen(backend, device, *lengths, **options), *tensors)
    exact = gradients(
        varlen("torch", device, *lengths, **options), *map(torch.Tensor.double, tensors)
    )
    assert_equal_gradients(found, exact, tensors[0].dtype)
    return found


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "heads, groups, widths, dtype",
    [
        (2, 2, (192, 128), NARROW),
        (6, 2, (96, 64), F16),
        (8, 1, (128, 128), NARROW),
        (2, 1, (256, 256), NARROW),
        (1, 1, (7, 3), NARROW),
    ],
)
def test_ragged_requests_with_padding(backend, device, causal, heads, groups, widths, dtype):
    lengths = (129, 0, 5, 70, 1), (200, 9, 0, 65, 1)
    q, k, v = qkv(device, 205 + 3, 275 + 2, heads, groups, widths, dtype)
    q[205:], k[275:], v[275:], k[200:209], v[200:209] = [math.nan] * 5
    d_q, d_k, d_v = assert_right(backend, device, lengths, (q, k, v), causal=causal)
    unused = d_q[129:134], d_q[205:], d_k[200:209], d_k[275:], d_v[200:209], d_v[275:]
    assert not any(x.any() for x in unused)


def test_strided_inputs_and_a_gradient_for_only_some(backend, device):
    q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in qkv(device, 70, 70))
    attend, total = varlen(backend, device, [70], [70]), lambda state: state.out.sum()
    d_q, d_k, d_v = gradients(attend, q, k, v, of=total)
    exact = gradients(
        varlen("torch", device, [70], [70]), q.double(), k.double(), v.double(), of=total
    )
    assert_equal_gradients((d_q, d_k, d_v), exact, NARROW)
    assert torch.equal(gradients(lambda q: attend(q, k, v), q, of=total)[0], d_q)
    assert torch.equal(gradients(lambda v: attend(q, k, v), v, of=total)[0], d_v)


def test_documents_and_a_soft_cap(backend, device):
    lengths = (700, 1, 2300, 90) if ON_GPU else (150, 1, 140, 9)
    document = torch.arange(4).repeat_interleave(torch.tensor(lengths)).to(device)
    mods = {"mask_mod": lambda r, h, q, k: document[q] == document[k], "score_mod": fm.soft_cap(2)}
    tokens = sum(lengths)
    assert_right(backend, device, ([tokens], [tokens]), qkv(device, tokens, tokens), **mods)


@pytest.mark.parametrize("form", ["expanded", "absorbed", "selected"])
def test_keys_that_a_mask_hides_get_exactly_zero_even_if_they_hold_nan(backend, device, form):
    case = Case((40,), (160,), 2, WIDTHS, page_size=16)
    hidden = (torch.arange(160, device=device) % 7 == 3) | (torch.arange(160, device=device) < 20)
    attend = fm.attention(case.scale, mask_mod=lambda request, head, q, k: ~hidden[k])
    f = fm.jit(fm.absorb(attend) if form == "absorbed" else attend, backend=backend)
    values = case.values(NARROW, device)
    every_key = torch.arange(160, dtype=torch.int32, device=device).expand(40, -1)

    def layer(q, rows, uk, uv):
        inputs = case.inputs(
            values=values._replace(q=q, sequences=[rows], weights=fm.Weights(uk, uv))
        )
        batch = fm.select(inputs.batch, every_key) if form == "selected" else inputs.batch
        return f(*inputs._replace(batch=batch))

    rows, weights = values.sequences[0], (values.weights.uk, values.weights.uv)
    found = gradients(layer, values.q, rows.masked_fill(hidden[:, None], math.nan), *weights)
    assert all(map(torch.equal, found, gradients(layer, values.q, rows, *weights)))
    assert not found[1][hidden].any() and found[1][~hidden].any(1).all()


@pytest.mark.kernels
def test_tiles_that_documents_hide_are_not_read(backend, device):
    """Zero times NaN is NaN, so one document's NaN would reach another's gradients if they were."""
    if backend == "torch":
        pytest.skip("PyTorch scores every pair")
    document = torch.arange(384, device=device) // 128
    attend = varlen(
        backend, device, [384], [384], mask_mod=lambda r, h, q, k: document[q] == document[k]
    )
    tensors = qkv(device, 384, 384, 1, 1)
    for x in tensors:
        x[document != 1] = math.nan
    assert all(x[document == 1].isfinite().all() for x in gradients(attend, *tensors))


def test_nan_in_an_empty_rows_gradient_reaches_nothing(backend, device):
    def norms(state):
        return state.out.float().square().sum(-1).sqrt().sum()

    attend = varlen(backend, device, [8], [8], mask_mod=lambda request, head, q, k: q != 3)
    found = gradients(attend, *qkv(device, 9, 8), of=norms)
    assert all(x.isfinite().all() for x in found) and not found[0][[3, 8]].any()


def test_padding_of_a_device_batch_gets_exactly_zero(backend, device):
    case = Case((1, 3, 3), (5, 6, 6), 2, WIDTHS)
    q, cache, batch, weights = case.inputs(NARROW, device)
    lengths = starts(device, (1, 3, 3)), starts(device, (5, 6, 6)).diff()
    padded = fm.device_batch(*lengths, batch.block_table, tokens=8, max_query_len=3)
    mla = fm.mla(case.scale, backend=backend)

    def layer(batch, q, pages, uk, uv):
        return mla(q, replace(cache, pages=pages), batch, fm.Weights(uk, uv))

    others = cache.pages, weights.uk, weights.uv
    d_q, *found = gradients(partial(layer, padded), torch.cat([q, q[:1] * math.nan]), *others)
    assert not d_q[7].any()
    expected = gradients(
        partial(layer, batch), q, *others, of=lambda x: loss([torch.cat([y, y[:1] * 0]) for y in x])
    )
    assert_equal_gradients((d_q[:7], *found), expected, NARROW)


@pytest.mark.parametrize("positions, share", [((1, 3, -1, -1), 0.5), ((-1,) * 4, 0)])
def test_index_minus_one_writes_nothing(backend, device, positions, share):
    memory = torch.zeros(1 + 4, 32, dtype=NARROW, device=device)
    memory[:2] = math.nan  # the row before the cache, and slot 0
    lists = torch.tensor([positions], dtype=torch.int32, device=device)
    batch = fm.select(fm.host_batch([1], [4], [[0]]), lists)

    def attend(q, memory):
        cache = fm.Cache(memory[1:][None], latent_dim=16, rope_dim=16)
        return fm.mla(1.0, backend=backend)(q, cache, batch)

    d_q, d_memory = gradients(attend, memory.new_zeros(1, 1, 32), memory, of=lambda x: x.out.sum())
    assert not d_q.any() and not d_memory[:, 16:].any()
    assert d_memory[:, :16].tolist() == [[x] * 16 for x in (0, 0, share, 0, share)]


@pytest.mark.parametrize("power, error", [(4, 1e-5), (10, 2**-13), (25, 1)])
def test_weights_are_as_exact_as_the_lse_that_they_are_rebuilt_from(backend, device, power, error):
    """Two keys tie. The manual's limit is a relative error of |lse| × 2^-23, and a weight of 1."""
    q, k, v = (torch.zeros(n, 1, 64, dtype=NARROW, device=device) for n in (1, 2, 2))
    q[..., 0], k[..., 0] = 2.0**power, 1
    attend = varlen(backend, device, [1], [2], scale=1.0)
    d_v = gradients(attend, q, k, v, of=lambda state: state.out.sum())[2]
    assert_close(d_v, torch.full_like(d_v, 0.5), rtol=error * (backend != "torch"), atol=0)


@pytest.mark.parametrize("score", [2.0**25, -(2.0**100)])
def test_one_key_that_outweighs_the_others_gets_all_of_the_gradient(backend, device, score):
    q, k, v = (torch.zeros(n, 1, 64, dtype=NARROW, device=device) for n in (1, 2, 2))
    q[..., 0], k[0, :, 0], k[1, :, 0] = score, 1, 0.5 if score > 0 else 2
    attend = varlen(backend, device, [1], [2], scale=0.3)
    d_q, d_k, d_v = gradients(attend, q, k, v, of=lambda state: state.out.sum())
    assert d_v[:, 0, 0].tolist() == [1, 0] and not (d_q.any() or d_k.any())


@pytest.mark.parametrize("selected", [False, True])
def test_the_same_call_gives_the_same_bits(backend, device, selected, monkeypatch):
    monkeypatch.setattr(gradient_work, "MOST_SELECTED", 2**20 if ON_GPU else 2**14)
    new, length = (700, 3000) if ON_GPU else (9, 150)
    case = Case((new, 1, 2), (length,) * 3, 16 if ON_GPU else 2, WIDTHS, 64, shared_prefix=128)
    q, cache, batch, weights = case.inputs(BF16, device)
    if selected:
        batch = fm.select(batch, torch.randint(100, (len(q), 70), dtype=torch.int32).to(device))
    mla = fm.mla(case.scale, max_keys=1024 if ON_GPU else 128, backend=backend)

    def layer(q, pages, uk, uv):
        return mla(q, replace(cache, pages=pages), batch, fm.Weights(uk, uv))

    first, *others = (
        gradients(layer, q, cache.pages, weights.uk, weights.uv) for _ in range(4 if ON_GPU else 2)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
    exact = gradients(
        lambda *x: fm.attention(case.scale)(
            x[0], replace(cache, pages=x[1]), batch, fm.Weights(*x[2:])
        ),
        *(x.to(F64) for x in (q, cache.pages, weights.uk, weights.uv)),
    )
    assert_equal_gradients(first, exact, BF16)
