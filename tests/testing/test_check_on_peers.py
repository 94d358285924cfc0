"""`check`, pointed at other projects' kernels. FUNCMLA_PEERS names an archive from `pack_peers`."""

import os
from pathlib import Path

import pytest
import torch

import funcmla as fm
from funcmla.testing import Widths, check

pytestmark = pytest.mark.hopper
SUPPORTED = {
    "device": "cuda",
    "dtype": torch.bfloat16,
    "widths": [Widths()],
    "page_sizes": [64],
    "heads": [16],
    "absorbed": True,
    "max_query_len": 4,
}


def peers():
    from benchmarks.loading import load_peers

    archive = os.environ.get("FUNCMLA_PEERS")
    return load_peers(Path(archive) if archive else None)


def flashmla(q, pages, table, lengths, scale):
    out, lse, *_ = peers().flashmla.dense_decode_fwd(
        q[:, None], pages[:, :, None], 512, lengths, table, scale, False, None, None
    )
    return out[:, 0], lse[:, :, 0]


def vllm_triton(q, pages, table, lengths, scale):
    out, lse = q.new_empty(*q.shape[:2], 512), torch.empty(q.shape[:2], device="cuda")
    one, kv, partial = lse.new_ones(()), pages[:, :, None], lse.new_empty(*q.shape[:2], 4, 513)
    peers().triton_mla.decode_attention_fwd(
        q, kv, kv[..., :512], out, lse, table, lengths, partial, 4, scale, 64,
        k_scale=one, v_scale=one, is_mla=True,
    )  # fmt: skip
    return out, lse


def adapted(kernel, mend_empty_rows):
    """Each token becomes a request over the keys that it sees, in pages that end in NaN."""

    def make(scale):
        def attend(q, cache, batch, weights):
            if not len(q):
                return fm.State(q[..., :512], q[..., 0].float())
            rows, positions, key_start = fm.gather(cache, batch)
            counts = key_start.diff().tolist()
            width = max(counts) // 64 + 1
            pages = rows.new_full((len(counts), width * 64, 576), torch.nan)
            places = positions.new_full(pages.shape[:2], 2**30)
            for i, own in enumerate(zip(rows.split(counts), positions.split(counts), strict=True)):
                pages[i, : counts[i]], places[i, : counts[i]] = own
            lengths = (places[batch.requests] <= batch.positions[:, None]).sum(1).int()
            table = (batch.requests[:, None] * width + torch.arange(width, device="cuda")).int()
            out, lse = kernel(q.contiguous(), pages.view(-1, 64, 576), table, lengths, scale)
            if mend_empty_rows:
                out, lse = (
                    out.masked_fill(lengths[:, None, None] == 0, 0),
                    lse.masked_fill(lengths[:, None] == 0, -torch.inf),
                )
            return fm.State(out, lse)

        return attend

    return make


@pytest.mark.parametrize(
    ("name", "kernel", "finding"),
    [
        ("flashmla", flashmla, "no visible key has LSE inf"),
        ("triton_mla", vllm_triton, "no visible key has a NaN"),
    ],
    ids=["FlashMLA", "vLLM Triton"],
)
def test_a_peer_differs_only_in_its_empty_rows(name, kernel, finding):
    if getattr(peers(), name) is None:
        pytest.skip(f"not loaded: {peers().missing}")
    with pytest.raises(AssertionError, match=finding) as failure:
        check(adapted(kernel, mend_empty_rows=False), **SUPPORTED)
    print(failure.value)
    check(adapted(kernel, mend_empty_rows=True), **SUPPORTED)
