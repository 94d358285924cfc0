"""What the benchmarks make of their measurements, which needs no GPU."""

import importlib
import math
import random

import pytest
import torch

from benchmarks import sweep
from benchmarks.__main__ import summarise
from benchmarks.results import Result, ratios, wrong


def result(times, **errors):
    return Result(times, dict.fromkeys(times, 2e-3) | errors, floor=1)


def test_the_ratio_is_against_the_fastest_peer_that_is_right():
    times = {"auto": 10, "triton": 5, "broken": 1, "fast": 8, "slow": 20}
    results = {"raced": result(times, broken=math.nan), "alone": result({"auto": 10})}
    assert ratios(results, ["auto", "triton"]) == {"raced": 0.8}


@pytest.mark.parametrize("error", [0.1, math.nan])
def test_a_wrong_output_of_any_backend_is_reported(error):
    times = {"auto": 1, "triton": 1, "peer": 1}
    results = {"ours": result(times, triton=error), "theirs": result(times, peer=error)}
    assert wrong(results, ["auto", "triton"]) == ["ours"]


def test_the_summary_takes_each_figure_from_its_own_rows(capsys):
    results = {
        "D1": result({"auto": 10, "triton": 10, "FA3": 5, "vLLM Triton": 40}),
        "D7": result({"auto": 10, "triton": 40, "FA3": 20, "vLLM Triton": 40}),
        "C4": result({"auto": 10, "triton": 99, "vLLM Triton": 10}),
        "F2": result({"auto": 12, "triton": 80, "FlashMLA": 1}),
    }
    summarise(results, ["auto", "triton"])
    assert capsys.readouterr().out.strip().splitlines() == [
        "Best peer ÷ funcmla, without F rows: geometric mean 1.00, minimum 0.50 (D1)",
        'vLLM Triton ÷ backend "triton", D rows: geometric mean 2.00, minimum 1.00 (D7)',
        "F2 ÷ D7: auto 1.20, triton 2.00",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_sweep_repeats_and_spans_its_ranges(seed):
    first, second = (
        [make.keywords for _, make in sweep.decodes(random.Random(seed))] for _ in "ab"
    )
    assert first == second
    counts = [len(drawn["lengths"]) for drawn in first]
    assert all(count % 2 for count in counts) and min(counts) == 1 and max(counts) > 150
    assert {drawn["new"] for drawn in first} == {1, 2, 3, 4}


@pytest.mark.parametrize("name", ["__main__", "sweep", "route", "host", "scaling"])
def test_each_command_says_that_it_needs_a_gpu(monkeypatch, name):
    main = importlib.import_module(f"benchmarks.{name}").main
    monkeypatch.setattr("sys.argv", [name])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        main()
