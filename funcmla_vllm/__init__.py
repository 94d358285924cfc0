"""funcmla as the vLLM backend `FUNCMLA`.

vLLM calls `register` in each of its processes, whichever backend was chosen. So this package
stands beside `funcmla`, and this module imports neither that nor anything that vLLM has not.
"""

import copyreg
import logging
from enum import Enum
from functools import cache
from importlib import import_module
from typing import Any

NAME = "FUNCMLA"
KNOWN_RELEASE = "0.35"
_MODULES = {"Backend": "backend", "PrefillBackend": "prefill"}
_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")

# Under vLLM's own logger, so that its settings apply.
logger = logging.getLogger("vllm.funcmla")


def register() -> None:
    """Adds the name `FUNCMLA` to vLLM's attention backends and to its MLA prefill backends."""
    try:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        for names, path in (
            (AttentionBackendEnum, f"{__name__}.Backend"),
            (MLAPrefillBackendEnum, f"{__name__}.PrefillBackend"),
        ):
            if NAME not in names.__members__:
                names.register(NAME, path)
                copyreg.pickle(names, _reduce)
        if is_known_release():
            _register_sparse_models()
    except (ImportError, AttributeError, TypeError) as error:
        # An exception would stop vLLM even for those who chose another backend.
        logger.warning(
            "--attention-backend %s needs vLLM %s, and is not available in this one (%r)",
            NAME,
            KNOWN_RELEASE,
            error,
        )


def _register_sparse_models() -> None:
    from vllm import ModelRegistry

    for name in _SPARSE_MODELS:
        # Another plugin's model is left in place.
        entry = ModelRegistry.models.get(name)
        if getattr(entry, "module_name", None) == "vllm.models.deepseek_v32":
            ModelRegistry.register_model(name, f"{__name__}.models:{name}")


def __getattr__(name: str) -> Any:
    """Gives vLLM a backend that was chosen. Another release may break even its import."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not is_known_release():
        warn(f"was tested with vLLM {KNOWN_RELEASE}, not {_release()}; it may fail, or be wrong")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def is_known_release() -> bool:
    return _release().startswith(f"{KNOWN_RELEASE}.")


def _release() -> str:
    return str(import_module("vllm").__version__)


@cache  # once, and not for each layer
def warn(what: str) -> None:
    logger.warning("--attention-backend %s %s", NAME, what)


def _reduce(member: Enum) -> Any:
    """A spawned worker unpickles its config before it loads plugins, so it lacks our name."""
    return (_ours, (type(member),)) if member.name == NAME else member.__reduce_ex__(4)


def _ours(names: type[Enum]) -> Enum:
    register()
    return names[NAME]
