"""DeepGEMM's indexer logits, on any device and with any page size or number of heads.

A key's logit is Σ over heads of `weights * relu(q · key)`, times the key's scale. Nothing is read
on the host when they run as kernels, and they have no gradient.
"""

import math
from typing import Any

import torch
from jaxtyping import Float, Float32, Int32, UInt8
from torch import Tensor

from funcmla.compiler.backends import inherit
from funcmla.core import checks
from funcmla.core.block_scaled import BlockScaled, Packed
from funcmla.core.cache import Cache
from funcmla.core.indexing import E4M3, KeyRanges
from funcmla.core.torch_modes import without_autocast
from funcmla.interop import _arguments as arguments

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]
FlatKeys = tuple[Float[Tensor, "keys width"], Float32[Tensor, " keys"]]


def get_num_sms() -> int:
    """The current GPU's number of cores, or 1 without a GPU."""
    if not torch.cuda.is_available():
        return 1
    return int(torch.cuda.get_device_properties().multi_processor_count)


def get_paged_mqa_logits_metadata(
    context_lens: Int32[Tensor, " requests *queries"],
    block_kv: int,
    num_sms: int,
    indices: None = None,
) -> Int32[Tensor, "num_sms+1 2"]:
    """Returns zeros in the shape of DeepGEMM's schedule, which the drop-ins never read."""
    arguments.refuse(indices=indices)
    shape = checks.integer("num_sms", num_sms, 1) + 1, 2
    return checks.instance("context_lens", context_lens, Tensor).new_zeros(shape, dtype=torch.int32)


