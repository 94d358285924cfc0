"""Draws best peer ÷ funcmla for each row, from the JSON that `python -m benchmarks` wrote."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.command import input_file, output_file
from benchmarks.problems import FLOAT8_PRODUCTS
from benchmarks.results import Result, ratios
from benchmarks.rows import ROWS

# Mid tones on no background read on light and dark pages alike.
INK, AHEAD, BEHIND = "#737d8a", "#2f81d6", "#d9772b"
STYLE = {
    "svg.fonttype": "none",  # text, which is far smaller than outlines
    "svg.hashsalt": "funcmla",  # otherwise the ids are random
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        sys.exit("The chart needs matplotlib: pip install -e '.[bench]'")


def labelled(results: Mapping[str, Result], backends: list[str]) -> dict[str, float]:
    """Each bar's ratio. A float8 row has a second bar, for float8 products."""
    found = {}
    for row, ratio in ratios(results, backends).items():
        if row[0] == "X":  # they do less work than the peers, and would dwarf the other bars
            continue
        found[f"{ROWS[row][0]} ({row})"] = ratio
        if FLOAT8_PRODUCTS in (times := results[row].times):
            gain = times[backends[0]] / times[FLOAT8_PRODUCTS]
            found[f'{row} with products="float8"'] = ratio * gain
    return found


def draw(found: Mapping[str, float], machine: str, path: Path) -> None:
    if not found:
        sys.exit("No peer ran, so there is no ratio to draw.")
    import matplotlib.style
    from matplotlib.figure import Figure

    values = list(found.values())
    with matplotlib.style.context(STYLE, after_reset=True):
        figure = Figure(figsize=(7.5, 0.9 + 0.23 * len(found)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            list(found),
            [value - 1 for value in values],
            left=1,
            height=0.68,
            color=[AHEAD if value >= 1 else BEHIND for value in values],
        )
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
        axes.axvline(1, color=INK, linewidth=1)
        low, high = min(0.9, *values), max(1.1, *values)
        axes.set_xlim(low - (high - low) / 10, high + (high - low) / 10)
        axes.set_ylim(len(found) - 0.4, -0.6)
        axes.set_xlabel("Best peer's time ÷ funcmla's: above 1, funcmla is faster")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        figure.supxlabel(machine, fontsize=8)
        figure.savefig(
            path, format="svg", transparent=True, metadata={"Date": None, "Creator": None}
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=input_file, help="from python -m benchmarks --json")
    parser.add_argument("svg", type=output_file)
    options = parser.parse_args()
    require_matplotlib()
    try:
        report = json.loads(options.results.read_text())
        results = {row: Result(**report["rows"][row]) for row in ROWS if row in report["rows"]}
        found, machine = labelled(results, report["backends"]), report["machine"]
    except (ValueError, KeyError, TypeError):
        parser.error(f"{options.results} was not written by python -m benchmarks --json")
    draw(found, machine, options.svg)


if __name__ == "__main__":
    main()
