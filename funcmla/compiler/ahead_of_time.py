"""Building a call's kernels for a GPU that is not present."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from funcmla.core import checks
from funcmla.kernels.targets import TARGETS, Target

if TYPE_CHECKING:
    from funcmla.kernels.runtime.costs import Cost


@dataclass(frozen=True, repr=False)
class Compiled:
    """Each kernel's `shared_bytes`, `registers`, `spilled_bytes`, `spills_in_loop` and
    `matrix_instructions`. The kernels were compiled, not run."""

    target: str
    kernels: tuple["Cost", ...]

    def __repr__(self) -> str:
        limit = TARGETS[self.target].shared_bytes
        heading = f"Compiled, not run, for {self.target} ({limit:,} bytes of shared memory):"
        return "\n  ".join([heading, *map(str, self.kernels)])


def compile_for(name: str, plan: Callable[[Target], Any]) -> Compiled:
    """`plan` lowers the call again, with the tiles and kernels of a target."""
    checks.choice("target", name, tuple(TARGETS))
    lowered = plan(target := TARGETS[name])
    launches = {launch.variant: launch for step in lowered.steps for launch in step.launches}
    if not launches:
        raise ValueError(f"this call launches no kernel on {name}:\n{lowered}")
    from funcmla.kernels.runtime.offline import build

    costs = build(list(launches.values()), target)
    for cost in costs:
        if cost.shared_bytes > target.shared_bytes:
            raise ValueError(
                f"{cost.kernel} needs {cost.shared_bytes:,} bytes of shared memory, and {name} has "
                f'{target.shared_bytes:,}; use narrower widths, or backend="torch"'
            )
    return Compiled(name, tuple(costs))
