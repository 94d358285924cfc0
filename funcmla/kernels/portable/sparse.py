"""Absorbed attention in which each token reads the rows that its own list names."""

import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import walking, write_record
from funcmla.kernels.device.formats import PLAIN, load_scale
from funcmla.kernels.device.latent_tiles import KeyTile, load_queries, score_tile, store_piece
from funcmla.kernels.device.mods import Rows, mask_of, remaining_scale, rescored, weigh
from funcmla.kernels.device.requests import load_page
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.selected_work import (
    begin_lists,
    find_owner,
    keys_at,
    load_positions,
    next_list,
    tiles_in_use,
)
from funcmla.kernels.device.softmax import FLOOR, softmax_end
from funcmla.kernels.portable.decode import tiled
from funcmla.kernels.runtime.launch import Launcher
from funcmla.kernels.targets import Target


@triton.jit
def _look_up(requests, table, owner, positions, PAGE: tl.constexpr):
    """Returns the keys at some positions, with -1 for those not seen, and their pages."""
    key = keys_at(requests, owner.sight, positions)
    return key, load_page(table, owner.request, tl.maximum(key, 0) // PAGE, key >= 0)


@triton.jit
def sparse_decode(
    q_latent, q_rope, pages, cache_scale, requests, table, split, out, lse, scale,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, WIDTHS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = q_latent.base.dtype.element_ty
    stored_scale = 1.0 if WIDTHS.format == PLAIN else load_scale(cache_scale)
    scale *= stored_scale
    COLUMNS: tl.constexpr = WIDTHS.columns
    ACROSS: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    first_column = tl.program_id(0) % ACROSS * COLUMNS
    walk = begin_lists(split, tl.program_id(0) // ACROSS)
    while walking(walk, requests):
        piece, extent, walk = next_list(walk, requests, split, ROWS, KEYS)
        if piece.tiles > 0:
            token, entry = piece.request, piece.first_key + tl.arange(0, KEYS)
            first = load_positions(requests, piece, entry)
            positions = load_positions(requests, piece, entry + KEYS)
            head = piece.first_row - token * requests.heads + tl.arange(0, ROWS)
            q_live = tl.arange(0, ROWS) < piece.rows
            owner = find_owner(requests, table, token, tl.arange(0, 128))
            next_key, page = _look_up(requests, table, owner, first, PAGE)
            held = load_queries(q_latent, q_rope, token, head, q_live, WIDTHS)
            tiles = tiles_in_use(requests, piece, tl.arange(0, 512), KEYS)
            position, origin = token + owner.sight.shift, owner.sight.origin
            queries = Rows(owner.request, head[:, None], token, position, origin)

            top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
            sums = tl.zeros([ROWS, COLUMNS], tl.float32)
            for done in tl.range(0, tiles * KEYS, KEYS, disable_licm=ROWS > 32):
                key, live = tl.maximum(next_key, 0), next_key >= 0
                seen = live[None, :]
                if MODS.mask is not None:
                    seen &= mask_of(requests, queries, key[None, :], MODS) & q_live[:, None]
                    live = tl.max(seen.to(tl.int32), 0) > 0  # a hidden row may hold NaN
                keys = KeyTile(pages, offsets(pages, page, key % PAGE), live, (page, key % PAGE))
                # The loop carries pages one tile ahead and positions two, so no load waits.
                next_key, page = _look_up(requests, table, owner, positions, PAGE)
                positions = load_positions(requests, piece, entry + done + 2 * KEYS)
                scores, latent = score_tile(held, keys, first_column, dtype, ROWS, WIDTHS)
                scores = rescored(requests, scores, scale, queries, key[None, :], MODS)
                scores = tl.where(seen, scores, -float("inf"))
                weights, shrink, top, total = weigh(scores, scale, top, total, MODS)
                sums = tl.dot(
                    weights.to(dtype), latent, sums * shrink[:, None], input_precision="ieee"
                )

            top *= remaining_scale(scale, MODS)
            norm, row_lse = softmax_end(top, total)
            result = sums * (norm * stored_scale)[:, None]
            store_piece(split, out, lse, piece, first_column, result, row_lse, LATENT)
            write_record(split, walk, piece, extent)
            if requests.peaks is not None:
                peaks = requests.peaks + piece.first_row + tl.arange(0, ROWS)
                tl.atomic_max(peaks, top, q_live & (total > 0), "relaxed")


def refusal(call: Decode) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    return launch_split(launch, target, call, tiled(sparse_decode, target, call, {}))
