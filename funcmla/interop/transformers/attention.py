"""The attention and mask functions that transformers knows as "funcmla"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from funcmla.core.torch_modes import is_tracked
from funcmla.core.weights import Weights
from funcmla.interop.transformers.expansion import checked_weight
from funcmla.interop.transformers.history import History, Padded
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.step import Step
from funcmla.interop.transformers.table import PageTable


@dataclass(frozen=True, eq=False)
class Forward:
    """What all layers of one forward share. It travels as the keyword `funcmla_forward`."""

    options: Options
    step: Step
    history: History | None
    graphs: Any = None  # a `graphs.Graphs`, if this step can be replayed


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
    **others: Any,
) -> tuple[Float[Tensor, "requests columns heads value"], None]:
    """Stores the new rows, then attends over the pages."""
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
    _check_pattern(module, attention_mask, others)
    layer, device = module.layer_idx, query.device.type
    weight = checked_weight(module, query, latent, rope)
    if not torch.is_autocast_enabled(device):
        return _attend(funcmla_forward, layer, query, (latent, rope), weight, scaling), None
    # Autocast leaves these in mixed dtypes, and would round funcmla's float32 intermediates.
    dtype = torch.get_autocast_dtype(device)
    query, latent, rope, weight = (tensor.to(dtype) for tensor in (query, latent, rope, weight))
    with torch.autocast(device, enabled=False):
        return _attend(funcmla_forward, layer, query, (latent, rope), weight, scaling), None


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


def _attend(
    forward: Forward, layer: int, query: Tensor, rows: Padded, weight: Tensor, scale: float
) -> Tensor:
    options, step = forward.options, forward.step
    requests, heads, columns, width = query.shape
    # `dcp` refuses too, but only after the write has tied the pages to the autograd graph.
    if options.group is not None and is_tracked(query, *rows, weight):
        raise ValueError(
            "a model patched with a group cannot be differentiated; call it under torch.no_grad()"
        )
    # Without a cache, the pages last for this layer alone.
    history = forward.history or History(PageTable.empty(options.page_size, options.shard))
    cache = history.write(layer, step, rows, options.backend)
    weights = Weights.from_kv_b(weight, heads, width - cache.rope_dim)
    q = query.transpose(1, 2).flatten(0, 1)
    if step.real.index is None:
        out = options.attention(scale, True)(q, cache, step.real.batch, weights).out
    else:
        out = q.new_zeros(len(q), heads, weights.uv.shape[1])
        for tokens, causal in ((step.real, True), (step.padding, False)):
            if tokens is not None:
                f = options.attention(scale, causal)
                out[tokens.index_on(q.device)] = f(tokens.pack(q), cache, tokens.batch, weights).out
    return out.reshape(requests, columns, heads, out.shape[2])


def require_causal(*, mask_function: Callable[..., Any], **unused: Any) -> None:
    """The mask function. Padding is already in the step, so no mask is built."""
    if mask_function is not causal_mask_function:
        raise ValueError(
            "funcmla runs causal attention over one sequence per row, but this call asks for "
            "another pattern: packed sequences (position_ids that restart) or is_causal=False; "
            "give each sequence its own row and an attention_mask"
        )
