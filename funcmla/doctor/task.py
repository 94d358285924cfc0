"""One part of the report: `python -m funcmla.doctor.task NAME [BACKEND]` prints its lines."""

import sys

from funcmla.doctor import machine
from funcmla.doctor.checks import CHECKS, MOST_ERROR, definition_error, error
from funcmla.doctor.speed import speed

SECTIONS = {"detected": machine.detected, "steps": machine.steps, "speed": speed}


def main(name: str, backend: str = "torch") -> int:
    """Returns the exit status."""
    device = machine.device()
    if name in SECTIONS:
        for line in SECTIONS[name]():
            print(line, flush=True)
        return 0
    if name == "definition":
        worst = definition_error(device)
    else:
        worst = error(CHECKS[name](backend, device), CHECKS[name]("torch", device))
    print(f"{'right' if worst < MOST_ERROR else 'WRONG'}, with an error of {worst:.1e}")
    return 0 if worst < MOST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
