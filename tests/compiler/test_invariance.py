"""`invariant=True`: what it refuses, how it is spelled and planned, and the corners of its tree."""

import math
import pickle
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.compiler.recorder import lower
from funcmla.compiler.rehearsal import rehearse
from funcmla.testing import Case, Widths, assert_equal_states, simulate_ranks
from properties.test_limits import AbsentRanks, Step, needed_and_bound
from tests.helpers import BF16, assert_same_bits
from tests.layer.test_layer import CONFIG, assert_close, make_params, prompts

pytestmark = pytest.mark.kernels
ATTEND, GROUP = fm.attention(0.1), AbsentRanks(2)
INVARIANT = fm.mla(0.1, backend="triton", invariant=True)
SMALL = Case((3, 1), (300, 140), 2, Widths(32, 16, 16, 16))
ABSORBED = r"use absorb\(attention\(...\)\), or mla\(..., invariant=True\)"


@fm.partition
def whole(lengths, f):
    yield fm.Part(f, lengths.spans)


def closure(*arguments):
    return ATTEND(*arguments)


REFUSED = {
    "chunked": (fm.chunked(ATTEND, 64), f"it is chunked, .*; {ABSORBED}"),
    "partition": (whole(ATTEND), f"it is a partition, .*; {ABSORBED}"),
    "shared_prefix": (fm.shared_prefix(ATTEND), f"it is shared_prefix, .*; {ABSORBED}"),
    "route": (fm.route(fm.absorb(ATTEND), ATTEND), f"it is route, .*; {ABSORBED}"),
    "mla": (fm.mla(0.1), f"it is route, .*; {ABSORBED}"),
    "keys": (fm.dcp(ATTEND, GROUP, move="keys"), 'dcp with move="keys", .*; use move="states"'),
    "function": (closure, "for closure: it is a function of your own, .*check_invariance"),
    "torch": (fm.jit(ATTEND, backend="torch"), 'the "torch" backend.* Use the kernels'),
}


