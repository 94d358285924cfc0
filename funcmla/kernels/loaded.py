"""Starting a compiled kernel in less host time than Triton's public launch takes.

This is the only module that relies on how Triton's launcher is built. With a release or a launcher
that is not as expected, or while a profiler listens, it makes the public launch.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton import knobs

KNOWN_RELEASE = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
# For each parameter of a kernel: room for every layer of several models.
MAX_ENCODED = 1024


class Encoder:
    """Expands one parameter's TMA descriptors into what the driver takes, once for each.

    An encoding depends on the address, shape and strides, never on the memory. So it holds no
    tensor, and stays right when another tensor takes that address.
    """

    def __init__(self, encode: Callable[[Any], list[Any]]) -> None:
        self.encode = encode
        self.known: dict[tuple[Any, ...], list[Any]] = {}

    def __call__(self, descriptor: Any) -> list[Any]:
        key = descriptor.base.data_ptr(), descriptor.padding, *descriptor.shape, *descriptor.strides
        if (found := self.known.get(key)) is None:
            if len(self.known) >= MAX_ENCODED:
                self.known.clear()
            found = self.known[key] = self.encode(descriptor)
        return found


class Loaded:
    """A kernel on the current device. `example` is like the values that it will be given."""

    def __init__(self, compiled: Any, example: Sequence[Any]) -> None:
        compiled[1, 1, 1]  # loads it, and raises if it does not fit
        self.compiled = compiled
        self.current_stream = triton.runtime.driver.active.get_current_stream
        self.launcher: Any = None
        self.encoders: list[tuple[int, Encoder]] = []
        if KNOWN_RELEASE:
            self.launcher, self.encoders = _without_encoding(compiled, example)

    def start(self, x: int, y: int, device: int, values: list[Any]) -> None:
        """Launches a grid on the current stream of `device`, which is current. Uses `values` up."""
        compiled, hooks = self.compiled, knobs.runtime
        before, after = hooks.launch_enter_hook, hooks.launch_exit_hook
        # A hook is added to one of Triton's chains of them, or takes the chain's place.
        hooked = getattr(before, "calls", before) or getattr(after, "calls", after)
        if hooked or self.launcher is None:
            compiled[x, y, 1](*values)
            return
        for at, encoder in self.encoders:
            values[at : at + 1] = encoder(values[at])
        function, metadata = compiled.function, compiled.packed_metadata
        self.launcher(
            x, y, 1, self.current_stream(device), function, metadata, None, None, None, *values
        )


def _without_encoding(
    compiled: Any, example: Sequence[Any]
) -> tuple[Any, list[tuple[int, Encoder]]]:
    """A launcher, and the encoders whose work it leaves to its caller, the last parameter's first.

    Triton wraps the driver's launch in a function that encodes every descriptor at every call.
    """
    launcher = compiled.run
    places = [at for at, value in enumerate(example) if hasattr(value, "block_shape")]
    formats = getattr(compiled.metadata, "tensordesc_meta", None) or []
    if not places or len(places) != len(formats) or compiled.metadata.target.backend != "cuda":
        return launcher, []
    try:
        from triton.backends.nvidia.driver import make_tensordesc_arg as encode

        unwrapped = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
        # Later releases add a parameter that they do not read.
        unread = {("arg", "metadata"): (), ("arg", "metadata", "_"): (None,)}[
            tuple(inspect.signature(encode).parameters)
        ]
    except (ImportError, AttributeError, TypeError, KeyError):
        return launcher, []
    if not inspect.isbuiltin(unwrapped):
        return launcher, []

    def encoder(form: Any) -> Encoder:
        return Encoder(lambda descriptor: encode(descriptor, form, *unread))

    launcher = copy.copy(launcher)
    launcher.launch = unwrapped
    return launcher, [*zip(places, map(encoder, formats), strict=True)][::-1]
