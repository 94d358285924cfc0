"""examples/gsm8k.py, on a tiny random DeepSeek-V2 and on problems made up here."""

import importlib
import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("lm_eval")
transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402
from pyarrow import Table, parquet  # noqa: E402

from funcmla.core.primitives import Primitives  # noqa: E402
from funcmla.testing import simulate_ranks  # noqa: E402
from tests.tiny_models import build  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"
with pytest.MonkeyPatch.context() as context:
    context.syspath_prepend(EXAMPLES)
    # First, because gsm8k would answer a broken lm-eval by exiting, and so end the whole run.
    importlib.import_module("gsm8k_task")
    gsm8k = importlib.import_module("gsm8k")

# The lengths differ, so that batches are padded on both sides.
ROWS = [
    {
        "question": f"Ada has {n} {'small ' * (n % 3)}figs and picks 2 more. How many has she?",
        "answer": f"{'So ' * (n % 4)}{n} + 2 = {n + 2}\n#### {n + 2}",
    }
    for n in range(12)
]
TEST, TRAIN = ROWS[:6], ROWS[6:]
WAYS = ["stock", "unchunked", "chunked", "DCP 4"]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "test.jsonl").write_text(lines(TEST))
    (folder / "test_socratic.jsonl").write_text("not read")
    (folder / "train-9.jsonl").write_text(lines(TRAIN + TEST[:3]))
    return folder


@pytest.fixture(scope="module")
def tokenizer():
    """One token a word. Like DeepSeek's, it starts every text with a token of its own."""
    text = " ".join(["Question: Answer:", *(value for row in ROWS for value in row.values())])
    words = ["<pad>", "<s>", "<end>", *sorted(set(text.split()))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="<end>"
    )


@pytest.fixture(scope="module")
def stock(tokenizer):
    return build("deepseek_v2", vocab_size=len(tokenizer), q_lora_rank=None, initializer_range=0.2)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, stock, tokenizer, data):
    folder = tmp_path_factory.mktemp("model")
    stock.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    sizes = "--limit 3 --batch-size 2 --max-new-tokens 4 --max-keys 64 --device cpu"
    return ["--model", str(folder), "--data", str(data), *sizes.split()]


def table_of(printed):
    rows = [re.split(r" *\| *", line)[1:-1] for line in printed.splitlines() if "|" in line]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[2:]}


def test_the_four_ways_agree(arguments, capsys):
    gsm8k.main(arguments)
    printed = capsys.readouterr()
    found = table_of(printed.out)
    assert list(found) == WAYS
    assert all(f"{way}: 100%" in printed.err for way in WAYS)
    assert "3 problems, 5 examples each from the train split" in printed.out
    assert "No prefill was split" not in printed.out
    for way in WAYS[1:]:
        assert float(found[way]["Largest log-likelihood difference"]) < 1e-4
        assert found[way]["Identical generations"] == "100.0% (3 of 3)"
        assert found[way]["strict-match"] == found["stock"]["strict-match"]


def test_each_way_runs_as_named_in_bfloat16(arguments, monkeypatch, capsys):
    expanded, decoded = [], []
    expand, attend_latent = Primitives.expand, Primitives.attend_latent

    def noted_expand(self, latent, weights):
        if not latent.is_meta:  # as it is when the example counts the chunks
            expanded.append(len(latent))
        return expand(self, latent, weights)

    def noted_attend_latent(self, scoring, call, dtype):
        decoded.append((call.batch.shard.rank, call.batch.shard.world))
        return attend_latent(self, scoring, call, dtype)

    def noted_sit(exam, stock, tokenizer, way, args, sit=gsm8k.sit):
        del expanded[:], decoded[:]
        outcome = sit(exam, stock, tokenizer, way, args)
        shards = {(rank, way.world) for rank in range(way.world)}
        assert set(decoded) == (set() if way.name == "stock" else shards)
        assert len(expanded) == outcome.chunks * stock.config.num_hidden_layers * way.world
        assert all(keys <= way.max_keys for keys in expanded)
        return outcome

    monkeypatch.setattr(Primitives, "expand", noted_expand)
    monkeypatch.setattr(Primitives, "attend_latent", noted_attend_latent)
    monkeypatch.setattr(gsm8k, "sit", noted_sit)
    gsm8k.main([*arguments, "--dtype", "bfloat16", "--limit", "1"])
    found = table_of(capsys.readouterr().out)
    assert [found[way]["Chunks"] for way in WAYS] == ["", "1", "3", "3"]
    assert all(float(found[way]["Largest log-likelihood difference"]) < 1 for way in WAYS[1:])


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_wrong_attention_fails_the_run(arguments, factor, monkeypatch, capsys):
    expand = Primitives.expand
    monkeypatch.setattr(Primitives, "expand", lambda *args: [x * factor for x in expand(*args)])
    with pytest.raises(SystemExit, match=r"unchunked is not within 0\.001 of stock"):
        gsm8k.main([*arguments, "--limit", "1", "--max-new-tokens", "1", "--max-keys", "1024"])
    assert "No prefill was split" in capsys.readouterr().out


