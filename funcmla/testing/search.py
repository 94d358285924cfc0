"""Drawing cases until a law fails, and reporting the smallest that does."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from random import Random
from typing import TypeVar

import torch
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from funcmla.core import checks
from funcmla.testing import strategies
from funcmla.testing.cases import Case, Widths
from funcmla.testing.tolerances import TOLERANCES

T = TypeVar("T", bound=Hashable)
SHRINK_SECONDS = 30


def checked_cases(
    dtype: torch.dtype,
    *,
    widths: Sequence[Widths] | None,
    page_sizes: Sequence[int] | None,
    heads: Sequence[int] | None,
    absorbed: bool | None,
    max_query_len: int,
    max_context: int,
) -> st.SearchStrategy[Case]:
    """Returns the cases that these options allow, or raises for a bad one."""
    if dtype not in TOLERANCES:
        raise TypeError(f"dtype is {dtype}; use {' or '.join(map(str, TOLERANCES))}")
    for name, given in (("widths", widths), ("page_sizes", page_sizes), ("heads", heads)):
        if given is not None and (
            not isinstance(given, Sequence) or not given or isinstance(given, Widths)
        ):
            raise TypeError(f"{name} must be a list of what the function supports, got {given!r}")
    return strategies.cases(
        of_widths=widths,
        of_page_sizes=page_sizes,
        of_heads=heads,
        absorbed=absorbed,
        max_query_len=checks.integer("max_query_len", max_query_len, 1),
        max_context=checks.integer("max_context", max_context),
    )


def smallest_failure(
    trials: st.SearchStrategy[T],
    run: Callable[[T], None],
    count: int,
    seed: int,
    shrink: bool = True,
) -> tuple[T, Exception] | None:
    """Returns a trial for which `run` raises, and the error, if one of `count` trials does."""
    errors: dict[T, Exception] = {}
    deadline = float("inf")

    def fails(trial: T) -> bool:
        nonlocal deadline
        if trial not in errors and time.monotonic() < deadline:
            try:
                run(trial)
            except Exception as error:
                errors[trial], deadline = error, min(deadline, time.monotonic() + SHRINK_SECONDS)
        return trial in errors

    options = settings(
        max_examples=checks.integer("max_examples", count, 1),
        deadline=None,
        database=None,
        derandomize=False,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    try:
        smallest = find(trials, fails, settings=options, random=Random(seed))
    except NoSuchExample:
        return None
    return smallest, errors[smallest]


def shrunk(
    trial: T, error: Exception, run: Callable[[T], None], simpler: Callable[[T], Iterable[T]]
) -> tuple[T, Exception]:
    """Follows `simpler` trials for as long as one fails. It suits those that a seed has drawn."""
    deadline, candidates = time.monotonic() + SHRINK_SECONDS, iter(simpler(trial))
    while time.monotonic() < deadline and (candidate := next(candidates, None)) is not None:
        try:
            run(candidate)
        except Exception as found:
            trial, error, candidates = candidate, found, iter(simpler(candidate))
    return trial, error


def report(law: str, findings: Sequence[str], error: Exception, given: str, code: str) -> str:
    """Returns a failure's message. `code` repeats it, with the reader's own `given` names."""
    return "\n".join(
        [
            f"This law does not hold: {law}.",
            *(f"Diagnosis: {finding}." for finding in findings),
            str(error) if isinstance(error, AssertionError) else f"f raised {error!r}",
            "",
            f"The smallest case found, to run with your {given}:",
            "",
            "import torch",
            "from funcmla import Shard",
            code,
        ]
    )
