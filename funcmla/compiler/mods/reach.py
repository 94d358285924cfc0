"""Refusing a captured tensor that the host can tell is too short. Kernels would only clamp."""

from functools import lru_cache

from torch import Tensor

from funcmla.compiler.mods.graph import Node, in_order
from funcmla.core.batch import Batch, on_host, request_window, token_count
from funcmla.core.call import Call
from funcmla.core.memo import GREATEST_INDICES, memoised


@lru_cache(1024)
def _indices(graph: Node) -> list[tuple[int, int, Node]]:
    """Returns `(slot, axis, index)` for each axis of each load from a captured tensor."""
    loads = [node for node in in_order(graph, set()) if node.op == "load"]
    return [(load.value, *indexed) for load in loads for indexed in enumerate(load.args)]


def _greatest(batch: Batch) -> dict[str, int]:
    if (lengths := on_host(batch)) is None:
        return {"request": request_window(batch).stop - 1}
    (active,) = lengths.query_lens.nonzero()
    last = int(lengths.seq_lens[active].max()) - 1
    return {"request": lengths.first + int(active[-1]), "q_pos": last, "k_pos": last}


def check_reach(role: str, graph: Node, tensors: tuple[Tensor, ...], call: Call) -> None:
    batch = call.batch
    if not (tensors and token_count(batch)):
        return
    greatest = memoised(batch, GREATEST_INDICES, lambda: _greatest(batch))
    greatest = greatest | {"head": batch.first_head + call.q.content.shape[1] - 1}
    for slot, axis, index in _indices(graph):
        name = index.value if index.op == "input" else "an index"
        reached = index.value if index.op == "constant" else greatest.get(name, 0)
        if not -(size := tensors[slot].shape[axis]) <= reached < size:
            raise ValueError(
                f"{role} indexes axis {axis} of a tensor of shape {list(tensors[slot].shape)}, "
                f"where {name} reaches {reached}; make that axis longer"
            )
