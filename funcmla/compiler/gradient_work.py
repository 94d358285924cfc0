"""The transposes of the attention primitives, as launches of the backward kernels.

Each takes the primitive's result, the gradients of that, which inputs need one, and the inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.compiler import kernel_arguments
from funcmla.core.page_gradients import GradientTotal
from funcmla.core.state import State
from funcmla.kernels.arguments import Requests
from funcmla.kernels.backward_call import Backward, Listed, Parts
from funcmla.kernels.generated import ModFunctions

Gradients = tuple[Tensor | None, ...]
# Elements of the selected rows that are copied out, and differentiated, at a time.
MOST_SELECTED = 2**26


class Setting(NamedTuple):
    """What a backward launch needs besides the tensors that autograd keeps."""

    run: Callable[[Backward], object]
    requests: Requests
    scale: float
    mods: ModFunctions


def _empty_like(parts: Sequence[Tensor | None]) -> Any:
    return [x if x is None or not x.shape[2] else x.new_empty(x.shape) for x in parts]


def _queries(content: Tensor, rope: Tensor, d_out: Tensor) -> Parts:
    return Parts(content, rope, content.new_empty(d_out.shape))


def of_packed_keys(
    setting: Setting, key_start: Tensor, state: State, given: State, needed: Sequence[bool], *x: Any
) -> Gradients:
    """`x` is the queries' content and rope, and the keys', and their value unless it is content."""
    queries, keys = _queries(x[0], x[1], given.out), Parts(x[2], x[3], x[4] if x[4:] else None)
    d_queries = Parts._make(_empty_like((*x[:2], None))) if any(needed[:2]) else None
    d_keys = Parts(*_empty_like(keys)) if any(needed[2:]) else None
    shares_rope = keys.rope.shape[1] != keys.content.shape[1]
    if d_keys is not None and shares_rope:
        shape = *keys.content.shape[:2], keys.rope.shape[2]
        d_keys = d_keys._replace(rope=keys.rope.new_empty(shape, dtype=torch.float32))
    run, requests, scale, mods = setting
    results = *state, given.out, given.lse.contiguous(), d_queries, d_keys
    run(Backward(queries, keys, key_start, requests, scale, *results, mods))
    if d_keys is not None and shares_rope:
        d_keys = d_keys._replace(rope=d_keys.rope.sum(1, keepdim=True).to(keys.rope.dtype))
    found = *(d_queries or [None] * 2)[:2], *(d_keys or [None] * 3)
    # Autograd would pad the gradient of a slice without columns to that of the whole tensor.
    return tuple(d if d is not None and d.shape[2] else None for d in found[: len(x)])


def of_selection(
    setting: Setting, state: State, given: State, needed: Sequence[bool], *x: Tensor
) -> Gradients:
    """`x` is the absorbed queries, a pool of rows, each entry's row in it, and a `Listed`.

    A token is taken as a request that has its own copy of the rows that it selected.
    """
    content, rope, pool, index, request, q_pos, k_pos = x
    (tokens, heads, latent), k, widths = content.shape, index.shape[1], pool.shape[1]
    d_content, d_rope = _empty_like((content, rope))
    total, step = GradientTotal(pool[:, None]), max(1, MOST_SELECTED // (k * widths))
    # A row that is hidden may hold NaN. One that is not has already put it into the state.
    pool, inputs = pool.nan_to_num(0, 0, 0), setting.requests.mods
    starts = torch.arange(min(step, tokens) + 1, dtype=torch.int32, device=pool.device)

    def as_keys(rows: Tensor) -> Parts:
        return Parts(rows[:, None, :latent], rows[:, None, latent:], None)

    for first in range(0, tokens, step):
        own, count = slice(first, first + step), min(step, tokens - first)
        rows = pool[index[own].flatten()]
        d_rows = torch.empty_like(rows, dtype=torch.float32) if needed[2] else None
        requests = kernel_arguments.varlen_requests(starts[: count + 1], count, heads, False)
        work = Backward(
            _queries(content[own], rope[own], given.out[own]),
            as_keys(rows),
            starts[: count + 1] * k,
            requests._replace(mods=inputs and inputs._replace(first_request=0)),
            setting.scale,
            state.out[own],
            state.lse[own],
            given.out[own],
            given.lse[own].contiguous(),
            Parts(d_content[own], d_rope[own], None) if any(needed[:2]) else None,
            None if d_rows is None else as_keys(d_rows),
            setting.mods,
            Listed(request[own], q_pos[own], k_pos[own]),
        )
        setting.run(work)
        if d_rows is not None:
            total.add_rows(index[own].masked_fill(k_pos[own] < 0, -1), d_rows)
    d_pool = total.result() if needed[2] else None
    d_queries = (d_content, d_rope if rope.shape[2] else None) if any(needed[:2]) else (None, None)
    return *d_queries, None if d_pool is None else d_pool[:, 0], None, None, None, None
