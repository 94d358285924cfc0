"""Choosing the interpreter for a backend's name."""

import sys
import warnings
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from funcmla.compiler.invariance import in_pytorch
from funcmla.compiler.mods.portability import warn_of_uncompilable
from funcmla.core import checks
from funcmla.core.call import Call, checked_call
from funcmla.core.expression import Expression
from funcmla.core.primitives import ACTIVE, TORCH, Primitives
from funcmla.core.scoring import Scoring, UncompilableModError
from funcmla.core.state import State
from funcmla.core.torch_modes import is_plain_reverse_mode, is_tracked
from funcmla.kernels.targets import INTERPRETER, Target, target_of

if TYPE_CHECKING:
    from funcmla.compiler.shortcut import Shortcut

BACKENDS = ("auto", "torch", "triton", "hopper")


class NoKernelsError(ValueError):
    """A named backend cannot run. Its arguments are the message, and the reason alone."""

    def __str__(self) -> str:
        return str(self.args[0])


class Promises(NamedTuple):
    """`jit`'s options about bits and precision, which hold for all the work inside it."""

    products: str | None = None
    invariant: bool = False

    def added_to(self, outer: "Promises") -> "Promises":
        return Promises(self.products or outer.products, self.invariant or outer.invariant)


NO_PROMISES = Promises()


class Chosen(Primitives):
    """An interpreter that a backend's name led to.

    A user's function may make calls on other tensors than it was given, such as ones that need a
    gradient. So each of its calls keeps the name, and chooses the interpreter again.
    """

    promises = NO_PROMISES

    def using(self, backend: str, *tensors: Any) -> "Chosen":
        return choose(backend, *tensors).keeping(self.promises)

    def keeping(self, promises: Promises) -> "Chosen":
        """Returns the interpreter that keeps these promises too, or raises if none can."""
        return self

    @property
    def for_gradients(self) -> "Chosen":
        """Returns the interpreter of the same backend that autograd can follow."""
        return self

    def shortcut(self, scoring: Scoring, call: Call, q: Any, state: State) -> "Shortcut | None":
        """Returns any quicker way to repeat an `attend_expanded` of `q` that gave this state."""
        return None

    def evaluate(self, f: Expression, *arguments: Any) -> State:
        call = checked_call(*arguments)
        if f.chooses_interpreter:
            return f.evaluate(self, call)
        ops = self.using(self.backend, *call.tensors())
        try:
            f.check(ops, call)
        except UncompilableModError as error:
            # This call did not ask for kernels itself, and no backend was named for it.
            if self.backend != "auto":
                raise
            warnings.warn(f"{f} runs in PyTorch: {error}", RuntimeWarning, stacklevel=3)
            return f.evaluate(self.using("torch", *call.tensors()), call)
        return f.run_checked(ops, call)


class InTorch(Chosen):
    """The plain primitives, with the reason that they were chosen."""

    def __init__(self, backend: str, reason: str) -> None:
        self.backend, self.reason = backend, reason

    def keeping(self, promises: Promises) -> Chosen:
        if promises.invariant:
            raise in_pytorch(self.reason)
        return self


class WithoutGpu(InTorch):
    """What "auto" runs where only the lack of a GPU keeps it from kernels."""

    def check(self, scoring: Scoring, call: Call) -> None:
        super().check(scoring, call)
        warn_of_uncompilable(scoring, call.device)

    @property
    def for_gradients(self) -> Chosen:
        return InTorch(self.backend, self.reason)  # a GPU would then refuse no mod


def check_backend(backend: str) -> str:
    checks.choice("backend", backend, BACKENDS)
    return backend


def check_products(products: str | None) -> str | None:
    if products not in (None, "float8"):
        raise ValueError(f'products must be "float8" or None, got {products!r}')
    return products


def within(outer: Primitives, backend: str, *tensors: Any) -> Chosen:
    """Returns the interpreter for work inside `outer`, whose backend stands in for "auto"."""
    backend = outer.backend if backend == "auto" else backend
    return (outer.using if isinstance(outer, Chosen) else choose)(backend, *tensors)


