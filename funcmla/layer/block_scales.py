"""Float8 weights with a scale for each block, as DeepSeek-V3 stores them."""

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.state import wide

# What follows a weight's name in the name of its scales.
SUFFIX = "_scale_inv"
_SCALE_DTYPES = (*checks.COMPUTE_DTYPES, torch.float8_e8m0fnu)


def widened(
    name: str, weight: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """Returns stored × scale in `dtype`. The last blocks of each axis may be partial.

    A scale without two axes is one number for the whole matrix.
    """
    if weight.dtype not in checks.FLOAT8_DTYPES:
        raise ValueError(
            f"{name}{SUFFIX} goes with a weight that is quantised to float8_e4m3fn, but {name} has "
            f"dtype {weight.dtype}; if the scales have already been applied, leave them out"
        )
    if scales.dtype not in _SCALE_DTYPES:
        raise ValueError(f"{name}{SUFFIX} has dtype {scales.dtype}; scales must be floating point")
    exact = wide(dtype)
    scales = scales.to(weight.device, exact)
    if scales.ndim < 2 and scales.numel() == 1:
        return (weight.to(exact) * scales).to(dtype)
    grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
    if list(scales.shape) != grid:
        raise ValueError(
            f"{name}{SUFFIX} has shape {list(scales.shape)}, but blocks of {block[0]} × {block[1]} "
            f"in a weight of shape {list(weight.shape)} need {grid}; for blocks of another size, "
            "use a config with the checkpoint's weight_block_size"
        )
    by_column = scales[:, torch.arange(weight.shape[1], device=weight.device) // block[1]]
    # A row of blocks at a time, so that the whole matrix is never held in float32.
    rows = zip(weight.split(block[0]), by_column, strict=True)
    return torch.cat([(stored.to(exact) * scale).to(dtype) for stored, scale in rows])
