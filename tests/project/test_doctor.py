"""`python -m funcmla.doctor` tells right from wrong, and leaves no kernel unchecked."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import funcmla as fm
from funcmla.doctor import __main__ as command
from funcmla.doctor import machine
from funcmla.doctor.checks import CHECKS, MOST_ERROR, error


def with_a_changed_merge(tmp_path, monkeypatch, body):
    """Every process that starts from now on has this in the place of `fm.merge`."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, funcmla as fm\n"
        "def merge(*states, backend, right=fm.merge):\n"
        "    out, lse = right(*states, backend=backend)\n"
        "    if backend != 'torch':\n"
        f"        {body}\n"
        "    return fm.State(out, lse)\n"
        "fm.merge = merge\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(fm.__file__).parents[1]}")


@pytest.mark.kernels
def test_the_report_and_the_progress():
    whole = [sys.executable, "-m", "funcmla.doctor", "merge"]
    done = subprocess.run(whole, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.startswith("```text\nDetected") and "Everything passed" in done.stdout
    assert f"PyTorch {torch.__version__}" in done.stdout and 'backend "auto": ' in done.stdout
    assert re.search(r"merge +triton +right", done.stdout)
    assert ("of the roofline" in done.stdout) == torch.cuda.is_available()
    assert re.search(r"\[\d/\d, \d+ s\] merge triton: done", done.stderr)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("body", "shown"), [("lse[2, 3] += 0.1", "WRONG"), ("os.abort()", "FAILED with status -6")]
)
def test_a_wrong_or_crashing_kernel_is_reported(tmp_path, monkeypatch, capsys, body, shown):
    with_a_changed_merge(tmp_path, monkeypatch, body)
    task = "merge", "triton"
    monkeypatch.setattr(command, "run_all", lambda _: {task: command.run(task)})
    monkeypatch.setattr(sys, "argv", ["doctor"])
    with pytest.raises(SystemExit, match="1"):
        command.main()
    assert re.search(f"merge +triton +{shown}.*FAILED: merge triton", capsys.readouterr().out, re.S)


def test_a_task_that_hangs_is_reported(monkeypatch):
    monkeypatch.setattr(command, "PATIENCE", 0.01)
    assert command.run(("detected",)) == (False, ["FAILED: it did not end in 0.01 s"])


def test_an_unknown_check_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["doctor", "decdoe"])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert "no check decdoe; the checks are decode, " in capsys.readouterr().err


def test_without_triton_it_says_so_and_checks_no_kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert machine.kernel_backends() == []
    assert any(line.startswith("Triton is not installed") for line in machine.detected())


def test_one_wrong_row_or_integer_or_nan_is_an_error():
    right = torch.ones(1000, 8)
    one_row = right.index_fill(0, torch.tensor(7), 1.1)
    assert error([right, right * 0], [right, right * 0]) == 0
    assert error([one_row], [right]) == pytest.approx(0.1)
    assert error([one_row.mul(100).int()], [right.mul(100).int()]) == math.inf
    assert not error([right, right * math.nan], [right, right]) < MOST_ERROR


@pytest.mark.kernels
def test_the_checks_pass():
    device = machine.device()
    for backend in machine.kernel_backends():
        for name, check in CHECKS.items():
            assert error(check(backend, device), check("torch", device)) < MOST_ERROR, name


@pytest.mark.kernels
def test_the_checks_launch_every_kernel_of_a_hopper_gpu(monkeypatch):
    """The launches are only noted, so no GPU is needed, and no replay hides one."""
    from funcmla.compiler import backends
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.kernels.targets import TARGETS

    launched = set()

    def noting(backend, device):
        def note(launch):
            launched.update([launch.name] if all(launch.grid) else [])

        return KernelPrimitives(backend, TARGETS["sm_90"], note)

    monkeypatch.setattr(backends, "_for_device", noting)
    for backend in ("triton", "hopper"):
        for check in CHECKS.values():
            check(backend, torch.device("cpu"))

    # A kernel is a jitted function that the host passes on as a value.
    folder = Path(fm.__file__).parent / "kernels"
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    kernels = {
        f"{family}.{name}"
        for family in ("portable", "hopper")
        for path in (folder / family).glob("*.py")
        for name in re.findall(r"\.jit.*\ndef ([a-z]\w+)", path.read_text())
        if re.search(rf"(Launch\(|tiled\(|launch, |kernel = .*)\s*\b{name}\b(?!\()", source)
    }
    assert len(kernels) >= 20 and kernels <= launched, kernels - launched
