"""Interval arithmetic on a mask: does it show every key in a range, or none?

The answer errs towards "perhaps". It lets kernels skip the tiles that a mask hides, and leave the
mask out where it hides nothing. Integer and boolean operations are followed. So is a captured
tensor's element if only the request selects it.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from funcmla.compiler.mods.emit import Writer
from funcmla.compiler.mods.extents import Extent, fits, of_dtype, unwrapped
from funcmla.compiler.mods.graph import INTEGERS, Node, in_order, inputs_of

TRUE, FALSE = "(zero == 0)", "(zero != 0)"


class Interval(NamedTuple):
    """The names of the least and the greatest value. For booleans: "all" and "any"."""

    low: str
    high: str
    extent: Extent = (0, 1)


_PERHAPS = Interval(FALSE, TRUE)


class _Bounder:
    def __init__(self, reads_tensors: bool) -> None:
        self.reads_tensors, self.writer = reads_tensors, Writer()
        self.let, self.trusted = self.writer.let, TRUE

    def both(self, a: str, b: str) -> str:
        if FALSE in (a, b):
            return FALSE
        return a if b == TRUE else b if a == TRUE else self.let(f"{a} & {b}")

    def either(self, a: str, b: str) -> str:
        if TRUE in (a, b):
            return TRUE
        return a if b == FALSE else b if a == FALSE else self.let(f"{a} | {b}")

    def negated(self, x: Interval) -> Interval:
        opposite = {TRUE: FALSE, FALSE: TRUE}
        low, high = (opposite.get(end) or self.let(f"{end} ^ {TRUE}") for end in (x.high, x.low))
        return Interval(low, high)

    def bound(self, root: Node) -> Interval:
        known: dict[Node, Interval | None] = {}
        for node in in_order(root, set()):
            args = [known[arg] for arg in node.args]
            if node.dtype.is_floating_point:
                known[node] = None
            elif node.op == "constant":
                known[node] = self._constant(node)
            elif self.reads_tensors and node.op != "input" and inputs_of(node) <= {"request"}:
                known[node] = self._exact(node)
            elif node.dtype == torch.bool:
                known[node] = self._boolean(node, args)
            else:
                known[node] = self._integer(node, args)
        return known[root] or _PERHAPS

    def _constant(self, node: Node) -> Interval | None:
        if node.dtype == torch.bool:
            return Interval(TRUE, TRUE) if node.value else Interval(FALSE, FALSE)
        if not fits(extent := (node.value, node.value), torch.int64):
            return None
        name = self.let(f"tl.cast(zero, tl.int64) + {node.value}")
        return Interval(name, name, extent)

    def _exact(self, node: Node) -> Interval:
        value = self.writer.value(node)
        if node.dtype == torch.bool:
            return Interval(value.name, value.name)
        name, extent = self.let(f"tl.cast({value.name}, tl.int64)"), value.extent
        if extent is None or not fits(extent, torch.int32):
            # Sums of int64 could wrap, so nothing is concluded unless this one turns out small.
            least, greatest = extent = of_dtype(torch.int32)
            small = self.let(f"({name} >= {least}) & ({name} <= {greatest})")
            self.trusted = self.both(self.trusted, small)
        return Interval(name, name, extent)

    def _boolean(self, node: Node, operands: list[Interval | None]) -> Interval:
        args = [arg for arg in operands if arg is not None]
        if node.op in ("load", "cast") or len(args) < len(operands):
            return _PERHAPS
        a, b, both, either = args[0], args[-1], self.both, self.either
        match node.op:
            case "not":
                return self.negated(a)
            case "and":
                return Interval(both(a.low, b.low), both(a.high, b.high))
            case "or":
                return Interval(either(a.low, b.low), either(a.high, b.high))
            case "xor" | "where":
                chosen, unless = args[1] if node.op == "where" else self.negated(b), self.negated(a)
                return Interval(
                    both(either(unless.low, chosen.low), either(a.low, b.low)),
                    either(both(a.high, chosen.high), both(unless.high, b.high)),
                )
            case "lt" | "le":
                sign = "<" if node.op == "lt" else "<="
                always, ever = f"{a.high} {sign} {b.low}", f"{a.low} {sign} {b.high}"
                return Interval(self.let(always), self.let(ever))
            case "eq" | "ne":
                equal = Interval(
                    self.let(f"({a.high} <= {b.low}) & ({b.high} <= {a.low})"),
                    self.let(f"({a.low} <= {b.high}) & ({b.low} <= {a.high})"),
                )
                return equal if node.op == "eq" else self.negated(equal)
        return _PERHAPS

    def _integer(self, node: Node, operands: list[Interval | None]) -> Interval | None:
        args = [arg for arg in operands if arg is not None]
        if node.op == "load" or len(args) < len(operands):
            return None
        extent = unwrapped(node, [arg.extent for arg in args])
        if not fits(extent, node.dtype) or (ends := self._ends(node, args)) is None:
            return None
        return Interval(self.let(ends[0]), self.let(ends[1]), extent)

    def _ends(self, node: Node, args: list[Interval]) -> tuple[str, str] | None:
        if node.op == "input":
            ends = (
                ["request"] * 2 if node.value == "request" else [f"{node.value}[{i}]" for i in "01"]
            )
            return f"tl.cast({ends[0]}, tl.int64)", f"tl.cast({ends[1]}, tl.int64)"
        (low, high, _), (other_low, other_high, (least, greatest)) = args[0], args[-1]
        match node.op:
            case "cast" if node.args[0].dtype in (torch.bool, *INTEGERS):
                return f"tl.cast({low}, tl.int64)", f"tl.cast({high}, tl.int64)"
            case "add":
                return f"{low} + {other_low}", f"{high} + {other_high}"
            case "sub":
                return f"{low} - {other_high}", f"{high} - {other_low}"
            case "mul":
                pairs = product((low, high), (other_low, other_high))
                a, b, c, d = (self.let(f"{x} * {y}") for x, y in pairs)
                corners = "tl.{0}(tl.{0}({1}, {2}), tl.{0}({3}, {4}))".format
                return corners("minimum", a, b, c, d), corners("maximum", a, b, c, d)
            case "minimum" | "maximum":
                return f"tl.{node.op}({low}, {other_low})", f"tl.{node.op}({high}, {other_high})"
            case "abs":
                return f"tl.maximum(tl.maximum({low}, -{high}), 0)", f"tl.maximum({high}, -{low})"
            case "where":
                first, second = args[1], args[2]
                template = (
                    f"tl.where({low}, {{1}}, tl.where({high}, tl.{{0}}({{1}}, {{2}}), {{2}}))"
                )
                return (
                    template.format("minimum", first.low, second.low),
                    template.format("maximum", first.high, second.high),
                )
            case "right_shift" if 0 <= least == greatest < 64:
                return f"{low} >> {other_low}", f"{high} >> {other_low}"
            case "floor_divide" | "remainder" if other_low == other_high and greatest > 0:
                return self._divided(node.op, args[0], args[1])
        return None

    def _divided(self, op: str, dividend: Interval, divisor: Interval) -> tuple[str, str]:
        by = divisor.low
        if divisor.extent[0] <= 0:
            self.trusted = self.both(self.trusted, self.let(f"{by} > 0"))
            by = self.let(f"tl.maximum({by}, 1)")
        ends = dividend.low, dividend.high
        first, last = (self.let(f"floor_divide({end}, {by})") for end in ends)
        if op == "floor_divide":
            return first, last
        template = f"tl.where({first} == {last}, {{}} - {first} * {by}, {{}})"
        return template.format(dividend.low, "0"), template.format(dividend.high, f"{by} - 1")


@lru_cache(1024)
def source(mask: Node, reads_tensors: bool) -> str | None:
    """Returns the source of a function that gives `(all, any)` of the mask over ranges.

    The result is None if that function could only say "perhaps". Its `head`, `q_pos` and `k_pos`
    are pairs: the first and the last. Unless it `reads_tensors`, it needs nothing of Triton that
    NumPy cannot stand in for.
    """
    bounder = _Bounder(reads_tensors)
    found = bounder.bound(mask)
    if (found.low, found.high) == (_PERHAPS.low, _PERHAPS.high):
        return None
    doubted = bounder.negated(Interval(bounder.trusted, bounder.trusted)).low
    result = f"{bounder.both(found.low, bounder.trusted)}, {bounder.either(found.high, doubted)}"
    return bounder.writer.function("tensors, request, head, q_pos, k_pos", result)
