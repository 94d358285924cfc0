"""PyTorch's modes that bear on a call: autograd, `torch.func`, autocast and the compiler.

Every use of PyTorch's private `torch._C` is here.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

T = TypeVar("T")


def is_tracked(*values: object) -> bool:
    """True under autograd, forward-mode differentiation, or a `torch.func` transform."""
    if is_in_torch_func():
        return True
    if torch.compiler.is_compiling():
        wanted = (isinstance(value, Tensor) and value.requires_grad for value in values)
        return forward_ad._current_level >= 0 or (torch.is_grad_enabled() and any(wanted))
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and isinstance(value, Tensor) and value.requires_grad:
                return True
    if forward_ad._current_level >= 0:
        for value in values:
            if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
                return True
    return False


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_plain_reverse_mode() -> bool:
    """Returns whether autograd records, with no `torch.func` transform and no forward mode."""
    return torch.is_grad_enabled() and not (is_in_torch_func() or is_in_forward_mode())


def is_last_backward(*cotangents: Tensor) -> bool:
    """Returns whether nothing differentiates or maps this `backward`, so it may sum in place."""
    if torch.is_grad_enabled() or is_in_torch_func() or is_in_forward_mode():
        return False
    return not any(map(torch._C._functorch.is_legacy_batchedtensor, cotangents))


@contextmanager
def with_autograd() -> Iterator[None]:
    """Records gradients inside an operator, whose caller may have dispatched it below autograd."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        yield


def outliving_the_call() -> AbstractContextManager[None]:
    """Tensors made here are tied to neither inference mode nor a `torch.func` transform."""
    if is_in_torch_func():
        return _untied()
    return torch._C._InferenceMode(False) if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def _untied() -> Iterator[None]:
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        yield


def untracked(indices: Tensor) -> Tensor:
    """Integers without the wrappers that `torch.func.grad` and `jvp` put on every tensor."""
    while torch._C._functorch.is_gradtrackingtensor(indices):
        indices = torch._C._functorch.get_unwrapped(indices)
    return indices


def is_vmapped(indices: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(untracked(indices))


is_autocasting = torch._C._is_any_autocast_enabled
is_in_torch_func = torch._C._are_functorch_transforms_active
# A GPU's current stream, many times faster than by `torch.cuda`. Builds without CUDA lack it.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)


def is_intercepted() -> bool:
    """Returns whether `torch.func`, forward-mode AD or a dispatch mode sees each operation."""
    return bool(
        is_in_torch_func() or forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack()
    )


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Autocast would round scores and sums to 16 bits, whatever the arguments' dtype."""
    # PyTorch 2.11's compiler cannot trace the second question.
    if is_autocasting() and (
        torch.compiler.is_compiling() or torch.amp.is_autocast_available(device.type)
    ):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@_disable_dynamo
def outside_the_graph(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Under `torch.compile`, breaks the graph: for gradients, and for work on host lengths."""
    return function(*arguments, **options)


def refuse_gradient(message: str, *values: Tensor) -> None:
    """Raises `ValueError` if a value is being differentiated, in either mode. `vmap` passes."""
    if is_tracked(*values):
        outside_the_graph(_Tripwire.apply, message, torch.is_grad_enabled(), *values)


class _Tripwire(torch.autograd.Function):
    """`requires_grad` tells only of the innermost transform, but each one in turn meets this."""

    @staticmethod
    def forward(message: str, recording: bool, *values: Tensor) -> Tensor:
        return values[0].new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, recording, *_ = inputs
        if recording and any(ctx.needs_input_grad):
            raise ValueError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ValueError(ctx.message)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, None]:
        return _Tripwire.apply(*inputs), None  # type: ignore[no-untyped-call]
