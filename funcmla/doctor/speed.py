"""A few of the benchmark's problems, timed against what the card was just measured to do."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import funcmla as fm
from funcmla.doctor.timing import ceilings, race

Problem = tuple[Callable[[], object], float, float]  # a call, its FLOPs and its bytes
REQUESTS, LENGTH, PAGE_SIZE, SCALE = 128, 4096, 64, 192**-0.5


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _decode(heads: int, stored: torch.dtype) -> Problem:
    keys = REQUESTS * LENGTH
    pages, q = _normal(keys // PAGE_SIZE, PAGE_SIZE, 576).to(stored), _normal(REQUESTS, heads, 576)
    table = torch.randperm(len(pages), dtype=torch.int32, device="cuda").view(REQUESTS, -1)
    batch = fm.host_batch([1] * REQUESTS, [LENGTH] * REQUESTS, table)
    call = partial(fm.mla(SCALE), q, fm.Cache(pages, latent_dim=512, rope_dim=64), batch)
    return call, keys * heads * 2 * (576 + 512), pages.nbytes


def _prefill(heads: int, tokens: int) -> Problem:
    q, k, v = (_normal(tokens, heads, width) for width in (192, 192, 128))
    starts = torch.tensor([0, tokens], dtype=torch.int32, device="cuda")
    attend = partial(fm.varlen_attention, max_query_len=tokens, scale=SCALE, causal=True)
    flops = heads * tokens * (tokens + 1) * (192 + 128)
    return partial(attend, q, k, v, starts, starts), flops, 2 * (k.nbytes + v.nbytes)


ROWS: dict[str, Callable[[], Problem]] = {
    "D1 decode, 16 heads, 128 x 4,096": partial(_decode, 16, torch.bfloat16),
    "D7 decode, 128 heads": partial(_decode, 128, torch.bfloat16),
    "F1 D1 over an e4m3fn cache": partial(_decode, 16, torch.float8_e4m3fn),
    "P2 prefill, 16 heads, 8,192 tokens": partial(_prefill, 16, 8192),
}


def speed() -> Iterator[str]:
    flops_each_us, bytes_each_us = ceilings()
    yield f"measured: {flops_each_us / 1e6:,.0f} TFLOP/s and {bytes_each_us / 1e3:,.0f} GB/s"
    for name, make in ROWS.items():
        call, flops, size = make()
        time, least = race({name: call})[name], max(flops / flops_each_us, size / bytes_each_us)
        yield f"{name}: {time:,.0f} us, {least / time:.0%} of the roofline"
        del call
