"""An indexer that scores pools of consecutive tokens, as GLM-5.3-Flash's does.

Each full pool has one index key. A token attends to the tokens of its best pools, and to those
that follow its last full pool. Pooled keys have pages of their own under the same block table.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int32
from torch import Tensor

from funcmla.core.batch import host_batch
from funcmla.core.cache import Cache
from funcmla.core.lengths import ragged_indices, upload
from funcmla.core.paging import bound_to, slots
from funcmla.interop.transformers.attention import Forward
from funcmla.interop.transformers.history import POOLED_KEYS, UNPOOLED_KEYS, without_rope
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.step import Step, Tokens
from funcmla.interop.transformers.table import Integers
from funcmla.layer.positions import keeps_all


def has_pools(indexer: Any) -> bool:
    return hasattr(indexer, "index_kpool")


def check(indexer: Any, options: Options) -> None:
    if options.group is not None:
        raise ValueError(
            "this model's indexer pools consecutive tokens, which a group would put on different "
            "ranks; patch it without a group"
        )
    if options.page_size % indexer.index_kpool:
        raise ValueError(
            f"page_size is {options.page_size}, but must be a multiple of this model's "
            f"index_kpool = {indexer.index_kpool}"
        )


def select(
    indexer: Any,
    forward: Forward,
    hidden: Float[Tensor, "requests columns hidden"],
    q: Float[Tensor, "tokens heads width"],
    keys: Float[Tensor, "requests columns width"],
    gates: Float[Tensor, "tokens heads"],
) -> Int32[Tensor, "tokens k"]:
    """Stores the keys, and returns each real token's positions, or none if it would keep all."""
    step, size, k = forward.step, indexer.index_kpool, indexer.index_topk
    logits = torch.nn.functional.linear(hidden, indexer.index_kpool_compress_gate)
    new = np.array(step.real.batch.query_lens, np.int64)
    cache = _store(indexer, forward, torch.cat([keys, logits], 2), new)
    if indexer.index_kpool_always_select_tail and keeps_all(step.real.batch, k):
        return q.new_empty(len(q), 0, dtype=torch.int32)
    request, offset = ragged_indices(new)
    seen = (step.table.lengths - new)[request] + offset + 1  # tokens, the query's own included
    # Tokens that are a pool apart see one more pool each, as the queries of a causal request see
    # one more key. So each remainder makes a request of its own.
    order = np.flatnonzero(seen >= size)
    lane = (request * size + seen % size)[order]
    order = order[np.argsort(lane, kind="stable")]
    lanes, counts = np.unique(lane, return_counts=True)
    pages = torch.from_numpy(step.table.pages[lanes // size])
    batch = host_batch(counts.tolist(), (seen[order[counts.cumsum() - 1]] // size).tolist(), pages)
    tokens, index = Tokens(batch, torch.from_numpy(order)), forward.options.indexer(k // size)
    best = index(tokens.pack(q), cache, batch, tokens.pack(gates)).positions
    within = torch.arange(size, dtype=torch.int32, device=q.device)
    chosen: Tensor = (
        (tokens.unpack(best, len(q), -1)[..., None] * size + within).flatten(1).clamp(min=-1)
    )
    if not indexer.index_kpool_always_select_tail:
        return chosen
    stop = upload(torch.from_numpy(seen.astype(np.int32)), q.device)[:, None]
    tail = stop - stop % size + within[:-1]
    return torch.cat([chosen, torch.where(tail < stop, tail, -1)], 1)


def _store(indexer: Any, forward: Forward, rows: Tensor, new: Integers) -> Cache:
    """Stores each token's key and pooling logits, and returns the keys of all the full pools.

    Tokens' rows are kept after pooling, since cropping the cache may open any pool again.
    """
    history, table, size = forward.pages(), forward.step.table, indexer.index_kpool
    layer, backend = indexer.layer_idx, forward.options.backend
    unpooled = history.write((UNPOOLED_KEYS, layer), forward.step, without_rope(rows), backend)
    full, pages = table.lengths // size, torch.from_numpy(table.pages)
    filled = full - (table.lengths - new) // size
    members = host_batch((filled * size).tolist(), (full * size).tolist(), pages)
    rows = unpooled.pages.flatten(0, 1)[slots(bound_to(unpooled, members), table.page_size)]
    keys, logits = rows.unflatten(0, (-1, size)).chunk(2, 2)
    shares = (logits.float() + indexer.index_kpool_compress_ape.float()).softmax(1)
    pooled = (keys * shares.to(keys.dtype)).sum(1, dtype=keys.dtype)
    tokens = Tokens(host_batch(filled.tolist(), full.tolist(), pages), None)
    step = Step(replace(table, page_size=table.page_size // size), tokens, None)
    return history.write((POOLED_KEYS, layer), step, without_rope(pooled[None]), backend)
