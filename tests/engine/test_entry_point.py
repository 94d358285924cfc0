"""The entry point must not harm a vLLM that it does not know. These tests need no vLLM."""

import subprocess
import sys
from importlib.metadata import entry_points


def test_it_imports_nothing_heavy_and_survives_an_unknown_vllm(tmp_path):
    (entry,) = entry_points(group="vllm.general_plugins", name="funcmla")
    (tmp_path / "vllm.py").touch()
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from {entry.module} import {entry.attr} as register
register()
assert not {{"torch", "funcmla"}} & set(sys.modules)
"""
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert not child.returncode, child.stderr
    assert "--attention-backend FUNCMLA needs vLLM 0.35" in child.stderr


def test_an_unknown_release_is_named_even_if_the_backend_cannot_be_imported(tmp_path):
    (tmp_path / "vllm.py").write_text('__version__ = "0.99.0"')
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from funcmla_vllm import Backend
"""
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError" in child.stderr
    assert "--attention-backend FUNCMLA was tested with vLLM 0.35, not 0.99.0" in child.stderr
