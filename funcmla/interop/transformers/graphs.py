"""Decode steps of a model's layers, replayed as CUDA graphs.

Once the history is no longer expanded, a layer's sixty small operations take the host several times
as long as the GPU. Of a layer with experts, only the attention module is replayed.
"""

import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from funcmla.compiler.backends import choose
from funcmla.core.batch import device_batch
from funcmla.core.cache import Cache
from funcmla.core.lengths import upload
from funcmla.core.prefix_split import names_prefixes
from funcmla.interop.transformers.attention import Forward
from funcmla.interop.transformers.cache import PagedCache
from funcmla.interop.transformers.capture import capture, is_alone, note_thread
from funcmla.interop.transformers.history import History, Name
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.replayable import contents, is_watched
from funcmla.interop.transformers.step import Step, Tokens
from funcmla.interop.transformers.table import PageTable
from funcmla.kernels.targets import INTERPRETER

Arguments = dict[str, Any]  # with the positional ones as a tuple under ""
# A cache's graphs go when it does, and are not copied or pickled with it.
_graphs: weakref.WeakKeyDictionary[History, "Graphs"] = weakref.WeakKeyDictionary()


class _Captured(NamedTuple):
    facts: object
    caches: dict[Name, weakref.ref[Cache]]
    replay: Callable[[], None]
    out: Any  # hidden states, or a tuple that may add a selection, and None for attention weights

    def writes_to(self, history: History, pool_size: int) -> bool:
        for layer, written in self.caches.items():
            cache = history.layers.get(layer)
            if cache is None or cache is not written() or cache.pages.shape[0] < pool_size:
                return False
        return True


class Graphs:
    """The graphs of one cache, and the tensors at fixed addresses that they read."""

    def __init__(
        self, facts: Hashable, stream: torch.cuda.Stream, requests: int, width: int, shares: bool
    ):
        self.facts, self.stream = facts, stream
        starts = torch.arange(requests + 1, dtype=torch.int32, device=stream.device)
        # The requests' lengths, and then that of the prefix which they all share.
        self.lengths, table = starts.new_empty(requests + 1), starts.new_zeros(requests, width)
        sizes: dict[str, Any] = {"tokens": requests, "max_query_len": 1}
        prefix_len = self.lengths[-1] if shares else None
        self.batch = device_batch(starts, self.lengths[:-1], table, **sizes, prefix_len=prefix_len)
        self._pages = np.empty(0, np.int32)
        self._captured: MutableMapping[nn.Module, _Captured] = weakref.WeakKeyDictionary()
        self._inputs: dict[Hashable, Tensor] = {}
        self._copied: dict[Hashable, Tensor] = {}

    def begin(self, table: PageTable, common: int) -> None:
        device, lengths = self.stream.device, np.append(table.lengths, common).astype(np.int32)
        self.lengths.copy_(upload(torch.from_numpy(lengths), device))
        if table.pages is not self._pages and not np.array_equal(table.pages, self._pages):
            width = table.pages.shape[1]
            self.batch.block_table[:, :width] = upload(torch.from_numpy(table.pages), device)
        self._pages = table.pages
        self._copied.clear()

    def run(self, module: nn.Module, forward: Forward, arguments: Arguments) -> Any:
        """The module's result: by a replay, or else eagerly, and then it is captured."""
        history, table, inside = forward.history, forward.step.table, contents(module)
        assert history is not None
        if inside is None or (given := self._described(arguments, history)) is None:
            return _stock(module, arguments)
        facts, found = (given, inside), self._captured.get(module)
        if found and found.facts == facts and found.writes_to(history, table.pool_size):
            self._copy_in(arguments)
            found.replay()
            return _each(Tensor.clone, found.out)

        step = Step(table, Tokens(self.batch, None), None)
        arguments = arguments | {"funcmla_forward": Forward(forward.options, step, history)}
        # This raises any error, compiles the kernels and grows the pages.
        result = _stock(module, arguments)
        fixed, out = self._copy_in(arguments), _each(torch.empty_like, result)
        replay = capture(lambda: _each(Tensor.copy_, out, _stock(module, fixed)), self.stream)
        if replay is not None:
            caches = {layer: weakref.ref(history.layers[layer]) for layer in inside.layers}
            self._captured[module] = _Captured(facts, caches, replay, out)
        return result

    def _described(self, arguments: Arguments, history: History) -> Hashable | None:
        """All but the tensors' values, or None if an argument is of an unknown kind."""
        facts: list[Hashable] = []
        for name, value in arguments.items():
            for part in value if type(value) is tuple else (value,):
                if type(part) is Tensor and part.device == self.stream.device:
                    facts.append((name, part.shape, part.dtype))
                elif part is None or type(part) in (bool, int, float, str):
                    facts.append((name, part))
                elif not (
                    type(part) is Forward or (type(part) is PagedCache and part.history is history)
                ):
                    return None
        return tuple(facts)

    def _copy_in(self, arguments: Arguments) -> Arguments:
        def fixed(place: Hashable, value: Any) -> Any:
            if type(value) is tuple:
                return tuple(fixed((place, i), part) for i, part in enumerate(value))
            if type(value) is not Tensor:
                return value
            key = place, value.shape, value.dtype
            if key not in self._inputs:
                self._inputs[key] = value.new_empty(value.shape)
            if self._copied.get(key) is not value:
                self._inputs[key].copy_(value)
            # Every layer of a step is given the same positions.
            if "position" in str(place):
                self._copied[key] = value
            return self._inputs[key]

        return {name: fixed(name, value) for name, value in arguments.items()}


def _stock(module: nn.Module, arguments: Arguments) -> Any:
    named = {name: value for name, value in arguments.items() if name}
    return type(module).forward(module, *arguments[""], **named)


def _each(f: Callable[..., Tensor], *results: Any) -> Any:
    """Maps `f` over the tensors of a module's results."""
    if type(results[0]) is tuple:
        return tuple(_each(f, *parts) for parts in zip(*results, strict=True))
    return None if results[0] is None else f(*results)


def graphs_for(
    options: Options, step: Step, history: History | None, inputs: Tensor
) -> Graphs | None:
    """The graphs, made ready for this step, if it is one that they can run."""
    note_thread()
    if not (options.cuda_graphs and inputs.is_cuda and history and history.layers):
        return None
    if inputs.shape[1] != 1 or step.real.index is not None or options.group is not None:
        return None
    stream, pages = torch.cuda.current_stream(), next(iter(history.layers.values())).pages
    if pages.device != stream.device or is_watched():
        return None
    ops = choose(options.backend, pages)
    if getattr(ops, "target", INTERPRETER) is INTERPRETER:
        return None
    requests, width = step.table.pages.shape
    width = max(1 << (width - 1).bit_length(), 64)
    facts = options, stream, requests, width, torch.is_inference_mode_enabled()
    graphs, common = _graphs.get(history), step.table.common_keys()
    if graphs is None or graphs.facts != facts or (common and not names_prefixes(graphs.batch)):
        if not is_alone():
            return None
        graphs = _graphs[history] = Graphs(facts, stream, requests, width, common > 0)
    graphs.begin(step.table, common)
    return graphs


def forward_or_replay(module: Any, *args: Any, **named: Any) -> Any:
    """Takes the place of the `forward` of each decoder layer, and of each attention module."""
    forward = named.get("funcmla_forward")
    if torch.compiler.is_compiling() or forward is None or forward.graphs is None:
        return type(module).forward(module, *args, **named)
    return forward.graphs.run(module, forward, {"": args, **named})
