"""Races FUNCMLA against vLLM's own MLA backends. It needs vLLM, and about 60 GB of GPU memory.

Every engine has a process of its own. They start together, and then take turns at each repeat.
"""

import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks.command import new_parser, print_header, print_row, save, start
from benchmarks.engine.loads import LOADS
from benchmarks.engine.model import save_model
from benchmarks.engine.processes import Engine, launch

OURS, PEERS = "FUNCMLA", ("FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA")
LAYERS = {16: 16, 128: 4}  # for each number of heads


def race(engines: list[Engine], load: str, repeats: int) -> dict[str, list[float]]:
    for engine in engines:
        engine.ask(load)
    times: dict[str, list[float]] = {engine.name: [] for engine in engines}
    for turn in range(repeats):
        first = turn % len(engines)
        for engine in engines[first:] + engines[:first]:
            times[engine.name].append(engine.ask("time"))
    for engine in engines:
        engine.ask("rest")
    return times


def main() -> None:
    parser = new_parser("benchmarks.engine", __doc__)
    parser.add_argument("--heads", type=int, nargs="+", choices=LAYERS, default=[*LAYERS])
    parser.add_argument("--against", nargs="+", default=PEERS, help="vLLM's backends")
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", default="", help="run the loads whose names hold this text")
    parser.add_argument("--compile", action="store_true", help="use vLLM's compiler too")
    arguments = parser.parse_args()
    if not (loads := [load for load in LOADS if arguments.only in load]):
        parser.error(f"no load's name holds {arguments.only!r}; the loads are {'; '.join(LOADS)}")
    report: dict[str, Any] = {"machine": start()}
    names, ratios = [OURS, *arguments.against], []
    with tempfile.TemporaryDirectory() as folder:
        engines = {}
        for heads in arguments.heads:
            model = save_model(Path(folder, str(heads)), LAYERS[heads], 1024, heads)
            engines[heads] = [
                launch(model, LAYERS[heads], name, arguments.compile) for name in names
            ]
        for group in engines.values():
            for engine in group:
                engine.answer()
    for heads, group in engines.items():
        found = report[f"{heads} heads"] = {"first requests": group[0].ask("first requests")}
        print_header(f"{heads} heads, ms", *names, "Ratio")
        for load in loads:
            found[load] = race(group, load, arguments.repeats)
            ours, *peers = medians = [median(found[load][name]) for name in names]
            ratios.append(min(peers) / ours)
            print_row(load, *(f"{1e3 * x:.1f}" for x in medians), f"{ratios[-1]:.2f}")
        slowest, warm = (1e3 * x for x in found["first requests"].values())
        print(f"\nSlowest of the first 100 requests: {slowest:.0f} ms; when warm, {warm:.0f} ms")
        save(arguments.json, report)
        for engine in group:
            engine.pipe.send(None)
    mean, least = geometric_mean(ratios), min(ratios)
    print(f"\nBest peer ÷ {OURS}: geometric mean {mean:.2f}, minimum {least:.2f}")


if __name__ == "__main__":
    main()
