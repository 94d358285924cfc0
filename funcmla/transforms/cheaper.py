"""`route`'s default rule."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The rule is the same on every device, so that ranks agree. These describe an H100 and its kernels.
DECODE_TILE, PREFILL_TILE = 64, 128
# What a multiply-add costs in each step, where one of prefill's costs 1.
DECODE, EXPANSION, PROJECTION = 1.1, 1.2, 4.0
GATHERING = 2000  # in the same unit, for each element of a row
READING = 1.5  # reading expanded keys takes as long as attending this many blocks of queries
# A quarter of a microsecond there. Within it, plain arithmetic decides, as that suits a CPU.
NEGLIGIBLE = 1e8


class AbsorbingIsCheaper(NamedTuple):
    """Counts multiply-adds, with those of padding, and as many for the time spent on memory.

    It takes all the requests at once, as floats, because products of lengths overflow 64 bits.
    """

    heads: int
    latent: int
    rope: int
    nope: int
    value: int

    def __call__(self, query_len: Floats, seq_len: Floats) -> NDArray[np.bool_]:
        saving = self.expanded(query_len, seq_len) - self._absorbed(query_len, seq_len)
        return np.where(abs(saving) < NEGLIGIBLE, self._fewer_flops(query_len, seq_len), saving > 0)

    def _fewer_flops(self, query_len: Floats, seq_len: Floats) -> NDArray[np.bool_]:
        """The rope term costs the same either way, so it is left out."""
        pairs = query_len * seq_len - query_len * (query_len - 1) / 2
        expanded = self.nope + self.value
        return (
            pairs * (2 * self.latent - expanded) <= (seq_len - query_len) * self.latent * expanded
        )

    def _absorbed(self, query_len: Floats, seq_len: Floats) -> Floats:
        """Decode splits the keys over all the cores, and reads those that the mask hides too."""
        rows = query_len * self.heads
        pairs: Floats = (
            np.ceil(rows / DECODE_TILE) * np.ceil(seq_len / DECODE_TILE) * DECODE_TILE**2
        )
        return DECODE * pairs * (2 * self.latent + self.rope) + self.projections(query_len)

    def projections(self, query_len: Floats) -> Floats:
        return PROJECTION * query_len * self.heads * self.latent * (self.nope + self.value)

    def expanded(self, query_len: Floats, seq_len: Floats) -> Floats:
        """Prefill splits the keys too, but a head's only block of queries waits for memory."""
        blocks = np.ceil(query_len / PREFILL_TILE)
        earlier_tiles = np.maximum((seq_len - query_len / 2) / PREFILL_TILE - 1, 0)
        # A block's own tile counts twice, for loading its queries and storing its result.
        tiles = self.heads * (np.maximum(blocks, READING) * earlier_tiles + 2 * blocks)
        attention: Floats = tiles * PREFILL_TILE**2 * (self.nope + self.rope + self.value)
        expansion = EXPANSION * self.heads * self.latent * (self.nope + self.value)
        return attention + seq_len * (expansion + GATHERING * (self.latent + self.rope))
