"""What `patch` was asked for, and the attention function that follows from it."""

from dataclasses import dataclass
from functools import lru_cache

from funcmla.compiler.backends import check_backend
from funcmla.compiler.jit import Jit
from funcmla.compiler.preset import mla
from funcmla.core import checks
from funcmla.core.plan import alignment
from funcmla.core.shard import Shard

IMPLEMENTATION = "funcmla"


@dataclass(frozen=True)
class Options:
    page_size: int
    max_keys: int
    backend: str

    def __post_init__(self) -> None:
        for name in ("page_size", "max_keys"):
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), 1))
        check_backend(self.backend)
        alignment(self.max_keys, self.page_size, self.shard.world, self.shard.interleave)

    @property
    def shard(self) -> Shard:
        """The positions that this process stores."""
        return Shard()


@lru_cache(maxsize=64)
def attention_for(options: Options, scale: float, causal: bool) -> Jit:
    """One expression for all layers and steps."""
    return mla(scale, causal=causal, max_keys=options.max_keys, backend=options.backend)
