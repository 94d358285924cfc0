"""The one function type that transforms take and return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.core import blueprints, custom_ops, expression_names
from funcmla.core.batch import Batch, traced_on_host
from funcmla.core.cache import Cache
from funcmla.core.call import Call, NewRows, Queries
from funcmla.core.primitives import ACTIVE, Primitives
from funcmla.core.scoring import name_of
from funcmla.core.state import State, placed_in
from funcmla.core.torch_modes import (
    is_autocasting,
    is_in_forward_mode,
    is_tracked,
    outside_the_graph,
    without_autocast,
)
from funcmla.core.weights import Weights

AttentionFunction = Callable[..., State]


class Expression(ABC):
    """An attention function that can run under any interpreter of the primitives."""

    _named: expression_names.Named
    chooses_interpreter: ClassVar[bool] = False
    opaque: ClassVar[bool] = False  # whether it may run functions that are not among its fields
    invariant = False  # whether it promises the same bits in any batch

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            expression_names.register(self)

    @property
    def is_fixed(self) -> bool:
        """Whether it is known to hold no tensor, and no function of the user's."""
        named = vars(self).get("_named")
        return named is not None and named.fixed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(value for name, value in vars(self).items() if name[0] != "_")

    # Not a dataclass's own: PyTorch 2.11's compiler hashes an instance before its fields are set.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expression):
            return False
        # Each layer may build its own, and comparing them part by part is slow.
        named = None if torch.compiler.is_compiling() else vars(self).get("_named")
        same = named is not None and named is vars(other).get("_named")
        return same or self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.__reduce__())

    def __call__(
        self,
        q: Queries,
        cache: Cache,
        batch: Batch,
        weights: Weights | None = None,
        *,
        out: Float[Tensor, "tokens heads value"] | None = None,
        rows: NewRows | None = None,
    ) -> State:
        """Attention of the batch's queries over the cache. No argument but `out` is changed.

        With `weights=None` the up-projections are the identity: `q` is latent + rope wide and
        the result is latent wide.

        `out` receives the result's `out`. `rows` are those that `append` stored for this batch,
        which expanded attention then reads in place of a float8 cache's rounded copies.
        """
        if out is not None or rows is not None:
            if torch.compiler.is_compiling():
                return outside_the_graph(self, q, cache, batch, weights, out=out, rows=rows)
            state = self.with_options(q, cache, batch, weights, out, rows)
            if out is not None:
                torch.autograd.graph.increment_version(out)  # autograd sees no kernel's write
            return state
        if torch.compiler.is_compiling():
            parts, matrices = (
                custom_ops.as_list(q),
                [] if weights is None else [weights.uk, weights.uv],
            )
            if is_tracked(*parts, *matrices, cache.pages, cache.scale):
                return outside_the_graph(self, q, cache, batch, weights)
            all_on_gpu = cache.pages.is_cuda and not traced_on_host(batch)
            name, held, integers = blueprints.take_apart(self, all_on_gpu)
            if is_tracked(*held):
                return outside_the_graph(self, q, cache, batch, weights)
            context = cache.pages, *custom_ops.flatten(cache, batch)
            arguments = held, integers, parts, matrices, *context
            return State(*custom_ops.ATTEND(name, torch.is_grad_enabled(), *arguments))
        if is_in_forward_mode():
            # PyTorch 2.14's compiler skips a function given duals, but traces those that it calls.
            return outside_the_graph(ACTIVE.get().evaluate, self, q, cache, batch, weights)
        return ACTIVE.get().evaluate(self, q, cache, batch, weights)

    def with_options(
        self,
        q: Queries,
        cache: Cache,
        batch: Batch,
        weights: Weights | None,
        out: Tensor | None,
        rows: NewRows | None,
    ) -> State:
        return placed_in(out, ACTIVE.get().evaluate(self, q, cache, batch, weights, out, rows))

    def evaluate(self, ops: Primitives, call: Call) -> State:
        self.check(ops, call)
        return self.run_checked(ops, call)

    def run_checked(self, ops: Primitives, call: Call) -> State:
        """Returns what `evaluate` does, for a call that is known to pass `check`."""
        dtype = call.q.content.dtype
        if not is_autocasting():
            return self.run(ops, call, None, dtype)
        with without_autocast(call.device):
            return self.run(ops, call, None, dtype)

    @abstractmethod
    def check(self, ops: Primitives, call: Call) -> None:
        """Raises every error that `run` would, before anything is launched.

        `call.q` may be that of an enclosing call: only its dtype, device and heads are right.
        """

    def prefetch(self, ops: Primitives, call: Call) -> Callable[[], Tensor] | None:
        """Starts any transfer that `run` would wait for, to be handed back as `call.prefetched`."""
        return None

    @abstractmethod
    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        """Returns this call's state merged with `carry`, with `out` in `dtype`."""


@dataclass(frozen=True, eq=False, repr=False)
class UserFunction(Expression):
    """Any callable `f(q, cache, batch, weights) -> State`."""

    function: AttentionFunction

    opaque = True

    def check(self, ops: Primitives, call: Call) -> None:
        pass

    def run(self, ops: Primitives, call: Call, carry: State | None, dtype: torch.dtype) -> State:
        return ops.finish(ops.call_user(self.function, call), carry, dtype)

    def __repr__(self) -> str:
        return name_of(self.function)


def as_expression(name: str, f: AttentionFunction, keeps_bits: bool = False) -> Expression:
    """An invariant `f` is refused, unless the caller `keeps_bits`: returns its result unchanged."""
    if isinstance(f, Expression):
        if f.invariant and not keeps_bits:
            raise ValueError(
                f"{name} is {f}, but a transform outside it would not keep that promise; put "
                "jit(..., invariant=True) outermost, or give mla(..., invariant=True) the group"
            )
        return f
    if not callable(f):
        raise TypeError(
            f"{name} must be an attention function, such as attention(scale), "
            f"got {type(f).__name__}"
        )
    return UserFunction(f)


def parts_of(value: Any) -> list[Expression]:
    """Returns an expression, or those of a tuple, each followed by the expressions inside it."""
    # It stays out of the mods, so that the compiler does not come to depend on them.
    if isinstance(value, Expression):
        node: Any = value
        return [value, *parts_of(tuple([getattr(node, field.name) for field in fields(node)]))]
    return [part for inner in value for part in parts_of(inner)] if type(value) is tuple else []


def spell(name: str, *arguments: object, **options: object) -> str:
    """Returns a call as it would be typed. Options that are None are left out."""
    words = [repr(argument) for argument in arguments]
    for key, value in options.items():
        if value is not None:
            words.append(f"{key}={name_of(value) if callable(value) else repr(value)}")
    return f"{name}({', '.join(words)})"
