"""Decode steps of the attention modules, replayed as CUDA graphs.

Once the history is no longer expanded, a module's thirty small operations take the host several
times as long as the GPU. The rest of the model is left alone, as experts may wait for the GPU.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from funcmla.compiler.backends import choose
from funcmla.core.batch import device_batch
from funcmla.core.cache import Cache
from funcmla.core.lengths import upload
from funcmla.core.modes import is_autocasting
from funcmla.interop.transformers import capture
from funcmla.interop.transformers.attention import Forward
from funcmla.interop.transformers.cache import PagedCache
from funcmla.interop.transformers.history import History
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.step import Step, Tokens
from funcmla.interop.transformers.table import PageTable
from funcmla.kernels.targets import INTERPRETER

Arguments = dict[str, Any]
# A cache's graphs go when it does, and are not copied or pickled with it.
_graphs: weakref.WeakKeyDictionary[History, "Graphs"] = weakref.WeakKeyDictionary()


class _Captured(NamedTuple):
    facts: Hashable
    cache: weakref.ref[Cache]
    replay: Callable[[], None]
    out: Tensor


class Graphs:
    """The graphs of one cache, and the tensors at fixed addresses that they read."""

    def __init__(self, facts: Hashable, stream: torch.cuda.Stream, requests: int, width: int):
        self.facts, self.stream = facts, stream
        on_gpu: Arguments = {"dtype": torch.int32, "device": stream.device}
        starts, self.seq_lens = (
            torch.arange(requests + 1, **on_gpu),
            torch.empty(requests, **on_gpu),
        )
        table = torch.zeros(requests, width, **on_gpu)
        self.batch = device_batch(starts, self.seq_lens, table, tokens=requests, max_query_len=1)
        self._pages = np.empty(0, np.int32)
        self._captured: weakref.WeakKeyDictionary[nn.Module, _Captured] = (
            weakref.WeakKeyDictionary()
        )
        self._inputs: dict[Hashable, Tensor] = {}
        self._copied: dict[Hashable, Tensor] = {}

    def begin(self, table: PageTable) -> None:
        device = self.stream.device
        self.seq_lens.copy_(upload(torch.from_numpy(table.lengths.astype(np.int32)), device))
        if table.pages is not self._pages and not np.array_equal(table.pages, self._pages):
            width = table.pages.shape[1]
            self.batch.block_table[:, :width] = upload(torch.from_numpy(table.pages), device)
        self._pages = table.pages
        self._copied.clear()

    def run(self, module: Any, forward: Forward, arguments: Arguments) -> Any:
        """The module's result: by a replay, or else eagerly, and then it is captured."""
        history, stock = forward.history, type(module).forward
        assert history is not None
        given, made_of = self._described(arguments, history), _parts(module)
        if given is None or made_of is None:
            return stock(module, **arguments)
        facts, found = (given, made_of), self._captured.get(module)
        cache = history.layers.get(module.layer_idx)
        if (
            found is not None
            and found.facts == facts
            and cache is not None
            and found.cache() is cache
            and cache.pages.shape[0] >= forward.step.table.pool_size
        ):
            self._copy_in(arguments)
            found.replay()
            torch.autograd.graph.increment_version(cache.pages)
            return found.out.clone(), None

        step = Step(forward.step.table, Tokens(self.batch, None), None)
        arguments = arguments | {"funcmla_forward": Forward(forward.options, step, history)}
        # This raises any error, compiles the kernels and grows the pages.
        result = stock(module, **arguments)
        fixed, out = self._copy_in(arguments), torch.empty_like(result[0])
        if replay := capture.capture(lambda: out.copy_(stock(module, **fixed)[0]), self.stream):
            written = weakref.ref(history.layers[module.layer_idx])
            self._captured[module] = _Captured(facts, written, replay, out)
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
            # Every layer of a step is given the same positions.
            if place == "hidden_states" or self._copied.get(key) is not value:
                self._inputs[key].copy_(value)
                self._copied[key] = value
            return self._inputs[key]

        return {name: fixed(name, value) for name, value in arguments.items()}


def _parts(module: Any) -> Hashable | None:
    """What a graph holds of a module, or None if a part might do more than launch kernels."""
    facts: list[Any] = [module.scaling, module.training]
    for part in module._modules.values():
        if part is None:
            continue
        kind, fields = type(part), vars(part)
        known = kind in (nn.Linear, nn.Identity) or kind.__module__ == type(module).__module__
        hooked = fields["_forward_hooks"] or fields["_forward_pre_hooks"] or "forward" in fields
        if hooked or fields["_modules"] or not known:
            return None
        facts.append(kind)
        for weight in fields["_parameters"].values():
            if weight is not None:
                if type(weight) is not nn.Parameter:
                    return None
                facts.append((weight.data_ptr(), weight.stride()))
    return tuple(facts) if type(module).__module__.startswith("transformers.models.") else None


def _is_watched() -> bool:
    """Whether something wants to see, or to change, each operation."""
    return bool(
        torch.is_grad_enabled()
        or is_autocasting()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch.cuda.is_current_stream_capturing()
    )


def graphs_for(
    options: Options, step: Step, history: History | None, inputs: Tensor
) -> Graphs | None:
    """The graphs, made ready for this step, if it is one that they can run."""
    capture.note_thread()
    if not (options.cuda_graphs and inputs.is_cuda and history and history.layers):
        return None
    if inputs.shape[1] != 1 or step.real.index is not None or options.group is not None:
        return None
    stream, pages = torch.cuda.current_stream(), next(iter(history.layers.values())).pages
    if pages.device != stream.device or _is_watched():
        return None
    ops = choose(options.backend, pages)
    if getattr(ops, "target", INTERPRETER) is INTERPRETER:
        return None
    requests, width = step.table.pages.shape
    width = max(1 << (width - 1).bit_length(), 64)
    facts = options, stream, requests, width, torch.is_inference_mode_enabled()
    if (graphs := _graphs.get(history)) is None or graphs.facts != facts:
        if not capture.is_alone():
            return None
        graphs = _graphs[history] = Graphs(facts, stream, requests, width)
    graphs.begin(step.table)
    return graphs


def forward_or_replay(module: Any, *args: Any, **arguments: Any) -> Any:
    """Takes the place of an attention module's `forward`."""
    forward = arguments.get("funcmla_forward")
    if torch.compiler.is_compiling() or args or forward is None or forward.graphs is None:
        return type(module).forward(module, *args, **arguments)
    return forward.graphs.run(module, forward, arguments)
