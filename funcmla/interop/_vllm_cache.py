"""vLLM's two operations on a latent cache."""

import torch
from jaxtyping import Float, Int32, Int64, Shaped
from torch import Tensor

from funcmla.compiler.backends import inherit
from funcmla.core import checks
from funcmla.core.cache import Cache, check_scale, check_writable
from funcmla.core.slots import PackedTokens
from funcmla.core.torch_modes import is_tracked, refuse_gradient
from funcmla.interop import _arguments as arguments

_PLAIN = {
    "auto": checks.COMPUTE_DTYPES,
    "bfloat16": (torch.bfloat16,),
    "float16": (torch.float16,),
}
_FLOAT8 = ("fp8", "fp8_e4m3")


def concat_and_cache_mla(
    kv_c: Float[Tensor, "rows latent"],
    k_pe: Float[Tensor, "rows rope"],
    kv_cache: Shaped[Tensor, "pages page_size latent+rope"],
    slot_mapping: Int64[Tensor, " tokens"],
    kv_cache_dtype: str,
    scale: Float[Tensor, "..."],
    skip_scale: bool = False,
) -> None:
    """Stores row i in slot `slot_mapping[i]`. Rows with slot -1, or with no slot, are skipped.

    A float8 cache receives the rows divided by `scale`, unless `skip_scale`, and saturates.
    """
    if torch.compiler.is_compiling() and not is_tracked(kv_c, k_pe, kv_cache):
        _WRITE(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, skip_scale)
        return
    checks.tensor("kv_c", kv_c, ("rows", "latent"))
    checks.alike("k_pe", checks.tensor("k_pe", k_pe, ("rows", "rope")), "kv_c", kv_c)
    pages = _typed_pages("kv_cache", kv_cache, kv_cache_dtype, "kv_c", kv_c)
    latent, rope = kv_c.shape[1], k_pe.shape[1]
    arguments.check_shape("kv_cache", pages, (*pages.shape[:2], latent + rope))
    cache = _cache(pages, latent, 1.0 if skip_scale else scale)
    checks.tensor("slot_mapping", slot_mapping, ("tokens",), (torch.int64,))
    checks.same_device("slot_mapping", slot_mapping, "kv_cache", pages)
    tokens = len(slot_mapping)
    _check_rows("an entry of slot_mapping", tokens, kv_c=kv_c, k_pe=k_pe)
    if cache.quantized:
        message = "kv_c or k_pe requires a gradient, which float8 cannot keep; detach them"
        refuse_gradient(message, kv_c, k_pe)
    check_writable(cache)
    ops = inherit("auto", kv_c, k_pe, cache.pages, cache.scale)
    ops.write_slots(cache, slot_mapping, kv_c[:tokens], k_pe[:tokens])


def gather_and_maybe_dequant_cache(
    src_cache: Shaped[Tensor, "pages page_size width"],
    dst: Float[Tensor, "rows width"],
    block_table: Int32[Tensor, "requests table_width"],
    cu_seq_lens: Int32[Tensor, " requests+1"],
    token_to_seq: Int32[Tensor, " tokens"],
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Float[Tensor, "..."],
    seq_starts: Int32[Tensor, " requests"] | None = None,
) -> None:
    """Fills the first `num_tokens` rows of `dst` with dequantised cache rows of any width.

    With b = `token_to_seq[i]`, row i is request b's position `seq_starts[b] + i - cu_seq_lens[b]`.
    Starts need not be multiples of the page size.
    """
    if torch.compiler.is_compiling() and not is_tracked(src_cache, dst, scale):
        where = block_table, cu_seq_lens, token_to_seq, num_tokens
        _READ(src_cache, dst, *where, kv_cache_dtype, scale, seq_starts)
        return
    checks.tensor("dst", dst, ("rows", "width"))
    pages = _typed_pages("src_cache", src_cache, kv_cache_dtype, "dst", dst)
    arguments.check_shape("dst", dst, (len(dst), pages.shape[2]))
    cache = _cache(pages, pages.shape[2], scale)
    arguments.indices("block_table", block_table, ("requests", "table_width"), "dst", dst)
    arguments.indices("cu_seq_lens", cu_seq_lens, ("requests + 1",), "dst", dst)
    arguments.indices("token_to_seq", token_to_seq, ("tokens",), "dst", dst)
    requests = checks.integer("the length of cu_seq_lens", len(cu_seq_lens), 1) - 1
    _check_rows("a request of cu_seq_lens", requests, block_table=block_table)
    if seq_starts is not None:
        arguments.indices("seq_starts", seq_starts, ("requests",), "dst", dst)
        _check_rows("a request of cu_seq_lens", requests, seq_starts=seq_starts)
    tokens = checks.integer("num_tokens", num_tokens)
    _check_rows("a token of num_tokens", tokens, dst=dst, token_to_seq=token_to_seq)
    packed = PackedTokens(token_to_seq[:tokens], cu_seq_lens, seq_starts)
    inherit("auto", dst, cache.pages, cache.scale).read_tokens(cache, block_table, packed, dst)


