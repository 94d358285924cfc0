"""Repeating a prefill of one chunk for a step's later layers, past every check and transform.

Between two layers an engine runs so much else that this library's code has left the CPU's caches.
A call's host time then follows the amount of code that it passes through.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.compiler.replays import PrefillReplay
from funcmla.core.cache import Cache
from funcmla.core.state import State
from funcmla.core.torch_modes import is_autocasting, is_tracked
from funcmla.core.weights import Weights
from funcmla.kernels.runtime.replay import layout


class Shortcut(NamedTuple):
    facts: tuple[Any, ...]
    replay: PrefillReplay

    def run(self, q: Any, cache: Cache, weights: Weights, out: Any) -> State | None:
        """Returns the state in `out`, or None if this call is not like the one that was made."""
        if facts_of(q, cache, weights, out) != self.facts:
            return None
        lse, content = out.new_empty(out.shape[:2], dtype=torch.float32), q.data_ptr()
        rope = content + weights.uk.shape[1] * q.stride(2) * q.itemsize
        if self.replay.run(cache, weights, (content, rope, out.data_ptr(), lse.data_ptr())):
            return tuple.__new__(State, (out, lse))
        return None


def facts_of(q: Any, cache: Cache, weights: Weights, out: Any) -> tuple[Any, ...] | None:
    """Returns all that the checks and launches depend on, or None if there can be no shortcut."""
    if not (type(q) is type(out) is Tensor and type(weights) is Weights and cache.scale is None):
        return None
    inputs = _, pages, uk, uv = q, cache.pages, weights.uk, weights.uv
    if is_autocasting() or is_tracked(out, *inputs):
        return None
    if out.untyped_storage() in map(Tensor.untyped_storage, inputs):
        return None
    layouts = layout(q), layout(out), layout(pages), uk.shape, uv.shape, uk.dtype
    return layouts, cache.latent_dim, cache.format, q.device, out.device, uk.device
