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


@pytest.mark.parametrize("page_size", [1, 64])
def test_decode_takes_queries_with_heads_outermost_and_padded_rows(page_size):
    for lengths in BATCHES.values():
        case = Case(*lengths, 20, DEEPSEEK, page_size, absorbed=True)
        values = case.values(BF16, "cuda")
        q, cache, batch, _ = case.inputs(values=values)
        padded = torch.nn.functional.pad(cache.pages, (0, 64), value=torch.nan)[..., :576]
        q = q.transpose(0, 1).contiguous().transpose(0, 1)
        state = attend(case.scale, q, replace(cache, pages=padded), batch)
        assert_equal_states(state, case.expected(values))


@pytest.mark.parametrize(
    "stored, exponent", [(BF16, -100), (BF16, 100), (FLOAT8, -30), (FLOAT8, 30)]
)
def test_partial_results_keep_values_beyond_float16s_range(stored, exponent):
    power = 2.0**exponent
    for lengths in [((1,), (9001,)), ((1,) * 9, (2000,) * 9), ((1,) * 60, (2000,) * 60)]:
        case = Case(*lengths, 64, DEEPSEEK, 64, absorbed=True)
        (q, cache, batch), values = in_float8(case, case.values(BF16, "cuda"), 1.0)
        cache = replace(cache, scale=power)
        if stored == BF16:
            cache = replace(cache, pages=cache.pages.to(BF16) * power, scale=None)
        out, lse = attend(case.scale, q / power, cache, batch)
        assert_equal_states((out / power, lse), case.expected(values))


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


@pytest.mark.parametrize(
    "page_size, products, mods",
    [
        (16, None, {}),
        (64, "float8", {}),
        (3, "float8", {}),
        (64, None, {"mask_mod": fm.sliding_window(333), "score_mod": fm.soft_cap(5)}),
    ],
    ids=["pages of 16", "products", "products on pages of 3", "mods"],
)
def test_every_float8_tile_is_right_and_only_the_first_call_compiles(page_size, products, mods):
    from funcmla.kernels.runtime import launch

    tiles, loaded = set(), set()
    for new, requests in [(1, 3), (2, 90), (7, 1), (7, 90)]:
        case = Case((new,) * requests, (2000,) * requests, 13, DEEPSEEK, page_size, absorbed=True)
        values = case.values(BF16, "cuda")
        values = values._replace(q=values.q.to(FLOAT8).to(BF16))
        arguments, stored = in_float8(case, values, 0.25)
        f = fm.jit(fm.attention(case.scale, **mods), backend="hopper", products=products)
        assert_equal_states(f(*arguments), case.expected(stored, **mods))
        (step,) = f.lower(*arguments).steps
        tiles |= {x.arguments["ROWS"] for x in step.launches if x.name == "hopper.float8_decode"}
        loaded.add(len(launch._loaded))
    assert tiles == {16, 32, 64} and len(loaded) == 1


def test_float8_products_err_as_rounding_the_queries_does():
    case = Case((1,) * 40, (3000,) * 40, 64, DEEPSEEK, 64, absorbed=True)
    arguments, stored = in_float8(case, case.values(BF16, "cuda"), 0.25)
    exact, _ = case.expected(stored)
    rounded, _ = case.expected(stored._replace(q=stored.q.to(FLOAT8).to(BF16)))
    found = fm.mla(case.scale, backend="hopper", products="float8")(*arguments).out
    assert 0.8 < (found - exact).norm() / (rounded - exact).norm() < 1.1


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
