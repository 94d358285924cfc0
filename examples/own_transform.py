"""Three transforms of your own: a closure, a partition and ring attention.

Each is checked against the laws, and then run as kernels: on a GPU if there is one, and otherwise
in Triton's interpreter. It needs the `testing` extra.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

import funcmla as fm
from funcmla.testing import Case, assert_equal_states, check_transform

Attention = Callable[..., fm.State]


def by_heads(f: Attention, size: int) -> Attention:
    """A closure: it attends `size` heads at a time, which bounds the expanded keys' memory."""

    def some_heads(
        q: Tensor, cache: fm.Cache, batch: fm.Batch, weights: fm.Weights | None = None
    ) -> fm.State:
        states = []
        for first in range(0, q.shape[1], size):
            own = slice(first, first + size)
            mine = None if weights is None else fm.Weights(weights.uk[own], weights.uv[own])
            states.append(f(q[:, own], cache, batch.from_head(first), mine))
        return fm.State(*(torch.cat(parts, 1) for parts in zip(*states, strict=True)))

    return some_heads


@fm.partition
def near_and_far(
    lengths: fm.Lengths, near: Attention, far: Attention, *, window: int
) -> Iterator[fm.Part]:
    """A partition: `near` attends about the last `window` keys, and `far` all those before."""
    step = lengths.alignment
    cuts = [(s, max(s.start, (s.stop - window) // step * step)) for s in lengths.spans]
    yield fm.Part(far, [s._replace(stop=cut) for s, cut in cuts])
    yield fm.Part(near, [s._replace(start=cut) for s, cut in cuts])


def ring(f: Attention, group: object) -> Attention:
    """Ring attention: the ranks pass their pages on until each has attended them all."""

    def around_the_ring(
        q: Tensor, cache: fm.Cache, batch: fm.Batch, weights: fm.Weights | None = None
    ) -> fm.State:
        rank, world = batch.shard.rank, batch.shard.world
        states = {rank: f(q, cache, batch, weights)}
        for hop in range(1, world):
            cache = replace(cache, pages=fm.ring_shift(cache.pages, group))
            owner = (rank - hop) % world
            states[owner] = f(q, cache, batch.for_rank(owner), weights)
        # Merged in one order, the result has the same bits on every rank.
        return fm.merge(*(states[owner] for owner in range(world)))

    return around_the_ring


def run_as_kernels(
    name: str, transform: Callable[[Attention, object], Attention], world: int
) -> None:
    """Runs `transform(attend, group)` on `world` simulated ranks, against float64 attention."""
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    case = Case(query_lens=(24, 1), seq_lens=(150, 70), heads=4)
    values, attend = case.values(dtype, device), fm.attention(case.scale)

    def build(group: object) -> Attention:
        return fm.jit(transform(attend, group), backend="auto" if on_gpu else "triton")

    for state in case.across_ranks(build, values, world):
        assert_equal_states(state, case.expected(values))
    inputs = case.inputs(shard=fm.Shard(0, world), values=values)
    lowered = fm.testing.simulate_ranks(world, lambda group: build(group).lower(*inputs))[0]
    print(f"{name} is right in these kernels: {', '.join(lowered.kernels)}")


def main() -> None:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # it is read when Triton is first imported

    check_transform(lambda f: by_heads(f, 2))
    print("by_heads keeps the laws")
    check_transform(lambda f: near_and_far(f, fm.absorb(f), window=16))
    print("near_and_far keeps the laws")
    check_transform(ring, distributed=True)
    print("ring keeps the laws")

    run_as_kernels("by_heads", lambda f, _: by_heads(fm.absorb(f), 2), world=1)
    run_as_kernels("near_and_far", lambda f, _: near_and_far(f, fm.absorb(f), window=32), world=1)
    run_as_kernels("ring", ring, world=3)


if __name__ == "__main__":
    main()
