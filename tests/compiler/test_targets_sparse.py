"""Every kernel of sparse attention, compiled for every target with no such GPU present."""

import pytest
import torch

import funcmla as fm
from funcmla.kernels.targets import TARGETS

pytestmark = pytest.mark.kernels
E4M3 = torch.float8_e4m3fn


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(latent, rope, scales="row"):
    spec = fm.BlockScaled(scales=scales)
    pages = meta(64, 64, spec.width(latent, rope), dtype=torch.uint8)
    return fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=spec)


def step(shard=fm.Shard()):  # noqa: B008
    integers = (meta(*shape, dtype=torch.int32) for shape in ([41], [40], [40, 8192]))
    return fm.device_batch(*integers, tokens=40, max_query_len=4, shard=shard)


def launches(target, heads):
    """Those of a sparse layer on packed and on bfloat16 rows, and of the drop-ins."""
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.core.call import checked_call
    from funcmla.core.indexing import KeyRanges, checked_index_call

    found = {}

    def keep(launch):
        found[launch.variant] = launch.without_tensors()

    ops, batch, cache = KernelPrimitives("triton", target, keep), step(), packed(512, 64)
    attend, q, lists = fm.attention(0.1), meta(40, heads, 576), meta(40, 2048, dtype=torch.int32)
    ops.append(cache, batch, meta(40, 512), meta(40, 64))
    ops.write_slots(cache, lists[:, 0].long(), meta(40, 512), meta(40, 64))
    ops.gather(cache, batch, torch.bfloat16)
    attend.evaluate(ops, checked_call(q, cache, batch, None))
    attend.evaluate(ops, checked_call(q, cache, fm.select(batch, lists), None))
    plain = fm.Cache(meta(64, 64, 576), latent_dim=512, rope_dim=64)
    sharded = fm.select(step(fm.Shard(1, 2)), lists)
    state = attend.evaluate(ops, checked_call(q, plain, sharded, None))
    ops.add_sinks(state, meta(heads, dtype=torch.float32))
    keys, gates = packed(128, 0, "page"), meta(40, heads // 2, dtype=torch.float32)
    ops.append(keys, batch, meta(40, 128), meta(40, 0))
    for dtype in (torch.bfloat16, E4M3):
        index_q = meta(40, heads // 2, 128, dtype=dtype)
        ops.index(2048, checked_index_call(index_q, keys, batch, gates))
    flat = meta(99, 1, 128, dtype=E4M3), meta(99, 1, dtype=torch.float32)
    ops.score_ranges(index_q, gates, KeyRanges(*flat, None, lists[:, 0], lists[:, 0]), 99)
    return [launch for launch in found.values() if launch.name != "portable.combine"]


@pytest.mark.thorough
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("name", TARGETS)
def test_every_sparse_kernel_fits_and_uses_the_matrix_units(name, heads):
    from funcmla.kernels.runtime.offline import build

    costs = build(launches(TARGETS[name], heads), TARGETS[name])
    print(*costs, sep="\n")
    assert len({cost.kernel for cost in costs}) == 11
    for cost in costs:
        assert cost.shared_bytes <= TARGETS[name].shared_bytes, cost
        assert cost.matrix_instructions or not ("decode" in cost.kernel or "score" in cost.kernel)
        assert not cost.spills_in_loop or name not in ("gfx942", "gfx950", "sm_80"), cost


def test_top_ks_cost_includes_the_shared_memory_that_it_declares_itself():
    gates = meta(40, 64, dtype=torch.float32)
    lowered = fm.indexer(2048, backend="triton").lower(
        meta(40, 64, 128), packed(128, 0, "page"), step(), gates
    )
    costs = {cost.kernel: cost for cost in lowered.compile(target="sm_86").kernels}
    assert 5120 * 8 < costs["portable.top_keys"].shared_bytes <= 48 * 1024


@pytest.mark.parametrize("biased", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_portable_kernels_widest_tile_fits_on_hopper(biased):
    bias, cache = meta(64, 8192), fm.Cache(meta(64, 64, 576), latent_dim=512, rope_dim=64)
    mod = (lambda score, request, head, q, key: score + bias[head, key]) if biased else None
    chosen = fm.select(step(), meta(40, 2048, dtype=torch.int32))
    lowered = fm.mla(0.1, backend="triton", score_mod=mod).lower(meta(40, 64, 576), cache, chosen)
    cost = lowered.compile(target="sm_90").kernels[0]
    assert cost.kernel == "portable.sparse_decode"
    assert cost.shared_bytes <= TARGETS["sm_90"].shared_bytes


def on_hopper(cache):
    chosen = fm.select(step(), meta(40, 2048, dtype=torch.int32))
    cost, _ = fm.mla(0.1).lower(meta(40, 128, 576), cache, chosen).compile(target="sm_90").kernels
    assert cost.kernel == "hopper.paged_decode" and cost.matrix_instructions
    return cost


@pytest.mark.thorough
def test_the_hopper_kernel_takes_a_selection_and_does_not_spill_in_its_products():
    assert not on_hopper(fm.Cache(meta(64, 64, 576), latent_dim=512, rope_dim=64)).spills_in_loop


def test_the_hopper_kernel_fits_with_a_selection_of_packed_rows():
    assert on_hopper(packed(512, 64)).shared_bytes <= TARGETS["sm_90"].shared_bytes


@pytest.mark.parametrize(
    ("latent", "block"),
    [(512, 128), *(pytest.param(*x, marks=pytest.mark.thorough) for x in [(512, 4), (384, 96)])],
)
def test_packed_rows_fit_an_rtx_card_whatever_their_blocks(latent, block):
    from funcmla.kernels.runtime.offline import build

    spec, target = fm.BlockScaled(block), TARGETS["sm_86"]
    pages = meta(64, 64, spec.width(latent, 64), dtype=torch.uint8)
    cache = fm.Cache(pages, latent_dim=latent, rope_dim=64, format=spec)
    chosen = fm.select(step(), meta(40, 2048, dtype=torch.int32))
    (attend,) = (
        fm.mla(0.1).lower(meta(40, 64, latent + 64), cache, chosen)._for_target(target).steps
    )
    (cost,) = build(attend.launches[:1], target)
    assert cost.kernel == "portable.sparse_decode" and cost.shared_bytes <= target.shared_bytes
