"""What `patch` was asked for, and the attention functions that follow from it."""

from dataclasses import dataclass, field
from typing import Any

from funcmla.compiler.backends import check_backend
from funcmla.compiler.indexer import Indexer, indexer
from funcmla.compiler.jit import Jit
from funcmla.compiler.preset import mla
from funcmla.core import checks
from funcmla.core.groups import Group
from funcmla.core.mods import sliding_window
from funcmla.core.plan import alignment
from funcmla.core.shard import Shard

IMPLEMENTATION = "funcmla"


@dataclass(frozen=True)
class Options:
    page_size: int
    max_keys: int
    backend: str
    group: Group | None = None
    interleave: int = 1
    cuda_graphs: bool = True
    # Kept here, not in a global cache, so that the group is released with the model.
    _functions: dict[tuple[float, bool, int | None], Jit] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _indexers: dict[int, Indexer] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name in ("page_size", "max_keys", "interleave"):
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), 1))
        check_backend(self.backend)
        checks.instance("cuda_graphs", self.cuda_graphs, bool)
        alignment(self.max_keys, self.page_size, self.shard.world, self.shard.interleave)

    @property
    def shard(self) -> Shard:
        """The positions that this rank stores."""
        if self.group is None:
            return Shard()
        return Shard(self.group.rank(), self.group.size(), self.interleave)

    def attention(self, scale: float, causal: bool, window: int | None = None) -> Jit:
        """One expression for all layers and steps."""
        if (key := (scale, causal, window)) not in self._functions:
            self._functions[key] = mla(
                scale,
                causal=causal,
                mask_mod=None if window is None else sliding_window(window),
                max_keys=self.max_keys,
                group=self.group,
                backend=self.backend,
            )
        return self._functions[key]

    def indexer(self, k: int) -> Indexer:
        if k not in self._indexers:
            self._indexers[k] = indexer(k, group=self.group, backend=self.backend)
        return self._indexers[k]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Options":
        """A group cannot be copied, so a model's copies share it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A group means nothing in another process, so an unpickled model runs on one rank."""
        return Options, (self.page_size, self.max_keys, self.backend, None, 1, self.cuda_graphs)
