"""The most memory that a call to `mla` can hold, whatever its batch."""

from typing import NamedTuple

import torch

from funcmla.compiler.jit import Jit
from funcmla.core import checks
from funcmla.core.attention import Attention
from funcmla.core.cache import Cache, stored_width
from funcmla.core.limits import Limits
from funcmla.core.weights import Weights
from funcmla.kernels.prefill_parts import most_rows
from funcmla.kernels.targets import TARGETS, target_of
from funcmla.kernels.tiles import (
    MOST_MASK_BYTES,
    decode_workspace,
    selection_workspace,
    tree_workspace,
)
from funcmla.transforms.absorb import Absorb
from funcmla.transforms.chunked import Chunked
from funcmla.transforms.dcp import MovingKeys, MovingStates
from funcmla.transforms.route import Route
from funcmla.transforms.sharing_cost import MOST_ROWS

FLOAT32, INDEX = 4, 8
# For the small tensors of a call, and for the allocator's rounding of each tensor.
SPARE = 2**16


class _Options(NamedTuple):
    """Those of `mla`'s arguments on which its memory depends."""

    max_keys: int | None  # None if it is invariant, and so never expands
    masked: bool
    world: int  # 0 without a group
    sharded_heads: bool


def workspace_bound(
    mla: Jit, cache: Cache, weights: Weights, limits: Limits, *, selected: int = 0
) -> int:
    """The bytes that no call to `mla` exceeds in kernels, for any `host_batch` within `limits`.

    `mla` must come from `fm.mla`. The bound includes the result, and the batch's plans. Only the
    shapes and dtypes of `cache` and `weights` are read, so the cache may have no pages.
    `selected` is the most keys that a batch will `select` for each token.

    >>> import funcmla as fm
    >>> _, cache, _, weights = fm.testing.Case(query_lens=(1,), seq_lens=(9,)).inputs()
    >>> limits = fm.Limits(tokens=8192, requests=256, seq_len=32768)
    >>> fm.workspace_bound(fm.mla(scale=0.1), cache, weights, limits) < 2**30
    True
    """
    options = _options_of(mla)
    _check_model(mla, cache, weights)
    heads, nope, _ = weights.uk.shape
    rows = checks.instance("limits", limits, Limits).tokens * heads
    size, value = weights.uk.itemsize, weights.uv.shape[1]
    # Interleaved requests are copied apart, and their results are joined and put back in order.
    # A kernel may copy queries that were not, for their layout.
    queries = rows * (nope + cache.rope_dim) * size
    new_rows = limits.tokens * (cache.latent_dim + cache.rope_dim) * size
    joining = 3 * rows * (value * size + FLOAT32)
    forms = (form(options, cache, weights, limits, rows) for form in (_absorbed, _expanded))
    # The lists may be copied for their layout, and again to pack a rank's own keys.
    lists = 2 * limits.tokens * checks.integer("selected", selected) * FLOAT32
    lists += selection_workspace(_cores(cache), cache.latent_dim) if selected else 0
    held = queries + new_rows + lists + _plans(options, cache, limits)
    most = max(joining, *forms)
    if limits.prefixes and options.max_keys:
        most += _sharing(options, cache, weights, limits) + 2 * _plans(options, cache, limits)
    return held + most + SPARE


def _options_of(mla: object) -> _Options:
    invariant = getattr(mla, "invariant", False)
    match getattr(mla, "f", None):
        case Route(Absorb(Attention()), Chunked(Attention(scoring), max_keys)):
            return _Options(max_keys, scoring.mask_mod is not None, 0, False)
        case Route(
            Absorb(MovingStates(Attention())),
            Chunked(MovingKeys(Attention(scoring), group, sharded_heads), max_keys),
        ):
            return _Options(max_keys, scoring.mask_mod is not None, group.size(), sharded_heads)
        case Absorb(Attention(scoring)) if invariant:
            return _Options(None, scoring.mask_mod is not None, 0, False)
        case Absorb(MovingStates(Attention(scoring), group, sharded_heads)) if invariant:
            return _Options(None, scoring.mask_mod is not None, group.size(), sharded_heads)
    raise TypeError(
        f"workspace_bound takes a function from mla(...), got {mla!r}; for one batch of any other, "
        "use jit(f).lower(...).workspace_bytes"
    )


