"""The MLA prefill backend, for attention backends that leave the chunks to vLLM."""

from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import funcmla as fm
from funcmla_vllm import NAME

Keys = Float[Tensor, "keys heads width"]
Queries = Float[Tensor, "tokens heads width"]
WithLse = tuple[Float[Tensor, "tokens heads value"], Float[Tensor, "heads tokens"]]


class PrefillBackend(MLAPrefillBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    def run_prefill_new_tokens(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        return_softmax_lse: bool,
        out: None = None,
        output_scale: None = None,
    ) -> Tensor | WithLse:
        step = self._prefill_metadata
        starts = step.query_start_loc
        state = self._attend(q, k, v, starts, starts, step.max_query_len, causal=True)
        return state if return_softmax_lse else state[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Queries, k: Keys, v: Keys, out: None = None
    ) -> WithLse:
        starts = chunk.query_start_loc, chunk.cu_seq_lens
        return self._attend(q, k, v, *starts, chunk.max_query_len, causal=False)

    def _attend(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        query_start: Tensor,
        key_start: Tensor,
        longest: int,
        causal: bool,
    ) -> WithLse:
        out, lse = fm.varlen_attention(
            q, k, v, query_start, key_start, max_query_len=longest, scale=self.scale, causal=causal
        )
        return out, lse.T
