"""Tile shapes and launch options. Nothing is tuned at run time.

A tile depends on the target and the widths, and in decode on a request's heads × new tokens.
All those that a head count can take are compiled together, so that serving never recompiles.
"""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from funcmla.kernels.arguments import NodeShape
from funcmla.kernels.targets import Target


class Tile(NamedTuple):
    rows: int  # query rows; in decode, a row is one head of one token
    keys: int
    warps: int
    stages: int
    per_core: int = 1  # decode programs that share a core
    streamed: int = 0  # if not 0, decode holds only this many latent columns, and streams the rest
    block: int = 512  # columns that decode loads and multiplies at once
    pinned: int = 0  # blocks of decode's queries that stay in registers, to spare shared memory
    branches: int = 0  # `if`s around decode's products; see `attend_tile`
    by_warp: bool = False  # whether each warp of decode takes its own columns of the keys
    registers: int = 0  # if not 0, the most that a thread on NVIDIA may take

    def options(self, target: Target) -> dict[str, Any]:
        options: dict[str, Any] = {"num_warps": self.warps, "num_stages": self.stages}
        if self.registers and target.capability:
            options["maxnreg"] = self.registers
        if target.name.startswith("gfx9"):
            # The default 32 × 32 instruction would leave most of a 16-row tile's lanes idle.
            options["matrix_instr_nonkdim"] = 16
            if self.by_warp:
                options["waves_per_eu"] = 2
        elif target.name == "gfx1100" and self.rows >= 64:
            options["schedule_hint"] = "attention"  # or Triton 3.6 spills prefill's queries
        return options


class IndexTile(NamedTuple):
    keys: int
    columns: int  # of one product: a column is one head of one token
    steps: int  # products that share a tile of keys
    warps: int
    stages: int
    per_core: int = 2  # programs

    def options(self, target: Target) -> dict[str, Any]:
        return Tile(self.columns, self.keys, self.warps, self.stages).options(target)


class Tiles(NamedTuple):
    """For 16-bit queries, up to DeepSeek's widths. Decode takes the first that holds the rows."""

    decode: tuple[Tile, ...]
    float8: tuple[Tile, ...]  # decode over float8 that is read in pairs
    other: tuple[Tile, ...]  # decode over packed rows; unaligned ones take the first
    prefill: Tile


def _for_any_rows(decode: Tile, prefill: Tile) -> Tiles:
    return Tiles((decode,), (decode,), (decode,), prefill)


_BY_WARP = tuple(Tile(rows, 16, 4, 2, per_core=2, by_warp=True) for rows in (16, 32))
_CDNA = Tiles(_BY_WARP, _BY_WARP, _BY_WARP[:1], prefill=Tile(128, 32, 4, 2))
_SMALL_NVIDIA = Tiles(
    decode=(Tile(16, 64, 8, 2, block=128, branches=1), Tile(32, 32, 8, 3, block=128, pinned=3)),
    float8=(Tile(16, 64, 4, 3), Tile(32, 64, 8, 2, block=256)),
    other=(Tile(16, 32, 8, 3),),
    prefill=Tile(128, 64, 8, 2),
)
_LARGE_NVIDIA = Tiles(
    decode=(Tile(16, 32, 4, 3, per_core=2, block=128), Tile(32, 32, 4, 3, per_core=2, block=128)),
    float8=(Tile(16, 64, 4, 3, per_core=2), Tile(32, 64, 8, 3, block=256)),
    other=_SMALL_NVIDIA.other,
    prefill=Tile(128, 64, 8, 3),
)
_WIDE = Tile(64, 64, 8, 2, branches=2)
# NVIDIA's were timed on sm_90, natively or lowered for sm_80 and sm_89. AMD's were chosen by
# their counts of registers and instructions.
TILES = {
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
    "gfx950": _CDNA._replace(
        decode=(_BY_WARP[0]._replace(keys=32), _BY_WARP[1]),
        # With two stages, Triton 3.9 copies pairs to shared memory four bytes at a time.
        float8=(_BY_WARP[0]._replace(keys=32, stages=1), _BY_WARP[1]._replace(stages=1)),
        prefill=Tile(128, 64, 4, 2),
    ),
    "gfx1100": _for_any_rows(Tile(16, 16, 8, 1, 2, by_warp=True), prefill=Tile(64, 16, 4, 1)),
    "sm_80": Tiles(
        decode=(*_SMALL_NVIDIA.decode, Tile(64, 64, 8, 2, block=128)),
        float8=(*_SMALL_NVIDIA.float8, Tile(64, 64, 8, 3, block=256)),
        other=(Tile(16, 16, 8, 3),),
        prefill=Tile(128, 64, 8, 3, registers=232),  # given all 255, ptxas spills
    ),
    "sm_86": _SMALL_NVIDIA,
    "sm_89": _SMALL_NVIDIA,
    "sm_90": _LARGE_NVIDIA._replace(
        decode=(_LARGE_NVIDIA.decode[0], _WIDE._replace(block=256)),
        float8=(*_LARGE_NVIDIA.float8, _WIDE),
        other=(Tile(16, 32, 4, 3, per_core=2), _WIDE),
    ),
    "sm_100": _LARGE_NVIDIA,
    "sm_120": _SMALL_NVIDIA,
    "interpreter": _for_any_rows(Tile(32, 64, 4, 1), prefill=Tile(64, 64, 4, 1)),
}
# An unknown GPU starts from these, and they shrink until they fit its shared memory.
UNKNOWN = _for_any_rows(Tile(16, 32, 4, 2), prefill=Tile(64, 32, 4, 2))
# Exact float32 products do not use NVIDIA's matrix units, and need both operands in registers.
_STREAMED = Tile(16, 32, 4, 1, per_core=2, streamed=128)
FLOAT32 = _for_any_rows(_STREAMED, prefill=Tile(32, 16, 4, 1))
# The Hopper kernel for float8. Fewer rows leave shared memory for more stages.
HOPPER_FLOAT8 = (
    Tile(16, 64, 4, 5),
    Tile(32, 64, 4, 4),
    Tile(64, 64, 4, 3),
)
# Up to this many keys for each core, the largest of those takes longer to start than it saves.
BRIEF_FLOAT8 = 1280
HOPPER_PACKED = Tile(16, 64, 4, 2, per_core=2)
INDEX = IndexTile(64, 128, 2, 4, 6)
LOOKED_UP = 1024  # entries of a selection that the portable kernel turns into slots at once
MOST_MASK_BYTES = 2**28  # of prefill's mask, when it is evaluated ahead as bits
# Invariant decode cuts a program's share into at most so many units. More even out the shares, but
# each may need a slot and a merge.
SHARE_UNITS = 8
# Its segments' keys, for heads that fit one block of rows and for more. Each segment costs a merge,
# but it is also the least work that a core can take, and more heads have more blocks to share out.
SEGMENT, LONG_SEGMENT = 512, 1024


