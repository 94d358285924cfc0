"""With `invariant=True` a token has the same bits however its request is served, and is right."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import (
    MODELS,
    Case,
    InvarianceTrial,
    Life,
    Widths,
    assert_equal_states,
    check_invariance,
    strategies,
)
from properties.settings import BF16, F16, F32, Setting
from properties.sparse_cases import Sparse, Stored
from properties.storage import E4M3

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
EXAMPLES = settings().max_examples
# A GPU compiles for each set of widths and each page size. The interpreter is slow for long keys.
if ON_GPU:
    WIDTHS, PAGE_SIZES, HEADS, BLOCK, K = MODELS["deepseek"], [64], [16, 128, 20], 128, 2048
    SIZES = {"max_query_len": 300, "max_context": 20_000, "max_requests": 40}
    SEGMENT, WINDOW = 1024, 2500
else:
    WIDTHS, PAGE_SIZES, HEADS, BLOCK, K = Widths(32, 16, 8, 12), [16, 7], [2, 6], 16, 150
    SIZES = {"max_query_len": 12, "max_context": 600, "max_requests": 3}
    SEGMENT, WINDOW = 128, 200


class Mode(NamedTuple):
    backend: str
    dtype: torch.dtype = BF16
    storage: object = None
    products: str | None = None
    k: int | None = None
    mods: str | None = None
    page_sizes: list[int] = PAGE_SIZES

    def make(self, scale, group=None, **options):
        options = {"invariant": True, "products": self.products} | MODS[self.mods] | options
        return fm.mla(scale, group=group, backend=self.backend, **options)

    def check(self, make=None, **options):
        usual = {"widths": [WIDTHS], "page_sizes": self.page_sizes, "heads": HEADS, **SIZES}
        usual["max_examples"] = EXAMPLES if ON_GPU else EXAMPLES // 8
        kind = {"device": DEVICE, "dtype": self.dtype, "storage": self.storage, "k": self.k}
        check_invariance(make or self.make, **kind, **usual | options)

    def check_decode_against_prompt(self, make=None, shard=fm.Shard(), absorbed=False):  # noqa: B008
        """The first token of a fifth segment: split among programs, and within one's share."""
        token = 4 * SEGMENT * shard.world
        others = ((1, token + 40), (2, 90))
        lives = Life((token, token + 1)), Life((token - 3, token + 2), others, 1, 100, 3, seed=1)
        for heads in HEADS[: 2 if ON_GPU else 1]:
            case = Case((5,), (token + 2,), heads, WIDTHS, self.page_sizes[0], absorbed)
            trial = InvarianceTrial(case, lives, self.storage, self.k, shard)
            trial.run(make or self.make, device=DEVICE, dtype=self.dtype)


CAP, ALIBI = fm.soft_cap(3.0), fm.alibi(torch.logspace(-8, -12, max(HEADS), 2, device=DEVICE))


def capped_then_biased(s, request, head, q_pos, k_pos):
    return ALIBI(CAP(s, request, head, q_pos, k_pos), request, head, q_pos, k_pos)


MODS = {
    None: {},
    "window": {"mask_mod": fm.sliding_window(WINDOW), "score_mod": capped_then_biased},
}
PACKED = fm.BlockScaled(BLOCK)
KINDS = {
    "bfloat16": {},
    "float8": {"storage": E4M3},
    "packed": {"storage": PACKED},
    "selection": {"k": K},
    "packed-selection": {"storage": PACKED, "k": K},
    "window": {"mods": "window"},
    "float16": {"dtype": F16},
    "float32": {"dtype": F32},
    "float8-products": {"storage": E4M3, "products": "float8"},
    "pages-of-16": {"page_sizes": [16]},
}
# Hopper leaves wide floats to the portable kernels, which have no float8 products and no TMA.
ONLY = {
    "float16": "triton",
    "float32": "triton",
    "float8-products": "hopper",
    "pages-of-16": "hopper",
}
MARKS = {
    "triton": [pytest.mark.gpu if ON_GPU else pytest.mark.kernels],
    "hopper": [pytest.mark.gpu, pytest.mark.hopper],
}


