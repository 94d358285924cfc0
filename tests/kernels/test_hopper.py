"""The Hopper kernels' own paths: small pages, float8, and cores that take many pieces of work."""

import random
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

pytestmark = pytest.mark.hopper
BF16, F16, FLOAT8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
DEEPSEEK = Widths()


def attend(scale, *arguments):
    f = fm.jit(fm.attention(scale), backend="hopper")
    assert any(name.startswith("hopper.") for name in f.lower(*arguments).kernels)
    return f(*arguments)


def ragged(count, most_new, longest):
    rng = random.Random(count)
    new = [rng.randint(0, most_new) for _ in range(count)]
    return tuple(new), tuple(n + rng.randint(0, longest) * rng.randint(0, 1) for n in new)


BATCHES = {
    "one long request": ((2,), (9001,)),
    "a few": ((1, 0, 4, 3), (700, 5, 4, 2100)),
    "many to a core": ragged(700, 2, 200),
}


def in_float8(case, values, scale):
    """The arguments over a float8 cache, and the values that it stores."""
    stored = [(rows / scale).to(FLOAT8) for rows in values.sequences]
    widened = values._replace(sequences=[rows.to(values.q.dtype) for rows in stored])
    q, cache, batch, _ = case.inputs(values=widened, on_device=True)
    cache = replace(cache, pages=cache.pages.to(FLOAT8), scale=scale)
    return (q, cache, batch), values._replace(sequences=[rows.double() * scale for rows in stored])


@pytest.mark.parametrize("page_size", [1, 24, 16, 64])
def test_decode_over_any_page_size(page_size):
    for lengths in BATCHES.values():
        for heads in (5, 128):
            case = Case(*lengths, heads, DEEPSEEK, page_size, absorbed=True)
            values = case.values(BF16, "cuda")
            state = attend(case.scale, *case.inputs(values=values, on_device=True))
            assert_equal_states(state, case.expected(values))


def test_decode_takes_queries_with_heads_outermost_and_padded_rows():
    case = Case(*BATCHES["a few"], 96, DEEPSEEK, 64, absorbed=True)
    values = case.values(BF16, "cuda")
    q, cache, batch, _ = case.inputs(values=values)
    padded = torch.nn.functional.pad(cache.pages, (0, 64), value=torch.nan)[..., :576]
    q = q.transpose(0, 1).contiguous().transpose(0, 1)
    state = attend(case.scale, q, replace(cache, pages=padded), batch)
    assert_equal_states(state, case.expected(values))


@pytest.mark.parametrize(
    "dtype, widths, page_size",
    [
        (BF16, DEEPSEEK, 64),
        (BF16, DEEPSEEK, 1),
        (F16, Widths(256, 32), 48),
        (F16, Widths(512, 0), 64),
    ],
    ids=str,
)
def test_float8_decode_rounds_no_query(dtype, widths, page_size):
    for lengths in BATCHES.values():
        for heads in (5, 128):
            case = Case(*lengths, heads, widths, page_size, absorbed=True)
            arguments, stored = in_float8(case, case.values(dtype, "cuda"), 0.25)
            assert_equal_states(attend(case.scale, *arguments), case.expected(stored))


@pytest.mark.parametrize("slope", [-0.05, 0.01, 0.05])
def test_float8_decode_follows_scores_that_keep_rising_or_falling(slope):
    case = Case((1,) * 140, (640,) * 140, 16, DEEPSEEK, 64, absorbed=True)
    values = case.values(BF16, "cuda")
    values.q[..., 512:520] = 0.125 / case.scale
    for rows in values.sequences:
        rows[:, 512:520] = (torch.arange(640, device="cuda") * slope)[:, None]
    arguments, stored = in_float8(case, values, 0.25)
    assert_equal_states(attend(case.scale, *arguments), case.expected(stored))


def test_float8_decode_keeps_heads_apart_whatever_their_size():
    case = Case((1, 1), (300, 70), 16, DEEPSEEK, 64, absorbed=True)
    values = case.values(BF16, "cuda")
    (q, cache, batch), stored = in_float8(case, values, 0.25)
    exact = case.expected(stored)
    # Queries beyond float16's range, either way, give the same scores with a scale to match.
    for power in (2.0**-40, 2.0**40):
        assert_equal_states(attend(case.scale / power, q * power, cache, batch), exact)
    q = q.clone()
    q[:, 0], q[:, 1], q[:, 2] = torch.nan, torch.inf, 1e30
    state = attend(case.scale, q, cache, batch)
    assert state.out[:, 0].isnan().all()
    assert_equal_states([part[:, 3:] for part in state], [part[:, 3:] for part in exact])


@pytest.mark.parametrize("widths", [DEEPSEEK, Widths(512, 64, 192, 256)], ids=str)
def test_prefill_with_many_blocks_to_a_core_and_some_idle(widths):
    case = Case(*ragged(90, 400, 600), 8, widths, 64)
    values = case.values(BF16, "cuda")
    for max_keys in (2048, 2**20):
        f = fm.jit(fm.chunked(fm.attention(case.scale), max_keys), backend="hopper")
        assert_equal_states(f(*case.inputs(values=values)), case.expected(values))
