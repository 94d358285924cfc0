"""Which expressions can keep the promise of `invariant=True`."""

from typing import Any

from funcmla.core.attention import Attention
from funcmla.core.expression import Expression, UserFunction
from funcmla.transforms.chunked import Chunked
from funcmla.transforms.dcp import MovingKeys
from funcmla.transforms.partition import Partition
from funcmla.transforms.route import Route
from funcmla.transforms.shared_prefix import SharedPrefix

_ABSORBED = "use absorb(attention(...)), or mla(..., invariant=True)"
_REFUSED = (
    (Chunked, f"chunked, whose cuts depend on the batch; {_ABSORBED}"),
    (Partition, f"a partition, whose cuts depend on the batch; {_ABSORBED}"),
    (SharedPrefix, f"shared_prefix, whose cuts depend on the other requests; {_ABSORBED}"),
    (Route, f"route, which picks a form by the lengths of a step; {_ABSORBED}"),
    (MovingKeys, 'dcp with move="keys", whose cuts depend on the batch; use move="states"'),
    (
        UserFunction,
        "a function of your own, whose arithmetic funcmla cannot see; call an invariant function "
        "from inside yours, and test yours with funcmla.testing.check_invariance",
    ),
)
EXPANSION = (
    "invariant=True cannot hold for expansion, which attention does when it is given weights, "
    f"as its products depend on the number of keys; {_ABSORBED}"
)
GRADIENTS = (
    "invariant=True cannot hold where gradients are required, as the projections are then "
    "PyTorch's, which picks its products by the batch's shapes; call it without gradients"
)


def check_invariant(f: Expression, backend: str) -> None:
    """Raises if any part of `f` can never keep the promise. Expansion depends on the call."""
    if backend == "torch":
        raise in_pytorch("it was asked for")
    for kind, reason in _REFUSED:
        if isinstance(f, kind):
            raise ValueError(f"invariant=True cannot hold for {f}: it is {reason}")
    if not isinstance(f, Attention):
        wrapper: Any = f
        check_invariant(wrapper.f, getattr(wrapper, "backend", backend))


def in_pytorch(reason: str) -> ValueError:
    return ValueError(
        'invariant=True cannot hold in PyTorch (the "torch" backend), which picks its products by '
        f"the batch's shapes, and this call would run there because {reason}. Use the kernels, on "
        'a GPU and without gradients, or backend="triton" under TRITON_INTERPRET=1 on a CPU'
    )
