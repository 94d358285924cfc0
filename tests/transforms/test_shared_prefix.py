"""Shared prefixes: what each side sees, what is refused, and when `mla` uses them."""

import math
import pickle
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states, simulate_ranks

SMALL = Widths(32, 16, 8, 8)
ATTEND = fm.attention(0.3)
ONCE = fm.shared_prefix(ATTEND)
# Two groups that are interleaved, and a request that is in neither.
MIXED = Case(
    (1, 2, 1, 3, 1),
    (70, 50, 40, 90, 60),
    heads=2,
    widths=SMALL,
    prefixes=(fm.Prefix((3, 0), 64), fm.Prefix((1, 4), 35)),
)


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def attended(f, *inputs):
    return [step.what for step in fm.jit(f).lower(*inputs).steps if step.name == "attend"]


@pytest.mark.parametrize("on_device", [False, True])
def test_the_pass_over_a_prefix_leaves_out_the_queries_own_tokens(backend, device, on_device):
    """With equal scores, and each key's position as its value, a token gets half its position."""
    dtype = torch.float32 if backend == "torch" else torch.bfloat16
    pages = torch.zeros(2, 16, 576, dtype=dtype, device=device)
    pages[..., :512] = torch.arange(32, device=device).view(2, 16, 1)
    cache, table = fm.Cache(pages, latent_dim=512, rope_dim=64), ints([0, 0], [0, 1], device=device)
    batch = fm.host_batch([2, 1], [16, 20], table, prefixes=[fm.Prefix([0, 1], 16)])
    if on_device:
        starts, lengths, claimed = (ints(*x, device=device) for x in ([0, 2, 3], [16, 20], [16]))
        sizes = {"tokens": 3, "max_query_len": 2}
        batch = fm.device_batch(starts, lengths, table, **sizes, prefix_len=claimed[0])
    out, lse = fm.jit(ONCE, backend=backend)(pages.new_zeros(3, 1, 576), cache, batch)
    assert out[:, 0, 0].tolist() == pytest.approx([7.0, 7.5, 9.5])
    assert lse[:, 0].tolist() == pytest.approx([*map(math.log, (15, 16, 20))])


def test_each_prefix_is_read_once_and_rounded_down_to_pages():
    own, shared = attended(fm.absorb(ONCE), *MIXED.inputs())
    assert own.startswith(f"8 tokens on {6 + 18 + 40 + 26 + 28} keys")
    assert shared.startswith(f"7 tokens on {64 + 32} keys")


@pytest.mark.parametrize("on_device", [False, True])
def test_without_prefixes_it_is_its_own_side(on_device):
    inputs = replace(MIXED, prefixes=()).inputs(on_device=on_device)
    once = fm.shared_prefix(fm.chunked(ATTEND, 64), fm.absorb(ATTEND))
    assert attended(once, *inputs) == attended(fm.absorb(ATTEND), *inputs)
    assert all(map(torch.equal, once(*inputs), fm.absorb(ATTEND)(*inputs)))


def test_a_function_on_the_own_side_sees_true_requests_and_positions():
    (q, cache, batch, weights), seen = MIXED.inputs(), []

    def own(q, cache, batch, weights):
        seen.append((batch.positions, fm.gather(cache, batch).positions))
        return ATTEND(q, cache, batch, weights)

    state = fm.shared_prefix(ATTEND, own)(q, cache, batch, weights)
    assert_equal_states(state, ATTEND(q, cache, batch, weights))
    ranges = (64, 70), (32, 50), (0, 40), (64, 90), (32, 60)
    assert torch.equal(seen[0][0], batch.positions)
    assert seen[0][1].tolist() == [key for span in ranges for key in range(*span)]


def shared_case(count, prefix, own=20, **options):
    lengths = tuple(prefix + own + i for i in range(count))
    return Case((1,) * count, lengths, prefixes=(fm.Prefix(range(count), prefix),), **options)


