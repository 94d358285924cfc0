"""Capturing CUDA graphs inside someone else's program, without disturbing it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

_capturing = threading.Lock()
_threads: set[threading.Thread] = set()
# Graphs that replay on one stream never overlap, so they share memory. Keeping the last one keeps
# that pool for the next cache: PyTorch would not reuse a pool that it had released.
_latest: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


def note_thread() -> None:
    """A thread calls this before it runs a model. A new one waits for a capture to end."""
    if threading.current_thread() not in _threads:
        with _capturing:
            _threads.difference_update([thread for thread in _threads if not thread.is_alive()])
            _threads.add(threading.current_thread())


def is_alone() -> bool:
    """While a graph is captured, another thread's sampling or synchronising would raise."""
    return sum(thread.is_alive() for thread in _threads.copy()) == 1


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might destroy another graph, which CUDA forbids during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def capture(work: Callable[[], object], stream: torch.cuda.Stream) -> Callable[[], None] | None:
    """Replays `work`, which is not run now, on `stream`. None if other threads run models.

    `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
    """
    with _capturing:
        if not is_alone():
            return None
        graph, earlier = torch.cuda.CUDAGraph(), _latest.get(stream)
        pool = None if earlier is None else earlier.pool()
        with _without_collection(), torch.cuda.stream(_side_stream(stream.device)):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        _latest[stream] = graph
    return graph.replay
