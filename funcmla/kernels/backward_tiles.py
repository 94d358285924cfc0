"""The tiles of the portable backward kernel. A program holds `rows`, and walks `keys` at a time."""

from functools import cache

from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import Tile, cheapest_split, padded

# Holding queries, and holding keys. Each shrinks until its sums fit the registers and its rows the
# shared memory.
_NVIDIA = Tile(128, 32, 8, 3), Tile(128, 32, 8, 3)
_OTHER = Tile(64, 32, 4, 1), Tile(64, 16, 4, 1)
_TILES = {
    "sm_90": (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
    "interpreter": (Tile(64, 64, 8, 1), Tile(64, 64, 8, 1)),
}
_FLOAT32 = Tile(32, 16, 8, 1), Tile(32, 16, 8, 1)
# For the absorbed form, whose rows are so wide that each warp takes some of the columns.
_WIDE = Tile(32, 32, 4, 2), Tile(16, 64, 8, 2)
MOST_SUMS = 160 * 32  # that a warp holds


@cache
def backward_tiles(
    target: Target, widths: tuple[int, int, int], itemsize: int, tied: bool, aligned: bool = True
) -> tuple[Tile, Tile] | None:
    """Returns the tiles that hold queries and that hold keys, or None if either cannot fit.

    The keys' content is also their value if they are `tied`.
    """
    content, rope, value = widths
    key = sum(map(padded, (content, rope) if tied else cheapest_split(content, rope)))
    query, whole_key = key + padded(value), key + padded(value) * (not tied)
    first = _TILES.get(target.name, _NVIDIA if target.capability else _OTHER)
    if target.capability and key > 320:
        first = _WIDE
    if target.name != "interpreter" and (itemsize > 2 or not aligned):
        first = _FLOAT32  # under 64 rows, so without wgmma: see `prefill_tile`
    by_query = _fitted(target, first[0], query * itemsize, whole_key * itemsize, key)
    by_key = _fitted(target, first[1], whole_key * itemsize, query * itemsize, whole_key)
    return by_query and by_key and (by_query, by_key)


def _fitted(target: Target, tile: Tile, held: int, walked: int, sums: int) -> Tile | None:
    """`held` and `walked` are the bytes of a row, and `sums` is the width of its gradient."""
    while tile.rows > 16 and tile.rows * sums > MOST_SUMS * tile.warps:
        tile = tile._replace(rows=tile.rows // 2)
    for field, least in (("stages", 2), ("keys", 32), ("rows", 64), ("keys", 16), ("rows", 16)):
        while _shared_bytes(target, tile, held, walked) > target.shared_bytes:
            if (size := getattr(tile, field)) <= least:
                break
            tile = tile._replace(**{field: size - 1 if field == "stages" else size // 2})
    if _shared_bytes(target, tile, held, walked) > target.shared_bytes:
        tile = tile._replace(stages=1)
    if tile.rows == 64 and tile.warps == 8 and target.capability:
        # Four warps take 64 rows, and four more would only repeat their scores.
        tile = tile._replace(warps=4) if 16 * sums <= MOST_SUMS else tile._replace(rows=32)
    return tile if _shared_bytes(target, tile, held, walked) <= target.shared_bytes else None


def _shared_bytes(target: Target, tile: Tile, held: int, walked: int) -> int:
    # NVIDIA's matrix instructions hold one stage in registers, unless they read shared memory.
    reads_shared = 90 <= target.capability < 120 and tile.rows >= 64
    buffers = max(tile.stages - 1, 1) if target.capability and not reads_shared else tile.stages
    # Only Hopper's are sure to take the weights from the registers in which they were made.
    each_pair = (0 if target.capability == 90 else 16) if reads_shared else 8
    return tile.rows * held + (buffers * (walked + 8) + each_pair * tile.rows) * tile.keys
