"""Seeds, and the backends that the drop-ins are tried on."""

import pytest
import torch

from funcmla.compiler import backends


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels(device, monkeypatch):
    """The drop-ins take no backend, so on the CPU "auto" is pointed at Triton's interpreter."""
    if device == "cpu":
        chosen = backends._for_device
        monkeypatch.setattr(backends, "_for_device", lambda _, where: chosen("triton", where))


@pytest.fixture(params=["auto", pytest.param("interpreted", marks=pytest.mark.kernels)])
def either_backend(request, device):
    if request.param == "interpreted":
        if device != "cpu":
            pytest.skip('"auto" already runs the kernels')
        request.getfixturevalue("kernels")
