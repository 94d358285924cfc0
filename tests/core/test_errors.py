"""Bad input raises before any launch, says what would work, and leaves the cache untouched."""

from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.core.primitives import Primitives
from funcmla.testing import Case, Widths

CASE = Case((1, 20), (30, 20), heads=2, widths=Widths(16, 8, 4, 6), page_size=4)
Q, CACHE, BATCH, WEIGHTS = CASE.inputs()
TABLE, ROWS, ATTEND = BATCH.block_table, torch.ones(21, 24), fm.attention(0.3)
STARTS, LENGTHS = (torch.tensor(x, dtype=torch.int32) for x in ([0, 1, 21], [30, 20]))
STATE = fm.State(torch.zeros(3, 2, 4), torch.zeros(3, 2))
K = torch.zeros(21, 2, 12)


def call(q=Q, cache=CACHE, batch=BATCH, weights=WEIGHTS, f=None):
    return (f or fm.mla(0.3))(q, cache, batch, weights)


def append(rows=ROWS, batch=BATCH, **options):
    return fm.append(CACHE, batch, rows, **{"donate": True} | options)


def on_device(starts=STARTS, lengths=LENGTHS, table=TABLE, **sizes):
    return fm.device_batch(starts, lengths, table, **{"tokens": 21, "max_query_len": 20} | sizes)


def with_page(page):
    table = TABLE.clone()
    table[1, 2] = page
    return fm.host_batch([1, 20], [30, 20], table)


def planned(*chunks):
    return call(f=fm.route(fm.absorb(ATTEND), fm.chunked(ATTEND, 12, planner=lambda *_: chunks)))


def varlen(q=Q, k=K, v=K, starts=STARTS, longest=20):
    return fm.varlen_attention(q, k, v, starts, STARTS, max_query_len=longest, scale=1, causal=True)


