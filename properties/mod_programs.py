"""Random bodies of mods, over every dtype and the values at their edges.

A program grows a line at a time, and keeps the lines that PyTorch on the CPU accepts.
"""

import math
import platform
import warnings
from random import Random

import torch

SIDE = 16  # queries and keys; a multiple of any vector's width, as PyTorch's tails round otherwise
ON_X86 = platform.machine() in ("x86_64", "AMD64")
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
WHOLE = [0, 1, -1, 2, 3, -3, 5, 7, 8, 25, 31, 32, 63, 64, 127, -128, 255, 256, 300, 2049, -(2**15)]
WHOLE += [2**24 + 1, 2**30, 2**31 - 1, 2**31, -(2**31), 2**40 + 1, 2**63 - 1, -(2**63)]
REAL = [0.0, -0.0, 0.1, -0.3, 0.5, 1.0, -1.0, 2.5, -7.0, 1 / 3, 25.0, 1e-3, 65520.0, 1e10, -3e38]
REAL += [1e300, math.inf, -math.inf, math.nan]

# `a`, `b` and `c` are earlier values, `x` may also be a number or a 0-d tensor, `n` is a number,
# `i` is a small integer, `t` is a dtype and `o` is an operator. Adding False drops the sign of a
# zero, where PyTorch itself does not settle it.
EXACT = """
    {a} {o} {x}; {a} {o} {x}; {a} {o} {b}; {x} {o} {a}; {a} {o} {i}; {a} {less} {x}; {x} {less} {a}
    {a} // {x}; {x} // {a}; {a} % {x} + False; {x} % {a} + False
    torch.div({a}, {x}, rounding_mode='floor'); torch.div({x}, {a}); torch.mul({x}, {a})
    torch.add({a}, {x}, alpha={i}); {a}.sub({b}, alpha={i}); 2 ** {a}.long()
    -{a}; +{a}; ~{a}; abs({a}); {a}.square(); {a} ** 3; {a} ** -1; {a} ** -2; {a} ** 0
    {a}.to({t}); {a}.to({t}); {a}.to({t}, copy=True); {a}.type({t}); {a}.type_as({b}); {a}.to({b})
    {a}.to(int); {a}.to(float); {a}.to(bool); {a}.to({b}.device, dtype={t})
    {a}; {a}.clone(); {a}.detach(); torch.full_like({a}, {n}); torch.ones_like({a}, dtype={t})
    torch.where({a} {less} {b}, {c}, {x}); {a}.where({b}.bool(), {x}); {a}.masked_fill({b} > 2, {n})
    torch.minimum({a}, {b}) + False; {a}.max({b}) + False; {a}.relu() + False
    {a}.clamp({n}, {i}) + False; {a}.clamp(max={b}) + False
    torch.logical_xor({a}, {b}); {a}.logical_not(); {table}[{a}.long() % SIDE - {i} % 2 * SIDE]
"""
IN_PLACE = """
    {a} {o}= {x}; {a} {o}= {i}; {a} {o}= {b}; {a} //= {x}; {a}.add_({x}, alpha={i}); {a}.neg_()
    {a}.masked_fill_({b} > 2, {n}); {a}.lt_({x}); {a}.logical_or_({b}); {a}.abs_(); {a} **= 2
"""
# Their last bits are not settled, so nothing is computed from them.
APPROXIMATE = """
    {a}.exp(); {a}.exp2(); {a}.log(); {a}.log2(); {a}.log1p(); {a}.tanh(); {a}.sigmoid(); {a}.sin()
    {a}.cos(); {a}.sqrt(); {a}.rsqrt(); {a} ** 0.5; {a} ** -0.5; {a} ** {n}
    {a} ** 5.0; {n} ** ({a} * 1.0)
    s * {i}; s / {i}; -s; s.sigmoid(); s.log1p(); s.rsqrt(); s ** 1.5; s ** -3; s.tanh(); s.cos()
"""
# Bounds can follow these.
INDEXING = """
    {a} + {b}; {a} - {b}; {a} * {i}; {a} * {b}; {a} + {n}; {a} // {i}; {a} % {i}; {a} >> {i}
    abs({a}); {a}.to({t}); {a} {less} {i}; {a} {less} {b}; {a} & {b}; ~{a}; {a}.relu() + False
    torch.where({a} {less} {i}, {b}, {c}); {a} - {table}[request]; {a} // {table}[request]
"""
OPERATORS = ["+", "-", "*", "*", "/", "/", "&", "|", "^", "<<", ">>"]
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]


