"""Freezing all the mods of an expression, which makes what they capture an input of the call."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from funcmla.core.attention import Attention
from funcmla.core.call import Call
from funcmla.core.expression import Expression, parts_of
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
    for part in parts_of(tuple({id(f): f for f in functions}.values())):
        complete = complete and not part.opaque
        if isinstance(part, Attention) and part.scoring.has_mods and part.key not in given:
            given[part.key] = part.scoring_in(call)
            if found := recorded(given[part.key], call.device, call.dtype):
                scorings[part.key] = found
    return Frozen(scorings, given, complete and len(scorings) == len(given))
