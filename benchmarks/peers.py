"""The decode peers behind one calling convention. A function plans, and returns the call to time.

Every call returns `[tokens, heads, value]`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.loading import Peers

Call = Callable[[], Tensor]
Plans = dict[str, Callable[[], Call]]
SCALE = 192**-0.5


class Decode(NamedTuple):
    q: Tensor  # [batch, new, heads, latent + rope]
    pages: Tensor
    table: Tensor
    lengths: Tensor
    latent: int = 512
    pair: tuple[Tensor, Tensor] | None = None  # `q` again, for the peers that take any strides

    @property
    def rope(self) -> int:
        return self.q.shape[3] - self.latent

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[..., : self.latent], rows[..., self.latent :]

    def queries(self) -> tuple[Tensor, Tensor]:
        """The latent and the rope, each `[tokens, heads, width]`."""
        return self.pair or self.split(self.q.flatten(0, 1))


def steps(count: int, size: int) -> Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device="cuda") * size


def flashmla(peers: Peers, work: Decode) -> Call:
    """It takes the queries in one piece, and their concatenation is not timed."""
    q, pages, table, lengths, *_ = work
    args = (q, pages.unsqueeze(2), 512, lengths, table, SCALE, q.shape[1] > 1)
    _, _, schedule, splits = peers.flashmla.dense_decode_fwd(*args, None, None)
    return lambda: peers.flashmla.dense_decode_fwd(*args, schedule, splits)[0].flatten(0, 1)


def flashmla_float8(peers: Peers, work: Decode) -> Call:
    """It rounds the queries to float8 as well, which is not timed."""
    q, pages, table, lengths, *_ = work
    rows, one = q.shape[1] * q.shape[2], torch.ones(1, device="cuda")
    schedule, splits = peers.flashmla.get_mla_decoding_metadata_dense_fp8(lengths, rows, 1)
    args = (q.to(pages.dtype), pages.unsqueeze(2), 512, lengths, table, SCALE, q.shape[1] > 1)
    decode = peers.flashmla.fwd_kvcache_mla_fp8
    return lambda: decode(*args, schedule, splits, one, one)[0].flatten(0, 1)


def fa3_decode(peers: Peers, work: Decode) -> Call:
    q, pages, table, lengths, *_ = work
    (batch, new, heads, _), longest = q.shape, int(lengths.max())
    (q_latent, q_rope), (latent, rope) = work.queries(), work.split(pages.unsqueeze(2))
    starts = steps(batch, new)
    schedule = peers.fa3.get_scheduler_metadata(
        batch, new, longest, heads, 1, work.rope, lengths, q.dtype, work.latent, starts,
        page_size=pages.shape[1], causal=True,
    )  # fmt: skip
    return lambda: peers.fa3.flash_attn_varlen_func(
        q_rope, rope, latent, new, starts, longest, seqused_k=lengths, q_v=q_latent,
        block_table=table, softmax_scale=SCALE, causal=True, fa_version=3,
        scheduler_metadata=schedule,
    )  # fmt: skip


def flashinfer_decode(peers: Peers, work: Decode, backend: str = "fa3") -> Call:
    """Over a float8 cache it keeps the queries in bfloat16. "fa2" uses only Ampere's instructions.

    Its plan raises on a few causal batches, whose heads do not divide its tile.
    """
    q, pages, table, lengths, *_ = work
    (batch, new, heads, _), page = q.shape, pages.shape[1]
    counts = (lengths + page - 1) // page
    page_starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    used = table[torch.arange(table.shape[1], device="cuda") < counts[:, None]]
    float8 = pages.dtype == torch.float8_e4m3fn
    mode = {"scale_mode": "kv-per-tensor"} if float8 else {}
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if float8 else {}
    space = q.new_empty(2**28, dtype=torch.uint8)
    wrapper = peers.flashinfer.BatchMLAPagedAttentionWrapper(space, backend=backend)
    wrapper.plan(
        steps(batch, new), page_starts, used, lengths, heads, work.latent, work.rope, page,
        new > 1, SCALE, q.dtype, pages.dtype, **mode,
    )  # fmt: skip
    out = q.new_empty(batch * new, heads, work.latent)
    return partial(wrapper.run, *work.queries(), *work.split(pages), out=out, **scales)


def vllm_triton(peers: Peers, work: Decode) -> Call:
    """With vLLM's own rule for the number of splits."""
    q, pages, table, lengths, latent, _ = work
    batch, new, heads, _ = q.shape
    rows, kv = q.flatten(0, 1), pages.unsqueeze(2)
    cores = torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = min(1 << (max(1, int(lengths.max()) // 512) - 1).bit_length(), 2 * cores)
    table = table.repeat_interleave(new, 0)
    lengths = (lengths[:, None] + torch.arange(1 - new, 1, device="cuda")).flatten().int()
    out, lse = q.new_empty(len(rows), heads, latent), torch.empty(len(rows), heads, device="cuda")
    partials, one = lse.new_empty(batch * new, heads, splits, latent + 1), lse.new_ones(())

    def call() -> Tensor:
        peers.triton_mla.decode_attention_fwd(
            rows, kv, kv[..., :latent], out, lse, table, lengths, partials, splits, SCALE,
            pages.shape[1], k_scale=one, v_scale=one, is_mla=True,
        )  # fmt: skip
        return out

    return call


def decoders(peers: Peers, work: Decode) -> Plans:
    """Those that are loaded and take this cache."""
    deepseek = (work.latent, work.rope) == (512, 64)
    for_flashmla = peers.flashmla and deepseek and work.pages.shape[1] == 64
    if work.pages.dtype == torch.float8_e4m3fn:
        able = [
            ("FlashMLA", flashmla_float8, for_flashmla),
            ("FlashInfer", flashinfer_decode, peers.flashinfer and deepseek),
        ]
    else:
        usual = work.latent in (256, 512)
        for_flashinfer = peers.flashinfer and usual and work.rope == 64
        able = [
            ("FlashMLA", flashmla, for_flashmla),
            ("FA3", fa3_decode, peers.fa3 and usual and work.rope <= 64),
            ("FlashInfer", flashinfer_decode, for_flashinfer),
            ("FlashInfer fa2", partial(flashinfer_decode, backend="fa2"), for_flashinfer),
            ("vLLM Triton", vllm_triton, peers.triton_mla),
        ]
    return {name: partial(plan, peers, work) for name, plan, usable in able if usable}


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
