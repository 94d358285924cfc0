"""A call's mods, checked and then put into the records that kernels take."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.compiler.mods import bounds, emit
from funcmla.compiler.mods.graph import Node, in_order, inputs_of
from funcmla.compiler.mods.reach import check_reach
from funcmla.compiler.mods.slope import slope_of
from funcmla.compiler.mods.tracing import trace_or_refuse
from funcmla.core.batch import Batch, request_window
from funcmla.core.call import Call
from funcmla.core.scoring import Scoring, is_device_function, name_of
from funcmla.core.torch_modes import is_tracked
from funcmla.kernels import generated
from funcmla.kernels.arguments import Captured, ModInputs, Requests
from funcmla.kernels.targets import Target


class _Bound(NamedTuple):
    function: Any = None
    tensors: tuple[Tensor, ...] = ()
    graph: Node | None = None  # None for a user's own device function
    cap: float = 0.0
    slope: Any = None


class Mods(NamedTuple):
    """Both mods, with the tensors that they capture at this call."""

    functions: generated.ModFunctions
    mask_tensors: tuple[Tensor, ...] = ()
    score_tensors: tuple[Tensor, ...] = ()
    mask_graph: Node | None = None

    @property
    def obstacle(self) -> str | None:
        """Returns why they must run in PyTorch, if they must. No gradient flows through a mask."""
        if self.score_tensors and is_tracked(*self.score_tensors):
            return "score_mod captures a tensor that needs a gradient"
        return None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Returns the tensors that the two mods capture, without repeats."""
        return tuple({id(x): x for x in self.mask_tensors + self.score_tensors}.values())

    @property
    def identity(self) -> Hashable:
        """Calls that agree in this, and in their `tensors`' layouts, make the same launches."""
        places = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        return self.functions, *[places[id(tensor)] for tensor in self.score_tensors]

    @property
    def wants_stencil(self) -> bool:
        """Returns whether prefill should evaluate the mask once for all heads."""
        if (graph := self.mask_graph) is None or "head" in inputs_of(graph):
            return False
        loads = (node for node in in_order(graph, set()) if node.op == "load")
        return self.functions.bounds is None or any("k_pos" in inputs_of(load) for load in loads)

    @property
    def wants_scan(self) -> bool:
        """Returns whether prefill should find its ranges from the mask's values.

        With a lookup for each pair, as in a tree, that takes longer than it usually saves.
        """
        if (graph := self.mask_graph) is None or not self.wants_stencil:
            return False
        loads = (node for node in in_order(graph, set()) if node.op == "load")
        return not any({"q_pos", "k_pos"} <= inputs_of(load) for load in loads)

    def added_to(self, requests: Requests, batch: Batch) -> Requests:
        if self is NO_MODS:
            return requests
        captured = map(_captured, (self.mask_tensors, self.score_tensors))
        first_request = request_window(batch).start
        return requests._replace(mods=ModInputs(first_request, batch.first_head, *captured))


NO_MODS = Mods(generated.PLAIN_ATTENTION)


def _captured(tensors: tuple[Tensor, ...]) -> tuple[Captured, ...]:
    return tuple(Captured(tensor, tuple(tensor.shape), tensor.stride()) for tensor in tensors)


def bind(scoring: Scoring, call: Call, target: Target, backward: bool = False) -> Mods:
    """Returns the call's mods as device functions, or raises if a kernel cannot run them."""
    if scoring.mask_mod is None and scoring.score_mod is None:
        return NO_MODS
    mask = _bind("mask_mod", scoring.mask_mod, call, target)
    score = _bind("score_mod", scoring.score_mod, call, target, backward)
    source = mask.graph and bounds.source(mask.graph, reads_tensors=True)
    bounding = generated.device_function(source) if source else None
    by_head = mask.function is not None and (mask.graph is None or "head" in inputs_of(mask.graph))
    functions = generated.mod_functions(
        mask.function, score.function, bounding, score.cap, by_head, score.slope
    )
    return Mods(functions, mask.tensors, score.tensors, mask.graph)


def _bind(
    role: str, mod: Callable[..., Any] | None, call: Call, target: Target, with_slope: bool = False
) -> _Bound:
    if mod is None:
        return _Bound()
    scores = role == "score_mod"
    if is_device_function(mod):
        parameters = "s, " * scores + "request, head, q_pos, k_pos"
        try:
            inspect.signature(mod.fn).bind(*parameters.split(", "))  # type: ignore[attr-defined]
        except TypeError:
            raise TypeError(f"{role} {name_of(mod)} must take ({parameters})") from None
        return _Bound(generated.calling(mod, scores))
    whole, tensors = trace_or_refuse(role, mod, call.device)
    graph, cap = emit.split_cap(whole)
    check_reach(role, graph, tensors, call)
    # The tanh instruction errs less than 16-bit keys do, and is several times cheaper.
    options = scores, target.capability > 0, call.dtype.itemsize == 2
    function = generated.device_function(emit.source(graph, *options))
    slope = (
        generated.device_function(emit.source(slope_of(whole), *options)) if with_slope else None
    )
    placed = tuple(_placed(role, tensor, call.device) for tensor in tensors)
    return _Bound(function, placed, graph, cap, slope)


def _placed(role: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device or device.type == "meta":
        return tensor
    if tensor.is_cpu and not tensor.ndim:  # PyTorch takes it as a number
        if role == "score_mod" and is_tracked(tensor):
            return tensor  # no kernel will get it
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    raise ValueError(f"{role} captures a tensor on {tensor.device}, but q is on {device}; move it")