def tables(device="cpu"):
    """Returns the tensors that a program may capture: a row and a 0-d tensor of each dtype."""
    random, found = Random(0), {}
    for name in DTYPES:
        edges = random.sample(REAL if name in FLOATS else WHOLE, SIDE)
        wide = torch.tensor(edges, dtype=torch.float64 if name in FLOATS else torch.int64)
        found[f"{name}s"] = wide.to(device, getattr(torch, name))
        found[f"one_{name}"] = torch.tensor(300.7 if name in FLOATS else 300).to(found[f"{name}s"])
    return found


def arguments():
    """Returns `s, request, head, q, k`, each at full size and with memory of its own."""
    q, k = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    s = torch.tensor([0.0, math.inf, -math.inf, math.nan, *torch.linspace(-9, 9, SIDE**2 - 4)])
    return s.view(SIDE, SIDE), q * 0 + 2, q * 0 + 1, q.clone(), k.clone()


class Program:
    def __init__(self, seed):
        self.random, self.lines, self.exact, self.approximate = Random(seed), [], [], []
        self._scope = self._globals("cpu")
        self._scope |= zip(("s", "request", "head", "q", "k"), arguments(), strict=True)
        self.exact += ["request", "head", "q", "k"]
        self._add("v4 = q - k", self.exact)
        if self.random.random() < 0.3:
            self._grow([INDEXING] * 4 + [IN_PLACE], 10)
        else:
            for index in "qk":
                self._add(
                    f"v{len(self.exact)} = {self.random.choice(DTYPES)}s[{index}]", self.exact
                )
            self._grow([EXACT] * 3 + [IN_PLACE], 14)
            self._grow([APPROXIMATE], 3)
        self._grow(["{a} {less} {x}"], 1)

    def __str__(self):
        names = ", ".join(self.exact + self.approximate)
        return "\n    ".join(
            ["def values(s, request, head, q, k):", *self.lines, f"return {names}"]
        )

    def on(self, device):
        """Returns a function of a score mod's arguments. It returns the exact values, the last of
        which is boolean, and then the approximate ones."""
        exec(str(self), scope := self._globals(device))
        return scope["values"]

    def _globals(self, device):
        names = {"torch": torch, "inf": math.inf, "nan": math.nan, "SIDE": SIDE}
        return names | tables(device)

    def _grow(self, kinds, count):
        choice, goal = self.random.choice, len(self.lines) + count
        while len(self.lines) < goal:
            kind, words = choice(kinds), self._words()
            template = choice([x.strip() for x in kind.replace("\n", ";").split(";") if x.strip()])
            names = self.approximate if kind is APPROXIMATE else self.exact
            name = f"{'w' if kind is APPROXIMATE else 'v'}{len(names)}"
            line = template.format(**words)
            self._add(*((line, None) if kind is IN_PLACE else (f"{name} = {line}", names)))

    def _words(self):
        choice = self.random.choice
        words = {letter: choice(self.exact + self.exact[-4:]) for letter in "abc"}
        words["n"] = f"({choice([*WHOLE, *REAL, True, 2**63 + 5])})"
        words["i"] = f"({self.random.randint(-4, 9)})"
        words["x"] = choice([words["b"], words["n"], words["n"], f"one_{choice(DTYPES)}"])
        words |= {"t": f"torch.{choice(DTYPES)}", "table": f"{choice(DTYPES)}s"}
        return words | {"o": choice(OPERATORS), "less": choice(COMPARISONS)}

    def _add(self, line, names):
        try:
            with warnings.catch_warnings(action="error"), _OnlyWhatIsDefined():
                exec(line, self._scope)
        except Exception:
            return
        self.lines.append(line)
        if names is not None:
            names.append(line.split()[0])


class _OnlyWhatIsDefined(torch.overrides.TorchFunctionMode):
    """Raises before an operation whose result depends on the machine, or that would crash."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if "floor" in name or "mod" in name or "remainder" in name or "rounding_mode" in kwargs:
            dtype = torch.result_type(*args)
            a, b = (torch.tensor(x, dtype=torch.float64) if type(x) is float else x for x in args)
            a, b = (torch.as_tensor(x).to(dtype).double() for x in (a, b))
            a, b = (b, a) if name.startswith("__r") else (a, b)
            if dtype.is_floating_point:
                undefined = a.isfinite() & (b != 0) & ((a / b).abs() > 2**40)
            else:
                undefined = (b == 0) | ((a == torch.iinfo(dtype).min) & (b == -1))
            if undefined.any():
                raise RuntimeError("the quotient does not fit")
        result = func(*args, **kwargs)
        converts = name in ("to", "type", "type_as", "long") and args[0].is_floating_point()
        if converts and not ON_X86 and not ((result - args[0]).abs() < 1).all():
            raise RuntimeError("the float does not fit")
        return result
