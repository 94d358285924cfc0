"""A problem's times and errors, and the ratios drawn from them."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from torch import Tensor

from benchmarks.problems import FLOAT8_PRODUCTS, Problem
from funcmla.doctor.timing import race

# bfloat16 attention errs by about 3e-3. Ten times that is a wrong answer, not rounding.
WRONG = 3e-2
# Rounding the queries and the weights to float8 errs by about 4e-2.
WRONG_IF_ROUNDED = 0.2


class Result(NamedTuple):
    times: dict[str, float]
    errors: dict[str, float]
    floor: float
    ours_too: Sequence[str] = ()  # these two are as in `Problem`
    rounded: bool = False


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.double() - exact).norm() / exact.norm())


def is_wrong(errors: Iterable[float]) -> bool:
    """True of NaN too."""
    return not all(error < WRONG for error in errors)


def measure(problem: Problem, backends: list[str], rates: tuple[float, float]) -> Result:
    calls = {backend: problem.ours(backend) for backend in backends}
    calls |= {name: plan(backends[0]) for name, plan in problem.ours_too.items()}
    for name, plan in problem.peers.items():
        try:
            (call := plan())()
            calls[name] = call
        except Exception as failure:  # one peer that cannot run must not end the race
            reason = str(failure).partition("\n")[0]
            print(f"{name} failed: {reason}", file=sys.stderr)
    errors = {
        name: relative_error(problem.sample(call()), problem.exact) for name, call in calls.items()
    }
    floor = max(problem.flops / rates[0], problem.bytes / rates[1])
    return Result(race(calls), errors, floor, [*problem.ours_too], problem.rounded)


def best_peer(result: Result, backends: list[str]) -> str | None:
    others = (name for name in result.times if name not in (*backends, *result.ours_too))
    peers = [name for name in others if result.errors[name] < WRONG_IF_ROUNDED]
    return min(peers, key=result.times.__getitem__, default=None)


def ratios(results: Mapping[str, Result], backends: list[str]) -> dict[str, float]:
    """Best peer ÷ the first backend, wherever a peer ran."""
    return {
        name: result.times[peer] / result.times[backends[0]]
        for name, result in results.items()
        if (peer := best_peer(result, backends))
    }


def wrong(results: Mapping[str, Result], backends: list[str]) -> list[str]:
    return [
        name
        for name, result in results.items()
        if not all(_is_right(result, ours) for ours in (*backends, *result.ours_too))
    ]


def _is_right(result: Result, entrant: str) -> bool:
    rounded = result.rounded or entrant == FLOAT8_PRODUCTS
    return result.errors[entrant] < (WRONG_IF_ROUNDED if rounded else WRONG)


def print_summary(title: str, found: Mapping[str, float]) -> None:
    if found:
        mean, least = geometric_mean(found.values()), min(found, key=found.__getitem__)
        print(f"{title}: geometric mean {mean:.2f}, minimum {found[least]:.2f} ({least})")


COLUMNS = ("funcmla µs", "Best peer µs", "Ratio", "Roofline", "Error", "Peer's", "Others µs")


def cells(result: Result, backends: list[str]) -> list[str]:
    """One for each of `COLUMNS`."""
    (times, errors, floor, *_), ours, peer = result, backends[0], best_peer(result, backends)
    rest = ", ".join(f"{name} {us:,.0f}" for name, us in times.items() if name not in (ours, peer))
    return [
        f"{times[ours]:,.1f}",
        f"{peer} {times[peer]:,.1f}" if peer else "",
        f"{times[peer] / times[ours]:.2f}" if peer else "",
        f"{floor / times[ours]:.0%}",
        f"{errors[ours]:.1e}",
        f"{errors[peer]:.1e}" if peer else "",
        rest,
    ]
