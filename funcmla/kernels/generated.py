"""Device functions from source text.

Triton tells one `ModFunctions` from another by its `repr` alone, in its disk cache too. So each
function's name ends in a hash of all that it does.
"""

import hashlib
import inspect
import linecache
import struct
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import triton
import triton.language as tl

from funcmla.kernels.device import arithmetic

_by_name: dict[str, Any] = {}


@cache
def device_function(source: str) -> Any:
    """Returns the function `mod` that `source` defines, as a Triton device function.

    The source may call `tl` and the functions of `arithmetic`.
    """
    callees = {name: vars(arithmetic)[name] for name in arithmetic.__all__}
    function = _define(source, inspect.getsource(arithmetic), callees)
    function.fn.source = source
    return function


@lru_cache(1024)
def calling(function: Any, scores: bool) -> Any:
    """Returns a device function that takes a traced mod's arguments, and calls a user's."""
    given, passed = ("product, scale, ", "product * scale, ") if scores else ("", "")
    indices = "request, head, q_pos, k_pos"
    source = f"def mod(tensors, {given}{indices}):\n    return theirs({passed}{indices})\n"
    if isinstance(function, triton.JITFunction):
        closure = inspect.getclosurevars(function.fn).nonlocals
        identity = f"{function.cache_key}{closure}{function.fn.__defaults__}"
    else:
        identity = str(id(function))  # interpreted; the result keeps it alive
    return _define(source, identity, {"theirs": function})


def _define(source: str, identity: str, callees: dict[str, Any]) -> Any:
    name = "mod_" + hashlib.sha256((source + identity).encode()).hexdigest()[:32]
    if name not in _by_name:
        source, file = source.replace("def mod(", f"def {name}(", 1), f"<funcmla {name}>"
        # Triton reads a function's source again. An entry with no time is never taken for stale.
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        scope = {"__name__": __name__, "tl": tl, **callees}
        exec(compile(source, file, "exec"), scope)
        _by_name.setdefault(name, triton.jit(scope[name]))
    return _by_name[name]


@dataclass(frozen=True, eq=False, repr=False)
class ModFunctions:
    """What a kernel takes as `MODS`. Get one from `mod_functions`, which makes each only once."""

    mask: Any
    score: Any
    bounds: Any  # of the mask over ranges, for `mask_ranges`
    cap: float  # if not 0, `score` lies between -1 and 1, and is still to be multiplied by this
    by_head: bool  # whether the mask may depend on the head
    slope: Any  # of the score mod, cap included, for a backward kernel

    def __repr__(self) -> str:
        names = ["none" if f is None else f.fn.__name__ for f in self._all()]
        return "_".join([*names, struct.pack("d", self.cap).hex(), str(self.by_head)])

    def __reduce__(self) -> tuple[Any, ...]:
        if not all(f is None or hasattr(f.fn, "source") for f in self._all()):
            raise ValueError(
                "a @triton.jit mod that was defined under TRITON_INTERPRET=1 cannot be compiled; "
                "unset that variable"
            )
        sources = (None if f is None else f.fn.source for f in self._all())
        return _from_sources, (self.cap, self.by_head, *sources)

    def _all(self) -> tuple[Any, ...]:
        return self.mask, self.score, self.bounds, self.slope


mod_functions = cache(ModFunctions)
PLAIN_ATTENTION = mod_functions(None, None, None, 0.0, False, None)


def _from_sources(cap: float, by_head: bool, *sources: str | None) -> ModFunctions:
    mask, score, bounds, slope = (source and device_function(source) for source in sources)
    return mod_functions(mask, score, bounds, cap, by_head, slope)
