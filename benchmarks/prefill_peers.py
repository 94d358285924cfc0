"""The peers that attend over expanded keys, by the calling convention of `benchmarks.peers`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.inputs import ints
from benchmarks.loading import Peers
from benchmarks.peers import SCALE, Call, Plans, steps

MAX_KEYS = 65536  # in one chunk of vLLM's recipe


class Prefill(NamedTuple):
    q: Tensor  # [tokens, heads, width], like `k` and `v`
    k: Tensor
    v: Tensor
    query_lens: Sequence[int]
    key_lens: Sequence[int]
    causal: bool

    @property
    def even(self) -> bool:
        return len({*self.query_lens}) == len({*self.key_lens}) == 1

    def starts(self) -> list[Tensor]:
        return [ints([*accumulate(n, initial=0)]) for n in (self.query_lens, self.key_lens)]

    def stacked(self) -> list[Tensor]:
        """An even batch's `q`, `k` and `v`, as `[batch, tokens, heads, width]`."""
        return [x.unflatten(0, (len(self.query_lens), -1)) for x in (self.q, self.k, self.v)]


def fa3(peers: Peers, work: Prefill, splits: int = 0) -> Call:
    """With 0 splits it chooses their number itself."""
    query_start, key_start = work.starts()
    return partial(
        peers.fa3.flash_attn_varlen_func,
        work.q, work.k, work.v, max(work.query_lens), query_start, max(work.key_lens), key_start,
        softmax_scale=SCALE, causal=work.causal, num_splits=splits, fa_version=3,
    )  # fmt: skip


def with_padded_values(plan: Callable[[Prefill], Call], work: Prefill) -> Call:
    """For a peer whose values must be as wide as its keys. The padding is not timed."""
    value = work.v.shape[2]
    call = plan(work._replace(v=torch.nn.functional.pad(work.v, (0, work.k.shape[2] - value))))
    return lambda: call()[..., :value]


def fa4(peers: Peers, work: Prefill) -> Call:
    """It cannot split the keys on Hopper."""
    options = {"softmax_scale": SCALE, "causal": work.causal}
    if work.even:
        stacked = work.stacked()
        return lambda: peers.fa4.flash_attn_func(*stacked, **options)[0].flatten(0, 1)
    query_start, key_start = work.starts()
    return lambda: peers.fa4.flash_attn_varlen_func(
        work.q, work.k, work.v, cu_seqlens_q=query_start, cu_seqlens_k=key_start,
        max_seqlen_q=max(work.query_lens), max_seqlen_k=max(work.key_lens), **options,
    )[0]  # fmt: skip


def in_pytorch(backend: SDPBackend, work: Prefill) -> Call:
    """Its causal mask is right only where a request has as many queries as keys."""
    q, k, v = (x.transpose(1, 2) for x in work.stacked())

    def call() -> Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=work.causal, scale=SCALE
            )
        return out.transpose(1, 2).flatten(0, 1)

    return call


def prefillers(peers: Peers, work: Prefill) -> Plans:
    """Those that are loaded and take this batch."""
    key, value = work.k.shape[2], work.v.shape[2]
    fits_fa3 = key == value or (key, value) == (192, 128)
    fa2 = partial(in_pytorch, SDPBackend.FLASH_ATTENTION)
    padded_fa3 = partial(with_padded_values, partial(fa3, peers), work)
    able = [
        ("cuDNN", partial(in_pytorch, SDPBackend.CUDNN_ATTENTION, work), work.even),
        ("FA2", partial(with_padded_values, fa2, work), work.even and value <= key),
        ("FA3", partial(fa3, peers, work), peers.fa3 and fits_fa3),
        # Its own choice splits some batches that already fill the card.
        ("FA3 unsplit", partial(fa3, peers, work, 1), peers.fa3 and fits_fa3 and not work.causal),
        ("FA3 padded", padded_fa3, peers.fa3 and not fits_fa3),
        ("FA4", partial(fa4, peers, work), peers.fa4),
    ]
    return {name: plan for name, plan, usable in able if usable}


def vllm_recipe(
    peers: Peers, q: Tensor, new: Tensor, pages: Tensor, table: Tensor, context: int, kv_b: Tensor
) -> Call:
    """One request: gather, up-project, concatenate, FA3 and merge, for each chunk.

    The gather and the concatenation are PyTorch's here, where vLLM has CUDA kernels of its own.
    """
    heads, page = q.shape[1], pages.shape[1]
    bounds = [(start, min(start + MAX_KEYS, context)) for start in range(0, context, MAX_KEYS)]
    starts = {n: steps(1, n) for n in (len(q), *(stop - start for start, stop in bounds))}

    def attend(latent: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        n = len(latent)
        kv = (latent[:, :512] @ kv_b.T).view(n, heads, 256)
        k = torch.cat([kv[..., :128], latent[:, None, 512:].expand(-1, heads, -1)], -1)
        return peers.fa3.flash_attn_varlen_func(
            q, k, kv[..., 128:], len(q), starts[len(q)], n, starts[n], softmax_scale=SCALE,
            causal=causal, fa_version=3, return_softmax_lse=True,
        )  # fmt: skip

    def call() -> Tensor:
        out, lse = attend(new, True)
        for start, stop in bounds:
            rows = pages.index_select(0, table[start // page : -(-stop // page)]).flatten(0, 1)
            merged = torch.empty_like(out), torch.empty_like(lse)
            peers.merge(merged[0], *attend(rows[: stop - start], False), out, lse, merged[1])
            out, lse = merged
        return out

    return call
