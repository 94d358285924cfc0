"""Small calls that between them launch every kernel.

A check runs on one backend and returns tensors, which must equal those from `backend="torch"`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import funcmla as fm
from funcmla.compiler.backends import choose
from funcmla.core.cache import with_pages
from funcmla.core.indexing import E4M3, KeyRanges
from funcmla.core.norm_rope import Constants, Projected
from funcmla.core.paging import bound_to
from funcmla.core.slots import PackedTokens
from funcmla.testing import Case, Inputs, Widths, shard_cache

Check = Callable[[str, torch.device], Sequence[Tensor]]
Storage = torch.dtype | fm.BlockScaled
BF16, PACKED = torch.bfloat16, fm.BlockScaled()
# Rounding to bfloat16 errs by about 4e-3, so ten times that is a wrong answer.
MOST_ERROR = 4e-2


def error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the greatest relative error of any row. Integers that differ count as infinite."""
    errors = []
    for mine, theirs in zip(found, expected, strict=True):
        difference = (mine.double() - theirs.double()).norm(dim=-1)
        size = theirs.double().norm(dim=-1) * theirs.is_floating_point()
        errors.append(torch.where(difference == 0, 0, difference / size).max())
    return float(torch.stack(errors).max())


def comparable(state: Sequence[Tensor]) -> list[Tensor]:
    """An LSE's absolute error is the relative error of its exponential."""
    return [state[0], state[1].double().exp()[..., None]]


def _normal(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, BF16)


def _blank(like: fm.Cache, stored: Storage) -> fm.Cache:
    cache = partial(fm.Cache, latent_dim=like.latent_dim, rope_dim=like.rope_dim)
    if isinstance(stored, fm.BlockScaled):
        shape = *like.pages.shape[:2], stored.width(like.latent_dim, like.rope_dim)
        return cache(like.pages.new_zeros(shape, dtype=torch.uint8), format=stored)
    return cache(torch.zeros_like(like.pages, dtype=stored), scale=None if stored == BF16 else 0.25)


def _inputs(case: Case, device: torch.device, stored: Storage = BF16) -> Inputs:
    values = case.values(BF16, device)
    inputs = case.inputs(values=values)
    if stored == BF16:
        return inputs
    whole = replace(case, query_lens=case.seq_lens).inputs(values=values).batch
    rows, blank = torch.cat(values.sequences), _blank(inputs.cache, stored)
    return inputs._replace(cache=fm.append(blank, whole, rows, donate=True, backend="torch"))


def decode(
    stored: Storage, backend: str, device: torch.device, page_size: int = 64
) -> list[Tensor]:
    """Requests of 16, 32 and 64 rows take different tiles."""
    results = []
    for new in (1, 2, 4):
        case = Case((new, new), (333, 70), page_size=page_size, absorbed=True)
        attend = fm.jit(fm.attention(case.scale), backend=backend)
        results += comparable(attend(*_inputs(case, device, stored)))
    return results


def prefill(backend: str, device: torch.device) -> list[Tensor]:
    """A chunked prompt, and then few queries on long keys, which are split.

    The last has more blocks than Hopper has cores, so its programs draw them from a counter.
    """
    results = []
    for query_lens, seq_lens, max_keys, heads in (
        ((150, 3), (300, 40), 192, 1),
        ((9,), (3000,), 4096, 1),
        ((9, 20), (3000, 200), 4096, 1),
        ((3,), (20,), 4096, 150),
    ):
        case = Case(query_lens, seq_lens, heads, page_size=64)
        attend = fm.jit(fm.chunked(fm.attention(case.scale), max_keys), backend=backend)
        results += comparable(attend(*_inputs(case, device)))
    return results


def prefix(backend: str, device: torch.device) -> list[Tensor]:
    """A shared prefix whose length is on the device, and which may be empty."""
    results = []
    for length in (130, 0):
        shared = (fm.Prefix((0, 1, 2), length),)
        case = Case((1, 1, 1), (333, 170, 200), page_size=64, absorbed=True, prefixes=shared)
        attend = fm.jit(fm.shared_prefix(fm.attention(case.scale)), backend=backend)
        results += comparable(attend(*case.inputs(BF16, device, on_device=True)))
    return results


def invariant(backend: str, device: torch.device) -> list[Tensor]:
    """Requests of several segments are split, and the projections are kernels too."""
    case = Case((1, 1, 1), (1300, 70, 600), page_size=64)
    attend = fm.mla(case.scale, backend=backend, invariant=backend != "torch")
    return comparable(attend(*_inputs(case, device)))


