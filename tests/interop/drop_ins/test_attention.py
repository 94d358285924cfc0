"""The attention drop-ins against float64 references."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import funcmla as fm
from funcmla.interop import flash_attn, flash_mla, vllm
from funcmla.interop.lse import to_state
from tests.interop.drop_ins.calls import (
    HEADS,
    LATENT,
    SCALE,
    WIDTH,
    assert_close,
    decode_call,
    decode_case,
    exact_mla,
    exact_packed,
    ints,
    mla_call,
    varlen_call,
)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "groups"), [(1, 1), (3, 1), (3, 2)])
def test_flash_mla_with_empty_and_short_requests(device, causal, queries, groups):
    call, sequences = mla_call(device, (23, 0, 2, 1, 10), queries, groups)
    out, lse = flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    assert_close((out, lse), exact_mla(call["q"], sequences, WIDTH**-0.5, causal))
    assert out.is_contiguous() and lse.is_contiguous()


def test_flash_mla_in_the_old_style_and_into_a_buffer(device):
    call, sequences = mla_call(device, queries=2)
    schedule = flash_mla.get_mla_metadata(call["cache_seqlens"], 2 * HEADS, 1)
    buffer = torch.full((2, 2, HEADS, LATENT), math.nan, device=device)
    positional = (*list(call.values())[:5], *schedule, SCALE, True)
    out, lse = flash_mla.flash_mla_with_kvcache(*positional, out=buffer)
    assert out is buffer
    assert_close((out, lse), exact_mla(call["q"], sequences, SCALE, True))


def test_flash_mla_takes_a_schedule_whose_fields_were_set(device):
    call, sequences = mla_call(device)
    schedule, Schedule = call["tile_scheduler_metadata"], flash_mla.FlashMLASchedMeta
    assert schedule == Schedule(False, None, None, None) and schedule in {schedule}
    schedule.tile_scheduler_metadata, schedule.num_splits = (
        ints([[0] * 8], device),
        ints([0], device),
    )
    schedule.have_initialized = True
    schedule.config = Schedule.Config(2, 1, HEADS, 5, 1, False, False, None, None, None)
    assert replace(schedule.config, s_q=2, extra_topk=None).h_q == HEADS
    found = flash_mla.flash_mla_with_kvcache(**call)
    assert_close(found, exact_mla(call["q"], sequences, WIDTH**-0.5, False))
    assert flash_mla.get_mla_metadata()[0].num_splits is None


@pytest.mark.parametrize(("requests", "queries"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_mla_without_queries(device, requests, queries, causal):
    call, _ = mla_call(device, queries=queries)
    call |= {name: call[name][:requests] for name in ("q", "block_table", "cache_seqlens")}
    out, lse = flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    assert out.shape == (requests, queries, HEADS, LATENT)
    assert lse.shape == (requests, HEADS, queries)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_flash_mla_replays_in_a_graph_after_its_lengths_change(device, causal):
    call, sequences = mla_call(device, (23, 9), queries=3)
    flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = flash_mla.flash_mla_with_kvcache(**call, causal=causal)
    call["cache_seqlens"].copy_(ints([2, 7], device))
    graph.replay()
    shorter = [sequences[0][:2], sequences[1][:7]]
    assert_close(found, exact_mla(call["q"], shorter, WIDTH**-0.5, causal))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn_with_grouped_heads_and_unequal_widths(device, causal):
    call, requests = varlen_call(device)
    positional = (*call.values(), 0.0, SCALE, causal)
    out, lse = flash_attn.flash_attn_varlen_func(*positional, return_softmax_lse=True)
    assert_close((out, lse), exact_packed(*requests, SCALE, causal, math.inf))
    assert lse.is_contiguous()


def test_flash_attn_returns_what_its_flags_ask_for(device):
    call, requests = varlen_call(device)
    out, lse, mask = flash_attn.flash_attn_varlen_func(**call, return_attn_probs=True)
    assert_close((out, lse), exact_packed(*requests, WIDTH**-0.5, False, math.inf))
    assert mask.numel() == 0
    assert torch.equal(flash_attn.flash_attn_varlen_func(**call, window_size=[-1, -1]), out)


def test_vllm_asks_for_the_lse_as_it_does_on_rocm(device):
    call, requests = varlen_call(device)
    out, lse, mask = vllm.flash_attn_varlen_func(**call, return_attn_probs=True)
    assert_close((out, lse), exact_packed(*requests, WIDTH**-0.5, False, math.inf))
    assert mask.numel() == 0
    both = vllm.flash_attn_varlen_func(**call, return_attn_probs=True, return_softmax_lse=True)
    assert len(both) == 2


@pytest.mark.parametrize("causal", [1, np.True_])
def test_vllm_passes_descales_that_only_float8_would_use(device, causal):
    call, requests = varlen_call(device)
    descale = torch.tensor(0.5, device=device).expand(5, 2)
    call |= dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale)
    found = vllm.flash_attn_varlen_func(**call, causal=causal, return_softmax_lse=True)
    assert_close(found, exact_packed(*requests, WIDTH**-0.5, True, math.inf))


@pytest.mark.parametrize(("version", "empty"), [(2, math.inf), (3, -math.inf), (4, -math.inf)])
def test_vllm_prefill_marks_empty_rows_as_its_version_does(device, version, empty):
    call, requests = varlen_call(device)
    order = ("q", "k", "v", "max_seqlen_q", "cu_seqlens_q", "max_seqlen_k", "cu_seqlens_k")
    buffer = torch.full((13, HEADS, 2 * LATENT), math.nan, device=device)[..., :LATENT]
    out, lse = vllm.flash_attn_varlen_func(
        *map(call.get, order), causal=True, return_softmax_lse=True, out=buffer, fa_version=version
    )
    assert out is buffer
    assert_close((out, lse), exact_packed(*requests, WIDTH**-0.5, True, empty))


@pytest.mark.parametrize(("version", "empty"), [(2, math.inf), (3, math.inf), (4, -math.inf)])
def test_vllm_prefill_with_no_keys_at_all(device, version, empty):
    call, requests = varlen_call(device, (2, 1), (0, 0))
    found = vllm.flash_attn_varlen_func(**call, return_softmax_lse=True, fa_version=version)
    assert_close(found, exact_packed(*requests, 1, False, empty))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("causal", [False, True])
def test_vllm_decode_with_padding_tokens(device, causal):
    q, query_lens, sequences, expected = decode_case(device, causal)
    call = decode_call(device, torch.cat([q, q[:2]]), query_lens, sequences)
    out, lse = vllm.flash_attn_varlen_func(**call, causal=causal)
    assert_close((out[:9], lse[:, :9]), expected)
    assert not out[9:].any() and lse[:, 9:].isneginf().all()


def test_vllm_decode_puts_tokens_first_in_version_4(device):
    *case, (out, lse) = decode_case(device, True)
    call = decode_call(device, *case) | {"fa_version": 4}
    assert_close(vllm.flash_attn_varlen_func(**call, causal=True), (out, lse.T))


@pytest.mark.parametrize("causal", [False, True])
def test_vllm_decode_on_context_parallel_ranks_merges_to_the_whole(device, causal):
    q, query_lens, sequences, expected = decode_case(device, causal)
    whole = {"cp_world_size": 3, "cp_tot_seqused_k": ints([*map(len, sequences)], device)}
    states = []
    for rank in range(3):
        call = decode_call(device, q, query_lens, [rows[rank::3] for rows in sequences])
        found = vllm.flash_attn_varlen_func(**call, **whole, cp_rank=rank, causal=causal)
        states.append(to_state(*found, heads_first=True))
    out, lse = fm.merge(*states)
    assert_close((out, lse.T), expected)


def test_vllm_decode_refuses_keys_and_values_of_different_caches(device):
    call = decode_call(device, *decode_case(device, True)[:3])
    with pytest.raises(NotImplementedError, match="views of one cache"):
        vllm.flash_attn_varlen_func(**call | {"k": call["k"].clone()})
