"""Under `torch.compile`, a call uses its own functions and values, and new ones share a graph."""

import functools
import gc
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

CASE = Case((1, 6), (60, 50), 2, Widths(8, 8, 8, 8))
INPUTS, ATTEND = CASE.inputs(), fm.attention(CASE.scale)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def within(size, request, head, q_pos, k_pos):
    return q_pos - k_pos < size


def window(size):
    return lambda *indices: within(size, *indices)


def with_default(size):
    return lambda *indices, size=size: within(size, *indices)


class Window:
    size = 1

    def __init__(self, size):
        self.size = size

    def __call__(self, *indices):
        return within(self.size, *indices)

    def shows(self, *indices):
        return within(self.size, *indices)


class Module(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, *indices):
        return within(self.size, *indices)


@dataclass
class Doubled:
    size: int
    extra: int = field(init=False, default=0)

    def __post_init__(self):
        self.size, self.extra, self.more = 2 * self.size, 1, self.size

    def __call__(self, *indices):
        return within(self.size + self.extra + self.more, *indices)


@dataclass(slots=True)
class Sized:
    size: int


@dataclass(slots=True)
class Slotted(Sized):
    extra: int = 1

    def __call__(self, *indices):
        return within(self.size + self.extra, *indices)


class Pair(NamedTuple):
    first: object
    second: object

    def __call__(self, *indices):
        return self.first(*indices) & self.second(*indices)


MASKS = {
    "closure": window,
    "default": with_default,
    "tensor": lambda size: window(torch.tensor(size)),
    "partial": lambda size: functools.partial(within, size),
    "partial of a closure": lambda size: functools.partial(window(size)),
    "partial of a tensor": lambda size: functools.partial(within, torch.tensor(size)),
    "method": lambda size: Window(size).shows,
    "object": Window,
    "module": Module,
    "dataclass": Doubled,
    "inherited slots": Slotted,
    "NumPy number": lambda size: window(np.int64(size)),
    "NumPy field": lambda size: Slotted(np.int64(size)),
    "named tuple": lambda size: Pair(window(99), window(size)),
    "shipped": fm.sliding_window,
    "combined": lambda size: and_masks(window(99), window(size)),
}


def assert_each_is_used(function, values, fullgraph=True):
    compiled = torch.compile(function, backend="eager", fullgraph=fullgraph)
    for value in values:
        assert_equal_states(compiled(value), function(value))


def masked(mask):
    return fm.mla(CASE.scale, mask_mod=mask)(*INPUTS)


@pytest.mark.parametrize("kind", MASKS)
def test_each_mask_that_is_passed_in_is_used(kind):
    assert_each_is_used(masked, map(MASKS[kind], (5, 40, 9)))


@pytest.mark.parametrize("kind", MASKS)
def test_each_mask_that_is_made_inside_is_used(kind):
    assert_each_is_used(lambda size: masked(MASKS[kind](size)), (5, 40, 9), fullgraph=False)


@pytest.mark.parametrize("wrap", [and_masks, functools.partial, lambda f: lambda *x: f(*x)])
def test_each_mask_that_is_wrapped_inside_is_used(wrap):
    assert_each_is_used(lambda mask: masked(wrap(mask)), map(window, (5, 40)), fullgraph=False)


def test_a_wrapper_is_not_taken_for_what_it_wraps():
    def nearer(mask):
        return functools.wraps(mask)(lambda r, h, q, k: mask(r, h, q + 9, k))

    def masks():
        yield (first := nearer(window(30)))
        yield nearer(first)

    assert_each_is_used(masked, masks())


@pytest.mark.parametrize("kind", [Window, Doubled])
def test_a_change_to_an_object_is_seen(kind):
    mask = kind(0)
    assert_each_is_used(masked, (setattr(mask, "size", size) or mask for size in (5, 40)))


@pytest.mark.parametrize("kind", [Window, Module, Doubled])
@pytest.mark.parametrize("form", [int, torch.tensor])
def test_an_attribute_that_is_set_inside_is_seen(kind, form):
    def step(size):
        mask.size = size
        return masked(mask)

    mask = kind(0)
    assert_each_is_used(step, map(form, (5, 40, 9)))


