"""What the benchmarks make of their measurements, which needs no GPU."""

import importlib
import json
import math
import random
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import funcmla as fm
from benchmarks import chart, sweep
from benchmarks.__main__ import summarise
from benchmarks.inputs import DEEPSEEK, Widths
from benchmarks.prefixes import shared_decode
from benchmarks.problems import BFLOAT16_CACHE, FLOAT8_PRODUCTS, decode, prefill, whole_call
from benchmarks.results import Result, ratios, relative_error, wrong


def result(times, **errors):
    return Result(times, dict.fromkeys(times, 2e-3) | errors, floor=1)


def float8_result(errors=()):
    times = {"auto": 12, "triton": 80, FLOAT8_PRODUCTS: 8, BFLOAT16_CACHE: 6, "FlashMLA": 9}
    errors = {FLOAT8_PRODUCTS: 0.04, "FlashMLA": 0.05} | dict(errors)
    return result(times, **errors)._replace(ours_too=[FLOAT8_PRODUCTS, BFLOAT16_CACHE])


def test_the_ratio_is_against_the_fastest_peer_that_is_right():
    times = {"auto": 10, "triton": 5, "broken": 1, "fast": 8, "slow": 20}
    results = {"raced": result(times, broken=math.nan), "alone": result({"auto": 10})}
    assert ratios(results, ["auto", "triton"]) == {"raced": 0.8}


@pytest.mark.parametrize("error", [0.1, math.nan])
def test_a_wrong_output_of_any_backend_is_reported(error):
    times = {"auto": 1, "triton": 1, "peer": 1}
    results = {"ours": result(times, triton=error), "theirs": result(times, peer=error)}
    assert wrong(results, ["auto", "triton"]) == ["ours"]


def test_our_other_entrants_are_not_peers_even_when_read_back():
    results = {"F1": Result(**json.loads(json.dumps(float8_result()._asdict())))}
    assert ratios(results, ["auto", "triton"]) == {"F1": 9 / 12}
    assert chart.labelled(results, ["auto", "triton"]) == {
        "D1, float8 cache (F1)": 9 / 12,
        'F1 with products="float8"': 9 / 8,
    }


def test_only_float8_products_may_err_like_float8():
    results = {
        "right": float8_result(),
        "rounded": result({"auto": 1}, auto=0.04)._replace(rounded=True),
        "default": float8_result({"auto": 0.04}),
        "bfloat16": float8_result({BFLOAT16_CACHE: 0.04}),
        "products": float8_result({FLOAT8_PRODUCTS: 0.5}),
    }
    assert wrong(results, ["auto"]) == ["default", "bfloat16", "products"]


def test_the_summary_takes_each_figure_from_its_own_rows(capsys):
    results = {
        "D1": result({"auto": 10, "triton": 10, "FA3": 5, "vLLM Triton": 40}),
        "D7": result({"auto": 10, "triton": 40, "FA3": 20, "vLLM Triton": 40}),
        "C4": result({"auto": 10, "triton": 99, "vLLM Triton": 10}),
        "F2": float8_result(),
    }
    summarise(results, ["auto", "triton"])
    assert capsys.readouterr().out.strip().splitlines() == [
        "Best peer ÷ funcmla, without F rows: geometric mean 1.00, minimum 0.50 (D1)",
        'vLLM Triton ÷ backend "triton", D rows: geometric mean 2.00, minimum 1.00 (D7)',
        "F2: bfloat16 ÷ float8 cache 0.50",
        'F2: FlashMLA ÷ products="float8" 1.12, with errors 5.00e-02 and 4.00e-02',
    ]


def test_a_seed_names_the_same_problems_each_time():
    first, again, other = ([row[:2] for row in sweep.drawn(seed)] for seed in (0, 0, 1))
    assert first == again
    assert not any(set(ours) & set(theirs) for ours, theirs in zip(first, other, strict=True))


def draws(kind, seed):
    return [make.keywords for _, make in sweep.KINDS[kind](random.Random(seed))]


@pytest.mark.parametrize("seed", range(3))
def test_every_seed_spans_the_decode_ranges(seed):
    drawn = draws("decode", seed)
    counts, heads = [len(x["lengths"]) for x in drawn], [x["heads"] for x in drawn]
    assert all(count % 2 for count in counts) and min(counts) == 1 and max(counts) > 150
    assert (min(heads), max(heads)) == (4, 128)
    assert {x["new"] for x in drawn} == set(range(1, 9))
    assert {x["page_size"] for x in drawn} == {1, 16, 17, 32, 64, 128, 256}
    assert {x["widths"] for x in drawn} == {DEEPSEEK, *sweep.OTHER_MODELS}
    assert sum(x["float8"] for x in drawn) == 8 and sum(x["transposed"] for x in drawn) == 16


def test_context_chunks_reach_their_limits_within_the_budget():
    drawn = [x for seed in range(10) for x in draws("context", seed)]
    queries, keys = ([n for x in drawn for n in x[name]] for name in ("query_lens", "key_lens"))
    assert (min(queries), max(queries), max(keys)) == (16, 4096, 131072)
    for x in drawn:
        _, rope, nope, value = x["widths"]
        assert 2 * x["heads"] * (nope + rope + value) * sum(x["key_lens"]) <= sweep.MOST_BYTES


class OnDevice(TorchFunctionMode):
    """Makes on `device` the tensors that are asked for on a GPU."""

    def __init__(self, device):
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        moved = {"device": self.device} if (kwargs or {}).get("device") == "cuda" else {}
        return function(*args, **(kwargs or {}) | moved)