@pytest.mark.parametrize(
    ("query_start", "seq_lens", "claimed", "shared"),
    [
        ([0, 1, 2, 3], [60, 61, 62], 40, 32),
        ([0, 1, 2, 3], [60, 20, 62], 40, 16),  # cut to the shortest context
        ([0, 1, 2, 3], [60, 61, 0], 40, 32),  # a padding request comes last
        ([0, 1, 1, 2], [60, 0, 62], 40, 32),  # an idle request, and a padding token
        ([0, 1, 2, 3], [60, 0, 62], 40, 0),
        ([0, 0, 1, 3], [0, 61, 62], 40, 0),  # the first row of the table may hold anything
        ([0, 2, 3, 3], [1, 61, 62], 40, 0),
        ([0, 1, 2, 3], [0, 0, 0], 40, 0),
        ([0, 1, 2, 3], [60, 61, 62], 0, 0),
        ([0, 1, 2, 3], [60, 61, 62], -5, 0),
        ([0, 1, 2, 3], [33, 33, 33], 2**31 - 1, 32),
    ],
)
def test_a_prefix_on_the_device_is_cut_to_what_can_be_shared(
    query_start, seq_lens, claimed, shared, backend, device
):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    widths = SMALL if device == "cpu" else Widths()
    case = shared_case(3, 40, heads=2, widths=widths, absorbed=True)
    q, cache, batch, _ = case.inputs(dtype, device)
    starts, lengths, prefix_len = (
        ints(*x, device=device) for x in (query_start, seq_lens, [claimed])
    )
    sizes, firsts = {"tokens": 3, "max_query_len": 2}, []
    batch = fm.device_batch(starts, lengths, batch.block_table, **sizes, prefix_len=prefix_len[0])
    attend = fm.attention(case.scale)

    def own(q, cache, batch, weights):
        firsts.append(int(fm.gather(cache, batch).positions[0]))
        return attend(q, cache, batch, weights)

    state = fm.jit(fm.shared_prefix(attend, own), backend=backend)(q, cache, batch)
    assert_equal_states(
        state, attend(q.double(), replace(cache, pages=cache.pages.double()), batch)
    )
    assert max(firsts[0], 0) == shared


