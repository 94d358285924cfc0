"""A composition of transforms, as a value that can be drawn, shrunk and printed."""

from dataclasses import dataclass
from typing import Any

from funcmla.compiler.jit import jit
from funcmla.core.expression import AttentionFunction
from funcmla.transforms.absorb import absorb
from funcmla.transforms.chunked import chunked
from funcmla.transforms.dcp import dcp
from funcmla.transforms.route import route


@dataclass(frozen=True, repr=False)
class Nesting:
    """`transform` is "f" for the function itself, and "opaque" to hide its part in a lambda."""

    transform: str = "f"
    parts: tuple["Nesting", ...] = ()
    option: Any = None

    def build(self, f: AttentionFunction, group: object = None) -> AttentionFunction:
        parts = [part.build(f, group) for part in self.parts]
        match self.transform:
            case "absorb":
                return absorb(*parts)
            case "chunked":
                return chunked(parts[0], self.option)
            case "dcp":
                return dcp(parts[0], group, move=self.option)
            case "route":
                return route(*parts, rule=None if self.option is None else self._by_parity)
            case "jit":
                return jit(*parts)
            case "opaque":
                return lambda *arguments: parts[0](*arguments)
        return f

    def _by_parity(self, query_len: int, seq_len: int) -> bool:
        return bool((query_len + seq_len) % 2 == self.option)

    def __repr__(self) -> str:
        words = [*map(repr, self.parts), *[repr(self.option)] * (self.option is not None)]
        return f"{self.transform}({', '.join(words)})" if words else self.transform
