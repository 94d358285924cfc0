"""Arguments as engines pass them to the originals, and float64 references."""

import itertools
import math

import torch

from funcmla.interop import flash_mla
from funcmla.interop._vllm_cache import float8_of
from funcmla.testing import TOLERANCES

LATENT, ROPE, HEADS, PAGE, SCALE = 32, 16, 4, 5, 0.2
WIDTH = LATENT + ROPE


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(lengths, device):
    return ints([0, *itertools.accumulate(lengths)], device)


def exact(q, k, v, scale, causal, empty):
    """One request's out, [queries, heads, value], and LSE, [heads, queries]."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if causal:
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    out, lse = (
        torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v),
        scores.logsumexp(-1),
    )
    return out, lse.masked_fill(lse.isinf(), empty)


def exact_packed(queries, keys, values, scale, causal, empty):
    each = [exact(*qkv, scale, causal, empty) for qkv in zip(queries, keys, values, strict=True)]
    return torch.cat([out for out, _ in each]), torch.cat([lse for _, lse in each], 1)


def assert_close(found, expected):
    tolerance = TOLERANCES[torch.float32]
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.dtype == torch.float32
        torch.testing.assert_close(mine.cpu().double(), theirs, atol=tolerance, rtol=tolerance)


def paged(sequences, device):
    """Shuffled pages that hold NaN wherever no key is, and a table with stray unused entries."""
    width = max(-(-len(rows) // PAGE) for rows in sequences) + 1
    table = torch.randperm(len(sequences) * width, dtype=torch.int32).view(-1, width)
    pages = torch.full((table.numel(), PAGE, *sequences[0].shape[1:]), math.nan)
    for entries, rows in zip(table, sequences, strict=True):
        position = torch.arange(len(rows))
        pages[entries[position // PAGE], position % PAGE] = rows
        entries[-(-len(rows) // PAGE) :] = 2**30
    return pages.to(device), table.to(device)


def mla_call(device, lengths=(7, 3), queries=1, groups=1):
    """Keyword arguments for `flash_mla_with_kvcache`, and each request's keys."""
    sequences = [torch.randn(length, groups, WIDTH) for length in lengths]
    pages, table = paged(sequences, device)
    call = {
        "q": torch.randn(len(lengths), queries, HEADS, WIDTH).to(device),
        "k_cache": pages,
        "block_table": table,
        "cache_seqlens": ints(lengths, device),
        "head_dim_v": LATENT,
        "tile_scheduler_metadata": flash_mla.get_mla_metadata()[0],
    }
    return call, sequences


def exact_mla(q, sequences, scale, causal):
    pairs = zip(q, sequences, strict=True)
    each = [exact(mine, k, k[..., :LATENT], scale, causal, math.inf) for mine, k in pairs]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]


def varlen_call(device, query_lens=(5, 3, 0, 4, 1), key_lens=(9, 0, 3, 2, 70)):
    """Keyword arguments that both varlen functions take, and q, k and v split by request."""
    q = torch.randn(sum(query_lens), HEADS, WIDTH).to(device)
    k, v = torch.randn(sum(key_lens), 2, WIDTH + LATENT).to(device).split([WIDTH, LATENT], -1)
    call = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": starts(query_lens, device),
        "cu_seqlens_k": starts(key_lens, device),
        "max_seqlen_q": max(query_lens),
        "max_seqlen_k": max(key_lens),
    }
    return call, (q.split(query_lens), k.split(key_lens), v.split(key_lens))


def decode_call(device, q, query_lens, sequences):
    pages, table = paged(sequences, device)
    return {
        "q": q[..., LATENT:],
        "k": pages[..., LATENT:],
        "v": pages[..., :LATENT],
        "q_v": q[..., :LATENT],
        "max_seqlen_q": max(query_lens),
        "cu_seqlens_q": starts(query_lens, device),
        "max_seqlen_k": max(map(len, sequences)),
        "seqused_k": ints([len(rows) for rows in sequences], device),
        "block_table": table,
        "softmax_scale": SCALE,
        "return_softmax_lse": True,
        "fa_version": 3,
    }


def decode_case(device, causal):
    query_lens = (3, 1, 0, 2, 3)
    sequences = [torch.randn(length, 1, WIDTH) for length in (23, 0, 4, 1, 8)]
    q, values = torch.randn(9, HEADS, WIDTH).to(device), [k[..., :LATENT] for k in sequences]
    expected = exact_packed(q.split(query_lens), sequences, values, SCALE, causal, -math.inf)
    return q, query_lens, sequences, expected


def merge_call(device):
    """Tokens 0 to 2 have an empty prefix, suffix or both, with NaN for an output."""
    outs, lses = torch.randn(2, 6, HEADS, LATENT), torch.randn(2, 6, HEADS).mT * 3
    for side, token, marker in ((0, 0, 1), (1, 1, -1), (0, 2, -1), (1, 2, 1)):
        outs[side, token], lses[side, :, token] = math.nan, marker * math.inf
    logs = lses.double().masked_fill(lses.isinf(), -math.inf)
    shares = logs.softmax(0).nan_to_num().mT[..., None]
    expected = (outs.nan_to_num() * shares).sum(0), logs.logsumexp(0)
    outs, lses = outs.to(device), lses.to(device)
    call = {
        "output": torch.full_like(outs[0], math.nan),
        "prefix_output": outs[0],
        "prefix_lse": lses[0],
        "suffix_output": outs[1],
        "suffix_lse": lses[1],
        "output_lse": torch.full((HEADS, 6), math.nan, device=device),
    }
    return call, expected


FORMATS = [
    ("auto", torch.bfloat16),
    ("fp8", torch.uint8),
    ("fp8_e4m3", torch.float8_e4m3fn),
    ("fp8", torch.float8_e4m3fnuz),
]
# More than one block of the kernels' columns, with the rope columns across the boundary.
CACHED_LATENT, CACHED_WIDTH = 250, 270


def strided_cache(dtype, device):
    """A buffer, the cache of 6 pages that is a view into it, and the dtype of its values."""
    meaning = float8_of(torch.device(device)) if dtype == torch.uint8 else dtype
    buffer = torch.randn(6, 2, PAGE, CACHED_WIDTH + 3).to(meaning).view(dtype).to(device)
    return buffer, buffer[:, 1, :, :CACHED_WIDTH], meaning


def write_call(device, name="auto", dtype=torch.bfloat16):
    buffer, cache, meaning = strided_cache(dtype, device)
    rows = (torch.randn(7, CACHED_WIDTH) * 50).bfloat16().to(device)
    call = {
        "kv_c": rows[:, :CACHED_LATENT],
        "k_pe": rows[:, CACHED_LATENT:].contiguous(),
        "kv_cache": cache,
        "slot_mapping": torch.tensor([7, -1, 0, 28, -1], device=device),
        "kv_cache_dtype": name,
        "scale": torch.tensor(0.3, device=device),
    }
    return call, buffer, meaning


def read_call(device, name="auto", dtype=torch.bfloat16):
    _, cache, meaning = strided_cache(dtype, device)
    call = {
        "src_cache": cache,
        "dst": torch.full((14, CACHED_WIDTH + 2), 7, dtype=torch.bfloat16, device=device)[:, 2:],
        "block_table": ints([[4, 0, 2], [9, 9, 9], [5, 1, -1]], device),
        "cu_seq_lens": starts([8, 0, 4], device),
        "token_to_seq": ints([0] * 8 + [2] * 4 + [99], device),
        "num_tokens": 12,
        "kv_cache_dtype": name,
        "scale": torch.tensor([0.3], device=device),
    }
    return call, meaning
