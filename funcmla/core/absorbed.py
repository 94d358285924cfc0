"""Folding the up-projections into the queries and the result."""

from collections.abc import Callable

import torch

from funcmla.core.batch import on_host
from funcmla.core.call import Call
from funcmla.core.primitives import Primitives
from funcmla.core.scoring import Query
from funcmla.core.state import State
from funcmla.core.torch_modes import is_tracked

Run = Callable[[Primitives, Call, State | None, torch.dtype], State]


def run_absorbed(
    run: Run, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype
) -> State:
    """Returns what `run` gives for the call, but calls it without weights."""
    q, batch, weights = call.q, call.batch, call.weights
    if weights is None:
        return run(ops, call, carry, dtype)
    content = q.content
    if torch.is_grad_enabled() and not on_host(batch) and is_tracked(weights.uk):
        # Padding may hold NaN, which would reach `uk`'s gradient even at a weight of zero.
        content = content.masked_fill(batch.positions[:, None, None] < 0, 0)
    absorbed = Query(ops.project(content, weights.uk, call.dtype), q.rope)
    unrounded = dtype if carry is None else carry.out.dtype
    # The latents are rounded even if the result stays wide: a float32 product is far slower.
    latent, lse = run(ops, call.absorbed(absorbed), None, call.dtype)
    out = ops.project(latent, weights.uv.mT, unrounded, call.out if carry is None else None)
    return ops.finish(State(out, lse), carry, dtype)
