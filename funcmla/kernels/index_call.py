"""Launching the indexer's kernels, in a workspace whose size does not depend on the context."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.arguments import Requests, Scale, Table, View, view
from funcmla.kernels.device.index_work import SAMPLE_GAP
from funcmla.kernels.portable.index_scores import Operands, Shape, score_keys, score_ranges
from funcmla.kernels.portable.top_k import MOST_PARTS, SHORT_ROW, top_candidates, top_keys
from funcmla.kernels.runtime.launch import Launch, Launcher
from funcmla.kernels.targets import INTERPRETER, Target
from funcmla.kernels.tiles import IndexTile, index_tile, padded

MOST_KEYS = 2**18  # that are scored for a token at once
MOST_FLOATS = 34 * 2**20  # of the workspace, which holds as many tokens' scores as fit
PROGRAMS_PER_CORE = 8  # of `score_ranges`, so that requests of unequal lengths even out
TOP_K_THREADS = 256
LEAST_ROOM = 5120  # for a row's candidates; so many fit in shared memory
_E4M3 = torch.float8_e4m3fn
Best = tuple[Tensor, Tensor]


class IndexKeys(NamedTuple):
    """Keys with the scales of their blocks, or else with one scale. Float8 may be bytes."""

    keys: Tensor  # [pages, page_size, width]
    scales: Tensor | None  # [pages, page_size, blocks]
    scale: Scale
    format: int


class Index(NamedTuple):
    q: Tensor
    gates: Tensor
    keys: IndexKeys
    table: Table | None


def _operand_dtype(target: Target, call: Index) -> torch.dtype:
    """Returns the narrowest dtype that holds both the queries and the keys exactly."""
    q, (keys, scales, _, float8) = call.q.dtype, call.keys
    if scales is not None and scales.shape[2] > 1:
        return torch.float32
    if q != _E4M3:
        return q
    if keys.dtype == _E4M3 and target.converts(_E4M3) and keys.shape[2] > 16:
        return _E4M3
    return torch.float16 if float8 else keys.dtype


def obstacle(target: Target, call: Index) -> str | None:
    """Returns why no kernel can score these keys, if none can."""
    if call.keys.keys.dtype == torch.float64:
        return "the kernels do not take float64"
    _, heads, width = call.q.shape
    return None if _tile(target, call) else f"{heads} index heads {width} wide fit no kernel's tile"


def _tile(target: Target, call: Index) -> IndexTile | None:
    _, heads, width = call.q.shape
    return index_tile(target, padded(heads), padded(width), _operand_dtype(target, call).itemsize)


def _scoring(target: Target, call: Index) -> tuple[Operands, dict[str, Any], dict[str, int]]:
    """Returns what both of the scores' kernels take: operands, constants and options."""
    (_, heads, width), (keys, scales, scale, code) = call.q.shape, call.keys
    tile, dtype = _tile(target, call), _operand_dtype(target, call)
    assert tile is not None
    q = call.q.view(torch.uint8) if call.q.dtype == _E4M3 and not target.converts(_E4M3) else call.q
    name = "float8e4nv" if dtype == _E4M3 else str(dtype).removeprefix("torch.")
    shape = Shape(
        heads=heads,
        padded_heads=padded(heads),
        width=width,
        padded_width=padded(width),
        tokens=tile.columns // padded(heads),
        steps=tile.steps,
        stages=tile.stages,
        runs_in_thread=target.name in ("sm_90", "interpreter") and dtype.itemsize < 4,
        ptx=target.capability > 0,
        page=keys.shape[1],
        format=code,
        block=0 if scales is None else width // scales.shape[2],
        operands=name,
    )
    by_block = None if scales is None else view(scales)
    operands = Operands(view(q), view(call.gates), view(keys), by_block, scale, call.table)
    return operands, {"KEYS": tile.keys, "SHAPE": shape}, tile.options(target)


