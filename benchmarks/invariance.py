"""What `invariant=True` costs, against the default mode's absorbed form."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

import funcmla as fm
from benchmarks import command
from benchmarks.inputs import ints, normal, paged
from benchmarks.peers import SCALE
from benchmarks.results import is_wrong, relative_error
from benchmarks.rows import RAGGED
from funcmla.doctor.timing import race


class Row(NamedTuple):
    about: str
    heads: int
    new: int
    lengths: Sequence[int]
    weights: bool = False
    float8: bool = False
    selected: int = 0


ROWS = {
    "D1": Row("16 heads, 128 × 4,096", 16, 1, [4096] * 128),
    "D2": Row("16 heads, 32 × 1,024", 16, 1, [1024] * 32),
    "D3": Row("16 heads, 1 × 32,768", 16, 1, [32768]),
    "D4": Row("16 heads, 64 from 256 to 65,536", 16, 1, RAGGED),
    "D7": Row("128 heads, 128 × 4,096", 128, 1, [4096] * 128),
    "D8": Row("128 heads, 2 new, 64 × 8,192", 128, 2, [8192] * 64),
    "D9": Row("128 heads, 1 × 32,768", 128, 1, [32768]),
    "F1": Row("D1, float8 cache", 16, 1, [4096] * 128, float8=True),
    "F2": Row("D7, float8 cache", 128, 1, [4096] * 128, float8=True),
    "V1": Row("16 heads, 8 prompts of 1,024", 16, 1024, [1024] * 8, weights=True),
    "V2": Row("16 heads, a prompt of 8,192", 16, 8192, [8192], weights=True),
    "V3": Row("128 heads, a prompt of 4,096", 128, 4096, [4096], weights=True),
    "V4": Row("16 heads, 2,048 new on 32,768", 16, 2048, [34816], weights=True),
    "V5": Row("128 heads, 512 new on 16,384", 128, 512, [16896], weights=True),
    "V6": Row("128 heads, 32 prompts of 128", 128, 128, [128] * 32, weights=True),
    "V7": Row("128 heads, 100 × 5,000", 128, 1, [5000] * 100, weights=True),
    "V8": Row("128 heads, 1 × 2,048", 128, 1, [2048], weights=True),
    "V9": Row("16 heads, 32 × 32,768, 2,048 selected", 16, 1, [32768] * 32, selected=2048),
}


def calls_of(row: Row, backend: str) -> dict[str, Callable[[], fm.State]]:
    """A prompt is also run by `mla`, which expands it where that is faster."""
    (pages, table), count = paged(row.lengths, 64), len(row.lengths)
    pages = pages.to(torch.float8_e4m3fn) if row.float8 else pages
    cache, tokens = fm.Cache(pages, latent_dim=512, rope_dim=64), count * row.new
    q, weights = normal(tokens, row.heads, 192 if row.weights else 576), None
    if row.weights:
        weights = fm.Weights.from_kv_b(normal(row.heads * 256, 512) / 512**0.5, row.heads, 128)
    starts = ints([*accumulate([row.new] * count, initial=0)])
    batch = fm.device_batch(starts, ints(row.lengths), table, tokens=tokens, max_query_len=row.new)
    if row.selected:
        order = torch.rand(tokens, min(row.lengths), device=q.device).argsort()
        batch = fm.select(batch, order[:, : row.selected].sort().values.int())
    calls = {
        name: partial(fm.mla(SCALE, backend=backend, invariant=invariant), q, cache, batch, weights)
        for name, invariant in (("default", False), ("invariant", True))
    }
    if row.weights and row.new > 1:
        on_host = fm.host_batch([row.new] * count, row.lengths, table)
        calls["routed"] = partial(fm.mla(SCALE, backend=backend), q, cache, on_host, weights)
    return dict(calls)


def main() -> None:
    parser = command.new_parser("benchmarks.invariance", __doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (all)")
    parser.add_argument("--backend", default="auto", choices=["auto", "triton", "hopper"])
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}")
    machine, report, wrong = command.start(), {}, []
    command.print_header("Row", "Problem", "Absorbed µs", "Invariant µs", "Ratio", "Default mla µs")
    for name in options.rows or ROWS:
        calls = calls_of(ROWS[name], options.backend)
        error = relative_error(calls["invariant"]().out, calls["default"]().out.double())
        wrong += [name] * is_wrong([error])
        times = report[name] = race(dict(calls))
        default, invariant = times["default"], times["invariant"]
        cells = f"{default:,.1f}", f"{invariant:,.1f}", f"{invariant / default:.2f}"
        routed = f"{times['routed']:,.0f}" if "routed" in times else ""
        command.print_row(name, ROWS[name].about, *cells, routed)
    command.save(options.json, {"machine": machine, "problems": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
