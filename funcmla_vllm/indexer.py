"""The indexer's operator: it stores each token's index key, and selects the token's positions."""

from functools import cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int32, UInt8
from torch import Tensor, nn
from vllm import _custom_ops as ops
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.utils.torch_utils import direct_register_custom_op

import funcmla as fm
from funcmla_vllm import logger
from funcmla_vllm.metadata import Metadata
from funcmla_vllm.settings import Settings
from funcmla_vllm.support import INDEX_WIDTH, NO_KERNELS, refusal

OP_NAME = "vllm::funcmla_indexer"
WORKSPACE = 160 * 2**20  # bytes; the indexer's does not grow with the context
FORMAT = fm.BlockScaled(scales="page")

Queries = Float[Tensor, "tokens heads width"]
Gates = Float[Tensor, "tokens heads"]
Positions = Int32[Tensor, "most_tokens k"]


class Selector(NamedTuple):
    """The shapes of one layer's indexer."""

    k: int
    heads: int
    dtype: torch.dtype  # of the queries
    device: torch.device

    def select(
        self, q: Queries, pages: Tensor, gates: Gates, step: Metadata, out: Positions
    ) -> None:
        index, keys = _indexer(self.k, step.settings.group), _cache(pages)
        first = step.num_decode_tokens
        # A prompt's lengths are known on the host, so its work is sized by them.
        for batch, own in (
            (step.decodes, slice(first)),
            (step.prefills, slice(first, first + step.prefill_tokens)),
        ):
            if batch is not None:
                out[own] = index(q[own], keys, batch, gates[own]).positions

    def warm_up(self, settings: Settings, page_size: int) -> None:
        q = torch.empty(1, self.heads, INDEX_WIDTH, dtype=self.dtype, device=self.device)
        pages = q.new_empty(0, page_size, INDEX_WIDTH + 4, dtype=torch.uint8)
        gates = q.new_empty(1, self.heads, dtype=torch.float32)
        index = _indexer(self.k, settings.group)
        options = {"shard": settings.shard, "log": logger.info}
        if not index.warm_up(q, _cache(pages), gates, settings.limits, **options) and q.is_cuda:
            raise ValueError(refusal(NO_KERNELS))


@cache
def _indexer(k: int, group: Any) -> Any:
    return fm.indexer(k, group=group)


def _cache(pages: UInt8[Tensor, "pages page_size 132"]) -> fm.Cache:
    return fm.Cache(pages, latent_dim=INDEX_WIDTH, rope_dim=0, format=FORMAT)


def _store_and_select(q: Tensor, key: Tensor, gates: Tensor, out: Tensor, name: str) -> None:
    step, layer, pages, slots = get_attention_context(name)
    if step is None:
        # vLLM's profiling run. A selection has four bytes for a position, and four for its score.
        q.new_empty(WORKSPACE + 8 * len(q) * layer.selector.k, dtype=torch.uint8)
        return
    if slots is not None:
        count = min(len(slots), len(key))  # either may be padded
        key = key[:count].bfloat16()  # vLLM's kernel accepts other dtypes, but misreads them
        ops.indexer_k_quant_and_cache(key, pages, slots[:count], INDEX_WIDTH, "ue8m0")
    layer.selector.select(q, pages, gates, step, out)


direct_register_custom_op(
    OP_NAME.removeprefix("vllm::"),
    eager_break_during_capture(_store_and_select),
    mutates_args=["out"],
    fake_impl=lambda *_, **__: None,
)


class IndexerOp(SparseAttnIndexer):
    """Takes the place of vLLM's operator, whose very constructor needs DeepGEMM."""

    def __init__(self, index_cache: Any, *others: Any) -> None:
        nn.Module.__init__(self)
        self.cache_name: str = index_cache.prefix
        self.topk_indices_buffer: Positions = others[-1]

    def forward(
        self, hidden: Tensor, q: Queries, key: Float[Tensor, "tokens width"], gates: Gates
    ) -> Positions:
        torch.ops.vllm.funcmla_indexer(q, key, gates, self.topk_indices_buffer, self.cache_name)
        return self.topk_indices_buffer
