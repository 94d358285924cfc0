"""The manual's Python snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The snippets of these two stand for a model or an engine that the reader has.
RUNNABLE = [page for page in PAGES if page.name not in ("transformers.md", "drop-ins.md")]
SNIPPETS = [
    pytest.param(code, id=page.name, marks=[pytest.mark.kernels] * (".compile(" in code))
    for page in RUNNABLE
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code):
    exec(code, scope := {})
    assert "fm" in scope


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
