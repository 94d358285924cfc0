"""DeepSeek-V4's attention is a `merge` of our parts.

A query sees a window of raw rows and a list of compressed ones, in one softmax with a sink. Each
row is both key and value.
"""

import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

RATIO = 4  # tokens to a compressed row, which is visible once the last of them is


def one_softmax(q, rows, sinks, scale):
    scores = torch.cat([scale * q.double() @ rows.double().T, sinks.double()[:, None]], 1)
    return scores.softmax(1)[:, :-1] @ rows.double(), scores.logsumexp(1)


def test_a_window_and_a_list_share_one_softmax_with_a_sink(backend, device):
    on_gpu = device == "cuda"
    heads, width, window, k, page = (64, 512, 128, 512, 64) if on_gpu else (2, 32, 8, 6, 16)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    lengths = (5 * RATIO * k + 2, window + 3, 3)
    raw = Case((1, 5, 3), lengths, heads, Widths(width, 0, 1, 1), page, absorbed=True)
    values = raw.values(dtype, device)
    q, cache, batch, _ = raw.inputs(values=values)

    # The second cache has fewer rows than there are tokens, so each token is a request of its own.
    stored = Case((0,) * 3, tuple(n // RATIO for n in lengths), 1, raw.widths, page, True, seed=1)
    compressed = stored.values(dtype, device)
    _, second, held, _ = stored.inputs(values=compressed)
    visible = ((batch.positions + 1) // RATIO).int()
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=device)
    table = held.block_table[batch.requests]
    tokens = fm.device_batch(starts, visible, table, tokens=len(q), max_query_len=1)
    generator = torch.Generator().manual_seed(0)
    lists = [torch.randperm(max(n, k) + 2, generator=generator)[:k] for n in visible.tolist()]
    lists, sinks = (
        torch.stack(lists).to(device, torch.int32),
        torch.linspace(-2, 6, heads).to(device),
    )

    near = fm.mla(raw.scale, mask_mod=fm.sliding_window(window), backend=backend)(q, cache, batch)
    far = fm.mla(raw.scale, backend=backend)(q, second, fm.select(tokens, lists))
    found = fm.with_sinks(fm.merge(near, far, backend=backend), sinks, backend=backend)

    exact, places = [], zip(batch.requests.tolist(), batch.positions.tolist(), strict=True)
    for query, own, (request, position) in zip(q, lists, places, strict=True):
        recent = values.sequences[request][: position + 1][-window:]
        listed = compressed.sequences[request][own[own < (position + 1) // RATIO]]
        exact.append(one_softmax(query, torch.cat([recent, listed]), sinks, raw.scale))
    assert_equal_states(found, [torch.stack(parts) for parts in zip(*exact, strict=True)])
