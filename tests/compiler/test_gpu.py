"""What only a GPU can show: memory, graphs, and that the host never waits."""

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, assert_equal_states
from tests.helpers import long_prefill, peak_bytes

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def test_peak_memory_is_known_beforehand_and_does_not_grow_with_the_context():
    mla, peaks = fm.mla(0.07), []
    for context in (100_000, 1_000_000):
        arguments = long_prefill(context)
        peaks.append(peak_bytes(mla, arguments))
        predicted = mla.lower(*arguments).workspace_bytes
        print(f"{context} cached: peak {peaks[-1]}, workspace_bytes {predicted}")
        assert peaks[-1] == pytest.approx(predicted, rel=0.1)
    assert peaks[0] == peaks[1]


def test_a_step_never_waits_for_the_gpu():
    case = Case((1, 700, 2), (900, 1300, 50), page_size=64)
    values = case.values(BF16, "cuda")
    q, cache, batch, weights = case.inputs(values=values)
    table, mla = batch.block_table.cpu(), fm.mla(case.scale, max_keys=512)
    rows = torch.cat([s[-n:] for s, n in zip(values.sequences, case.query_lens, strict=True)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = fm.host_batch(case.query_lens, case.seq_lens, table)
        state = mla(q, fm.append(cache, batch, rows, donate=True), batch, weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal_states(state, case.expected(values))


@pytest.mark.hopper
def test_auto_runs_the_kernels_that_lower_names():
    case = Case((1, 300), (900, 1000), heads=64, page_size=64)
    mla, arguments = fm.mla(case.scale), case.inputs(BF16, "cuda")
    named = mla.lower(*arguments).kernels
    assert {"hopper.paged_decode", "hopper.ragged_prefill"} <= set(named)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mla(*arguments)
        torch.cuda.synchronize()
    assert {name.split(".")[1] for name in named} <= {event.name for event in profile.events()}


def test_one_request_shared_by_every_program():
    programs = 2 * torch.cuda.get_device_properties().multi_processor_count
    case = Case((1,), (64 * programs,), heads=16, page_size=64, absorbed=True)
    values = case.values(BF16, "cuda")
    for backend in ("auto", "triton"):
        state = fm.mla(case.scale, backend=backend)(*case.inputs(values=values))
        assert_equal_states(state, case.expected(values))
