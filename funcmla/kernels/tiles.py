"""Tile shapes and launch options. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

from funcmla.kernels.targets import Target


class Tile(NamedTuple):
    rows: int  # query rows; in decode, a row is one head of one token
    keys: int
    warps: int
    stages: int
    per_core: int = 1  # decode programs that share a core
    columns: int = 512  # latent columns that a decode program holds; wider ones are streamed

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class Tiles(NamedTuple):
    """For 16-bit floats at DeepSeek's widths. Decode takes the first tile that holds a request."""

    decode: tuple[Tile, ...]
    prefill: Tile


TILES = {
    # Measured on an H100.
    "sm_90": Tiles(
        decode=(Tile(16, 32, 4, 3, 2), Tile(32, 32, 4, 3, 2), Tile(64, 64, 8, 2)),
        prefill=Tile(128, 64, 8, 3),
    ),
    "interpreter": Tiles(
        decode=(Tile(16, 64, 4, 1), Tile(64, 64, 4, 1)), prefill=Tile(64, 64, 4, 1)
    ),
}
SAFE = Tiles(decode=(Tile(16, 32, 4, 2),), prefill=Tile(64, 32, 4, 2))
# Exact float32 products do not use NVIDIA's matrix units, and need both operands in registers.
FLOAT32 = Tiles(decode=(Tile(16, 32, 4, 1, 2, columns=128),), prefill=Tile(32, 16, 4, 1))


def padded(width: int) -> int:
    """A width as tiles hold it: a power of two that the matrix units accept, or nothing."""
    return max(16, 1 << (width - 1).bit_length()) if width else 0


def _table(target: Target, itemsize: int) -> Tiles:
    if itemsize > 2 and target.name != "interpreter":
        return FLOAT32
    return TILES.get(target.name, SAFE)


def _smaller(tile: Tile) -> Tile | None:
    for field, least in (("stages", 2), ("keys", 32), ("rows", 64), ("keys", 16), ("rows", 16)):
        if (size := getattr(tile, field)) > least:
            return tile._replace(**{field: size - 1 if field == "stages" else size // 2})
    return tile._replace(stages=1) if tile.stages > 1 else None


@cache
def decode_tile(target: Target, rows: int, latent: int, rope: int, itemsize: int) -> Tile:
    choices = _table(target, itemsize).decode
    tile: Tile | None = next((tile for tile in choices if tile.rows >= rows), choices[-1])
    width = (padded(latent) + padded(rope)) * itemsize
    while tile is not None and padded(latent) <= tile.columns and padded(rope) <= 256:
        buffers = tile.stages if tile.rows >= 64 else max(1, tile.stages - 1)
        needed = (tile.rows + tile.keys * buffers) * width + tile.rows * tile.keys * itemsize
        if needed <= target.shared_bytes:
            return tile._replace(columns=0)
        tile = _smaller(tile)
    return Tile(16, choices[0].keys, 4, 1, 2, min(choices[0].columns, 256, padded(latent)))


@cache
def prefill_tile(target: Target, key_width: int, value: int, itemsize: int) -> Tile | None:
    """None if even the smallest tile of these padded widths overflows shared memory."""
    tile: Tile | None = _table(target, itemsize).prefill
    while tile is not None:
        held = tile.rows * (key_width + tile.keys) + tile.stages * tile.keys * (key_width + value)
        if held * itemsize <= target.shared_bytes and tile.rows * value <= 4096 * tile.warps:
            break
        tile = _smaller(tile)
    return tile