@pytest.mark.parametrize("around", [lambda f: f, fm.absorb, fm.jit], ids=["bare", "absorb", "jit"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_keep_the_promise_is_refused_at_once(name, around):
    f, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"invariant=True cannot hold .*{message}"):
        fm.jit(around(f), invariant=True)


def test_expansion_is_refused_when_weights_are_given(device):
    f = fm.jit(ATTEND, backend="triton", invariant=True)
    for run in (f, f.lower):
        with pytest.raises(ValueError, match=f"cannot hold for expansion, .*; {ABSORBED}"):
            run(*SMALL.inputs(BF16, device))


def test_the_torch_backend_is_refused_at_once():
    with pytest.raises(ValueError, match=r"because it was asked for\. Use the kernels"):
        fm.mla(0.1, backend="torch", invariant=True)


def test_auto_does_not_fall_back_to_pytorch(device):
    f, (q, *rest) = fm.mla(0.1, invariant=True), SMALL.inputs(device=device)
    with pytest.raises(ValueError, match=r"the tensors are on cpu.*TRITON_INTERPRET=1"):
        f(*SMALL.inputs())
    with pytest.raises(ValueError, match=r"gradients are required.*without gradients"):
        fm.mla(0.1, invariant=True, backend="triton")(q.requires_grad_(), *rest)
    with pytest.raises(ValueError, match=r"cannot hold in PyTorch.*do not take float64"):
        f(*SMALL.inputs(torch.float64, device))


@pytest.mark.parametrize(
    "transform",
    [
        fm.absorb,
        whole,
        fm.shared_prefix,
        lambda f: fm.chunked(f, 64),
        lambda f: fm.route(f, ATTEND),
        lambda f: fm.dcp(f, GROUP),
        lambda f: fm.absorb(fm.jit(f)),
        lambda f: fm.absorb(fm.verify_ranks(f, GROUP)),
    ],
)
def test_a_transform_outside_is_refused(transform):
    with pytest.raises(ValueError, match=r"put jit\(..., invariant=True\) outermost"):
        transform(INVARIANT)


@pytest.mark.parametrize("flag", [1, "yes", None])
def test_the_flag_is_a_bool(flag):
    for build in (fm.mla, lambda _, **options: fm.jit(ATTEND, **options)):
        with pytest.raises(TypeError, match=r"invariant must be .*bool"):
            build(0.1, invariant=flag)


def test_it_is_part_of_the_expression():
    assert repr(INVARIANT) == "jit(absorb(attention(0.1)), backend='triton', invariant=True)"
    f = fm.jit(fm.absorb(ATTEND), invariant=True)
    assert f != fm.jit(fm.absorb(ATTEND)) and fm.mla(0.1, backend="triton") != INVARIANT
    for original in (f, INVARIANT):
        copy = pickle.loads(pickle.dumps(original))
        assert copy == original and hash(copy) == hash(original) and copy.invariant
    assert fm.jit(f).invariant


def test_mla_ignores_max_keys_and_prefixes(device):
    assert fm.mla(0.1, max_keys=64, backend="triton", invariant=True) == INVARIANT
    q, cache, batch, weights = replace(SMALL, prefixes=(fm.Prefix((0, 1), 128),)).inputs(
        BF16, device
    )
    unnamed = fm.host_batch(batch.query_lens, batch.seq_lens, batch.block_table)
    assert_same_bits(INVARIANT(q, cache, batch, weights), INVARIANT(q, cache, unnamed, weights))
    step = Step([1] * 256, [30000] * 256, heads=16)
    for invariant in (False, True):
        f = fm.mla(0.1, backend="hopper", invariant=invariant)
        shared, apart = (lower(f, x.call()).steps for x in (step._replace(groups=1), step))
        assert (shared == apart) == invariant


class InvariantStep(Step):
    def mla(self):
        group = AbsentRanks(self.world) if self.world > 1 else None
        options = {"group": group, "heads": self.split, "backend": self.backend}
        mask = fm.sliding_window(3000) if self.masked else None
        return fm.mla(0.1, mask_mod=mask, invariant=True, **options)


@pytest.mark.parametrize(("backend", "family"), [("triton", "portable"), ("hopper", "hopper")])
@pytest.mark.parametrize("new", [1, 4096])
def test_a_prompt_takes_the_steps_of_a_decode(backend, family, new):
    step = InvariantStep([new], [9000], backend=backend)
    lowered = lower(step.mla(), step.call())
    assert [x.name for x in lowered.steps] == ["project", "attend", "project"]
    decode = f"{family}.paged_decode", "portable.combine_nodes"
    assert lowered.kernels == ("portable.project_heads", *decode)
    assert "invariant=True" in str(lowered)


STEPS = [
    InvariantStep([1], [0], heads=1),
    InvariantStep([1], [2**20]),
    InvariantStep([8192], [100_000], heads=16, page_size=16),
    InvariantStep([1] * 256, [9000] * 256, heads=16, groups=2),
    InvariantStep([1, 600, 0, 2], [50_000, 0, 9, 700], heads=20, masked=True),
    InvariantStep([1] * 4, [2048] * 4, stored=torch.float8_e4m3fn),
    InvariantStep([2] * 64, [65536] * 64, heads=16, stored=torch.float8_e4m3fn),
    InvariantStep([32] * 8, [2000] * 8, model="minicpm3", heads=5, page_size=1),
    InvariantStep([32] * 256, [2000] * 256, heads=16, world=8, split="sharded"),
    InvariantStep([1, 900], [30_000, 5], world=2),
    InvariantStep([1] * 8192, [2**21] * 8192),
]


@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize("step", STEPS)
def test_the_bound_and_the_warm_up_cover_a_batch(step, backend):
    needed, bound = needed_and_bound(step := step._replace(backend=backend))
    assert needed <= bound
    mla, call = step.mla(), step.call()
    tape = rehearse(mla, call.q, call.cache, call.weights, step.limits(), step.shard)
    warm = {launch.without_tensors().variant for x in tape.steps for launch in x.launches}
    launched = [launch for x in lower(mla, call).steps for launch in x.launches]
    assert [launch.name for launch in launched if launch.variant not in warm] == []


@pytest.mark.parametrize("on_device", [False, True], ids=["host_batch", "device_batch"])
def test_torch_compile_keeps_the_bits(device, on_device):
    torch.compiler.reset()
    inputs = SMALL.inputs(device=device, on_device=on_device)
    compiled = torch.compile(lambda *x: INVARIANT(*x), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs), INVARIANT(*inputs))


