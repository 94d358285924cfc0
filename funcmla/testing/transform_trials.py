"""The nesting law, tried on one case. Its `repr` is the code that repeats it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcmla.compiler.jit import jit
from funcmla.core.attention import attention
from funcmla.core.expression import AttentionFunction
from funcmla.core.shard import Shard
from funcmla.testing.cases import Case
from funcmla.testing.nesting import Nesting
from funcmla.testing.tolerances import assert_equal_states
from funcmla.testing.trials import watched


def _mask(request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
    return (request + 2 * head + 3 * q_pos + k_pos) % 5 > 0


def _score(s: Tensor, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
    return s + ((3 * request + head + 2 * q_pos - k_pos) % 7).to(s.dtype) / 4


@dataclass(frozen=True, repr=False)
class NestingTrial:
    """`nesting` around `attention`, on the ranks of `shard`'s world if there is one.

    With `mods`, attention has a mask and a score change that read all four of their indices.
    """

    case: Case
    nesting: Nesting
    shard: Shard | None = None
    causal: bool = True
    mods: bool = False

    @property
    def law(self) -> str:
        return f"{self.nesting} equals f, where f is attention" + " with mods" * self.mods

    def run(
        self, *, backend: str = "auto", device: Any = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        """Raises `AssertionError` if the law does not hold."""
        case, shard, values = self.case, self.shard, self.case.values(dtype, device)
        options: dict[str, Any] = {"mask_mod": _mask, "score_mod": _score} if self.mods else {}
        attend = attention(case.scale, causal=self.causal, **options)

        def build(group: object) -> AttentionFunction:
            return jit(watched(self.nesting.build(attend, group)), backend=backend)

        if shard is None:
            states = [build(None)(*case.inputs(values=values))]
        else:
            states = case.across_ranks(build, values, shard.world, shard.interleave)
        expected = case.expected(values, causal=self.causal, **options)
        for state in states:
            assert_equal_states(state, expected, dtype)

    def __repr__(self) -> str:
        options = f"shard={self.shard}, causal={self.causal}, mods={self.mods}"
        return f"NestingTrial({self.case!r}, {_as_code(self.nesting)}, {options})"


def _as_code(nesting: Nesting) -> str:
    if nesting.transform == "f":
        return "Nesting()"
    name = repr(nesting.transform) if isinstance(nesting.transform, str) else "transform"
    parts = "".join(f"{_as_code(part)}," for part in nesting.parts)
    return f"Nesting({name}, ({parts}), {nesting.option!r})"
