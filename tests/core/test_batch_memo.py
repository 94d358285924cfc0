"""What a batch keeps: it is out of callers' reach, small, and right on every stream."""

import gc
import time

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states
from tests.helpers import assert_same_bits

SMALL = Widths(16, 8, 8, 8)


@pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
def test_writing_to_what_a_batch_hands_out_changes_no_later_call(backend, device, on_device):
    case = Case((2, 5), (30, 9), 2, Widths(32, 16, 16, 16))
    q, cache, batch, weights = case.inputs(torch.bfloat16, device, on_device=on_device)

    def step():
        written = fm.append(cache, batch, q.new_ones(7, 48), donate=False, backend=backend)
        return fm.jit(fm.attention(1), backend=backend)(q, written, batch, weights)

    before = step()
    handed_out = [batch.positions, batch.requests, batch.query_start, fm.slots(batch, 16)]
    handed_out += [*fm.gather(cache, batch, backend=backend), batch.query_lens, batch.seq_lens]
    for tensor in handed_out:
        if isinstance(tensor, torch.Tensor):
            tensor -= 1
    assert_same_bits(step(), before)


def test_ragged_lists_take_about_the_time_of_filling_their_table():
    lists = [[*range(15_625)], *[[1]] * 2_559]
    start = time.process_time()
    torch.full((len(lists), len(lists[0])), -1, dtype=torch.int32)
    filled = time.process_time()
    batch = fm.host_batch([1] * len(lists), [10**6, *[1] * 2_559], lists)
    assert fm.slots(batch, 64)[:2].tolist() == [10**6 - 1, 64]
    assert time.process_time() - filled < 5 * (filled - start) + 0.5


def test_a_batch_keeps_no_memory_for_each_token_of_each_chunk():
    def tensor_bytes():
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor)

    tokens, chunks = 512, 64
    inputs = Case((tokens,), (16 * chunks,), 1, SMALL).inputs()
    before = tensor_bytes()
    fm.chunked(fm.attention(1), 16)(*inputs)
    assert tensor_bytes() - before < tokens * chunks


def on_a_busy_stream(call):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        return call(), stream


@pytest.mark.gpu
@pytest.mark.parametrize("absorbed", [True, False], ids=["absorbed", "expanded"])
class TestStreams:
    @pytest.fixture
    def setting(self, absorbed):
        case = Case((1, 90), (700, 300), page_size=64, absorbed=absorbed)
        values = case.values(torch.bfloat16, "cuda")
        q, cache, batch, weights = case.inputs(values=values)
        attend, table = fm.jit(fm.chunked(fm.attention(case.scale), 256)), batch.block_table.cpu()
        attend(q, cache, batch, weights)
        torch.cuda.synchronize()
        return (
            lambda: fm.host_batch(case.query_lens, case.seq_lens, table),
            lambda batch: attend(q, cache, batch, weights),
            case.expected(values),
        )

    def test_a_second_stream_does_not_read_an_upload_that_the_first_has_yet_to_make(self, setting):
        new_batch, attend, expected = setting
        batch = new_batch()
        first, _ = on_a_busy_stream(lambda: attend(batch))
        second = attend(batch)
        torch.cuda.synchronize()
        assert_equal_states(first, expected)
        assert_equal_states(second, expected)

    def test_a_batch_may_be_freed_while_another_stream_has_yet_to_read_it(self, setting):
        new_batch, attend, expected = setting
        batches = [new_batch()]
        attend(batches[0])
        state, _ = on_a_busy_stream(lambda: attend(batches.pop()))
        gc.collect()
        reused = [torch.zeros(64, dtype=torch.int32, device="cuda") for _ in range(2000)]
        torch.cuda.synchronize()
        assert_equal_states(state, expected)
        assert not torch.stack(reused).any()
