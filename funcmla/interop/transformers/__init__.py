"""Runs the MLA models of Hugging Face transformers on funcmla. See `patch`."""

try:
    import transformers as _transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "funcmla.interop.transformers needs transformers 5.17 or later, which the extra "
        "`transformers` provides: pip install 'funcmla[transformers]'"
    ) from error

from funcmla.interop.transformers.cache import PagedCache
from funcmla.interop.transformers.patching import patch

__all__ = ["PagedCache", "patch"]
