"""Freezing all the mods of an expression, which makes what they capture an input of the call."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from funcmla.core.attention import Attention
from funcmla.core.call import Call
from funcmla.core.expression import Expression
from funcmla.core.scoring import Scoring, captured, recorded, with_captured, with_own_copies


class Frozen(NamedTuple):
    """`complete` says that the functions read no tensor but the call's and these scorings'."""

    scorings: dict[Hashable, Scoring]
    given: dict[Hashable, Scoring]
    complete: bool

    def tensors(self) -> list[Tensor]:
        return [x for scoring in self.scorings.values() for x in captured(scoring)]

    def with_own_copies(self) -> "Frozen":
        copies = {key: with_own_copies(x, self.given[key]) for key, x in self.scorings.items()}
        return Frozen(copies, copies, self.complete)

    def holding(self, tensors: Sequence[Tensor]) -> dict[Hashable, Scoring]:
        """Returns the scorings with these in place of their `tensors()`."""
        rest = iter(tensors)
        return {
            key: with_captured(scoring, [*islice(rest, len(captured(scoring)))])
            for key, scoring in self.scorings.items()
        }


def freeze_all(functions: Iterable[Expression], call: Call) -> Frozen:
    """Records the mods. They hold the captured tensors themselves, until `with_own_copies`."""
    scorings: dict[Hashable, Scoring] = {}
    given: dict[Hashable, Scoring] = {}
    complete = True
    for part in _parts(tuple({id(f): f for f in functions}.values())):
        complete = complete and not part.opaque
        if isinstance(part, Attention) and part.scoring.has_mods and part.key not in given:
            given[part.key] = part.scoring_in(call)
            if found := recorded(given[part.key], call.device, call.dtype):
                scorings[part.key] = found
    return Frozen(scorings, given, complete and len(scorings) == len(given))


def _parts(value: Any) -> Iterator[Expression]:
    if isinstance(value, Expression):
        yield value
        node: Any = value
        value = tuple([getattr(value, field.name) for field in fields(node)])
    for part in value if type(value) is tuple else ():
        yield from _parts(part)