def inherit(backend: str, *tensors: Any) -> Primitives:
    """Returns the interpreter for a public function, which a user's under `jit` may be calling."""
    outer = TORCH if torch.compiler.is_compiling() else ACTIVE.get()
    return within(outer, check_backend(backend), *tensors)


def choose(
    backend: str,
    lead: Tensor,
    *others: object,
    device: torch.device | None = None,
    absent: Target | None = None,
) -> Chosen:
    """Returns the interpreter for these tensors, the first of which sets the dtype and device.

    For meta tensors, `device` is where the real ones are, or `absent` is a GPU to plan for.
    """
    if backend == "torch":
        return InTorch(backend, "it was asked for")
    if (tracked := is_tracked(lead, *others)) and not is_plain_reverse_mode():
        return _without_kernels(backend, "torch.func or forward-mode differentiation is active")
    if lead.dtype == torch.float64:
        return _without_kernels(backend, "the kernels do not take float64")
    if absent is None:
        ops = _for_device(backend, device or lead.device)
    else:
        ops = _kernels(backend, absent, lead.device)
    return ops.for_gradients if tracked else ops


def _without_kernels(backend: str, reason: str) -> Chosen:
    if backend != "auto":
        raise NoKernelsError(
            f'backend="{backend}" cannot run: {reason}; use backend="torch"', reason
        )
    return InTorch(backend, reason)


def triton_obstacle() -> str | None:
    """Returns why Triton cannot be used, if so. It comes with PyTorch, so pip has not checked it.

    This asks the module, because each vendor's distribution has a name of its own.
    """
    try:
        # An uninstalled Triton can leave a folder that imports, but has no version.
        from triton import __version__ as version
    except ImportError:
        problem = "Triton is not installed"
    else:
        if tuple(map(int, version.split(".")[:2])) >= (3, 6):
            return None
        problem = f"Triton {version} is older than 3.6"
    source = "PyTorch for ROCm brings its own" if torch.version.hip else "pip install 'triton>=3.6'"
    return f"{problem} ({source})"


@cache
def _for_device(backend: str, device: torch.device) -> Chosen:
    if device.type != "cuda" and backend == "auto":
        return WithoutGpu(backend, f"the tensors are on {device}")
    if reason := triton_obstacle():
        # Triton exists only for Linux, so elsewhere there is nothing to remedy.
        if backend == "auto" and sys.platform == "linux":
            warnings.warn(f"attention runs in PyTorch: {reason}", RuntimeWarning, stacklevel=2)
        return _without_kernels(backend, reason)
    import triton

    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        if backend == "auto":
            return InTorch(backend, "Triton is set to interpret")
        return _kernels(backend, INTERPRETER, device)
    if device.type != "cuda":
        hint = " (TRITON_INTERPRET=1 allows the CPU)" if backend == "triton" else ""
        return _without_kernels(backend, f"the tensors are on {device}, not a GPU{hint}")
    ops = _kernels(backend, target_of(device), device)
    return _if_triton_builds(ops, device) if backend == "auto" and type(ops) is not InTorch else ops


def _if_triton_builds(kernels: Chosen, device: torch.device) -> Chosen:
    from funcmla.compiler.fallback import warn_once
    from funcmla.kernels.runtime.launch import CompileError
    from funcmla.kernels.runtime.probe import build_a_kernel

    try:
        build_a_kernel(device)
    except CompileError as error:
        reason = f"Triton cannot build kernels for {target_of(device).name} here ({error.cause})"
        warn_once(error.cause, f"funcmla runs in PyTorch, which is slower, because {reason}")
        return InTorch("auto", reason)
    return kernels


def _kernels(backend: str, target: Target, device: torch.device) -> Chosen:
    if reason := triton_obstacle():
        return _without_kernels(backend, reason)
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.kernels.runtime.launch import run

    if 0 < target.capability < 80:
        return _without_kernels(backend, f"the kernels need sm_80 or later, not {target.name}")
    if backend == "hopper" and target.name != "sm_90":
        raise ValueError(f'backend="hopper" needs an sm_90 GPU, not {target.name}; use "auto"')
    gpu = None if target is INTERPRETER else device.index
    launch = partial(run, device=device, retry=backend != "auto")
    return KernelPrimitives(backend, target, launch, gpu=gpu)
