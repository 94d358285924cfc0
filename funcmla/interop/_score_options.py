"""FlashAttention's `window_size`, `softcap` and `alibi_slopes`, as mods."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from funcmla.core import checks
from funcmla.core.mods import sliding_window, soft_cap
from funcmla.core.scoring import MaskMod, ScoreMod


class ScoreOptions(NamedTuple):
    """Holds only numbers and a tensor, which an operator under `torch.compile` can take."""

    left: int  # how far before its own position a query sees
    right: int
    softcap: float  # 0 for none
    slopes: Tensor | None  # [requests, heads]

    def mask_mod(self, causal: bool) -> MaskMod | None:
        right = UNBOUNDED if causal else self.right
        if self.left == right == UNBOUNDED:
            return None
        return sliding_window(self.left + 1) if causal or self.left == right else self._window

    def score_mod(self) -> ScoreMod | None:
        if self.slopes is not None:
            return self._biased
        return soft_cap(self.softcap) if self.softcap else None

    def _window(self, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
        return (q_pos - k_pos <= self.left) & (k_pos - q_pos <= self.right)

    def _biased(
        self, s: Tensor, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor
    ) -> Tensor:
        assert self.slopes is not None
        # FlashAttention caps the product alone, so the bias is unbounded.
        capped = soft_cap(self.softcap)(s, request, head, q_pos, k_pos) if self.softcap else s
        return capped - self.slopes[request, head].to(s.dtype) * (q_pos - k_pos).abs()


UNBOUNDED = checks.MAX_LENGTH
NO_OPTIONS = ScoreOptions(UNBOUNDED, UNBOUNDED, 0.0, None)


def score_options(
    window_size: Sequence[int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    q: Tensor,
    cu_seqlens_q: Tensor,
) -> ScoreOptions:
    """Returns the checked options, or `NO_OPTIONS` itself if they change nothing."""
    if window_size is None or (type(window_size) is tuple and window_size == (-1, -1)):
        if not softcap and alibi_slopes is None:
            return NO_OPTIONS
        window_size = -1, -1
    left, right = _sides(window_size)
    off = softcap is None or (isinstance(softcap, Real) and softcap <= 0)
    cap = 0.0 if off else checks.positive("softcap", softcap)
    requests = checks.instance("cu_seqlens_q", cu_seqlens_q, Tensor).numel() - 1
    slopes = None if alibi_slopes is None else _slopes(alibi_slopes, q, max(requests, 0))
    if requests < 1 or (left == right == UNBOUNDED and off and slopes is None):
        return NO_OPTIONS
    return ScoreOptions(left, right, cap, slopes)


def _sides(window_size: Sequence[int]) -> list[int]:
    if not hasattr(window_size, "__len__"):
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    sides = []
    for i, side in enumerate(window_size):
        # FlashAttention 4 writes None where the earlier versions take any negative number.
        size = -1 if side is None else checks.integer(f"window_size[{i}]", side, -(2**63))
        sides.append(size if 0 <= size < UNBOUNDED else UNBOUNDED)
    return sides


def _slopes(alibi_slopes: Tensor, q: Tensor, requests: int) -> Tensor:
    heads = checks.tensor("q", q, ("tokens", "heads", "width")).shape[1]
    shape = checks.instance("alibi_slopes", alibi_slopes, Tensor).shape
    if shape != (heads,) and shape != (requests, heads):
        raise ValueError(
            f"alibi_slopes has shape {list(shape)}; it must be [heads] = [{heads}] or "
            f"[requests, heads] = [{requests}, {heads}]"
        )
    slopes = checks.tensor("alibi_slopes", alibi_slopes.expand(requests, -1), ("requests", "heads"))
    checks.same_device("alibi_slopes", slopes, "q", q)
    return slopes
