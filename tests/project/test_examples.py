"""The examples, run as a user runs them. Each also checks its own result."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run(name, *launcher):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    environment["NCCL_SOCKET_IFNAME"] = "lo"
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, *launcher, str(ROOT / "examples" / f"{name}.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    return result.stdout


def numbers(pattern, printed):
    found = re.search(pattern.replace("#", r"([\d.e+-]+)"), printed)
    assert found, f"nothing matches {pattern!r}"
    return [float(number) for number in found.groups()]


@pytest.fixture
def tolerance(device):
    return 2**-5 if device == "cuda" else 2e-5


def test_quickstart_prints_the_plan_the_steps_the_error_and_the_time(device, tolerance):
    printed = run("quickstart")
    assert printed.count("    [Span(") == 4
    assert "expanded" in printed and "absorbed" in printed
    assert ("paged_decode" in printed and "ragged_prefill" in printed) == (device == "cuda")
    assert max(numbers(r"out # \(relative\), lse #", printed)) < tolerance
    assert numbers("Warm call: # ms", printed)[0] > 0


def test_serve_loop_shares_frees_and_reuses_pages(device, tolerance):
    printed = run("serve_loop")
    requests, prefills = numbers("# requests: # prefill steps", printed)
    assert prefills > requests
    assert ("CUDA graph" if device == "cuda" else "eagerly") in printed
    assert numbers("prefix hits: # pages", printed)[0] > 0
    assert numbers("# steps named a shared prefix", printed)[0] > 0
    allocations, pool, free = numbers("# allocations from #, # free", printed)
    assert allocations > pool == free
    assert numbers("unchunked attention: #", printed)[0] < tolerance


def assert_four_ranks_agree(printed, how):
    lines = re.findall(rf"rank (\d) of 4 \({how}, \w+\) holds \[(\d+).*equals one rank", printed)
    assert sorted(lines) == [(str(rank), "625") for rank in range(4)]


def test_dcp_by_simulation():
    assert_four_ranks_agree(run("dcp"), "simulated")


def test_dcp_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=4"]
    launcher += ["--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={port}"]
    library = "nccl" if torch.cuda.device_count() >= 4 else "gloo"
    assert_four_ranks_agree(run("dcp", *launcher), library)


def test_misaligned_chunks_are_drawn_and_refused():
    printed = run("misaligned_chunks")
    # The ranks send 12 keys and attention reads 10, so the last rank loses two in each chunk.
    assert "request 0  .......x...x.......x...x" in printed
    # The chunk from 10 to 20 is read from 8 to 18.
    assert "request 0  ........22........xx....\n" in printed
    assert printed.count("refused: Span(request=0, start=10, stop=20) is misaligned") == 2
    for world in (4, 1):
        assert numbers(f"world {world}: error against unchunked attention #", printed)[0] < 1e-12


@pytest.mark.kernels
def test_mods_run_in_kernels_and_change_the_answer():
    printed = run("mods")
    changes = re.findall(r"paged_decode.*\n  differs from plain attention by ([\d.e+-]+),", printed)
    assert len(changes) == 3 and min(map(float, changes)) > 0.1
    assert "uses erf" in printed


@pytest.mark.kernels
def test_own_transforms_keep_the_laws_and_run_as_kernels():
    printed = run("own_transform")
    names = ["by_heads", "near_and_far", "ring"]
    assert re.findall(r"(\w+) keeps the laws", printed) == names
    assert re.findall(r"(\w+) is right in these kernels: .*(?:decode|prefill)", printed) == names


def test_sparse_equals_dense_only_when_k_covers_the_context():
    printed = run("sparse")
    assert "656 + 132 bytes" in printed and "4 of 4 ranks" in printed
    few, every = (numbers(f"k = {k}: .* dense attention by #", printed)[0] for k in (128, 1000))
    assert few > 0.1 and every < 2**-5
    assert numbers("scales the output by #", printed) == [0.5]
