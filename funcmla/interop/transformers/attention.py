"""The attention and mask functions that transformers knows as "funcmla"."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int32
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from funcmla.compiler.functions import with_sinks
from funcmla.core.cache import Cache
from funcmla.core.selection import select
from funcmla.core.torch_modes import is_tracked
from funcmla.core.weights import Weights
from funcmla.interop.transformers.expansion import expanded, swapped, weight_for
from funcmla.interop.transformers.history import History, Padded
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.step import Step
from funcmla.interop.transformers.table import PageTable
from funcmla.interop.transformers.unpaged import Unpaged


@dataclass(frozen=True, eq=False)
class Forward:
    """What all layers of one forward share. It travels as the keyword `funcmla_forward`."""

    options: Options
    step: Step
    history: History | None
    graphs: Any = None  # a `graphs.Graphs`, if this step can be replayed
    unpaged: Unpaged | None = None  # if attention can do without pages
    # By their rope width, the rows that later layers read in place of their own.
    shared: dict[int, Cache] = field(default_factory=dict)

    def pages(self) -> History:
        """Without a cache, the pages last for one layer alone."""
        return self.history or History(PageTable.empty(self.options.page_size, self.options.shard))


class _Scoring(NamedTuple):
    scale: float
    selected: Tensor | None = None  # empty if no request has more keys than the indexer keeps
    window: int | None = None
    sinks: Tensor | None = None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: Any,
    query: Float[Tensor, "requests heads columns nope+rope"],
    latent: Float[Tensor, "requests 1 columns latent"],
    rope: Float[Tensor, "requests 1 columns rope"],
    attention_mask: Tensor | None,
    *,
    scaling: float,
    dropout: float | None = 0.0,
    funcmla_forward: Forward | None = None,
    indices: Int32[Tensor, "requests columns k"] | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "requests columns heads value"], None]:
    """Stores the new rows, then attends over the pages, or over just the keys in `indices`."""
    if funcmla_forward is None:
        raise ValueError(
            'attention implementation "funcmla" runs only inside a patched model; call '
            "funcmla.interop.transformers.patch(model), and call its decoder as decoder(...), "
            "not decoder.forward(...)"
        )
    if dropout:
        raise ValueError(
            f"funcmla has no attention dropout, but attention_dropout is {dropout} and the model "
            "is training; call model.eval(), or load the model with attention_dropout=0.0"
        )
    # A module that has `indices` makes its mask from them.
    _check_pattern(module, attention_mask if indices is None else None, others)
    forward, rows, device = funcmla_forward, swapped(module, latent, rope), query.device.type
    weight = weight_for(module, query, *rows, forward.unpaged)
    scoring = _Scoring(scaling)
    if hasattr(module, "indexer"):
        scoring = _Scoring(scaling, indices, others.get("sliding_window"), others.get("s_aux"))
    run: Callable[..., Tensor] = _attend_unpaged if weight is None else _attend
    tensors = query, *rows, *(expanded(module, *rows) if weight is None else (weight,))
    if not torch.is_autocast_enabled(device):
        return run(forward, module, scoring, *tensors), None
    # Autocast leaves these in mixed dtypes, and would round funcmla's float32 intermediates.
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return run(forward, module, scoring, *(tensor.to(dtype) for tensor in tensors)), None


def _check_pattern(module: Any, mask: Tensor | None, others: dict[str, Any]) -> None:
    """Raises for what stock attention would honour, and a hook or a subclass may have put in."""
    if mask is not None:
        found = "is given an attention_mask of its own"
    elif others.get("position_bias") is not None:
        found = "is given a position_bias"
    elif not (
        getattr(module, "is_causal", True)
        if others.get("is_causal") is None
        else others["is_causal"]
    ):
        found = "has is_causal=False"
    else:
        return
    raise ValueError(
        f"self_attn of layer {module.layer_idx} {found}, but funcmla applies only the causal mask "
        'and the model\'s 2-D padding mask; call model.set_attn_implementation("sdpa")'
    )


def _attend_unpaged(
    forward: Forward, module: Any, scoring: _Scoring, query: Tensor, *others: Tensor
) -> Tensor:
    latent, rope, keys, values = others
    assert forward.unpaged is not None
    if forward.history is not None:
        _stored(forward, module, (latent, rope))
    return forward.unpaged.attend(query, keys, values, scoring.scale, forward.options.backend)


def _attend(
    forward: Forward, module: Any, scoring: _Scoring, query: Tensor, *others: Tensor
) -> Tensor:
    latent, rope, weight = others
    options, step, rows = forward.options, forward.step, (latent, rope)
    requests, heads, columns, width = query.shape
    # Each rank stores only some of the rows, and nothing here sums their gradients over the ranks.
    if options.group is not None and is_tracked(query, *rows, weight, scoring.sinks):
        raise ValueError(
            "a model patched with a group cannot be differentiated; call it under torch.no_grad()"
        )
    cache = _stored(forward, module, rows)
    weights = Weights.from_kv_b(weight, heads, width - cache.rope_dim)
    q, batch = query.transpose(1, 2).flatten(0, 1), step.real.batch
    if scoring.selected is not None and scoring.selected.numel():
        batch = select(batch, step.real.pack(scoring.selected.flatten(0, 1)))
    f = options.attention(scoring.scale, True, scoring.window)
    state = f(step.real.pack(q), cache, batch, weights)
    if scoring.sinks is not None:
        state = with_sinks(state, scoring.sinks, backend=options.backend)
    out = step.real.unpack(state.out, len(q), 0)
    # An indexer chooses no keys for padding. A window would need its position, which it lacks.
    padding = step.padding
    if padding is not None and scoring.selected is None and scoring.window is None:
        f = options.attention(scoring.scale, False)
        out[padding.index_on(q.device)] = f(padding.pack(q), cache, padding.batch, weights).out
    return out.reshape(requests, columns, heads, out.shape[2])


def _stored(forward: Forward, module: Any, rows: Padded) -> Cache:
    """Returns the pages that hold `rows`. Mistral Large 4's layers may read an earlier one's."""
    rope_dim = rows[1].shape[3]
    if getattr(module, "is_kv_shared_layer", False):
        earlier = forward.shared.get(rope_dim)
        if earlier is not None and earlier.pages.device == rows[0].device:
            return earlier
    cache = forward.pages().write(module.layer_idx, forward.step, rows, forward.options.backend)
    if forward.history is not None and getattr(module, "store_full_length_kv", False):
        forward.shared[rope_dim] = cache
    return cache


def require_causal(*, mask_function: Callable[..., Any], **unused: Any) -> None:
    """The mask function. Padding is already in the step, so no mask is built."""
    if mask_function is not causal_mask_function:
        raise ValueError(
            "funcmla runs causal attention, but this call asks for another pattern, such as "
            'is_causal=False; call model.set_attn_implementation("sdpa")'
        )
