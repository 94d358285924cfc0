"""What happens before and after a patched decoder's forward."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from funcmla.core.shard import Shard
from funcmla.interop.transformers.attention import Forward
from funcmla.interop.transformers.cache import PagedCache, check_cache, make_paged
from funcmla.interop.transformers.documents import find_documents, has_offsets
from funcmla.interop.transformers.graphs import graphs_for
from funcmla.interop.transformers.history import History
from funcmla.interop.transformers.masks import sparse_masks
from funcmla.interop.transformers.models import DENSE, SPARSE, check_patched
from funcmla.interop.transformers.options import IMPLEMENTATION, Options
from funcmla.interop.transformers.step import Step
from funcmla.interop.transformers.table import Mask, PageTable
from funcmla.interop.transformers.unpaged import Unpaged

Arguments = dict[str, Any]

# transformers renamed this argument, and later releases take both names.
CACHE_NAMES = ("cache", "past_key_values")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def begin_forward(
    decoder: Any, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[tuple[()], Arguments] | None:
    """Pages the cache, and plans the step that every layer will run."""
    if decoder.config._attn_implementation != IMPLEMENTATION:
        return None
    if args:
        kwargs = dict(**dict(zip(_parameters(decoder), args, strict=False)), **kwargs)
    inputs = [kwargs[key] for key in ("input_ids", "inputs_embeds") if kwargs.get(key) is not None]
    if len(inputs) != 1:
        return None  # The model's own error says what is wrong.
    _check_arguments(decoder, kwargs)
    check_patched(decoder)
    options: Options = decoder.funcmla_options
    requests, new = inputs[0].shape[:2]
    cache = _cache_of(decoder, kwargs)
    columns = 0 if cache is None else int(cache.get_seq_length())
    real = _read_mask(kwargs.get("attention_mask"), requests, columns, new)
    kind = type(decoder.config).model_type
    training = not columns and _needs_gradients(decoder, inputs[0])
    cached = cache is not None
    documents = find_documents(decoder.config, kwargs, real, cached=cached, training=training)
    if kind in SPARSE:
        kwargs = {**kwargs, "attention_mask": sparse_masks(decoder.config, inputs[0], kwargs, real)}
    elif kind in DENSE and not cached and kwargs.get("attention_mask") is None:
        # Given no mask, the model would look for documents too, and ask for a mask between them.
        kwargs = {**kwargs, "attention_mask": inputs[0].new_ones(requests, new, dtype=torch.bool)}
    sequences = requests if documents is None else len(documents)
    past = PageTable.empty(options.page_size, options.shard, sequences)
    history = None
    if cache is not None:
        if not isinstance(cache, PagedCache):
            cache = make_paged(cache, real[:, :columns], decoder, options)
        history = cache.history
        if columns:
            _check_ranks(history.table.shard, options.shard)
            _follow_mask(history, real[:, :columns])
        else:
            history.restart(past)
        past = history.table
    step = Step.after(past, real) if documents is None else Step.packed(past, documents)
    needs_pages = columns or kind in SPARSE or options.group is not None
    unpaged = None if needs_pages else Unpaged(step, training)
    graphs = graphs_for(options, step, history, inputs[0])
    forward = Forward(options, step, history, graphs, unpaged)
    if history is not None:
        history.in_forward = True
    return (), {**kwargs, "funcmla_forward": forward}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def end_forward(decoder: Any, args: tuple[Any, ...], kwargs: Arguments, output: object) -> None:
    """Counts the new tokens as cached, unless the forward raised and so has no output."""
    forward = kwargs.get("funcmla_forward")
    if forward is not None and forward.history is not None:
        forward.history.in_forward = False
        if output is not None:
            forward.history.table = forward.step.table


def _needs_gradients(decoder: Any, inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and (
        inputs.requires_grad or any(weight.requires_grad for weight in decoder.parameters())
    )


def _parameters(decoder: Any) -> list[str]:
    return list(inspect.signature(type(decoder).forward).parameters)[1:]


def _check_arguments(decoder: Any, kwargs: Arguments) -> None:
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise ValueError(
            "funcmla never forms the attention weights, so it cannot honour output_attentions; "
            'call model.set_attn_implementation("eager") to see them'
        )


def _cache_of(decoder: Any, kwargs: Arguments) -> DynamicCache | None:
    """The caller's cache, or if the model would create one, a new one, put in `kwargs`."""
    given = [kwargs[name] for name in CACHE_NAMES if kwargs.get(name) is not None]
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled():
        if given:
            raise ValueError(
                "gradient checkpointing runs each layer twice, so it cannot extend a cache; "
                "pass no cache, or call model.gradient_checkpointing_disable()"
            )
        return None
    if given:
        return check_cache(given[0], decoder)
    if has_offsets(kwargs):
        kwargs["use_cache"] = False  # No later step could continue a row of several documents.
    use_cache = kwargs.get("use_cache")
    if not (decoder.config.use_cache if use_cache is None else use_cache):
        return None
    for name in CACHE_NAMES:
        kwargs.pop(name, None)
    cache = kwargs[next(filter(CACHE_NAMES.__contains__, _parameters(decoder)))] = DynamicCache()
    return cache


def _read_mask(mask: object, requests: int, past: int, new: int) -> Mask:
    """The padding mask on the host. This is the forward's only wait for the device."""
    shape = requests, past + new
    if mask is None:
        return np.broadcast_to(np.True_, shape)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        found = f"a {mask.ndim}-D mask" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be a 2-D padding mask, got {found}; "
            "funcmla applies the causal mask itself and takes no custom one"
        )
    if len(mask) not in (1, requests) or mask.shape[1] < past + new:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; for {past} cached and {new} new "
            f"tokens it must be {list(shape)}"
        )
    return np.broadcast_to((mask[:, : past + new] != 0).cpu().numpy(), shape)


def _check_ranks(held: Shard, wanted: Shard) -> None:
    if (held.rank, held.world) != (wanted.rank, wanted.world):
        raise ValueError(
            f"the cache was filled by rank {held.rank} of {held.world}, but the model runs as rank "
            f"{wanted.rank} of {wanted.world}; patch it with the same group, or start a new cache"
        )


def _follow_mask(history: History, past: Mask) -> None:
    """Makes the history hold exactly the tokens that the mask's earlier columns show."""
    table = history.table
    if len(past) != len(table.real):
        raise ValueError(
            f"the cache holds {len(table.real)} sequences but the input has {len(past)}; "
            "use cache.batch_repeat_interleave or cache.batch_select_indices first"
        )
    if np.array_equal(past, table.real):
        return
    if len(revealed := np.argwhere(past & ~table.real)):
        raise ValueError(
            f"column {revealed[0, 1]} of row {revealed[0, 0]} was masked earlier, so the cache "
            "does not hold it; pass an attention_mask that still masks the cached padding"
        )
    if table.shard.world > 1:
        row, column = np.argwhere(table.real & ~past)[0]
        raise ValueError(
            f"attention_mask hides column {column} of row {row}, which is cached; closing the gap "
            "would move keys between ranks, so start a new cache with this mask"
        )
    history.refill(past, ((layer, history.read(layer)) for layer in history.layers))
