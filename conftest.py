"""Settings for every test. Without a GPU, kernels run in Triton's interpreter."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

ON_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
ON_HOPPER = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

if not ON_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

_ALWAYS = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("ci", max_examples=25, derandomize=True, database=None, **_ALWAYS)
settings.register_profile(
    "thorough", max_examples=60 if ON_GPU else 600, derandomize=False, **_ALWAYS
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    # The workers fill the cores, so a thread pool in one, or in a child of one, would only spin.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_runtest_setup(item):
    for marker, present, need in (
        ("kernels", HAS_TRITON, "Triton"),
        ("gpu", ON_GPU and HAS_TRITON, "a GPU"),
        ("hopper", ON_HOPPER and HAS_TRITON, "an sm_90 GPU"),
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
