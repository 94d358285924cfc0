"""Docstring examples run, and the manual names everything that is exported."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import funcmla as fm

ROOT = Path(__file__).parents[2]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("funcmla/**/*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    failed, tried = doctest.testmod(importlib.import_module(module))
    assert tried and not failed


@pytest.mark.parametrize("name", ["absorb", "chunked", "route", "dcp", "jit", "partition", "mla"])
def test_each_transform_has_an_example(name):
    assert re.search(rf">>> .*fm\.{name}\b|\.\.\. .*fm\.{name}\b", getattr(fm, name).__doc__)


@pytest.mark.parametrize("package", [fm, fm.testing], ids=lambda package: package.__name__)
def test_every_exported_name_is_in_the_manual(package):
    manual = "".join(
        page.read_text() for page in ROOT.glob("docs/*.md") if page.stem != "internals"
    )
    assert [name for name in package.__all__ if not re.search(rf"`{name}\b", manual)] == []
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []
