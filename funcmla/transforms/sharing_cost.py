"""Whether attending to a prefix once is worth its extra kernels. Times are in microseconds.

As for `route`, the rule is the same on every device, so that ranks agree. The figures describe an
H200, whose fast memory leaves the least to save.
"""

import math
from typing import NamedTuple

import numpy as np

from funcmla.core.lengths import HostLengths
from funcmla.core.prefix_split import Sharing
from funcmla.transforms.cheaper import DECODE_TILE, AbsorbingIsCheaper, Floats

MULTIPLY_ADD = 2.5e-9  # the unit of `AbsorbingIsCheaper`
# One block of rows on one key, for each element of the cache's row. The keys come from L2 whether
# or not the prefix is named, since all the requests read it at about the same time.
BLOCK = 3.5e-7
READING = 5.0e-7  # the same for a key that comes from memory
# Over a float8 cache, tiles of 16 and 32 rows cost these shares of a whole block.
NARROW_TILES = ((16, 0.55), (32, 0.75))
SENDING = 1e-5  # each element of a row that `dcp` gathers for expansion

# What sharing adds: its launches, and for each element of the result, its float32 states.
# The launches take 15 to 40, and a wrong guess should cost a gain rather than cause a loss.
LAUNCHES, EACH_ELEMENT = 36.0, 6e-6
SCATTERED = 1.5  # multiplies both, if the groups are not all the tokens in order
IDLE_LAUNCHES, EACH_IDLE_ELEMENT = 9.0, 2e-6  # the same, if the device finds nothing to share
LONGEST_OVER_IDLE = 16  # a table's requests seldom fill it
LEAST_SAVED = 0.2  # of a prefix's cost, for the device to look for one
MOST_ROWS = 128  # of the mean request. Wider ones fill their tiles, and their states are large.


class Shapes(NamedTuple):
    """Those of absorbed attention on one rank."""

    heads: int
    latent: int
    rope: int
    quantized: bool
    world: int

    def each_key(self, tokens: Floats) -> Floats:
        """Returns what each key of the whole prefix costs a request with so many tokens."""
        rows = tokens * self.heads
        blocks = np.ceil(rows / DECODE_TILE)
        for most, share in reversed(NARROW_TILES if self.quantized else ()):
            blocks = np.where(rows <= most, share, blocks)
        cost: Floats = blocks * (BLOCK * (self.latent + self.rope) / self.world)
        return cost

    def each_shared_key(self, tokens: Floats) -> Floats:
        """The same for a group, which is the first to read its keys, and so waits for memory."""
        reading = READING * (self.latent + self.rope) / self.world
        return np.maximum(self.each_key(tokens), reading)

    def too_wide(self, tokens: int, requests: int) -> bool:
        return tokens * self.heads > MOST_ROWS * requests


def _overhead(lengths: HostLengths, found: Sharing, elements: int) -> float:
    in_order = found.query_lens.sum() == lengths.tokens and (np.diff(found.members) > 0).all()
    return (LAUNCHES + EACH_ELEMENT * lengths.tokens * elements) * (1 if in_order else SCATTERED)


def absorbed_saving(shapes: Shapes, lengths: HostLengths, found: Sharing) -> float:
    """Returns the time that `shared_prefix` saves inside `absorb`, which may be negative."""
    if shapes.too_wide(lengths.tokens, lengths.active):
        return -math.inf
    apart = shapes.each_key(lengths.query_lens[found.members].astype(float)) @ found.keys
    together = shapes.each_shared_key(found.query_lens.astype(float)) @ found.keys[found.firsts]
    return float(apart - together) - _overhead(lengths, found, shapes.heads * shapes.latent)


def expanded_saving(
    shapes: Shapes, rule: AbsorbingIsCheaper, lengths: HostLengths, found: Sharing
) -> float:
    """Returns the time that `shared_prefix` saves around `route`, if that expands a prefix."""

    def prefix_cost(new: Floats, length: Floats, keys: Floats) -> Floats:
        expanded = rule.expanded(new, length) - rule.expanded(new, length - keys)
        sending = SENDING * (rule.latent + rule.rope) * (shapes.world > 1)
        absorbed = shapes.each_key(new) * keys
        return np.where(rule(new, length), absorbed, expanded * MULTIPLY_ADD + sending * keys)

    new, length = (x[found.members].astype(float) for x in (lengths.query_lens, lengths.seq_lens))
    tokens, keys = found.query_lens.astype(float), found.keys[found.firsts].astype(float)
    end = tokens + keys + lengths.key_from[found.leaders]
    if (absorbed := rule(tokens, end)).all():
        return -math.inf
    saving = prefix_cost(new, length, found.keys.astype(float)).sum()
    saving -= prefix_cost(tokens, end, keys).sum()
    # Groups that stay absorbed take launches and projections of their own.
    saving -= absorbed.any() * 2 * LAUNCHES + rule.projections(tokens @ absorbed) * MULTIPLY_ADD
    return float(saving) - _overhead(lengths, found, rule.heads * rule.value)


def least_keys_on_device(shapes: Shapes, tokens: int, requests: int, capacity: int) -> int | None:
    """Returns how many keys a `device_batch` must save, or None if it should not even look.

    Looking takes launches even if nothing is shared. So the longest call that the table's width
    allows must take many times as long as those.
    """
    apart = shapes.each_key(np.array(-(-tokens // requests), float)).item()
    elements, width = tokens * shapes.heads * shapes.latent, shapes.latent + shapes.rope
    idle = IDLE_LAUNCHES + EACH_IDLE_ELEMENT * elements
    reading = READING * width / (2 if shapes.quantized else 1)
    longest = requests * capacity * max(apart * shapes.world, reading)
    saved = requests * apart - shapes.each_shared_key(np.array(tokens, float)).item()
    gains_little = shapes.too_wide(tokens, requests) or saved < LEAST_SAVED * requests * apart
    if gains_little or longest < LONGEST_OVER_IDLE * idle:
        return None
    return int((LAUNCHES + EACH_ELEMENT * elements - idle) * (requests - 1) / saved)
