"""What funcmla detects, and the backend that it gives each step."""

import platform
import sys
from collections.abc import Iterator

import torch

import funcmla as fm
from funcmla.compiler.backends import triton_obstacle
from funcmla.kernels.targets import TARGETS, target_of


def device() -> torch.device:
    """Returns the first visible GPU, or else the CPU."""
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def kernel_backends() -> list[str]:
    """Returns the backends whose kernels can run here, if only in Triton's interpreter."""
    if triton_obstacle():
        return []
    if device().type == "cpu":
        return ["triton"]
    target = target_of(device())
    if 0 < target.capability < 80:
        return []
    return ["triton", "hopper"] if target.name == "sm_90" else ["triton"]


def detected() -> Iterator[str]:
    yield f"funcmla {fm.__version__}, Python {platform.python_version()}, {platform.platform()}"
    hip, cuda = torch.version.hip, torch.version.cuda
    toolkit = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "no GPU support"
    yield f"PyTorch {torch.__version__}, with {toolkit}"
    yield triton_obstacle() or f"Triton {sys.modules['triton'].__version__}"
    if device().type == "cpu":
        yield "no GPU" + ", so kernels are checked in Triton's interpreter" * len(kernel_backends())
        return
    target, memory = target_of(device()), torch.cuda.get_device_properties(0).total_memory
    yield f"{torch.cuda.get_device_name(0)}, {memory / 2**30:.0f} GiB"
    tiles = "its own tiles" if target.name in TARGETS else "the small tiles of an unlisted GPU"
    shared = f"{target.shared_bytes:,} bytes of shared memory"
    yield f"target {target.name}: {target.cores} cores, {shared}, {tiles}"


def steps() -> Iterator[str]:
    """Yields what `backend="auto"` does with each kind of call, at DeepSeek's sizes."""
    pages = torch.zeros(32, 64, 576, dtype=torch.bfloat16, device=device())
    cache = fm.Cache(pages, latent_dim=512, rope_dim=64)
    float8 = fm.Cache(pages.to(torch.float8_e4m3fn), latent_dim=512, rope_dim=64)
    keys = fm.Cache(pages[..., :128], latent_dim=128, rope_dim=0)
    one, prompt = (fm.host_batch([new], [2048], [[*range(32)]]) for new in (1, 2048))
    q, weights = pages.new_zeros(2048, 16, 192), pages.new_zeros(16 * 256, 512)
    mla, projections = fm.mla(192**-0.5), fm.Weights.from_kv_b(weights, 16, 128)
    chosen, gates = fm.select(one, pages.new_zeros(1, 64).int()), pages.new_zeros(1, 16).float()
    calls = {
        "decode": mla.lower(q[:1], cache, one, projections),
        "decode over float8": mla.lower(q[:1], float8, one, projections),
        "prefill": mla.lower(q, cache, prompt, projections),
        "sparse attention": mla.lower(q[:1], cache, chosen, projections),
        "indexer": fm.indexer(64).lower(q[:1, :, :128], keys, one, gates),
    }
    yield from dict.fromkeys(reason for lowered in calls.values() for reason in lowered.reasons)
    for name, lowered in calls.items():
        yield name
        for step in lowered.steps:
            details = "; ".join((*step.kernels, *step.notes))
            yield f"  {step.name:<8} {step.backend:<7} {details}".rstrip()