def _shares(target: Target, blocks: int, keys: int) -> int:
    """Returns over how many programs each block of tokens spreads its keys."""
    programs = target.cores * (1 if target == INTERPRETER else PROGRAMS_PER_CORE)
    return max(min(-(-programs // blocks), keys // 256), 1)


def _top_k_options(target: Target) -> dict[str, int]:
    lanes = 64 if target.name.startswith("gfx9") else 32
    options = {"num_warps": TOP_K_THREADS // lanes, "num_stages": 1}
    return options | {"maxnreg": 128} if target.capability else options


def _top_k_constants(target: Target) -> dict[str, Any]:
    return {"THREADS": TOP_K_THREADS, "PTX": target.capability > 0}


def _new_best(like: Tensor, k: int) -> Best:
    positions = like.new_empty((len(like), k), dtype=torch.int32)
    return positions, torch.empty_like(positions, dtype=torch.float32)


def _joined(earlier: Best, later: Best) -> Best:
    return torch.cat([earlier[0], later[0]], 1), torch.cat([earlier[1], later[1]], 1)


def best_keys(
    launch: Launcher, target: Target, call: Index, requests: Requests, k: int, longest: int
) -> Best:
    """`longest` is the most keys in any request's range."""
    tokens, tile = requests.tokens, _tile(target, call)
    assert tile is not None
    operands, constants, options = _scoring(target, call)
    most = min(-(-longest // 1024) * 1024, MOST_KEYS)
    room = min(max(-(-k // 32) * 80, LEAST_ROOM), MOST_KEYS)  # 2.5 × k, in multiples of 16
    shared_room = room if target.capability and room == LEAST_ROOM else 0
    most_parts = max(min(target.cores // tokens, MOST_PARTS.value), 1)
    parts = most_parts if most > SHORT_ROW.value else 1
    spare = MOST_PARTS.value + (0 if shared_room and most_parts == 1 else most_parts * 2 * room)
    width, widest = (keys + keys // SAMPLE_GAP.value + spare for keys in (most, MOST_KEYS))
    space = call.q.new_empty(min(tokens * widest, MOST_FLOATS), dtype=torch.float32)
    extents = call.q.new_empty(3 * tokens, dtype=torch.int32)
    rounds = -(-tokens // (len(space) // width))
    step, rows = -(-tokens // rounds), View(space, (width, 1))
    early = {"launch_pdl": True} if target.capability >= 90 else {}

    def one_pass(skipped: int, first: int, best: Best) -> None:
        stop = min(first + step, tokens)
        shared = {"requests": requests, "extents": extents}
        window = {"operands": operands, "window": (first, stop, skipped, most), "out": rows}
        grid = target.cores * tile.per_core, 1
        launch(Launch(score_keys, grid, shared | window | constants, options))
        results = {"k": k, "positions": best[0][first:], "scores": best[1][first:]}
        ranking = {"space": rows, "most": most, "room": room, "SHARED_ROOM": shared_room}
        arguments = shared | ranking | results | _top_k_constants(target) | {"EARLY": bool(early)}
        launch(Launch(top_keys, (stop - first, parts), arguments, _top_k_options(target) | early))

    so_far = None
    for skipped in range(0, longest, most):
        best = _new_best(call.q, k)
        for first in range(0, tokens, step):
            one_pass(skipped, first, best)
        so_far = best if so_far is None else keep_best(launch, target, _joined(so_far, best), k)
    assert so_far is not None
    return so_far


def keep_best(launch: Launcher, target: Target, candidates: Best, k: int) -> Best:
    """Returns the best of each token's candidates, whose real positions ascend."""
    (tokens, count), best = candidates[0].shape, _new_best(candidates[0], k)
    arguments = {
        "given_positions": candidates[0].contiguous(),
        "given_scores": candidates[1].contiguous(),
        "count": count,
        "k": k,
        "positions": best[0],
        "scores": best[1],
    } | _top_k_constants(target)
    launch(Launch(top_candidates, (tokens, 1), arguments, _top_k_options(target)))
    return best


def scores_in_ranges(
    launch: Launcher, target: Target, call: Index, starts: Tensor | None, ends: Tensor, out: Tensor
) -> None:
    """Fills each row of `out`, from column 0, with a token's scores of keys `starts` to `ends`."""
    operands, constants, options = _scoring(target, call)
    (tokens, width), table = out.shape, call.table
    requests = 1 if table is None else len(table.entries)
    reach = call.keys.keys.shape[:2].numel() if table is None else table.capacity
    each, block = tokens // requests, constants["SHAPE"].tokens * constants["SHAPE"].steps
    blocks = requests * -(-each // block)
    arguments = {
        "operands": operands,
        "starts": None if starts is None else starts.contiguous(),
        "ends": ends.contiguous(),
        "each": each,
        "reach": reach,
        "most": width,
        "out": view(out),
    }
    grid = blocks, _shares(target, blocks, min(width, reach))
    launch(Launch(score_ranges, grid, arguments | constants, options))
