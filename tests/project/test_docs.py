"""The manual's Python snippets run, its commands are accepted, and its links lead somewhere.

Commands are only parsed here. Those that can run without a GPU run in test_examples.py,
test_check.py, test_trained_models.py and .ci/run.
"""

import argparse
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path

import pytest
import torch.distributed as dist
from hypothesis import settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DEPENDENCIES = {
    re.match(r"[\w-]+", line)[0].replace("-", "_")
    for line in chain(PROJECT["dependencies"], *EXTRAS.values())
} - {PROJECT["name"]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELLS = ("bash", "sh")
FILE_TOOLS = ("mkdir", "cp", "head")  # only gsm8k.md has these, and a test runs them
BESIDE = ("vllm==0.35.0", "lm-eval[api]")  # what vllm.md installs beside funcmla
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text()) if language in languages]


def commands(page):
    """Those of the shell blocks, and those in the text."""
    script = "".join(blocks(page, *SHELLS)).replace("\\\n", "")
    inline = re.findall(r"`((?:python|pytest|pip|torchrun) [^`]+)`", page.read_text())
    lines = [part for line in (*script.splitlines(), *inline) for part in line.split("&&")]
    found = [words for line in lines if (words := shlex.split(line, comments=True))]
    return [words for words in found if words[0] not in FILE_TOOLS]


def needs_triton(code):
    return any(sign in code for sign in (".compile(", "import triton", "invariant=True"))


SNIPPETS = [
    pytest.param(code, id=page.name, marks=[pytest.mark.kernels] * needs_triton(code))
    for page in PAGES
    for code in blocks(page, "python")
]
COMMANDS = [
    pytest.param(words, id=page.name)
    for page in PAGES
    for words in commands(page)
    if words[0] != "vllm"  # tests/engine/test_start_up.py gives these to vLLM's parser
]


@each_page
def test_no_block_escapes_these_tests(page):
    languages = [language for language, _ in FENCE.findall(page.read_text())]
    assert set(languages) <= {"python", "text", *SHELLS}
    assert page.read_text().count("```") == 2 * len(languages)


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture
def tiny_checkpoints(monkeypatch):
    """Every name loads a tiny random DeepSeek-V2, and a tokenizer of single characters."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    from tests.tiny_models import build

    model = build("deepseek_v2")
    vocabulary = {chr(32 + i): i for i in range(model.config.vocab_size)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **k: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **k: tokenizer)


@pytest.fixture
def one_process(monkeypatch, tmp_path):
    """Stands in for torchrun, with a world of one."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = {"init_method": f"file://{tmp_path / 'store'}", "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", partial(dist.init_process_group, **alone))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs_on_its_own(code, request, monkeypatch, tmp_path):
    if "from transformers" in code:
        pytest.importorskip("transformers")
    if ".from_pretrained(" in code:
        request.getfixturevalue("tiny_checkpoints")
    if "init_process_group(" in code:
        request.getfixturevalue("one_process")
    monkeypatch.chdir(tmp_path)
    assert "funcmla" in code
    # From a file, as Triton reads a function's source.
    (script := tmp_path / "snippet.py").write_text(code)
    runpy.run_path(str(script), run_name="__main__")


class Parsed(BaseException):
    """Stops a script once it has accepted its arguments."""


def check_python(arguments, request):
    if arguments[0] == "-m":
        module, arguments = ROOT / arguments[1].replace(".", "/"), arguments[2:]
        script = module / "__main__.py" if module.is_dir() else module.with_suffix(".py")
    else:
        script, arguments = ROOT / arguments[0], arguments[1:]
    source = script.read_text()
    if not arguments:
        assert "required=True" not in source
        return
    assert "parse_args(" in source, f"{script.name} takes no arguments"
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given):
        parse_args(*given)
        raise Parsed

    monkeypatch, folder = map(request.getfixturevalue, ("monkeypatch", "tmp_path"))
    # A parser may insist that the files which it is given exist.
    for file in (folder / word for word in arguments if re.fullmatch(r"\w[\w/.-]*\.[a-z]+", word)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [str(script), *arguments])
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises((Parsed, SystemExit, ImportError)) as ending:
        runpy.run_path(str(script), run_name="__main__")
    error = ending.value
    while error.__context__:
        error = error.__context__
    names_an_extra = any(f".[{extra}]" in str(ending.value) for extra in EXTRAS)
    if isinstance(error, ModuleNotFoundError) and (error.name in DEPENDENCIES or names_an_extra):
        pytest.skip(f"needs {error.name}, from an extra")
    assert ending.type is Parsed


def check_torchrun(arguments, request):
    from torch.distributed.run import parse_args

    options = parse_args(arguments)
    check_python([options.training_script, *options.training_script_args], request)


def check_pytest(arguments, request):
    if "-n" in arguments:
        pytest.importorskip("xdist")
    options, unknown = request.config._parser.parse_known_and_unknown_args(arguments)
    assert unknown == []
    files = []
    for pattern in options.file_or_dir:
        found = list(ROOT.glob(pattern))
        assert found, f"nothing matches {pattern}"
        files += [file for path in found for file in (path, *path.rglob("*.py")) if file.is_file()]
    markers, keywords = (
        set(re.findall(r"\w+", expression)) - {"and", "or", "not"}
        for expression in (options.markexpr, options.keyword)
    )
    assert markers <= {line.partition(":")[0] for line in request.config.getini("markers")}
    assert all(any(word in file.read_text() for file in files) for word in keywords)
    if options.hypothesis_profile:
        settings.get_profile(options.hypothesis_profile)


def check_pip(arguments, request):
    assert arguments[0] == "install"
    if arguments[1] == "-r":
        assert (ROOT / arguments[2]).is_file()
        return
    for word in set(arguments[1:]) - {"-e", "--no-deps", ".", *BESIDE} - DEPENDENCIES:
        found = re.fullmatch(r"\.\[(.+)\]", word)
        assert found, f"{word} is not a dependency"
        assert set(found[1].split(",")) <= EXTRAS.keys()


def check_lm_eval(arguments, request):
    harness = pytest.importorskip("lm_eval._cli.harness")
    request.getfixturevalue("monkeypatch").setattr(sys, "argv", ["lm_eval", *arguments])
    assert harness.HarnessCLI().parse_args().tasks == ["gsm8k"]


CHECKS = {
    "lm_eval": check_lm_eval,
    "python": check_python,
    "torchrun": check_torchrun,
    "pytest": check_pytest,
    "pip": check_pip,
}


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_is_accepted(words, request):
    # Variables, and a wrapper such as compute-sanitizer, may come before the program.
    call = list(dropwhile(lambda word: word not in CHECKS, words))
    assert call, f"there is no check for {words}"
    for variable in re.findall(r"\b(FUNCMLA_\w+)=", " ".join(words)):
        assert any(f'"{variable}"' in file.read_text() for file in ROOT.glob("tests/**/*.py"))
    CHECKS[call[0]](call[1:], request)


def test_the_commands_that_choose_short_gsm8k_examples(tmp_path):
    (data := tmp_path / "gsm8k").mkdir()
    for name in ("test", "train"):
        (data / f"{name}.jsonl").write_text(f"brief\n{'long' * 99}\n")
    lines = [line for page in PAGES for code in blocks(page, *SHELLS) for line in code.splitlines()]
    script = "\n".join(line for line in lines if line.startswith(FILE_TOOLS))
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    assert (tmp_path / "short/train.jsonl").read_text() == "brief\n"
    assert (tmp_path / "short/test.jsonl").read_text() == (data / "test.jsonl").read_text()
