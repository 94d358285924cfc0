"""Decode context parallelism: four ranks each store a quarter of the keys, and get one answer.

torchrun --nproc-per-node 4 examples/dcp.py    # processes, on CPUs or GPUs
python examples/dcp.py                         # ranks simulated in one process
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import funcmla as fm
from funcmla.testing import TOLERANCES, simulate_ranks

HEADS, LATENT, ROPE, NOPE, VALUE, SCALE = 16, 512, 64, 128, 128, 0.114721
PAGE_SIZE, MAX_KEYS = 64, 1024

# A prefill, a decode, a speculative decode, and a sequence too short to reach every rank.
QUERY_LENS = [256, 1, 3, 1]
SEQ_LENS = [2500, 1801, 700, 2]

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


def step(group: Any) -> fm.State:
    """One layer's attention on this rank of `group`, or with None, on a rank that has all keys."""
    shard = fm.Shard() if group is None else fm.Shard(group.rank(), group.size())
    generator = torch.Generator().manual_seed(0)  # Every rank has the same inputs.

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(DEVICE, DTYPE)

    # One table serves all ranks, and each of its entries spans a page on every rank.
    width = -(-max(SEQ_LENS) // (PAGE_SIZE * shard.world))
    table = torch.arange(len(SEQ_LENS) * width).view(len(SEQ_LENS), width)
    pages = torch.zeros(table.numel(), PAGE_SIZE, LATENT + ROPE, device=DEVICE, dtype=DTYPE)
    cache = fm.Cache(pages, latent_dim=LATENT, rope_dim=ROPE)

    # `append` is given every row, and keeps those of this rank's positions.
    history = fm.host_batch(SEQ_LENS, SEQ_LENS, table, shard=shard)
    cache = fm.append(cache, history, random(sum(SEQ_LENS), LATENT + ROPE), donate=True)

    kv_b_proj = random(HEADS * (NOPE + VALUE), LATENT) / LATENT**0.5
    weights = fm.Weights.from_kv_b(kv_b_proj, heads=HEADS, nope_dim=NOPE)
    q = random(sum(QUERY_LENS), HEADS, NOPE + ROPE)
    batch = fm.host_batch(QUERY_LENS, SEQ_LENS, table, shard=shard)
    return fm.mla(SCALE, max_keys=MAX_KEYS, group=group)(q, cache, batch, weights)


def report(shard: fm.Shard, how: str, found: fm.State, alone: fm.State) -> bool:
    """Prints how far a rank's answer is from one rank's, and returns whether they agree."""
    expected = alone.out.float()
    out_error = ((found.out - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max()
    lse_error = (found.lse - alone.lse).abs().max()
    agrees = bool(out_error < TOLERANCES[DTYPE] and lse_error < TOLERANCES[DTYPE])
    # One write, so that the lines of several processes do not mix.
    sys.stdout.write(
        f"rank {shard.rank} of {shard.world} ({how}, {DEVICE}) "
        f"holds {[shard.local_len(n) for n in SEQ_LENS]} keys and "
        f"{'equals' if agrees else 'DIFFERS FROM'} one rank: "
        f"out error {out_error:.1e} (relative), lse error {lse_error:.1e}\n"
    )
    return agrees


def as_process() -> bool:
    gpus = torch.cuda.device_count() if ON_GPU else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses ranks that share a card.
    library = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(library)
    shard = fm.Shard(dist.get_rank(), dist.get_world_size())
    agrees = report(shard, library, step(dist.group.WORLD), step(None))
    dist.barrier()
    dist.destroy_process_group()
    return agrees


def by_simulation(world: int = 4) -> bool:
    alone, states = step(None), simulate_ranks(world, step)
    verdicts = [report(fm.Shard(r, world), "simulated", states[r], alone) for r in range(world)]
    return all(verdicts)


if __name__ == "__main__":
    if not (as_process() if "LOCAL_RANK" in os.environ else by_simulation()):
        sys.exit("error: the ranks' answer is not one rank's")
