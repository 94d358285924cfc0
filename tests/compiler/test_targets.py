"""Every kernel, compiled for every target with no such GPU present."""

import re

import pytest
import torch

import funcmla as fm
from funcmla.kernels.targets import TARGETS, Target
from funcmla.testing import MODELS

pytestmark = pytest.mark.kernels
MUST_NOT_SPILL = ("gfx90a", "gfx942", "gfx950", "gfx1100", "sm_80", "sm_90")


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mixed_batch(heads=16, stored=torch.bfloat16, widths=MODELS["deepseek"], dtype=torch.bfloat16):
    latent, rope, nope, value = widths
    return (
        meta(1025, heads, nope + rope, dtype=dtype),
        fm.Cache(meta(64, 64, latent + rope, dtype=stored), latent_dim=latent, rope_dim=rope),
        fm.host_batch([1, 1024], [2000, 2000], torch.arange(64).view(2, 32)),
        fm.Weights.from_kv_b(meta(heads * (nope + value), latent, dtype=dtype), heads, nope),
    )


def launches_of_a_step(target, heads=16):
    """Both appends, decode, gather, prefill and merge, in bfloat16 and the target's own float8."""
    from funcmla.compiler import kernel_arguments
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.core.call import checked_call
    from funcmla.core.norm_rope import Constants, Projected
    from funcmla.kernels.portable import slots

    found = {}

    def keep(launch):
        found[launch.variant] = launch.without_tensors()

    float8 = torch.float8_e4m3fnuz if target.name == "gfx942" else torch.float8_e4m3fn
    attend, ops = fm.attention(0.1), KernelPrimitives("triton", target, keep)
    for stored in (torch.bfloat16, float8):
        call = checked_call(*mixed_batch(heads, stored))
        ops.append(call.cache, call.batch, meta(1025, 512), meta(1025, 64))
        # The second is also the variant with every option.
        plain = stored == torch.bfloat16
        constants = Constants(
            "adjacent" if plain else "halves", 1.0, 1e-6, 1.0, 0.0 if plain else 0.1
        )
        rope = meta(32, dtype=torch.float32), None if plain else meta(1025, dtype=torch.int64)
        projected = meta(1025, heads, 192), meta(1025, 576), meta(512), None, *rope, constants
        ops.norm_rope_append(call.cache, call.batch, Projected(*projected))
        new, paged = (meta(9, 512), meta(9, 64)), kernel_arguments.paged(call.cache, target)
        index = meta(9, dtype=torch.int32)
        slots.write(keep, target, paged, index.long(), new)
        owners = slots.Owners(index, index, index, 1, 2, 9)
        slots.read(keep, target, paged, call.batch.block_table, owners, meta(9, 576))
        state = fm.route(fm.absorb(attend), attend).evaluate(ops, call)
    ops.merge((state, state), torch.bfloat16)
    return list(found.values())


# More heads take the larger tiles, which are the likelier not to fit.
@pytest.mark.parametrize("heads", [thorough(16), 128])
@pytest.mark.parametrize("name", [x if x in ("gfx942", "sm_80") else thorough(x) for x in TARGETS])
def test_every_portable_kernel_fits_and_uses_the_matrix_units(name, heads):
    from funcmla.kernels.runtime.offline import build

    launches = launches_of_a_step(TARGETS[name], heads)
    costs = build(launches, TARGETS[name])
    print(*costs, sep="\n")
    assert len({cost.kernel for cost in costs}) == 11
    for launch, cost in zip(launches, costs, strict=True):
        assert cost.shared_bytes <= TARGETS[name].shared_bytes, cost
        if cost.kernel in ("portable.paged_decode", "portable.ragged_prefill"):
            assert cost.matrix_instructions > 0 and cost.narrow_loads == 0, cost
            # This tile reloads two registers, and is still faster than any that reloads none.
            pairs = getattr(launch.arguments.get("TILING"), "pairs", 0)
            allowed = 2 if name == "sm_80" and pairs and launch.arguments["ROWS"] == 64 else 0
            assert cost.spills_in_loop <= allowed or name not in MUST_NOT_SPILL, cost


