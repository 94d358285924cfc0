"""Compiling a model's kernels before its first request."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler.jit import Jit
from funcmla.compiler.recorder import Tape
from funcmla.compiler.rehearsal import rehearse
from funcmla.core import checks
from funcmla.core.batch import UNSHARDED, host_batch
from funcmla.core.cache import Cache
from funcmla.core.call import Queries, checked_call
from funcmla.core.limits import Limits
from funcmla.core.shard import Shard
from funcmla.core.weights import Weights


@torch.no_grad()
def warm_up(
    f: Jit,
    q: Queries,
    cache: Cache,
    weights: Weights | None,
    limits: Limits,
    *,
    selected: int | None = None,
    shard: Shard = UNSHARDED,
    log: Callable[[str], object] = print,
) -> tuple[str, ...]:
    """Compiles, in parallel, every kernel that `f` or `append` can need, and returns their names.

    `q`, `cache` and `weights` are laid out as in real calls, with any number of tokens and pages.
    None is read or written, and no rank waits for another. `log` is told of any compiling.
    With `selected=k`, the kernels are those for batches that `select` k keys for each token.
    """
    if not isinstance(f, Jit):
        raise TypeError(f"f must come from jit or mla, or it launches no kernel; got {f!r}")
    check_options(limits, shard, log)
    k = None if selected is None else checks.integer("selected", selected, 1)
    example = checked_call(_without_tokens(q), cache, host_batch([], [], []), weights)
    return compile_all(partial(rehearse, f, example.q, cache, weights, limits, shard, k), log)


def check_options(limits: Limits, shard: Shard, log: Callable[[str], object]) -> None:
    checks.instance("limits", limits, Limits)
    checks.instance("shard", shard, Shard)
    if not callable(log):
        raise TypeError(f"log must be a function of one string, such as print; got {log!r}")


def compile_all(plan: Callable[[], Tape], log: Callable[[str], object]) -> tuple[str, ...]:
    """Compiles every launch of a rehearsal, and returns the kernels' names."""
    started = time.perf_counter()
    # After a kernel has failed to build, the call is planned again with its fallback.
    while True:
        tape = plan()
        found = {launch.variant: launch for step in tape.steps for launch in step.launches}
        if not found or tape.device.type != "cuda":
            log(f"funcmla has no kernel to compile on {tape.device}: {'; '.join(tape.reasons)}")
            return ()
        if _compile([*found.values()], tape.device.index, log, started):
            return _names(found.values())


def _without_tokens(q: Any) -> Any:
    """Leaves a malformed `q` as it is, so that the error describes what the caller gave."""
    if isinstance(q, tuple | list):
        return [*map(_without_tokens, q)]
    return q[:0] if isinstance(q, Tensor) and q.ndim == 3 else q


def _compile(launches: list[Any], gpu: int, log: Callable[[str], object], started: float) -> bool:
    """Returns whether all the kernels are now loaded."""
    from funcmla.kernels.runtime.launch import is_ready, load_all

    if not (new := [launch for launch in launches if not is_ready(launch, gpu)]):
        return True
    log(f"funcmla is compiling {len(new)} kernels: {', '.join(_names(new))}")
    if loaded := load_all(new, gpu):
        log(f"funcmla's kernels are ready, after {time.perf_counter() - started:.1f} s")
    return loaded


def _names(launches: Iterable[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(launch.name for launch in launches))