def test_each_cached_function_is_used():
    """An older compiler breaks the graph to ask whether such a function is callable."""
    assert_each_is_used(
        masked,
        (functools.lru_cache(0)(window(size)) for size in (5, 40)),
        fullgraph=torch.__version__ >= "2.13",
    )


def test_one_code_with_other_globals_is_another_mask():
    code = compile("lambda r, h, q, k: q - k < size", "<mask>", "eval")
    assert_each_is_used(masked, (eval(code, {"size": size}) for size in (5, 40)))


def test_a_new_function_that_captures_nothing_compiles_nothing():
    counter = CompileCounterWithBackend("eager")
    step = torch.compile(masked, backend=counter, fullgraph=True)
    for _ in range(3):
        step(lambda *indices: within(5, *indices))
    assert counter.frame_count == 1


@fm.partition
def by_options(lengths, *, size, mask):
    yield fm.Part(fm.attention(size / 40, mask_mod=mask), lengths.spans)


def planner(size):
    def plan(lengths):
        yield fm.Part(fm.attention(size / 40), lengths.spans)

    return plan


OTHERS = {
    "scale": (lambda x: fm.mla(x), lambda n: n / 40),
    "function": (fm.jit, lambda n: lambda *x: fm.attention(n / 40)(*x)),
    "rule": (lambda x: fm.route(ATTEND, fm.mla(1.0), rule=x), lambda n: lambda new, _: new < n),
    "partition": (lambda x: x(), lambda n: fm.partition(planner(n))),
    "number as an option": (lambda x: by_options(size=x, mask=None), int),
    "function as an option": (lambda x: by_options(size=9, mask=x), window),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_each_other_part_is_used(kind):
    build, make = OTHERS[kind]
    assert_each_is_used(lambda part: build(part)(*INPUTS), map(make, (5, 40, 3)))


def test_each_planner_is_used():
    def noting(number):
        return lambda *sizes: used.append(number) or fm.plan_chunks(*sizes)

    used = []
    compiled = torch.compile(
        lambda x: fm.chunked(ATTEND, 32, planner=x)(*INPUTS), backend="eager", fullgraph=True
    )
    for number in range(2):
        compiled(noting(number))
    assert used == [0, 1]


@pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
@pytest.mark.parametrize("inside", [lambda f: f, fm.absorb], ids=["as it is", "transformed"])
def test_a_new_mask_each_step_compiles_once_and_is_freed(device, on_device, inside):
    inputs, kept = CASE.inputs(device=device, on_device=on_device), []
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(lambda f: inside(f)(*inputs), backend=counter, fullgraph=True)
    for size in range(1, 21):
        mask = window(torch.tensor(size, device=device))
        expected = fm.attention(CASE.scale, mask_mod=mask)(*inputs)
        assert_equal_states(step(fm.mla(CASE.scale, mask_mod=mask)), expected)
        kept.append(weakref.ref(mask))
    gc.collect()
    assert counter.frame_count == 1 and not any(mask() for mask in kept[:-1])


def test_a_shipped_mod_is_built_around_the_graphs_own_tensors():
    def sloped(slopes):
        return fm.mla(CASE.scale, score_mod=fm.alibi(slopes * 2))(*INPUTS)

    assert_each_is_used(sloped, [torch.rand(2) for _ in range(10)])
    slopes = torch.rand(2, requires_grad=True)
    eager, compiled = (
        torch.autograd.grad(f(slopes).lse.sum(), slopes)
        for f in (sloped, torch.compile(sloped, backend="aot_eager"))
    )
    torch.testing.assert_close(compiled, eager)


@pytest.mark.gpu
def test_only_an_expression_that_may_change_puts_a_cpu_tensor_in_the_graph():
    inputs, on_cpu = CASE.inputs(device="cuda", on_device=True), []

    def backend(graph, examples):
        on_cpu.append(any(x.is_cpu for x in examples if isinstance(x, torch.Tensor)))
        return graph

    step = torch.compile(lambda f: f(*inputs), backend=backend, fullgraph=True)
    for mask in (fm.sliding_window(5), window(5)):
        f = fm.attention(CASE.scale, mask_mod=mask)
        assert_equal_states(step(f), f(*inputs))
    assert on_cpu == [False, True]
