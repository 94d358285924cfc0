"""Finding the prefix that a step's decodes share. vLLM 0.35 always reports its length as 0."""

from dataclasses import dataclass

from jaxtyping import Int32
from torch import Tensor
from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.attention.backend import CommonAttentionMetadata

from funcmla_vllm.settings import chosen_options

# Looking for a prefix adds launches to every layer, which a small step would notice.
FEWEST_REQUESTS = 16
FEWEST_EAGER_KEYS = 2**20  # without a CUDA graph, those launches take the host's time too
MOST_ROWS = 48  # a request's heads × new tokens; more leave little of a 64-row tile to fill


def may_share(config: VllmConfig, heads: int) -> bool:
    wanted = chosen_options(config).shared_prefix and config.cache_config.enable_prefix_caching
    large = config.scheduler_config.max_num_seqs >= FEWEST_REQUESTS
    return bool(wanted and large and heads <= MOST_ROWS)


def is_worth_looking(config: VllmConfig, step: CommonAttentionMetadata, heads: int) -> bool:
    """A graph is captured for a number of requests, and then replayed at any length."""
    requests, graphs = step.num_reqs, config.compilation_config
    if requests < FEWEST_REQUESTS or heads * step.max_query_len > MOST_ROWS:
        return False
    captured = (
        graphs.cudagraph_mode.has_full_cudagraphs()
        and requests <= (graphs.max_decode_cudagraph_capture_requests or requests)
        and step.num_actual_tokens <= decode_cudagraph_capture_max_tokens(graphs)
    )
    return bool(captured or requests * step.max_seq_len >= FEWEST_EAGER_KEYS)


@dataclass
class CommonPrefix:
    table: Int32[Tensor, "requests table_width"]
    seq_lens: Int32[Tensor, " requests"]
    page_size: int
    length: Int32[Tensor, ""]
    first_layer: object = None

    def find(self, layer: object) -> None:
        """The step's first layer writes `length`, for itself and the others.

        That puts the search inside any graph, since vLLM replays some without building metadata.
        """
        if self.first_layer is None or self.first_layer is layer:
            self.first_layer = layer
            same = (self.table == self.table[0]) | (self.seq_lens == 0)[:, None]
            self.length.copy_(same.all(0).cumprod(0).sum() * self.page_size)
