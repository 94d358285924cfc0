"""The values that a mod's integers can take. PyTorch's are 64 bits wide, but most fit in 32."""

from itertools import product

import torch

from funcmla.compiler.mods.graph import Node
from funcmla.core.checks import MAX_LENGTH

Extent = tuple[int, int]  # the least and the greatest
_INPUT: Extent = 0, MAX_LENGTH - 1


def of_dtype(dtype: torch.dtype) -> Extent:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits(extent: Extent, dtype: torch.dtype) -> bool:
    least, greatest = of_dtype(dtype)
    return least <= extent[0] and extent[1] <= greatest


def unwrapped(node: Node, operands: list[Extent | None]) -> Extent:
    """Returns an integer node's extent before it wraps to its dtype.

    A float operand's extent is None.
    """
    if node.op == "input":
        return _INPUT
    if node.op == "constant":
        return node.value, node.value
    known = [extent for extent in operands if extent is not None]
    if node.op == "load" or len(known) < len(operands):
        return of_dtype(node.dtype)
    (low, high), (other_low, other_high) = known[0], known[-1]
    size = max(-low, high)
    match node.op:
        case "cast":
            return low, high
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "mul":
            corners = [a * b for a, b in product(*known)]
            return min(corners), max(corners)
        case "floor_divide":
            return (min(low, 0), max(high, 0)) if other_low > 0 else (-size, size)
        case "remainder":
            return min(other_low + 1, 0), max(other_high - 1, 0)
        case "abs":
            return 0, size
        case "minimum":
            return min(low, other_low), min(high, other_high)
        case "maximum":
            return max(low, other_low), max(high, other_high)
        case "where":
            return min(known[1][0], other_low), max(known[1][1], other_high)
        case "not":
            return ~high, ~low
        case "right_shift":
            return min(low, 0), max(high, 0)
        case "left_shift":
            return -size << 63, size << 63
    assert node.op in ("and", "or", "xor"), node.op
    bound = 1 << max(size, -other_low, other_high).bit_length()
    return -bound if min(low, other_low) < 0 else 0, bound - 1
