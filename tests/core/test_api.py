"""The values and expressions as a user meets them, and the compiler's choices."""

import copy
import pickle
import subprocess
import sys
import warnings
from dataclasses import FrozenInstanceError, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states

CASE = Case((1, 20, 0, 2), (30, 50, 4, 2), heads=2, widths=Widths(16, 8, 4, 6), page_size=4)
ATTEND = fm.attention(CASE.scale)


def test_an_expression_prints_as_it_was_built():
    assert repr(fm.mla(0.5, causal=False, max_keys=64, backend="torch")) == (
        "jit(route(absorb(attention(0.5, causal=False)), "
        "chunked(attention(0.5, causal=False), max_keys=64)), backend='torch')"
    )
    assert (
        repr(fm.chunked(print, 8, planner=sorted)) == "chunked(print, max_keys=8, planner=sorted)"
    )


def test_expressions_are_frozen_values():
    mla = fm.mla(0.5)
    assert {mla, fm.mla(0.5), pickle.loads(pickle.dumps(mla)), copy.deepcopy(mla)} == {mla}
    assert mla != fm.mla(0.25)
    with pytest.raises(FrozenInstanceError):
        mla.backend = "torch"


@pytest.mark.parametrize("on_device", [False, True])
def test_values_are_pytrees_that_print_without_their_elements(on_device):
    arguments = CASE.inputs(on_device=on_device)
    values = (*arguments, ATTEND(*arguments), fm.Shard(1, 2), fm.plan_chunks([9], 4, 4))
    assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(values))
    copied = tree_map(torch.clone, values)
    assert list(map(repr, copied[1:])) == list(map(repr, values[1:]))
    assert "tensor(" not in repr(values[1:])
    assert_equal_states(ATTEND(*copied[:4]), values[4])


def test_from_kv_b_makes_views():
    weight = torch.arange(20.0)[:, None]
    weights = fm.Weights.from_kv_b(weight, heads=2, nope_dim=4)
    weight += 100
    assert weights.uk[1].flatten().tolist() == [110, 111, 112, 113]
    assert weights.uv[0].flatten().tolist() == [104, 105, 106, 107, 108, 109]


def test_a_narrowed_batch_keeps_the_callers_numbering():
    seen = []

    def spy(q, cache, batch, weights):
        _, positions, key_start = fm.gather(cache, batch)
        seen.append(
            (
                batch.query_start.tolist(),
                key_start.tolist(),
                int(batch.requests[0]),
                int(positions[0]),
            )
        )
        return ATTEND(q, cache, batch, weights)

    fm.route(ATTEND, fm.chunked(spy, 32), rule=lambda new, _: new < 20)(*CASE.inputs())
    assert seen == [
        ([0, 0, 20, 20, 20], [0, 0, 32, 32, 32], 1, 0),
        ([0, 0, 20, 20, 20], [0, 0, 18, 18, 18], 1, 32),
    ]


def test_a_batch_plans_once_for_all_layers():
    plans = []
    f = fm.chunked(ATTEND, 32, planner=lambda *sizes: plans.append(sizes) or fm.plan_chunks(*sizes))
    q, cache, batch, weights = CASE.inputs()
    for _ in range(3):
        f(q, replace(cache, pages=cache.pages.clone()), batch, weights)
    assert plans == [((30, 50, 0, 2), 32, 4, 1, 1)]


def test_the_default_route_absorbs_decode_and_expands_prompts():
    lowered = fm.mla(0.1).lower(*Case((512, 1, 100), (512, 900, 900)).inputs())
    attended = [step.what for step in lowered.steps if step.name == "attend"]
    assert attended == ["512 tokens on 512 keys, expanded", "101 tokens on 1800 keys, absorbed"]
    assert "PyTorch, because the tensors are on cpu" in str(lowered)


@pytest.mark.parametrize("lengths", [((), ()), ((0, 0), (0, 7))], ids=str)
def test_a_batch_may_have_no_tokens(backend, device, lengths):
    for absorbed in (True, False):
        case = Case(*lengths, absorbed=absorbed)
        q, cache, batch, weights = case.inputs(torch.bfloat16, device)
        fm.append(cache, batch, q.new_empty(0, 576), donate=True, backend=backend)
        assert len(fm.gather(cache, batch, backend=backend).rows) == sum(lengths[1])
        for f in (fm.mla(0.1), ATTEND, fm.chunked(ATTEND, 16)):
            out, lse = fm.jit(f, backend=backend)(q, cache, batch, weights)
            assert (out.shape, lse.shape) == ((0, 16, 512 if absorbed else 128), (0, 16))


def test_mods_see_the_callers_indices_under_every_transform():
    slopes, window = torch.tensor([0.1, 0.3]), torch.tensor([9, 5, 0, 1])
    mods = {
        "mask_mod": lambda request, head, q_pos, k_pos: q_pos - k_pos < window[request],
        "score_mod": lambda s, request, head, q_pos, k_pos: s - slopes[head] * (q_pos - k_pos),
    }
    values = CASE.values()
    for heads in ("replicated", "sharded"):
        mla = partial(fm.mla, CASE.scale, max_keys=16, heads=heads, **mods)
        (state, *_) = CASE.across_ranks(
            lambda group, mla=mla: mla(group=group), values, 2, sharded_heads=heads == "sharded"
        )
        assert_equal_states(state, CASE.expected(values, **mods))