# `torch.compile` sees each as one operator, as it does the originals.
_WRITE = torch.library.custom_op(
    "funcmla::concat_and_cache_mla",
    concat_and_cache_mla,
    mutates_args=["kv_cache"],
    schema="(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor? scale, bool skip_scale) -> ()",
)
_READ = torch.library.custom_op(
    "funcmla::gather_and_maybe_dequant_cache",
    gather_and_maybe_dequant_cache,
    mutates_args=["dst"],
    schema="(Tensor src_cache, Tensor(a!) dst, Tensor block_table, Tensor cu_seq_lens, "
    "Tensor token_to_seq, SymInt num_tokens, str kv_cache_dtype, Tensor? scale, "
    "Tensor? seq_starts) -> ()",
)


def _check_rows(each: str, needed: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if len(tensor) < needed:
            raise ValueError(f"{name} has {len(tensor)} rows; it needs one for {each}, {needed}")


def _typed_pages(
    name: str, pages: Tensor, kv_cache_dtype: str, rows_name: str, rows: Tensor
) -> Tensor:
    """Returns the pages in the dtype that `kv_cache_dtype` means, checked against `rows`."""
    axes = ("pages", "page_size", "width")
    if checks.instance("kv_cache_dtype", kv_cache_dtype, str) in _PLAIN:
        dtypes = _PLAIN[kv_cache_dtype]
        checks.tensor(f"with kv_cache_dtype={kv_cache_dtype!r}, {name}", pages, axes, dtypes)
        checks.alike(rows_name, rows, name, pages)
        return pages
    if kv_cache_dtype not in _FLOAT8:
        raise arguments.UnsupportedOptionError(
            f"kv_cache_dtype={kv_cache_dtype!r} is not supported; "
            f"use one of {', '.join(map(repr, (*_PLAIN, *_FLOAT8)))}"
        )
    dtypes = (torch.uint8, *checks.FLOAT8_DTYPES)
    checks.tensor(f"with kv_cache_dtype={kv_cache_dtype!r}, {name}", pages, axes, dtypes)
    checks.same_device(rows_name, rows, name, pages)
    return pages.view(float8_of(pages.device)) if pages.dtype == torch.uint8 else pages


def float8_of(device: torch.device) -> torch.dtype:
    """Returns the float8 format of the bytes that vLLM keeps on this device."""
    on_amd = device.type == "cuda" and torch.version.hip
    if on_amd and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94"):
        return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn


def _cache(pages: Tensor, latent: int, scale: Tensor | float) -> Cache:
    # vLLM passes a scale with every cache, and applies it to float8 ones alone.
    used = scale if pages.dtype in checks.FLOAT8_DTYPES else None
    cache = Cache(pages, latent_dim=latent, rope_dim=pages.shape[2] - latent, scale=used)
    check_scale(cache)
    return cache
