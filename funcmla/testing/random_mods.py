"""Random mods, as source text, so that a failure prints the mod that caused it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

import torch
from torch import Tensor

# A capital in braces stands for another expression: an Integer, a Boolean, a Float or a Number.
# The first line of each kind needs none. Every Float is of about unit size and continuous in `s`,
# so the dtype's tolerance holds.
_GRAMMAR = {
    "I": """q; k; q - k; k - q; head; request; {N}; sizes[request % 4]
        {I} + {I}; {I} - {I}; -{I}; {I} * {N}; {I} * {I}; abs({I})
        {I} // {N}; {I} // -{N}; {I} % {N}; {I} % -{N}; {I} // (k % 5 + 1); {I} % (head - 99)
        torch.minimum({I}, {I}); torch.maximum({I}, {I}); {I}.clamp(-{N}, {N})
        torch.where({B}, {I}, {I}); integers[{I} % 7, {I} % 5 - 5]; {I} >> 2; {I} & {I}""",
    "B": """q - k < {N}; k > sizes[request % 4]; k < {N}; q // 9 == k // 9; (head - k) % 3 > 0
        {I} < {I}; {I} <= {I}; {I} > {I}; {I} >= {I}; {I} == {I}; {I} != {I}; flags[{I} % 11]
        {B} & {B}; {B} & {B}; {B} | {B}; {B} | {B}; {B} ^ {B}; ~{B}; torch.where({B}, {B}, {B})""",
    "F": """s; s; s; floats[head % 3, k % 13]; (q - k) % 9 / 8
        ({F} + {F}) / 2; {F} * 0.6 - {F} * 0.4; -{F}; {F}.abs(); 1.5 * torch.tanh({F} / 1.5)
        torch.exp(-{F}.abs()); torch.log(1 + {F} ** 2); torch.where({B}, {F}, {F})
        torch.minimum({F}, {F}); {F}.clamp(min=-0.5); {F} / ({I} % 3 + 1); {F} - {B} * 0.75""",
}


def _expression(kind: str, depth: int, random: Random) -> str:
    if kind == "N":
        return str(random.choice([random.randint(1, 9), random.randint(10, 200), 64]))
    lines = _GRAMMAR[kind].splitlines()
    choices = ";".join(lines[1:] if depth > 0 else lines[:1]).split(";")
    first, *rest = random.choice(choices).strip().replace("}", "{").split("{")
    if (first, rest) == ("", ["N", ""]):
        return f"(head * 0 + {_expression('N', 0, random)})"
    for i in range(0, len(rest), 2):
        rest[i] = _expression(rest[i], depth - random.randint(1, 2), random)
    return f"({first}{''.join(rest)})"


@dataclass(frozen=True, repr=False)
class RandomMod:
    """A `lambda`, which may index the tables `sizes`, `integers`, `flags` and `floats`."""

    source: str

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self._on(arguments[-1].device)(*arguments)

    @cached_property
    def _functions(self) -> dict[torch.device, Callable[..., Tensor]]:
        return {}

    def _on(self, device: torch.device) -> Callable[..., Tensor]:
        if device not in self._functions:
            options: dict[str, Any] = {"generator": torch.Generator().manual_seed(0)}
            tables = {
                "sizes": torch.tensor([70, 3, 129, 40]),
                "integers": torch.randint(-50, 150, (5, 7), dtype=torch.int32, **options).T,
                "flags": torch.rand(11, **options) < 0.7,
                "floats": torch.randn(3, 13, **options),
            }
            scope = {name: table.to(device) for name, table in tables.items()}
            self._functions[device] = eval(self.source, {"torch": torch, **scope})
        return self._functions[device]

    def __repr__(self) -> str:
        return self.source


def random_mask_mod(seed: int, depth: int) -> RandomMod:
    return RandomMod(f"lambda request, head, q, k: {_expression('B', depth, Random(seed))}")


def random_score_mod(seed: int, depth: int) -> RandomMod:
    return RandomMod(f"lambda s, request, head, q, k: {_expression('F', depth, Random(seed))}")
