"""One law, tried on one case. Its `repr` is the code that repeats it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from funcmla.core.batch import UNSHARDED
from funcmla.core.expression import AttentionFunction
from funcmla.core.scoring import MaskMod, ScoreMod
from funcmla.core.shard import Shard
from funcmla.core.state import State, wide
from funcmla.testing.cases import Case, Values
from funcmla.testing.tolerances import assert_equal_states
from funcmla.transforms.chunked import chunked
from funcmla.transforms.dcp import dcp

Make = Callable[[float], AttentionFunction]


@dataclass(frozen=True, repr=False)
class Trial:
    """`f`, under `chunked` if `max_keys` is given, and under `dcp` if `move` is.

    With a `shard` but no `move`, `f` gets that one rank's keys and must give their partial state.
    The right answer is the oracle's, with any mods. Or it is that of `reference(scale)` in float64,
    or with `against_itself` that of `f` alone, on the whole cache.
    """

    case: Case
    max_keys: int | None = None
    shard: Shard = UNSHARDED
    move: str | None = None
    causal: bool = True
    against_itself: bool = False
    mask_mod: MaskMod | None = field(default=None, hash=False)
    score_mod: ScoreMod | None = field(default=None, hash=False)
    reference: Make | None = field(default=None, hash=False)

    @property
    def law(self) -> str:
        f = f'dcp(f, group, move="{self.move}")' if self.move else "f"
        f = f"chunked({f}, max_keys)" if self.max_keys else f
        right = "f" if self.against_itself else "the reference" if self.reference else "the oracle"
        partial = self.shard.world > 1 and not self.move
        return f"{f} equals {right}" + " over the keys of one shard" * partial

    def run(self, make: Make, *, device: Any = "cpu", dtype: torch.dtype = torch.float32) -> None:
        """Raises `AssertionError` if the law does not hold."""
        values = self.case.values(dtype, device)
        expected = self.expected(values, make)
        for out, lse in self.states(make, values):
            if (out.dtype, lse.dtype) != (dtype, wide(dtype)):
                raise AssertionError(
                    f"out and lse are {out.dtype} and {lse.dtype}, not {dtype} and {wide(dtype)}"
                )
            assert_equal_states((out, lse), expected)

    def states(self, make: Make, values: Values) -> list[State]:
        """Returns the result on each rank that has one."""
        case, shard = self.case, self.shard
        f = watched(make(case.scale))

        def build(group: object) -> AttentionFunction:
            spread = dcp(f, group, move=self.move) if self.move else f
            return chunked(spread, self.max_keys) if self.max_keys else spread

        if self.move:
            return case.across_ranks(build, values, shard.world, shard.interleave)
        return [State(*build(None)(*case.inputs(shard=shard, values=values)))]

    def expected(self, values: Values, make: Make | None = None) -> tuple[Tensor, Tensor]:
        """Returns the right answer. With `against_itself`, that needs `make`."""
        case, shard = self.case, UNSHARDED if self.move else self.shard
        if self.against_itself:
            if make is None:
                raise TypeError("a trial against_itself needs make for its expected state")
            return State(*make(case.scale)(*case.inputs(shard=shard, values=values)))
        if self.reference is not None:
            exact = tree_map_only(Tensor, Tensor.double, values)
            return State(*self.reference(case.scale)(*case.inputs(shard=shard, values=exact)))
        mods = {"mask_mod": self.shows, "score_mod": self.score_mod}
        return case.expected(values, causal=self.causal, **mods)

    def shows(self, *indices: Tensor) -> Tensor:
        """Returns which keys are in play and pass the mask, as a `mask_mod`."""
        held = self.holds(*indices)
        return held if self.mask_mod is None else held & self.mask_mod(*indices)

    def holds(self, request: object, head: object, q_pos: object, k_pos: Tensor) -> Tensor:
        """Returns which keys are in play, as a `mask_mod`."""
        shard = UNSHARDED if self.move else self.shard
        return k_pos // shard.interleave % shard.world == shard.rank

    def __repr__(self) -> str:
        given = [f for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        # A function is spelled as its option's name, which the reader has a value for.
        spelled = ((f.name, getattr(self, f.name)) for f in given)
        options = "".join(f", {k}={k if callable(v) else repr(v)}" for k, v in spelled)
        return f"Trial({self.case!r}{options})"


def watched(f: AttentionFunction) -> AttentionFunction:
    """Returns `f`, made to fail if it writes to an argument."""

    def function(q: Tensor, cache: Any, batch: Any, weights: Any) -> State:
        given = {"q": q, "cache.pages": cache.pages, "batch.block_table": batch.block_table}
        if weights is not None:
            given |= {"weights.uk": weights.uk, "weights.uv": weights.uv}
        before = {name: tensor.clone() for name, tensor in given.items()}
        state = f(q, cache, batch, weights)
        for name, tensor in given.items():
            if not torch.allclose(tensor, before[name], rtol=0, atol=0, equal_nan=True):
                raise AssertionError(f"f changed its argument {name}")
        return state

    function.__name__ = "f"
    return function
