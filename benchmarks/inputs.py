"""Random inputs on the GPU: DeepSeek's widths in bfloat16, over shuffled pages."""

from collections.abc import Sequence

import torch
from torch import Tensor


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def ints(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


def paged(lengths: Sequence[int], page_size: int) -> tuple[Tensor, Tensor]:
    """The pages and their table."""
    needed = [-(-n // page_size) for n in lengths]
    order = torch.randperm(sum(needed), device="cuda").int().split(needed)
    return normal(sum(needed), page_size, 576), torch.nn.utils.rnn.pad_sequence(order, True)


def sequence(pages: Tensor, entries: Tensor, length: int) -> Tensor:
    """One request's rows in order, as float64."""
    used = entries[: -(-length // pages.shape[1])]
    return pages.view(torch.uint8)[used].view(pages.dtype).flatten(0, 1)[:length].double()
