"""What `lower` returns: the steps of one call."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from funcmla.compiler.ahead_of_time import Compiled, compile_for
from funcmla.kernels.targets import Target


@dataclass(frozen=True)
class Step:
    """One primitive. `bytes` counts each input and output once; `flops` counts matrix products."""

    name: str
    backend: str  # "torch", "triton" or "hopper"
    what: str
    flops: int
    bytes: int
    notes: tuple[str, ...] = ()
    launches: tuple[Any, ...] = field(default=(), repr=False, compare=False)

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(launch.name for launch in self.launches)

    def __str__(self) -> str:
        cost = f"{_scaled(self.flops, 'FLOP')}, " * (self.flops > 0) + _scaled(self.bytes, "B")
        lines = [f"{self.name:<8} {self.backend:<7} {self.what}; {cost}"]
        launches = Counter(map(_describe, self.launches)).items()
        details = [*(line + f", {n} times" * (n > 1) for line, n in launches), *self.notes]
        return "\n".join(lines + [" " * 17 + detail for detail in details])


@dataclass(frozen=True, repr=False)
class Lowered:
    """`workspace_bytes` is the most memory that the call holds at once, its result included.

    If an argument needs a gradient, the steps and the memory are those of both passes, and include
    the gradients of the result and of the arguments.

    It leaves out the BLAS library's standing workspace, and what a user's function allocates if
    that cannot run on shapes alone.
    """

    expression: str
    reasons: tuple[str, ...]
    steps: tuple[Step, ...]
    workspace_bytes: int
    _for_target: Callable[[Target], "Lowered"] = field(compare=False)

    def compile(self, target: str) -> Compiled:
        """Builds this call's kernels for a GPU that need not be present, such as "gfx942".

        It raises if one does not fit that GPU's shared memory.
        """
        return compile_for(target, self._for_target)

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)

    @property
    def bytes(self) -> int:
        return sum(step.bytes for step in self.steps)

    @property
    def kernels(self) -> tuple[str, ...]:
        """Each kernel that is launched, once, such as "hopper.paged_decode"."""
        return tuple(dict.fromkeys(name for step in self.steps for name in step.kernels))

    def __repr__(self) -> str:
        lines = [self.expression, *self.reasons]
        for text, repeats in groupby(_paragraphs(self.steps)):
            count = len(list(repeats))
            lines += [text] if count == 1 else [text, f"... those steps {count} times in all"]
        totals = f"{_scaled(self.flops, 'FLOP')}, {_scaled(self.bytes, 'B')} moved"
        return "\n".join(
            [*lines, f"total: {totals}, workspace {_scaled(self.workspace_bytes, 'B')}"]
        )


def _describe(launch: Any) -> str:
    sizes = [(launch.arguments.get(name.upper()), name) for name in ("rows", "keys")]
    tile = " × ".join(f"{size} {name}" for size, name in sizes if size)
    programs = f"{launch.name}: {launch.grid[0] * launch.grid[1]} programs"
    rounding = ", queries rounded to float8" * launch.arguments.get("ROUNDED", False)
    return f"{programs}, tiles of {tile}{rounding}" if tile else programs


def _paragraphs(steps: tuple[Step, ...]) -> list[str]:
    """Returns the steps' text, broken after each attention so that equal chunks read the same."""
    paragraphs: list[list[str]] = [[]]
    for step in steps:
        paragraphs[-1].append(str(step))
        if step.name in ("attend", "backward"):
            paragraphs.append([])
    return ["\n".join(lines) for lines in paragraphs if lines]


def _scaled(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} T{unit}"
