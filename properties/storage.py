"""Quantised caches, written and read by arithmetic of their own and not the library's.

A storage is None for plain pages, a number for float8 pages with that scale, or a `BlockScaled`.
"""

from dataclasses import replace

import torch

import funcmla as fm

E4M3 = torch.float8_e4m3fn


def quantise(latent, spec):
    """e4m3 codes and each block's float32 scale. The CPU does it, as its division is exact."""
    blocks = latent.cpu().float().unflatten(-1, (-1, spec.block))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / 448
    if spec.power_of_two:
        scales = (2 ** scales.double().log2().ceil()).float()
    return (blocks / scales[..., None]).clamp(-448, 448).to(E4M3).flatten(-2), scales


def pack(rows, latent_dim, spec):
    """The uint8 pages that hold `[pages, page_size, latent + rope]` rows."""
    parts = *quantise(rows[..., :latent_dim], spec), rows[..., latent_dim:].cpu().bfloat16()
    parts = [part.contiguous().view(torch.uint8) for part in parts if part.shape[-1]]
    if spec.scales == "row":
        return torch.cat(parts, -1).to(rows.device)
    pages = torch.cat([part.flatten(1) for part in parts], 1)
    return pages.unflatten(1, (rows.shape[1], -1)).to(rows.device)


def converted(cache, storage):
    """A plain cache's rows in another storage. NaN stays NaN, in the scales too."""
    if storage is None:
        return cache
    if isinstance(storage, fm.BlockScaled):
        return replace(cache, pages=pack(cache.pages, cache.latent_dim, storage), format=storage)
    pages = (cache.pages.cpu().float() / storage).to(E4M3)
    return replace(cache, pages=pages.to(cache.pages.device), scale=storage)


def rounded(rows, latent_dim, storage):
    """The float64 values that a storage holds for some rows."""
    if storage is None:
        return rows.double()
    if not isinstance(storage, fm.BlockScaled):
        return (rows.cpu().float() / storage).to(E4M3).double().to(rows.device) * storage
    codes, scales = quantise(rows[..., :latent_dim], storage)
    latent = codes.double() * scales.double().repeat_interleave(storage.block, -1)
    return torch.cat([latent.to(rows.device), rows[..., latent_dim:].bfloat16().double()], -1)


def uneven(rows, latent_dim, storage):
    """Rows whose blocks differ in size, so that a scale read from the wrong place shows."""
    if not isinstance(storage, fm.BlockScaled):
        return rows
    generator = torch.Generator().manual_seed(len(rows))
    steps = torch.randint(4, (len(rows), latent_dim // storage.block), generator=generator)
    factors = (0.5**steps).repeat_interleave(storage.block, 1).to(rows)
    return torch.cat([rows[:, :latent_dim] * factors, rows[:, latent_dim:]], 1)
