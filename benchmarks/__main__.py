"""Races funcmla against whichever peers load, and checks every output against float64."""

import torch

from benchmarks import chart, command, stand_in
from benchmarks.problems import BFLOAT16_CACHE, FLOAT8_PRODUCTS
from benchmarks.results import COLUMNS, Result, cells, measure, print_summary, ratios, wrong
from benchmarks.rows import ROWS
from funcmla.doctor.timing import ceilings


def summarise(results: dict[str, Result], backends: list[str]) -> None:
    print()
    shared = {row: result for row, result in results.items() if row[0] == "X"}
    print_summary("Best peer ÷ funcmla, on shared prefixes", ratios(shared, backends))
    others = {row: result for row, result in results.items() if row[0] not in "FX"}
    without = "F and X" if shared else "F"
    print_summary(f"Best peer ÷ funcmla, without {without} rows", ratios(others, backends))
    for other, letter in (("vLLM Triton", "D"), ("FlashInfer fa2", "D"), ("FA2", "P")):
        portable = {
            row: times[other] / times["triton"]
            for row, (times, *_) in results.items()
            if row[0] == letter and {other, "triton"} <= times.keys()
        }
        print_summary(f'{other} ÷ backend "triton", {letter} rows', portable)
    for row, (times, errors, *_) in results.items():
        if BFLOAT16_CACHE in times:
            ratio = times[BFLOAT16_CACHE] / times[backends[0]]
            print(f"{row}: bfloat16 ÷ float8 cache {ratio:.2f}")
        if {"FlashMLA", FLOAT8_PRODUCTS} <= times.keys():
            ratio = times["FlashMLA"] / times[FLOAT8_PRODUCTS]
            both = f"{errors['FlashMLA']:.2e} and {errors[FLOAT8_PRODUCTS]:.2e}"
            print(f'{row}: FlashMLA ÷ products="float8" {ratio:.2f}, with errors {both}')


def main() -> None:
    parser = command.new_parser("benchmarks", __doc__, peers=True)
    parser.add_argument("rows", nargs="*", help="such as D1, or P for all the P rows; default: all")
    parser.add_argument("--backend", action="append", choices=["auto", "triton", "hopper"])
    parser.add_argument("--chart", type=command.output_file, help="draw the ratios in this SVG")
    parser.add_argument(
        "--stand-in", choices=stand_in.TARGETS, help="on sm_90, run that target's kernels instead"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in {*ROWS, *(row[0] for row in ROWS)}]:
        parser.error(f"no row {unknown[0]}; the rows are {', '.join(ROWS)}")
    if options.chart:
        chart.require_matplotlib()

    machine, backends = command.start(), options.backend or ["auto"]
    if options.stand_in:
        try:
            print(machine := f"{stand_in.stand_in_for(options.stand_in)} {machine}")
        except ValueError as error:
            parser.error(str(error))
        backends = options.backend or ["triton"]
    peers, rates = command.announced_peers(options.peers), ceilings()
    print(f"Roofline: {rates[0] / 1e6:.0f} TFLOP/s and {rates[1] / 1e3:,.0f} GB/s, measured now")
    command.print_header("Row", "Problem", *COLUMNS)
    results = {}
    for row, (description, make, arguments) in ROWS.items():
        if not options.rows or {row, row[0]} & set(options.rows):
            torch.manual_seed(0)
            problem = make(peers, *arguments)
            if options.stand_in:
                fair = {name: x for name, x in problem.peers.items() if name in stand_in.PEERS}
                problem = problem._replace(peers=fair)
            results[row] = measure(problem, backends, rates)
            command.print_row(row, description, *cells(results[row], backends))
    summarise(results, backends)
    rows = {row: result._asdict() for row, result in results.items()}
    command.save(options.json, {"machine": machine, "backends": backends, "rows": rows})
    command.exit_if_wrong(wrong(results, backends))
    if options.chart:
        chart.draw(chart.labelled(results, backends), machine, options.chart)


if __name__ == "__main__":
    main()
