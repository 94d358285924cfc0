"""Within an engine's limits, no batch needs more memory than the bound, or a kernel that is cold.

The calls are lowered on meta tensors for an H100, so they can be as large as real ones.
"""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import funcmla as fm
from funcmla.compiler.recorder import lower
from funcmla.compiler.rehearsal import rehearse
from funcmla.core.call import checked_call
from funcmla.core.groups import Group
from funcmla.testing import MODELS

pytestmark = pytest.mark.kernels
META = {"device": "meta", "dtype": torch.bfloat16}


class AbsentRanks(Group):
    all_gather = all_to_all = None

    def __init__(self, world):
        self.world = world

    def rank(self):
        return 0

    def size(self):
        return self.world


class Step(NamedTuple):
    """One batch of an engine."""

    query_lens: list[int]
    contexts: list[int]
    model: str = "deepseek"
    heads: int = 128
    page_size: int = 64
    max_keys: int = 16384
    world: int = 1
    split: str = "replicated"
    stored: torch.dtype = torch.bfloat16
    masked: bool = False
    backend: str = "hopper"
    groups: int = 0  # requests take turns in so many, which share all that they can

    @property
    def shard(self):
        return fm.Shard(0, self.world)

    def limits(self):
        longest = max(map(sum, zip(self.query_lens, self.contexts, strict=True)))
        tokens = max(sum(self.query_lens), 1)
        sizes = {"tokens": tokens, "requests": len(self.contexts), "seq_len": max(longest, 1)}
        return fm.Limits(**sizes, prefixes=self.groups > 0)

    def mla(self):
        group = AbsentRanks(self.world) if self.world > 1 else None
        mask = (lambda r, h, q, k: (k / 3 < q) | (k < 4)) if self.masked else None
        options = {"group": group, "heads": self.split, "backend": self.backend}
        return fm.mla(0.1, mask_mod=mask, max_keys=self.max_keys, **options)

    def call(self):
        (latent, rope, nope, value), tokens = MODELS[self.model], sum(self.query_lens)
        pages = torch.empty(8, self.page_size, latent + rope, device="meta", dtype=self.stored)
        kv_b = torch.empty(self.heads * (nope + value), latent, **META)
        width = self.limits().seq_len // self.page_size + 1
        table = torch.empty(len(self.contexts), width, device="meta", dtype=torch.int32)
        seq_lens = [*map(sum, zip(self.query_lens, self.contexts, strict=True))]
        turns = [range(i, len(seq_lens), self.groups) for i in range(self.groups)]
        prefixes = [fm.Prefix(requests, 2**30) for requests in turns]
        return checked_call(
            torch.empty(tokens, self.heads, nope + rope, **META),
            fm.Cache(pages, latent_dim=latent, rope_dim=rope),
            fm.host_batch(self.query_lens, seq_lens, table, shard=self.shard, prefixes=prefixes),
            fm.Weights.from_kv_b(kv_b, self.heads, nope),
            None,
            torch.empty(tokens, latent + rope, **META),
        )


@st.composite
def steps(draw):
    max_keys = draw(st.sampled_from([1024, 16384, 65536]))
    new = st.sampled_from([0, 1, 1, 2, 32]) | st.integers(0, 5000)
    cached = st.sampled_from([0, 100]) | st.integers(0, 4 * max_keys)
    requests = draw(st.lists(st.tuples(new, cached), min_size=1, max_size=6))
    return Step(
        *map(list, zip(*requests, strict=True)),
        model=draw(st.sampled_from(["deepseek", "glm-4.7-flash", "mistral-small-4", "minicpm3"])),
        heads=draw(st.sampled_from([1, 5, 16, 128])),
        page_size=draw(st.sampled_from([1, 16, 64])),
        max_keys=max_keys,
        world=draw(st.sampled_from([1, 1, 2, 8])),
        split=draw(st.sampled_from(["replicated", "sharded"])),
        stored=draw(st.sampled_from([torch.bfloat16, torch.float8_e4m3fn])),
        masked=draw(st.booleans()),
        backend=draw(st.sampled_from(["hopper", "triton"])),
    )


@st.composite
def steps_with_prefixes(draw):
    step, cached = draw(steps()), draw(st.sampled_from([4096, 30000]))
    new = draw(st.lists(st.sampled_from([1, 1, 2, 32, 600]), min_size=1, max_size=3))
    new *= draw(st.sampled_from([2, 8, 64 if max(new) < 600 else 4]))
    sizes = {"query_lens": new, "contexts": [cached] * len(new), "max_keys": 16384}
    return step._replace(**sizes, masked=False, groups=draw(st.integers(1, 3)))


def needed_and_bound(step):
    mla, call = step.mla(), step.call()
    bound = fm.workspace_bound(mla, call.cache, call.weights, step.limits())
    return lower(mla, call).workspace_bytes, bound


@settings(max_examples=settings().max_examples * 2)
@given(step=steps() | steps_with_prefixes())
@example(step=Step([8192], [0]))
@example(step=Step([32] * 256, [2000] * 256, world=4, split="sharded"))
@example(step=Step([32, 4000, 32, 4000], [9000] * 4))
@example(step=Step([1] * 4096, [9000] * 4096, heads=16, max_keys=64, groups=64))
@example(step=Step([32, 1] * 256, [9000] * 512, max_keys=1024, groups=2))
@example(step=Step([1] * 4096, [9000] * 4096, heads=4, max_keys=256, world=4, groups=64))
def test_no_batch_needs_more_than_the_workspace_bound(step):
    needed, bound = needed_and_bound(step)
    assert needed <= bound


def test_many_short_requests_come_close_to_the_bound():
    needed, bound = needed_and_bound(Step([32] * 256, [2000] * 256))
    assert 0.8 * bound < needed <= bound


@settings(max_examples=settings().max_examples // 2)
@given(step=steps() | steps_with_prefixes())
@example(step=Step([1] * 8192, [2**21] * 8192, max_keys=2**20))  # it takes 64-bit arithmetic
@example(step=Step([1] * 256, [9000] * 256, heads=16, groups=2))
@example(step=Step([1, 600] * 8, [9000] * 16, groups=3, stored=torch.float8_e4m3fn))
def test_a_warm_up_finds_every_kernel_that_a_batch_launches(step):
    mla, call = step.mla(), step.call()
    empty = replace(call.cache, pages=call.cache.pages[:0])  # as it is when an engine starts
    tape = rehearse(mla, call.q, empty, call.weights, step.limits(), step.shard)
    warm = {launch.without_tensors().variant for x in tape.steps for launch in x.launches}
    launched = [launch for x in lower(mla, call).steps for launch in x.launches]
    assert [launch.name for launch in launched if launch.variant not in warm] == []
