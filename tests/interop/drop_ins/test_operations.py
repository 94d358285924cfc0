"""vLLM's merge and cache operations, and the LSE converter."""

import math

import pytest
import torch

import funcmla as fm
from funcmla.interop import vllm
from funcmla.interop._vllm_cache import float8_of
from funcmla.interop.lse import to_state
from tests.interop.drop_ins.calls import (
    FORMATS,
    PAGE,
    assert_close,
    ints,
    merge_call,
    read_call,
    write_call,
)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("output", ["output", "prefix_output", "suffix_output"])
def test_merge_with_empty_sides_and_in_place(device, output):
    call, expected = merge_call(device)
    call["output"] = call[output]
    assert vllm.merge_attn_states(*call.values()) is None
    assert_close((call["output"], call["output_lse"]), expected)


@pytest.mark.parametrize("count", [0, 4, 6])
def test_merge_copies_the_suffix_for_tokens_without_context(device, count):
    call, (out, lse) = merge_call(device)
    vllm.merge_attn_states(**call, prefill_tokens_with_context=count)
    merged = call["output"][:count], call["output_lse"][:, :count]
    assert_close(merged, (out[:count], lse[:, :count]))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(call["output"][count:], call["suffix_output"][count:], **exactly)
    assert torch.equal(call["output_lse"][:, count:], call["suffix_lse"][:, count:])


def test_merge_into_float8_saturates(device):
    call, (out, _) = merge_call(device)
    output = torch.empty(out.shape, dtype=torch.float8_e4m3fn, device=device)
    scale = torch.tensor([2**-8], device=device)
    vllm.merge_attn_states(**call | {"output": output, "output_lse": None}, output_scale=scale)
    assert (out * 2**8).max() > 448
    expected = (out * 2**8).clamp(-448, 448)
    torch.testing.assert_close(output.cpu().double(), expected, rtol=2**-4, atol=2**-9)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize(
    ("name", "dtype", "skip_scale"), [*((*f, False) for f in FORMATS), (*FORMATS[1], True)]
)
def test_concat_and_cache_writes_its_slots_and_nothing_else(device, name, dtype, skip_scale):
    call, buffer, meaning = write_call(device, name, dtype)
    rows = torch.cat([call["kv_c"], call["k_pe"]], 1).cpu()
    if name != "auto":
        scale, largest = 1 if skip_scale else call["scale"].item(), torch.finfo(meaning).max
        rows = (rows.double() / scale).float().clamp(-largest, largest).to(meaning)
    expected = buffer.view(torch.uint8).cpu().clone()
    for token, slot in ((0, 7), (2, 0), (3, 28)):
        stored = rows[token].view(torch.uint8)
        expected[slot // PAGE, 1, slot % PAGE, : len(stored)] = stored
    assert vllm.concat_and_cache_mla(*call.values(), skip_scale) is None
    assert torch.equal(buffer.view(torch.uint8).cpu(), expected)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("first", [None, (7, 0, 3)])
@pytest.mark.parametrize(("name", "dtype"), FORMATS)
def test_gather_reads_from_any_start(device, name, dtype, first):
    call, meaning = read_call(device, name, dtype)
    assert (
        vllm.gather_and_maybe_dequant_cache(*call.values(), first and ints(first, device)) is None
    )
    values = call["src_cache"].cpu().view(meaning).double()
    values *= 1 if name == "auto" else call["scale"].item()
    a, _, b = first or (0, 0, 0)
    rows = values[[4, 0, 2]].flatten(0, 1)[a : a + 8], values[[5, 1]].flatten(0, 1)[b : b + 4]
    assert torch.equal(call["dst"][:12].cpu(), torch.cat(rows).float().bfloat16())
    assert (call["dst"][12:] == 7).all()


@pytest.mark.kernels
@pytest.mark.usefixtures("kernels")
def test_cache_kernels_skip_addresses_out_of_range(device):
    call, buffer, _ = write_call(device)
    before, slots = buffer.clone(), torch.tensor([30, -7, 2**32, 2**62], device=device)
    vllm.concat_and_cache_mla(**call | {"slot_mapping": slots})
    assert torch.equal(buffer, before)
    call, _ = read_call(device)
    stray = {"num_tokens": 13, "seq_starts": ints([15, 0, 10], device)}
    vllm.gather_and_maybe_dequant_cache(**call | stray)
    assert (call["dst"] == 7).all()


@pytest.mark.gpu
def test_cache_operations_reach_past_4_gib_without_waiting_for_the_gpu(device):
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GiB of free memory")
    pages = 2**32 // (64 * 576) + 2
    cache = torch.empty(pages, 64, 576, dtype=torch.uint8, device=device)
    rows = torch.randint(-8, 8, (1, 576), device=device).bfloat16()
    dst, one = torch.zeros_like(rows), torch.ones(1, device=device)
    slot = torch.tensor([(pages - 1) * 64], device=device)
    where = ints([[pages - 1]], device), ints([0, 1], device), ints([0], device)

    def round_trip():
        vllm.concat_and_cache_mla(rows[:, :512], rows[:, 512:], cache, slot, "fp8", one)
        vllm.gather_and_maybe_dequant_cache(cache, dst, *where, 1, "fp8", one)

    round_trip()
    # A capture fails if anything in it waits for the GPU.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        round_trip()
    rows += 1
    graph.replay()
    assert torch.equal(dst, rows)
    assert torch.equal(cache[-1, :1].view(float8_of(cache.device)).bfloat16(), rows)


@pytest.mark.parametrize("base", [2, math.e])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_other_kernels_results_become_states(device, base, heads_first, batch):
    out, natural = torch.randn(*batch, 4, 4, 3), torch.randn(*batch, 4, 4)
    theirs, lse = out.clone(), natural / math.log(base)
    theirs[..., :3, 1, :], lse[..., :3, 1] = math.nan, torch.tensor([math.inf, -math.inf, math.nan])
    out[..., :3, 1, :], natural[..., :3, 1] = 0, -math.inf
    lse = lse.mT.contiguous() if heads_first else lse
    state = to_state(theirs.to(device), lse.to(device), heads_first=heads_first, base=base)
    assert isinstance(state, fm.State)
    assert_close(state, (out.view(-1, 4, 3).double(), natural.view(-1, 4).double()))
