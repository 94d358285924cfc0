"""What the portable kernels' main loops are made of, for GPUs that cannot be timed here."""

from functools import cache

import pytest
import torch

import funcmla as fm
from funcmla.kernels.targets import TARGETS

pytestmark = pytest.mark.kernels
BF16, FN, FNUZ = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def built(name, *calls):
    """Returns, for each call's attention kernel, its launch, its cost and its loop."""
    from funcmla.kernels.runtime.costs import cost_and_loop
    from funcmla.kernels.runtime.offline import build

    steps = [step for call in calls for step in call._for_target(TARGETS[name]).steps]
    launches = [x for step in steps for x in step.launches if "KEYS" in x.arguments]
    assert len(launches) == len(calls)
    measured = build(launches, TARGETS[name], cost_and_loop)
    return [(launch, *found) for launch, found in zip(launches, measured, strict=True)]


def decode(heads, stored=BF16, page_size=64):
    cache = fm.Cache(meta(4, page_size, 576, dtype=stored), latent_dim=512, rope_dim=64)
    batch = fm.host_batch([1], [1], [[0]])
    return fm.mla(0.1, backend="triton").lower(meta(1, heads, 576), cache, batch)


def prefill():
    cache = fm.Cache(meta(4, 64, 576), latent_dim=512, rope_dim=64)
    batch, weights = fm.host_batch([64], [64], [[0]]), fm.Weights.from_kv_b(meta(512, 512), 2, 128)
    attend = fm.jit(fm.attention(0.1), backend="triton")
    return attend.lower(meta(64, 2, 192), cache, batch, weights)


@cache
def in_each_format(name, heads):
    return built(name, *(decode(heads, stored) for stored in (BF16, FN, FNUZ)))


def pairs_of_a_tile(launch):
    return launch.arguments["ROWS"] * launch.arguments["KEYS"]


on_cdna = pytest.mark.parametrize(
    ("name", "heads"),
    [("gfx942", 16), ("gfx950", 16), thorough("gfx942", 32), thorough("gfx950", 32)],
)


@on_cdna
def test_amd_waves_share_the_products_and_two_fit_a_simd(name, heads):
    # Pairs of rope columns are padded to twice their number, to give each wave sixteen.
    for (launch, cost, loop), padding in zip(in_each_format(name, heads), (0, 64, 64), strict=True):
        # v_mfma_f32_16x16x32_f16 makes 16 × 16 sums of 32 products.
        depths = [int(op.split("_")[3].split("x")[2]) for op in loop if op.startswith("v_mfma")]
        done = launch.options["num_warps"] * 16 * 16 * sum(depths)
        assert done == pairs_of_a_tile(launch) * (576 + 512 + padding)
        assert cost.registers <= 256 and 2 * cost.shared_bytes <= TARGETS[name].shared_bytes


@on_cdna
def test_amd_float8_takes_at_most_half_as_many_instructions_again(name, heads):
    kernels = in_each_format(name, heads)
    plain, *float8 = (len(loop) / launch.arguments["KEYS"] for launch, _, loop in kernels)
    assert 10 < plain < 1.4 * heads and max(float8) <= 1.5 * plain


@pytest.mark.parametrize("name", [thorough("gfx90a"), thorough("gfx942"), "gfx950", "gfx1100"])
def test_no_amd_loop_spills(name):
    wider = in_each_format(name, 32) if name != "gfx1100" else []
    others = built(name, decode(32, page_size=1), prefill())
    for _, cost, loop in (*in_each_format(name, 16), *wider, *others):
        assert loop and cost.spills_in_loop == 0, cost


@pytest.mark.parametrize(
    ("name", "heads"),
    [("sm_89", 32), thorough("sm_89", 16), thorough("sm_80", 64), thorough("sm_120", 32)],
)
def test_nvidia_warps_share_the_products_and_load_ahead(name, heads):
    """Both rest on how Triton reads the kernel, which a new release may change."""
    for launch, cost, loop in built(name, decode(heads), decode(heads, FN)):
        products = sum(op.startswith("HMMA") for op in loop)
        done = launch.options["num_warps"] * 16 * 8 * 16 * products
        assert done == pairs_of_a_tile(launch) * (576 + 512)
        assert any(op.startswith("LDGSTS") for op in loop)
        assert cost.shared_bytes <= TARGETS[name].shared_bytes


def test_hoppers_products_read_the_queries_from_shared_memory():
    for _, cost, loop in built("sm_90", decode(64), decode(64, FN)):
        assert sum(op.startswith("HGMMA") for op in loop) == 44
        assert sum(op.startswith("LDSM") for op in loop) <= 4  # the weights' alone
        assert any(op.startswith("LDGSTS") for op in loop) and cost.spills_in_loop == 0