def test_auto_keeps_gradients(device):
    def gradients(f):
        q, cache, batch, weights = CASE.inputs(torch.float32, device)
        leaves = [
            x.clone().requires_grad_() for x in (q, q.new_ones(23, 24), weights.uk, weights.uv)
        ]
        cache = fm.append(cache, batch, leaves[1], donate=False)
        out, lse = f(leaves[0], cache, batch, fm.Weights(*leaves[2:]))
        return torch.autograd.grad(out.square().sum() + lse.sum(), leaves)

    torch.testing.assert_close(
        gradients(fm.mla(CASE.scale, max_keys=8)), gradients(ATTEND), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("heads", "new", "context", "absorbed"),
    [
        (16, 1, 0, True),
        (16, 1, 2**29, True),
        (16, 256, 32768, True),  # more arithmetic, but nothing to gather
        (16, 384, 32768, False),
        (4, 1024, 32768, False),  # its 32 blocks fill the cores by splitting the keys
        (128, 256, 32768, False),
        (16, 1024, 32768, False),
        (16, 256, 0, False),
    ],
)
def test_the_default_route_expands_only_where_that_is_faster(heads, new, context, absorbed):
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    cache = fm.Cache(meta(1, 2**14, 576), latent_dim=512, rope_dim=64)
    batch = fm.host_batch([new], [context + new], meta(1, 2**16, dtype=torch.int32))
    weights, taken = fm.Weights.from_kv_b(meta(heads * 256, 512), heads, 128), []

    def form(name):
        state = fm.State(meta(new, heads, 128), meta(new, heads, dtype=torch.float32))
        return lambda *_: taken.append(name) or state

    fm.route(form(True), form(False))(meta(new, heads, 192), cache, batch, weights)
    assert taken == [absorbed]


def test_chunked_does_not_overwrite_what_a_users_function_returned():
    case, returned = Case((3, 2), (5, 20), heads=2, widths=CASE.widths, page_size=4), []

    def keeping(*arguments):
        state = fm.attention(case.scale)(*arguments)
        returned.append((state, [part.clone() for part in state]))
        return state

    values = case.values()
    assert_equal_states(fm.chunked(keeping, 12)(*case.inputs(values=values)), case.expected(values))
    assert len(returned) == 3
    assert all(all(map(torch.equal, *pair)) for pair in returned)


@pytest.mark.kernels
def test_a_compiled_chunk_is_a_gather_a_product_and_one_kernel():
    arguments = Case((600,), (2000,), page_size=64).inputs(torch.bfloat16)
    lowered = fm.mla(0.1, max_keys=1024, backend="hopper").lower(*arguments)
    assert [step.name for step in lowered.steps] == ["gather", "expand", "attend"] * 2
    assert lowered.kernels == ("portable.gather_rows", "hopper.ragged_prefill")
    assert lowered.flops == 2000 * 16 * 262144 + 600 * (1401 + 2000) // 2 * 16 * 640
    # The last chunk's keys, the carried state, and the result.
    assert lowered.workspace_bytes == pytest.approx(
        976 * (1152 + 16 * 512) + 600 * 16 * (516 + 256), rel=0.01
    )


@pytest.mark.kernels
def test_auto_warns_once_and_uses_the_portable_kernels_if_gluon_fails(monkeypatch):
    from funcmla.compiler import dispatch
    from funcmla.compiler.kernel_primitives import KernelPrimitives
    from funcmla.core.call import checked_call
    from funcmla.kernels.runtime.launch import CompileError
    from funcmla.kernels.targets import TARGETS

    launched = []

    def launch(what):
        if what.name.startswith("hopper"):
            raise CompileError("no") from AttributeError("renamed")
        if all(what.grid):  # an empty grid only loads a kernel
            launched.append(what.name)

    monkeypatch.setattr(dispatch, "given_up", set())
    call = checked_call(*Case((1, 300), (900, 400), page_size=64).inputs(torch.bfloat16))
    f = fm.route(fm.absorb(ATTEND), ATTEND)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            f.evaluate(KernelPrimitives("auto", TARGETS["sm_90"], launch), call)
    assert ["renamed" in str(warning.message) for warning in caught] == [True]
    assert launched.count("portable.paged_decode") == launched.count("portable.ragged_prefill") == 2
    with pytest.raises(CompileError):
        f.evaluate(KernelPrimitives("hopper", TARGETS["sm_90"], launch), call)


def test_it_works_without_triton_or_the_extras():
    program = """
import sys
sys.modules.update(triton=None, hypothesis=None, transformers=None)
import funcmla as fm, funcmla.interop.flash_mla, funcmla.interop.vllm
arguments = fm.testing.Case((2,), (9,)).inputs()
print(fm.mla(0.1)(*arguments))
fm.mla(0.1, backend="triton")(*arguments)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "State(out=float32[2, 16, 128], lse=float32[2, 16])\n", ran.stderr
    assert "cannot run: Triton is not installed" in ran.stderr


def test_values_that_the_first_release_pickled_still_work():
    saved = torch.load(Path(__file__).parents[1] / "data/release_0.1.0.pt", weights_only=False)
    for batch in saved["batches"]:
        state = saved["f"](saved["q"], saved["cache"], batch.from_head(1), saved["weights"])
        assert_equal_states(state, saved["state"])
        assert (list(batch.query_lens), list(batch.seq_lens)) == ([2, 1], [3, 2])
    assert (saved["plan"], saved["shard"]) == (fm.plan_chunks([3, 2], 2, 2), fm.Shard(1, 2))


def test_autocast_and_a_default_device_change_nothing(device):
    values = CASE.values(torch.float32, device)
    q, cache, batch, weights = CASE.inputs(values=values)
    with torch.autocast(device, torch.bfloat16), torch.device("meta"):
        batch = fm.host_batch(CASE.query_lens, CASE.seq_lens, batch.block_table.tolist())
        state = fm.mla(CASE.scale, max_keys=16)(q, cache, batch, weights)
    assert state.out.dtype == torch.float32
    assert_equal_states(state, CASE.expected(values))
