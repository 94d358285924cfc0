"""Working out a wrapper's launches once, to make them again on other tensors of the same layouts.

The wrapper is traced: it runs, but its launches are only written down. Every tensor in them must
then be an input, one of its own allocations, or one that the caller vouches for. Any other, such as
a copy, stands for work that a replay would leave out, so there is no replay.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.runtime.direct_launch import Encoder, Loaded, is_hooked
from funcmla.kernels.runtime.launch import Launch, Launcher, already_loaded

Allocator = Callable[..., Tensor]
Wrapper = Callable[[Launcher, Allocator], Sequence[Tensor]]
Step = Callable[[list[Any]], Any]

ALIGNMENT = 16
# Stands for a number among a trace's inputs. What is computed from it is NaN too, and so is seen.
ANY_NUMBER = float("nan")
_address = Tensor.data_ptr


def layout(tensor: Tensor) -> Hashable:
    """Returns all that a wrapper's decisions may depend on in one of its input tensors."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT


class Replay(NamedTuple):
    """Launches whose arguments are picked from a list of slots. A call fills in its own copy.

    The slots hold the inputs, the allocations' addresses, the stream, and then the `rest`:
    constants, and room for what `steps` make.
    """

    device: int
    current_stream: Callable[[int], int]
    allocations: list[Callable[[], Tensor]]
    rest: list[Any]
    steps: list[tuple[int, Step]]
    launches: list[tuple[Callable[..., None], Step]]
    results: Step
    fixed: list[Tensor]
    fixed_at: list[int]

    def run(self, *inputs: float | None) -> tuple[Tensor, ...] | None:
        """Repeats the launches, given each input tensor's address, and returns the results.

        If it cannot, it launches nothing and returns None.
        """
        device, current_stream, allocations, rest, steps, launches, results, fixed, fixed_at = self
        moved = [*map(_address, fixed)] != fixed_at
        if moved or is_hooked() or device != torch.cuda.current_device():
            return None
        fresh = [allocate() for allocate in allocations]
        addresses = [*map(_address, fresh)]
        if math.gcd(*addresses) % ALIGNMENT:
            return None
        slots = [*inputs, *addresses, current_stream(device), *rest]
        for at, step in steps:
            slots[at] = step(slots)
        for launcher, arguments in launches:
            launcher(*arguments(slots))
        found: tuple[Tensor, ...] = results(fresh)
        return found


def prepare(
    wrapper: Wrapper, inputs: Sequence[Tensor | float | None], fixed: Sequence[Tensor], device: int
) -> Replay | None:
    """Returns `wrapper(launch, empty)` as a replay, or None if it cannot be one.

    Nothing is launched or compiled. The replay holds the `fixed` tensors and no others. It is for
    inputs of the same `layout`, with any number in the place of `ANY_NUMBER`.
    """
    launches: list[Launch] = []
    fresh: list[Tensor] = []
    at_zero: list[Tensor] = []  # With no elements, a tensor's address is always 0.
    allocations: list[Callable[[], Tensor]] = []

    def empty(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = torch.empty(*shape, dtype=dtype, device="meta")
        if 0 in shape:
            at_zero.append(tensor)
        else:
            allocations.append(partial(torch.empty, *shape, dtype=dtype, device=device))
            fresh.append(tensor)
        return tensor

    # Only outside inference mode does a tensor count the writes to it.
    with torch.inference_mode(False):
        results = wrapper(launches.append, empty)
    launches = [launch for launch in launches if all(launch.grid)]
    found = [already_loaded(launch, device) for launch in launches]
    kernels = [kernel for kernel in found if kernel is not None and kernel.takes_addresses]
    if not kernels or kernels != found or any(tensor._version for tensor in fresh):
        return None
    try:
        slots = _Slots([*inputs, *fresh], [*fixed, *at_zero])
        starts = [*map(slots.launch, kernels, launches)]
        returned = _pick([_index(tensor, fresh) for tensor in results])
    except _Unrepeatable:
        return None
    return Replay(
        device=device,
        current_stream=kernels[0].current_stream,
        allocations=allocations,
        rest=slots.values[slots.stream + 1 :],
        steps=slots.steps,
        launches=starts,
        results=returned,
        fixed=[*fixed],
        fixed_at=[*map(_address, fixed)],
    )


class _Unrepeatable(Exception):
    """The trace holds a value that a replay could not supply."""


class _Slot(int):
    """Where a value that changes between calls will be."""


class _Slots:
    """Sorts launches' arguments into constants and slots."""

    def __init__(self, changing: Sequence[object], fixed: Sequence[Tensor]) -> None:
        self.stream = _Slot(len(changing))
        self.values: list[Any] = [None] * (self.stream + 1)
        self.steps: list[tuple[int, Step]] = []
        self.known = {id(tensor): tensor.data_ptr() for tensor in fixed}
        for at, value in enumerate(changing):
            # A tensor given twice does not show which of the two a kernel was handed.
            if id(value) in self.known:
                raise _Unrepeatable
            if value is not None:
                self.known[id(value)] = _Slot(at)

    def launch(self, kernel: Loaded, launch: Launch) -> tuple[Callable[..., None], Step]:
        encoders, values = dict(kernel.encoders), [*kernel.preamble(*launch.grid, self.stream)]
        for at, name in enumerate(launch.kernel.arg_names):
            value = launch.arguments[name]
            if at in encoders:
                values += self._encoded(value, encoders[at])
            else:
                values.append(value if name.isupper() else self._plain(value))
        return kernel.launcher, self._gather(values)

    def _plain(self, value: Any) -> Any:
        """Returns a constant for the launcher, or the slot that will hold each call's value."""
        if value is None or type(value) in (int, bool):
            return value
        if id(value) in self.known:
            return self.known[id(value)]
        if isinstance(value, tuple):
            parts = [*map(self._plain, value)]
            return self._made(self._gather(parts)) if _Slot in map(type, parts) else tuple(parts)
        if type(value) is float and not math.isnan(value):
            return value
        raise _Unrepeatable

    def _encoded(self, descriptor: Any, encoder: Encoder) -> list[Any]:
        owner = getattr(descriptor.base, "owner", None)
        if not isinstance(owner, Tensor) or type(at := self._plain(owner)) is not _Slot:
            raise _Unrepeatable
        encode = encoder.following(
            descriptor, int(at), descriptor.base.data_ptr() - _address(owner)
        )
        return [self._made(encode), *encoder(descriptor)[1:]]

    def _made(self, step: Step) -> _Slot:
        self.steps.append((len(self.values), step))
        self.values.append(None)
        return _Slot(len(self.values) - 1)

    def _gather(self, parts: list[Any]) -> Step:
        places = [
            int(part) if type(part) is _Slot else at
            for at, part in enumerate(parts, len(self.values))
        ]
        self.values += parts
        return _pick(places)


def _index(tensor: Tensor, among: Sequence[Tensor]) -> int:
    for at, other in enumerate(among):
        if other is tensor:
            return at
    raise _Unrepeatable


def _pick(places: list[int]) -> Step:
    """Returns an `itemgetter` that gives a tuple even for one place or none."""
    if len(places) > 1:
        return itemgetter(*places)
    return lambda values: tuple(values[at] for at in places)
