"""vLLM's generic DeepSeek models, built around funcmla's indexer and sparse attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import (
    DeepseekV2ForCausalLM,
    DeepSeekV2FusedQkvAProjLinear,
)
from vllm.model_executor.models.utils import compute_skip_topk_layers, pp_splits_layer_sharing

from funcmla_vllm import support
from funcmla_vllm.backend import IndexBackend, SparseBackend
from funcmla_vllm.index_inputs import UnroundedIndexer, query_dtype
from funcmla_vllm.indexer import OP_NAME, IndexerOp, Selector


def build_model(config: VllmConfig, prefix: str) -> nn.Module:
    support.check_sparse_config(config)
    _mark_shared_layers(config.model_config.hf_config)
    return _build(DeepseekV2ForCausalLM, config, prefix)


def build_mtp_head(config: VllmConfig, prefix: str) -> nn.Module:
    support.check_sparse_config(config)
    return _build(DeepSeekMTP, config, prefix)


def _mark_shared_layers(model: Any) -> None:
    """Of the ways to say which layers reuse a selection, the generic model knows only some."""
    shared, count = compute_skip_topk_layers(model), model.num_hidden_layers
    if 0 in shared:
        raise ValueError(support.refusal("this model's first layer has no indexer"))
    if pp_splits_layer_sharing(count, range(count), shared):
        raise ValueError(
            support.refusal(
                "--pipeline-parallel-size parts layers that share a selection; set "
                "VLLM_PP_LAYER_PARTITION so that each stage starts at a layer with an indexer"
            )
        )
    model.index_topk_pattern = "".join("S" if i in shared else "F" for i in range(count))


def _build(generic: Any, config: VllmConfig, prefix: str) -> nn.Module:
    with _our_layers():
        model: nn.Module = generic(vllm_config=config, prefix=prefix)
    layers: list[Any] = [*model.modules()]
    for layer in layers:
        if isinstance(layer, MultiHeadLatentAttentionWrapper):
            _connect(layer)
        elif isinstance(layer, DeepSeekV2FusedQkvAProjLinear) and envs.VLLM_BATCH_INVARIANT:
            layer._use_min_latency_gemm = False  # a kernel for steps of up to 16 tokens
    # Like vLLM's indexer, ours must stay out of piecewise graphs, as it reads each step's batch.
    splits = config.compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in splits and OP_NAME not in splits:
        splits.append(OP_NAME)
    return model


@contextmanager
def _our_layers() -> Iterator[None]:
    """The registration is undone, since another engine in this process may want vLLM's indexer."""
    before, building = dict(op_registry_oot), support.building_sparse.set(True)
    op_registry_oot["SparseAttnIndexer"] = IndexerOp
    try:
        yield
    finally:
        del op_registry_oot["SparseAttnIndexer"]
        op_registry_oot.update(before)
        support.building_sparse.reset(building)


def _connect(layer: Any) -> None:
    attention, indexer = layer.mla_attn, layer.indexer
    attention.attn_backend = SparseBackend
    # vLLM points an MTP head at the model's buffer by this name, but only in modules.
    attention.topk_indices_buffer = attention.impl.first_buffer
    if indexer is None:
        return
    like = indexer.wk_weights_proj.weight
    dtype = query_dtype(indexer, like.dtype)
    if dtype == like.dtype:
        layer.indexer = UnroundedIndexer(indexer)
    device = indexer.topk_indices_buffer.device
    indexer.k_cache.selector = Selector(indexer.topk_tokens, indexer.n_head, dtype, device)
    indexer.k_cache.get_attn_backend = lambda: IndexBackend
