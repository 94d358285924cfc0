"""Another NVIDIA generation's kernels on a Hopper card, as a stand-in for that generation's cards.

Triton lowers every kernel for that generation, and assembles it for the card that is present. The
clocks, the matrix units and the memory remain Hopper's, so a time is a guide and no more.
"""

import os
from typing import Any

import torch

from funcmla.kernels import targets

TARGETS = ("sm_80", "sm_89", "sm_120")
PEERS = ("vLLM Triton", "FA2")  # the others would use instructions or memory that those cards lack
RESERVED = 1024  # bytes of a core's shared memory that CUDA takes for each program


def stand_in_for(name: str) -> str:
    """Returns a label for the results. It lasts for the process, and must come first."""
    on_nvidia = torch.cuda.is_available() and not torch.version.hip
    if not on_nvidia or torch.cuda.get_device_capability() != (9, 0):
        raise ValueError("--stand-in needs an sm_90 GPU")
    from triton.compiler import CompiledKernel, make_backend

    os.environ["TRITON_OVERRIDE_ARCH"] = name.replace("_", "")
    load = CompiledKernel._init_handles

    def load_with_padding(kernel: Any) -> None:
        if kernel.module is None:
            metadata = kernel.metadata._replace(shared=padded_shared(kernel.metadata.shared, name))
            kernel.metadata = metadata
            kernel.packed_metadata = make_backend(metadata.target).pack_metadata(metadata)
        load(kernel)

    CompiledKernel._init_handles = load_with_padding
    return f"A stand-in for {name}, and not such a card:"


def padded_shared(needed: int, name: str) -> int:
    """Returns the shared memory with which no more programs fit a core here than would there."""
    here, there = (targets.TARGETS[x].shared_bytes + RESERVED for x in ("sm_90", name))
    if not (programs := there // (needed + RESERVED)):
        raise torch.OutOfMemoryError(f"{name} lacks {needed:,} bytes of shared memory")
    return max(needed, here // (programs + 1) + 1 - RESERVED)
