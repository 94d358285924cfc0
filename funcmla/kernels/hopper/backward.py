"""The gradients of attention on Hopper. `device/backward_work.py` has the plan.

Two groups hold 64 rows each, and share the tiles that one more warp loads. One group's arithmetic
runs beside the other's products.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from funcmla.kernels.backward_call import Backward, Parts, launch_both
from funcmla.kernels.device.backward_work import (
    find_job,
    in_sight,
    queries_of,
    slot_count,
    tile_counts,
    tile_start,
    tile_weights,
    walk_in_slot,
)
from funcmla.kernels.device.requests import clamp
from funcmla.kernels.device.rows import store_view
from funcmla.kernels.hopper.barriers import barriers, signal, wait_for, wait_until_free
from funcmla.kernels.hopper.compat import barrier
from funcmla.kernels.hopper.copies import as_stored
from funcmla.kernels.hopper.descriptors import describable, describe, load_tile
from funcmla.kernels.hopper.layouts import (
    TILE,
    VECTOR,
    accumulator,
    each_column,
    each_row,
    keys_from,
    pack,
    threads,
)
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import Target
from funcmla.kernels.tiles import padded

STAGES = gl.constexpr(3)


class Shared(NamedTuple):
    """`held` and `walked` have a ring for each of the content, the value and any rope."""

    held: Any
    held_loaded: Any
    walked: Any
    sums: Any  # for each stage, the walked queries' LSEs and then their deltas
    loaded: Any
    freed: Any


@gluon.jit
def _rings(parts, COUNT: gl.constexpr):
    rings = ()
    for i in gl.static_range(len(parts)):
        part = parts[i]
        rings += (gl.allocate_shared_memory(part.dtype, [COUNT, 64, part.block_shape[4]], TILE),)
    return rings


@gluon.jit
def _load_parts(rings, at, loaded, parts, heads, row, live):
    ROPE: gl.constexpr = rings[2].shape[2] if len(rings) > 2 else 0
    mbarrier.expect(loaded, 64 * 2 * (rings[0].shape[2] + rings[1].shape[2] + ROPE))
    for i in gl.static_range(len(rings)):
        load_tile(parts[i], heads[i // 2], row, clamp(live, 0, 64), 0, loaded, rings[i].index(at))


@gluon.jit
def _load_sums(sums, requests, head, token, stop):
    at = sums + 2 * (head.to(gl.int64) * requests.tokens + token)
    return gl.load(at, token < stop, float("inf")), gl.load(at + 1, token < stop, 0.0)


@gluon.jit
def _load(
    shared, queries, keys, sums, requests, packed, walk, head,
    HEADS: gl.constexpr, BY_KEY: gl.constexpr,
):  # fmt: skip
    groups = head // packed.content_heads, head // packed.rope_heads
    for group in range(2):
        first, live = walk.first + 64 * group, walk.count - 64 * group
        loaded = shared.held_loaded.index(group)
        if BY_KEY:
            _load_parts(shared.held, group, loaded, keys, groups, walk.key_base + first, live)
        else:
            _load_parts(shared.held, group, loaded, queries, (head, head), first, live)
    counts, step = tile_counts(walk, 64), 0
    for own in range(head, head + HEADS):
        for n in range(counts[0]):
            at = gl.where(
                n < counts[2],
                tile_start(walk, counts, n, 64, False, BY_KEY),
                tile_start(walk, counts, n - counts[2], 64, True, BY_KEY),
            )
            stage, live = step % STAGES, walk.stop - at
            loaded = shared.loaded.index(stage)
            if BY_KEY:
                token = at + gl.arange(0, 64, gl.BlockedLayout([2], [32], [1], [0]))
                lse, delta = _load_sums(sums, requests, own, token, walk.stop)
                wait_until_free(shared.freed, step)
                shared.sums.index(2 * stage).store(lse)
                shared.sums.index(2 * stage + 1).store(delta)
                barrier()
                _load_parts(shared.walked, stage, loaded, queries, (own, own), at, live)
            else:
                wait_until_free(shared.freed, step)
                _load_parts(shared.walked, stage, loaded, keys, groups, walk.key_base + at, live)
            step += 1


@gluon.jit
def _add_product(weights, tile, total):
    operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    weights = gl.convert_layout(weights, operand, assert_trivial=True)
    return warpgroup_mma(weights, tile, total, is_async=True)


@gluon.jit
def _start_products(held, walked, PARTS: gl.constexpr):
    total = _zeros(64)
    for i in gl.static_range(len(PARTS)):
        if PARTS[i] < len(held):
            rows = walked[PARTS[i]].permute((1, 0))
            total = warpgroup_mma(held[PARTS[i]], rows, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def _in_turn(held, walked, delta, CROWDED: gl.constexpr):
    """Returns the products, and the weights' gradient less `delta`, for a program that holds keys.

    Its sums leave only one tile's room in the registers that the matrix units can use. A score mod
    leaves no other room either, so the first tile then waits in 16 bits, if those cannot overflow.
    """
    NARROW: gl.constexpr = CROWDED and walked[0].dtype == gl.bfloat16
    d_weights = warpgroup_mma_wait(0, deps=[_start_products(held, walked, (1,))])
    d_weights -= delta.load(each_column(accumulator(64)))[None, :]
    # These waits keep the arithmetic out of the next product's time.
    waiting = warpgroup_mma_wait(0, deps=[pack(d_weights, gl.bfloat16) if NARROW else d_weights])
    products, waiting = warpgroup_mma_wait(0, deps=[_start_products(held, walked, (0, 2)), waiting])
    if NARROW:
        both = gl.join(waiting << 16, waiting & -65536).reshape([64, 64])
        waiting = gl.convert_layout(both.to(gl.float32, bitcast=True), accumulator(64), True)
    return products, waiting


@gluon.jit
def _step(
    shared, requests, walk, held, own_sums, head, totals, step, at, scale,
    GROUP: gl.constexpr, MODS: gl.constexpr, BY_KEY: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    layout: gl.constexpr = accumulator(64)
    stage, walked = step % STAGES, ()
    for i in gl.static_range(len(held)):
        walked += (shared.walked[i].index(stage),)
    own = (walk.first + GROUP * 64 + gl.arange(0, 64, each_row(layout)))[:, None]
    wait_for(shared.loaded, step)
    if BY_KEY:
        delta = shared.sums.index(2 * stage + 1)
        products, d_weights = _in_turn(held, walked, delta, MODS.score is not None)
        token, key = keys_from(at, products), own
        lse = shared.sums.index(2 * stage).load(each_column(layout))[None, :]
    else:
        products = _start_products(held, walked, (0, 2))
        d_weights = _start_products(held, walked, (1,))
        products = warpgroup_mma_wait(1, deps=[products])
        token, key, lse = own, keys_from(at, products), own_sums[0]
    shown = in_sight(requests, walk, token, key, BY_KEY) if MASKED else None
    rows = queries_of(walk, token, head)
    weights, sloped = tile_weights(requests, products, lse, rows, key, shown, scale, MODS)
    if not BY_KEY:
        d_weights, sloped = warpgroup_mma_wait(0, deps=[d_weights, sloped])
        d_weights -= own_sums[1]

    d_content, d_value, d_rope = totals
    weights, d_scores = weights.to(walked[0].dtype), (sloped * d_weights).to(walked[0].dtype)
    if BY_KEY:
        d_value = _add_product(weights, walked[1], d_value)
    d_content = _add_product(d_scores, walked[0], d_content)
    if len(held) > 2:
        d_rope = _add_product(d_scores, walked[2], d_rope)
    if BY_KEY:
        d_content, d_value, d_rope = warpgroup_mma_wait(0, deps=[d_content, d_value, d_rope])
    else:
        d_content, d_rope = warpgroup_mma_wait(0, deps=[d_content, d_rope])
    signal(shared.freed, step)
    return d_content, d_value, d_rope


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros([64, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def _store(gradient, walk, head, total, WIDTH: gl.constexpr, GROUP: gl.constexpr, first):
    if gradient is not None:
        values = as_stored(total, gradient.base.dtype.element_ty)
        row = GROUP * 64 + gl.arange(0, 64, each_row(values.type.layout))
        columns = gl.arange(0, total.shape[1], each_column(values.type.layout))
        store_view(gradient, first + row, head, row < walk.count, columns, values, WIDTH)


@gluon.jit
def _differentiate(
    shared, sums, gradients, requests, walk, head, scale, WIDTHS: gl.constexpr,
    HEADS: gl.constexpr, GROUP: gl.constexpr, MODS: gl.constexpr, BY_KEY: gl.constexpr,
):  # fmt: skip
    token = walk.first + GROUP * 64 + gl.arange(0, 64, each_row(accumulator(64)))[:, None]
    own_sums = None if BY_KEY else _load_sums(sums, requests, head, token, walk.first + walk.count)
    wait_for(shared.held_loaded, GROUP)
    held = ()
    for i in gl.static_range(len(shared.held)):
        held += (shared.held[i].index(GROUP),)
    totals = _zeros(shared.held[0].shape[2]), _zeros(shared.held[1].shape[2]), _zeros(64)
    counts, step = tile_counts(walk, 64), 0
    for own in range(head, head + HEADS):
        for masked in gl.static_range(2):
            for n in range(counts[0] - counts[2] if masked else counts[2]):
                at = tile_start(walk, counts, n, 64, masked, BY_KEY)
                totals = _step(
                    shared, requests, walk, held, own_sums, own, totals, step, at, scale,
                    GROUP, MODS, BY_KEY, masked,
                )  # fmt: skip
                step += 1
    first = walk.first + walk.key_base if BY_KEY else walk.first
    _store(gradients[0], walk, head // HEADS, totals[0] * scale, WIDTHS[0], GROUP, first)
    _store(gradients[1], walk, head // HEADS, totals[2] * scale, WIDTHS[1], GROUP, first)
    _store(gradients[2], walk, head // HEADS, totals[1], WIDTHS[2], GROUP, first)


@gluon.jit
def ragged_backward(
    q_content, q_rope, d_out, k_content, k_rope, value, sums, gradients, requests, packed, scale,
    CONTENT: gl.constexpr, ROPE: gl.constexpr, VALUE: gl.constexpr, HEADS: gl.constexpr,
    MODS: gl.constexpr, BY_KEY: gl.constexpr,
):  # fmt: skip
    """A program takes `HEADS` query heads, one after another."""
    WIDTHS: gl.constexpr = CONTENT, ROPE, VALUE
    slots = slot_count(requests, packed, 128, BY_KEY)
    slot, unit = find_job(gl.program_id(0), slots, packed.band, BY_KEY)
    walk = walk_in_slot(requests, packed, slot, threads(), 128, BY_KEY)
    head = unit * HEADS
    queries = (q_content, d_out, q_rope) if ROPE else (q_content, d_out)
    keys = (k_content, value, k_rope) if ROPE else (k_content, value)
    shared = Shared(
        _rings(keys, 2),
        barriers(2),
        _rings(keys, STAGES),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, 64], VECTOR),
        barriers(STAGES),
        barriers(STAGES, ARRIVALS=2),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (shared, sums, gradients, requests, walk, head, scale,
                              WIDTHS, HEADS, gl.constexpr(0), MODS, BY_KEY)),
            (_differentiate, (shared, sums, gradients, requests, walk, head, scale,
                              WIDTHS, HEADS, gl.constexpr(1), MODS, BY_KEY)),
            (_load, (shared, queries, keys, sums, requests, packed, walk, head, HEADS, BY_KEY)),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip


def refusal(call: Backward) -> str | None:
    """Returns why this kernel cannot take the call, if it cannot."""
    (content, rope, value), parts = call.widths, (*call.queries, *call.keys)
    if call.keys.value is None:
        return "the form is absorbed"
    if call.keys.value.dtype not in (torch.bfloat16, torch.float16):
        return "the queries are not bfloat16 or float16"
    if max(content, 2 * rope, value) > 128:
        return "no tile of these widths fits"
    aligned = all(part is not None and describable(part) for part in parts)
    return None if aligned else "the rows are not aligned to 16 bytes"


def attend(launch: Launcher, target: Target, call: Backward) -> None:

    def described(parts: Parts, *names: str) -> dict[str, Any]:
        return {
            name: describe(part, 0, 64, max(padded(part.shape[2]), 64))
            for name, part in zip(names, parts, strict=True)
            if part is not None
        }

    arguments = described(call.queries, "q_content", "q_rope", "d_out")
    arguments |= described(call.keys, "k_content", "k_rope", "value")
    heads = 1, call.sharing

    def start(by_key: bool, programs: int, shared: dict[str, Any]) -> None:
        given = arguments | shared | {"HEADS": heads[by_key]}
        launch(Launch(ragged_backward, (programs, 1), given, {"num_warps": 4, "maxnreg": 168}))

    launch_both(launch, call, lambda by_key: (128, heads[by_key]), start)
