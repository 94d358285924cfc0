"""Races sparse attention and the indexer against their peers, and checks them against float64."""

import torch

from benchmarks import command
from benchmarks.results import COLUMNS, Result, cells, measure, print_summary, ratios, wrong
from benchmarks.sparse.peers import IndexPeers
from benchmarks.sparse.rows import ATTENTION, INDEXER, PACKED, ROWS, describe, problem
from funcmla.doctor.timing import ceilings

GROUPS = {
    "bfloat16, one token": [row for row, x in ATTENTION.items() if x[1] * x[2] == 1],
    "bfloat16, up to 64 heads": [r for r, x in ATTENTION.items() if x[1] * x[2] > 1 and x[0] <= 64],
    "bfloat16, 128 heads": [row for row, x in ATTENTION.items() if x[0] == 128],
    "656-byte rows, 8 and 16 heads": [row for row, x in PACKED.items() if x[0] <= 16],
    "656-byte rows, 64 and 128 heads": [row for row, x in PACKED.items() if x[0] > 16],
    "logits and top-k": [*INDEXER],
}


def summarise(results: dict[str, Result], backends: list[str]) -> None:
    for first in range(len(backends)):
        order = backends[first:] + backends[:first]
        print(f'\nBest peer ÷ backend "{order[0]}"')
        for title, rows in GROUPS.items():
            print_summary(title, ratios({r: results[r] for r in rows if r in results}, order))


def main() -> None:
    parser = command.new_parser("benchmarks.sparse", __doc__, peers=True)
    parser.add_argument("rows", nargs="*", help="such as S1, or S for all the S rows; default: all")
    parser.add_argument("--backend", action="append", choices=["auto", "triton", "hopper"])
    archive = "an archive from python -m benchmarks.sparse.pack_peers"
    parser.add_argument("--index-peers", type=command.input_file, help=archive)
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in {*ROWS, *(row[0] for row in ROWS)}]:
        parser.error(f"no row {unknown[0]}; the rows are {', '.join(ROWS)}")

    machine, backends = command.start(), options.backend or ["auto"]
    peers, rates = (
        (command.announced_peers(options.peers), IndexPeers(options.index_peers)),
        ceilings(),
    )
    if peers[1].deep_gemm is None:
        print("Missing: DeepGEMM (vllm is not installed, and --index-peers is not given)")
    command.print_header("Row", "Heads; requests × tokens; context", *COLUMNS)
    results = {}
    for row in ROWS:
        if not options.rows or {row, row[0]} & set(options.rows):
            torch.manual_seed(0)
            results[row] = measure(problem(row, *peers), backends, rates)
            command.print_row(row, describe(row), *cells(results[row], backends))
    summarise(results, backends)
    rows = {row: result._asdict() for row, result in results.items()}
    command.save(options.json, {"machine": machine, "backends": backends, "rows": rows})
    command.exit_if_wrong(wrong(results, backends))


if __name__ == "__main__":
    main()
