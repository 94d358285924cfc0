"""Every head's keys and values from the latents, in one matrix product."""

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.core.weights import Weights

# From so many keys × heads, cuBLAS is mostly 2 to 4% faster with a product for each head.
BATCHED_FROM = 2**19


def expanded(
    latent: Float[Tensor, "keys latent"], weights: Weights
) -> Float[Tensor, "keys heads*(nope+value)"]:
    matrix, keys, heads = _joined(weights), latent.shape[0], weights.uk.shape[0]
    if keys * heads < BATCHED_FROM:
        return torch.mm(latent, matrix)
    each = matrix.unflatten(1, (heads, -1)).transpose(0, 1)
    both = latent.new_empty(keys, heads, each.shape[2])
    torch.bmm(latent.expand(heads, -1, -1), each, out=both.transpose(0, 1))
    return both.flatten(1)


def content_and_value(both: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """Returns the two parts of what `expanded` gives, as views."""
    (heads, nope, _), value = weights.uk.shape, weights.uv.shape[1]
    content, values = both.unflatten(1, (heads, -1)).split_with_sizes((nope, value), -1)
    return content, values


def _joined(weights: Weights) -> Float[Tensor, "latent heads*(nope+value)"]:
    """Returns `uk` and `uv` like `kv_b_proj` transposed: a view, if they came from one."""
    uk, uv = weights.uk, weights.uv
    (heads, nope, latent), (head, row, column) = uk.shape, uk.stride()
    rows = nope + uv.shape[1]
    adjacent = (
        uk.untyped_storage() is uv.untyped_storage()
        and uv.stride() == (head, row, column)
        and uv.storage_offset() == uk.storage_offset() + nope * row
        and (head == rows * row or heads == 1)
    )
    if adjacent:
        return uk.as_strided((latent, heads * rows), (column, row))
    return torch.cat([uk, uv], 1).flatten(0, 1).T