REFUSED = [
    (ValueError, r"q is 11 wide, but must be nope \+ rope = 4 \+ 8", lambda: call(q=Q[..., 1:])),
    (ValueError, r"must be latent \+ rope = 16 \+ 8", lambda: call(weights=None)),
    (ValueError, r"q must be \[tokens, heads", lambda: call(q=Q[None])),
    (ValueError, "q has 20 tokens but batch has 21", lambda: call(q=Q[1:])),
    (ValueError, "q has shapes", lambda: call(q=(Q[..., :5], Q[..., 5:]))),
    (ValueError, "weights has 2 heads", lambda: call(q=Q[:, :1])),
    (TypeError, "q has dtype torch.float16 but cache.pages has", lambda: call(q=Q.half())),
    (TypeError, "q has dtype torch.int32", lambda: call(q=Q.int())),
    (
        TypeError,
        "weights has dtype",
        lambda: call(weights=fm.Weights(WEIGHTS.uk.half(), WEIGHTS.uv.half())),
    ),
    (ValueError, "q is on device meta", lambda: call(q=Q.to("meta"))),
    (
        ValueError,
        "block_table is on device meta",
        lambda: call(batch=fm.host_batch([1, 20], [30, 20], TABLE.to("meta"))),
    ),
    (TypeError, "cache must be a Cache", lambda: call(cache=CACHE.pages)),
    (TypeError, "weights must be a Weights", lambda: call(weights=WEIGHTS.uk)),
    (
        ValueError,
        r"max_keys=3 is below one aligned chunk.*use 4 or more",
        lambda: call(f=fm.mla(1, max_keys=3)),
    ),
    (
        ValueError,
        "max_keys=3 is below",
        lambda: call(Q[:1], batch=fm.host_batch([1], [30], TABLE[:1]), f=fm.mla(1, max_keys=3)),
    ),
    (ValueError, "max_keys must be at least 1", lambda: fm.chunked(ATTEND, 0)),
    (TypeError, "max_keys must be an integer", lambda: fm.chunked(ATTEND, 8.0)),
    (ValueError, "use host_batch", lambda: call(batch=on_device(), f=fm.chunked(ATTEND, 8))),
    (ValueError, r"drops Span\(request=1, start=12, stop=20\)", lambda: planned([(1, 0, 12)])),
    (
        ValueError,
        r"Span\(request=1, start=8, stop=20\) repeats",
        lambda: planned([(1, 0, 12)], [(1, 8, 20)]),
    ),
    (
        ValueError,
        r"Span\(request=1, start=10, stop=20\) is misaligned",
        lambda: planned([(1, 0, 10)], [(1, 10, 20)]),
    ),
    (ValueError, "holds 20 keys", lambda: planned([(1, 0, 20)])),
    (ValueError, "outside its request's 20 keys", lambda: planned([(1, 0, 12)], [(1, 12, 24)])),
    (ValueError, "backend must be one of", lambda: fm.jit(ATTEND, backend="cuda")),
    (ValueError, 'backend="hopper"', lambda: call(f=fm.mla(1, backend="hopper"))),
    (
        ValueError,
        "torch.func or forward-mode",
        lambda: torch.vmap(lambda q: call(q, f=fm.mla(1, backend="triton")))(Q[None]),
    ),
    (ValueError, "scale must be positive", lambda: fm.attention(float("nan"))),
    (TypeError, "f must be an attention function", lambda: fm.absorb(0.1)),
    (ValueError, "rows is 23 wide", lambda: append(ROWS[:, 1:])),
    (ValueError, "rows has 20 tokens", lambda: append(ROWS[1:])),
    (TypeError, "rows has dtype", lambda: append(ROWS.double())),
    (TypeError, "donate must be a bool", lambda: append(donate="no")),
    (ValueError, r"block_table\[1, 2\] = 99 is not a page", lambda: append(batch=with_page(99))),
    (ValueError, r"block_table\[1, 2\] = -1 is not a page", lambda: call(batch=with_page(-1))),
    (
        ValueError,
        "needs 8 pages of 4, but block_table has 7",
        lambda: append(batch=fm.host_batch([1, 20], [30, 20], TABLE[:, :7])),
    ),
    (ValueError, "must include the new tokens", lambda: fm.host_batch([5], [4], [[0]])),
    (ValueError, r"seq_lens\[0\] must be at least 0", lambda: fm.host_batch([0], [-1], [[0]])),
    (TypeError, r"query_lens\[0\] must be an integer", lambda: fm.host_batch([1.0], [4], [[0]])),
    (ValueError, r"at most 2\*\*30", lambda: fm.host_batch([1], [2**30 + 1], [[0]])),
    (ValueError, r"at most 2\*\*30", lambda: fm.plan_chunks([2**40], 1, 1)),
    (ValueError, "one of each per request", lambda: fm.host_batch([1], [4, 4], TABLE)),
    (ValueError, "block_table has 2 rows", lambda: fm.host_batch([1], [4], TABLE)),
    (TypeError, "block_table has dtype", lambda: fm.host_batch([1, 1], [4, 4], TABLE.float())),
    (TypeError, "use device_batch", lambda: fm.host_batch(LENGTHS.to("meta"), [4, 4], TABLE)),
    (TypeError, "seq_lens has dtype torch.int64", lambda: on_device(lengths=LENGTHS.long())),
    (ValueError, "it needs 3", lambda: on_device(starts=STARTS[1:])),
    (ValueError, "max_query_len must be at least 1", lambda: on_device(max_query_len=0)),
    (ValueError, r"latent_dim \+ rope_dim = 16 \+ 9", lambda: replace(CACHE, rope_dim=9)),
    (ValueError, "scale applies to float8", lambda: replace(CACHE, scale=0.5)),
    (TypeError, "pages has dtype torch.uint8", lambda: replace(CACHE, pages=CACHE.pages.byte())),
    (ValueError, "not heads", lambda: fm.Weights.from_kv_b(torch.zeros(21, 16), 2, 4)),
    (ValueError, "rank must be below world=2", lambda: fm.Shard(2, 2)),
    (ValueError, "at least one state", lambda: fm.merge()),
    (
        ValueError,
        "of the same queries",
        lambda: fm.merge(STATE, fm.State(STATE.out[:2], STATE.lse[:2])),
    ),
    (ValueError, r"must be \[tokens, heads\]", lambda: fm.merge(fm.State(STATE.out, STATE.lse.T))),
    (
        TypeError,
        "lse has dtype torch.bfloat16",
        lambda: fm.merge(fm.State(STATE.out, STATE.lse.bfloat16())),
    ),
    (ValueError, "equally wide", lambda: varlen(k=K[..., 1:])),
    (ValueError, "query_start must rise from 0", lambda: varlen(starts=STARTS.flip(0))),
    (ValueError, "a request has 20 queries", lambda: varlen(longest=8)),
]


