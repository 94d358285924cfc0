"""The fine-tuning example and benchmark, on tiny random models."""

import importlib
import json
import re
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

import tokenizers
import transformers

import funcmla as fm
from tests.tiny_models import build


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Runs it on a checkpoint whose tokens are single characters."""
    build("youtu").save_pretrained(tmp_path)
    vocabulary = {chr(32 + i): i for i in range(97)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    main = importlib.import_module("finetune").main
    return lambda *more: main(["--model", str(tmp_path), "--dtype", "float32", *more])


def test_the_examples_loss_falls_and_follows_stocks(example, capsys):
    example("--steps", "5", "--tokens", "300", "--learning-rate", "0.01")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"held out, \w+ +(\S+)", printed))
    assert after < before - 0.1
    assert float(re.search(r"largest difference: (\S+),", printed)[1]) < 1e-3


@pytest.mark.parametrize("message", ["two batches", "No such file"])
def test_the_example_names_a_bad_text(example, tmp_path, message):
    if message == "two batches":
        (tmp_path / "text").write_text("Only one short paragraph.")
    with pytest.raises(SystemExit, match=message):
        example("--text", str(tmp_path / "text"))


@pytest.mark.parametrize("right", [True, False])
def test_the_benchmark_compares_gradients(monkeypatch, tmp_path, device, right):
    sizes = "--layers 1 --tokens 32 --short 16 --long 32 --mlp 16 --vocabulary 64 --steps 1"
    options = [*sizes.split(), "--device", device, "--json", str(report := tmp_path / "out.json")]
    monkeypatch.setattr("sys.argv", ["finetune", *options])
    main = importlib.import_module("benchmarks.finetune").main
    model = importlib.import_module("benchmarks.model")
    # bfloat16 products are slow on most CPUs.
    fewer_heads = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    monkeypatch.setattr(model, "ATTENTION", model.ATTENTION | fewer_heads)
    if not right:
        monkeypatch.setattr(
            "funcmla.interop.transformers.unpaged.varlen_attention",
            lambda *given, scale, **options: fm.varlen_attention(
                *given, scale=4 * scale, **options
            ),
        )
        with pytest.raises(SystemExit, match="wrong on plain"):
            main()
        return
    main()
    rows = json.loads(report.read_text())["rows"].values()
    # Exactly 0 would mean that one attention had run twice.
    assert len(rows) == 6 and any(row["error"] > 0 for row in rows)
    assert all((row["patched"]["peak_bytes"] is not None) == (device == "cuda") for row in rows)