def _decode_tiles() -> list[Tile]:
    tables = (*TILES.values(), UNKNOWN, FLOAT32)
    tiles = [tile for table in tables for tile in table.decode + table.float8 + table.other]
    return [*tiles, *HOPPER_FLOAT8, HOPPER_PACKED]


def decode_workspace(cores: int, latent: int) -> int:
    """Returns the most bytes that any decode kernel takes for its programs' partial states."""
    return 4 * cores * max(x.per_core * partial_floats(x.rows, latent) for x in _decode_tiles())


def segment_keys(target: Target, heads: int) -> int:
    if target.name == "interpreter":
        return 128  # so that short requests make trees
    return SEGMENT if heads <= 64 else LONG_SEGMENT


def stack_depth(keys: int, segment: int) -> int:
    """Returns the most nodes that wait for their right neighbours, among so many adjacent keys."""
    return (keys // segment + 1).bit_length() + 1


def node_slots(parts: int, depth: int) -> int:
    """Returns the slots of one lane: each share's stack, and the units of split items."""
    return parts * (depth + SHARE_UNITS + 2) + 2


def tree_workspace(cores: int, latent: int, keys: int) -> int:
    """Returns what `decode_workspace` does, for invariant decode of so many keys in all."""
    slots = cores * node_slots(1, stack_depth(keys, SEGMENT))
    rows = max(tile.per_core * tile.rows for tile in _decode_tiles())
    shape = NodeShape(rows, 0, latent, _STREAMED.streamed)
    return 4 * slots * (rows * shape.stride + shape.scalars)


def selection_workspace(cores: int, latent: int) -> int:
    """Returns the most bytes that the portable kernel takes for its programs' slots and keys."""
    return 2 * cores * -(-latent // _STREAMED.streamed) * 2 * LOOKED_UP * 8


def partial_floats(rows: int, latent: int) -> int:
    """Returns the size of a decode program's two slots: a record, LSEs, scales and sums each."""
    return 2 * (16 + 3 * rows + rows * latent)


def padded(width: int) -> int:
    """Returns a width rounded up to a power of two that the matrix units accept. 0 stays 0."""
    return max(16, 1 << (width - 1).bit_length()) if width else 0


@cache
def cheapest_split(content: int, rope: int) -> tuple[int, int]:
    """Returns the content and rope widths in which a kernel should hold the keys.

    Keys given whole are held as two powers of two, if that is narrower: 192 as 128 + 64.
    """
    first = padded(content) // 2
    if rope or first + padded(content - first) >= padded(content):
        return content, rope
    return first, content - first


def aligned(*tensors: Tensor) -> bool:
    """Returns whether the compiler will know that it can load these rows 16 bytes at a time."""
    for tensor in tensors:
        *outer, column = tensor.stride()
        if tensor.shape[-1] and (
            column != 1 or any(n % 16 for n in (*outer, tensor.shape[-1], tensor.data_ptr()))
        ):
            return False
    return True


def _table(target: Target, itemsize: int) -> Tiles:
    if itemsize > 2 and target.name != "interpreter":
        return FLOAT32
    return TILES.get(target.name, UNKNOWN)


def _smaller(tile: Tile) -> Tile | None:
    for field, least in (("stages", 2), ("keys", 32), ("rows", 64), ("keys", 16), ("rows", 16)):
        if (size := getattr(tile, field)) > least:
            return tile._replace(**{field: size - 1 if field == "stages" else size // 2})
    return tile._replace(stages=1) if tile.stages > 1 else None


def _holding(rows: int, choices: tuple[Tile, ...]) -> Tile:
    return next((tile for tile in choices if tile.rows >= rows), choices[-1])


def float8_tiles(heads: int, rows: int, core_keys: int) -> tuple[Tile, list[Tile]]:
    """Returns Hopper's tile for requests of so many rows, and those that other lengths may take.

    `core_keys` is the batch's keys ÷ the cores.
    """
    largest, smaller = HOPPER_FLOAT8[-1], HOPPER_FLOAT8[:-1]
    is_brief = core_keys * -(-rows // largest.rows) <= BRIEF_FLOAT8
    chosen, least = _holding(rows, smaller if is_brief else HOPPER_FLOAT8), _holding(heads, smaller)
    return chosen, [tile for tile in HOPPER_FLOAT8 if tile != chosen and tile.rows >= least.rows]


def _packed_row_bytes(latent: int, rope: int, block: int) -> int:
    """Returns what a row of these padded widths takes while it waits to be widened."""
    # Blocks that do not divide the padded width have their scale loaded for every column.
    return latent + 2 * rope + 4 * (latent // block if latent % block == 0 else latent)


@cache
def decode_tile(
    target: Target, rows: int, latent: int, rope: int, itemsize: int, stored: str, scaled: int = 0
) -> Tile:
    """`stored` names the cache's field of `Tiles`. `scaled` is packed rows' block size, or 0."""
    table, width = _table(target, itemsize), padded(latent) + padded(rope)
    first = _holding(rows, getattr(table, stored))
    if first.streamed or (table is not UNKNOWN and latent <= 512 and rope <= 64 and not scaled):
        return first._replace(streamed=min(first.streamed, padded(latent)))
    tile: Tile | None = first._replace(pinned=0)
    while tile is not None and padded(latent) <= 512:
        buffers = 1 if scaled else max(tile.stages, 2)
        held = ((tile.rows + buffers * tile.keys) * width + tile.rows * tile.keys) * itemsize
        if scaled:
            waiting = max(tile.stages - 1, 1) * tile.keys
            held += waiting * _packed_row_bytes(padded(latent), padded(rope), scaled)
        if held <= target.shared_bytes:
            return tile
        tile = _smaller(tile)
    return Tile(16, first.keys, 4, 1, first.per_core, streamed=min(256, padded(latent)))


@cache
def prefill_tile(
    target: Target, key_width: int, value: int, itemsize: int, rows_aligned: bool
) -> Tile | None:
    """Returns a tile for these padded widths, or None if the smallest overflows shared memory."""
    table = _table(target, itemsize)
    tile: Tile | None = table.prefill
    if not rows_aligned and target.capability >= 90:
        # Unaligned tiles are not pipelined, so keys and values share an address in shared memory.
        # ptxas 12.8 miscompiles wgmma operands that do, and tiles under 64 rows do not use wgmma.
        tile = Tile(32, min(table.prefill.keys, 32), 4, min(table.prefill.stages, 2))
    if table is not UNKNOWN and key_width <= 192 and value <= 128:
        return tile
    while tile is not None:
        held = tile.rows * (key_width + tile.keys) + tile.stages * tile.keys * (key_width + value)
        if held * itemsize <= target.shared_bytes and tile.rows * value <= 4096 * tile.warps:
            break
        tile = _smaller(tile)
    return tile


def projection_tile(target: Target, itemsize: int) -> Tile:
    """`keys` are the inner columns of a step."""
    if itemsize > 2:
        return Tile(32, 32, 4, 2, block=32)
    return Tile(128, 64, 8, 3, block=128) if target.capability else Tile(64, 64, 4, 2, block=64)


@cache
def index_tile(target: Target, heads: int, width: int, itemsize: int) -> IndexTile | None:
    """Returns a tile for these padded sizes, or None if the smallest overflows shared memory."""
    if target.name == "interpreter":
        return IndexTile(128, max(64, heads), 2, 4, 1)
    if itemsize == 4:
        choices = [IndexTile(16, 16, 1, 4, 1)]
    elif target.name == "sm_90":
        choices = [INDEX._replace(stages=INDEX.stages // itemsize), IndexTile(64, 64, 1, 4, 2)]
    else:
        choices = [IndexTile(64, 128, 1, 4, 2), IndexTile(32, 64, 1, 4, 2)]
    for tile in choices:
        tile = tile._replace(columns=max(tile.columns, heads))
        held = (tile.columns * tile.steps + (tile.stages + 1) * tile.keys) * width * itemsize
        if held <= target.shared_bytes and tile.columns <= 256:
            return tile
    return None