def _check_model(mla: Jit, cache: Cache, weights: Weights) -> None:
    """Raises unless kernels could run these together, as the bound would then be too small."""
    mla.check_cache(checks.instance("cache", cache, Cache))
    uk = checks.instance("weights", weights, Weights).uk
    if mla.backend == "torch" or uk.dtype == torch.float64:
        cause = 'backend="torch"' if mla.backend == "torch" else "float64"
        raise ValueError(
            f"workspace_bound is for kernels, but {cause} runs in PyTorch; for one batch, "
            "use mla.lower(...).workspace_bytes"
        )
    if uk.shape[2] != cache.latent_dim:
        raise ValueError(
            f"weights has latent width {uk.shape[2]} but cache has {cache.latent_dim}; "
            "give those of one layer"
        )
    if uk.dtype != cache.pages.dtype and not cache.quantized:
        raise TypeError(
            f"weights has dtype {uk.dtype} but cache.pages has {cache.pages.dtype}; "
            "cast them to one dtype"
        )


def _cores(cache: Cache) -> int:
    device = cache.pages.device
    targets = [target_of(device)] if device.type == "cuda" else TARGETS.values()
    return max(target.cores for target in targets)


def _absorbed(options: _Options, cache: Cache, weights: Weights, limits: Limits, rows: int) -> int:
    size, latent, world = weights.uk.itemsize, cache.latent_dim, options.world
    query, state = (latent + cache.rope_dim) * size, latent * size + FLOAT32
    # The absorbed queries, their state, and the result.
    each_row = latent * size + state + weights.uv.shape[1] * size
    if options.sharded_heads:
        # Every rank's queries and their copy; every rank's state as made, sent and received.
        each_row += (1 + 2 * world) * query + 3 * world * state
    elif world:
        each_row += (2 + world) * state
    spans = 4 * FLOAT32 * limits.requests
    if options.max_keys is None:
        partial_states = tree_workspace(_cores(cache), latent, limits.requests * limits.seq_len)
    else:
        partial_states = decode_workspace(_cores(cache), latent)
    return rows * each_row + partial_states + spans + 256 * world


def _expanded(options: _Options, cache: Cache, weights: Weights, limits: Limits, rows: int) -> int:
    if options.max_keys is None:
        return 0
    (heads, nope, latent), value, size = weights.uk.shape, weights.uv.shape[1], weights.uk.itemsize
    width, expansion = latent + cache.rope_dim, heads * (nope + value) * size
    # Each rank pads each request, by less than a page.
    longest = limits.seq_len + options.world * cache.page_size
    keys = min(options.max_keys, limits.requests * longest)
    each_key = width * size + INDEX + expansion
    if options.world:
        # This chunk's stored rows and the next one's, as sent and as received.
        each_key += 2 * 2 * (stored_width(cache) * cache.pages.itemsize + INDEX)
    states = rows * (value * FLOAT32 + value * size + 2 * FLOAT32)
    states += most_rows(rows, _cores(cache)) * (value + 2) * FLOAT32
    mask_bits = min((limits.tokens + 128) * (keys // 8 + 32), MOST_MASK_BYTES)
    spans = 4 * FLOAT32 * (limits.tokens + limits.requests)
    joined_weights = latent * expansion
    return states + keys * each_key + joined_weights + options.masked * (mask_bits + spans)


def _sharing(options: _Options, cache: Cache, weights: Weights, limits: Limits) -> int:
    """Returns the most that using a prefix adds to either form."""
    (heads, nope, latent), size = weights.uk.shape, weights.uk.itemsize
    rows, world = limits.tokens * heads, max(options.world, 1)
    # Inside `absorb`: the queries' copy, and the own, copied, shared and merged float32 states.
    absorbed = min(rows * world if options.sharded_heads else rows, MOST_ROWS * limits.requests)
    absorbed *= (latent + cache.rope_dim) * size + 4 * (latent + 1) * FLOAT32
    # Around `route` the same, and the states that `route` joins are float32 too.
    routed = rows * ((nope + cache.rope_dim) * size + 5 * (weights.uv.shape[1] + 1) * FLOAT32)
    # The groups' rows of the table.
    table = limits.requests * 2 * (limits.seq_len // cache.page_size + 1) * FLOAT32
    return max(absorbed, routed) + table


def _plans(options: _Options, cache: Cache, limits: Limits) -> int:
    """Returns the bytes of the lengths and indices that a batch uploads and keeps."""
    padded = limits.requests * (limits.seq_len + options.world * cache.page_size)
    chunks = 2 * padded // options.max_keys + 1 if options.max_keys else 1
    # Under `dcp` or a mask, each chunk uploads more lengths, and the allocator rounds each up.
    uploads = 1 + 2 * (options.world > 0) + options.masked
    lengths = 32 * (2 * limits.requests + chunks) * uploads + 512 * chunks * (uploads - 1)
    return lengths + 4 * INDEX * limits.tokens
