"""The time of a first call, compiling included, in a fresh process with an empty Triton cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import funcmla as fm
from benchmarks.peers import SCALE
from benchmarks.steps import new_step

# name: the arguments of `new_step`
STEPS = {
    "decode": (16, [1] * 32, [1024] * 32, False),
    "prefill": (16, [2048], [2048 + 32768], True),
}


def first_calls() -> dict[str, tuple[float, float]]:
    """Seconds and error for each of `STEPS`. The processes run side by side."""
    with ThreadPoolExecutor(len(STEPS)) as pool:
        return dict(zip(STEPS, pool.map(_in_a_fresh_process, STEPS), strict=True))


def _in_a_fresh_process(name: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.first_call", name],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"TRITON_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    seconds, error = json.loads(child.stdout.splitlines()[-1])
    return seconds, error


def _here(name: str) -> tuple[float, float]:
    import triton  # noqa: F401  (the call would import it, and imports are not being timed)

    step = new_step(*STEPS[name])
    torch.cuda.synchronize()
    start = time.perf_counter()
    state = step.run(fm.mla(SCALE))
    torch.cuda.synchronize()
    return time.perf_counter() - start, step.error(state)


if __name__ == "__main__":
    print(json.dumps(_here(sys.argv[1])))
