"""The peers behind one calling convention. A function plans, and returns the call to time.

Every call returns `[tokens, heads, value]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.loading import Peers

Call = Callable[[], Tensor]
SCALE = 192**-0.5


class Decode(NamedTuple):
    q: Tensor  # [batch, new, heads, 576]
    pages: Tensor
    table: Tensor
    lengths: Tensor


def _steps(count: int, size: int) -> Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device="cuda") * size


def flashmla(peers: Peers, q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor) -> Call:
    args = (q, pages.unsqueeze(2), 512, lengths, table, SCALE, q.shape[1] > 1)
    _, _, schedule, splits = peers.flashmla.dense_decode_fwd(*args, None, None)
    return lambda: peers.flashmla.dense_decode_fwd(*args, schedule, splits)[0].flatten(0, 1)


def flashmla_float8(peers: Peers, q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor) -> Call:
    """It rounds the queries to float8 as well, which is not timed."""
    rows, one = q.shape[1] * q.shape[2], torch.ones(1, device="cuda")
    schedule, splits = peers.flashmla.get_mla_decoding_metadata_dense_fp8(lengths, rows, 1)
    args = (q.to(pages.dtype), pages.unsqueeze(2), 512, lengths, table, SCALE, q.shape[1] > 1)
    return lambda: peers.flashmla.fwd_kvcache_mla_fp8(*args, schedule, splits, one, one)[0].flatten(
        0, 1
    )


def fa3_decode(peers: Peers, q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor) -> Call:
    batch, new, heads, _ = q.shape
    rows, kv, longest, starts = (
        q.flatten(0, 1),
        pages.unsqueeze(2),
        int(lengths.max()),
        _steps(batch, new),
    )
    schedule = peers.fa3.get_scheduler_metadata(
        batch, new, longest, heads, 1, 64, lengths, q.dtype, 512, starts,
        page_size=pages.shape[1], causal=True,
    )  # fmt: skip
    return lambda: peers.fa3.flash_attn_varlen_func(
        rows[..., 512:], kv[..., 512:], kv[..., :512], new, starts, longest,
        seqused_k=lengths, q_v=rows[..., :512], block_table=table, softmax_scale=SCALE,
        causal=True, fa_version=3, scheduler_metadata=schedule,
    )  # fmt: skip


def vllm_triton(peers: Peers, q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor) -> Call:
    """With vLLM's own rule for the number of splits."""
    batch, new, heads, _ = q.shape
    rows, kv = q.flatten(0, 1), pages.unsqueeze(2)
    cores = torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = min(1 << (max(1, int(lengths.max()) // 512) - 1).bit_length(), 2 * cores)
    table = table.repeat_interleave(new, 0)
    lengths = (lengths[:, None] + torch.arange(1 - new, 1, device="cuda")).flatten().int()
    out, lse = q.new_empty(batch * new, heads, 512), torch.empty(batch * new, heads, device="cuda")
    partial, one = lse.new_empty(batch * new, heads, splits, 513), lse.new_ones(())

    def call() -> Tensor:
        peers.triton_mla.decode_attention_fwd(
            rows, kv, kv[..., :512], out, lse, table, lengths, partial, splits, SCALE,
            pages.shape[1], k_scale=one, v_scale=one, is_mla=True,
        )  # fmt: skip
        return out

    return call


def decoders(peers: Peers, work: Decode) -> dict[str, Callable[[], Call]]:
    """Those that are loaded and take this cache."""
    pages_of_64 = work.pages.shape[1] == 64
    if work.pages.dtype == torch.float8_e4m3fn:
        able = [("FlashMLA", flashmla_float8, peers.flashmla and pages_of_64)]
    else:
        able = [
            ("FlashMLA", flashmla, peers.flashmla and pages_of_64),
            ("FA3", fa3_decode, peers.fa3),
            ("vLLM Triton", vllm_triton, peers.triton_mla),
        ]
    return {name: (lambda plan=plan: plan(peers, *work)) for name, plan, usable in able if usable}


def with_projections(plan: Callable[[], Call], work: Decode, q: Tensor, kv_b: Tensor) -> Call:
    """A decode peer between the two projections that absorbing needs. They fill `work.q`."""
    decode, absorbed = plan(), work.q.flatten(0, 1)
    uk, uv = kv_b.view(q.shape[1], 256, 512).split(128, 1)
    out = q.new_empty(*q.shape[:2], 128)
    absorbed[..., 512:] = q[..., 128:]

    def call() -> Tensor:
        torch.bmm(q[..., :128].transpose(0, 1), uk, out=absorbed[..., :512].transpose(0, 1))
        torch.bmm(decode().transpose(0, 1), uv.mT, out=out.transpose(0, 1))
        return out

    return call


def fa3_prefill(
    peers: Peers, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int
) -> Call:
    return lambda: peers.fa3.flash_attn_varlen_func(
        q, k, v, longest, starts, longest, starts, softmax_scale=SCALE, causal=True, fa_version=3
    )


def cudnn_prefill(q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Each is `[batch, tokens, heads, width]`."""

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=SCALE
            )
        return out.transpose(1, 2).flatten(0, 1)

    return call


def vllm_recipe(
    peers: Peers, q: Tensor, new: Tensor, pages: Tensor, table: Tensor, context: int, kv_b: Tensor
) -> Call:
    """One request: gather, up-project, concatenate, FA3 and merge, for each chunk of 65,536.

    The gather and the concatenation are PyTorch's here, where vLLM has CUDA kernels of its own.
    """
    heads, page = q.shape[1], pages.shape[1]
    bounds = [(start, min(start + 65536, context)) for start in range(0, context, 65536)]
    starts = {n: _steps(1, n) for n in (len(q), *(stop - start for start, stop in bounds))}

    def attend(latent: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        n = len(latent)
        kv = (latent[:, :512] @ kv_b.T).view(n, heads, 256)
        k = torch.cat([kv[..., :128], latent[:, None, 512:].expand(-1, heads, -1)], -1)
        return peers.fa3.flash_attn_varlen_func(
            q, k, kv[..., 128:], len(q), starts[len(q)], n, starts[n], softmax_scale=SCALE,
            causal=causal, fa_version=3, return_softmax_lse=True,
        )  # fmt: skip

    def call() -> Tensor:
        out, lse = attend(new, True)
        for start, stop in bounds:
            rows = pages.index_select(0, table[start // page : -(-stop // page)]).flatten(0, 1)
            merged = torch.empty_like(out), torch.empty_like(lse)
            peers.merge(merged[0], *attend(rows[: stop - start], False), out, lse, merged[1])
            out, lse = merged
        return out

    return call