@pytest.mark.gpu
@pytest.mark.parametrize("float8", [False, True])
def test_a_graph_follows_prefix_len_and_outlives_its_batch(float8):
    case = shared_case(48, 12800, absorbed=True, page_size=64)
    q, cache, batch, _ = case.inputs(torch.bfloat16, "cuda")
    cache = replace(cache, pages=cache.pages.to(torch.float8_e4m3fn)) if float8 else cache
    starts, lengths = ints(*range(49), device="cuda"), ints(*case.seq_lens, device="cuda")
    # The table is wide enough for `mla` to look for a prefix.
    table, prefix_len = torch.nn.functional.pad(batch.block_table, (0, 400)), lengths.new_zeros(())
    given, sizes = (starts, lengths, table), {"tokens": 48, "max_query_len": 1}
    mla, batch = fm.mla(case.scale), fm.device_batch(*given, **sizes, prefix_len=prefix_len)
    assert "portable.cut_prefix" in mla.lower(q, cache, batch).kernels
    for claimed in (0, 12800, 12800, 0, 6400):  # the later calls are replays
        prefix_len.fill_(claimed)
        expected = fm.attention(case.scale)(q, cache, fm.host_batch([1] * 48, case.seq_lens, table))
        assert_equal_states(mla(q, cache, batch), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        state = mla(q, cache, batch)
    del batch
    others = [torch.full((100,), 7, dtype=torch.int32, device="cuda") for _ in range(64)]
    for claimed, real in ((12800, 48), (0, 48), (9000, 40), (12800, 1), (100, 0)):
        prefix_len.fill_(claimed)
        lengths[real:] = 0
        graph.replay()
        assert_equal_states(state, mla(q, cache, fm.device_batch(*given, **sizes)))
    assert all((other == 7).all() for other in others)


@pytest.mark.gpu
def test_a_host_batch_with_interleaved_groups_is_captured_in_a_graph():
    case = replace(MIXED, widths=Widths(), heads=16)
    values, attend = case.values(torch.bfloat16, "cuda"), fm.attention(case.scale)
    inputs, once = case.inputs(values=values), fm.jit(fm.shared_prefix(attend, fm.absorb(attend)))
    once(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        state = once(*inputs)
    graph.replay()
    assert_equal_states(state, case.expected(values))


def steps_of_mla(heads, count, prefix, own, new=1, on_device=False, selected=False, **options):
    meta = {"device": "meta", "dtype": torch.bfloat16}
    cache = fm.Cache(torch.empty(9, 64, 576, **meta), latent_dim=512, rope_dim=64)
    weights = fm.Weights.from_kv_b(torch.empty(heads * 256, 512, **meta), heads, 128)
    table = torch.empty(count, (prefix + own) // 64, device="meta", dtype=torch.int32)
    named = [fm.Prefix(range(count), prefix)]
    batch = fm.host_batch([new] * count, [prefix + own] * count, table, prefixes=named)
    if on_device:
        given = table.new_empty(count + 1), table.new_empty(count), table
        batch = fm.device_batch(*given, tokens=count, max_query_len=1, prefix_len=table[0, 0])
    batch = fm.select(batch, table) if selected else batch
    q = torch.empty(count * new, heads, 192, **meta)
    lowered = fm.mla(0.1, backend="hopper", **options).lower(q, cache, batch, weights)
    return " ".join(step.name for step in lowered.steps)


PLAIN, ABSORBED = "project attend project", "project attend attend merge project"


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("sizes", "options", "steps"),
    [
        ((16, 64, 16384, 512), {}, ABSORBED),
        ((16, 64, 16384, 512), {"on_device": True}, "project plan attend attend merge project"),
        ((16, 4, 1024, 512), {}, PLAIN),
        ((16, 4, 1024, 512), {"on_device": True}, PLAIN),
        ((128, 32, 16384, 512), {}, PLAIN),
        ((128, 512, 16384, 512), {}, f"{PLAIN} gather expand attend"),
        ((128, 512, 16384, 512), {"on_device": True}, PLAIN),
        ((16, 8, 8192, 512), {"new": 512}, "gather expand attend gather expand attend"),
        ((16, 64, 16384, 512), {"score_mod": fm.soft_cap(30)}, PLAIN),
        ((16, 64, 16384, 512), {"selected": True}, PLAIN),
    ],
)
def test_mla_chooses_by_cost(sizes, options, steps):
    assert steps_of_mla(*sizes, **options) == steps


def host(prefixes, table=((0, 1, 2), (0, 1, 3), (0, 4, 5))):
    return fm.host_batch([1, 1, 1], [40, 40, 40], table, prefixes=prefixes)


def device_batch(prefix_len):
    sizes = {"tokens": 1, "max_query_len": 1}
    return fm.device_batch(ints(0, 1), ints(5), ints([0]), **sizes, prefix_len=prefix_len)


@fm.partition
def hiding_a_function(lengths):
    yield fm.Part(lambda *arguments: ATTEND(*arguments), lengths.spans)


def with_a_selection():
    q, cache, batch, weights = MIXED.inputs()
    ONCE(q, cache, fm.select(batch, torch.zeros(8, 2, dtype=torch.int32)), weights)


WINDOWED = fm.attention(0.3, mask_mod=fm.sliding_window(4))
META_TABLE = ints([0]).to("meta")


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (TypeError, "prefixes must be a sequence", lambda: host(fm.Prefix([0, 1], 16))),
        (TypeError, "prefixes must be a sequence", lambda: host(16)),
        (TypeError, r"prefixes\[0\] must be a Prefix", lambda: host([16])),
        (TypeError, r"prefixes\[0\].requests", lambda: host([(1, 16)])),
        (TypeError, r"prefixes\[0\].length", lambda: host([([0], 1.5)])),
        (ValueError, r"prefixes\[0\].length", lambda: host([([0], -1)])),
        (ValueError, r"requests\[0\] must be at least 0", lambda: host([([-1], 16)])),
        (ValueError, "request 3, but the batch has 3", lambda: host([([0, 3], 16)])),
        (ValueError, r"\[1\] names request 1, which", lambda: host([([0, 1], 16), ([1], 16)])),
        (ValueError, r"\[0\] names request 2, which", lambda: host([([2, 2], 16)])),
        (TypeError, "prefix_len must be a Tensor", lambda: device_batch(16)),
        (TypeError, "prefix_len has dtype", lambda: device_batch(torch.tensor(16))),
        (ValueError, r"prefix_len must be \[\]", lambda: device_batch(ints(16))),
        (ValueError, "prefix_len is on device", lambda: device_batch(META_TABLE[0, 0])),
        (ValueError, "attention with mods", lambda: fm.shared_prefix(fm.absorb(WINDOWED))),
        (ValueError, "attention with mods", lambda: fm.shared_prefix(fm.mla(1, score_mod=max))),
        (ValueError, "of your own", lambda: fm.shared_prefix(fm.chunked(max, 64), ATTEND)),
        (ValueError, "of your own", lambda: fm.shared_prefix(hiding_a_function())(*MIXED.inputs())),
        (TypeError, "own must be an attention function", lambda: fm.shared_prefix(ATTEND, 3)),
        (ValueError, "prefixes and a selection", with_a_selection),
        (TypeError, "host's copy", lambda: fm.find_prefixes([1], [1], META_TABLE, 16)),
        (ValueError, "page_size", lambda: fm.find_prefixes([1], [40], [[0, 1]], 0)),
        (
            TypeError,
            "prefixes must be a bool",
            lambda: fm.Limits(tokens=1, requests=1, seq_len=1, prefixes=1),
        ),
    ],
)
def test_bad_input_is_refused(kind, message, call):
    with pytest.raises(kind, match=message):
        call()