def modes(*kinds):
    params = [
        pytest.param(Mode(backend, **KINDS[kind]), id=f"{backend}-{kind}", marks=marks)
        for backend, marks in MARKS.items()
        for kind in kinds or KINDS
        if ONLY.get(kind, backend) == backend
    ]
    return pytest.mark.parametrize("mode", params)


@modes()
def test_two_lives_of_a_request_give_the_same_bits(mode):
    mode.check_decode_against_prompt(absorbed=mode.storage is not None)
    # Exact float32 products are slow on a GPU.
    mode.check(**{"max_context": 5000, "max_query_len": 40} if ON_GPU and mode.dtype == F32 else {})


@modes("bfloat16", "float8", "packed", "selection")
def test_the_page_size_does_not_matter(mode):
    """Hopper reads the first two by TMA, in boxes of different sizes, and copies the last."""
    states = []
    for page_size in (64, 16, 3):
        case = Case((1, 4), (3 * SEGMENT + 5, 70), HEADS[0], WIDTHS, page_size, absorbed=True)
        states.append(mode.make(case.scale)(*held_by(mode, case).inputs()))
    for state in states[1:]:
        assert torch.equal(state.out, states[0].out) and torch.equal(state.lse, states[0].lse)


@modes("bfloat16")
def test_without_the_flag_they_do_not(mode, monkeypatch):
    monkeypatch.setattr("funcmla.testing.search.SHRINK_SECONDS", 0)

    def make(scale):
        return fm.jit(fm.absorb(fm.attention(scale)), backend=mode.backend)

    with pytest.raises(AssertionError, match="tokens that both lives compute"):
        mode.check(make, absorbed=True, heads=HEADS[:1], max_examples=200)


@modes("bfloat16")
def test_sinks_keep_the_bits(mode):
    def make(scale):
        def attend(q, *rest):
            logits = torch.linspace(-2, 9, q.shape[1], device=q.device)
            return fm.with_sinks(mode.make(scale)(q, *rest), logits, backend=mode.backend)

        return attend

    mode.check_decode_against_prompt(make, absorbed=True)
    mode.check(make)


def own_heads(f, group):
    """Returns `f` for a caller who has all the heads, of which this rank takes its share."""

    def attend(q, cache, batch, weights):
        def own(x, axis):
            return x.chunk(group.size(), axis)[group.rank()]

        weights = weights and fm.Weights(own(weights.uk, 0), own(weights.uv, 0))
        return f(own(q, 1), cache, batch, weights)

    return attend


def over_ranks(mode, heads, scale, group):
    f = mode.make(scale, group, heads=heads)
    return own_heads(f, group) if heads == "sharded" else f


@modes("bfloat16")
@pytest.mark.parametrize("heads", ["replicated", "sharded"])
def test_ranks_that_move_states_keep_the_bits(mode, heads):
    make = partial(over_ranks, mode, heads)
    mode.check_decode_against_prompt(make, fm.Shard(0, 2, 16), absorbed=heads == "replicated")
    mode.check(make, distributed=True, max_world=2, heads=HEADS[:2])


def replayed(f):
    """Returns `f`, but for a `device_batch` it is a graph that was captured with other lengths."""

    def attend(q, cache, batch, weights):
        if isinstance(batch.seq_lens, tuple):
            return f(q, cache, batch, weights)
        starts, lengths = torch.zeros_like(batch.query_start), torch.zeros_like(batch.seq_lens)
        sizes = {"tokens": len(q), "max_query_len": int(batch.query_lens.max())}
        static = fm.device_batch(starts, lengths, batch.block_table, **sizes)
        static = static if batch.selected is None else fm.select(static, batch.selected)
        f(q, cache, static, weights)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            state = f(q, cache, static, weights)
        starts.copy_(batch.query_start)
        lengths.copy_(batch.seq_lens)
        graph.replay()
        graph.replay()  # over what the first left in the workspace
        state = fm.State(state.out.clone(), state.lse.clone())
        torch.cuda.synchronize()
        return state

    return attend


