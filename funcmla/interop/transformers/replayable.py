"""When a CUDA graph may stand for running a module."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from funcmla.core.torch_modes import is_autocasting, is_intercepted
from funcmla.interop.transformers.expansion import change_to
from funcmla.interop.transformers.history import INDEX_KEYS, Name

# Of a model's own classes, these only launch kernels. Experts may wait for the GPU.
_PLAIN_ENDINGS = ("DecoderLayer", "Attention", "Indexer", "MLA", "MLP", "RMSNorm")


class OwnForward(partial[Any]):
    """A module's `forward` as `patch` replaces it, which inside a graph is the stock one."""


class Contents(NamedTuple):
    facts: list[Any]  # what a graph has built in: code, numbers and the weights' addresses
    layers: list[Name]  # of the cache, which it writes


def _only_launches_kernels(kind: type) -> bool:
    if kind.__module__.startswith("transformers.models."):
        return kind.__name__.endswith(_PLAIN_ENDINGS)
    plain = nn.Linear, nn.LayerNorm, nn.Identity, nn.SiLU
    return kind in plain or kind.__module__ == "transformers.activations"


def contents(module: nn.Module) -> Contents | None:
    """None if some part of the module is hooked, replaced or unknown."""
    found, parts = Contents([], []), [module]
    for part in parts:
        kind, fields = type(part), vars(part)
        # An indexer that pools its keys plans that on the host at each step.
        if not _only_launches_kernels(kind) or "index_kpool" in fields:
            return None
        # The module's own hooks still run, around the replay.
        if part is not module:
            replaced = "forward" in fields and type(fields["forward"]) is not OwnForward
            if replaced or fields["_forward_hooks"] or fields["_forward_pre_hooks"]:
                return None
        if "kv_b_proj" in fields["_modules"]:
            if change_to(part):
                return None
            found.layers.append(fields["layer_idx"])
        if "index_topk" in fields:
            found.layers.append((INDEX_KEYS, fields["layer_idx"]))
        numbers = [x for x in fields.values() if type(x) in (float, bool, int)]
        found.facts.append((kind, kind.forward, numbers))
        for weight in fields["_parameters"].values():
            if type(weight) is nn.Parameter:
                found.facts.append((weight.data_ptr(), weight.stride()))
            elif weight is not None:
                return None
        parts += [child for child in fields["_modules"].values() if child is not None]
    # One that writes no pages has linear attention, whose state a graph would not follow.
    return found if found.layers else None


def is_watched() -> bool:
    """Whether something wants to see, or to change, each operation."""
    return bool(
        torch.is_grad_enabled()
        or is_autocasting()
        or is_intercepted()
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch.cuda.is_current_stream_capturing()
    )
