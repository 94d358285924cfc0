"""Masks and score changes in plain PyTorch, compiled into the kernels.

Run it with `python examples/mods.py`. Without a GPU, the kernels run in Triton's interpreter.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import funcmla as fm
from funcmla.testing import TOLERANCES

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16 if device == "cuda" else torch.float32
kernels = "auto" if device == "cuda" else "triton"
heads, scale, lengths = 4, 192**-0.5, [300, 120]

# Each request verifies five speculated tokens. Node 0 is the root, and these are the parents.
parents = [-1, 0, 0, 1, 2]
ancestors = torch.eye(len(parents), dtype=torch.bool)
for node, parent in enumerate(parents[1:], 1):
    ancestors[node] |= ancestors[parent]
start = torch.tensor(lengths, device=device) - len(parents)

# Your own mods are written as these are. A captured tensor is read at each call.
window, pinned = fm.sliding_window(64), torch.tensor([4, 16], device=device)
temperature = torch.linspace(0.5, 2, heads, device=device)


def window_with_sinks(request, head, q_pos, k_pos):
    return window(request, head, q_pos, k_pos) | (k_pos < pinned[request])


def tempered(s, request, head, q_pos, k_pos):
    return s / temperature[head]


CHOICES = {
    "sliding window, soft cap": {"mask_mod": window, "score_mod": fm.soft_cap(2)},
    "tree mask, ALiBi": {
        "mask_mod": fm.tree_mask(ancestors.to(device), start),
        "score_mod": fm.alibi(heads),
    },
    "your own": {"mask_mod": window_with_sinks, "score_mod": tempered},
}


def main() -> None:
    torch.manual_seed(0)
    like = {"device": device, "dtype": dtype}
    cache = fm.Cache(torch.randn(7, 64, 576, **like), latent_dim=512, rope_dim=64)
    weights = fm.Weights.from_kv_b(torch.randn(heads * 256, 512, **like) / 22, heads, nope_dim=128)
    batch = fm.host_batch([len(parents)] * 2, lengths, [[0, 1, 2, 3, 4], [5, 6]])
    arguments = torch.randn(2 * len(parents), heads, 192, **like), cache, batch, weights

    plain = fm.attention(scale)(*arguments).out
    for name, mods in CHOICES.items():
        compiled = fm.mla(scale, backend=kernels, **mods)
        out, defined = compiled(*arguments).out, fm.attention(scale, **mods)(*arguments).out
        torch.testing.assert_close(out, defined, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
        print(f"{name}: {', '.join(compiled.lower(*arguments).kernels)}")
        print(f"  differs from plain attention by {(out - plain).abs().max():.1e}", end="")
        print(f", and from the definition by {(out - defined).abs().max():.1e}")

    try:
        fm.mla(scale, score_mod=lambda s, *_: torch.erf(s), backend=kernels)(*arguments)
    except ValueError as refusal:
        print(f"Refused: {refusal}")


if __name__ == "__main__":
    main()
