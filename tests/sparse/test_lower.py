"""What `lower` and `repr` say of selections, the indexer and sinks."""

from functools import partial

import pytest
import torch

import funcmla as fm
from funcmla.testing import simulate_ranks
from properties.storage import E4M3
from tests.helpers import BF16

KERNELS = pytest.param("triton", marks=pytest.mark.kernels)


def on_shapes(tokens, context, size, shard=None):
    """A cache of packed rows with no memory behind it, and the batch of one request."""
    latent, rope, scales = (512, 64, "row") if size == 656 else (128, 0, "page")
    pages = torch.empty(1, 64, size, dtype=torch.uint8).expand(context // 64, -1, -1)
    cache = fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=fm.BlockScaled(scales=scales))
    table = torch.arange(len(pages))[None]
    return cache, fm.host_batch([tokens], [context], table, shard=shard or fm.Shard())


def lower_indexer(index, tokens, context, shard=None):
    q, gates = torch.empty(tokens, 64, 128, dtype=E4M3), torch.empty(tokens, 64)
    return index.lower(q, *on_shapes(tokens, context, 132, shard), gates)


@pytest.mark.parametrize("backend", ["torch", KERNELS])
def test_a_prefill_with_a_selection_is_absorbed_and_costs_its_lists(backend):
    cache, batch = on_shapes(40, 2**16, 656)
    weights = fm.Weights.from_kv_b(torch.empty(16 * 256, 512, dtype=BF16), 16, 128)
    mla, sinks = fm.mla(0.1), torch.zeros(16)

    def with_sinks(q, *rest):
        return fm.with_sinks(mla(q, *rest), sinks.to(q.device))

    chosen = fm.select(batch, torch.empty(40, 100, dtype=torch.int32))
    q = torch.empty(40, 16, 192, dtype=BF16)
    steps = fm.jit(with_sinks, backend=backend).lower(q, cache, chosen, weights).steps
    assert [step.name for step in steps] == ["project", "attend", "project", "merge"]
    assert steps[1].backend == steps[3].backend == backend
    assert steps[1].flops == 2 * 40 * 16 * 100 * (576 + 512)
    assert steps[1].bytes == 40 * (100 * (656 + 4) + 16 * (2 * 576 + 2 * 512 + 4))


@pytest.mark.parametrize("backend", ["torch", KERNELS])
def test_the_indexer_is_one_step_and_over_ranks_three(backend):
    (step,) = lower_indexer(fm.indexer(20, backend=backend), 2, 128).steps
    assert (step.name, step.backend, step.flops) == ("index", backend, 2 * 64 * 128 * (127 + 128))

    def one_rank(group):
        index = fm.indexer(20, group=group, backend=backend)
        return lower_indexer(index, 2, 128, fm.Shard(group.rank(), 2)).steps, group.collectives

    for steps, collectives in simulate_ranks(2, one_rank):
        assert [step.name for step in steps] == ["index", "send", "merge"] and not collectives
        assert f"{2 * 20 * 8} bytes from each" in steps[1].what


def test_in_pytorch_the_indexers_workspace_does_not_grow_with_the_context():
    short, long = (lower_indexer(fm.indexer(64), 4, n).workspace_bytes for n in (2**14, 2**16))
    assert long == short


def test_in_pytorch_the_indexers_workspace_does_not_grow_with_a_device_batchs_requests():
    def workspace(requests, tokens=32):
        zeros = partial(torch.zeros, dtype=torch.int32)
        lengths = zeros(requests + 1), zeros(requests), zeros(requests, 1)
        batch = fm.device_batch(*lengths, tokens=tokens, max_query_len=tokens)
        keys = fm.Cache(torch.zeros(1, 4, 8), latent_dim=8, rope_dim=0)
        q, gates = torch.zeros(tokens, 2, 8), torch.zeros(tokens, 2)
        return fm.indexer(2048).lower(q, keys, batch, gates).workspace_bytes

    assert workspace(12) < 1.1 * workspace(4)


def test_they_print():
    cache, batch = on_shapes(2, 64, 656)
    chosen = fm.select(batch, torch.zeros(2, 5, dtype=torch.int32))
    assert "selected=int32[2, 5]" in repr(chosen) and "selected" not in repr(batch)
    assert "format=BlockScaled(block=128, scales='row'" in repr(cache)
    assert repr(fm.indexer(7)) == "indexer(7)"
    assert repr(fm.Selection(chosen.selected, torch.zeros(2, 5))) == (
        "Selection(positions=int32[2, 5], scores=float32[2, 5])"
    )
