"""Inputs and comparisons that tests in several files share."""

from dataclasses import replace

import torch

import funcmla as fm

BF16 = torch.bfloat16


def both_forms(case):
    return [replace(case, absorbed=absorbed) for absorbed in (True, False)]


def assert_same_bits(a, b):
    assert torch.equal(a.out, b.out) and torch.equal(a.lse, b.lse)


def ints(device, *lists):
    return [torch.tensor(numbers, dtype=torch.int32, device=device) for numbers in lists]


def long_prefill(context, heads=16, new=2048):
    pages = torch.randn(-(-(context + new) // 64), 64, 576, device="cuda", dtype=BF16)
    table = torch.randperm(len(pages), device="cuda").int()[None]
    kv_b = torch.randn(heads * 256, 512, device="cuda", dtype=BF16) / 512**0.5
    return (
        torch.randn(new, heads, 192, device="cuda", dtype=BF16),
        fm.Cache(pages, latent_dim=512, rope_dim=64),
        fm.host_batch([new], [context + new], table),
        fm.Weights.from_kv_b(kv_b, heads, 128),
    )


def peak_bytes(f, arguments):
    f(*arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    f(*arguments)
    return torch.cuda.max_memory_allocated() - before


def counting_probe(new, length, device, expanded=False, dtype=BF16):
    """Zero queries on rows that hold their position, so an output is the mean visible position."""
    pages = torch.arange(64, device=device).to(dtype)[None, :, None].repeat(1, 1, 576)
    picks = torch.eye(128, 512, dtype=dtype, device=device).repeat(16, 1, 1)
    return (
        pages.new_zeros(new, 16, 192 if expanded else 576),
        fm.Cache(pages, latent_dim=512, rope_dim=64),
        fm.host_batch([new], [length], [[0]]),
        fm.Weights(picks, picks.clone()) if expanded else None,
    )
