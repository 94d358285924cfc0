"""The indexer's definition: which keys score best for each token, in PyTorch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float32, Int32
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, locate, ranges
from funcmla.core.cache import Cache, check_operand, format_of
from funcmla.core.call import check_tokens
from funcmla.core.lengths import DeviceLengths
from funcmla.core.paging import bound_to, capacity
from funcmla.core.pytree import describe
from funcmla.core.selection import rows_at

E4M3 = torch.float8_e4m3fn
# Keys and products that are in memory at once, so that neither grows with the context.
KEYS_AT_ONCE, MAX_PRODUCTS = 4096, 2**22


class Selection(NamedTuple):
    """Each token's best keys, by ascending position. Past the last, they are -1 and score -inf."""

    positions: Int32[Tensor, "tokens k"]
    scores: Float32[Tensor, "tokens k"]

    def __repr__(self) -> str:
        return f"Selection(positions={describe(self.positions)}, scores={describe(self.scores)})"


class IndexCall(NamedTuple):
    q: Tensor
    gates: Tensor
    cache: Cache
    batch: Batch

    @property
    def device(self) -> torch.device:
        return self.q.device


class KeyRanges(NamedTuple):
    """Float8 keys outside a `Cache`. Token t scores its request's from `starts[t]` to `ends[t]`."""

    keys: Tensor  # e4m3 [pages, page_size, width]
    scales: Tensor  # float32 [pages, page_size]
    table: Tensor | None  # a row for each of equally long requests; None: one, with pages in order
    starts: Tensor | None  # None: from key 0
    ends: Tensor


def checked_index_call(q: Tensor, cache: Cache, batch: Batch, gates: Tensor) -> IndexCall:
    batch = bound_to(cache, batch)
    checks.tensor("q", q, ("tokens", "heads", "width"), (*checks.COMPUTE_DTYPES, E4M3))
    checks.tensor("gates", gates, ("tokens", "heads"))
    if cache.rope_dim:
        raise ValueError(
            f"cache has rope_dim={cache.rope_dim}, but index keys are stored whole; build it with "
            "latent_dim as their width and rope_dim=0"
        )
    if q.shape[2] != cache.latent_dim or not q.shape[1]:
        raise ValueError(
            f"q has shape {list(q.shape)}; it must be [tokens, heads >= 1, {cache.latent_dim}], "
            "as wide as the cache's keys"
        )
    if gates.shape != q.shape[:2]:
        raise ValueError(
            f"gates has shape {list(gates.shape)}; it must be [tokens, heads] = {list(q.shape[:2])}"
        )
    if batch.selected is not None:
        raise ValueError("batch has a selection, which the indexer cannot obey; pass the plain one")
    check_tokens("q", len(q), batch)
    checks.same_device("q", q, "cache.pages", cache.pages)
    checks.same_device("gates", gates, "q", q)
    if q.dtype != E4M3:
        check_operand("q", q, cache)
    return IndexCall(q, gates, cache, batch)


def nothing_selected(tokens: int, k: int, device: torch.device) -> Selection:
    positions = torch.full((tokens, k), -1, dtype=torch.int32, device=device)
    return Selection(positions, torch.full_like(positions, -math.inf, dtype=torch.float32))


def side_by_side(*parts: Selection) -> Selection:
    return Selection(*(torch.cat(columns, 1) for columns in zip(*parts, strict=True)))


def keep_best(k: int, candidates: Selection) -> Selection:
    """Returns the best of k or more candidates, whose real positions ascend."""
    positions, scores = candidates
    real = (positions >= 0) & ~scores.isnan()
    # Twice sorted, so that a real key that scores -inf comes before padding.
    order = (~real).byte().argsort(dim=1, stable=True)
    ranked = scores.masked_fill(~real, -math.inf).gather(1, order)
    best = order.gather(1, ranked.argsort(dim=1, descending=True, stable=True)[:, :k])
    best = best.masked_fill(~real.gather(1, best), real.shape[1]).sort(1).values
    padded = side_by_side(candidates, nothing_selected(len(positions), 1, positions.device))
    return Selection(*(part.gather(1, best) for part in padded))


def index_scores(q: Tensor, gates: Tensor, keys: Tensor) -> Tensor:
    """Returns `[tokens, keys]` scores.

    Summed in float64 and then rounded, they do not depend on the blocking of the products.
    """
    products = einsum(q.double(), keys.double(), "token head width, key width -> token head key")
    return einsum(
        gates.double(), products.relu(), "token head, token head key -> token key"
    ).float()


