"""The largest step that an engine will schedule."""

from dataclasses import dataclass

from funcmla.core import checks


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most `tokens` and `requests` in one batch, and the longest sequence.

    With `prefixes`, a batch may also name shared prefixes.
    """

    tokens: int
    requests: int
    seq_len: int
    prefixes: bool = False

    def __post_init__(self) -> None:
        for name in ("tokens", "requests", "seq_len"):
            value = checks.integer(name, getattr(self, name), 1)
            if value > checks.MAX_LENGTH:
                raise ValueError(f"{name} is {value}, but the limit is 2**30")
            object.__setattr__(self, name, value)
        checks.instance("prefixes", self.prefixes, bool)
