"""Compiling an expression."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from funcmla.compiler.backends import (
    NoKernelsError,
    Promises,
    check_backend,
    check_products,
    within,
)
from funcmla.compiler.invariance import check_invariant, in_pytorch
from funcmla.compiler.lowered import Lowered
from funcmla.compiler.recorder import lower
from funcmla.core import checks
from funcmla.core.batch import Batch
from funcmla.core.cache import Cache
from funcmla.core.call import Call, Queries, checked_call
from funcmla.core.expression import AttentionFunction, Expression, as_expression, spell
from funcmla.core.primitives import Primitives
from funcmla.core.state import State
from funcmla.core.weights import Weights


@dataclass(frozen=True, eq=False, repr=False)
class Jit(Expression):
    f: Expression
    backend: str
    products: str | None = None
    invariant: bool = False

    chooses_interpreter = True

    def evaluate(self, ops: Primitives, call: Call) -> State:
        # One choice of interpreter serves both the check and the run.
        return self.f.evaluate(self._interpreter(ops, call), call)

    def check(self, ops: Primitives, call: Call) -> None:
        self.f.check(self._interpreter(ops, call), call)

    def prefetch(self, ops: Primitives, call: Call) -> Callable[[], Tensor] | None:
        return self.f.prefetch(self._interpreter(ops, call), call)

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        return self.f.run(self._interpreter(ops, call), call, carry, dtype)

    def lower(
        self, q: Queries, cache: Cache, batch: Batch, weights: Weights | None = None
    ) -> Lowered:
        """The steps that this call would take, without running them.

        With a kernel backend named and tensors that it could not run on, they are those of an H100.
        A function of your own is called with meta tensors, so it must keep none between calls.
        """
        return lower(self, checked_call(q, cache, batch, weights))

    def check_cache(self, cache: Cache) -> None:
        if self.products is not None and not cache.quantized:
            raise ValueError(
                f'products="float8" needs a float8 cache, but cache.pages is {cache.pages.dtype}; '
                "leave products out"
            )

    def _interpreter(self, ops: Primitives, call: Call) -> Primitives:
        self.check_cache(call.cache)
        try:
            chosen = within(ops, self.backend, *call.tensors())
        except NoKernelsError as error:
            if self.invariant:  # its advice would be refused in turn
                raise in_pytorch(error.args[1]) from None
            raise
        if self.products or self.invariant:
            return chosen.keeping(Promises(self.products, self.invariant))
        return chosen

    def __repr__(self) -> str:
        backend = None if self.backend == "auto" else self.backend
        promises = {"invariant": self.invariant or None, "products": self.products}
        return spell("jit", self.f, backend=backend, **promises)


def jit(
    f: AttentionFunction,
    *,
    backend: str = "auto",
    invariant: bool = False,
    products: str | None = None,
) -> Jit:
    """Equals `f`, but runs as kernels, as do the calls to funcmla inside a function of your own.

    `backend` is "torch", "triton" (portable kernels), "hopper" (Gluon kernels where they win) or
    "auto": the fastest that applies, and "torch" under `torch.func`. A named backend runs or
    raises. The kernels have gradients.

    With `invariant=True`, the bits of a token's result depend only on its query, its visible keys
    and the weights, whatever the batch and its cuts into steps. `f` must then be `attention`, under
    `absorb` if it is given weights, and perhaps under `dcp(move="states")`. Anything else raises.

    `products="float8"` needs a float8 cache. It lets kernels round the queries to float8 too, which
    is faster on Hopper, for about twenty times the error.

    >>> import funcmla as fm
    >>> inputs = fm.testing.Case(query_lens=(1,), seq_lens=(40,)).inputs()
    >>> compiled = fm.jit(fm.absorb(fm.attention(scale=0.1)))
    >>> compiled(*inputs)
    State(out=float32[1, 16, 128], lse=float32[1, 16])
    >>> [step.name for step in compiled.lower(*inputs).steps]
    ['project', 'attend', 'project']
    """
    f = as_expression("f", f, keeps_bits=True)
    if f.invariant and backend == "auto" and isinstance(f, Jit):
        backend = f.backend  # the promise that it inherits is checked against its own backend
    if invariant := checks.instance("invariant", invariant, bool) or f.invariant:
        check_invariant(f, backend)
    return Jit(f, check_backend(backend), check_products(products), invariant)
