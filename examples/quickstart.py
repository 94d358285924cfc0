"""One step of mixed prefill and decode, at the sizes of a DeepSeek-V2-Lite layer."""

import sys
import time

import torch
from torch import Tensor

import funcmla as fm

HEADS, LATENT, ROPE, NOPE, VALUE, SCALE = 16, 512, 64, 128, 128, 0.114721
PAGE_SIZE, MAX_KEYS = 64, 2048

# Two prompts in the middle of their prefill, and three requests in decode.
QUERY_LENS = [512, 448, 1, 1, 1]
SEQ_LENS = [6000, 1500, 3000, 900, 17]

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = (
    ("cuda", torch.bfloat16, 2**-5) if ON_GPU else ("cpu", torch.float32, 2e-5)
)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


torch.manual_seed(0)
kv_b_proj = random(HEADS * (NOPE + VALUE), LATENT) / LATENT**0.5
weights = fm.Weights.from_kv_b(kv_b_proj, heads=HEADS, nope_dim=NOPE)

# The random pages stand for the tokens that earlier steps stored.
width = -(-max(SEQ_LENS) // PAGE_SIZE)
block_table = torch.randperm(len(SEQ_LENS) * width).view(len(SEQ_LENS), width)
pages = random(block_table.numel(), PAGE_SIZE, LATENT + ROPE)
cache = fm.Cache(pages, latent_dim=LATENT, rope_dim=ROPE)

# One step: describe the batch, store the new tokens' rows, attend.
q, rows = random(sum(QUERY_LENS), HEADS, NOPE + ROPE), random(sum(QUERY_LENS), LATENT + ROPE)
mla = fm.mla(SCALE, max_keys=MAX_KEYS)
batch = fm.host_batch(QUERY_LENS, SEQ_LENS, block_table)
cache = fm.append(cache, batch, rows, donate=True)
out, lse = mla(q, cache, batch, weights)

print(f"{DTYPE} on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}\n{batch}")
prompts = [length if new > 1 else 0 for new, length in zip(QUERY_LENS, SEQ_LENS, strict=True)]
print("\nDecode reads the pages in place. Prefill expands these chunks, one at a time:")
print(fm.plan_chunks(prompts, MAX_KEYS, PAGE_SIZE))
print(f"\nLowered steps:\n{mla.lower(q, cache, batch, weights)}")

# The definition, in plain PyTorch and float32: every key expanded, and one softmax.
exact = fm.attention(SCALE)(
    q.float(),
    fm.Cache(cache.pages.float(), latent_dim=LATENT, rope_dim=ROPE),
    batch,
    fm.Weights.from_kv_b(kv_b_proj.float(), heads=HEADS, nope_dim=NOPE),
)
out_error = ((out - exact.out).norm(dim=(1, 2)) / exact.out.norm(dim=(1, 2))).max()
lse_error = (lse - exact.lse).abs().max()
print(f"\nError against unchunked attention: out {out_error:.1e} (relative), lse {lse_error:.1e}")
if not (out_error < TOLERANCE and lse_error < TOLERANCE):
    sys.exit(f"error: that is above the tolerance, {TOLERANCE:.1e}")

repeats, start = 20 if ON_GPU else 1, clock()
for _ in range(repeats):
    mla(q, cache, batch, weights)
print(f"Warm call: {(clock() - start) / repeats * 1000:.2f} ms")
