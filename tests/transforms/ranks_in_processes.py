"""One rank of a real process group on loopback, which test_dcp.py starts with `python -m`."""

import importlib.util
import os
import sys
import time
from datetime import timedelta
from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import funcmla as fm
from examples.own_transform import ring
from funcmla.testing import Case, Widths, assert_equal_states
from properties.rank_gradients import assert_has_the_oracles_gradients

TIMEOUT = 15


def check_against_one_rank(group, rank, world, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    case = Case((1, 3, 0, 260, 1), (1, 300, 0, 700, 2), heads=2 * world, page_size=64)
    values = case.values(dtype, device)
    exact = case.expected(values)
    for interleave in (1, 64):
        q, cache, batch, weights = case.inputs(
            shard=fm.Shard(rank, world, interleave), values=values
        )
        mla = fm.mla(case.scale, max_keys=256, group=group)
        assert_equal_states(mla(q, cache, batch, weights), exact)
        if device == "cpu" or dist.get_backend() == "nccl":  # Gloo sends no GPU tensor to a peer
            around = fm.jit(ring(fm.attention(case.scale), group))
            assert_equal_states(around(q, cache, batch, weights), exact)
        own = slice(2 * rank, 2 * rank + 2)
        mla = fm.mla(case.scale, max_keys=256, group=group, heads="sharded")
        state = mla(q[:, own], cache, batch, fm.Weights(weights.uk[own], weights.uv[own]))
        assert_equal_states(state, [part[:, own] for part in exact])


def check_gradients(group, world, device):
    """Both moves, a fold that recomputes, and ranks without a key of the first request."""
    case = Case((1, 1, 0, 70), (1, 90, 0, 100), 2 * world, Widths(32, 16, 16, 16), page_size=16)
    runs_kernels = device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    backends = ["torch", *["triton"] * bool(runs_kernels and importlib.util.find_spec("triton"))]
    for heads, backend in product(("replicated", "sharded"), backends):

        def build(group, heads=heads, backend=backend, **mods):
            return fm.mla(
                case.scale, max_keys=64, group=group, heads=heads, backend=backend, **mods
            )

        assert_has_the_oracles_gradients(group, case, build, heads, torch.float32, device)


def equal(rank, world, device):
    check_against_one_rank(dist.group.WORLD, rank, world, device)
    check_gradients(dist.group.WORLD, world, device)
    if world == 4:
        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("tp", "dcp"))
        check_against_one_rank(mesh["dcp"], rank % 2, 2, device)
        try:
            fm.dcp(fm.attention(1), mesh)
        except ValueError as error:
            assert "2 dimensions" in str(error)
        else:
            raise AssertionError("a 2-D mesh was accepted")


def survive(rank, world, device):
    """The last rank dies just before a call."""
    case = Case((1, 260), (300, 700), heads=2)
    arguments = case.inputs(shard=fm.Shard(rank, world))
    mla = fm.mla(case.scale, group=dist.group.WORLD)
    dist.barrier()
    if rank == world - 1:
        os._exit(0)
    start = time.monotonic()
    try:
        mla(*arguments)
    except RuntimeError:
        os._exit(0 if time.monotonic() - start < TIMEOUT + 5 else 2)
    os._exit(1)


def graph(rank, world, device):
    """Captured at one set of lengths, and replayed at another."""
    case = Case((1, 1, 1), (900, 64, 3), page_size=64)
    values = case.values(torch.bfloat16, device)
    q, cache, batch, weights = case.inputs(values=values)
    starts = torch.arange(4, dtype=torch.int32, device=device)
    lengths = torch.ones(3, dtype=torch.int32, device=device)
    batch = fm.device_batch(starts, lengths, batch.block_table, tokens=3, max_query_len=1)
    for heads in ("replicated", "sharded"):
        mla = fm.mla(case.scale, group=dist.group.WORLD, heads=heads)
        lengths.fill_(1)
        mla(q, cache, batch, weights)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            state = mla(q, cache, batch, weights)
        lengths.copy_(torch.tensor(case.seq_lens))
        captured.replay()
        assert_equal_states(state, case.expected(values))
        del captured
    check_against_one_rank(dist.group.WORLD, rank, world, device)


if __name__ == "__main__":
    job, library, device, store, rank, world = *sys.argv[1:5], int(sys.argv[5]), int(sys.argv[6])
    timeout = timedelta(seconds=TIMEOUT if job == "survive" else 300)
    dist.init_process_group(library, f"file://{store}", timeout, world, rank)
    {"equal": equal, "survive": survive, "graph": graph}[job](rank, world, device)
    dist.barrier()
    dist.destroy_process_group()
