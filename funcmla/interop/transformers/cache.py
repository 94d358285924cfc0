"""The paged history behind the cache interface of transformers."""

from typing import Any, NoReturn, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer

from funcmla.interop.transformers.history import History, Padded
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.table import Mask, PageTable


class PagedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call,unused-ignore]
    """One layer's view of the history. `keys` and `values` are copies, made when they are read."""

    is_sliding = False
    is_croppable = True

    # The base class would assign `keys` and `values`, which are read-only here.
    def __init__(self, history: History, index: int) -> None:
        self.history, self.index = history, index

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.index in self.history.layers

    @property
    def keys(self) -> Float[Tensor, "requests 1 columns latent"] | None:  # type: ignore[override]
        return self.history.read(self.index)[0] if self.is_initialized else None

    @property
    def values(self) -> Float[Tensor, "requests 1 columns rope"] | None:  # type: ignore[override]
        return self.history.read(self.index)[1] if self.is_initialized else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Pages are allocated when they are first written."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Padded:
        """Hands the new rows on to the attention function, which knows which are padding."""
        if not self.history.in_forward:
            raise ValueError(
                "only a patched model can extend a PagedCache; patch this model, "
                "or give it the copy DynamicCache(cache)"
            )
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.history.table.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a PagedCache's layers share one page table; call this on the whole cache")

    crop = reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse


class PagedCache(DynamicCache):
    """What a patched model makes of the `DynamicCache` that it creates or is given."""

    history: History

    def __init__(self) -> None:
        raise TypeError("a patched model makes its own PagedCache; pass it a DynamicCache or none")

    def reset(self) -> None:
        table = self.history.table
        self.history.restart(PageTable.empty(table.page_size, table.shard))

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` columns. A positive number is the length to keep."""
        table, count = self.history.table, int(tokens_to_remove)
        columns = count if count > 0 else max(table.columns + count, 0)
        if columns < table.columns:
            self.history.rearrange(*table.cropped(columns))

    def batch_select_indices(self, indices: Tensor) -> None:
        table = self.history.table
        if table.columns:
            requests = torch.arange(len(table.lengths))[torch.as_tensor(indices, device="cpu")]
            self.history.rearrange(*table.selected(requests.numpy()))

    def reorder_cache(self, beam_idx: Int[Tensor, " requests"]) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        requests = torch.arange(len(self.history.table.lengths))
        self.batch_select_indices(requests.repeat_interleave(repeats))

    def __repr__(self) -> str:
        table = self.history.table
        sizes = f"lengths={table.lengths.tolist()}, pages={table.pool_size} × {table.page_size}"
        shard = f", shard={table.shard}" if table.shard.world > 1 else ""
        return f"PagedCache(layers={len(self.layers)}, {sizes}{shard})"


def check_cache(cache: object) -> DynamicCache:
    """A subclass or another kind of layer has behaviour that paging would silently drop."""
    if isinstance(cache, PagedCache):
        return cache
    if not isinstance(cache, DynamicCache) or type(cache) is not DynamicCache:
        found = f"a {type(cache).__name__}"
    elif cache.offloading:
        found = "an offloaded cache"
    elif others := [layer for layer in cache.layers if type(layer) is not DynamicLayer]:
        found = f"a cache with a {type(others[0]).__name__}"
    else:
        return cache
    raise TypeError(
        f"funcmla keeps its own paged cache and cannot use {found}; pass a plain DynamicCache "
        "or no cache, and leave cache_implementation unset"
    )


def make_paged(cache: DynamicCache, past: Mask, layer_count: int, options: Options) -> PagedCache:
    """Converts `cache`, whose padding mask is `past`, in place: its owner may hold on to it."""
    history = History(PageTable.empty(options.page_size, options.shard))
    if past.shape[1]:
        history.refill(past, enumerate([_rows_of(layer, past) for layer in cache.layers]))
    cache.layers = [PagedLayer(history, i) for i in range(max(layer_count, len(cache.layers)))]
    cache.layer_class_to_replicate = None
    cache.__class__ = PagedCache
    paged = cast(PagedCache, cache)
    paged.history = history
    return paged


def _rows_of(layer: Any, past: Mask) -> Padded:
    requests, columns = past.shape
    found = list(layer.keys.shape) if layer.get_seq_length() else []
    if found[:3] != [requests, 1, columns]:
        raise ValueError(
            f"the cache has a layer of shape {found}, but this input needs "
            f"[{requests}, 1, {columns}, latent]; pass one that this model filled for this batch"
        )
    return layer.keys, layer.values
