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
from funcmla.kernels.device.latent_tiles import (
    KeyTile,
    load_queries,
    opaque,
    score_tile,
    store_piece,
)
from funcmla.kernels.device.mods import Rows, mask_of, remaining_scale, rescored, weigh
from funcmla.kernels.device.requests import load_page
from funcmla.kernels.device.rows import offsets
from funcmla.kernels.device.selected_work import (
    begin_lists,
    find_owner,
    keys_at,
    load_positions,
    next_list,
)
from funcmla.kernels.device.softmax import FLOOR, softmax_end
from funcmla.kernels.portable.decode import tiled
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
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, WIDTHS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STEP: tl.constexpr, EARLY: tl.constexpr,
    BRANCHES: tl.constexpr, MODS: tl.constexpr,
):  # fmt: skip
    """Unless `STEP` is 0, the rows lie that far apart, from one page to the next too.

    Only two tiles of keys fit beside 64 rows of queries, and Triton would start loading the next
    after this one's products. With `BRANCHES`, the products are inside `if`s, which it schedules
    last. Their conditions are always true, but differ, or the two would be merged: Triton does not
    divide a chain of products between warp groups.
    """
    STAGES: tl.constexpr = 2 if BRANCHES else None
    dtype: tl.constexpr = q_latent.base.dtype.element_ty
    stored_scale = 1.0 if WIDTHS.format == PLAIN else load_scale(cache_scale)
    scale *= stored_scale
    COLUMNS: tl.constexpr = WIDTHS.columns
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
            held = load_queries(q_latent, q_rope, token, head, q_live, WIDTHS)
            owner = find_owner(requests, table, token, tl.arange(0, 128))
            position, origin = token + owner.sight.shift, owner.sight.origin
            queries = Rows(owner.request, head[:, None], token, position, origin)

            top, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
            sums = tl.zeros([ROWS, COLUMNS], tl.float32)
            for first in range(piece.first_key, piece.sight.key_to, ENTRIES):
                if first > piece.first_key:
                    positions = load_positions(requests, piece, first + entry)
                count = _look_up(requests, table, owner, positions, slots, PAGE)
                upcoming = tl.load(slots + tl.arange(0, KEYS))
                for done in tl.range(0, count, KEYS, num_stages=STAGES, disable_licm=ROWS > 32):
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
                    keys = KeyTile(pages, rows, live, (page, row))
                    scores, latent = score_tile(
                        held, keys, first_column, dtype, ROWS, WIDTHS,
                        done < count if BRANCHES else None,
                    )  # fmt: skip
                    if not BRANCHES or done <= count:
                        scores = rescored(requests, scores, scale, queries, key, MODS)
                        scores = tl.where(seen, scores, -float("inf"))
                        weights, shrink, top, total = weigh(scores, scale, top, total, MODS)
                        weights, sums = weights.to(dtype), sums * shrink[:, None]
                        if BRANCHES:  # or Triton 3.9 would compute them again in a second layout
                            weights = opaque(weights)
                        sums = tl.dot(weights, latent, sums, input_precision="ieee")

            top *= remaining_scale(scale, MODS)
            norm, row_lse = softmax_end(top, total)
            result = sums * (norm * stored_scale)[:, None]
            store_piece(split, out, lse, piece, first_column, result, row_lse, LATENT)
            if requests.peaks is not None:
                peaks = requests.peaks + piece.first_row + tl.arange(0, ROWS)
                tl.atomic_max(peaks, top, q_live & (total > 0), "relaxed")


def refusal(call: Decode) -> str | None:
    """Returns None: this kernel takes every call that the compiler gives to kernels."""
    return None


def attend(launch: Launcher, target: Target, call: Decode) -> tuple[Tensor, Tensor]:
    rows, (pages, page_size, _) = call.cache.rows(), call.cache.pages.shape
    even = rows.strides[0] == page_size * rows.strides[1] and rows.strides[1] < 2**31
    constants = {"STEP": rows.strides[1] if even else 0, "EARLY": target.capability >= 90}
    decode = tiled(sparse_decode, target, call, constants)
    # A mask's own loads might not fit in shared memory with the branches' weights.
    decode.arguments["BRANCHES"] = decode.arguments["ROWS"] > 32 and call.mods.mask is None
    dtype, device = torch.int32 if pages * page_size < 2**31 else torch.int64, rows.base.device
    scratch = call.empty(math.prod(decode.grid) * 2 * LOOKED_UP, dtype=dtype, device=device)
    decode.arguments["scratch"] = dense(scratch)
    return launch_split(launch, target, call, decode)
