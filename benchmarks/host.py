"""What the host spends on a warm eager call, on planning a step, and on a first call."""

import copy
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple, TypeVar

import torch

import funcmla as fm
from benchmarks import command
from benchmarks.first_call import first_calls
from benchmarks.peers import SCALE
from benchmarks.results import is_wrong
from benchmarks.steps import new_step

T = TypeVar("T")
REQUESTS, PROMPTS, ROUNDS = 1024, 8, 31
# A burst's launches are far fewer than the GPU's queue holds, so none of them waits.
BURST = 20


class Timing(NamedTuple):
    name: str
    microseconds: float
    error: float | None = None


def timed(call: Callable[[], T], times: int = 1) -> tuple[float, T]:
    """Host microseconds per call, from an empty queue, and the last result."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        result = call()
    return (time.perf_counter() - start) * 1e6 / times, result


def warm_calls() -> Iterator[Timing]:
    for name, backend, whole in (
        ("Warm decode call", "auto", False),
        ('Warm decode call, backend="triton"', "triton", False),
        ("Warm decode call, weights and a host batch", "auto", True),
    ):
        step = new_step(16, [1] * 32, [1024] * 32, whole)
        call = partial(fm.mla(SCALE, backend=backend), step.q, step.cache, step.batch, step.weights)
        call()
        yield Timing(name, median(timed(call, BURST)[0] for _ in range(ROUNDS)), step.error(call()))


def new_batches() -> Iterator[Timing]:
    """A batch's first call builds its launches, and the second prepares them for replay."""
    step, mla, calls = new_step(16, [1] * 32, [1024] * 32, whole=False), fm.mla(SCALE), []
    for _ in range(ROUNDS):
        call = partial(mla, step.q, step.cache, copy.copy(step.batch))
        calls.append([timed(call)[0], timed(call)[0]])
    for name, times in zip(("first", "second"), zip(*calls, strict=True), strict=True):
        yield Timing(f"A new device batch's {name} decode call", median(times))


def planning(name: str, query_lens: list[int], lengths: list[int]) -> Timing:
    """`host_batch`, and what its first call takes beyond a first call with another scale.

    That one finds the plan made, but like the first, has no launches to replay.
    """
    step, mla, costs = new_step(16, query_lens, lengths, whole=True), fm.mla(SCALE), []
    rescaled = fm.mla(2 * SCALE)
    step.run(mla)
    for to_come in reversed(range(ROUNDS)):
        now = [length - to_come for length in lengths]
        # cuBLAS chooses a kernel for each new shape, which is no part of planning.
        mla(
            step.q, step.cache, fm.host_batch(query_lens, now, step.batch.block_table), step.weights
        )
        making, batch = timed(partial(fm.host_batch, query_lens, now, step.batch.block_table))
        call = partial(mla, step.q, step.cache, batch, step.weights)
        other = partial(rescaled, step.q, step.cache, batch, step.weights)
        costs.append(making + timed(call)[0] - timed(other)[0])
    return Timing(name, median(costs), step.error(call()))


def plans() -> Iterator[Timing]:
    rng, decodes = random.Random(0), [1] * REQUESTS
    contexts = [rng.randrange(256, 4096) for _ in decodes]
    mixed = decodes[PROMPTS:] + [512] * PROMPTS
    for name, query_lens in (
        (f"{REQUESTS:,} decodes", decodes),
        (f"{REQUESTS - PROMPTS:,} decodes, then {PROMPTS} prompts", mixed),
        ("the same, shuffled", rng.sample(mixed, REQUESTS)),
    ):
        lengths = [context + new for context, new in zip(contexts, query_lens, strict=True)]
        yield planning(f"Planning {name}", query_lens, lengths)
    alone = partial(fm.plan_chunks, contexts, 16384, 64)
    yield Timing(
        f"`plan_chunks`, {REQUESTS:,} requests", median(timed(alone)[0] for _ in range(ROUNDS))
    )


def timings() -> Iterator[Timing]:
    yield from warm_calls()
    yield from new_batches()
    yield from plans()
    for name, (seconds, error) in first_calls().items():
        yield Timing(f"First {name} call", seconds * 1e6, error)


def main() -> None:
    options = command.new_parser("benchmarks.host", __doc__).parse_args()
    machine, report, wrong = command.start(), {}, []
    command.print_header("Host work", "Time")
    for name, us, error in timings():
        report[name] = {"microseconds": us, "error": error}
        wrong += [name] * is_wrong([error or 0])
        command.print_row(name, f"{us:,.0f} µs" if us < 1e5 else f"{us / 1e6:.1f} s")
    command.save(options.json, {"machine": machine, "timings": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
