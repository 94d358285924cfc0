"""Settings for every test. Without a GPU, kernels run in Triton's interpreter."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks import stand_in

ON_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
ON_HOPPER = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
LABEL = pytest.StashKey[str]()

if not ON_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

_ALWAYS = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("ci", max_examples=25, derandomize=True, database=None, **_ALWAYS)
settings.register_profile(
    "thorough", max_examples=60 if ON_GPU else 600, derandomize=False, **_ALWAYS
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))


def pytest_addoption(parser):
    about = "on sm_90, test that target's kernels, as a stand-in for its cards"
    parser.addoption("--stand-in", choices=stand_in.TARGETS, help=about)


def pytest_configure(config):
    if name := config.getoption("stand_in"):
        try:
            config.stash[LABEL] = stand_in.stand_in_for(name)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_terminal_summary(terminalreporter, config):
    if LABEL in config.stash:
        terminalreporter.write_line(f"{config.stash[LABEL]} {torch.cuda.get_device_name()}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    # The workers fill the cores, so a thread pool in one, or in a child of one, would only spin.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_runtest_setup(item):
    for marker, present, need in (
        ("kernels", HAS_TRITON, "Triton"),
        ("gpu", ON_GPU and HAS_TRITON, "a GPU"),
        ("hopper", ON_HOPPER and HAS_TRITON and LABEL not in item.config.stash, "an sm_90 GPU"),
        ("thorough", settings.default is settings.get_profile("thorough"), "the thorough profile"),
    ):
        if item.get_closest_marker(marker) and not present:
            pytest.skip(f"needs {need}")


@pytest.fixture(scope="session")
def device():
    return "cuda" if ON_GPU else "cpu"


@pytest.fixture(
    params=[
        "torch",
        pytest.param("triton", marks=pytest.mark.kernels),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ]
)
def backend(request):
    return request.param
