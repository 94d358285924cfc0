"""The paged history behind the cache interface of transformers."""

from collections.abc import Iterator
from typing import Any, NoReturn, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    LinearAttentionLayer,
)

from funcmla.interop.transformers.history import INDEX_KEYS, History, Name, Padded, without_rope
from funcmla.interop.transformers.indexer import indexer_of
from funcmla.interop.transformers.models import DENSE, attention_modules
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.pools import has_pools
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
    """What a patched model makes of the `DynamicCache` that it creates or is given.

    A hybrid's layers of linear attention keep their own states, beside the pages.
    """

    history: History

    def __init__(self) -> None:
        raise TypeError("a patched model makes its own PagedCache; pass it a DynamicCache or none")

    def _linear_layers(self) -> list[Any]:
        return [layer for layer in self.layers if type(layer) is LinearAttentionLayer]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """A linear layer would answer with a tensor, and reading that would wait for its device."""
        return self.history.table.columns if layer_idx < len(self.layers) else 0

    def reset(self) -> None:
        for layer in self._linear_layers():
            layer.reset()
        table = self.history.table
        self.history.restart(PageTable.empty(table.page_size, table.shard))

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` columns. A positive number is the length to keep."""
        table, count = self.history.table, int(tokens_to_remove)
        columns = count if count > 0 else max(table.columns + count, 0)
        # First, since they raise unless they have recorded their past states.
        for layer in self._linear_layers():
            layer.crop(min(columns - table.columns, 0))
        if columns < table.columns:
            self.history.rearrange(*table.cropped(columns))

    def batch_select_indices(self, indices: Tensor) -> None:
        table = self.history.table
        if table.columns:
            requests = torch.arange(len(table.lengths))[torch.as_tensor(indices, device="cpu")]
            self.history.rearrange(*table.selected(requests.numpy()))
            for layer in self._linear_layers():
                layer.reorder_cache(requests)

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


def _stock_layers(decoder: Any) -> list[Any]:
    """Returns new cache layers of the kinds that a model needs, apart from plain ones."""
    config = decoder.config
    return [] if type(config).model_type in DENSE else list(DynamicCache(config=config).layers)


def check_cache(cache: object, decoder: Any) -> DynamicCache:
    """A subclass or another kind of layer has behaviour that paging would silently drop."""
    if isinstance(cache, PagedCache):
        return cache
    kinds = {DynamicLayer, *map(type, _stock_layers(decoder))}
    if not isinstance(cache, DynamicCache) or type(cache) is not DynamicCache:
        found = f"a {type(cache).__name__}"
    elif cache.offloading:
        found = "an offloaded cache"
    elif others := [layer for layer in cache.layers if type(layer) not in kinds]:
        found = f"a cache with a {type(others[0]).__name__}"
    else:
        return cache
    raise TypeError(
        f"funcmla keeps its own paged cache and cannot use {found}; pass a plain DynamicCache "
        "or no cache, and leave cache_implementation unset"
    )


def make_paged(cache: DynamicCache, past: Mask, decoder: Any, options: Options) -> PagedCache:
    """Converts `cache`, whose padding mask is `past`, in place: its owner may hold on to it."""
    history = History(PageTable.empty(options.page_size, options.shard))
    modules, given = attention_modules(decoder), cache.layers or _stock_layers(decoder)
    if past.shape[1]:
        history.refill(past, list(_contents(given, past, modules)))
    linear = {i: layer for i, layer in enumerate(given) if type(layer) is LinearAttentionLayer}
    count = max(len(modules), len(given))
    cache.layers = [linear.get(i) or PagedLayer(history, i) for i in range(count)]
    cache.layer_class_to_replicate = None
    cache.__class__ = PagedCache
    paged = cast(PagedCache, cache)
    paged.history = history
    return paged


def _contents(layers: list[Any], past: Mask, modules: list[Any]) -> Iterator[tuple[Name, Padded]]:
    by_number = {module.layer_idx: module for module in modules}
    for i, layer in enumerate(layers):
        module = by_number.get(i)
        indexer = None if module is None else indexer_of(module)
        if getattr(layer, "is_sliding", False) or has_pools(indexer):
            raise ValueError(
                f"layer {i} of the cache has dropped or pooled some of its keys, so it cannot be "
                "paged; start this model with an empty cache"
            )
        reads_anothers = getattr(module, "is_kv_shared_layer", False)
        if type(layer) is not LinearAttentionLayer and not reads_anothers:
            yield i, _rows_of(layer, past)
        if indexer is not None:
            yield (INDEX_KEYS, i), _index_keys_of(layer, past)


def _index_keys_of(layer: Any, past: Mask) -> Padded:
    """transformers keeps each request's index keys at the front of its row, without padding."""
    keys = getattr(layer, "compressed_states", {}).get("indexer")
    if keys is None or keys.shape[:2] != past.shape:
        raise ValueError(
            "the cache has no index keys for this input; pass one that this model filled for this "
            "batch, and copy it with copy.deepcopy"
        )
    place = torch.from_numpy((past.cumsum(1) - 1).clip(0)).to(keys.device)
    return without_rope(keys.take_along_dim(place[..., None], 1))


def _rows_of(layer: Any, past: Mask) -> Padded:
    requests, columns = past.shape
    found = list(layer.keys.shape) if layer.get_seq_length() else []
    if found[:3] != [requests, 1, columns]:
        raise ValueError(
            f"the cache has a layer of shape {found}, but this input needs "
            f"[{requests}, 1, {columns}, latent]; pass one that this model filled for this batch"
        )
    return layer.keys, layer.values
