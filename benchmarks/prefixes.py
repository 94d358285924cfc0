"""Batches whose requests share prefixes, and the X problems."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

import funcmla as fm
from benchmarks.inputs import ints, normal, paged, sequence
from benchmarks.loading import Peers
from benchmarks.peers import SCALE, Call, Decode, decoders, with_projections
from benchmarks.problems import Problem
from funcmla.testing import oracle

PAGE_SIZE = 64
# funcmla's other entrants.
ON_DEVICE, UNNAMED = "device_batch", "prefix not named"


class Layout(NamedTuple):
    query_lens: list[int]
    seq_lens: list[int]
    prefixes: list[fm.Prefix]
    pages: Tensor
    table: Tensor

    def on_host(self, named: bool) -> fm.Batch:
        prefixes = self.prefixes if named else ()
        return fm.host_batch(self.query_lens, self.seq_lens, self.table, prefixes=prefixes)

    def on_device(self, named: bool) -> fm.Batch:
        """Unless all the requests share one prefix, the length that it names is 0."""
        common = [n for requests, n in self.prefixes if len(requests) == len(self.seq_lens)]
        return fm.device_batch(
            ints([*accumulate(self.query_lens, initial=0)]),
            ints(self.seq_lens),
            self.table,
            tokens=sum(self.query_lens),
            max_query_len=max(self.query_lens),
            prefix_len=ints([*common, 0])[0] if named else None,
        )


def lay_out(new: int, own: Sequence[int], prefixes: Sequence[fm.Prefix]) -> Layout:
    """Each request has `own` keys after its prefix, which must be whole pages."""
    pages, rows = paged([*own, *(length for _, length in prefixes)], PAGE_SIZE)
    entries = [rows[i, : -(-n // PAGE_SIZE)] for i, n in enumerate(own)]
    lengths = list(own)
    for row, (requests, length) in zip(rows[len(own) :], prefixes, strict=True):
        for i in requests:
            entries[i] = torch.cat([row[: length // PAGE_SIZE], entries[i]])
            lengths[i] += length
    table = torch.nn.utils.rnn.pad_sequence(entries, True)
    return Layout([new] * len(own), lengths, list(prefixes), pages, table)


def shared_decode(
    peers: Peers, heads: int, count: int, prefix: int, own: int, with_weights: bool = False
) -> Problem:
    """With weights, each peer runs between the two projections that absorbing needs."""
    layout = lay_out(1, [own] * count, [fm.Prefix(range(count), prefix)])
    cache = fm.Cache(layout.pages, latent_dim=512, rope_dim=64)
    work = Decode(normal(count, 1, heads, 576), layout.pages, layout.table, ints(layout.seq_lens))
    q, weights, rivals = work.q[:, 0], None, decoders(peers, work)
    matrices: dict[str, Tensor] = {}
    if with_weights:
        q, kv_b = normal(count, heads, 192), normal(heads * 256, 512) / 512**0.5
        weights = fm.Weights.from_kv_b(kv_b, heads, 128)
        rivals = {n: partial(with_projections, plan, work, q, kv_b) for n, plan in rivals.items()}
    some = slice(None, None, heads // 4)
    if weights is not None:
        matrices = {"uk": weights.uk[some], "uv": weights.uv[some]}

    def ours(batch: fm.Batch, backend: str) -> Call:
        mla = fm.mla(SCALE, backend=backend)
        return lambda: mla(q, cache, batch, weights).out

    checked = sorted({0, count // 2, count - 1})
    sequences = [sequence(layout.pages, layout.table[i], prefix + own) for i in checked]
    counts = [1] * len(checked)
    exact, _ = oracle(q[checked, some], sequences, counts, scale=SCALE, latent_dim=512, **matrices)
    each_key = min(count * 2176, count * 640 + 262144) if with_weights else count * 2176
    return Problem(
        partial(ours, layout.on_host(True)),
        rivals,
        lambda out: out[checked, some],
        exact,
        flops=heads * (prefix * each_key + count * (own * 2176 + with_weights * 262144)),
        bytes=(prefix + count * own) * 1152 + 2 * q.nbytes,
        ours_too={
            ON_DEVICE: partial(ours, layout.on_device(True)),
            UNNAMED: partial(ours, layout.on_host(False)),
        },
    )
