"""Arguments for the sparse drop-ins, each with the result that float64 arithmetic gives."""

import math

import torch

import funcmla as fm
from properties.storage import E4M3, pack, quantise, rounded, uneven
from tests.helpers import BF16

SCALE, PAGES = 0.05, 5
INDEX_KEYS = fm.BlockScaled(scales="page")


def pack_v4(rows, page_size):
    """Pages of 584-byte rows, each rounded up to a multiple of 576 bytes, and what they hold."""
    codes, scales = quantise(rows[:, :448], fm.BlockScaled(64))
    exponents = torch.nn.functional.pad(scales.log2().round() + 127, (0, 1), value=255)
    values = torch.cat([codes.view(torch.uint8), rows[:, 448:].contiguous().view(torch.uint8)], 1)
    parts = [part.to(torch.uint8).view(PAGES, -1) for part in (values, exponents)]
    spare = torch.zeros(PAGES, -page_size * 584 % 576, dtype=torch.uint8)
    return torch.cat([*parts, spare], 1), rounded(rows, 448, fm.BlockScaled(64))


def cache_of(size, page_size, device):
    """A cache with rows of `size` bytes, or None for bfloat16, and their values. Slot 0 is NaN."""
    rows = torch.randn(PAGES * page_size, 576 if size in (None, 656) else 512).to(BF16)
    rows = uneven(rows, 512, fm.BlockScaled(64))
    rows[0] = math.nan
    if size is None:
        pages, held = rows, rows.double()
    elif size == 584:
        pages, held = pack_v4(rows, page_size)
    else:
        pages, held = pack(rows[None], 512, fm.BlockScaled()), rounded(rows, 512, fm.BlockScaled())
    pages = pages.to(device).view(PAGES, -1)[:, : page_size * (size or 576)]
    return pages.unflatten(1, (page_size, 1, -1)), held


def lists_of(tokens, k, slots, beyond):
    """Lists with repeats and holes. The second is empty. `beyond` adds entries that name no row."""
    lists = torch.randint(1, slots, (tokens, k), dtype=torch.int32)
    lists[torch.rand(tokens, k) < 0.3], lists[1] = -1, -1
    if beyond:
        lists[:, 1], lists[:, 3], lists[:, 4] = slots, 2**31 - 1, -7
    return lists


def listed_rows(held, lists, lengths):
    """Each token's rows. One length may serve several tokens."""
    counts = [None] if lengths is None else lengths.tolist()
    each = [n for n in counts for _ in range(len(lists) // len(counts))]
    cut = [own[:n] for own, n in zip(lists, each, strict=True)]
    return [held[own[(own >= 0) & (own < len(held))]] for own in cut]


def attention_over(q, rows, sinks):
    """FlashMLA's `(out, max_logits, lse)`, for one set of rows to each token."""
    results = []
    for query, own in zip(q.cpu().double(), rows, strict=True):
        scores = SCALE * query @ own.T
        total = scores.exp().sum(1)
        out = scores.exp() @ own[:, :512] / (total + (0 if sinks is None else sinks.exp()))[:, None]
        empty = torch.zeros_like(out), total - math.inf, total + math.inf
        results.append((out, scores.amax(1), total.log()) if len(own) else empty)
    return [torch.stack(parts).to(q.device) for parts in zip(*results, strict=True)]


def sinks_of(heads):
    sinks = 3 + 2 * torch.randn(heads)
    sinks[:2] = torch.tensor([-math.inf, math.inf])
    return sinks


def moved(call, device):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in call.items()}


def sparse_prefill_call(device, *, heads=16, k=21, options=True, beyond=True):
    q, (pages, held) = torch.randn(4, heads, 576).to(device, BF16), cache_of(None, 64, device)
    lists = lists_of(4, k, len(held), beyond)
    lengths, sinks = (
        (torch.tensor([k // 2, 3, k, 0]).int(), sinks_of(heads)) if options else (None, None)
    )
    call = {"q": q, "kv": pages.flatten(0, 1), "indices": lists[:, None], "sm_scale": SCALE}
    call |= {"attn_sink": sinks, "topk_length": lengths}
    return moved(call, device), attention_over(q, listed_rows(held, lists, lengths), sinks)


def sparse_decode_call(
    device, size=656, *, heads=16, k=21, sinks=True, lengths=True, extra=False, beyond=True
):
    """Two requests of two queries each."""
    sinks, sources = sinks_of(heads) if sinks else None, []
    names = [
        ("k_cache", "indices", "topk_length"),
        ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
    ]
    call = {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "attn_sink": sinks}
    for i, own in enumerate(names[: 1 + extra]):
        pages, held = cache_of(size, (64, 2)[i], device)
        lists = lists_of(4, k * (1 + i), len(held), beyond)
        counts = torch.tensor([[k, k // 3], [k + 2, 0]][i]).int() if lengths else None
        call |= dict(zip(own, (pages, lists.view(2, 2, -1), counts), strict=True))
        sources.append(listed_rows(held, lists, counts))
    q = torch.randn(2, 2, heads, held.shape[1]).to(device, BF16)
    call |= {"q": q, "tile_scheduler_metadata": None, "softmax_scale": SCALE}
    call |= {"is_fp8_kvcache": size is not None} | (
        {"kv_format": "V32_NO_ROPE"} if size == 528 else {}
    )
    out, _, lse = attention_over(q.flatten(0, 1), map(torch.cat, zip(*sources, strict=True)), sinks)
    return moved(call, device), (out.unflatten(0, (2, 2)), lse.unflatten(0, (2, 2)).mT)


def index_inputs(tokens, keys):
    """Whole numbers and powers of two, so that every logit is exact."""
    q, rows = (torch.randint(-2, 3, shape).float() for shape in ((tokens, 32, 128), (keys, 128)))
    rows, weights = uneven(rows, 128, INDEX_KEYS), torch.randint(-4, 5, (tokens, 32)) / 4
    logits = (weights.double()[..., None] * (q.double() @ rows.double().T).clamp(min=0)).sum(1)
    return q.to(E4M3), rows, weights, logits.float()


def logits_call(device):
    """The expected rows hold only the columns that have a meaning."""
    q, rows, weights, logits = index_inputs(4, 300)
    (codes, scales), bounds = quantise(rows, INDEX_KEYS), [(0, 1), (0, 131), (131, 300), (140, 140)]
    starts, ends = torch.tensor(bounds, dtype=torch.int32).T.contiguous()
    call = {"q": (q.to(device), None), "kv": (codes.to(device), scales[:, 0].to(device))}
    call |= {"weights": weights, "cu_seq_len_k_start": starts, "cu_seq_len_k_end": ends}
    expected = [row[start:end] for row, (start, end) in zip(logits, bounds, strict=True)]
    return moved(call | {"max_seqlen_k": 256}, device), expected


def paged_logits_call(device):
    q, rows, weights, logits = index_inputs(4, 6 * 64)
    table, ends = torch.randperm(6).int().view(2, 3), torch.tensor([[149, 150], [1, 2]]).int()
    call = {"q": (q.unflatten(0, (2, 2)).to(device), None), "weights": weights}
    call |= {"kv_cache": pack(rows.view(6, 64, 128), 128, INDEX_KEYS)[:, :, None]}
    call |= {"context_lens": ends, "block_table": table, "schedule_meta": None}
    by_position = [row.view(6, 64)[table[token // 2]].flatten() for token, row in enumerate(logits)]
    expected = [row[:end] for row, end in zip(by_position, ends.flatten(), strict=True)]
    return moved(call | {"max_context_len": 256}, device), expected
