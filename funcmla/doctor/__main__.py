"""Says what funcmla detects here, checks its kernels, times a few, and prints a report."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from funcmla.doctor import machine
from funcmla.doctor.checks import CHECKS

MOST_PROCESSES = 8  # each takes some of the GPU's memory for its context
PATIENCE = 300  # seconds, after which a task is taken to hang
Task = tuple[str, ...]


class Outcome(NamedTuple):
    passed: bool
    lines: list[str]


def run(task: Task) -> Outcome:
    """Runs a task in a process of its own, which a faulty kernel may crash or hang."""
    settings = {"OMP_NUM_THREADS": "1"}
    if task != ("steps",):  # that one shows what the user's own programs get
        settings["TRITON_INTERPRET"] = str(int(machine.device().type == "cpu"))
    command = [sys.executable, "-m", "funcmla.doctor.task", *task]
    try:
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, timeout=PATIENCE
        )
    except subprocess.TimeoutExpired:
        return Outcome(False, [f"FAILED: it did not end in {PATIENCE} s"])
    lines = done.stdout.splitlines()
    if done.returncode and not done.stdout.startswith("WRONG"):
        lines += [f"FAILED with status {done.returncode}", *done.stderr.splitlines()[-12:]]
    return Outcome(done.returncode == 0, lines)


def run_all(names: list[str]) -> dict[Task, Outcome]:
    """Returns the outcomes in the report's order, and shows progress on standard error."""
    checks = [(name, backend) for name in names for backend in machine.kernel_backends()]
    together: list[Task] = [("detected",), ("steps",), ("definition", "torch"), *checks]
    alone: list[Task] = [("speed",)] if machine.device().type == "cuda" else []
    outcomes, started = {}, time.monotonic()
    for tasks in (together, alone):
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_PROCESSES)) as pool:
            running = {pool.submit(run, task): task for task in tasks}
            try:
                for future in as_completed(running):
                    outcomes[task := running[future]] = future.result()
                    count, seconds = len(together + alone), time.monotonic() - started
                    verdict = "done" if outcomes[task].passed else "FAILED"
                    progress = f"[{len(outcomes)}/{count}, {seconds:.0f} s] {' '.join(task)}"
                    print(f"{progress}: {verdict}", file=sys.stderr, flush=True)
            finally:
                pool.shutdown(cancel_futures=True)  # so that Ctrl-C starts no more
    return {task: outcomes[task] for task in together + alone}


def report(outcomes: dict[Task, Outcome]) -> str:
    """Returns Markdown. A check has one line, unless it failed."""
    sections: dict[str, list[str]] = {}
    for (name, *backend), (_, lines) in outcomes.items():
        if backend:
            lines = [f"{name:<16} {backend[0]:<7} {lines[0]}", *(f"  {x}" for x in lines[1:])]
        sections.setdefault("checks" if backend else name, []).extend(lines)
    failed = [" ".join(task) for task, outcome in outcomes.items() if not outcome.passed]
    sections["result"] = [f"FAILED: {', '.join(failed)}" if failed else "Everything passed."]
    body = ("\n  ".join([name.capitalize(), *lines]) for name, lines in sections.items())
    return "```text\n" + "\n\n".join(body) + "\n```"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m funcmla.doctor", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; default: all")
    names = [*dict.fromkeys(parser.parse_args().checks or CHECKS)]
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"no check {unknown[0]}; the checks are {', '.join(CHECKS)}")
    print("Checking funcmla, which takes a minute or two.", file=sys.stderr)
    outcomes = run_all(names)
    print(report(outcomes))
    sys.exit(0 if all(outcome.passed for outcome in outcomes.values()) else 1)


if __name__ == "__main__":
    main()
