"""Multi-head Latent Attention as pure functions and composable transforms."""

import importlib
from types import ModuleType

from funcmla.compiler import custom_ops as _custom_ops  # noqa: F401  (registers them)
from funcmla.compiler.ahead_of_time import Compiled
from funcmla.compiler.functions import (
    append,
    gather,
    merge,
    ring_shift,
    varlen_attention,
    with_sinks,
)
from funcmla.compiler.indexer import indexer
from funcmla.compiler.jit import jit
from funcmla.compiler.lowered import Lowered, Step
from funcmla.compiler.preset import mla
from funcmla.compiler.warm_up import warm_up
from funcmla.compiler.workspace import workspace_bound
from funcmla.core.attention import attention
from funcmla.core.batch import Batch, device_batch, host_batch
from funcmla.core.block_scaled import BlockScaled
from funcmla.core.cache import Cache
from funcmla.core.drawings import draw_mask
from funcmla.core.indexing import Selection
from funcmla.core.limits import Limits
from funcmla.core.mods import alibi, sliding_window, soft_cap, tree_mask
from funcmla.core.paging import slots
from funcmla.core.picture import Picture
from funcmla.core.plan import Plan, Span, plan_chunks
from funcmla.core.prefix_search import find_prefixes
from funcmla.core.prefixes import Prefix
from funcmla.core.rope import Rope, Yarn
from funcmla.core.selection import select
from funcmla.core.shard import Shard
from funcmla.core.state import State
from funcmla.core.weights import Weights
from funcmla.layer.checkpoint import load_layer
from funcmla.layer.config import LayerConfig
from funcmla.layer.forward import mla_layer
from funcmla.layer.indexing import index_layer
from funcmla.layer.packed import packed_layer
from funcmla.layer.params import IndexedLayerParams, LayerParams, split_heads
from funcmla.transforms.absorb import absorb
from funcmla.transforms.chunked import chunked
from funcmla.transforms.dcp import dcp
from funcmla.transforms.partition import Lengths, Part, partition
from funcmla.transforms.rank_gradients import summed_gradient
from funcmla.transforms.route import route
from funcmla.transforms.shared_prefix import shared_prefix
from funcmla.transforms.verify_ranks import verify_ranks

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "BlockScaled",
    "Cache",
    "Compiled",
    "IndexedLayerParams",
    "LayerConfig",
    "LayerParams",
    "Lengths",
    "Limits",
    "Lowered",
    "Part",
    "Picture",
    "Plan",
    "Prefix",
    "Rope",
    "Selection",
    "Shard",
    "Span",
    "State",
    "Step",
    "Weights",
    "Yarn",
    "absorb",
    "alibi",
    "append",
    "attention",
    "chunked",
    "dcp",
    "device_batch",
    "draw_mask",
    "find_prefixes",
    "gather",
    "host_batch",
    "index_layer",
    "indexer",
    "jit",
    "load_layer",
    "merge",
    "mla",
    "mla_layer",
    "packed_layer",
    "partition",
    "plan_chunks",
    "ring_shift",
    "route",
    "select",
    "shared_prefix",
    "sliding_window",
    "slots",
    "soft_cap",
    "split_heads",
    "summed_gradient",
    "tree_mask",
    "varlen_attention",
    "verify_ranks",
    "warm_up",
    "with_sinks",
    "workspace_bound",
]


def __getattr__(name: str) -> ModuleType:
    """`funcmla.interop` and `funcmla.testing` are imported when first used."""
    if name in ("interop", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