@pytest.mark.parametrize("stored", [torch.bfloat16, thorough(torch.float8_e4m3fn)], ids=str)
@pytest.mark.parametrize("name", [x if x in ("gfx942", "sm_90") else thorough(x) for x in TARGETS])
def test_the_invariant_kernels_fit(name, stored):
    mla = fm.mla(0.1, backend="hopper" if name == "sm_90" else "triton", invariant=True)
    report = str(mla.lower(*mixed_batch(128, stored)).compile(name))
    shared = dict(re.findall(r"\.(\w+): ([\d,]+) bytes shared", report))
    assert {"project_heads", "combine_nodes"} < shared.keys(), report
    assert all(int(n.replace(",", "")) <= TARGETS[name].shared_bytes for n in shared.values())


@pytest.mark.parametrize("name", [x if x in ("gfx942", "sm_90") else thorough(x) for x in TARGETS])
def test_every_portable_write_of_a_sparse_layers_packed_rows_compiles(name):
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.core.norm_rope import Constants, Projected
    from funcmla.kernels.runtime.offline import build

    launches, batch = [], mixed_batch()[2]
    ops = KernelPrimitives("triton", TARGETS[name], lambda x: launches.append(x.without_tensors()))
    rest = meta(32, dtype=torch.float32), None, Constants("adjacent", 1.0, 1e-6)
    for latent, rope, width, bias, scales in (
        (512, 64, 192, None, "row"),
        (128, 0, 128, meta(128), "page"),
    ):
        spec = fm.BlockScaled(scales=scales)
        pages = meta(64, 64, spec.width(latent, rope), dtype=torch.uint8)
        cache = fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=spec)
        new = meta(1025, 64, width), meta(1025, latent + rope), meta(latent), bias
        ops.norm_rope_append(cache, batch, Projected(*new, *rest))
    assert [cost.spilled_bytes for cost in build(launches, TARGETS[name])] == [0, 0]


@pytest.mark.parametrize("name", [x if x == "gfx942" else thorough(x) for x in TARGETS])
def test_every_portable_kernel_of_a_prefix_on_the_device_compiles(name):
    starts, table = meta(33, dtype=torch.int32), meta(32, 64, dtype=torch.int32)
    sizes = {"tokens": 32, "max_query_len": 1}
    batch = fm.device_batch(starts, starts[1:], table, **sizes, prefix_len=starts[0])
    once = fm.jit(fm.shared_prefix(fm.attention(0.1)), backend="triton")
    costs = once.lower(meta(32, 16, 576), mixed_batch()[1], batch).compile(name).kernels
    assert costs[0].kernel == "portable.cut_prefix"
    assert name not in MUST_NOT_SPILL or not any(cost.spills_in_loop for cost in costs)


def test_the_hopper_kernels_compile_and_do_not_spill_in_their_loops():
    compiled = fm.mla(0.1).lower(*mixed_batch()).compile(target="sm_90")
    hopper = [
        cost for cost in compiled.kernels if re.match("hopper.*(decode|prefill)", cost.kernel)
    ]
    assert [cost.kernel for cost in hopper] == ["hopper.paged_decode", "hopper.ragged_prefill"]
    assert all(cost.matrix_instructions and not cost.spills_in_loop for cost in hopper)
    assert "sm_90" in str(compiled)


@pytest.mark.parametrize(
    ("heads", "stored", "page_size", "kernel"),
    [
        (128, torch.bfloat16, 1, "hopper.paged_decode"),
        (16, torch.float8_e4m3fn, 64, "hopper.float8_decode"),
        thorough(128, torch.float8_e4m3fn, 64, "hopper.float8_decode"),
    ],
)
def test_the_hopper_kernels_take_float8_and_pages_of_one(heads, stored, page_size, kernel):
    # Padded rows are not prefetched, which is a path of its own.
    pages = meta(64, page_size, 640, dtype=stored)[..., :576]
    cache, batch = fm.Cache(pages, latent_dim=512, rope_dim=64), fm.host_batch([1], [1], [[0]])
    cost, _ = fm.mla(0.1).lower(meta(1, heads, 576), cache, batch).compile(target="sm_90").kernels
    assert cost.kernel == kernel and cost.matrix_instructions and not cost.spills_in_loop, cost


