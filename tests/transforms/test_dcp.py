"""`dcp` on real process groups, what it sends, and what it refuses."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import funcmla as fm
from funcmla.core.groups import Group
from funcmla.testing import Case, Widths, assert_equal_states, shard_cache, simulate_ranks

CASE = Case((1, 3), (40, 90), heads=4, widths=Widths(16, 8, 8, 8), page_size=4)
ATTEND = fm.attention(CASE.scale)


def run_ranks(tmp_path, job, world, library="gloo", device="cpu"):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        "-m",
        "tests.transforms.ranks_in_processes",
        job,
        library,
        device,
        tmp_path / "store",
    ]
    root = Path(__file__).parents[2]
    ranks = [
        subprocess.Popen([*command, str(r), str(world)], env=env, cwd=root) for r in range(world)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("world", [2, 4])
def test_gloo_processes_equal_one_rank(tmp_path, world):
    run_ranks(tmp_path, "equal", world)


def test_the_others_raise_when_a_rank_dies(tmp_path):
    run_ranks(tmp_path, "survive", 3)


@pytest.mark.gpu
def test_gloo_processes_share_a_gpu(tmp_path):
    run_ranks(tmp_path, "equal", 4, device="cuda")


@pytest.mark.gpu
def test_nccl_inside_a_cuda_graph(tmp_path):
    run_ranks(tmp_path, "graph", 1, library="nccl", device="cuda")


def collectives_of(build, dtype=torch.bfloat16, **how):
    groups = []
    CASE.across_ranks(lambda g: groups.append(g) or build(g), CASE.values(dtype), 2, **how)
    return groups[0].collectives


def test_states_cost_one_collective_with_the_lse_beside_the_output():
    assert collectives_of(lambda g: fm.dcp(ATTEND, g)) == [("all_gather", 4 * 4 * (8 * 2 + 4))]


def test_states_cost_two_collectives_with_sharded_heads():
    sent = collectives_of(
        lambda g: fm.absorb(fm.dcp(ATTEND, g, heads="sharded")), sharded_heads=True
    )
    assert [name for name, _ in sent] == ["all_gather", "all_to_all"]


def test_keys_cost_one_all_gather_a_chunk_in_the_stored_dtype():
    sent = collectives_of(lambda g: fm.chunked(fm.dcp(ATTEND, g, move="keys"), 48))
    assert sent == [("all_gather", keys * 24 * 2) for keys in (24, 24, 17)]


class Pretend(Group):
    def rank(self):
        return 1

    def size(self):
        return 4

    all_gather = all_to_all = None


def lowered_keys(context):
    pages = torch.empty(context // 256 + 1, 64, 576, dtype=torch.bfloat16, device="meta")
    table = torch.arange(len(pages))[None]
    batch = fm.host_batch([512], [context], table, shard=fm.Shard(1, 4))
    weights = fm.Weights.from_kv_b(pages.new_empty(16 * 256, 512), 16, 128)
    cache = fm.Cache(pages, latent_dim=512, rope_dim=64)
    mla = fm.mla(0.1, max_keys=8192, group=Pretend(), backend="hopper")
    return mla.lower(pages.new_empty(512, 16, 192), cache, batch, weights)


@pytest.mark.kernels
def test_keys_travel_a_chunk_ahead_in_bounded_memory_with_no_merge_pass():
    short, long = lowered_keys(30_000), lowered_keys(200_000)
    order = [step.name for step in short.steps if step.name in ("send", "attend", "merge")]
    assert order == ["send", *["send", "attend"] * 3, "attend"]
    assert long.workspace_bytes == pytest.approx(short.workspace_bytes, rel=0.01)


@pytest.mark.parametrize(
    "shard", [fm.Shard(), fm.Shard(0, 3), None], ids=["whole", "world", "rank"]
)
@pytest.mark.parametrize("move", ["states", "keys"])
def test_a_shard_that_does_not_match_raises_before_any_collective(shard, move):
    def attend(group):
        arguments = CASE.inputs(shard=shard or fm.Shard(1 - group.rank(), 2))
        with pytest.raises(ValueError, match=f"rank {group.rank()} of a group of 2"):
            fm.chunked(fm.dcp(ATTEND, group, move=move), 48)(*arguments)
        return group.collectives

    assert simulate_ranks(2, attend) == [[], []]


@pytest.mark.parametrize(
    ("options", "how", "message"),
    [
        ({"move": "keys"}, {"on_device": True}, "host_batch"),
        ({"heads": "sharded"}, {}, "absorb"),
        ({"move": "queries"}, {}, "move must be one of"),
        ({"heads": "all"}, {}, "heads must be one of"),
    ],
)
def test_what_dcp_refuses(options, how, message):
    with pytest.raises(ValueError, match=message):
        CASE.across_ranks(lambda g: fm.dcp(ATTEND, g, **options), CASE.values(), 2, **how)


def test_a_group_is_required():
    with pytest.raises(TypeError, match="process group"):
        fm.dcp(ATTEND, 4)
    with pytest.raises(ValueError, match="only part of the keys"):
        fm.mla(0.1)(*CASE.inputs(shard=fm.Shard(0, 2)))


@pytest.mark.parametrize(("world", "interleave"), [(3, 1), (6, 5)])
def test_a_split_cache_gives_the_whole_caches_answer(world, interleave):
    q, cache, batch, weights = replace(CASE, shared_prefix=30).inputs()
    shards = shard_cache(cache, batch, world, interleave)
    for state in simulate_ranks(world, lambda g: fm.dcp(ATTEND, g)(q, *shards[g.rank()], weights)):
        assert_equal_states(state, ATTEND(q, cache, batch, weights))


def test_simulate_ranks_raises_a_ranks_own_error():
    def attend(group):
        if group.rank() == 2:
            raise KeyError("mine")
        fm.dcp(ATTEND, group)(*CASE.inputs(shard=fm.Shard(group.rank(), 3)))

    with pytest.raises(KeyError, match="mine"):
        simulate_ranks(3, attend)


def test_simulate_ranks_does_not_hang_on_a_rank_that_returns_early():
    def attend(group):
        return group.rank() and fm.dcp(ATTEND, group)(*CASE.inputs(shard=fm.Shard(1, 2)))

    with pytest.raises(RuntimeError, match="rank 0 ended without joining"):
        simulate_ranks(2, attend)


def test_simulated_ranks_inherit_the_callers_modes():
    with torch.inference_mode():
        assert simulate_ranks(2, lambda _: torch.is_inference_mode_enabled()) == [True, True]
    with torch.no_grad():
        assert simulate_ranks(2, lambda _: torch.is_grad_enabled()) == [False, False]


def test_simulated_ranks_never_run_at_once():
    running = []

    def count(group):
        running.append(group.rank())
        time.sleep(0.01)
        together = len(running)
        running.remove(group.rank())
        return together

    assert simulate_ranks(4, count) == [1] * 4


def test_simulated_ranks_refuse_torch_func():
    with pytest.raises(ValueError, match=r"torch\.func cannot follow"):
        torch.func.grad(lambda x: simulate_ranks(2, lambda group: x)[0])(torch.tensor(1.0))