def test_the_ranks_share_one_copy_of_the_weights(stock):
    way = gsm8k.Way("DCP 4", 64, world=4)
    for model in simulate_ranks(4, lambda group: gsm8k.replica(stock, way, group, "auto")):
        assert all(a is b for a, b in zip(model.parameters(), stock.parameters(), strict=True))
    assert stock.config._attn_implementation == "sdpa"


@torch.no_grad()
def test_a_batch_gives_what_each_problem_gives_alone(stock, tokenizer, data):
    batch = [gsm8k.encode(tokenizer, problem) for problem in gsm8k.Exam(data, None).problems]
    found = gsm8k.answer(stock, tokenizer, batch, 24, lambda tokens, finished: None)
    for (prompt, reference, _), answer in zip(batch, found, strict=True):
        ids = torch.tensor([prompt + reference])
        labels = torch.tensor([[-100] * len(prompt) + reference])
        expected = -len(reference) * stock(ids, labels=labels).loss
        assert answer.log_likelihood == pytest.approx(float(expected), abs=1e-4)
        alone = stock.generate(ids[:, : len(prompt)], max_new_tokens=24, eos_token_id=2)
        text = tokenizer.decode(alone[0, len(prompt) :], skip_special_tokens=True)
        assert answer.generation == text.partition("Question:")[0]
    # Rows must have left the batch at different steps for that to show much.
    assert len({answer.tokens for answer in found}) > 2


@pytest.mark.parametrize("name", ["", "test.jsonl"], ids=["folder", "file"])
def test_a_problem_is_never_its_own_example(data, name):
    problems = gsm8k.Exam(data / name, 100).problems
    for problem, row in zip(problems, TEST, strict=True):
        *examples, asked = re.findall("Question: (.*)", problem.prompt)
        assert asked == row["question"] and problem.reference == " " + row["answer"]
        pool = [other["question"] for other in (TEST if name else TRAIN) if other != row]
        assert len(examples) == 5 and set(examples) <= set(pool)


def test_parquet_files_give_the_same_prompts(data, tmp_path):
    for split, rows in (("test", TEST), ("train", TRAIN)):
        parquet.write_table(Table.from_pylist(rows), tmp_path / f"{split}-00000-of-00001.parquet")
    assert gsm8k.Exam(tmp_path, None).problems == gsm8k.Exam(data, None).problems


def test_marking_gives_accuracy_and_standard_error(data):
    exam = gsm8k.Exam(data, 4)
    found = exam.mark(["#### 2", "She has 3.", "#### 5", ""])
    assert found["strict-match"] == pytest.approx((0.25, 0.25))
    assert found["flexible-extract"] == pytest.approx((0.5, 12**-0.5))
    assert exam.mark([row["answer"] for row in TEST[:4]])["strict-match"] == (1, 0)


def assert_refused(arguments, message):
    with pytest.raises(SystemExit, match=message) as caught:
        gsm8k.main(arguments)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"has no test\*.jsonl"),
        ({"test.jsonl": ""}, "has no problems"),
        ({"test.jsonl": lines(TEST) + "question,answer"}, "problem 7 is not a JSON object"),
        ({"test.jsonl": lines([{"question": "?", "answer": "2"}])}, "problem 1 is not"),
        ({"test.jsonl": lines(TEST[:5])}, "has 5 problems, but each prompt needs 5 others"),
        ({"test.jsonl": lines([*TEST, TEST[0] | {"answer": "#### 2"}])}, "its own example"),
        ({"test.jsonl": lines(TEST), "train.jsonl": lines(ROWS[:8])}, "has 2 problems that"),
        ({"test-a.jsonl": "", "test-b.jsonl": ""}, "several test files"),
        ({"test.parquet": "text"}, "cannot read"),
    ],
)
def test_bad_data_is_refused_in_one_line(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert_refused(["--data", str(tmp_path)], message)


def test_bad_options_are_refused_in_one_line(arguments, tmp_path):
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path)
    assert_refused([*arguments, "--model", str(tmp_path)], "'gpt2' is not MLA")
    assert_refused([*arguments, "--data", str(tmp_path / "absent")], "absent does not exist")
    assert_refused([*arguments, "--limit", "0"], "--limit: must be a positive integer")
    assert_refused([*arguments, "--max-keys", "8"], "max_keys=8 is below")


def test_a_failed_download_points_to_data(monkeypatch):
    def offline(**unused):
        raise ConnectionError

    monkeypatch.setattr("datasets.load_dataset", offline)
    assert_refused([], "cannot download the data set openai/gsm8k .* --data")


def test_a_missing_lm_eval_names_the_extra(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    for name in ("gsm8k", "gsm8k_answers", "gsm8k_task"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(SystemExit, match=r"needs lm-eval.*\.\[gsm8k\]"):
        importlib.import_module("gsm8k")
