"""funcmla's online softmax and merge, called from a Triton kernel of your own.

The kernel attends to one block of keys and merges the result into a running state. Without a GPU
it runs in Triton's interpreter.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

import triton
import triton.language as tl

from funcmla.interop.triton import FLOOR, merge_pair, softmax_end, softmax_step

QUERIES, KEYS, WIDTH = 16, 96, 32


@triton.jit
def attend_and_merge(Q, K, V, Out, Lse, scale, KEYS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.arange(0, 16), tl.arange(0, WIDTH)[None, :]
    q = tl.load(Q + row[:, None] * WIDTH + column)
    top, total = tl.full([16], FLOOR, tl.float32), tl.zeros([16], tl.float32)
    sums = tl.zeros([16, WIDTH], tl.float32)
    for first in range(0, KEYS, 32):
        tile = (first + tl.arange(0, 32))[:, None] * WIDTH + column
        scores = tl.dot(q, tl.trans(tl.load(K + tile)), input_precision="ieee")
        weights, shrink, top, total = softmax_step(scores, scale, top, total)
        sums = sums * shrink[:, None] + tl.dot(weights, tl.load(V + tile), input_precision="ieee")
    norm, lse = softmax_end(top, total)

    at_out = Out + row[:, None] * WIDTH + column
    out, lse = merge_pair(tl.load(at_out), tl.load(Lse + row), sums * norm[:, None], lse)
    tl.debug_barrier()  # every warp has read the old LSE
    tl.store(at_out, out)
    tl.store(Lse + row, lse)


def main() -> None:
    device, scale = "cuda" if torch.cuda.is_available() else "cpu", WIDTH**-0.5
    q, k, v = (torch.randn(n, WIDTH, device=device) for n in (QUERIES, 2 * KEYS, 2 * KEYS))
    # An LSE of -inf is the empty state, whatever its output holds.
    out, lse = torch.full_like(q, torch.nan), torch.full((QUERIES,), -torch.inf, device=device)
    for keys, values in zip(k.split(KEYS), v.split(KEYS), strict=True):
        attend_and_merge[(1,)](q, keys, values, out, lse, scale, KEYS, WIDTH)

    scores = q.double() @ k.double().T * scale
    exact = scores.softmax(-1) @ v.double(), scores.logsumexp(-1)
    torch.testing.assert_close((out.double(), lse.double()), exact, atol=2e-5, rtol=0)
    print(f"Two merged blocks equal one softmax, to {(out - exact[0]).abs().max():.1e}.")


if __name__ == "__main__":
    main()
