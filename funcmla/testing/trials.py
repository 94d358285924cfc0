"""One law, tried on one case. Its `repr` is the code that repeats it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from funcmla.core.batch import UNSHARDED
from funcmla.core.expression import AttentionFunction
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
    """

    case: Case
    max_keys: int | None = None
    shard: Shard = UNSHARDED
    move: str | None = None
    causal: bool = True

    @property
    def law(self) -> str:
        f = f'dcp(f, group, move="{self.move}")' if self.move else "f"
        f = f"chunked({f}, max_keys)" if self.max_keys else f
        partial = self.shard.world > 1 and not self.move
        return f"{f} equals the oracle" + " over the keys of one shard" * partial

    def run(self, make: Make, *, device: Any = "cpu", dtype: torch.dtype = torch.float32) -> None:
        """Raises `AssertionError` if the law does not hold."""
        values = self.case.values(dtype, device)
        expected = self.expected(values)
        for out, lse in self.states(make, values):
            if (out.dtype, lse.dtype) != (dtype, wide(dtype)):
                raise AssertionError(
                    f"out and lse are {out.dtype} and {lse.dtype}, not {dtype} and {wide(dtype)}"
                )
            assert_equal_states((out, lse), expected)

    def states(self, make: Make, values: Values) -> list[State]:
        """The result on each rank that has one."""
        case, shard = self.case, self.shard
        f = _watched(make(case.scale))

        def build(group: object) -> AttentionFunction:
            spread = dcp(f, group, move=self.move) if self.move else f
            return chunked(spread, self.max_keys) if self.max_keys else spread

        if self.move:
            return case.across_ranks(build, values, shard.world, shard.interleave)
        return [State(*build(None)(*case.inputs(shard=shard, values=values)))]

    def expected(self, values: Values) -> tuple[Tensor, Tensor]:
        return self.case.expected(values, causal=self.causal, mask_mod=self.holds)

    def holds(self, request: object, head: object, q_pos: object, k_pos: Tensor) -> Tensor:
        """Which keys are in play, as a `mask_mod`."""
        shard = UNSHARDED if self.move else self.shard
        return k_pos // shard.interleave % shard.world == shard.rank

    def __repr__(self) -> str:
        given = [f for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        options = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in given)
        return f"Trial({self.case!r}{options})"


def _watched(f: AttentionFunction) -> AttentionFunction:
    """`f`, failing if it writes to an argument."""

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
