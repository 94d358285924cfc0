"""Compiling kernels for a GPU that is not present. No driver is needed."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from funcmla.kernels.runtime.costs import cost_of
from funcmla.kernels.runtime.launch import CompileError, Launch
from funcmla.kernels.targets import Target

Measure = Callable[[str, Any], Any]  # of a kernel's name, and what Triton compiled


def build(launches: Sequence[Launch], target: Target, measure: Measure = cost_of) -> list[Any]:
    """Compiles each launch for `target` and returns the costs. Each must be `without_tensors`."""
    if not triton.knobs.runtime.interpret:
        return [measure(launch.name, _build(launch, target)) for launch in launches]
    # Importing Triton to interpret fixes its own device functions as interpreted ones.
    named = [
        launch._replace(kernel=(launch.kernel.fn.__module__, launch.kernel.fn.__name__))
        for launch in launches
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        (work := Path(folder, "work")).write_bytes(pickle.dumps((named, target, measure)))
        command = [sys.executable, "-m", __name__, str(work)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            raise CompileError(f"Compiling for {target.name} failed:\n{child.stderr[-4000:]}")
        costs: list[Any] = pickle.loads(work.read_bytes())
    return costs


def _build(launch: Launch, target: Target) -> Any:
    kernel, constants, attributes = launch.kernel, {}, {}

    def type_of(value: Any, path: tuple[int, ...], constant: bool) -> Any:
        """Returns an argument's type, specialised as Triton's launcher would specialise it."""
        if constant or value is None or (type(value) is int and value == 1):
            constants[path] = value
            return "constexpr"
        if isinstance(value, tuple):
            parts = (type_of(part, (*path, i), False) for i, part in enumerate(value))
            return tuple.__new__(type(value), parts)
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        if type(number) is int and number % 16 == 0:
            attributes[path] = [["tt.divisibility", 16]]
        return mangle_type(value)

    names = enumerate(kernel.arg_names)
    signature = {name: type_of(launch.arguments[name], (i,), name.isupper()) for i, name in names}
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        Source = triton.compiler.ASTSource  # type: ignore[no-redef,unused-ignore]
    if target.capability:
        gpu = GPUTarget("cuda", target.capability, 32)
    else:
        gpu = GPUTarget("hip", target.name, 64 if target.name.startswith("gfx9") else 32)
    try:
        # A launch refuses an option of another vendor's, where `triton.compile` would ignore it.
        known = vars(triton.compiler.make_backend(gpu).parse_options(dict(launch.options)))
        if foreign := launch.options.keys() - known.keys():
            raise KeyError(f"{target.name} has no launch option {foreign}")
        source = Source(kernel, signature, constants, attributes)
        return triton.compile(source, target=gpu, options=launch.options)
    except Exception as error:
        message = f"Triton {triton.__version__} could not build {launch.name} for {target.name}"
        raise CompileError(message) from error


def _main(work: Path) -> None:
    named, target, measure = pickle.loads(work.read_bytes())
    launches = [
        launch._replace(kernel=getattr(importlib.import_module(launch.kernel[0]), launch.kernel[1]))
        for launch in named
    ]
    work.write_bytes(pickle.dumps(build(launches, target, measure)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