def mods(backend: str, device: torch.device) -> list[Tensor]:
    case, document = Case((1, 70), (200, 150), heads=2, page_size=64), torch.arange(200) // 50
    document, window = document.to(device), fm.sliding_window(40)

    def mask(request: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        shown: Tensor = window(request, head, q, k) & (document[q] == document[k])
        return shown

    results = []
    for mask_mod in (mask, window):
        attend = fm.attention(case.scale, mask_mod=mask_mod, score_mod=fm.soft_cap(3))
        routed = fm.route(fm.absorb(attend), attend, rule=lambda new, _: new == 1)
        results += comparable(fm.jit(routed, backend=backend)(*_inputs(case, device)))
    return results


def backward(backend: str, device: torch.device) -> list[Tensor]:
    """Expanded keys, then the same with mods, then the absorbed form over a selection."""
    results: list[Tensor] = []
    case = Case((70, 2), (200, 40), heads=2, page_size=64)
    q, cache, batch, weights = _inputs(case, device)
    positions = torch.arange(72 * 20, dtype=torch.int32, device=device).view(72, 20) * 7 % 39
    options: Any = {"mask_mod": fm.sliding_window(90), "score_mod": fm.soft_cap(3)}
    for own, mods in ((batch, {}), (batch, options), (fm.select(batch, positions), {})):
        leaves = [x.detach().requires_grad_() for x in (q, cache.pages)]
        attend = fm.jit(fm.attention(case.scale, **mods), backend=backend)
        with torch.enable_grad():
            out, _ = attend(leaves[0], with_pages(cache, leaves[1]), own, weights)
        results += torch.autograd.grad(out, leaves, _normal(device, *out.shape))
    return results


def sparse(stored: Storage, backend: str, device: torch.device) -> list[Tensor]:
    """With few heads and with many, and on one rank's share of the keys."""
    results = []
    positions = torch.arange(3 * 200, dtype=torch.int32, device=device).view(3, 200) * 7 % 350
    for heads, world in ((16, 1), (64, 2)):
        case = Case((1, 2), (333, 70), heads, page_size=64, absorbed=True)
        q, cache, batch, _ = _inputs(case, device, stored)
        if world > 1:
            cache, batch = shard_cache(cache, batch, world)[0]
        attend = fm.jit(fm.attention(case.scale), backend=backend)
        results += comparable(attend(q, cache, fm.select(batch, positions)))
    return results


def indexer(backend: str, device: torch.device) -> list[Tensor]:
    """Whole numbers make every score exact, so that the lists must be equal."""
    case = Case((1, 3), (700, 90), 32, Widths(128, 0), page_size=64, absorbed=True)
    q, cache, batch, _ = _inputs(case, device)
    q, gates = (q * 2).round(), _normal(device, 4, 32).round().float()
    cache.pages.mul_(2).round_()
    chosen = fm.indexer(64, backend=backend)(q, cache, batch, gates)
    ops, keys = choose(backend, q), cache.pages.nan_to_num().to(E4M3)
    ends = torch.full((4,), 100, dtype=torch.int32, device=device)
    ranges = KeyRanges(keys, torch.ones(keys.shape[:2], device=device), None, None, ends)
    scores = ops.score_ranges(q.to(E4M3), gates, ranges, 100)
    return [*chosen, *ops.keep_best(8, chosen), scores]


def append_and_gather(backend: str, device: torch.device) -> list[Tensor]:
    results, case = [], Case((70, 3), (70, 3), page_size=64)
    (_, like, batch, _), rows = _inputs(case, device), _normal(device, 73, 576)
    for stored in (BF16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, PACKED):
        cache = fm.append(_blank(like, stored), batch, rows, donate=True, backend=backend)
        results += [cache.pages.view(torch.uint8), fm.gather(cache, batch, backend=backend).rows]
    return results


def slots(backend: str, device: torch.device) -> list[Tensor]:
    """The writes and reads of vLLM's drop-ins, which are given addresses."""
    rows, token = _normal(device, 20, 576), torch.arange(20, device=device)
    cache = fm.Cache(rows.new_zeros(2, 16, 576), latent_dim=512, rope_dim=64)
    ops, out = choose(backend, rows), torch.zeros_like(rows)
    ops.write_slots(cache, (token + 16) % 32, rows[:, :512], rows[:, 512:])
    table, starts = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[1, 0]], [0, 20]))
    ops.read_tokens(cache, table, PackedTokens(token.int() * 0, starts, None), out)
    return [cache.pages, out]


def layer(backend: str, device: torch.device) -> list[Tensor]:
    """The norm, RoPE and the cache write of `mla_layer`."""
    q, like, batch, _ = _inputs(Case((1, 5), (70, 5), page_size=64), device)
    cache, frequencies = _blank(like, BF16), torch.logspace(0, -4, 32, device=device)
    rows, weight = _normal(device, 6, 576), _normal(device, 512)
    new = Projected(q, rows, weight, None, frequencies, None, Constants("adjacent", 1.0, 1e-6))
    choose(backend, q).norm_rope_append(cache, bound_to(cache, batch), new)
    return [q, cache.pages]


def merge_and_sinks(backend: str, device: torch.device) -> list[Tensor]:
    outs, lses = _normal(device, 2, 5, 16, 128), _normal(device, 2, 5, 16).float()
    merged = fm.merge(*map(fm.State, outs, lses), backend=backend)
    return comparable(merged) + comparable(fm.with_sinks(merged, lses[0, 0], backend=backend))


# The slowest to compile come first, since they run side by side.
CHECKS: dict[str, Check] = {
    "decode": partial(decode, BF16),
    "backward": backward,
    "decode-e4m3fn": partial(decode, torch.float8_e4m3fn),
    "decode-e4m3fnuz": partial(decode, torch.float8_e4m3fnuz),
    "decode-packed": partial(decode, PACKED),
    "decode-pages": partial(decode, BF16, page_size=1),
    "invariant": invariant,
    "prefix": prefix,
    "mods": mods,
    "prefill": prefill,
    "sparse": partial(sparse, BF16),
    "sparse-e4m3fn": partial(sparse, torch.float8_e4m3fn),
    "sparse-packed": partial(sparse, PACKED),
    "indexer": indexer,
    "append": append_and_gather,
    "slots": slots,
    "layer": layer,
    "merge": merge_and_sinks,
}


def definition_error(device: torch.device) -> float:
    """Returns the error of PyTorch's own attention, which judges the kernels, against float64."""
    case = Case((1, 40), (333, 70), page_size=64)
    values = case.values(BF16, device)
    state = fm.mla(case.scale, backend="torch")(*case.inputs(values=values))
    return error(comparable(state), comparable(case.expected(values)))