@pytest.mark.parametrize(("kind", "message", "attempt"), REFUSED, ids=[row[1] for row in REFUSED])
def test_bad_input_is_refused_before_any_step(monkeypatch, kind, message, attempt):
    for name in (
        "append",
        "gather",
        "project",
        "attend",
        "attend_latent",
        "attend_varlen",
        "merge",
    ):
        monkeypatch.setattr(Primitives, name, lambda *_, name=name: pytest.fail(f"{name} ran"))
    before = CACHE.pages.clone()
    with pytest.raises(kind, match=message):
        attempt()
    torch.testing.assert_close(CACHE.pages, before, rtol=0, atol=0, equal_nan=True)


def test_a_users_function_must_return_a_state_of_the_right_shape():
    with pytest.raises(ValueError, match=r"returned out of shape \[3, 2, 4\]"):
        call(f=fm.chunked(lambda *_: STATE, 64))


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_garbage_on_the_device_is_never_followed_out_of_range(backend, device, form):
    """The cache lies between pages of NaN, which a stray read would return and a write change."""
    case = Case((2, 3, 1), (20, 5, 9), absorbed=form == "absorbed")
    q, _, _, weights = case.inputs(torch.bfloat16, device)
    around = q.new_full((6, 16, 576), torch.nan)
    cache = fm.Cache(around[2:4].normal_(), latent_dim=512, rope_dim=64)
    junk = [0, 9, -4, 2**31 - 1], [2**31 - 1, -7, 40], [[2, -1], [0, 1], [-(2**31), 2**31 - 1]]
    for starts in (junk[0], [0, 2, 5, 6]):
        tensors = [torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, *junk[1:])]
        batch = fm.device_batch(*tensors, tokens=6, max_query_len=6)
        fm.append(cache, batch, q.new_ones(6, 576), donate=True, backend=backend)
        out, lse = fm.jit(fm.attention(0.05), backend=backend)(q, cache, batch, weights)
        assert out.isfinite().all() and not lse.isnan().any()
    assert around[:2].isnan().all() and around[4:].isnan().all()


@pytest.mark.parametrize("as_pair", [False, True])
def test_forgotten_or_needless_weights_are_named(as_pair):
    for absorbed, advice in ((False, "pass weights"), (True, "weights is given")):
        q, cache, batch, _ = fm.testing.Case((1,), (9,), absorbed=absorbed).inputs()
        weights = fm.testing.Case((1,), (9,)).inputs().weights if absorbed else None
        with pytest.raises(ValueError, match=advice):
            fm.mla(0.1)((q[..., :-64], q[..., -64:]) if as_pair else q, cache, batch, weights)


@pytest.mark.parametrize(
    "mods",
    [
        {"mask_mod": lambda r, h, q, k: q - k < 4 or k < 2},
        {"mask_mod": lambda r, h, q, k: 0 <= q - k < 4},
        {"score_mod": lambda s, r, h, q, k: s if k < 2 else -s},
    ],
)
def test_pythons_logic_in_a_mod_is_told_what_to_write(backend, device, mods):
    with pytest.raises(ValueError, match=r"\| for or"):
        fm.mla(0.1, backend=backend, **mods)(*fm.testing.Case((3,), (9,)).inputs(device=device))