@pytest.mark.parametrize("stored", [torch.float16, thorough(torch.float8_e4m3fn)], ids=str)
def test_the_hopper_kernels_take_float16_queries(stored):
    cache = fm.Cache(meta(64, 64, 576, dtype=stored), latent_dim=512, rope_dim=64)
    q, batch = meta(1, 64, 576, dtype=torch.float16), fm.host_batch([1], [1], [[0]])
    cost, _ = fm.mla(0.1).lower(q, cache, batch).compile(target="sm_90").kernels
    assert cost.kernel.startswith("hopper.") and cost.matrix_instructions


def with_mods():
    bias, start = (
        meta(16, 2000, 2000, dtype=torch.float32),
        torch.zeros(2, dtype=torch.int32, device="meta"),
    )
    tree, cap = fm.tree_mask(bias[0] == 0, start), fm.soft_cap(30)
    return fm.mla(0.1, mask_mod=tree, score_mod=lambda s, r, h, q, k: cap(s) + bias[h, q, k])


@pytest.mark.parametrize("target", ["gfx942", thorough("sm_89")])
def test_portable_kernels_with_mods_fit_the_smallest_shared_memory(target):
    costs = with_mods().lower(*mixed_batch()).compile(target=target).kernels
    assert sum(cost.matrix_instructions > 0 for cost in costs) == 2


@pytest.mark.thorough
def test_the_hopper_kernels_take_mods_that_read_tensors():
    costs = with_mods().lower(*mixed_batch()).compile(target="sm_90").kernels
    hopper = [cost.kernel for cost in costs if cost.matrix_instructions]
    assert hopper == ["hopper.paged_decode", "hopper.ragged_prefill"]


def test_a_kernel_that_fails_to_build_names_the_innermost_cause():
    from funcmla.kernels.runtime.launch import CompileError

    error = CompileError("could not build")
    error.__cause__ = RuntimeError("def kernel():\n    ^")
    error.__cause__.__cause__ = TypeError("the real fault")
    assert error.cause == "the real fault"


@pytest.mark.thorough
def test_the_hopper_kernels_take_a_window_and_a_soft_cap_without_spilling_in_their_loops():
    mla = fm.mla(0.1, mask_mod=fm.sliding_window(99), score_mod=fm.soft_cap(30))
    costs = mla.lower(*mixed_batch()).compile(target="sm_90").kernels
    hopper = [cost for cost in costs if cost.matrix_instructions]
    assert [cost.kernel for cost in hopper] == ["hopper.paged_decode", "hopper.ragged_prefill"]
    assert not any(cost.spills_in_loop for cost in hopper)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("gpt2", torch.bfloat16),
        thorough("glm-4.7-flash", torch.float16),
        thorough("deepseek", torch.float32),
    ],
)
def test_wider_rows_get_tiles_that_fit_the_smallest_shared_memory(model, dtype):
    lowered = fm.mla(0.1).lower(*mixed_batch(stored=dtype, widths=MODELS[model], dtype=dtype))
    built = {cost.kernel for cost in lowered.compile(target="gfx942").kernels}
    assert built >= {"portable.paged_decode", "portable.ragged_prefill"}


def test_an_unknown_gpu_gets_tiles_from_its_shared_memory():
    from funcmla.kernels.runtime.offline import build

    small = Target("sm_87", 16, 48 * 1024)
    steps = fm.mla(0.1).lower(*mixed_batch())._for_target(small).steps
    launches = [launch for step in steps for launch in step.launches if "KEYS" in launch.arguments]
    assert [cost.shared_bytes <= small.shared_bytes for cost in build(launches, small)] == [
        True
    ] * 2