def test_the_layer_takes_it(device):
    params = make_params(device)
    attend = fm.mla(CONFIG.scale, backend="triton", invariant=True)
    found, _ = fm.mla_layer(params, *prompts(params), attend=attend)
    assert_close(found, fm.mla_layer(params, *prompts(params))[0])
    with pytest.warns(UserWarning, match=r"attend has the scale 0\.1"):
        fm.mla_layer(params, *prompts(params), attend=INVARIANT)


def test_a_sparse_layer_selects_even_if_every_request_is_short(device):
    config = replace(CONFIG, top_k=256, index_heads=16, index_dim=32, index_pairing="halves")
    params = fm.LayerParams.random(config, device=device)
    attend = fm.mla(config.scale, backend="triton", invariant=True)
    hidden, cache, batch = prompts(params)
    keys = fm.Cache(cache.pages.new_zeros(*cache.pages.shape[:2], 32), latent_dim=32, rope_dim=0)
    chosen, _ = fm.index_layer(params, hidden, keys, batch, invariant=True)
    in_one_call, _ = fm.mla_layer(params, hidden, (cache, keys), batch, attend=attend)
    assert in_one_call.equal(fm.mla_layer(params, hidden, cache, chosen, attend=attend)[0])
    unselected, _ = fm.index_layer(params, hidden, keys, batch)
    with pytest.raises(ValueError, match="give index_layer invariant=True"):
        fm.mla_layer(params, hidden, cache, unselected, attend=attend)


def test_a_named_backends_refusal_does_not_advise_pytorch(device):
    with pytest.raises(ValueError, match=r"invariant=True cannot hold .* do not take float64"):
        INVARIANT(*SMALL.inputs(torch.float64, device))


def test_an_outer_jit_keeps_the_promise_and_the_backend(device):
    inputs = SMALL.inputs(device=device)
    assert_same_bits(fm.jit(INVARIANT)(*inputs), INVARIANT(*inputs))


def test_warm_up_names_the_real_device():
    q, cache, _, weights = SMALL.inputs(device="cpu")
    limits = fm.Limits(tokens=8, requests=2, seq_len=300)
    with pytest.raises(ValueError, match=r"invariant=True cannot hold .* are on cpu"):
        fm.warm_up(fm.mla(0.1, invariant=True), q, cache, weights, limits)


def test_verify_ranks_keeps_the_bits_and_sees_a_rank_without_the_flag(device):
    values = SMALL.values(device=device)

    def build(group, invariant=True):
        return fm.mla(0.1, group=group, backend="triton", invariant=invariant)

    verified = SMALL.across_ranks(lambda g: fm.verify_ranks(build(g), g), values, 2)
    for found, expected in zip(verified, SMALL.across_ranks(build, values, 2), strict=True):
        assert_same_bits(found, expected)

    def one_rank(group):
        f = fm.absorb(fm.dcp(ATTEND, group))
        f = fm.verify_ranks(fm.jit(f, backend="triton", invariant=group.rank() == 0), group)
        return f(*SMALL.inputs(shard=fm.Shard(group.rank(), 2), values=values))

    with pytest.raises(ValueError, match="the ranks disagree"):
        simulate_ranks(2, one_rank)


