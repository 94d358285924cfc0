"""The composition that most callers want."""

from dataclasses import dataclass

from funcmla.compiler.backends import check_backend
from funcmla.compiler.jit import Jit
from funcmla.core.attention import attention
from funcmla.core.call import Call
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import MaskMod, ScoreMod
from funcmla.transforms.absorb import absorb
from funcmla.transforms.chunked import chunked
from funcmla.transforms.route import route


@dataclass(frozen=True, repr=False)
class WholeCache(Jit):
    """Refuses a shard, whose partial state would look like an answer."""

    def check(self, ops: Primitives, call: Call) -> None:
        if call.batch.shard.world > 1:
            raise ValueError(
                f"batch has {call.batch.shard}, so this rank holds only part of the keys; "
                "give mla the ranks' group, or use attention for a partial state"
            )
        super().check(ops, call)


def mla(
    scale: float,
    *,
    causal: bool = True,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    max_keys: int = 16384,
    backend: str = "auto",
) -> Jit:
    """`jit(route(absorb(attend), chunked(attend, max_keys)))` of `attention(scale, ...)`.

    Decode reads the pages in place. Prefill expands at most `max_keys` keys at a time.
    """
    attend = attention(scale, causal=causal, mask_mod=mask_mod, score_mod=score_mod)
    return WholeCache(route(absorb(attend), chunked(attend, max_keys)), check_backend(backend))
