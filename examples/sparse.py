"""Sparse attention as DeepSeek-V3.2 does it: an indexer picks each token's keys.

Run it with `python examples/sparse.py`. On a GPU it runs as kernels, and otherwise in PyTorch.
"""

import torch

import funcmla as fm
from funcmla.testing import shard_cache, simulate_ranks

HEADS, LATENT, ROPE, NOPE, VALUE = 16, 512, 64, 128, 128
INDEX_HEADS, INDEX_WIDTH = 32, 128
PAGES, PAGE_SIZE, CONTEXT, NEW, K = 16, 64, 1000, 4, 128
device = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def filled(batch: fm.Batch, latent: int, rope: int, spec: fm.BlockScaled) -> fm.Cache:
    """A packed cache with a random row for each token of the batch."""
    shape = PAGES, PAGE_SIZE, spec.width(latent, rope)
    pages = torch.zeros(shape, dtype=torch.uint8, device=device)
    cache = fm.Cache(pages, latent_dim=latent, rope_dim=rope, format=spec)
    return fm.append(cache, batch, normal(CONTEXT, latent + rope), donate=True)


def main() -> None:
    torch.manual_seed(0)
    table = [list(range(PAGES))]
    prompt = fm.host_batch([CONTEXT], [CONTEXT], table)
    cache = filled(prompt, LATENT, ROPE, fm.BlockScaled())
    index_keys = filled(prompt, INDEX_WIDTH, 0, fm.BlockScaled(scales="page"))
    print(f"A token takes {cache.pages.shape[2]} + {index_keys.pages.shape[2]} bytes")

    # A model makes these from the last few tokens' hidden states.
    batch, q = fm.host_batch([NEW], [CONTEXT], table), normal(NEW, HEADS, NOPE + ROPE)
    index_q, gates = normal(NEW, INDEX_HEADS, INDEX_WIDTH), normal(NEW, INDEX_HEADS).float()
    kv_b = normal(HEADS * (NOPE + VALUE), LATENT) / LATENT**0.5
    weights, mla = fm.Weights.from_kv_b(kv_b, HEADS, NOPE), fm.mla((NOPE + ROPE) ** -0.5)

    dense = mla(q, cache, batch, weights)
    for k in (K, CONTEXT):
        positions = fm.indexer(k)(index_q, index_keys, batch, gates).positions
        sparse = mla(q, cache, fm.select(batch, positions), weights)
        print(f"k = {k}: the last token's list begins {positions[-1, :5].tolist()}", end="")
        print(f", and differs from dense attention by {(sparse.out - dense.out).abs().max():.1e}")

    # A sink whose score is the LSE weighs as much as all the keys together.
    sunk = fm.with_sinks(dense, logits=dense.lse[-1])
    print(f"Such a sink scales the output by {sunk.out[-1].norm() / dense.out[-1].norm():.2f}")

    alone = fm.indexer(K)(index_q, index_keys, batch, gates).positions
    shards = shard_cache(index_keys, batch, world=4)
    lists = simulate_ranks(
        4, lambda group: fm.indexer(K, group=group)(index_q, *shards[group.rank()], gates).positions
    )
    print(f"{sum(torch.equal(own, alone) for own in lists)} of 4 ranks find one rank's list")


if __name__ == "__main__":
    main()
