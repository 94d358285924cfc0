"""Choosing the interpreter for a backend's name."""

import importlib.util
from functools import cache, partial

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.primitives import Primitives
from funcmla.core.torch_modes import is_tracked
from funcmla.kernels.targets import INTERPRETER, Target, target_of

BACKENDS = ("auto", "torch", "triton", "hopper")


class InTorch(Primitives):
    """The plain primitives, with the reason that they were chosen."""

    def __init__(self, backend: str, reason: str) -> None:
        self.backend, self.reason = backend, reason


def check_backend(backend: str) -> str:
    checks.choice("backend", backend, BACKENDS)
    return backend


def choose(backend: str, lead: Tensor, *others: object, absent: Target | None = None) -> Primitives:
    """The interpreter for these tensors, the first of which sets the dtype and device.

    `absent` is a GPU to plan for without running: the tensors may then be anywhere.
    """
    if backend == "torch":
        return InTorch(backend, "it was asked for")
    if is_tracked(lead, *others):
        return _without_kernels(backend, "gradients are required, or torch.func is active")
    if lead.dtype == torch.float64:
        return _without_kernels(backend, "the kernels do not take float64")
    if absent is not None:
        return _kernels(backend, absent, lead.device)
    return _for_device(backend, lead.device)


def _without_kernels(backend: str, reason: str) -> Primitives:
    if backend != "auto":
        raise ValueError(f'backend="{backend}" cannot run: {reason}; use backend="torch"')
    return InTorch(backend, reason)


@cache
def _for_device(backend: str, device: torch.device) -> Primitives:
    if device.type != "cuda" and backend == "auto":
        return InTorch(backend, f"the tensors are on {device}")
    try:
        import triton
    except ImportError:
        return _without_kernels(backend, "Triton is not installed")
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        if backend == "auto":
            return InTorch(backend, "Triton is set to interpret")
        return _kernels(backend, INTERPRETER, device)
    if device.type != "cuda":
        hint = " (TRITON_INTERPRET=1 allows the CPU)" if backend == "triton" else ""
        return _without_kernels(backend, f"the tensors are on {device}, not a GPU{hint}")
    return _kernels(backend, target_of(device), device)


def _kernels(backend: str, target: Target, device: torch.device) -> Primitives:
    if importlib.util.find_spec("triton") is None:
        return _without_kernels(backend, "Triton is not installed")
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.kernels.runtime.launch import run

    if 0 < target.capability < 80:
        return _without_kernels(backend, f"the kernels need sm_80 or later, not {target.name}")
    if backend == "hopper" and target.name != "sm_90":
        raise ValueError(f'backend="hopper" needs an sm_90 GPU, not {target.name}; use "auto"')
    gpu = device.index if target.capability else None
    return KernelPrimitives(backend, target, partial(run, device=device), gpu=gpu)
