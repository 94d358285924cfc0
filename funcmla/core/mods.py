"""Common masks and score changes. They are ordinary mods: yours compile the same way."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from funcmla.core import checks
from funcmla.core.drawings import MOST_PAIRS, draw_mask
from funcmla.core.picture import Picture
from funcmla.core.pytree import describe
from funcmla.core.scoring import ScoreMod


@dataclass(frozen=True, repr=False)
class _SlidingWindow:
    size: int

    def __call__(self, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
        return (q_pos - k_pos).abs() < self.size

    def draw(self) -> Picture:
        """Returns a picture of the window. `draw_mask` draws it at other lengths."""
        seq_len = min(max(2 * self.size, 16), MOST_PAIRS)
        return draw_mask(self, seq_len, min(seq_len, MOST_PAIRS // seq_len))

    def _repr_svg_(self) -> str:
        return self.draw().svg()

    def __repr__(self) -> str:
        return f"sliding_window({self.size})"


def sliding_window(size: int) -> _SlidingWindow:
    """A query sees keys fewer than `size` positions away: if causal, itself and `size - 1` more."""
    return _SlidingWindow(min(checks.integer("size", size, 1), checks.MAX_LENGTH))


@dataclass(frozen=True, repr=False)
class _SoftCap:
    cap: float

    def __call__(self, s: Tensor, *_: Tensor) -> Tensor:
        return self.cap * torch.tanh(s / self.cap)

    def __repr__(self) -> str:
        return f"soft_cap({self.cap})"


def soft_cap(cap: float) -> ScoreMod:
    """`cap * tanh(s / cap)`, which keeps scores between `-cap` and `cap`."""
    return _SoftCap(checks.positive("cap", cap))


@dataclass(frozen=True, eq=False, repr=False)
class _Alibi:
    slopes: Tensor | int

    def __call__(
        self, s: Tensor, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor
    ) -> Tensor:
        if isinstance(self.slopes, Tensor):
            slope = self.slopes[head].to(s.dtype)
        else:
            # Heads past the largest power of two fall halfway between the earlier ones.
            whole = 1 << (self.slopes.bit_length() - 1)
            halves = torch.where(head < whole, 2 * head + 2, 2 * (head - whole) + 1)
            slope = torch.exp2(halves.to(s.dtype) * (-4 / whole))
        return s - slope * (q_pos - k_pos).abs()

    def __repr__(self) -> str:
        return f"alibi({describe(self.slopes) if isinstance(self.slopes, Tensor) else self.slopes})"


def alibi(slopes: Float[Tensor, " heads"] | int) -> ScoreMod:
    """Subtracts `slopes[head] * |q_pos - k_pos|`.

    A number of heads, counted over all ranks, stands for the slopes of Press et al. (2021).
    """
    if isinstance(slopes, Tensor):
        return _Alibi(checks.tensor("slopes", slopes, ("heads",)))
    return _Alibi(checks.integer("slopes", slopes, 1))


@dataclass(frozen=True, eq=False, repr=False)
class _TreeMask:
    ancestors: Tensor
    start: Tensor
    last: Tensor  # as a Python number, each size of tree would be compiled into a kernel

    def __call__(self, request: Tensor, head: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
        start = self.start[request]
        node, other = (torch.minimum((x - start).clamp(min=0), self.last) for x in (q_pos, k_pos))
        tree = (request, node, other) if self.ancestors.ndim == 3 else (node, other)
        return (k_pos < start) | ((q_pos >= start) & self.ancestors[tree])

    def draw(self, request: int = 0) -> Picture:
        """Returns a picture of which nodes each node of a request's tree sees."""
        if checks.integer("request", request) >= len(self.start):
            raise ValueError(f"request must be below {len(self.start)}, got {request}")
        alone = replace(self, start=torch.zeros_like(self.start))
        return draw_mask(alone, self.ancestors.shape[-1], request=request, device=self.start.device)

    def _repr_svg_(self) -> str:
        return self.draw().svg()

    def __repr__(self) -> str:
        return f"tree_mask({describe(self.ancestors)}, {describe(self.start)})"


def tree_mask(
    ancestors: Bool[Tensor, "*requests nodes nodes"], start: Int[Tensor, " requests"]
) -> _TreeMask:
    """For verifying a tree of speculated tokens, whose node i is at position `start[request] + i`.

    A node sees every key before `start`, and node j if `ancestors[i, j]`; that includes itself.
    With `causal`, parents must come before their children. Both tensors are read at each call.
    """
    shared = not (isinstance(ancestors, Tensor) and ancestors.ndim == 3)
    checks.tensor("ancestors", ancestors, ("requests", "nodes", "nodes")[shared:], (torch.bool,))
    checks.tensor("start", start, ("requests",), (torch.int32, torch.int64))
    checks.same_device("start", start, "ancestors", ancestors)
    *trees, nodes, others = ancestors.shape
    if nodes != others or not nodes or trees not in ([], [len(start)]):
        raise ValueError(
            f"ancestors has shape {list(ancestors.shape)}; it must be [nodes, nodes] with a node "
            f"or more, or [{len(start)}, nodes, nodes] with a tree for each entry of start"
        )
    return _TreeMask(ancestors, start, start.new_full((), nodes - 1))
