"""The loads. Each prepares an engine, and returns a function that times one repeat in seconds."""

import time
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from benchmarks.engine.start import generate, greedy, random_tokens

Timer = Callable[[], float]
DECODE_STEPS = 64


def seconds(llm: Any, prompts: list[list[int]], sampling: Any) -> float:
    start = time.perf_counter()
    generate(llm, prompts, sampling)
    return time.perf_counter() - start


def prefill(count: int, length: int, cached: int, llm: Any, random: Random) -> Timer:
    if document := random_tokens(random, cached):
        generate(llm, [document], greedy(1))

    def timer() -> float:
        prompts = [document + random_tokens(random, length) for _ in range(count)]
        return seconds(llm, prompts, greedy(1))

    return timer


def decode(count: int, length: int, shared: int, llm: Any, random: Random) -> Timer:
    """Times only steps in which every request decodes, after a `shared` prompt and its own."""
    if document := random_tokens(random, shared):
        generate(llm, [document], greedy(1))
    prompts = [document + random_tokens(random, length) for _ in range(count)]
    engine = llm.llm_engine
    generate(llm, prompts, greedy(1))

    def timer() -> float:
        for i, prompt in enumerate(prompts):
            engine.add_request(str(i), {"prompt_token_ids": prompt}, greedy(DECODE_STEPS + 8))
        while len(engine.step()) < count:
            pass
        start = time.perf_counter()
        for _ in range(DECODE_STEPS):
            engine.step()
        elapsed = time.perf_counter() - start
        while engine.has_unfinished_requests():
            engine.step()
        return elapsed

    return timer


def mixed(llm: Any, random: Random) -> Timer:
    """More requests than fit a batch, so that prompts and decodes share steps.

    Prompts have 16 to 8,192 new tokens, and every third follows a cached document.
    """
    sizes = [(round(2 ** random.uniform(4, 13)), random.randint(1, 24)) for _ in range(48)]
    generate(llm, [document := random_tokens(random, 6000)], greedy(1))

    def timer() -> float:
        prompts = [
            document * (i % 3 == 0) + random_tokens(random, n) for i, (n, _) in enumerate(sizes)
        ]
        return seconds(llm, prompts, [greedy(new) for _, new in sizes])

    return timer


LOADS: dict[str, Callable[[Any, Random], Timer]] = {
    "Prefill 16 × 2,048": partial(prefill, 16, 2048, 0),
    "Prefill 1 × 32,768": partial(prefill, 1, 32768, 0),
    "4 × 256 after 32,768 cached": partial(prefill, 4, 256, 32768),
    "Decode 1 × 32,768": partial(decode, 1, 32768, 0),
    "Decode 32 × 8,192": partial(decode, 32, 8192, 0),
    "Decode 32 × 256 on 32,768 shared": partial(decode, 32, 256, 32768),
    "Ragged and mixed": mixed,
}


def first_requests(llm: Any, random: Random, count: int = 100) -> dict[str, float]:
    """Sends requests one at a time, and then as many of the same lengths, which find all warm."""
    lengths = [round(2 ** random.uniform(0, 13.5)) for _ in range(count)]
    first, later = (
        [seconds(llm, [random_tokens(random, n)], greedy(2)) for n in lengths] for _ in range(2)
    )
    return {"slowest": max(first), "slowest when warm": max(later)}
