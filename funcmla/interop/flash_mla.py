"""FlashMLA's dense decode, on any device and with any page size."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int32
from torch import Tensor

from funcmla.core import checks
from funcmla.core.cache import Cache
from funcmla.core.scoring import Query
from funcmla.interop import _arguments as arguments
from funcmla.interop._decode import decode_uniform
from funcmla.interop.lse import heads_first_lse

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


@dataclass
class FlashMLASchedMeta:
    """Has FlashMLA's fields, for callers that set them. The drop-in neither reads nor writes them.

    The kernels divide their work on the device, so one of these never goes stale.
    """

    @dataclass
    class Config:
        """The sizes and options for which FlashMLA would have made a schedule."""

        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None

    def __hash__(self) -> int:
        # It may be a key of a cache, where assigning to a field must not move it.
        return hash(type(self))


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Returns placeholders to hand to `flash_mla_with_kvcache`, whatever the arguments."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Float[Tensor, "requests queries heads width"],
    k_cache: Float[Tensor, "pages page_size groups width"],
    block_table: Int32[Tensor, "requests table_width"],
    cache_seqlens: Int32[Tensor, " requests"],
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor | None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Float[Tensor, "requests queries heads value"] | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
) -> tuple[Float[Tensor, "requests queries heads value"], Float[Tensor, "requests heads queries"]]:
    """Returns `(out, lse)` of attention whose values are the keys' first `head_dim_v` columns.

    A row that sees no key has output 0 and an LSE of +inf. Nothing is read on the host, so a CUDA
    graph may be replayed after `cache_seqlens` and `block_table` change. The two scheduling
    arguments and `use_legacy` have no effect.
    """
    arguments.refuse(
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        is_fp8_kvcache=is_fp8_kvcache or None,
        enable_batch_invariant=enable_batch_invariant or None,
    )
    value = checks.integer("head_dim_v", head_dim_v, 1)
    _check_tensors(q, k_cache, block_table, cache_seqlens, value)
    arguments.check_out(out, q, value)
    causal = arguments.flag("causal", causal)
    scale, groups = arguments.scale_for(softmax_scale, q), k_cache.shape[2]
    states = [
        decode_uniform(
            Query(heads[..., :value], heads[..., value:]),
            Cache(pages, latent_dim=value, rope_dim=q.shape[3] - value),
            block_table,
            cache_seqlens,
            scale=scale,
            causal=causal,
        )
        for heads, pages in zip(q.chunk(groups, 2), k_cache.unbind(2), strict=True)
    ]
    joined = (torch.cat(parts, 2) for parts in zip(*states, strict=True))
    result, lse = states[0] if groups == 1 else joined
    return result if out is None else out.copy_(result), heads_first_lse(lse, empty=math.inf)


def _check_tensors(
    q: Tensor, k_cache: Tensor, block_table: Tensor, cache_seqlens: Tensor, value: int
) -> None:
    checks.tensor("q", q, ("requests", "queries", "heads", "width"))
    checks.tensor("k_cache", k_cache, ("pages", "page_size", "groups", "width"))
    checks.alike("k_cache", k_cache, "q", q)
    (requests, _, heads, width), groups = q.shape, k_cache.shape[2]
    if k_cache.shape[3] != width or not (heads and groups) or heads % groups:
        raise ValueError(
            f"q has shape {list(q.shape)} and k_cache has {list(k_cache.shape)}; they must be "
            "equally wide, and k_cache's head count must divide q's"
        )
    if value > width:
        raise ValueError(f"head_dim_v is {value}; it must be at most the keys' width, {width}")
    arguments.indices("block_table", block_table, ("requests", "table_width"), "q", q)
    arguments.indices("cache_seqlens", cache_seqlens, ("requests",), "q", q)
    arguments.check_shape("cache_seqlens", cache_seqlens, (requests,))
