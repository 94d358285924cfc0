"""funcmla behind other libraries' interfaces."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports a submodule when it is first used, as some need an extra installed."""
    if name in ("deep_gemm", "flash_attn", "flash_mla", "lse", "transformers", "triton", "vllm"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