NARROW = Widths(256, 32, 64, 64)
SMALL = {
    "decode": partial(decode, heads=5, new=3, lengths=[20, 70], widths=NARROW, transposed=True),
    "float8": partial(decode, heads=4, new=1, lengths=[40], page_size=17, float8=True),
    "prompts": partial(prefill, heads=4, query_lens=[20, 45, 20]),
    "context": partial(prefill, heads=5, query_lens=[16, 3], key_lens=[9, 70], widths=NARROW),
    "chunked": partial(whole_call, heads=4, new=16, context=64, expand=True),
    "shared": partial(shared_decode, heads=4, count=3, prefix=128, own=70),
    "shared, weights": partial(
        shared_decode, heads=4, count=3, prefix=64, own=5, with_weights=True
    ),
}


@pytest.mark.parametrize("kind", SMALL)
def test_each_kind_of_problem_has_the_right_answer(kind, device):
    none = SimpleNamespace(flashmla=None, fa3=None, fa4=None, flashinfer=None, triton_mla=None)
    with OnDevice(device):
        problem = SMALL[kind](none)
    for plan in (problem.ours, problem.ours_too.get(BFLOAT16_CACHE, problem.ours)):
        assert relative_error(problem.sample(plan("torch")()), problem.exact) < 1e-2


@pytest.mark.parametrize(
    "name",
    [
        "__main__",
        "sweep",
        "route",
        "prefix_sweep",
        "invariance",
        "host",
        "layer",
        "scaling",
        "model",
        "sparse_model",
        "finetune",
        "training",
        "engine.__main__",
    ],
)
def test_each_command_says_that_it_needs_a_gpu(monkeypatch, name):
    if name.endswith("model"):
        pytest.importorskip("transformers")
    if name == "finetune":
        pytest.importorskip("peft")
    main = importlib.import_module(f"benchmarks.{name}").main
    monkeypatch.setattr("sys.argv", [name])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        main()


@pytest.fixture
def model_benchmark(monkeypatch, tmp_path, device):
    pytest.importorskip("transformers")
    sizes = "--layers 2 --batch 2 --cached 64 --mlp 16 --vocabulary 64 --steps 2"
    options = [*sizes.split(), "--device", device, "--json", str(tmp_path / "report.json")]
    monkeypatch.setattr("sys.argv", ["model", *options])
    module = importlib.import_module("benchmarks.model")
    # bfloat16 products are slow on most CPUs.
    fewer_heads = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    monkeypatch.setattr(module, "ATTENTION", module.ATTENTION | fewer_heads)
    return module


@pytest.mark.parametrize("flags", [[], ["--beams"]])
def test_the_model_benchmark_reports_both_models(model_benchmark, tmp_path, device, capsys, flags):
    sys.argv += flags
    model_benchmark.main()
    report = json.loads((tmp_path / "report.json").read_text())
    stock, patched = report["stock"], report["patched"]
    ratio = stock["milliseconds"] / patched["milliseconds"]
    assert f"Stock ÷ patched: {ratio:.2f}." in capsys.readouterr().out
    # Exactly 0 would mean that one attention had run twice.
    assert report["error"] > 0
    assert (patched["peak_bytes"] is not None) == (device == "cuda")


def test_the_model_benchmark_notices_wrong_attention(model_benchmark, monkeypatch):
    patch = model_benchmark.patch

    def with_a_wrong_scale(model, **options):
        for layer in model.model.layers:
            layer.self_attn.scaling *= 2
        return patch(model, **options)

    monkeypatch.setattr(model_benchmark, "patch", with_a_wrong_scale)
    with pytest.raises(SystemExit, match="wrong on the patched model's logits"):
        model_benchmark.main()


@pytest.mark.parametrize("scale", [1, 4], ids=["right", "wrong"])
def test_the_sparse_model_benchmark(monkeypatch, tmp_path, device, scale):
    pytest.importorskip("transformers", minversion="5.27")
    sizes = "--layers 1 --tokens 48 --chunk 16 --mlp 16 --vocabulary 64 --steps 2"
    options = [*sizes.split(), "--device", device, "--json", str(report := tmp_path / "out.json")]
    monkeypatch.setattr("sys.argv", ["sparse_model", *options])
    module = importlib.import_module("benchmarks.sparse_model")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 16}
    small = heads | {"hidden_size": 1024, "q_lora_rank": 256, "index_topk": 12}
    monkeypatch.setattr(module, "ATTENTION", module.ATTENTION | small)
    monkeypatch.setattr(
        "funcmla.interop.transformers.options.mla",
        lambda right, **options: fm.mla(right * scale, **options),
    )
    if scale != 1:
        with pytest.raises(SystemExit, match="wrong on the patched model's attention"):
            module.main()
        return
    module.main()
    found = json.loads(report.read_text())
    # Exactly 0 would mean that one attention had run twice.
    assert found["errors"]["attention"] > 0
    assert (found["stock"]["prefill_peak_bytes"] is not None) == (device == "cuda")


def test_a_stand_in_runs_no_more_programs_on_a_core_than_its_card_would():
    from benchmarks.stand_in import padded_shared

    for needed, name, count in ((40_000, "sm_89", 2), (60_000, "sm_89", 1), (60_000, "sm_80", 2)):
        assert 233_472 // (padded_shared(needed, name) + 1024) == count
    with pytest.raises(torch.OutOfMemoryError, match="sm_120 lacks 110,000 bytes"):
        padded_shared(110_000, "sm_120")


def test_tritons_override_gives_that_targets_tiles_and_this_cards_cores(monkeypatch):
    from funcmla.kernels.targets import target_of

    card = SimpleNamespace(
        major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232_448
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm89")
    assert target_of.__wrapped__(None) == ("sm_89", 132, 101_376)
