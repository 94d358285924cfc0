"""The problems: DeepSeek's widths in bfloat16, over shuffled pages."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

import funcmla as fm
from benchmarks import peers as others
from benchmarks.inputs import ints, normal, paged, sequence
from benchmarks.loading import Peers
from benchmarks.peers import SCALE, Call, Decode
from funcmla.testing import oracle


class Problem(NamedTuple):
    ours: Callable[[str], Call]  # by backend
    peers: dict[str, Callable[[], Call]]
    sample: Callable[[Tensor], Tensor]  # the part of an output that is checked
    exact: Tensor
    flops: float  # the least that any method needs
    bytes: float


def decode(
    peers: Peers,
    heads: int,
    new: int,
    lengths: Sequence[int],
    page_size: int = 64,
    float8: bool = False,
) -> Problem:
    count, (pages, table) = len(lengths), paged(lengths, page_size)
    pages = pages.to(torch.float8_e4m3fn) if float8 else pages
    work = Decode(normal(count, new, heads, 576), pages, table, ints(lengths))
    cache, q = fm.Cache(pages, latent_dim=512, rope_dim=64), work.q.flatten(0, 1)
    starts = ints(range(0, len(q) + 1, new))
    batch = fm.device_batch(starts, work.lengths, table, tokens=len(q), max_query_len=new)

    def ours(backend: str) -> Call:
        mla = fm.mla(SCALE, backend=backend)
        return lambda: mla(q, cache, batch).out

    checked = sorted({*range(0, count, 7), count - 1})
    sequences = [sequence(pages, table[i], lengths[i]) for i in checked]
    queries = work.q[checked].flatten(0, 1)
    exact, _ = oracle(queries, sequences, [new] * len(checked), scale=SCALE, latent_dim=512)
    return Problem(
        ours,
        others.decoders(peers, work),
        lambda out: out.unflatten(0, (count, new))[checked].flatten(0, 1),
        exact,
        flops=sum(lengths) * new * heads * 2176,
        bytes=sum(lengths) * 576 * pages.element_size() + len(q) * heads * 2176,
    )


def prefill(peers: Peers, heads: int, lengths: Sequence[int]) -> Problem:
    q, k, v = (normal(sum(lengths), heads, width) for width in (192, 192, 128))
    offsets, longest = [*accumulate(lengths, initial=0)], max(lengths)
    starts = ints(offsets)

    def ours(backend: str) -> Call:
        options = {"max_query_len": longest, "scale": SCALE, "causal": True, "backend": backend}
        return lambda: fm.varlen_attention(q, k, v, starts, starts, **options).out

    rivals = {}
    if min(lengths) == longest:
        stacked = (x.unflatten(0, (-1, longest)) for x in (q, k, v))
        rivals["cuDNN"] = partial(others.cudnn_prefill, *stacked)
    if peers.fa3:
        rivals["FA3"] = partial(others.fa3_prefill, peers, q, k, v, starts, longest)

    # Every 37th token back from the end, in one request of each length, on about four heads.
    tokens, exact, some = [], [], slice(None, None, heads // 4)
    for length, start in dict(zip(lengths, offsets, strict=False)).items():
        rows = torch.arange((length - 1) % 37, length, 37, device="cuda")
        mine, keys, values = (
            x[start : start + length, some].transpose(0, 1).double() for x in (q, k, v)
        )
        hidden = torch.arange(length, device="cuda") > rows[:, None]
        scores = (mine[:, rows] @ keys.mT * SCALE).masked_fill(hidden, -torch.inf)
        tokens.append(start + rows)
        exact.append((scores.softmax(-1) @ values).transpose(0, 1))
    return Problem(
        ours,
        rivals,
        lambda out: out[torch.cat(tokens), some],
        torch.cat(exact),
        flops=heads * sum(length * (length + 1) for length in lengths) * 320,
        bytes=len(q) * heads * 1280,
    )


def whole_call(peers: Peers, heads: int, new: int, context: int, decodes: int = 0) -> Problem:
    """One request with `new` tokens, after `decodes` requests of one token on 4,096."""
    query_lens, lengths = [1] * decodes + [new], [4096] * decodes + [context + new]
    pages, table = paged(lengths, 64)
    q, kv_b = normal(decodes + new, heads, 192), normal(heads * 256, 512) / 512**0.5
    cache, weights = (
        fm.Cache(pages, latent_dim=512, rope_dim=64),
        fm.Weights.from_kv_b(kv_b, heads, 128),
    )
    batch = fm.host_batch(query_lens, lengths, table)

    def ours(backend: str) -> Call:
        mla = fm.mla(SCALE, backend=backend)
        return lambda: mla(q, cache, batch, weights).out

    def absorbing(requests: slice, tokens: slice, each: int) -> dict[str, Callable[[], Call]]:
        absorbed = normal(len(lengths[requests]), each, heads, 576)
        work = Decode(absorbed, pages, table[requests], ints(lengths[requests]))
        plans = others.decoders(peers, work).items()
        return {
            n: partial(others.with_projections, plan, work, q[tokens], kv_b) for n, plan in plans
        }

    last, rivals = sequence(pages, table[-1], lengths[-1]), {}
    if peers.fa3 and peers.merge:
        arguments = q[decodes:], last[context:].bfloat16(), pages, table[-1], context, kv_b
        recipe = partial(others.vllm_recipe, peers, *arguments)
        if decodes:
            plans = absorbing(slice(decodes), slice(decodes), 1).items()
            rivals = {f"{name} + recipe": partial(_both, plan, recipe) for name, plan in plans}
        else:
            rivals = {"vLLM's recipe": recipe}
    if new <= 512 and not decodes:
        rivals |= absorbing(slice(None), slice(None), new)

    # The first token of each request, and the last 16 of the long one, on four heads.
    tokens, some = (
        [*accumulate([0, *query_lens[:-1]]), *range(len(q) - 16, len(q))],
        slice(None, None, heads // 4),
    )
    sequences = [
        *(sequence(pages, table[i], 4096) for i in range(decodes)),
        last[: context + 1],
        last,
    ]
    matrices = {"uk": weights.uk[some], "uv": weights.uv[some]}
    counts = [1] * (decodes + 1) + [16]
    exact, _ = oracle(q[tokens, some], sequences, counts, scale=SCALE, latent_dim=512, **matrices)
    pairs = new * (context + (new + 1) / 2)
    least = min(pairs * 640 + (context + new) * 262144, pairs * 2176 + new * 262144)
    return Problem(
        ours,
        rivals,
        lambda out: (torch.cat(out) if isinstance(out, tuple) else out)[tokens, some],
        exact,
        flops=heads * (least + decodes * (4096 * 2176 + 262144)),
        bytes=sum(lengths) * 1152 + len(q) * heads * 640 + kv_b.nbytes,
    )


def _both(*plans: Callable[[], Call]) -> Callable[[], tuple[Tensor, ...]]:
    calls = [plan() for plan in plans]
    return lambda: tuple(call() for call in calls)


RAGGED = [int(256 * 2 ** (8 * (i / 63) ** 2)) for i in range(64)]

# name: (description, the problem, its arguments after `peers`)
ROWS: dict[str, tuple[str, Callable[..., Problem], tuple[object, ...]]] = {
    "D1": ("16 heads, 128 × 4,096", decode, (16, 1, [4096] * 128)),
    "D2": ("16 heads, 32 × 1,024", decode, (16, 1, [1024] * 32)),
    "D3": ("16 heads, 1 × 32,768", decode, (16, 1, [32768])),
    "D4": ("16 heads, 64 from 256 to 65,536", decode, (16, 1, RAGGED)),
    "D5": ("32 heads, 128 × 4,096", decode, (32, 1, [4096] * 128)),
    "D6": ("16 heads, 4 new, 128 × 4,096", decode, (16, 4, [4096] * 128)),
    "D7": ("128 heads, 128 × 4,096", decode, (128, 1, [4096] * 128)),
    "D8": ("128 heads, 2 new, 64 × 8,192", decode, (128, 2, [8192] * 64)),
    "D9": ("128 heads, 1 × 32,768", decode, (128, 1, [32768])),
    "D10": ("D7, pages of 16", decode, (128, 1, [4096] * 128, 16)),
    "D11": ("D1, pages of 1", decode, (16, 1, [4096] * 128, 1)),
    "P1": ("16 heads, 8 × 1,024", prefill, (16, [1024] * 8)),
    "P2": ("16 heads, 1 × 8,192", prefill, (16, [8192])),
    "P3": ("128 heads, 1 × 4,096", prefill, (128, [4096])),
    "P4": ("16 heads, 1 × 32,768", prefill, (16, [32768])),
    "C1": ("16 heads, 2,048 new on 32,768", whole_call, (16, 2048, 32768)),
    "C2": ("128 heads, 2,048 new on 32,768", whole_call, (128, 2048, 32768)),
    "C3": ("16 heads, 8,192 new on 131,072", whole_call, (16, 8192, 131072)),
    "C4": ("16 heads, 64 new on 32,768", whole_call, (16, 64, 32768)),
    "M1": ("64 decodes at 4,096, and C1", whole_call, (16, 2048, 32768, 64)),
    "F1": ("D1, float8 cache", decode, (16, 1, [4096] * 128, 64, True)),
    "F2": ("D7, float8 cache", decode, (128, 1, [4096] * 128, 64, True)),
}