def test_a_prefix_that_the_table_does_not_share_is_refused_before_any_write():
    cache = fm.Cache(torch.zeros(6, 16, 48), latent_dim=32, rope_dim=16)
    batch = host([fm.Prefix([2, 1, 0], 32)])
    message = r"request 2 in a group with request 0, but block_table\[2, 1\] is page 4 .* 16 keys"
    with pytest.raises(ValueError, match=message):
        fm.append(cache, batch, torch.ones(3, 48), donate=True)
    with pytest.raises(ValueError, match=message):
        fm.mla(0.1)(torch.ones(3, 1, 48), cache, batch)
    assert not cache.pages.any()
    fm.mla(0.1)(torch.ones(3, 1, 48), cache, host([fm.Prefix([2, 1, 0], 31)]))


def test_nested_prefixes_are_grouped_to_save_the_most():
    """Three requests share a document, and all five a page before it."""
    table = [[0, 9], [0, 1, 2, 3, 4], [0, 8], [0, 1, 2, 3, 5], [0, 1, 2, 3, 6]]
    found = fm.find_prefixes([1] * 5, [16 * len(row) for row in table], table, 16)
    assert found == [fm.Prefix((0, 2), 16), fm.Prefix((1, 3, 4), 64)]
    assert fm.find_prefixes([], [], [], 16) == []


def test_it_is_a_value_that_prints_compares_and_pickles():
    both = fm.shared_prefix(ATTEND, fm.absorb(ATTEND))
    assert repr(ONCE) == "shared_prefix(attention(0.3))"
    assert repr(both) == "shared_prefix(attention(0.3), absorb(attention(0.3)))"
    assert pickle.loads(pickle.dumps(both)) == both != ONCE == fm.shared_prefix(ATTEND, ATTEND)
    q, cache, batch, weights = MIXED.inputs()
    mla = fm.mla(0.3)
    mla(q, cache, batch, weights)
    assert pickle.loads(pickle.dumps(mla)) == mla
    copy = pickle.loads(pickle.dumps(batch))
    assert attended(ONCE, q, cache, copy, weights) == attended(ONCE, q, cache, batch, weights)


@pytest.mark.parametrize("on_device", [False, True])
def test_torch_compile_keeps_the_prefix(on_device):
    case, firsts = shared_case(3, 40, heads=2, widths=SMALL), []

    def own(q, cache, batch, weights):
        firsts.append(int(fm.gather(cache, batch).positions[0]))
        return ATTEND(q, cache, batch, weights)

    once, inputs = fm.shared_prefix(ATTEND, own), case.inputs(on_device=on_device)
    compiled = torch.compile(lambda *x: once(*x), backend="aot_eager", fullgraph=True)
    assert_equal_states(compiled(*inputs), ATTEND(*inputs))
    assert firsts == [32]
    built = torch.compile(
        lambda *x: fm.shared_prefix(fm.absorb(fm.attention(0.3)))(*x),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_equal_states(built(*inputs), ATTEND(*inputs))


def test_ranks_that_name_different_prefixes_are_told():
    def one_rank(group):
        case = shared_case(2, 64, heads=2, widths=SMALL)
        case = replace(case, prefixes=case.prefixes[: group.rank()])
        checked = fm.verify_ranks(fm.mla(0.3, group=group), group)
        with pytest.raises(ValueError, match=r"prefix lengths\[0\] is 0 on rank 0, but 64"):
            checked(*case.inputs(shard=fm.Shard(group.rank(), 2)))

    simulate_ranks(2, one_rank)


def test_the_shards_of_a_cache_keep_its_prefixes():
    q, cache, batch, weights = MIXED.inputs()
    shards = fm.testing.shard_cache(cache, batch, world=2)
    assert attended(ONCE, q, *shards[1], weights)[1].startswith(f"7 tokens on {32 + 16} keys")
    for state in simulate_ranks(2, lambda g: fm.dcp(ONCE, g)(q, *shards[g.rank()], weights)):
        assert_equal_states(state, ATTEND(q, cache, batch, weights))
