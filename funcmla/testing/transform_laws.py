"""Checking that a user's transform keeps the answer."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from funcmla.compiler.backends import check_backend
from funcmla.core import checks
from funcmla.testing import strategies
from funcmla.testing.cases import Case, Widths
from funcmla.testing.nesting import Nesting, Transform
from funcmla.testing.search import checked_cases, report, smallest_failure
from funcmla.testing.transform_trials import NestingTrial

# The laws are tried in this order, so a failure points at what its law added.
_LAWS = (
    (
        False,
        False,
        "each query must be shown each of its keys once, and states merged by their LSE",
    ),
    (
        True,
        False,
        "it holds without mods, so they saw wrong indices: after slicing heads from n on, pass "
        "batch.from_head(n), and keep the batch's request numbers and positions",
    ),
    (
        True,
        True,
        "it holds alone, but other transforms narrow the batch, shard it or pass weights=None: "
        "derive batches from the one given, since a new one loses its range of keys",
    ),
)


def check_transform(
    transform: Transform,
    *,
    distributed: bool = False,
    backend: str = "auto",
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    widths: Sequence[Widths] | None = None,
    page_sizes: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    absorbed: bool | None = None,
    max_query_len: int = 70,
    max_context: int = 150,
    depth: int = 2,
    max_world: int = 3,
    max_examples: int = 25,
    seed: int = 0,
) -> None:
    """Tests that `transform(f)` equals `f`: alone, with mods, and among the shipped transforms.

    A `distributed` one is called as `transform(f, group)` on each simulated rank, and takes `dcp`'s
    place. Up to `depth` shipped transforms go outside it, and as many inside. It runs under
    `jit(..., backend=backend)`. The other options, and a failure's report, are those of `check`.
    """
    try:
        inspect.signature(transform).bind("f", *["group"] * distributed)
    except TypeError as cause:
        raise TypeError(
            "transform must take f alone, or f and a group with distributed=True, but "
            f"{cause}; give it any other arguments in a lambda"
        ) from None
    cases = checked_cases(
        dtype,
        widths=widths,
        page_sizes=page_sizes,
        heads=heads,
        absorbed=absorbed,
        max_query_len=max_query_len,
        max_context=max_context,
    )
    checks.integer("depth", depth)
    checks.integer("max_world", max_world, 1)
    check_backend(backend)
    own = Nesting(transform, (Nesting(),), "group" if distributed else None)
    # Moved keys arrive in pages of the interleave, whatever the cache's own page size.
    moves = ["states"] if page_sizes else ["states", "keys"]

    def run(trial: NestingTrial) -> None:
        trial.run(backend=backend, device=device, dtype=dtype)

    for mods, nested, advice in _LAWS if depth else _LAWS[:2]:
        trials = _trials(cases, own, mods, depth * nested, max_world, moves)
        if failure := smallest_failure(trials, run, max_examples, seed):
            trial, error = failure
            code = (
                "from funcmla.testing import Case, Nesting, NestingTrial, Widths\n"
                f"{trial!r}.run(backend={backend!r}, device={str(device)!r}, dtype={dtype})"
            )
            findings = [advice] * (isinstance(error, AssertionError) or nested)
            raise AssertionError(report(trial.law, findings, error, "`transform`", code)) from error


@st.composite
def _trials(
    draw: st.DrawFn,
    cases: st.SearchStrategy[Case],
    own: Nesting,
    mods: bool,
    depth: int,
    max_world: int,
    moves: Sequence[str],
) -> NestingTrial:
    case, distributed = draw(cases), own.option is not None
    may_spread = depth and max_world > 1 and not distributed
    with_dcp = draw(st.sampled_from([None, "outside", "inside"])) if may_spread else None
    shard = draw(strategies.shards(max_world)) if distributed or with_dcp else None
    outside, inside = (
        draw(strategies.nestings(case, shard, depth, moves if side == with_dcp else ()))
        for side in ("outside", "inside")
    )
    nesting = outside.around(own.around(inside))
    return NestingTrial(case, nesting, shard, not draw(st.booleans()), mods)