def test_what_compile_refuses(monkeypatch):
    q, cache, batch, _ = mixed_batch()

    def lower(f):
        return f.lower(meta(len(q), 16, 576), cache, batch)

    with pytest.raises(ValueError, match=r"target must be one of .*gfx942"):
        lower(fm.mla(0.1)).compile(target="mi300")
    with pytest.raises(ValueError, match="needs an sm_90"):
        lower(fm.mla(0.1, backend="hopper")).compile(target="gfx942")
    with pytest.raises(ValueError, match="launches no kernel"):
        lower(fm.mla(0.1, backend="torch")).compile(target="gfx942")
    monkeypatch.setitem(TARGETS, "gfx942", Target("gfx942", 304, 1024))
    with pytest.raises(ValueError, match="bytes of shared memory, and gfx942 has 1,024"):
        lower(fm.mla(0.1)).compile(target="gfx942")


def test_an_nvidia_only_launch_option_does_not_pass_for_amd():
    from funcmla.kernels.runtime.launch import CompileError
    from funcmla.kernels.runtime.offline import build

    launch = launches_of_a_step(TARGETS["gfx942"])[0]
    with pytest.raises(CompileError):
        build([launch._replace(options={"maxnreg": 128})], TARGETS["gfx942"])


@pytest.mark.parametrize(
    ("target", "heads", "stored"),
    [
        ("sm_89", 16, torch.bfloat16),
        thorough("sm_89", 32, torch.float8_e4m3fn),
        thorough("sm_90", 64, torch.float8_e4m3fn),
    ],
)
def test_unaligned_rows_get_a_tile_that_fits(target, heads, stored):
    batch, mla = fm.host_batch([1], [1], [[0]]), fm.mla(0.1, backend="triton")
    for pages, latent in (
        (meta(4, 16, 568, dtype=stored), 512),
        (meta(4, 64, 592, dtype=stored)[..., 4:580], 512),
        (meta(4, 64, 560, dtype=stored), 500),
    ):
        cache = fm.Cache(pages, latent_dim=latent, rope_dim=pages.shape[2] - latent)
        cost, _ = mla.lower(meta(1, heads, pages.shape[2]), cache, batch).compile(target).kernels
        assert cost.shared_bytes <= TARGETS["sm_89"].shared_bytes


@pytest.mark.parametrize("selected", [False, thorough(True)], ids=["dense", "sparse"])
def test_mods_that_ignore_the_scores_fit_an_rtx_card(selected):
    cache = fm.Cache(meta(4, 64, 576), latent_dim=512, rope_dim=64)
    batch, mods = fm.host_batch([1], [1], [[0]]), {"score_mod": lambda s, r, h, q, k: k.float()}
    if selected:
        batch, mods = (
            fm.select(batch, meta(1, 64, dtype=torch.int32)),
            {"mask_mod": lambda *_: False},
        )
    cost = fm.mla(0.1, **mods).lower(meta(1, 16, 576), cache, batch).compile("sm_89").kernels[0]
    assert cost.matrix_instructions and cost.shared_bytes <= TARGETS["sm_89"].shared_bytes


@pytest.mark.parametrize("absorbed", [False, thorough(True)])
@pytest.mark.parametrize("name", [x if x in ("gfx942", "sm_90") else thorough(x) for x in TARGETS])
def test_the_backward_kernels_fit_and_use_the_matrix_units(name, absorbed):
    (q, cache, *rest), attend = mixed_batch(), fm.attention(0.1)
    f = fm.jit(fm.absorb(attend) if absorbed else attend)
    q.requires_grad_(), cache.pages.requires_grad_()
    costs = f.lower(q, cache, *rest).compile(name).kernels
    backward = [cost for cost in costs if "backward" in cost.kernel]
    assert len(backward) == 2 and all(cost.matrix_instructions for cost in backward)