def however_split(case, values, company, **mods):
    """Returns the state of a case's one token, which must be the same with each set of neighbours.

    They read its pages. Their lengths, before and after it, move the ends of the programs' shares.
    """
    q, cache, batch, _ = case.inputs(values=values)
    f = fm.mla(case.scale, backend="triton", invariant=True, **mods)
    alone = f(q, cache, batch)
    for before, after in company:
        lengths = [*before, *case.seq_lens, *after]
        table = batch.block_table.repeat(len(lengths), 1)
        mixed = f(
            q.repeat(len(table), 1, 1), cache, fm.host_batch([1] * len(table), lengths, table)
        )
        for a, b in zip(alone, mixed, strict=True):
            assert torch.equal(a[0].view(torch.int32), b[len(before)].view(torch.int32)), lengths
    return alone


def one_token(length, device):
    case = Case((1,), (length,), 2, Widths(32, 16, 16, 16), absorbed=True)
    return case, case.values(device=device)


@pytest.mark.parametrize("length", [1024, 1025, 1407, 4225])
def test_a_long_request_is_merged_alike_wherever_it_is_split(device, length):
    case, values = one_token(length, device)
    company = [((1,), ()), ((length // 3,), (130,)), ((), (length, length)), ((length, 700), ())]
    assert_equal_states(however_split(case, values, company), case.expected(values))


@pytest.mark.parametrize(("first", "length"), [(128, 700), (383, 1153), (385, 1700), (896, 1025)])
def test_a_window_may_start_at_an_odd_segment(device, first, length):
    case, values = one_token(length, device)
    mask = fm.sliding_window(length - first)
    company = [((200,), ()), ((), (length - 129,)), ((length, length - 1), (length,))]
    state = however_split(case, values, company, mask_mod=mask)
    assert_equal_states(state, case.expected(values, mask_mod=mask))


def every_third_segment(request, head, q_pos, k_pos):
    return (k_pos // 128 % 3 == 1) & (head == 0)


def test_segments_and_whole_rows_may_be_empty(device):
    case, values = one_token(1100, device)
    state = however_split(case, values, [((1100,), (1100,))], mask_mod=every_third_segment)
    assert_equal_states(state, case.expected(values, mask_mod=every_third_segment))


@pytest.mark.parametrize(
    ("scores", "sizes"),
    [
        ([-300, -200, -100, 0, 100, 200, 300], [1] * 7),
        ([3e4, 0, -3e4, 3e4, -3e4, 0, 3e4], [1] * 7),
        ([-1e30] * 3 + [-1e29] + [-1e30] * 3, [1] * 7),
        ([0] * 7, [1e35] * 7),
        ([0] * 7, [1e-30] * 7),
        ([0] * 7, [0] * 7),
        ([0, -69, 0, 0, -69, 0, 0], [1, 1e30, 1e-30, 0, 1e30, 1, 0]),
    ],
    ids=["rising", "apart", "far below", "huge", "tiny", "zero", "faint and huge"],
)
def test_extreme_scores_and_values(device, scores, sizes):
    """Each run of 128 keys has one score, which its rope key carries, and one size of values."""
    case, values = one_token(7 * 128, device)
    (rows,), q = values.sequences, torch.zeros_like(values.q)
    q[..., -1] = 1
    rows[:, -1] = rows.new_tensor(scores).repeat_interleave(128) / case.scale
    rows[:, :32] *= rows.new_tensor(sizes).repeat_interleave(128)[:, None]
    values = values._replace(q=q)
    out, lse = however_split(case, values, [((300,), ()), ((896,), (896,))])
    exact, exact_lse = case.expected(values)
    largest = max(exact.abs().max().item(), math.ulp(0))
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=1e-4 * largest)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-6, atol=2e-5)
