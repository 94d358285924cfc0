"""`check_invariance` passes a function that is invariant, and finds each way of not being so."""

import math
import re

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, InvarianceTrial, Life, Widths, check_invariance

WIDTHS = [Widths(8, 4, 4, 4)]
SIZES = {"widths": WIDTHS, "absorbed": True, "max_context": 200, "max_query_len": 9}


def summing(fault=lambda *_: 0):
    """A function of each token's query and visible keys, exact as it sums only small integers."""

    def make(scale, group=None):
        def attend(q, cache, batch, weights):
            rows, k_pos, key_start = fm.gather(cache, batch)
            owner = torch.searchsorted(key_start[1:], torch.arange(len(rows)), right=True)
            seen = (batch.requests[:, None] == owner) & (k_pos <= batch.positions[:, None])
            if batch.selected is not None:
                seen &= (batch.selected[:, :, None] == k_pos).any(1)
            out = q + (seen.float() @ (4 * rows.float()).round())[:, None]
            return fm.State(out, out.sum(-1).round() * 0 + fault(q, cache, batch))

        return attend

    return make


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 20},
        {"distributed": True},
        {"storage": torch.float8_e4m3fn, "dtype": torch.bfloat16},
        {"storage": fm.BlockScaled(4), "distributed": True},
        {"storage": fm.BlockScaled(4, "page")},
        {"max_context": 0, "max_query_len": 1, "max_requests": 1},
    ],
    ids=str,
)
def test_both_lives_get_the_same_queries_and_keys(options):
    check_invariance(summing(), max_examples=15, **SIZES | options)


def per_token(numbers, batch):
    return torch.as_tensor(numbers)[batch.requests, None]


FAULTS = {
    "neighbours": lambda q, cache, batch: len(batch.block_table) > 2,
    "order": lambda q, cache, batch: batch.requests[:, None] > 0,
    "padding": lambda q, cache, batch: (batch.requests < 0).any(),
    "kind of batch": lambda q, cache, batch: isinstance(batch.seq_lens, tuple),
    "pages": lambda q, cache, batch: per_token(batch.block_table[:, 0], batch),
    "table": lambda q, cache, batch: batch.block_table.shape[1] > 300,
    "decode": lambda q, cache, batch: per_token(batch.query_lens, batch) == 1,
    "cuts": lambda q, cache, batch: per_token(batch.seq_lens, batch),
    "prefixes": lambda q, cache, batch: "prefix_len" in repr(batch),
    "junk": lambda q, cache, batch: cache.pages.isnan().any(),
    "NaN in both": lambda *_: math.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_finds_a_dependence_on(fault):
    with pytest.raises(AssertionError, match="lse differs, or is NaN"):
        check_invariance(summing(FAULTS[fault]), **SIZES)


def test_the_sign_of_a_zero_counts():
    def make(scale):
        return lambda q, cache, batch, weights: (q * 0 * (len(q) - 1.5), q[..., 0])

    with pytest.raises(AssertionError, match=r"-0\.0 when"):
        check_invariance(make, **SIZES)


@pytest.mark.parametrize("storage", [None, torch.float8_e4m3fn, fm.BlockScaled(4)], ids=str)
def test_a_failure_names_the_token_and_both_lives_and_can_be_pasted(storage):
    make = summing(FAULTS["decode"])
    with pytest.raises(AssertionError) as failure:
        check_invariance(make, storage=storage, **SIZES)
    message = str(failure.value)
    assert re.search(r"first is at position \d+, where lse\[0\] is", message)
    assert "1.0 when decoded, alone in a host_batch" in message
    assert re.search(r"0\.0 when in a step of positions \d+ to \d+, alone in a host_batch", message)
    with pytest.raises(AssertionError, match="lse differs"):
        exec(message[message.index("import torch") :], {"make": make})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": torch.int8}, "storage must be"),
        ({"storage": fm.BlockScaled()}, "give widths"),
        ({"storage": fm.BlockScaled(), "widths": WIDTHS}, "does not divide"),
        ({"k": 0}, "k must be"),
        ({"max_requests": 0}, "max_requests"),
        ({"heads": 16}, "heads must be a list"),
        ({"distributed": True}, "a scale and a group"),
        ({"distributed": True, "max_world": 1}, "max_world"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_invariance(fm.attention, **options)


@pytest.mark.parametrize(
    ("life", "message"),
    [
        (Life((7, 9)), "no token in common"),
        (Life((2, 7)), "cuts must rise within 5 to 9"),
        (Life((5, 7), shared=6), "past the first cut"),
    ],
)
def test_a_trial_refuses_lives_that_it_cannot_compare(life, message):
    with pytest.raises(ValueError, match=message):
        InvarianceTrial(Case((4,), (9,)), (Life((5, 7)), life)).run(fm.attention)
