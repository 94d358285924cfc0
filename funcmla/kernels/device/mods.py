"""Applying `mask_mod` and `score_mod` to a tile of scores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from funcmla.kernels.device.requests import global_position, load_span
from funcmla.kernels.device.softmax import rounded, unscaled_step


class Rows(NamedTuple):
    """A tile's queries. All of this broadcasts against its scores, as keys must."""

    request: Any
    head: Any
    token: Any
    position: Any
    origin: Any  # the local key from which the kernel counts


@triton.jit
def decode_rows(requests, piece, row):
    token, head = row // requests.heads, row % requests.heads
    return Rows(piece.request, head, token, token + piece.sight.shift, piece.sight.origin)


@triton.jit
def prefill_rows(block, token):
    return Rows(block.request, block.head, token, token + block.sight.shift, block.sight.origin)


@triton.jit
def _indices(requests, rows, key):
    request, head = rows.request + requests.mods.first_request, rows.head + requests.mods.first_head
    return request, head, rows.position, global_position(requests, key + rows.origin)


@triton.jit
def rescored(requests, scores, scale, rows, key, MODS: tl.constexpr):
    """Returns the scores after the score mod, or unchanged if there is none.

    A mod's results are divided by `MODS.cap` if it has one.
    """
    if MODS.score is not None:
        request, head, q_pos, k_pos = _indices(requests, rows, key)
        changed = MODS.score(requests.mods.score, scores, scale, request, head, q_pos, k_pos)
        scores, _ = tl.broadcast(tl.cast(changed, tl.float32), scores)
        if MODS.cap == 0:
            scores = rounded(scores)
    return scores


@triton.jit
def score_slope(requests, scores, scale, rows, key, MODS: tl.constexpr):
    """Returns the score mod's derivative in the scaled score."""
    request, head, q_pos, k_pos = _indices(requests, rows, key)
    return MODS.slope(requests.mods.score, scores, scale, request, head, q_pos, k_pos)


@triton.jit
def mask_of(requests, rows, key, MODS: tl.constexpr):
    request, head, q_pos, k_pos = _indices(requests, rows, key)
    return MODS.mask(requests.mods.mask, request, head, q_pos, k_pos)


@triton.jit
def masked(requests, scores, rows, key, MODS: tl.constexpr):
    if MODS.mask is not None:
        scores = tl.where(mask_of(requests, rows, key, MODS), scores, -float("inf"))
    return scores


@triton.jit
def load_stencil(requests, token, at, KEYS: tl.constexpr):
    """Returns each row's mask bits for a tile, as a tuple of words. `token` is [rows, 1]."""
    bits, width = requests.stencil
    first, words = bits + token.to(tl.int64) * width + at // 32, ()
    for i in tl.static_range((KEYS + 31) // 32):
        words += (tl.load(first + i) >> (at % 32 if KEYS < 32 else 0),)
    return words


@triton.jit
def stencil_bits(words, column):
    """Returns the stencil's bit for each row and column, which is 0 where the key is hidden.

    `column` is [1, keys], and only its bits 1 and 2 differ between threads.
    """
    word, _ = tl.broadcast(words[0], column)
    for i in tl.static_range(1, len(words)):
        word = tl.where(column // 32 == i, words[i], word)
    return (word >> (column & 6)) & (1 << (column & 25))


@triton.jit
def remaining_scale(scale, MODS: tl.constexpr):
    """Returns what the scores from `rescored` are still to be multiplied by."""
    if MODS.score is None:
        return scale
    else:
        return tl.cast(MODS.cap if MODS.cap != 0 else 1.0, tl.float32)


@triton.jit
def weigh(scores, scale, top, total, MODS: tl.constexpr):
    """Takes a softmax step on scores from `rescored`. `top` still lacks `remaining_scale`."""
    return unscaled_step(scores, remaining_scale(scale, MODS), top, total)


@triton.jit
def clear_keys(requests, piece, seen_by_all, MODS: tl.constexpr):
    """Returns the range of keys that every row of a piece is known to see, which need no mask."""
    first = piece.sight.key_from
    if requests.spans is not None:
        _, _, first, stop = load_span(requests, piece.request, piece.request < requests.size)
        seen_by_all = tl.minimum(seen_by_all, stop)
    elif MODS.mask is not None:
        seen_by_all *= 0
    return first, seen_by_all
