"""Leaving out of a gather the keys that a mask hides, so that they are not expanded either."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from funcmla.compiler.mods import bounds
from funcmla.compiler.mods.graph import Node
from funcmla.core.batch import Batch, narrow, on_host
from funcmla.core.memo import SHOWN, memoised

# The host only trims whole parts of a request's keys. The kernel finds the very first and last.
PARTS = 64
_AS_TRITON = SimpleNamespace(
    cast=np.asarray, int64=np.int64, where=np.where, minimum=np.minimum, maximum=np.maximum
)


@lru_cache(1024)
def _on_host(source: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {"tl": _AS_TRITON, "floor_divide": np.floor_divide}
    exec(source, scope)
    function: Callable[..., Any] = scope["mod"]
    return function


def without_hidden_keys(batch: Batch, mask: Node, heads: int) -> Batch:
    lengths, source = on_host(batch), bounds.source(mask, reads_tensors=False)
    if source is None or lengths is None or not lengths.count:
        return batch

    def trim() -> Batch | None:
        start, stop = lengths.key_from[:, None], lengths.key_to[:, None]
        cuts = start + (stop - start) * np.arange(PARTS + 1) // PARTS
        request = np.arange(lengths.count)[:, None] + lengths.first
        head = batch.first_head, batch.first_head + heads - 1
        queries = (lengths.seq_lens - lengths.query_lens)[:, None], lengths.seq_lens[:, None] - 1
        keys = cuts[:, :-1], cuts[:, 1:] - 1
        shown = _on_host(source)((), request, head, queries, keys)[1] & (keys[0] <= keys[1])
        key_to = np.where(shown, cuts[:, 1:], start).max(1)
        key_from = np.where(shown, cuts[:, :-1], key_to[:, None]).min(1)
        if np.array_equal(key_to - key_from, lengths.key_to - lengths.key_from):
            return None  # a batch that was memoised on itself would wait for the collector
        return narrow(batch, slice(0, lengths.count), lengths.query_lens, key_from, key_to)

    return memoised(batch, (SHOWN, source, batch.first_head, heads), trim) or batch
