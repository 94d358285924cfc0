"""Absorbed attention in which each token reads the rows that its own list names."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcmla.kernels.arguments import dense
from funcmla.kernels.decode_call import Decode, launch_split
from funcmla.kernels.device.decode_work import walking
from funcmla.kernels.device.dependent_launch import let_next_kernel_start
from funcmla.kernels.device.formats import PLAIN, load_scale
from funcmla.kernels.device.latent_sums import attend_tile, empty_state, store_piece
from funcmla.kernels.device.latent_tiles import KeyTile, as_loaded, load_queries
from funcmla.kernels.device.mods import Rows, mask_of
from funcmla.kernels.device.requests import load_page
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.selected_work import (
    begin_lists,
    find_owner,
    keys_at,
    load_positions,
    next_list,
)
from funcmla.kernels.portable.tiling import has_pairs, tile_for, tiled
from funcmla.kernels.runtime.launch import Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import LOOKED_UP

ENTRIES = tl.constexpr(LOOKED_UP)


@triton.jit
def _look_up(requests, table, owner, positions, slots, PAGE: tl.constexpr):
    """Writes the positions' slots and keys, and returns the entries up to the last real one.

    In the loop over tiles, each thread would repeat this for every row that it helps to load. A
    skipped entry's key is -1. Its slot is that of a real entry, so that loads need no mask.
    """
    key, entry = keys_at(requests, owner.sight, positions), tl.arange(0, ENTRIES)
    page = load_page(table, owner.request, key.to(tl.uint32) // PAGE, key >= 0)
    slot = page.to(slots.dtype.element_ty) * PAGE + (key.to(tl.uint32) % PAGE).to(tl.int32)
    count = tl.max(tl.where(key >= 0, entry + 1, 0), 0)
    slot = tl.where(key >= 0, slot, tl.max(tl.where(key >= 0, slot, 0), 0))
    tl.debug_barrier()
    tl.store(slots + entry, slot)
    tl.store(slots + ENTRIES + entry, key)
    tl.debug_barrier()
    return count


@triton.jit
def sparse_decode(
    q_latent, q_rope, pages, cache_scale, requests, table, split, out, lse, scale, scratch,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, TILING: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STRIDE: tl.constexpr, EARLY: tl.constexpr,
    MODS: tl.constexpr,
):  # fmt: skip
    """Unless `STRIDE` is 0, the rows lie that far apart, from one page to the next too."""
    STAGES: tl.constexpr = 2 if TILING.branches else None
    STEP: tl.constexpr = STRIDE // 2 if TILING.pairs else STRIDE
    dtype: tl.constexpr = q_latent.base.dtype.element_ty
    stored_scale = 1.0 if TILING.format == PLAIN else load_scale(cache_scale)
    scale *= stored_scale
    pages = as_loaded(pages, TILING)
    COLUMNS: tl.constexpr = TILING.columns * TILING.blocks
    ACROSS: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    first_column = tl.program_id(0) % ACROSS * COLUMNS
    slots = scratch.base + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * ENTRIES
    if EARLY:
        let_next_kernel_start()
    walk = begin_lists(split, tl.program_id(0) // ACROSS)
    while walking(walk, requests):
        piece, walk = next_list(walk, requests, split, ROWS, KEYS)
        if piece.tiles > 0:
            token, entry = piece.request, tl.arange(0, ENTRIES)
            positions = load_positions(requests, piece, piece.first_key + entry)
            head = piece.first_row - token * requests.heads + tl.arange(0, ROWS)
            q_live = tl.arange(0, ROWS) < piece.rows
            held = load_queries(q_latent, q_rope, token, head, q_live, TILING)
            owner = find_owner(requests, table, token, tl.arange(0, 128))
            position, origin = token + owner.sight.shift, owner.sight.origin
            queries = Rows(owner.request, head[:, None], token, position, origin)

            state = empty_state(held, ROWS, KEYS, TILING)
            for first in range(piece.first_key, piece.sight.key_to, ENTRIES):
                if first > piece.first_key:
                    positions = load_positions(requests, piece, first + entry)
                count = _look_up(requests, table, owner, positions, slots, PAGE)
                upcoming = tl.load(slots + tl.arange(0, KEYS))
                for done in tl.range(
                    0, count, KEYS, num_stages=STAGES, disable_licm=TILING.crowded
                ):
                    slot, at = upcoming, slots + done + tl.arange(0, KEYS)
                    # The loop carries the next tile's slots, so the tile's loads never wait.
                    upcoming = tl.load(at + KEYS)
                    key = tl.load(at + ENTRIES)[None, :]
                    live, seen, key = slot == slot, key >= 0, tl.maximum(key, 0)
                    if MODS.mask is not None:
                        seen &= mask_of(requests, queries, key, MODS) & q_live[:, None]
                        live = tl.max(seen.to(tl.int32), 0) > 0  # a hidden row may hold NaN
                    page, row = (slot * 0, slot) if STEP else (slot // PAGE, slot % PAGE)
                    rows = row.to(tl.int64) * STEP if STEP else offsets(pages, page, row)
                    state = attend_tile(
                        state, held, KeyTile(pages, rows, live, (page, row)), first_column, done,
                        requests, queries, key, seen, False, scale, dtype, TILING, MODS,
                    )  # fmt: skip

            top, has_keys = store_piece(
                state, split, out, lse, piece, first_column, scale, stored_scale, TILING, MODS
            )
            if requests.peaks is not None:
                peaks = requests.peaks + piece.first_row + tl.arange(0, ROWS)
                tl.atomic_max(peaks, top, q_live & has_keys, "relaxed")


def refusal(call: Decode) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    rows, (pages, page_size, _) = call.cache.rows(), call.cache.pages.shape
    even = rows.strides[0] == page_size * rows.strides[1] and rows.strides[1] < 2**31
    constants = {"STRIDE": rows.strides[1] if even else 0, "EARLY": target.capability >= 90}
    # Converted queries would be register operands of Hopper's products; see `paged_decode`.
    heads = min(call.requests.heads, 32) if has_pairs(call) else call.requests.heads
    decode = tiled(sparse_decode, target, call, tile_for(target, call, heads), constants)
    dtype, device = torch.int32 if pages * page_size < 2**31 else torch.int64, rows.base.device
    scratch = call.empty(math.prod(decode.grid) * 2 * LOOKED_UP, dtype=dtype, device=device)
    decode.arguments["scratch"] = dense(scratch)
    return launch_split(launch, target, call, decode)
