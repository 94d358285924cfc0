"""Whatever a mod computes, kernels compute what PyTorch does on a CPU, and its bounds hold."""

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from funcmla.compiler.mods import bounds, emit
from funcmla.compiler.mods.tracing import trace
from funcmla.testing import TOLERANCES
from properties.mod_programs import SIDE, Program, arguments

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.kernels
ON_GPU = torch.cuda.is_available()  # where each example compiles two kernels


@triton.jit
def _evaluate(outs, scores, tensors, MOD: tl.constexpr, SIDE: tl.constexpr):
    q, k, zero = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :], tl.program_id(0)
    values = MOD(tensors, tl.load(scores + q * SIDE + k), 1.0, zero + 2, zero + 1, q, k)
    for i in tl.static_range(len(outs)):
        tl.store(outs[i] + q * SIDE + k, values[i])


@triton.jit
def _bound(outs, tensors, MOD: tl.constexpr, SIDE: tl.constexpr):
    """Bounds the mask over blocks of two queries and four keys, cut short at the grid's edge."""
    q, k, zero = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :], tl.program_id(0)
    queries, keys = (q, tl.minimum(q + 1, SIDE - 1)), (k, tl.minimum(k + 3, SIDE - 1))
    every, some = MOD(tensors, zero + 2, (zero + 1, zero + 1), queries, keys)
    tl.store(outs[0] + q * SIDE + k, every.to(tl.int64))
    tl.store(outs[1] + q * SIDE + k, some.to(tl.int64))


def launch(kernel, source, dtypes, tensors, device, **arguments):
    from funcmla.kernels.arguments import Captured
    from funcmla.kernels.generated import device_function
    from funcmla.kernels.runtime.launch import Launch, run

    outs = tuple(torch.empty(SIDE, SIDE, dtype=dtype, device=device) for dtype in dtypes)
    captured = tuple(Captured(x.to(device), tuple(x.shape), x.stride()) for x in tensors)
    arguments |= {"outs": outs, "tensors": captured, "MOD": device_function(source), "SIDE": SIDE}
    run(Launch(kernel, (1, 1), arguments, {}), outs[0].device)
    return [out.cpu() for out in outs]


def traced(program, device):
    """Returns the node of each of the program's values, and the tensors that they capture."""
    nodes, values = [], program.on(device)

    def mod(*symbols):
        nodes.extend(value.node for value in values(*symbols))
        return 0.0

    return nodes, trace(mod, True, torch.device(device)).tensors


def source_of(nodes, nvidia):
    writer = emit.Writer(nvidia)
    names = [writer.value(node).name for node in nodes]
    return writer.function("tensors, product, scale, request, head, q_pos, k_pos", ", ".join(names))


@settings(max_examples=settings().max_examples * (1 if ON_GPU else 10))
@given(seed=st.integers(0, 2**32))
def test_a_random_mod_equals_pytorchs(device, seed):
    note(program := Program(seed))
    expected, (nodes, tensors) = program.on("cpu")(*arguments()), traced(program, device)
    assert [node.dtype for node in nodes] == [value.dtype for value in expected]

    wide = [torch.float64 if value.is_floating_point() else torch.int64 for value in expected]
    source = source_of(nodes, nvidia=ON_GPU and not torch.version.hip)
    found = launch(_evaluate, source, wide, tensors, device, scores=arguments()[0].to(device))
    for name, ours, theirs in zip(
        program.exact + program.approximate, found, expected, strict=True
    ):
        close = 0 if name in program.exact else TOLERANCES.get(theirs.dtype, 0)
        options = {"rtol": close, "atol": close, "equal_nan": True}
        torch.testing.assert_close(
            ours, theirs.to(ours.dtype), **options, msg=f"{name}: {{}}".format
        )

    masks = [pair for pair in zip(nodes, expected, strict=True) if pair[1].dtype == torch.bool]
    for node, shown in masks[-1 if ON_GPU else 0 :]:
        if source := bounds.source(node, reads_tensors=True):
            every, some = launch(_bound, source, [torch.int64] * 2, tensors, device)
            near = torch.arange(SIDE + 3).clamp(max=SIDE - 1)
            blocks = shown[near[:-2]][:, near].unfold(0, 2, 1).unfold(1, 4, 1).flatten(2)
            assert (every <= blocks.all(-1)).all() and (blocks.any(-1) <= some).all()
