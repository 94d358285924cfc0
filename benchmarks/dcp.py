"""One rank's decode against an unsharded decode of as many keys: `python -m benchmarks.dcp`."""

import sys
from functools import partial
from itertools import product

import torch

import funcmla as fm
from funcmla.doctor.timing import race

REQUESTS, LOCAL_KEYS = 64, 4096


def batch_on(shard: fm.Shard, new: int, table: torch.Tensor) -> fm.Batch:
    starts = torch.arange(REQUESTS + 1, dtype=torch.int32, device="cuda") * new
    lengths = torch.full_like(starts[1:], LOCAL_KEYS * shard.world)
    sizes = {"tokens": REQUESTS * new, "max_query_len": new}
    return fm.device_batch(starts, lengths, table, **sizes, shard=shard)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU, and PyTorch sees none.")
    table = torch.randperm(REQUESTS * LOCAL_KEYS // 64, device="cuda").int().view(REQUESTS, -1)
    pages = torch.randn(table.numel(), 64, 576, dtype=torch.bfloat16, device="cuda")
    cache = fm.Cache(pages, latent_dim=512, rope_dim=64)
    shards = [fm.Shard(1, world, interleave) for world in (4, 8) for interleave in (1, 64)]
    print(f"{torch.cuda.get_device_name()}: {REQUESTS} requests of {LOCAL_KEYS} local keys")
    names = " | ".join(f"DCP {shard.world}, interleave {shard.interleave}" for shard in shards)
    print(f"\n| Backend | Heads, new tokens | Unsharded µs | {names} |\n" + "|---" * 7 + "|")
    for backend, (heads, new) in product(
        ["auto", "triton"], [(16, 1), (16, 4), (128, 1), (128, 2)]
    ):
        q = torch.randn(REQUESTS * new, heads, 576, dtype=torch.bfloat16, device="cuda")
        attend = fm.jit(fm.attention(0.07), backend=backend)
        calls = {
            str(s): partial(attend, q, cache, batch_on(s, new, table))
            for s in [fm.Shard(), *shards]
        }
        whole, *sharded = race(calls).values()
        ratios = " | ".join(f"{time / whole:.2f}" for time in sharded)
        print(f"| {backend} | {heads}, {new} | {whole:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
