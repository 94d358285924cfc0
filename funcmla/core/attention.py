"""The definition of Multi-head Latent Attention."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from funcmla.core import checks
from funcmla.core.absorbed import run_absorbed
from funcmla.core.call import Call
from funcmla.core.expression import Expression, spell
from funcmla.core.paging import check_gather
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import MaskMod, ScoreMod, Scoring
from funcmla.core.state import State


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Expression):
    scoring: Scoring

    @property
    def key(self) -> Hashable:
        """Equal expressions share it, since a batch may have kept the tasks of an earlier one."""
        return vars(self).get("_named") or id(self)

    def scoring_in(self, call: Call) -> Scoring:
        return call.mods.get(self.key, self.scoring) if call.mods else self.scoring

    def check(self, ops: Primitives, call: Call) -> None:
        if call.batch.selected is not None:
            call = call.absorbed(call.q)
        ops.check(self.scoring, call)
        if call.weights is not None:
            check_gather(call.cache, call.batch)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        scoring = self.scoring_in(call) if call.mods else self.scoring
        if call.weights is None:
            attend = ops.attend_latent if call.batch.selected is None else ops.attend_selected
            if carry is None:
                return attend(scoring, call, dtype)
            return ops.finish(attend(scoring, call, carry.out.dtype), carry, dtype)
        if call.batch.selected is not None:
            # Tokens share no keys, so expansion would be paid again for each of them.
            return run_absorbed(self.run, ops, call, carry, dtype)
        return ops.attend_expanded(scoring, ops.in_sight(scoring, call), carry, dtype)

    def __repr__(self) -> str:
        scale, causal, mask_mod, score_mod = vars(self.scoring).values()
        mods = {"mask_mod": mask_mod, "score_mod": score_mod}
        return spell("attention", scale, causal=None if causal else False, **mods)


def attention(
    scale: float,
    *,
    causal: bool = True,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
) -> Attention:
    """The attention function `f(q, cache, batch, weights=None) -> State`, in plain PyTorch.

    With latents c and rope keys r, head h scores key j as `scale * q · (uk[h] @ c[j], r[j])`,
    and averages `uv[h] @ c[j]` by the softmax of the visible scores.

    `mask_mod(request, head, q_pos, k_pos)` is ANDed with `causal`, and
    `score_mod(s, request, head, q_pos, k_pos)` replaces the scaled score.
    """
    return Attention(checked_scoring(scale, causal, mask_mod, score_mod))


def checked_scoring(
    scale: float, causal: bool, mask_mod: MaskMod | None, score_mod: ScoreMod | None
) -> Scoring:
    for name, mod in (("mask_mod", mask_mod), ("score_mod", score_mod)):
        if mod is not None and not callable(mod):
            raise TypeError(f"{name} must be a function or None, got {type(mod).__name__}")
    causal = checks.instance("causal", causal, bool)
    return Scoring(checks.positive("scale", scale), causal, mask_mod, score_mod)
