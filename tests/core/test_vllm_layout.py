"""The cache layout and the chunk counts, against outputs recorded from vLLM."""

import json
from pathlib import Path

import pytest
import torch

import funcmla as fm
from properties.vllm_plans import vllm_chunk_count

GOLDEN = json.loads((Path(__file__).parents[1] / "data" / "vllm_golden.json").read_text())


def recorded(name):
    return pytest.mark.parametrize("case", GOLDEN[name]["cases"])


@recorded("dcp_local_seq_lens")
def test_local_lengths(case):
    shards = [fm.Shard(r, case["dcp_size"], case["interleave"]) for r in range(case["dcp_size"])]
    assert [[s.local_len(n) for s in shards] for n in case["seq_lens"]] == case["local_seq_lens"]


@recorded("dcp_slot_mapping")
def test_slots_and_append_slot_for_slot(case, backend, device):
    starts, size, tokens = case["query_start_loc"], case["block_size"], case["num_tokens_padded"]
    ends = [case["positions"][stop - 1] + 1 if stop else 0 for stop in starts[1:]]
    tensors = [
        torch.tensor(x, dtype=torch.int32, device=device)
        for x in (starts, ends, case["block_table"])
    ]
    rows = torch.arange(1.0, tokens + 1, device=device)[:, None]
    pages = torch.zeros(int(tensors[2].max()) + 1, size, 1, device=device)
    for rank, expected in enumerate(case["slot_mapping"]):
        shard = fm.Shard(rank, case["dcp_size"], case["interleave"])
        batch = fm.device_batch(*tensors, tokens=tokens, max_query_len=tokens, shard=shard)
        assert fm.slots(batch, size).tolist() == expected
        cache = fm.Cache(pages, latent_dim=1, rope_dim=0)
        written = fm.append(cache, batch, rows, donate=False, backend=backend).pages.flatten()
        found = {slot: int(written[slot]) - 1 for slot in written.nonzero().flatten().tolist()}
        assert found == {slot: token for token, slot in enumerate(expected) if slot >= 0}


@recorded("packed_chunk_plans")
def test_plans_have_no_more_chunks(case):
    sizes = [case[name] for name in ("workspace_size", "block_size", "dcp_size", "interleave")]
    assert len(fm.plan_chunks(case["context_lens"], *sizes)) <= len(case["chunks"])


@recorded("packed_chunk_plans")
def test_the_laws_count_vllms_chunks_rightly(case):
    sizes = case["workspace_size"], case["chunk_alignment"], case["dcp_size"] * case["interleave"]
    assert vllm_chunk_count(case["context_lens"], *sizes) == len(case["chunks"])
