"""Which positions of a sequence a rank stores."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from funcmla.core import checks
from funcmla.core.drawings import draw_shard
from funcmla.core.picture import Picture
from funcmla.core.pytree import node

Count = TypeVar("Count", int, Tensor, NDArray[np.int64])


@node()
@dataclass(frozen=True)
class Shard:
    """The positions that `rank` stores, when `world` ranks take runs of `interleave` in turn.

    A rank packs its positions in order. The methods take integers, or tensors or arrays of them.

    >>> Shard(rank=1, world=2, interleave=2).local_len(7)  # positions 2, 3 and 6
    3
    """

    rank: int = 0
    world: int = 1
    interleave: int = 1

    def __post_init__(self) -> None:
        for name, minimum in (("rank", 0), ("world", 1), ("interleave", 1)):
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), minimum))
        if self.rank >= self.world:
            raise ValueError(f"rank must be below world={self.world}, got {self.rank}")
        if self.world * self.interleave > checks.MAX_LENGTH:
            raise ValueError(f"world * interleave must be at most 2**30, got {self}")

    def local_len(self, n: Count) -> Count:
        """How many of the first `n` positions this rank stores."""
        if self.world == 1:
            return n
        cycle = self.world * self.interleave
        rest = n % cycle - self.rank * self.interleave
        if isinstance(rest, Tensor):
            return n // cycle * self.interleave + rest.clamp(0, self.interleave)
        if isinstance(rest, np.ndarray):
            return n // cycle * self.interleave + np.minimum(np.maximum(rest, 0), self.interleave)
        return n // cycle * self.interleave + min(max(rest, 0), self.interleave)

    def position(self, local: Count) -> Count:
        """The global position of this rank's `local`-th key."""
        run = local // self.interleave * self.world + self.rank
        return run * self.interleave + local % self.interleave

    def draw(self, length: int | None = None) -> Picture:
        """Returns a picture of which rank stores each of the first `length` positions.

        >>> Shard(rank=1, world=2, interleave=2).draw(length=7)
        Shard(rank=1, world=2, interleave=2)
                  0
        rank 0    ##..##.
        rank 1 *  ..##..#
        Each column is 1 position. # is stored on that rank; * is this shard.
        """
        default = max(2 * self.world * self.interleave, 16)
        return draw_shard(self, default if length is None else checks.integer("length", length, 1))

    def _repr_svg_(self) -> str:
        return self.draw().svg()
