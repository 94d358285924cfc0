"""Starting a compiled kernel in less host time than Triton's public launch takes.

This is the only module that relies on how Triton's launcher is built. With a release or a launcher
that is not as expected, or while a profiler listens, it makes the public launch.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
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
        self.known: dict[tuple[int, tuple[Any, ...]], list[Any]] = {}

    def __call__(self, descriptor: Any) -> list[Any]:
        key = descriptor.base.data_ptr(), _layout(descriptor)
        if (found := self.known.get(key)) is None:
            if len(self.known) >= MAX_ENCODED:
                self.known.clear()
            found = self.known[key] = self.encode(descriptor)
        return found

    def following(self, descriptor: Any, at: int, offset: int) -> Callable[[list[Any]], Any]:
        """Returns a function that encodes `descriptor` as if it began at `addresses[at] + offset`.

        The function holds no tensor. It gives only an encoding's first item, as the others do not
        depend on the address.
        """
        known, kind, fields = self.known, type(descriptor), vars(descriptor) | {"base": None}
        layout = _layout(descriptor)

        def encode(addresses: list[Any]) -> Any:
            address = addresses[at] + offset
            if (found := known.get((address, layout))) is None:
                moved = object.__new__(kind)
                vars(moved).update(fields, base=SimpleNamespace(data_ptr=lambda: address))
                found = self(moved)
            return found[0]

        return encode


def _layout(descriptor: Any) -> tuple[Any, ...]:
    return descriptor.padding, *descriptor.shape, *descriptor.strides


def is_hooked() -> bool:
    """Returns whether something, such as a profiler, listens to Triton's launches."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    # A hook is added to one of Triton's chains of them, or takes the chain's place.
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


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

    @property
    def takes_addresses(self) -> bool:
        """Returns whether `launcher` is known to take an integer in the place of a tensor."""
        vendor = self.compiled.metadata.target.backend
        return self.launcher is not None and vendor in ("cuda", "hip")

    def start(self, x: int, y: int, device: int, values: list[Any]) -> None:
        """Launches a grid on the current stream of `device`, which is current. Uses `values` up."""
        if self.launcher is None or is_hooked():
            self.compiled[x, y, 1](*values)
            return
        for at, encoder in self.encoders:
            values[at : at + 1] = encoder(values[at])
        self.launcher(*self.preamble(x, y, self.current_stream(device)), *values)

    def preamble(self, x: int, y: int, stream: Any) -> tuple[Any, ...]:
        """Returns the arguments that `launcher` takes ahead of the kernel's own values.

        Those values follow once `encoders` have expanded them.
        """
        compiled = self.compiled
        return x, y, 1, stream, compiled.function, compiled.packed_metadata, None, None, None


def _without_encoding(
    compiled: Any, example: Sequence[Any]
) -> tuple[Any, list[tuple[int, Encoder]]]:
    """Returns a launcher, and the descriptor encoders whose work it leaves to its caller.

    The last parameter's encoder comes first. Triton's own launcher wraps the driver's launch in a
    function that encodes every descriptor at every call.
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

    def encoded(form: Any, descriptor: Any) -> Any:
        # Encoding needs a context, which a new thread gets at its first call to CUDA.
        if torch.cuda.is_initialized():
            torch.cuda.is_current_stream_capturing()
        return encode(descriptor, form, *unread)

    encoders = [Encoder(partial(encoded, form)) for form in formats]
    launcher = copy.copy(launcher)
    launcher.launch = unwrapped
    return launcher, [*zip(places, encoders, strict=True)][::-1]
