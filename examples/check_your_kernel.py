"""A small Triton kernel of your own: checked against the laws, then run under chunked and dcp.

Without a GPU it runs in Triton's interpreter. Try `--break` to see what a failure looks like.
"""

import argparse
import os
import sys

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

import triton
import triton.language as tl

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states, check

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = Widths(latent=32, rope=16)


@triton.jit
def my_decode(
    Q, Rows, KeyPos, KeyStart, Request, QueryPos, Out, Lse, scale, heads,
    LATENT: tl.constexpr, ROPE: tl.constexpr, BREAK: tl.constexpr,
):  # fmt: skip
    """One program per token, for up to 16 heads."""
    token, head = tl.program_id(0), tl.arange(0, 16)
    latent, rope = tl.arange(0, LATENT)[None, :], LATENT + tl.arange(0, ROPE)[None, :]
    row, real = token * heads + head, head < heads
    q = Q + row[:, None] * (LATENT + ROPE)
    q_latent, q_rope = tl.load(q + latent, real[:, None], 0), tl.load(q + rope, real[:, None], 0)
    request, position = tl.load(Request + token), tl.load(QueryPos + token)
    at, stop = tl.load(KeyStart + request), tl.load(KeyStart + request + 1)

    top, total = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32)
    sums = tl.zeros([16, LATENT], tl.float32)
    while at < stop:
        key = at + tl.arange(0, 64)
        # The mask compares global positions, so it holds in any chunk and on any rank.
        seen = (key < stop) & (tl.load(KeyPos + key, key < stop, 0) <= position)
        k = Rows + key[:, None] * (LATENT + ROPE)
        k_latent, k_rope = (
            tl.load(k + latent, seen[:, None], 0),
            tl.load(k + rope, seen[:, None], 0),
        )
        scores = tl.dot(q_latent, tl.trans(k_latent), input_precision="ieee")
        scores += tl.dot(q_rope, tl.trans(k_rope), input_precision="ieee")
        scores = tl.where(seen[None, :], scores * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.dot(weights, k_latent, input_precision="ieee")
        at += 64

    divisor = tl.where(total > 0, total, 1.0)
    lse = tl.where(total > 0, top + tl.log(divisor), 0.0 if BREAK else -float("inf"))
    tl.store(Out + row[:, None] * LATENT + latent, sums / divisor[:, None], real[:, None])
    tl.store(Lse + row, lse, real)


def my_attention(scale: float, broken: bool = False):
    """Transforms can narrow it, as it reads keys through `gather` and positions from the batch."""

    def attend(q: torch.Tensor, cache: fm.Cache, batch: fm.Batch, weights: None = None) -> fm.State:
        rows, positions, key_start = fm.gather(cache, batch)
        tokens, heads, _ = q.shape
        out, lse = q.new_empty(tokens, heads, cache.latent_dim), q.new_empty(tokens, heads)
        my_decode[(tokens,)](
            q.contiguous(), rows, positions, key_start, batch.requests, batch.positions,
            out, lse, scale, heads, cache.latent_dim, cache.rope_dim, broken,
        )  # fmt: skip
        return fm.State(out, lse)

    return attend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--break", dest="broken", action="store_true", help="give empty rows LSE 0")
    broken = parser.parse_args().broken
    supported = {"widths": [WIDTHS], "absorbed": True, "max_query_len": 3, "max_examples": 15}
    try:
        check(lambda scale: my_attention(scale, broken), device=DEVICE, **supported)
    except AssertionError as failure:
        sys.exit(str(failure))
    print("The kernel keeps the laws.")

    # absorb gives it the up-projections, chunked a memory bound, and dcp four ranks.
    case = Case(query_lens=(1, 3), seq_lens=(500, 90), heads=4, widths=WIDTHS)
    values, mine = case.values(device=DEVICE), my_attention(case.scale)
    states = case.across_ranks(
        lambda g: fm.absorb(fm.chunked(fm.dcp(mine, g), 256)), values, world=4
    )
    exact = case.expected(values)
    assert_equal_states(states[0], exact)
    error = (states[0].out - exact[0]).abs().max()
    print(f"Under absorb, chunked and dcp on 4 ranks it errs by {error:.1e}.")


if __name__ == "__main__":
    main()