@pytest.mark.gpu
@modes("bfloat16", "float8", "packed-selection")
def test_a_replayed_graph_keeps_the_bits(mode):
    def make(scale):
        return replayed(mode.make(scale))

    mode.check_decode_against_prompt(make)
    mode.check(make, max_examples=EXAMPLES // 2)


@pytest.mark.gpu
@modes("bfloat16", "float8", "float8-products", "packed", "packed-selection", "window")
@pytest.mark.parametrize("heads", [16, 128])
def test_2000_cases_of_up_to_100000_keys_and_256_requests(mode, heads, request):
    """Each of the 22 tests draws 110 cases of its own, of which a few repeat."""
    sizes = {"max_context": 100_000, "max_requests": 256, "max_query_len": 1100}
    mode.check(heads=[heads], max_examples=110, seed=sum(request.node.name.encode()), **sizes)


def held_by(mode, case):
    """Returns the case in the mode's storage, with an oracle for what that holds."""
    setting = Setting(mode.backend, DEVICE, mode.dtype)
    storage = 0.03 if mode.storage is E4M3 else mode.storage
    case = replace(case, shared_prefix=0)
    return Sparse(setting, case, storage, mode.k) if mode.k else Stored(setting, case, storage)


@modes(*(kind for kind in KINDS if kind != "float8-products"))
@settings(max_examples=EXAMPLES // (3 if ON_GPU else 12))
@given(data=st.data(), on_device=st.booleans())
def test_the_invariant_result_equals_the_oracle(mode, data, on_device):
    kinds = {"of_widths": [WIDTHS], "of_page_sizes": mode.page_sizes, "of_heads": HEADS}
    case = data.draw(strategies.cases(**kinds, max_requests=2, max_query_len=SEGMENT // 16))
    # One request always has several segments.
    length = 3 * SEGMENT + data.draw(st.integers(1, 3 * SEGMENT))
    case = replace(case, query_lens=(*case.query_lens, 2), seq_lens=(*case.seq_lens, length))
    held = held_by(mode, case)
    state = mode.make(case.scale)(*held.inputs(on_device=on_device))
    assert_equal_states(state, held.expected(**MODS[mode.mods]))


@modes("bfloat16")
@pytest.mark.parametrize("heads", ["replicated", "sharded"])
def test_over_ranks_it_equals_the_oracle(mode, heads):
    case = Case((2, 1), (5 * SEGMENT, 1), HEADS[0], WIDTHS, PAGE_SIZES[0])
    values = case.values(mode.dtype, DEVICE)
    build = partial(mode.make, case.scale, heads=heads)
    for state in case.across_ranks(build, values, 2, 16, sharded_heads=heads == "sharded"):
        assert_equal_states(state, case.expected(values))


@pytest.mark.gpu
@modes("bfloat16", "float8", "float8-products")
@pytest.mark.parametrize("heads", [16, 128])
def test_at_100000_keys_it_equals_the_oracle(mode, heads):
    case = Case((1, 2), (100_000, 33_000), heads, WIDTHS, 64, absorbed=True)
    held = held_by(mode, case)
    # Sharp scores leave `out` large enough for a wrong merge to show. Float8 holds these queries.
    q = (4 * held.values.q).to(E4M3).to(BF16)
    held = held.having(values=held.values._replace(q=q))
    assert_equal_states(mode.make(case.scale)(*held.inputs()), held.expected())


@modes("bfloat16")
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_the_indexers_list_and_scores_have_the_same_bits(mode, packed):
    width, k, heads = (128, 2048, [64]) if ON_GPU else (16, 37, [3])
    index = fm.indexer(k, backend=mode.backend)

    def as_state(q, cache, batch, weights):
        gates = q[:, :, 0].float()
        return fm.State(*index(q.to(E4M3) if packed else q, cache, batch, gates))

    mode = mode._replace(storage=fm.BlockScaled(width, "page") if packed else None)
    mode.check(lambda scale: as_state, widths=[Widths(width, 0, 1, 1)], heads=heads, absorbed=True)
