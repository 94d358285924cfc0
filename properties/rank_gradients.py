"""The law of `dcp`'s gradients on one rank, for simulated ranks and real processes alike."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.testing import Values
from properties.test_gradients import assert_equal_gradients


def _loss(state, factors):
    pairs = zip((state[0].double(), state[1].double().nan_to_num(neginf=0)), factors, strict=True)
    return sum((part * factor).sum() for part, factor in pairs)


def _factors(state, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(x.shape, generator=generator).to(x.device) for x in state]


def assert_has_the_oracles_gradients(
    group, case, build, heads, dtype, device, *, interleave=1, learned=False, unequal=False, **mods
):
    """`build(group, **mods)` is the function. With `learned`, a mod captures a parameter.

    With `unequal`, each rank takes a loss of its own. Returns this rank's gradients.
    """
    rank, world, sharded = group.rank(), group.size(), heads == "sharded"
    count = case.heads // world
    own = slice(rank * count, (rank + 1) * count) if sharded else slice(None)

    def leaves(dtype, values):
        slopes = torch.linspace(0.01, 0.05, case.heads, device=device).requires_grad_()
        values = tree_map(
            lambda x: x if x is None else x.to(dtype).clone().requires_grad_(), values
        )
        found = [x for x in tree_leaves(values) if x is not None] + [slopes] * learned
        return values, found, mods | ({"score_mod": fm.alibi(slopes)} if learned else {})

    given = case.values(dtype, device)
    values, theirs, options = leaves(torch.float64, given)
    exact = case.expected(values, **options)
    factors = [_factors(exact, seed * unequal) for seed in range(world)]
    expected = torch.autograd.grad(sum(_loss(exact, x) for x in factors) / world, theirs)

    (q, sequences, weights), mine, options = leaves(dtype, given)
    sequences = fm.summed_gradient(group, *sequences)
    if sharded:  # each rank takes its heads of the whole tensors
        q, *matrices = fm.summed_gradient(group, q, *tree_leaves(weights or ()))
        q, weights = q[:, own], weights and fm.Weights(*(x[own] for x in matrices))
    shard = fm.Shard(rank, world, interleave)
    inputs = case.inputs(shard=shard, values=Values(q, sequences, weights))
    state = build(group, **options)(*inputs)
    found = torch.autograd.grad(_loss(state, [x[:, own] for x in factors[rank]]), mine)
    assert_equal_gradients(
        found, expected, torch.float32 if learned and dtype.itemsize > 4 else dtype
    )
    return found
