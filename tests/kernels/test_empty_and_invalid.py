"""What is plainly empty or invalid gets one answer, or one refusal, on every backend."""

import math
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.interop import vllm
from funcmla.testing import Case, Widths, assert_equal_states
from tests.helpers import ints

BF16 = torch.bfloat16


@pytest.mark.parametrize("shape", [(2, 3, 0), (0, 3, 4), (2, 0, 4)], ids=str)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_empty_states_merge(backend, device, shape, count):
    state = fm.State(torch.zeros(shape, device=device), torch.zeros(shape[:2], device=device))
    out, lse = fm.merge(*[state] * count, backend=backend)
    assert out.shape == shape
    torch.testing.assert_close(lse, torch.full_like(state.lse, math.log(count)))


def same_outcome(run, backend):
    try:
        expected = run("torch")
    except ValueError as error:
        with pytest.raises(ValueError) as refusal:
            run(backend)
        assert str(refusal.value) == str(error)
    else:
        assert_equal_states(run(backend), expected)


@pytest.mark.parametrize("widths", [Widths(32, 0, 0, 16), Widths(32, 16, 0, 16)], ids=str)
def test_weights_may_have_an_empty_width(backend, device, widths):
    inputs = Case((1, 5), (20, 9), 2, widths).inputs(BF16, device)
    for f in (fm.attention(1), fm.absorb(fm.attention(1)), fm.chunked(fm.attention(1), 16)):
        same_outcome(lambda name, f=f: fm.jit(f, backend=name)(*inputs), backend)


@pytest.mark.parametrize(
    ("tokens", "keys", "width", "value"),
    [(0, 4, 16, 16), (3, 0, 16, 16), (3, 4, 0, 16), (3, 4, 16, 0)],
)
def test_varlen_may_have_an_empty_axis(backend, device, tokens, keys, width, value):
    shapes = (tokens, 2, width), (keys, 2, width), (keys, 2, value)
    tensors = [torch.ones(shape, dtype=BF16, device=device) for shape in shapes]
    starts = ints(device, [0, tokens], [0, keys])
    options = {"max_query_len": 3, "scale": 1.0, "causal": True}
    same_outcome(
        lambda name: fm.varlen_attention(*tensors, *starts, **options, backend=name), backend
    )


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf])
def test_a_float8_scale_on_the_cpu_is_checked_at_each_call(backend, scale):
    q, cache, batch, _ = Case((1,), (5,), absorbed=True).inputs(BF16)
    cache = replace(cache, pages=cache.pages.to(torch.float8_e4m3fn), scale=torch.ones(()))
    cache.scale.fill_(scale)
    slot = torch.zeros(1, dtype=torch.int64)
    for call in (
        lambda: fm.mla(1, backend=backend)(q, cache, batch),
        lambda: fm.append(cache, batch, q[:, 0], donate=True, backend=backend),
        lambda: fm.gather(cache, batch, backend=backend),
        lambda: vllm.concat_and_cache_mla(
            *q[:, 0].split(512, 1), cache.pages, slot, "fp8", cache.scale
        ),
    ):
        with pytest.raises(ValueError, match="scale must be positive"):
            call()


def test_pages_that_overlap_each_other_are_not_written(backend, device):
    row = torch.zeros(576, dtype=BF16, device=device)
    cache = fm.Cache(row.expand(2, 16, 576), latent_dim=512, rope_dim=64)
    batch, new = fm.host_batch([1], [1], [[1]]), row[None] + 1
    with pytest.raises(ValueError, match="rows overlap"):
        fm.append(cache, batch, new, donate=True, backend=backend)
    assert fm.append(cache, batch, new, donate=False, backend=backend).pages.count_nonzero() == 576
    assert not row.any()


def test_new_rows_may_be_a_view_of_the_pages(backend, device):
    pages = torch.arange(1024.0, device=device).view(64, 16, 1).repeat(1, 1, 48)
    cache, rows = fm.Cache(pages, latent_dim=32, rope_dim=16), pages.flatten(0, 1)
    batch = fm.host_batch([1000], [1003], [[*range(64)]])
    fm.append(cache, batch, rows[:1000], donate=True, backend=backend)
    assert (rows[3:1003] == torch.arange(1000, device=device)[:, None]).all()