@torch.no_grad()
def best_keys(k: int, call: IndexCall) -> Selection:
    """Returns the best of this rank's keys."""
    q, gates, cache, batch = call.q, call.gates, call.cache, call.batch
    (requests, q_pos), held = locate(batch), 0
    found, blocks = nothing_selected(len(q), k, q.device), []
    for request, own, keys in _blocks(call):
        best = nothing_selected(len(own), k, q.device)
        for start in range(keys.start, keys.stop, KEYS_AT_ONCE):
            local = torch.arange(start, min(start + KEYS_AT_ONCE, keys.stop), device=q.device)
            rows, k_pos = rows_at(
                cache, batch, local.new_full((1,), request), batch.shard.position(local)
            )
            values = format_of(cache).dequantise(rows, cache.scale, torch.float64)
            scores = index_scores(_take(q, own), gates[own], values)
            seen = torch.where(k_pos <= q_pos[own, None], k_pos, -1).int()
            best = keep_best(k, side_by_side(best, Selection(seen, scores)))
        blocks.append((own.masked_fill(requests[own] != request, len(q)), best))
        # A `device_batch` gives every request `max_query_len` rows, most of which may be idle.
        if (held := held + len(own)) > len(q):
            found, blocks, held = _placed(found, blocks), [], 0
    return _placed(found, blocks)


def _placed(found: Selection, blocks: list[tuple[Tensor, Selection]]) -> Selection:
    """Returns `found` with the rows that blocks made for some tokens. One past the last is idle."""
    if not blocks:
        return found
    tokens, lists = zip(*blocks, strict=True)
    made = torch.cat(tokens)
    rows = torch.arange(len(made) + len(found.positions) + 1, device=made.device)
    row = rows[len(made) :].scatter_reduce(0, made, rows[: len(made)], "amin")[:-1]
    return Selection(*(torch.cat(part)[row] for part in zip(*lists, found, strict=True)))


def _take(q: Tensor, tokens: Tensor) -> Tensor:
    """PyTorch cannot index float8."""
    return q.view(torch.uint8)[tokens].view(E4M3) if q.dtype == E4M3 else q[tokens]


def _blocks(call: IndexCall) -> Iterator[tuple[int, Tensor, range]]:
    """Yields a request, some tokens that may be its own, and the local keys that they may see."""
    batch, (tokens, heads, _) = call.batch, call.q.shape
    step, lengths = max(1, MAX_PRODUCTS // (heads * KEYS_AT_ONCE)), batch._lengths
    if isinstance(lengths, DeviceLengths):
        starts, keys = ranges(batch).query_start, range(capacity(call.cache, batch))
        each = torch.arange(lengths.max_query_len, device=call.device)
        for request in range(lengths.count if tokens else 0):
            for some in each.split(step):
                yield request, (starts[request] + some).clamp(0, tokens - 1), keys
        return
    for i in lengths.query_lens.nonzero()[0].tolist():
        first, last = lengths.starts[i : i + 2].tolist()
        for start in range(first, last, step):
            stop = min(start + step, last)
            bounds = lengths.key_from[i], min(lengths.key_to[i], lengths.seq_lens[i] - last + stop)
            keys = range(*(batch.shard.local_len(int(n)) for n in bounds))
            yield lengths.first + i, torch.arange(start, stop, device=call.device), keys


@torch.no_grad()
def score_ranges(q: Tensor, gates: Tensor, found: KeyRanges, width: int) -> Tensor:
    """Returns each token's scores from column 0 on, and -inf past them. It reads the ranges."""
    out = torch.full((len(q), width), -math.inf, dtype=torch.float32, device=q.device)
    (pages, size, _), table = found.keys.shape, found.table
    starts = [0] * len(q) if found.starts is None else found.starts.tolist()
    reach = size * (pages if table is None else table.shape[1] * (pages > 0))
    for token, (start, end) in enumerate(zip(starts, found.ends.tolist(), strict=True)):
        start = max(start, 0)
        key = torch.arange(start, max(min(end, start + width, reach), start), device=q.device)
        page, own = key // size, slice(token, token + 1)
        if table is not None:
            page = table[token // (len(q) // len(table)), page].clamp(0, pages - 1)
        keys = found.keys.view(torch.uint8)[page, key % size].view(E4M3).double()
        keys *= found.scales[page, key % size, None]
        out[own, : len(key)] = index_scores(q[own], gates[own], keys)
    return out
