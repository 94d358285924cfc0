"""The largest step that an engine will schedule."""

from dataclasses import dataclass, fields

from funcmla.core import checks


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most `tokens` and `requests` in one batch, and the longest sequence."""

    tokens: int
    requests: int
    seq_len: int

    def __post_init__(self) -> None:
        for field in fields(self):
            value = checks.integer(field.name, getattr(self, field.name), 1)
            if value > checks.MAX_LENGTH:
                raise ValueError(f"{field.name} is {value}, but the limit is 2**30")
            object.__setattr__(self, field.name, value)
