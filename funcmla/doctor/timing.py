"""Timing calls against each other, and the card's two ceilings."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch


def race(calls: dict[str, Callable[[], object]], rounds: int = 15) -> dict[str, float]:
    """Median microseconds of each call: CUDA graph replays, interleaved, on a cold L2."""
    graphs = {}
    for name, call in calls.items():
        call()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            call()
    return race_graphs(graphs, rounds)


def race_graphs(graphs: dict[str, torch.cuda.CUDAGraph], rounds: int) -> dict[str, float]:
    # Reading, not writing, leaves the L2 without dirty lines for the timed call to pay for.
    evict = torch.ones(64 * 2**20, device="cuda")
    names = list(graphs)
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evict.sum()
            start.record()
            graphs[name].replay()
            stop.record()
            events[name].append((start, stop))
    torch.cuda.synchronize()
    return {
        name: median(a.elapsed_time(b) for a, b in pairs) * 1e3 for name, pairs in events.items()
    }


def ceilings() -> tuple[float, float]:
    """FLOPs and bytes per microsecond, from a large bfloat16 product and a large read."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    big = torch.randn(2**28, device="cuda")
    times = race({"product": lambda: a @ b, "read": big.sum})
    return 2 * 8192**3 / times["product"], big.nbytes / times["read"]
