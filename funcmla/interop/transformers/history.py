"""Every layer's pages, under one page table."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.compiler.functions import append, gather
from funcmla.core.cache import Cache, with_pages
from funcmla.core.lengths import upload
from funcmla.interop.transformers.step import Step
from funcmla.interop.transformers.table import Copies, Mask, PageTable

# The latent and the rope key, as transformers holds them.
Padded = tuple[Float[Tensor, "requests 1 columns latent"], Float[Tensor, "requests 1 columns rope"]]
# A layer's number for its latent rows, and a name with that number for its indexer's.
Name = int | tuple[str, int]
INDEX_KEYS, POOLED_KEYS, UNPOOLED_KEYS = "index keys", "pooled keys", "unpooled keys"


def without_rope(keys: Float[Tensor, "requests columns width"]) -> Padded:
    return keys[:, None], keys[:, None, :, :0]


@dataclass(eq=False)
class History:
    table: PageTable
    layers: dict[Name, Cache] = field(default_factory=dict)
    in_forward: bool = False

    def write(self, layer: Name, step: Step, rows: Padded, backend: str = "auto") -> Cache:
        """Stores the step's real tokens. They count once `step.table` becomes `table`."""
        latent, rope = (step.real.pack(part.flatten(0, 2)) for part in rows)
        widths = latent.shape[1], rope.shape[1]
        cache = self.layers.get(layer)
        if cache is None and not self.table.lengths.any():
            pages = latent.new_zeros(step.table.pool_size, step.table.page_size, sum(widths))
            cache = Cache(pages, latent_dim=widths[0], rope_dim=widths[1])
        elif cache is None or (cache.latent_dim, cache.rope_dim) != widths:
            raise ValueError(
                f"the cache has no rows of latent {widths[0]} + rope {widths[1]} for layer "
                f"{layer}; pass a cache that this model filled"
            )
        cache = _writable(cache, step.table.pool_size, latent)
        tracked = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (latent, rope, cache.pages)
        )
        cache = append(cache, step.real.batch, (latent, rope), donate=not tracked, backend=backend)
        self.layers[layer] = cache
        return cache

    def read(self, layer: Name) -> Padded:
        """A copy of one layer's rows, with zeros for padding."""
        cache, table = self.layers[layer], self.table
        # Gathering from the other ranks would hang whenever one rank alone looked at its cache.
        if table.shard.world > 1:
            raise ValueError(
                f"the cache is spread over {table.shard.world} ranks, so this rank cannot read a "
                "layer's keys or values; use copy.deepcopy(cache), or patch without a group"
            )
        rows = gather(cache, table.batch(np.zeros_like(table.lengths))).rows
        padded = rows.new_zeros(*table.real.shape, rows.shape[1])
        padded[torch.tensor(table.real, device=rows.device)] = rows
        return padded[:, None, :, : cache.latent_dim], padded[:, None, :, cache.latent_dim :]

    def refill(self, real: Mask, layers: Iterable[tuple[Name, Padded]]) -> None:
        """Replaces the contents by the real tokens of `layers`."""
        if any(isinstance(name, tuple) and name[0] == POOLED_KEYS for name in self.layers):
            raise ValueError(
                "attention_mask hides a cached token, which this model's indexer has pooled with "
                "its neighbours; start a new cache with this mask"
            )
        fresh = History(PageTable.empty(self.table.page_size, self.table.shard, len(real)))
        step = Step.after(fresh.table, real)
        for layer, (latent, rope) in layers:
            fresh.write(layer, step, (latent, rope.to(latent.dtype)))
        self.table, self.layers = step.table, fresh.layers

    def rearrange(self, table: PageTable, copies: Copies) -> None:
        if copies.source:
            devices = {cache.pages.device for cache in self.layers.values()}
            indices = {device: upload(torch.tensor(copies), device) for device in devices}
            for layer, cache in self.layers.items():
                cache = self.layers[layer] = _writable(cache, table.pool_size, cache.pages)
                source, target = indices[cache.pages.device]
                cache.pages[target] = cache.pages[source]
        self.table = table

    def restart(self, table: PageTable) -> None:
        self.table, self.layers = table, {}


def _writable(cache: Cache, pool_size: int, like: Tensor) -> Cache:
    """The cache with at least `pool_size` pages that take rows `like` in this autograd mode."""
    pages = cache.pages
    if pages.requires_grad and not torch.is_grad_enabled():
        pages = pages.detach()
    if pages.dtype != like.dtype or pages.device != like.device:
        pages = pages.to(like)
    if len(pages) < pool_size:
        pages = torch.nn.functional.pad(pages, (0, 0, 0, 0, 0, pool_size - len(pages)))
    elif pages.is_inference() and not torch.is_inference_mode_enabled():
        pages = pages.clone()
    return cache if pages is cache.pages else with_pages(cache, pages)
