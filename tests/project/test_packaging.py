"""Installing funcmla leaves PyTorch's own Triton alone, and a lack of Triton is explained."""

import re
import sys
import tomllib
import warnings
from pathlib import Path
from types import ModuleType

import pytest
import torch
from packaging.requirements import Requirement

import funcmla as fm
from funcmla.compiler import backends

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
GPU = torch.device("cuda", 0)
# The choice is cached, and these must not outlive their test.
choose_afresh = backends._for_device.__wrapped__


def brings_triton(*extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    return any(
        brings_triton(*wanted.extras) if wanted.name == "funcmla" else "triton" in wanted.name
        for wanted in map(Requirement, lines)
    )


def test_only_two_extras_bring_triton():
    assert not brings_triton()
    assert {extra for extra in EXTRAS if brings_triton(extra)} == {"triton", "test"}


def test_the_command_for_amd_cards_brings_no_triton():
    section = (ROOT / "docs/gpus.md").read_text().partition("## If you own an AMD card")[2]
    command = re.search(r"pip install [^&]*", section)[0]
    assert "triton" not in command
    assert not brings_triton(*re.search(r"\[(.*)\]", command)[1].split(","))


def pretend_triton(monkeypatch, version):
    module = ModuleType("triton")
    if version:
        module.__version__ = version
    monkeypatch.setitem(sys.modules, "triton", None if version is None else module)


@pytest.mark.parametrize("version", ["3.6.0", "3.6.0+rocm7.2.0.git1a2b3c4", "3.10.0rc1", "4.0.0"])
def test_any_vendors_triton_will_do(monkeypatch, version):
    pretend_triton(monkeypatch, version)
    assert backends.triton_obstacle() is None


@pytest.mark.parametrize(
    ("version", "reason"),
    [(None, "is not installed"), ("", "is not installed"), ("3.5.1", "3.5.1 is older than 3.6")],
)
@pytest.mark.parametrize("hip", [None, "7.2"])
def test_a_gpu_without_a_usable_triton_says_so(monkeypatch, version, reason, hip):
    arguments = fm.testing.Case((2,), (9,)).inputs()
    pretend_triton(monkeypatch, version)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert isinstance(choose_afresh("auto", GPU), backends.InTorch)
    assert ("pip install" in str(caught[0].message)) == (hip is None)
    with pytest.raises(ValueError, match=reason):
        choose_afresh("triton", GPU)
    with pytest.raises(ValueError, match=reason):
        fm.mla(0.1).lower(*arguments).compile(target="gfx942")


@pytest.mark.parametrize(("platform", "where"), [("win32", GPU), ("linux", torch.device("cpu"))])
def test_nothing_warns_where_triton_would_not_help(monkeypatch, platform, where):
    pretend_triton(monkeypatch, None)
    monkeypatch.setattr(sys, "platform", platform)
    with warnings.catch_warnings(action="error"):
        assert isinstance(choose_afresh("auto", where), backends.InTorch)
