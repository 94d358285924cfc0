"""A call's mods, checked and then put into the records that kernels take."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.compiler.mods import bounds, values
from funcmla.compiler.mods.graph import Node, Unsupported
from funcmla.compiler.mods.tracing import trace
from funcmla.core.batch import Batch
from funcmla.core.call import Call
from funcmla.core.modes import is_followed
from funcmla.core.primitives import name_of
from funcmla.core.scoring import Scoring, is_device_function
from funcmla.kernels import generated
from funcmla.kernels.arguments import Captured, Mod, Requests
from funcmla.kernels.targets import Target


class Bound(NamedTuple):
    """One mod, with the tensors that it captures at this call."""

    function: Any
    tensors: tuple[Tensor, ...] = ()
    graph: Node | None = None  # None for a user's own device function


class Mods(NamedTuple):
    mask: Bound | None = None
    score: Bound | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """Each once."""
        found = {id(tensor): tensor for mod in self if mod for tensor in mod.tensors}
        return [*found.values()]

    @property
    def obstacle(self) -> str | None:
        """Why they must run in PyTorch, if they must. No gradient flows through a mask."""
        if self.score and is_followed(*self.score.tensors):
            return "score_mod captures a tensor that needs a gradient"
        return None

    @property
    def identity(self) -> Hashable:
        """Calls that agree in this, and in their `tensors`' layouts, make the same launches."""
        places = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        return tuple(mod and (mod.function.fn, *[places[id(x)] for x in mod.tensors]) for mod in self)

    @property
    def bounds(self) -> Any:
        """The device function that bounds the mask over ranges, if one can."""
        graph = self.mask and self.mask.graph
        source = graph and bounds.source(graph, reads_tensors=True)
        return generated.device_function(source) if source else None

    def added_to(self, requests: Requests, batch: Batch) -> Requests:
        if self is NO_MODS:
            return requests
        firsts = batch._lengths.first, batch.first_head
        mask, score = (Mod(x.function, *firsts, _captured(x.tensors)) if x else () for x in self)
        return requests._replace(mask=mask, score=score)


NO_MODS = Mods()


def _captured(tensors: tuple[Tensor, ...]) -> tuple[Captured, ...]:
    return tuple(Captured(tensor, tuple(tensor.shape), tensor.stride()) for tensor in tensors)


def bind(scoring: Scoring, call: Call, target: Target) -> Mods:
    """Raises if a kernel cannot run them."""
    mask, score = scoring.mask_mod, scoring.score_mod
    if mask is None and score is None:
        return NO_MODS
    return Mods(
        None if mask is None else _bind("mask_mod", mask, call, target),
        None if score is None else _bind("score_mod", score, call, target),
    )


def _bind(role: str, mod: Callable[..., Any], call: Call, target: Target) -> Bound:
    scores = role == "score_mod"
    if is_device_function(mod):
        parameters = "s, " * scores + "request, head, q_pos, k_pos"
        try:
            inspect.signature(mod.fn).bind(*parameters.split())  # type: ignore[attr-defined]
        except TypeError:
            raise TypeError(f"{role} {name_of(mod)} must take ({parameters})") from None
        return Bound(generated.calling(mod, parameters))
    try:
        graph, tensors = trace(mod, scores, call.device)
    except Unsupported as what:
        raise ValueError(
            f"{role} {name_of(mod)} uses {what}, which does not compile into a kernel; "
            'use backend="torch", or write the mod as a @triton.jit function'
        ) from what
    # The instruction errs far less than 16-bit keys do, and three times as many cost too much.
    quick_tanh = target.capability > 0 and call.dtype.itemsize == 2
    function = generated.device_function(values.source(graph, scores, quick_tanh))
    return Bound(function, tuple(_placed(role, tensor, call) for tensor in tensors), graph)


def _placed(role: str, tensor: Tensor, call: Call) -> Tensor:
    device = call.device
    if call.batch._lengths.tokens and not tensor.numel():
        raise ValueError(f"{role} indexes a tensor of shape {list(tensor.shape)}, which is empty")
    if tensor.device == device or device.type == "meta":
        return tensor
    if tensor.is_cpu and not tensor.ndim:  # PyTorch takes it as a number
        if role == "score_mod" and is_followed(tensor):
            return tensor  # no kernel will get it
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    raise ValueError(f"{role} captures a tensor on {tensor.device}, but q is on {device}; move it")
