"""Putting funcmla into a model."""

import copy
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from funcmla.core.groups import as_group
from funcmla.interop.transformers.attention import attend, require_causal
from funcmla.interop.transformers.expansion import keep_latent, skip_expansion
from funcmla.interop.transformers.graphs import forward_or_replay
from funcmla.interop.transformers.hooks import begin_forward, end_forward
from funcmla.interop.transformers.indexer import check_indexer, indexer_of, replace_forward
from funcmla.interop.transformers.models import attention_modules, decoder_of
from funcmla.interop.transformers.options import IMPLEMENTATION, Options
from funcmla.interop.transformers.replayable import OwnForward
from funcmla.layer.hf_models import warn_of_mistral_scale

Model = TypeVar("Model", bound=nn.Module)
_keep_latent = keep_latent  # Models that version 0.1.0 pickled look for it here.

# On import, so that a patched model also works in the process that unpickles it.
AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, require_causal)


def patch(
    model: Model,
    *,
    page_size: int = 64,
    max_keys: int = 16384,
    backend: str = "auto",
    group: object = None,
    interleave: int = 1,
    cuda_graphs: bool = True,
) -> Model:
    """Gives an MLA model funcmla's attention and a paged latent cache, and returns it.

    `forward` and `generate` are called as before. Decode reads pages of `page_size` rows in place,
    and prefill expands at most `max_keys` keys at a time. `backend` is that of `funcmla.mla`.
    A sparse model also gets funcmla's indexer. In a hybrid, linear attention stays as it is.

    It trains on padded or packed batches, with or without peft's adapters on any layer.

    With a `group`, as in `funcmla.dcp`, every rank runs the same model on the same inputs and
    stores only its shard of the cache. Positions are dealt to the ranks in runs of `interleave`.

    With `cuda_graphs`, each layer's decode step is captured once and then replayed.

    Any other model, or a bad option, raises and leaves the model unchanged. Patching again
    replaces the options; `model.set_attn_implementation("sdpa")` goes back to stock attention.
    """
    ranks = None if group is None else as_group(group)
    options = Options(page_size, max_keys, backend, ranks, interleave, cuda_graphs)
    decoder = decoder_of(model)
    modules = attention_modules(decoder)
    indexers = [found for module in modules if (found := indexer_of(module)) is not None]
    for indexer in indexers:
        check_indexer(indexer, options)
    if type(decoder.config).model_type == "mistral4":
        warn_of_mistral_scale(modules[0].scaling, modules[0].qk_head_dim)
    if not hasattr(decoder, "funcmla_options"):
        decoder.register_forward_pre_hook(begin_forward, with_kwargs=True)
        decoder.register_forward_hook(end_forward, with_kwargs=True, always_call=True)
    for module in modules:
        skip_expansion(module)
    for indexer in indexers:
        replace_forward(indexer)
    for module in (*decoder.layers, *modules):
        # One that is already replaced, as accelerate does to move tensors, stays as it is.
        vars(module).setdefault("forward", OwnForward(forward_or_replay, module))
    _copy_configs(model)
    decoder.funcmla_options = options
    for module in (decoder, *modules):
        module.config._attn_implementation = IMPLEMENTATION
    return model


def _copy_configs(model: nn.Module) -> None:
    """The choice of attention lives in the config, which other models may share."""
    copies: dict[int, Any] = {}
    modules: list[Any] = list(model.modules())
    for module in modules:
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
