"""Inputs that the tests of sparse attention share. They have DeepSeek's widths on a GPU."""

import torch

import funcmla as fm
from funcmla.testing import Case, Widths
from properties.settings import BF16, F32, Setting
from properties.sparse_cases import Indexed, Sparse


def sparse_step(backend, device, query_lens, seq_lens, *, packed=False, k=21, **options):
    on_gpu = device == "cuda"
    sizes = (16, Widths(), 64) if on_gpu else (2, Widths(32, 16, 16, 16), 16)
    storage = fm.BlockScaled(128 if on_gpu else 16) if packed else None
    setting = Setting(backend, device, BF16 if on_gpu else F32)
    return Sparse(setting, Case(query_lens, seq_lens, *sizes, **options), storage, k)


def index_step(backend, device, query_lens, seq_lens, *, k=21, seed=0):
    """Packed keys and float8 queries, as a model has them, but with exact scores."""
    heads, width, page_size = (32, 128, 64) if device == "cuda" else (2, 32, 16)
    case = Case(query_lens, seq_lens, heads, Widths(width, 0, 1, 1), page_size, True, seed=seed)
    storage = fm.BlockScaled(width, scales="page")
    return Indexed(Setting(backend, device, BF16), case, storage, k, True, True)


def best_positions(indexed):
    """The lists that exact scores must give."""
    lists = []
    for scores, _ in indexed.scores():
        best = scores.argsort(descending=True, stable=True)[: indexed.k].sort().values
        lists.append([*best.tolist(), *[-1] * (indexed.k - len(best))])
    return lists


def scoring(scores, device, dtype=BF16, tokens=1):
    """`q`, a cache and `gates` under which the key in slot t has `scores[t]`, if that is >= 0."""
    pages = torch.zeros(-(-len(scores) // 64), 64, 128, dtype=dtype, device=device)
    pages.view(-1, 128)[: len(scores), 0] = torch.as_tensor(scores, dtype=dtype, device=device)
    q, gates = pages.new_zeros(tokens, 32, 128), torch.zeros(tokens, 32, device=device)
    q[:, 0, 0] = gates[:, 0] = 1
    return q, fm.Cache(pages, latent_dim=128, rope_dim=0), gates
