"""A model and an environment for engines, each of which runs in a process of its own."""

import importlib.util
import os
from pathlib import Path

import pytest

from benchmarks.engine.model import save_model
from benchmarks.engine.start import ENVIRONMENT

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM; see docs/vllm.md")
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    return os.environ | ENVIRONMENT | own | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="session")
def on_cpu(environment, tmp_path_factory):
    """The environment in which vLLM finds the tests' platform."""
    site = tmp_path_factory.mktemp("site")
    (package := site / "cpu_platform-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\ntests = tests.engine.cpu_plugin:platform\n"
    (package / "entry_points.txt").write_text(entry)
    paths = os.pathsep.join([environment["PYTHONPATH"], str(site)])
    # Unless no GPU is visible, vLLM turns Triton off when it finds no driver.
    return environment | {"PYTHONPATH": paths, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def small_model(environment, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), layers=2, hidden=256, heads=4)
