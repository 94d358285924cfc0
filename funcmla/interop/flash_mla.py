"""FlashMLA's decode and sparse prefill, on any device, page size and number of heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int32, Shaped
from torch import Tensor

from funcmla.core import checks
from funcmla.core.cache import Cache
from funcmla.core.scoring import Query
from funcmla.core.state import State
from funcmla.interop import _arguments as arguments
from funcmla.interop._decode import decode_uniform
from funcmla.interop._row_formats import BYTE_DTYPES, check_packed_rows
from funcmla.interop._sparse import attend_slots
from funcmla.interop.lse import heads_first_lse

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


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
        enable_batch_invariant: bool = False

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
    k_cache: Shaped[Tensor, "pages page_size groups row"],
    block_table: Int32[Tensor, "requests table_width"] | None,
    cache_seqlens: Int32[Tensor, " requests"] | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor | None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: Int32[Tensor, "requests queries k"] | None = None,
    attn_sink: Float[Tensor, " heads"] | None = None,
    extra_k_cache: Shaped[Tensor, "extra_pages extra_page_size 1 extra_row"] | None = None,
    extra_indices_in_kvcache: Int32[Tensor, "requests queries extra_k"] | None = None,
    topk_length: Int32[Tensor, " requests"] | None = None,
    extra_topk_length: Int32[Tensor, " requests"] | None = None,
    out: Float[Tensor, "requests queries heads value"] | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
) -> tuple[Float[Tensor, "requests queries heads value"], Float[Tensor, "requests heads queries"]]:
    """Returns `(out, lse)` of attention whose values are the keys' first `head_dim_v` columns.

    A row that sees no key has output 0 and an LSE of +inf. Nothing is read on the host, so a CUDA
    graph may be replayed after the lengths, the table and the lists change. The two scheduling
    arguments and `use_legacy` have no effect.

    With `indices`, each query sees the slots in its list, and those in its list for
    `extra_k_cache`. The table and `cache_seqlens` are then not read, and the caches may be packed.
    `attn_sink` changes `out` and not the LSE.

    With `enable_batch_invariant`, a query's bits depend on neither the other requests nor the
    other queries of its own. That needs the kernels, so it raises on a CPU and for gradients.
    """
    invariant = arguments.flag("enable_batch_invariant", enable_batch_invariant)
    checks.tensor("q", q, ("requests", "queries", "heads", "width"))
    value = _value_dim("head_dim_v", head_dim_v, q)
    arguments.check_out(out, q, value)
    scale, causal = arguments.scale_for(softmax_scale, q), arguments.flag("causal", causal)
    extras = {
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    if indices is None:
        sparse = {"attn_sink": attn_sink, "topk_length": topk_length, "kv_format": kv_format}
        _refuse("without indices", **sparse, **extras, is_fp8_kvcache=is_fp8_kvcache or None)
        result, lse = _dense(
            q, k_cache, block_table, cache_seqlens, value, scale, causal, invariant
        )
    else:
        _refuse("with indices", causal=causal or None)
        sources = [{"k_cache": k_cache, "indices": indices, "topk_length": topk_length}]
        sources += [extras] * any(given is not None for given in extras.values())
        caches, lists = [], []
        for source in sources:
            (name, pages), slots, lengths = source.items()
            caches.append(_pages(name, pages, q, value, is_fp8_kvcache, kv_format))
            lists.append(_lists(slots, lengths, q, ("requests", "queries"), q.shape[:2]))
        sinks = _sinks(attn_sink, q)
        found = attend_slots(q.flatten(0, 1), caches, lists, sinks, scale, value, False, invariant)
        result, lse = (part.unflatten(0, q.shape[:2]) for part in found[:2])
    return result if out is None else out.copy_(result), heads_first_lse(lse, empty=math.inf)


def flash_mla_sparse_fwd(
    q: Float[Tensor, "tokens heads width"],
    kv: Float[Tensor, "rows 1 width"],
    indices: Int32[Tensor, "tokens 1 k"],
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Float[Tensor, " heads"] | None = None,
    topk_length: Int32[Tensor, " tokens"] | None = None,
    out: Float[Tensor, "tokens heads d_v"] | None = None,
    use_legacy: bool = False,
) -> tuple[
    Float[Tensor, "tokens heads d_v"], Float[Tensor, "tokens heads"], Float[Tensor, "tokens heads"]
]:
    """Returns `(out, max_logits, lse)` of each token's attention over the rows that it lists.

    An index that names no row is skipped, as are those past a token's `topk_length`. A token with
    no key has output 0, `max_logits` -inf and an LSE of +inf. `attn_sink` changes only `out`, and
    `use_legacy` has no effect.
    """
    checks.tensor("q", q, ("tokens", "heads", "width"))
    checks.alike("kv", checks.tensor("kv", kv, ("rows", "1", "width")), "q", q)
    arguments.check_shape("kv", kv, (len(kv), 1, q.shape[2]))
    value, scale = _value_dim("d_v", d_v, q), checks.positive("sm_scale", sm_scale)
    arguments.check_out(out, q, value)
    lengths = "topk_length", topk_length
    slots = _lists(("indices", indices), lengths, q, ("tokens", "1"), (len(q), 1))
    sinks = _sinks(attn_sink, q)
    result, lse, peaks = attend_slots(q, [kv], [slots], sinks, scale, value, True, False)
    lse = lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)
    return result if out is None else out.copy_(result), peaks, lse


def _dense(
    q: Tensor,
    k_cache: Tensor,
    table: Any,
    lengths: Any,
    value: int,
    scale: float,
    causal: bool,
    invariant: bool,
) -> State:
    checks.tensor("k_cache", k_cache, ("pages", "page_size", "groups", "width"))
    checks.alike("k_cache", k_cache, "q", q)
    (requests, queries, heads, width), groups = q.shape, k_cache.shape[2]
    if k_cache.shape[3] != width or not (heads and groups) or heads % groups:
        raise ValueError(
            f"q has shape {list(q.shape)} and k_cache has {list(k_cache.shape)}; they must be "
            "equally wide, and k_cache's head count must divide q's"
        )
    arguments.indices("block_table", table, ("requests", "table_width"), "q", q)
    arguments.indices("cache_seqlens", lengths, ("requests",), "q", q)
    arguments.check_shape("cache_seqlens", lengths, (requests,))
    if invariant and not causal and queries > 1:
        # They would be folded into heads, whose number sets the order of the kernels' sums.
        table, lengths = (x.repeat_interleave(queries, 0) for x in (table, lengths))
        apart = _dense(q.flatten(0, 1)[:, None], k_cache, table, lengths, value, scale, True, True)
        return State(*(part[:, 0].unflatten(0, (requests, queries)) for part in apart))
    states = [
        decode_uniform(
            Query(own[..., :value], own[..., value:]),
            Cache(pages, latent_dim=value, rope_dim=width - value),
            table,
            lengths,
            scale=scale,
            causal=causal,
            invariant=invariant,
        )
        for own, pages in zip(q.chunk(groups, 2), k_cache.unbind(2), strict=True)
    ]
    if groups == 1:
        return states[0]
    return State(*(torch.cat(parts, 2) for parts in zip(*states, strict=True)))


def _refuse(when: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise arguments.UnsupportedOptionError(f"{name} is not supported {when}; leave it out")


def _value_dim(name: str, given: int, q: Tensor) -> int:
    if (value := checks.integer(name, given, 1)) > q.shape[-1]:
        raise ValueError(f"{name} is {value}; it must be at most the keys' width, {q.shape[-1]}")
    return value


def _pages(
    name: str, given: Any, q: Tensor, value: int, packed: bool | None, kv_format: str | None
) -> Tensor:
    """Returns a sparse call's cache, less its axis of one head. Its dtype says if it is packed."""
    dtypes = BYTE_DTYPES if packed or kv_format is not None else (q.dtype, *BYTE_DTYPES)
    pages = checks.tensor(name, given, ("pages", "page_size", "1", "row"), dtypes)
    checks.same_device(name, pages, "q", q)
    if pages.dtype != q.dtype:
        check_packed_rows(name, pages, kv_format, q.shape[3], value)
    row = q.shape[3] if pages.dtype == q.dtype else pages.shape[3]
    arguments.check_shape(name, pages, (*pages.shape[:2], 1, row))
    return pages[:, :, 0]


def _lists(
    slots: tuple[str, Any],
    lengths: tuple[str, Any],
    q: Tensor,
    axes: tuple[str, str],
    sizes: Sequence[int],
) -> Tensor:
    """Returns `[tokens, k]` slots with -1 past their lengths. Both arguments come with names."""
    lists = arguments.indices(*slots, (*axes, "k"), "q", q)
    arguments.check_shape(slots[0], lists, (*sizes, lists.shape[2]))
    if lengths[1] is not None:
        counts = arguments.indices(*lengths, axes[:1], "q", q)
        arguments.check_shape(lengths[0], counts, sizes[:1])
        column = torch.arange(lists.shape[2], dtype=torch.int32, device=q.device)
        lists = lists.where(column < counts[:, None, None], -1)
    return lists.flatten(0, 1)


def _sinks(attn_sink: Tensor | None, q: Tensor) -> Tensor | None:
    if attn_sink is not None:
        checks.same_device("attn_sink", checks.tensor("attn_sink", attn_sink, ("heads",)), "q", q)
        arguments.check_shape("attn_sink", attn_sink, q.shape[-2:-1])
    return attn_sink
