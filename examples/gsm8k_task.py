"""lm-eval's GSM8K task, on the hub's data or on local files: its prompts and its marking."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import datasets
import lm_eval
import yaml
from lm_eval.api.metrics import mean_stderr
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_OTHER_SEED
from pyarrow import parquet

FIELDS = ("question", "answer")
SUFFIXES = (".jsonl", ".parquet")

Rows = list[dict[str, str]]


class Problem(NamedTuple):
    prompt: str  # the worked examples, then the question
    reference: str  # the data set's answer, as it would follow the prompt
    stops: Sequence[str]


class Accuracy(NamedTuple):
    mean: float
    standard_error: float

    def __str__(self) -> str:
        return f"{self.mean:.3f} ± {self.standard_error:.3f}"


class Exam:
    """The first `limit` test problems, with the examples that lm-eval's command would draw."""

    def __init__(self, data: Path | None, limit: int | None) -> None:
        self._task = task = _load_task(data)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        task.build_all_requests(limit=limit)
        self.shots: int = task.config.num_fewshot
        self.shots_split: str = task.config.fewshot_split
        self.problems = [
            Problem(
                prompt=request.args[0],
                reference=task.config.target_delimiter + task.doc_to_target(request.doc),
                stops=request.args[1]["until"],
            )
            for request in task.instances
        ]

    def mark(self, generations: Sequence[str]) -> dict[str, Accuracy]:
        """The accuracy under each of the task's ways of finding the answer in a generation."""
        requests = self._task.instances
        for request, text in zip(requests, generations, strict=True):
            request.resps = [text]
        self._task.apply_filters()
        found = {}
        for name in requests[0].filtered_resps:
            results = (
                self._task.process_results(r.doc, [r.filtered_resps[name]]) for r in requests
            )
            marks = [float(result["exact_match"]) for result in results]
            error = mean_stderr(marks) if len(marks) > 1 else float("nan")
            found[name] = Accuracy(fmean(marks), error)
        return found


def _load_task(data: Path | None) -> Any:
    # lm-eval's TaskManager would first index thousands of other tasks.
    definition = Path(lm_eval.__file__).parent / "tasks" / "gsm8k" / "gsm8k.yaml"
    config = yaml.safe_load(definition.read_text(encoding="utf-8"))
    if data is not None:
        splits = _read_splits(data, config["num_fewshot"])
        tables = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        # When both splits are "test", lm-eval keeps a problem out of its own examples.
        pool = "train" if "train" in splits else "test"
        # Its one warning here is advice on lm-eval's own command line.
        logging.getLogger("lm_eval.api.task").setLevel(logging.ERROR)
        config |= {"custom_dataset": lambda **unused: tables}
        return ConfigurableTask(config=config | {"training_split": pool, "fewshot_split": pool})
    try:
        return ConfigurableTask(config=config)
    except Exception as error:  # the hub's clients have no base class in common
        raise ValueError(
            f"cannot download the data set {config['dataset_path']} ({type(error).__name__}); "
            "give a local copy with --data test.jsonl or --data FOLDER"
        ) from error


def _read_splits(data: Path, shots: int) -> dict[str, Rows]:
    if not data.exists():
        raise ValueError(f"--data {data} does not exist")
    test_file = _find(data, "test") if data.is_dir() else data
    train_file = _find(data, "train") if data.is_dir() else None
    if test_file is None:
        raise ValueError(f"--data {data} has no test*.jsonl or test*.parquet")
    test = _read_rows(test_file)
    asked = Counter(row["question"] for row in test)
    if train_file is not None:
        train = [row for row in _read_rows(train_file) if row["question"] not in asked]
        if len(train) < shots:
            raise ValueError(
                f"{train_file} has {len(train)} problems that are not test problems, "
                f"but each prompt needs {shots}"
            )
        return {"test": test, "train": train}
    question, count = asked.most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{test_file} asks {question[:40]!r} {count} times, so it could be its own example; "
            "remove the repeats"
        )
    if len(test) <= shots:
        raise ValueError(
            f"{test_file} has {len(test)} problems, but each prompt needs {shots} others as "
            "examples; add some, or give --data a folder that also has train.jsonl"
        )
    return {"test": test}


def _find(folder: Path, split: str) -> Path | None:
    """OpenAI's folder also has test_socratic.jsonl, so the plain name wins."""
    files = sorted(path for path in folder.glob(f"{split}*") if path.suffix in SUFFIXES)
    plain = [path for path in files if path.stem == split]
    if not plain and len(files) > 1:
        names = ", ".join(path.name for path in files)
        raise ValueError(f"--data {folder} has several {split} files ({names}); keep one")
    return next(iter(plain or files), None)


def _read_rows(path: Path) -> Rows:
    try:
        if path.suffix == ".parquet":
            rows = parquet.read_table(path).to_pylist()
        else:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
            rows = [_parse(line) for line in lines if line.strip()]
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not rows:
        raise ValueError(f"{path} has no problems")
    for number, row in enumerate(rows, 1):
        is_problem = isinstance(row, dict) and all(isinstance(row.get(f), str) for f in FIELDS)
        if not is_problem or "#### " not in row["answer"]:
            raise ValueError(
                f"{path}: problem {number} is not a JSON object such as "
                '{"question": "...", "answer": "... #### 42"}, on one line'
            )
    return [{field: row[field] for field in FIELDS} for row in rows]


def _parse(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError:
        return None
