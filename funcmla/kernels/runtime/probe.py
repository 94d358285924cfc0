"""Finding out whether Triton can build anything at all for a GPU."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl

from funcmla.kernels.runtime.launch import Launch, load


@triton.jit
def increment(numbers):
    each = numbers + tl.arange(0, 128)
    tl.store(each, tl.load(each) + 1)


def build_a_kernel(device: torch.device) -> None:
    """Raises `CompileError` if, for example, Triton rejects the GPU or finds no C compiler."""
    arguments = {"numbers": torch.empty(0, dtype=torch.float32, device="meta")}
    with torch.cuda.device(device), _quiet_on_failure():
        load(Launch(increment, (1, 1), arguments, {"num_warps": 4, "num_stages": 1}))


@contextmanager
def _quiet_on_failure() -> Iterator[None]:
    """Holds back standard error, where a failing compiler pass prints its whole module."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
        held.seek(0)
        original.write(held.read())
