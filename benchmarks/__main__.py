"""Races funcmla against whichever peers load, and checks every output against float64."""

import argparse
import json
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from benchmarks.loading import load_peers
from benchmarks.rows import ROWS, Problem
from benchmarks.timing import ceilings, race

# bfloat16 attention errs by about 3e-3. Ten times that is a wrong answer, not rounding.
WRONG = 3e-2


class Result(NamedTuple):
    times: dict[str, float]
    errors: dict[str, float]
    floor: float


def measure(problem: Problem, backends: list[str], rates: tuple[float, float]) -> Result:
    calls, errors = {backend: problem.ours(backend) for backend in backends}, {}
    for name, plan in problem.peers.items():
        try:
            (call := plan())()
            calls[name] = call
        except Exception as failure:  # one peer that cannot run must not end the race
            print(f"{name} failed: {str(failure).splitlines()[0]}", file=sys.stderr)
    for name, call in calls.items():
        difference = problem.sample(call()).double() - problem.exact
        errors[name] = float(difference.norm() / problem.exact.norm())
    return Result(race(calls), errors, max(problem.flops / rates[0], problem.bytes / rates[1]))


def best_peer(result: Result, backends: list[str]) -> str | None:
    # A peer that rounds its queries to float8 errs more, and still counts.
    peers = [name for name in result.times if name not in backends and result.errors[name] < 0.2]
    return min(peers, key=result.times.__getitem__, default=None)


def table_line(row: str, result: Result, backends: list[str]) -> str:
    (times, errors, floor), ours, peer = result, backends[0], best_peer(result, backends)
    rest = ", ".join(f"{name} {us:,.0f}" for name, us in times.items() if name not in (ours, peer))
    cells = [row, ROWS[row][0], f"{times[ours]:,.1f}", "", "", f"{floor / times[ours]:.0%}"]
    cells += [f"{errors[ours]:.1e}", "", rest]
    if peer:
        cells[3:5] = f"{peer} {times[peer]:,.1f}", f"{times[peer] / times[ours]:.2f}"
        cells[7] = f"{errors[peer]:.1e}"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="such as D1, or P for all the P rows; default: all")
    parser.add_argument("--peers", type=Path, help="an archive from benchmarks.pack_peers")
    parser.add_argument("--backend", action="append", choices=["auto", "triton", "hopper"])
    parser.add_argument("--json", type=Path, help="also write every time and error here")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in {*ROWS, *(row[0] for row in ROWS)}]:
        parser.error(f"no row {unknown[0]}; the rows are {', '.join(ROWS)}")
    if options.peers and not options.peers.is_file():
        parser.error(f"{options.peers} is not a file; python -m benchmarks.pack_peers makes it")
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU, and PyTorch sees none.")
    import triton

    peers, rates, backends = load_peers(options.peers), ceilings(), options.backend or ["auto"]
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    )
    print(f"Roofline: {rates[0] / 1e6:.0f} TFLOP/s and {rates[1] / 1e3:,.0f} GB/s, measured now")
    for name, reason in peers.missing.items():
        print(f"Missing: {name} ({reason})")
    print(
        "\n| Row | Problem | funcmla µs | Best peer µs | Ratio | Roofline | Error | Peer's "
        "| Others µs |"
    )
    print("|---" * 9 + "|")
    results, ratios = {}, []
    for row, (_, make, arguments) in ROWS.items():
        if not options.rows or {row, row[0]} & set(options.rows):
            torch.manual_seed(0)
            result = results[row] = measure(make(peers, *arguments), backends, rates)
            print(table_line(row, result, backends), flush=True)
            if (peer := best_peer(result, backends)) and row[0] != "F":
                ratios.append(result.times[peer] / result.times[backends[0]])
    if ratios:
        print(f"\nBest peer ÷ funcmla, without F rows: geometric mean {geometric_mean(ratios):.2f}")
    if options.json:
        options.json.write_text(
            json.dumps({row: r._asdict() for row, r in results.items()}, indent=1)
        )
    if wrong := [
        row for row, r in results.items() if not all(r.errors[b] < WRONG for b in backends)
    ]:
        sys.exit(f"funcmla's output is wrong on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
