"""Checking any attention function against the laws."""

import time
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from funcmla.core import checks
from funcmla.core.batch import UNSHARDED
from funcmla.testing import strategies
from funcmla.testing.cases import Case, Widths
from funcmla.testing.diagnosis import diagnose
from funcmla.testing.tolerances import TOLERANCES
from funcmla.testing.trials import Make, Trial

SHRINK_SECONDS = 30


def check(
    make: Make,
    *,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    widths: Sequence[Widths] | None = None,
    page_sizes: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    absorbed: bool | None = None,
    causal: bool = True,
    max_query_len: int = 70,
    max_context: int = 150,
    chunks: bool = True,
    max_world: int = 4,
    max_examples: int = 40,
    seed: int = 0,
) -> None:
    """Tests `make(scale)` against the float64 oracle: alone, under `chunked` and under `dcp`.

    On failure it raises `AssertionError` with the law, the shrunk case as code, and a diagnosis.

    `widths`, `page_sizes` and `heads` list what the function supports. `absorbed=True` never
    passes weights, and `absorbed=False` always does. `chunks=False` and `max_world=1` suit a kernel
    that reads the block table itself, and not through `gather`. `max_examples` is per law.
    """
    if not callable(make) or not callable(make(1.0)):
        raise TypeError("make must take a scale and return an attention function")
    if dtype not in TOLERANCES:
        raise TypeError(f"dtype is {dtype}; use {' or '.join(map(str, TOLERANCES))}")
    for name, given in (("widths", widths), ("page_sizes", page_sizes), ("heads", heads)):
        if given is not None and (
            not isinstance(given, Sequence) or not given or isinstance(given, Widths)
        ):
            raise TypeError(f"{name} must be a list of what the function supports, got {given!r}")
    for name, number in (
        ("max_query_len", max_query_len),
        ("max_world", max_world),
        ("max_examples", max_examples),
    ):
        checks.integer(name, number, 1)
    cases = strategies.cases(
        of_widths=widths,
        of_page_sizes=page_sizes,
        of_heads=heads,
        absorbed=absorbed,
        max_query_len=max_query_len,
        max_context=checks.integer("max_context", max_context),
    )
    # Moved keys arrive in pages of the interleave, whatever the cache's own page size.
    moves = ["states"] if page_sizes else ["states", "keys"]
    laws = [_trials(cases, causal)]
    if max_world > 1:
        laws.append(_trials(cases, causal, max_world=max_world))
    if chunks:
        laws.append(_trials(cases, causal, cut=st.just(True)))
    if max_world > 1:
        laws.append(
            _trials(cases, causal, st.booleans() if chunks else st.just(False), max_world, moves)
        )
    for trials in laws:
        if failure := _smallest_failure(trials, make, device, dtype, max_examples, seed):
            trial, error = failure
            raise AssertionError(_report(trial, error, make, device, dtype)) from error


@st.composite
def _trials(
    draw: st.DrawFn,
    cases: st.SearchStrategy[Case],
    causal: bool,
    cut: st.SearchStrategy[bool] | None = None,
    max_world: int = 1,
    moves: Sequence[str | None] = (None,),
) -> Trial:
    case = draw(cases)
    shard = draw(strategies.shards(max_world)) if max_world > 1 else UNSHARDED
    max_keys = draw(strategies.budgets(case, shard)) if cut is not None and draw(cut) else None
    return Trial(case, max_keys, shard, draw(st.sampled_from(moves)), causal)


def _smallest_failure(
    trials: st.SearchStrategy[Trial],
    make: Make,
    device: Any,
    dtype: torch.dtype,
    count: int,
    seed: int,
) -> tuple[Trial, Exception] | None:
    errors: dict[Trial, Exception] = {}
    deadline = float("inf")

    def fails(trial: Trial) -> bool:
        nonlocal deadline
        if trial not in errors and time.monotonic() < deadline:
            try:
                trial.run(make, device=device, dtype=dtype)
            except Exception as error:
                errors[trial], deadline = error, min(deadline, time.monotonic() + SHRINK_SECONDS)
        return trial in errors

    options = settings(
        max_examples=count,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    try:
        smallest = find(trials, fails, settings=options, random=Random(seed))
    except NoSuchExample:
        return None
    return smallest, errors[smallest]


def _report(trial: Trial, error: Exception, make: Make, device: Any, dtype: torch.dtype) -> str:
    findings = diagnose(trial, make, device, dtype)
    what = str(error) if isinstance(error, AssertionError) else f"f raised {error!r}"
    return "\n".join(
        [
            f"This law does not hold: {trial.law}.",
            *(f"Diagnosis: {finding}." for finding in findings),
            what,
            "",
            "The smallest case found, to run with your `make`:",
            "",
            "import torch",
            "from funcmla import Shard",
            "from funcmla.testing import Case, Trial, Widths",
            f"{trial!r}.run(make, device={str(device)!r}, dtype={dtype})",
        ]
    )
