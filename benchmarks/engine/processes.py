"""An engine in a process of its own, which times loads on request."""

import multiprocessing
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch

from benchmarks.engine.loads import LOADS, first_requests
from benchmarks.engine.start import DECODE_GRAPHS, start_engine

CACHED_TOKENS, ROW_BYTES = 290_000, 1152


def serve(pipe: Connection, model: Path, backend: str, options: dict[str, Any]) -> None:
    """Answers a load's name by preparing it, and "time" with the time of one repeat."""
    sys.stdout = sys.stderr  # vLLM's log would break up the table
    llm, random, timer = start_engine(model, backend, **options), Random(0), float
    pipe.send(None)
    while (request := pipe.recv()) is not None:
        if request == "time":
            pipe.send(timer())
        elif request == "first requests":
            pipe.send(first_requests(llm, Random(1)))
        elif request == "rest":
            pipe.send(torch.cuda.empty_cache())
        else:
            timer = LOADS[request](llm, random)
            pipe.send(timer())


class Engine(NamedTuple):
    name: str
    pipe: Connection

    def ask(self, request: str) -> Any:
        self.pipe.send(request)
        return self.answer()

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            sys.exit(f"The engine for {self.name} failed; its error is above.")


def launch(model: Path, layers: int, backend: str, compiled: bool) -> Engine:
    options = {
        "max_model_len": 36000,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 8192,
        "block_size": 64,
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": CACHED_TOKENS * ROW_BYTES * layers,
    } | ({} if compiled else DECODE_GRAPHS)
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, model, backend, options), daemon=True).start()
    return Engine(backend, mine)
