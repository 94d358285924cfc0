"""What a partition's planner is given, what is refused, and the value that it makes."""

import copy
import pickle
from dataclasses import FrozenInstanceError, dataclass

import pytest
import torch

import funcmla as fm
from examples.own_transform import near_and_far
from funcmla.core.batch import on_host
from funcmla.testing import Case, Widths, assert_equal_states
from funcmla.transforms.fold import Fold, Task, batches_of

CASE = Case((1, 0, 20), (30, 4, 50), heads=2, widths=Widths(16, 8, 4, 6), page_size=4)
ATTEND = fm.attention(CASE.scale)
SPLIT = near_and_far(ATTEND, fm.absorb(ATTEND), window=8)


def undecorated(lengths, f):
    return [fm.Part(f, lengths.spans)]


def test_a_partition_is_a_frozen_value():
    assert repr(SPLIT) == f"near_and_far({ATTEND}, absorb({ATTEND}), window=8)"
    for f in (SPLIT, fm.partition(undecorated)(ATTEND)):
        assert {f, pickle.loads(pickle.dumps(f)), copy.deepcopy(f)} == {f}
    assert near_and_far(ATTEND, fm.absorb(ATTEND), window=8) == SPLIT
    assert near_and_far(ATTEND, fm.absorb(ATTEND), window=9) != SPLIT
    assert near_and_far(ATTEND, fm.absorb(ATTEND), window=8.0) != SPLIT
    with pytest.raises(FrozenInstanceError):
        SPLIT.options = ()


def test_the_planner_runs_once_a_batch_on_global_positions():
    seen = []
    spy = fm.partition(lambda lengths, f: seen.append(lengths) or undecorated(lengths, f))
    q, cache, batch, weights = CASE.inputs()
    kept = fm.chunked(spy(ATTEND), 48)
    for f in (kept, kept, fm.chunked(spy(ATTEND), 48)):
        f(q, cache, batch.from_head(1), weights)
    assert seen == [
        fm.Lengths((1, 0, 20), CASE.seq_lens, (fm.Span(0, 0, 30), fm.Span(2, 0, 16)), 4),
        fm.Lengths((0, 0, 20), CASE.seq_lens, (fm.Span(2, 16, 50),), 4),
    ]
    spy(ATTEND)(*CASE.inputs(shard=fm.Shard(0, 3, 2)))
    assert seen[-1].alignment == 12


def test_partitions_with_other_functions_do_not_share_tasks():
    inputs, whole = CASE.inputs(), fm.partition(undecorated)
    for attend in (ATTEND, fm.attention(0.9)):
        assert_equal_states(whole(attend)(*inputs), attend(*inputs))


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([[(0, 0, 30)]], ValueError, r"drops Span\(request=2, start=0, stop=50"),
        ([[(0, 4, 30), (2, 0, 50)]], ValueError, r"drops Span\(request=0, start=0, stop=4"),
        ([[(0, 0, 30), (2, 0, 50)], [(2, 48, 50)]], ValueError, "repeats"),
        ([[(0, 0, 30), (2, 0, 6)], [(2, 6, 50)]], ValueError, "misaligned.* = 4"),
        ([[(0, 0, 30), (2, 0, 8), (2, 8, 50)]], ValueError, "in one Part"),
        ([[(0, 0, 32), (2, 0, 50)]], ValueError, "keys in range"),
        ([[(3, 0, 1)]], ValueError, "has 3 requests"),
        ([[(0, 8, 4)]], ValueError, "starts after"),
        ([[(0, 0.0, 30)]], TypeError, "integer"),
        ([fm.Span(0, 0, 30)], TypeError, "Span"),
        ([None], TypeError, "must yield"),
    ],
)
def test_bad_parts_are_refused_before_any_runs(parts, error, message):
    f = fm.partition(lambda _, f: [fm.Part(f, spans) for spans in parts])(lambda *_: 1 / 0)
    with pytest.raises(error, match=message):
        f(*CASE.inputs())


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: fm.partition(3), TypeError, "planner"),
        (lambda: near_and_far(ATTEND, window=8), TypeError, "near_and_far.*far"),
        (lambda: near_and_far(ATTEND, 8, window=8), TypeError, "attention function"),
        (lambda: near_and_far(ATTEND, ATTEND, window=[8]), TypeError, "window must be hashable"),
        (lambda: near_and_far(ATTEND, ATTEND, window=torch.tensor(8)), TypeError, "no tensor"),
        (lambda: SPLIT(*CASE.inputs(on_device=True)), ValueError, "use host_batch"),
        (lambda: fm.partition(lambda _: None)()(*CASE.inputs()), TypeError, "must yield"),
        # No key is this far away, and the part is checked all the same.
        (
            lambda: near_and_far(ATTEND, fm.chunked(ATTEND, 1), window=99)(*CASE.inputs()),
            ValueError,
            "max_keys",
        ),
    ],
)
def test_what_a_partition_refuses(use, error, message):
    with pytest.raises(error, match=message):
        use()


@pytest.mark.parametrize("case", [CASE, Case((0,), (5,), 2, CASE.widths)], ids=["keys", "none"])
def test_a_partition_keeps_gradients(case):
    q, cache, batch, weights = case.inputs(torch.float64)
    found, exact = (
        torch.autograd.grad(f(q.requires_grad_(), cache, batch, weights).out.square().sum(), q)
        for f in (SPLIT, ATTEND)
    )
    torch.testing.assert_close(found, exact)


def test_a_partition_may_be_built_outside_or_inside_compiled_code():
    def inside(*arguments):
        return fm.jit(near_and_far(ATTEND, fm.absorb(ATTEND), window=8))(*arguments)

    values = CASE.values()
    for f in (lambda *arguments: SPLIT(*arguments), inside):
        state = torch.compile(f, fullgraph=True, backend="eager")(*CASE.inputs(values=values))
        assert_equal_states(state, CASE.expected(values))


def test_dcp_refuses_to_move_a_misaligned_range_of_keys():
    @dataclass(frozen=True, eq=False)
    class FromKey3(Fold):
        f: object

        def tasks(self, call):
            parts = batches_of(call.batch, on_host(call.batch), [[fm.Span(0, 3, 30)]])
            return [Task(self.f, *part) for part in parts]

    with pytest.raises(ValueError, match=r"multiple of world=2 × interleave=1 = 2.*starts at 3"):
        CASE.across_ranks(lambda g: FromKey3(fm.dcp(ATTEND, g, move="keys")), CASE.values(), 2)
