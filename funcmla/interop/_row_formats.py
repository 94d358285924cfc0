"""FlashMLA's packed rows: which of them the drop-ins read, and DeepSeek-V4's in PyTorch."""

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.interop._arguments import UnsupportedOptionError

BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
VALUE_DIM, V4_BYTES = 512, 584
# By FlashMLA's names: a row's bytes, and the width of its keys.
_READ = {"V32": (656, 576), "V32_NO_ROPE": (528, 512), "V4": (V4_BYTES, 512)}
# What a width means when no format is named. V4.1's row is as wide as V3.2's without a rope.
_USUAL = {656: "V32", V4_BYTES: "V4", 528: "V41", 288: "V41_FP4"}
# A V4 row has 448 columns of e4m3 in blocks of 64, then 64 of bfloat16.
_CODES, _BLOCK, _VALUES = 448, 64, 576


def check_packed_rows(
    name: str, pages: Tensor, kv_format: str | None, width: int, value: int
) -> None:
    """Raises unless `[pages, page_size, 1, bytes]` holds keys of this width in a known format."""
    size = pages.shape[3]
    named = _USUAL.get(size) if kv_format is None else checks.instance("kv_format", kv_format, str)
    if named not in _READ:
        found = f"rows of {size} bytes" + (f" in the format {named!r}" if named else "")
        raise UnsupportedOptionError(
            f"{name} has {found}, which are not supported; use rows of 656 or 584 bytes, or of 528 "
            'with kv_format="V32_NO_ROPE"'
        )
    if (size, width, value) != (*_READ[named], VALUE_DIM):
        raise ValueError(
            f"{name} has rows of {size} bytes, q is {width} wide and head_dim_v is {value}; the "
            f"format {named!r} needs {_READ[named][0]}, {_READ[named][1]} and {VALUE_DIM}"
        )
    if size == V4_BYTES and not pages[:1].is_contiguous():
        raise ValueError(
            f"{name} has strides {pages.stride()}, but each page of the format 'V4' must be "
            "contiguous"
        )


def unpack_v4(pages: Tensor, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the listed rows as pages of one row, and the lists of their new slots.

    A page holds all its rows' values, and then 8 bytes for each row: 7 exponents and a spare.
    """
    count, size, _ = pages.shape
    if not (count and size and slots.numel()):
        return pages.new_empty((0, 1, VALUE_DIM), dtype=dtype), slots
    listed = (slots >= 0) & (slots < count * size)
    slot = slots.where(listed, 0).flatten()
    values, exponents = (
        part.unflatten(1, (size, -1))[slot // size, slot % size]
        for part in pages.flatten(1).tensor_split([size * _VALUES], 1)
    )
    blocks = values[:, :_CODES].view(torch.float8_e4m3fn).float().unflatten(1, (-1, _BLOCK))
    blocks *= exponents[:, : _CODES // _BLOCK, None].view(torch.float8_e8m0fnu).float()
    parts = blocks.flatten(1), values[:, _CODES:].view(torch.bfloat16)
    rows = torch.cat([part.to(dtype) for part in parts], 1)
    places = torch.arange(len(rows), dtype=torch.int32, device=slots.device).view(slots.shape)
    return rows[:, None], places.where(listed, -1)
