"""Checking any attention function against the laws."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st

from funcmla.core import checks
from funcmla.core.batch import UNSHARDED
from funcmla.core.scoring import MaskMod, ScoreMod
from funcmla.testing import strategies
from funcmla.testing.cases import Case, Widths
from funcmla.testing.diagnosis import diagnose
from funcmla.testing.search import checked_cases, report, smallest_failure
from funcmla.testing.trials import Make, Trial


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
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    reference: Make | None = None,
    against_itself: bool = False,
) -> None:
    """Tests `make(scale)` against the float64 oracle: alone, under `chunked` and under `dcp`.

    On failure it raises `AssertionError` with the law, the shrunk case as code, and a diagnosis.

    `widths`, `page_sizes` and `heads` list what the function supports. `absorbed=True` never
    passes weights, and `absorbed=False` always does. `chunks=False` and `max_world=1` suit a kernel
    that reads the block table itself, and not through `gather`. `max_examples` is per law.

    `mask_mod` and `score_mod` are those that the function applies, for the oracle to apply too.
    `reference` takes the oracle's place: it is like `make`, and its function gets the whole cache
    in float64. `against_itself` is what `check_merges` sets.
    """
    check_make("make", make)
    truth: dict[str, Any] = {"mask_mod": mask_mod, "score_mod": score_mod, "reference": reference}
    truth = {name: value for name, value in truth.items() if value is not None}
    _check_truth(truth, against_itself)
    cases = checked_cases(
        dtype,
        widths=widths,
        page_sizes=page_sizes,
        heads=heads,
        absorbed=absorbed,
        max_query_len=max_query_len,
        max_context=max_context,
    )
    spread = checks.integer("max_world", max_world, 1) > 1
    # Moved keys arrive in pages of the interleave, whatever the cache's own page size.
    moves = ["states"] if page_sizes else ["states", "keys"]
    cut = st.booleans() if chunks else st.just(False)
    whole = [_trials(cases, causal)]
    if spread and not (reference or against_itself):
        whole.append(_trials(cases, causal, max_world=max_world))
    split = [_trials(cases, causal, cut=st.just(True))] * bool(chunks)
    split += [_trials(cases, causal, cut, max_world, moves)] * spread
    if against_itself and not split:
        raise ValueError("with chunks=False and max_world=1 the keys are never split; allow one")

    def failure(trials: st.SearchStrategy[Trial], shrink: bool = True, **judge: Any) -> Any:
        def run(trial: Trial) -> None:
            trial.run(make, device=device, dtype=dtype)

        judged = trials.map(lambda trial: replace(trial, **judge))
        return smallest_failure(judged, run, max_examples, seed, shrink)

    def merges() -> bool:
        found = (failure(trials, shrink=False, against_itself=True) for trials in split)
        return not any(each and isinstance(each[1], AssertionError) for each in found)

    for trials in (*whole, *split):
        if failed := failure(trials, against_itself=against_itself, **truth):
            trial, error = failed
            findings = diagnose(trial, make, device, dtype, merges)
            given = " and ".join(f"`{name}`" for name in ("make", *truth))
            code = (
                "from funcmla.testing import Case, Trial, Widths\n"
                f"{trial!r}.run(make, device={str(device)!r}, dtype={dtype})"
            )
            raise AssertionError(report(trial.law, findings, error, given, code)) from error


def check_merges(make: Make, **options: Any) -> None:
    """Tests the rule that the states of `make(scale)` over disjoint keys merge into the whole's.

    Any function that keeps it may go under the transforms, whatever it computes. The options are
    those of `check`. Requests have `max_context` keys or so, so test a top-k with a far smaller k.
    """
    for name in ("mask_mod", "score_mod", "reference"):
        options.pop(name, None)  # the function is its own reference
    check(make, against_itself=True, **options)


def _check_truth(truth: dict[str, Any], against_itself: bool) -> None:
    for name, value in truth.items():
        if not callable(value):
            raise TypeError(f"{name} must be a function or None, got {type(value).__name__}")
    if "reference" in truth:
        check_make("reference", truth["reference"])
    if len(named := [*truth, *["against_itself"] * against_itself]) > 1 and (
        against_itself or "reference" in truth
    ):
        raise ValueError(f"{' and '.join(named)} each say what the right answer is; give one")


def check_make(name: str, make: Any, *group: object) -> None:
    given = "a scale and a group," if group else "a scale"
    message = f"{name} must take {given} and return an attention function"
    message += "" if group else ", as attention does"
    try:
        made = make(1.0, *group)
    except TypeError as error:
        raise TypeError(message) from error
    if not callable(made):
        raise TypeError(message)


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