def fp8_fp4_mqa_logits(
    q: tuple[Float[Tensor, "tokens heads width"], None],
    kv: FlatKeys,
    weights: Float32[Tensor, "tokens heads"],
    cu_seq_len_k_start: Int32[Tensor, " tokens"],
    cu_seq_len_k_end: Int32[Tensor, " tokens"],
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Float32[Tensor, "tokens max_seqlen_k"]:
    """Row i holds, from column 0, the logits of the keys from its start to before its end.

    Later columns hold anything. `q` and the keys are e4m3, and `schedule_meta` has no effect.
    """
    lists = cu_seq_len_k_start, cu_seq_len_k_end
    width = checks.integer("max_seqlen_k", max_seqlen_k, 1)
    return fp8_mqa_logits(_unscaled(q, logits_dtype), kv, weights, *lists, False, width)


def fp8_mqa_logits(
    q: Float[Tensor, "tokens heads width"],
    kv: FlatKeys,
    weights: Float32[Tensor, "tokens heads"],
    cu_seq_len_k_start: Int32[Tensor, " tokens"],
    cu_seq_len_k_end: Int32[Tensor, " tokens"],
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Float32[Tensor, "tokens columns"]:
    """The older call. Unless `max_seqlen_k` is given, column j is key j's in every row.

    `clean_logits` sets the columns outside a row's range to -inf.
    """
    _check_queries(q, ("tokens",), weights)
    keys, scales = _pair("kv", kv)
    checks.tensor("kv[0]", keys, ("keys", "width"), (E4M3,))
    checks.same_device("kv[0]", keys, "q", q)
    arguments.check_shape("kv[0]", keys, (len(keys), q.shape[2]))
    _check_floats("kv[1]", scales, {"keys": len(keys)}, q)
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    for name, bounds in (("cu_seq_len_k_start", starts), ("cu_seq_len_k_end", ends)):
        arguments.indices(name, bounds, ("tokens",), "q", q)
        arguments.check_shape(name, bounds, (len(q),))
    clean = arguments.flag("clean_logits", clean_logits)
    if width := checks.integer("max_seqlen_k", max_seqlen_k):
        logits = _logits(q, weights, keys, scales, None, starts, ends, width)
        if not clean:
            return logits
        return _cleaned(logits, None, ends.clamp(0, len(keys)) - starts.clamp(min=0))
    logits = _logits(q, weights, keys, scales, None, None, ends, len(keys))
    return _cleaned(logits, starts, ends) if clean else logits


def fp8_fp4_paged_mqa_logits(
    q: tuple[Float[Tensor, "requests queries heads width"], None],
    kv_cache: UInt8[Tensor, "pages page_size 1 width+4"],
    weights: Float32[Tensor, "requests*queries heads"],
    context_lens: Int32[Tensor, " requests *queries"],
    block_table: Int32[Tensor, "requests table_width"],
    schedule_meta: Tensor | None,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: None = None,
) -> Float32[Tensor, "requests*queries max_context_len"]:
    """Each row holds the logits of its query's first `context_lens` keys, and then anything.

    With one length for a request, its queries are its last positions. A page of `kv_cache` holds
    all its e4m3 keys and then their float32 scales. `schedule_meta` has no effect.
    """
    context = kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len
    return fp8_paged_mqa_logits(_unscaled(q, logits_dtype), *context, False, indices)


def fp8_paged_mqa_logits(
    q: Float[Tensor, "requests queries heads width"],
    kv_cache: UInt8[Tensor, "pages page_size 1 width+4"],
    weights: Float32[Tensor, "requests*queries heads"],
    context_lens: Int32[Tensor, " requests *queries"],
    block_table: Int32[Tensor, "requests table_width"],
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: None = None,
) -> Float32[Tensor, "requests*queries max_context_len"]:
    """The older call. `clean_logits` sets the columns past a query's keys to -inf."""
    arguments.refuse(indices=indices)
    _check_queries(q, ("requests", "queries"), weights)
    requests, queries, _, width = q.shape
    checks.tensor("kv_cache", kv_cache, ("pages", "page_size", "1", "bytes"), (torch.uint8,))
    checks.same_device("kv_cache", kv_cache, "q", q)
    arguments.check_shape("kv_cache", kv_cache, (*kv_cache.shape[:2], 1, width + 4))
    arguments.indices("block_table", block_table, ("requests", "table_width"), "q", q)
    arguments.check_shape("block_table", block_table, (requests, block_table.shape[1]))
    axes = 1 if checks.instance("context_lens", context_lens, Tensor).ndim == 1 else 2
    ends = arguments.indices("context_lens", context_lens, ("requests", "queries")[:axes], "q", q)
    arguments.check_shape("context_lens", ends, (requests, queries)[:axes])
    columns = checks.integer("max_context_len", max_context_len)
    clean = arguments.flag("clean_logits", clean_logits)
    if axes == 1 and queries != 1:
        ends = ends[:, None] + torch.arange(1 - queries, 1, dtype=torch.int32, device=q.device)
    pages, ends = kv_cache[:, :, 0], ends.flatten()
    logits = _logits(q.flatten(0, 1), weights, pages, None, block_table, None, ends, columns)
    if not clean:
        return logits
    reach = block_table.shape[1] * pages.shape[1] if len(pages) else 0
    return _cleaned(logits, None, ends.clamp(max=min(reach, columns)))


def _pair(name: str, value: object) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of values and scales, got {type(value).__name__}")
    return value[0], value[1]


def _unscaled(q: object, logits_dtype: torch.dtype) -> Any:
    values, scales = _pair("q", q)
    if scales is not None:
        raise arguments.UnsupportedOptionError(
            "q[1] holds MXFP4 or MXFP8 scales, which are not supported; pass (q, None) with an "
            "e4m3 q, and fold its scales into weights"
        )
    arguments.refuse(logits_dtype=None if logits_dtype == torch.float32 else logits_dtype)
    return values


def _check_queries(q: Tensor, tokens: tuple[str, ...], weights: Tensor) -> None:
    *counts, heads, width = checks.tensor("q", q, (*tokens, "heads", "width"), (E4M3,)).shape
    if not (heads and width):
        raise ValueError(f"q has shape {list(q.shape)}; it needs at least one head and one column")
    _check_floats("weights", weights, {"tokens": math.prod(counts), "heads": heads}, q)


def _check_floats(name: str, value: Tensor, axes: dict[str, int], q: Tensor) -> None:
    checks.same_device(name, checks.tensor(name, value, (*axes,), (torch.float32,)), "q", q)
    arguments.check_shape(name, value, (*axes.values(),))


def _cleaned(logits: Tensor, starts: Tensor | None, ends: Tensor) -> Tensor:
    column = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    outside = column >= ends[:, None]
    if starts is not None:
        outside |= column < starts[:, None]
    return logits.masked_fill_(outside, -math.inf)


def _logits(
    q: Tensor,
    gates: Tensor,
    keys: Tensor,
    scales: Tensor | None,
    table: Tensor | None,
    starts: Tensor | None,
    ends: Tensor,
    columns: int,
) -> Tensor:
    """`keys` are flat if they come with `scales`, and otherwise packed pages."""
    q, gates, keys = q.detach(), gates.detach(), keys.detach()
    scales = None if scales is None else scales.detach()
    if torch.compiler.is_compiling():
        logits: Tensor = _OPERATOR(q, gates, keys, scales, table, starts, ends, columns)
        return logits
    if scales is None:
        width, spec = q.shape[2], BlockScaled(q.shape[2], scales="page")
        cache = Cache(keys, latent_dim=width, rope_dim=0, format=spec)
        codes, factors, _ = Packed(spec, width, 0).parts(cache.pages)
        found = KeyRanges(
            codes.view(E4M3), factors.view(torch.float32)[..., 0], table, starts, ends
        )
    else:
        found = KeyRanges(keys[:, None], scales[:, None], table, starts, ends)
    with without_autocast(q.device):
        return inherit("auto", q).score_ranges(q, gates, found, columns).contiguous()


_OPERATOR = torch.library.custom_op("funcmla::drop_in_logits", _logits, mutates_args=())


@_OPERATOR.register_fake
def _shape(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty((q.shape[0], others[-1]), dtype=torch.float32)
