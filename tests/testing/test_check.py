"""`check` passes a right function, and explains a wrong one."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import funcmla as fm
from funcmla.testing import Widths, check


def users_function(fault=None):
    """Attention as a user would write it, with one thing wrong."""

    def make(scale):
        def attend(q, cache, batch, weights=None):
            rows, k_pos, key_start = fm.gather(cache, batch)
            owner = torch.arange(len(key_start) - 1).repeat_interleave(key_start.diff())
            times = (
                (batch.requests[:, None] == owner) & (k_pos <= batch.positions[:, None])
            ).float()
            if fault == "local mask":
                from_end = batch.query_start[batch.requests + 1] - torch.arange(len(q))
                last = key_start[batch.requests + 1] - from_end
                times = (
                    (batch.requests[:, None] == owner) & (torch.arange(len(rows)) <= last[:, None])
                ).float()
            if fault in ("twice", "dropped"):
                times[:, (owner == 1) & (k_pos == 3)] *= 2 * (fault == "twice")
            latent, rope = rows.split([cache.latent_dim, cache.rope_dim], -1)
            key = value = latent.expand(q.shape[1], -1, -1)
            if weights is not None:
                key, value = latent @ weights.uk.mT, latent @ weights.uv.mT
            key = torch.cat([key, rope.expand(len(key), -1, -1)], -1)
            used = q.shape[2] ** -0.5 if fault == "scale" else scale
            scores = torch.einsum("qhw,hkw->qhk", q, key) * used + times.log()[:, None]
            out = torch.einsum("qhk,hkv->qhv", scores.softmax(-1).nan_to_num(), value)
            lse = scores.logsumexp(-1)
            if fault == "unused slots":
                out = out + 0 * cache.pages.sum()
            if fault == "writes":
                q.mul_(scale)
            if fault == "raises" and len(rows) > 5:
                raise IndexError("mine")
            changed = {
                "base 2": lse / math.log(2),
                "rounded": lse.bfloat16().float(),
                "empty is 0": lse.nan_to_num(neginf=0),
                "heads first": lse.T,
            }
            return fm.State(out, changed.get(fault, lse))

        return attend

    return make


def test_right_functions_pass():
    check(users_function())
    check(fm.attention, dtype=torch.bfloat16, max_examples=10)
    check(lambda scale: fm.attention(scale, causal=False), causal=False, max_examples=10)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("twice", "key 3 of request 1 was counted twice"),
        ("dropped", "key 3 of request 1 was dropped"),
        ("base 2", "the LSE looks like base 2"),
        ("rounded", "the LSE looks rounded to 16 bits"),
        ("empty is 0", "no visible key has LSE 0"),
        ("local mask", r"one shard\.\nDiagnosis: key \d+ of request \d+ was dropped"),
        ("unused slots", "holds NaN"),
        ("scale", "look at the scores"),
        ("heads first", r"lse \[tokens, heads\]"),
        ("writes", "changed its argument q"),
        ("raises", r"f raised IndexError\('mine'\)"),
    ],
)
def test_a_fault_is_named_with_a_small_case_that_can_be_pasted(fault, message):
    make = users_function(fault)
    with pytest.raises(AssertionError, match=message) as failure:
        check(make)
    code = str(failure.value).rpartition("\n\n")[2]
    with pytest.raises(IndexError if fault == "raises" else AssertionError):
        exec(code, {"make": make})
    exec(code, scope := {"make": users_function()})
    trial = eval(code.splitlines()[-1].partition(".run")[0], scope)
    assert sum(trial.case.seq_lens) <= 10


def test_options_keep_to_what_a_function_supports():
    seen = set()

    def make(scale):
        def attend(q, cache, batch, weights):
            seen.add((q.shape[1:], cache.page_size, weights, batch.shard))
            return fm.attention(scale)(q, cache, batch, weights)

        return attend

    check(make, widths=[Widths(8, 4)], page_sizes=[16], heads=[2], absorbed=True, max_world=1)
    assert seen == {((2, 12), 16, None, fm.Shard())}


@pytest.mark.parametrize(
    "options", [{"widths": Widths()}, {"page_sizes": 64}, {"dtype": torch.int8}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        check(fm.attention, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("example", "flags", "text"),
    [
        ("check_your_kernel.py", [], "on 4 ranks it errs by"),
        ("check_your_kernel.py", ["--break"], "has LSE 0"),
        ("device_functions.py", [], "equal one softmax"),
    ],
)
def test_the_examples_of_a_users_kernel(example, flags, text):
    root = Path(__file__).parents[2]
    command = [sys.executable, root / "examples" / example, *flags]
    ran = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(root)}, capture_output=True, text=True
    )
    assert ran.returncode == len(flags) and text in ran.stdout + ran.stderr, ran.stderr
