"""A composition of transforms, as a value that can be drawn, shrunk and printed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from funcmla.compiler.jit import jit
from funcmla.core.expression import AttentionFunction
from funcmla.core.scoring import name_of
from funcmla.transforms.absorb import absorb
from funcmla.transforms.chunked import chunked
from funcmla.transforms.dcp import dcp
from funcmla.transforms.route import route
from funcmla.transforms.shared_prefix import shared_prefix

Transform = Callable[..., AttentionFunction]


@dataclass(frozen=True, repr=False)
class Nesting:
    """`transform` is a shipped transform's name, "f" for the function itself, or "opaque" to hide
    its part in a lambda.

    It may also be a transform of your own, which is called with the parts, and then with the group
    if `option` is "group".
    """

    transform: str | Transform = "f"
    parts: tuple["Nesting", ...] = ()
    option: Any = None

    def build(self, f: AttentionFunction, group: object = None) -> AttentionFunction:
        parts = [part.build(f, group) for part in self.parts]
        match self.transform:
            case "f":
                return f
            case "absorb":
                return absorb(*parts)
            case "chunked":
                return chunked(parts[0], self.option)
            case "dcp":
                return dcp(parts[0], group, move=self.option)
            case "route":
                return route(*parts, rule=None if self.option is None else self._by_parity)
            case "shared_prefix":
                return shared_prefix(*parts)
            case "jit":
                return jit(*parts)
            case "opaque":
                return lambda *arguments: parts[0](*arguments)
            case own if callable(own) and self.option in (None, "group"):
                return own(*parts, group) if self.option else own(*parts)
            case own if callable(own):
                raise ValueError(
                    f'option must be None or "group" for {name_of(own)}, got {self.option!r}; '
                    "bind its own options with functools.partial"
                )
        raise ValueError(
            "transform must be one of 'f', 'absorb', 'chunked', 'dcp', 'route', 'shared_prefix', "
            f"'jit', 'opaque', or a transform itself, got {self.transform!r}"
        )

    def around(self, inner: "Nesting") -> "Nesting":
        """Returns this nesting with `inner` in each place of the function."""
        if self.transform == "f":
            return inner
        return replace(self, parts=tuple(part.around(inner) for part in self.parts))

    def _by_parity(self, query_len: int, seq_len: int) -> bool:
        return bool((query_len + seq_len) % 2 == self.option)

    def __repr__(self) -> str:
        words = [*map(repr, self.parts), *[repr(self.option)] * (self.option is not None)]
        name = self.transform if isinstance(self.transform, str) else name_of(self.transform)
        return f"{name}({', '.join(words)})" if words else name
