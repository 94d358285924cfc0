"""Why a trial failed, in words."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from funcmla.core.state import State
from funcmla.core.weights import Weights
from funcmla.testing.cases import Values
from funcmla.testing.tolerances import TOLERANCES
from funcmla.testing.trials import Make, Trial

DOES_NOT_MERGE = (
    "f's states over disjoint keys do not merge into its state over their union, so it cannot go "
    "under chunked, dcp or a partition. A top-k inside f breaks that rule, since each part keeps "
    "its own k: choose the keys first, and give them as a mask. So does a sink, which each part "
    "counts again: merge it into the finished state. With neither, see that f takes its keys and "
    "their positions from gather"
)


def diagnose(
    trial: Trial, make: Make, device: Any, dtype: torch.dtype, merges: Callable[[], bool]
) -> list[str]:
    """Returns findings, the most telling first, or none if the result cannot be had.

    `merges` finds out whether the function's states over disjoint keys merge.
    """
    values, tolerance = trial.case.values(dtype, device), TOLERANCES[dtype]
    try:
        exact, state = (
            State(*(x.detach().double().cpu() for x in found))
            for found in (trial.expected(values, make), trial.states(make, values)[0])
        )
        if (state.out.shape, state.lse.shape) != (exact.out.shape, exact.lse.shape):
            return ["out must be [tokens, heads, value] and lse [tokens, heads]"]
        if found := list(_from_the_result(state, exact, tolerance)):
            return found
        if _close(state.out, exact.out, tolerance) and torch.allclose(
            state.lse, exact.lse, 0, tolerance
        ):
            return []
        # The probe needs to know which keys count, and that a zero query weighs them alike.
        probed = not (trial.against_itself or trial.reference or trial.score_mod)
        if probed:
            found = list(islice(dict.fromkeys(_from_counting(trial, make, values)), 3))
    except Exception:  # the failure that is being explained already reports it
        return []
    if not merges():
        return [*found, DOES_NOT_MERGE]
    return found or list(_with_the_keys_right(state, exact, tolerance) if probed else ())


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance)


def _from_the_result(state: State, exact: State, tolerance: float) -> Iterator[str]:
    empty = exact.lse.isneginf()
    lse, exact_lse = state.lse[~empty], exact.lse[~empty]
    if _close(state.out[~empty], exact.out[~empty], tolerance) and not torch.allclose(
        lse, exact_lse, 0, tolerance
    ):
        if _close(lse * math.log(2), exact_lse, tolerance):
            yield "the LSE looks like base 2: multiply it by ln 2"
        elif torch.equal(lse, lse.bfloat16().double()) and _close(lse, exact_lse, 2**-7):
            yield "the LSE looks rounded to 16 bits: keep it in float32"
    if state.out[~empty].isnan().any() or lse.isnan().any():
        yield "the result holds NaN, as unused cache slots do: mask the load, since 0 × NaN is NaN"
    # A row that wrongly sees a key has an output; the counting probe will name that key.
    blank = empty & (state.out.nan_to_num(0, 0, 0) == 0).all(-1)
    if len(wrong := state.lse[blank & ~state.lse.isneginf()]):
        yield f"a row with no visible key has LSE {float(wrong[0]):g}; it must be -inf"
    if not state.out[blank].isfinite().all():
        yield "a row with no visible key has a NaN or infinite output; it must be 0"


def _from_counting(trial: Trial, make: Make, values: Values) -> Iterator[str]:
    """Yields each key that the counting probe finds dropped, repeated or wrongly seen.

    A zero query weighs all keys alike. So with a key's value set to 1 and the others' to 0, the
    output times exp(lse) is how often that key was counted.
    """
    case = trial.case
    columns = case.widths.latent if case.absorbed else min(case.widths.latent, case.widths.value)
    weights = values.weights
    if weights is not None:
        copy = torch.eye(*weights.uv.shape[1:]).to(weights.uv).repeat(case.heads, 1, 1)
        weights = Weights(weights.uk, copy)
    k_pos, shares = torch.arange(max(case.seq_lens)), []
    for first in range(0, len(k_pos), columns):
        marks = (k_pos[:, None] - first == torch.arange(values.sequences[0].shape[1])).to(values.q)
        marks[:, columns:] = 0
        probe = Values(torch.zeros_like(values.q), [marks[:n] for n in case.seq_lens], weights)
        out, lse = trial.states(make, probe)[0]
        shares.append((out[..., :columns].double() * lse.double().exp()[..., None]).cpu())
    counts = torch.cat(shares, -1)[..., : len(k_pos)].split(list(case.query_lens))
    for request, (counted, length) in enumerate(zip(counts, case.seq_lens, strict=True)):
        q_pos = torch.arange(length - len(counted), length)[:, None, None]
        heads = torch.arange(case.heads)[:, None]
        indices = torch.full((1, 1, 1), request), heads, q_pos, k_pos
        due = trial.shows(*(x.to(values.q.device) for x in indices)).cpu()
        due = due & (k_pos <= (q_pos if trial.causal else length - 1))
        if not torch.allclose(counted, counted.round(), 0, 0.1):
            continue
        for token, head, key in (counted.round() != due).nonzero().tolist()[:20]:
            times, query = round(float(counted[token, head, key])), int(q_pos[token])
            if not times:
                fate = f"was dropped for the query at position {query}"
            elif due.expand_as(counted)[token, head, key]:
                fate = f"was counted {'twice' if times == 2 else f'{times} times'}"
            else:
                fate = f"was seen by the query at position {query}, which must not see it"
            yield f"key {key} of request {request} {fate}"


def _with_the_keys_right(state: State, exact: State, tolerance: float) -> Iterator[str]:
    out_right = _close(state.out, exact.out, tolerance)
    if not torch.allclose(state.lse, exact.lse, 0, tolerance):
        yield (
            "the counting probe finds no wrong key, so look at the scores and how the LSE is "
            "formed: the scale, the rope term, the maximum added back"
        )
    elif not out_right:
        yield "the keys and the LSE are right, so look at the values and their normalisation"
