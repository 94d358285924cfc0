"""Replays and shortcuts launch what the full path would. No GPU is needed."""

import gc
import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import funcmla as fm
from funcmla.core.call import checked_call
from funcmla.testing import simulate_ranks

triton = pytest.importorskip("triton")

from funcmla.compiler import backends, preset  # noqa: E402
from funcmla.compiler.kernel_primitives import KernelPrimitives  # noqa: E402
from funcmla.kernels.arguments import Paged, Split  # noqa: E402
from funcmla.kernels.decode_call import Decode  # noqa: E402
from funcmla.kernels.runtime import direct_launch, replay  # noqa: E402
from funcmla.kernels.runtime.launch import Launch  # noqa: E402
from funcmla.kernels.targets import TARGETS  # noqa: E402

pytestmark = pytest.mark.kernels


class Driver:
    """Stands for a GPU: notes what each launch hands over, with tensors as their addresses."""

    def __init__(self):
        self.launched, self.built, self.stream, self.device = [], 0, 1, 0
        self.vendor = "cuda"

    def load(self, launch, device):
        kernel = object.__new__(direct_launch.Loaded)
        metadata = SimpleNamespace(target=SimpleNamespace(backend=self.vendor))
        kernel.compiled = SimpleNamespace(
            function=launch.variant, packed_metadata=None, metadata=metadata
        )
        kernel.launcher = lambda *values: self.launched.append(self.plain(values))
        kernel.current_stream = lambda device: self.stream
        kernel.encoders = [
            (at, direct_launch.Encoder(lambda d: [(d.base.data_ptr(), *d.block_shape), *d.strides]))
            for at, name in reversed([*enumerate(launch.kernel.arg_names)])
            if hasattr(launch.arguments[name], "block_shape")
        ]
        return kernel

    def launch(self, launch):
        self.built += all(launch.grid)
        kernel, names = self.load(launch, 0), launch.kernel.arg_names
        if all(launch.grid) and not direct_launch.is_hooked():
            kernel.start(*launch.grid, 0, [launch.arguments[name] for name in names])

    def plain(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.plain, value))
        return value.data_ptr() if isinstance(value, torch.Tensor) else value

    def ops(self, backend="hopper", target="sm_90", gpu=0):
        return KernelPrimitives(backend, TARGETS[target], self.launch, gpu=gpu)

    def call(self, ops, q, cache, batch, scale=0.1, causal=True, dtype=None, **mods):
        """Whether the call was replayed, and its launches with the allocations' addresses named."""
        self.launched, self.built = [], 0
        call = checked_call(q, cache, batch, None)
        out, lse = fm.attention(scale, causal=causal, **mods).run(
            ops, call, None, dtype or call.dtype
        )
        if not self.launched:
            return False, []
        split = Split(*self.launched[-1][9])
        names = {out.data_ptr(): "out", lse.data_ptr(): "lse", split.space[0]: "space"}
        if split.tree is not None:
            *_, (words, _), scalars = split.tree
            names |= {words: "words", scalars: "scalars"}

        def named(value):
            if isinstance(value, tuple):
                return tuple(map(named, value))
            return names.get(value, value) if type(value) is int else value

        return not self.built, [named(tuple(self.launched)), out.shape, out.dtype, lse.shape]


@pytest.fixture
def driver(monkeypatch):
    found = Driver()
    monkeypatch.setattr(replay, "already_loaded", found.load)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: found.device)
    return found


def decodes(count=2, step=1):
    starts = torch.arange(count + 1, dtype=torch.int32)
    seq_lens = torch.ones(count * step, dtype=torch.int32)[::step]
    table = torch.zeros(count, 2, dtype=torch.int32)
    return fm.device_batch(starts, seq_lens, table, tokens=count, max_query_len=1)


def layer(tokens=2, page_size=16, width=320, dtype=torch.bfloat16, scale=None):
    stored = torch.empty(4, page_size, width, dtype=dtype)[..., :320]
    cache = fm.Cache(stored, latent_dim=256, rope_dim=64, scale=scale)
    return torch.empty(tokens, 4, width, dtype=torch.bfloat16)[..., :320], cache


@pytest.mark.parametrize(
    ("backend", "target"),
    [("hopper", "sm_90"), ("triton", "sm_90"), ("triton", "sm_80"), ("triton", "gfx942")],
)
@pytest.mark.parametrize("kind", ["tiles", "rows", "number", "tensor"])
def test_a_replay_launches_what_the_full_path_would(driver, backend, target, kind):
    driver.vendor = "hip" if target.startswith("gfx") else "cuda"
    ops, full, alive = driver.ops(backend, target), driver.ops(backend, target, None), []
    dtype = torch.float8_e4m3fn if kind in ("number", "tensor") else torch.bfloat16
    for tokens, batch in ((2, decodes()), (3, fm.host_batch([1, 2], [2, 2], [[0, 1], [2, 3]]))):
        for i, width, scoring in itertools.product(
            range(3), (320, 384), [(0.5, True), (0.5, False), (0.1, True)]
        ):
            scale = {"number": 0.5 * (i + 1), "tensor": torch.ones(3)[i]}.get(kind)
            alive.append(layer(tokens, 1 if kind == "rows" else 16, width, dtype, scale))
            driver.stream += 1
            replayed, launches = driver.call(ops, *alive[-1], batch, *scoring)
            assert replayed == (i > 0)
            assert launches == driver.call(full, *alive[-1], batch, *scoring)[1]


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx1100"])
def test_every_vendors_gpu_gets_replays(target):
    assert backends._kernels("auto", TARGETS[target], torch.device("cuda", 1)).gpu == 1


class Allocations(TorchDispatchMode):
    """Keeps all that a call allocates, so that an address there can be named alike in any call."""

    def __init__(self, *given):
        super().__init__()
        self.given, self.found, self.names = {x.untyped_storage() for x in given}, [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in self.given:
            self.found.append(result.untyped_storage())
        return result

    def named(self, address):
        for storage in self.found:
            if storage.data_ptr() and 0 <= (at := address - storage.data_ptr()) < storage.nbytes():
                return self.names.setdefault(storage, len(self.names)), at
        return address


def prefill_launches(driver, ops, f, q, cache, batch, weights, **options):
    """Whether the call was replayed, and its launches."""
    driver.launched, driver.built = [], 0
    call = checked_call(q, cache, batch, weights, **options)
    with Allocations(*call.q, cache.pages, *options.values()) as allocations:
        f.evaluate(ops, call)
    return not driver.built, tree_map_only(int, allocations.named, driver.launched)


def prefill_layer(stored=torch.bfloat16, scale=None, nope=64, value=64, heads=4):
    _, cache = layer(dtype=stored, scale=scale)
    q = torch.zeros(25, heads, nope + 64, dtype=torch.bfloat16)
    weights = fm.Weights.from_kv_b(q.new_zeros(heads * (nope + value), 256), heads, nope)
    return {"q": q, "cache": cache, "weights": weights}


def prompts():
    return fm.host_batch([20, 5], [64, 30], [[0, 1, 2, 3], [2, 3]])


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize(
    "mods", [{}, {"mask_mod": fm.sliding_window(99), "score_mod": fm.alibi(4)}]
)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("max_keys", [32, 128])
def test_a_replay_of_prefill_launches_what_the_full_path_would(
    driver, backend, mods, stored, max_keys
):
    f, batch, alive = fm.chunked(fm.attention(0.1, **mods), max_keys), prompts(), []
    ops, full = driver.ops(backend), driver.ops(backend, gpu=None)
    prefill_launches(driver, full, f, batch=batch, **prefill_layer())  # makes the uploads
    for i in range(3):
        alive.append(prefill_layer(stored, 0.5 + i if stored.itemsize == 1 else None, value=128))
        replayed, found = prefill_launches(driver, ops, f, batch=batch, **alive[-1])
        assert replayed and found == prefill_launches(driver, full, f, batch=batch, **alive[-1])[1]


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_prefill_calls_that_differ_do_not_share_a_replay(driver, backend):
    ops, full, batch = driver.ops(backend), driver.ops(backend, gpu=None), prompts()
    float8 = torch.float8_e4m3fn
    base = prefill_layer(float8, 0.5) | {"f": fm.attention(0.1), "batch": batch}
    q, cache = base["q"], base["cache"]
    changes = [
        {"f": fm.attention(0.2)},
        {"f": fm.attention(0.1, causal=False)},
        {"f": fm.attention(0.1, score_mod=(alibi := fm.alibi(8)))},
        {"f": fm.attention(0.1, score_mod=alibi), "batch": batch.from_head(4)},
        {"q": strided(q)},
        {"out": q.new_empty(25, 4, 64)},
        {"rows": q.new_empty(25, 320)},
        {"cache": replace(cache, scale=torch.ones(1))},
        {"cache": replace(cache, pages=strided(cache.pages))},
        {"cache": replace(cache, pages=cache.pages.view(torch.float8_e4m3fnuz))},
        prefill_layer(float8, 0.5, nope=128),
        prefill_layer(float8, 0.5, value=128),
        prefill_layer(float8, 0.5, heads=2),
    ]
    for change in changes:
        prefill_launches(driver, full, **base | change)  # makes the uploads
        before, expected = (prefill_launches(driver, full, **x)[1] for x in (base, base | change))
        assert prefill_launches(driver, ops, **base) == (True, before)
        assert prefill_launches(driver, ops, **base | change)[1] == expected != before


def test_prefill_is_replayed_once_its_kernels_are_loaded(driver, monkeypatch):
    arguments = prefill_layer() | {"ops": driver.ops(), "f": fm.attention(0.1), "batch": prompts()}
    with monkeypatch.context() as unloaded:
        unloaded.setattr(replay, "already_loaded", lambda launch, device: None)
        assert not prefill_launches(driver, **arguments)[0]
    assert prefill_launches(driver, **arguments)[0]


@pytest.mark.parametrize("heads", ["replicated", "sharded"])
def test_one_chunk_under_dcp_is_traced_once_for_all_layers(driver, monkeypatch, heads):
    traces, prepare = [], replay.prepare
    monkeypatch.setattr(replay, "prepare", lambda *x: traces.append(1) or prepare(*x))
    monkeypatch.setattr(KernelPrimitives, "all_gather", lambda _, __, x, ___: lambda: x.repeat(2))
    _, group = simulate_ranks(2, lambda group: group)
    f = fm.chunked(fm.dcp(fm.attention(0.1), group, move="keys", heads=heads), 128)
    batch = fm.host_batch([20, 5], [64, 30], [[0, 1], [2]], shard=fm.Shard(1, 2))
    ops, full, alive = driver.ops(), driver.ops(gpu=None), [prefill_layer() for _ in range(3)]
    prefill_launches(driver, full, f, batch=batch, **alive[0])  # makes the uploads
    for given in alive:
        found = [prefill_launches(driver, x, f, batch=batch, **given)[1] for x in (ops, full)]
        assert found[0] == found[1]
    assert len(traces) == 2  # the gather and the attention


@pytest.fixture
def layers(driver, monkeypatch):
    """Makes a public call, and returns whether it passed the checks by, and its launches."""
    checked, chosen = [], {True: driver.ops(), False: driver.ops(gpu=None)}
    monkeypatch.setattr(preset, "checked_call", lambda *x: checked.append(1) or checked_call(*x))

    def call(f, q, cache, batch, weights, out, replayed=True):
        monkeypatch.setattr(backends, "_for_device", lambda *_: chosen[replayed])
        driver.launched, checked[:] = [], []
        with Allocations(q, cache.pages, out) as allocations:
            assert (f if replayed else replace(f))(q, cache, batch, weights, out=out).out is out
        return not checked, tree_map_only(int, allocations.named, driver.launched)

    return call


def first_prompts(**options):
    """The arguments of a call that `mla` expands, in one chunk."""
    found = prefill_layer(**options)
    _, value, _ = found["weights"].uv.shape
    return found | {"out": found["q"].new_empty(25, found["q"].shape[1], value)}


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_later_layers_pass_the_checks_by_and_launch_the_same(layers, stored):
    f, batch = fm.mla(0.1), fm.host_batch([20, 5], [20, 5], [[0, 1], [2]])
    alive = [first_prompts(stored=stored, value=128) for _ in range(4)]
    assert not layers(f, batch=batch, **alive[0])[0]
    for given in alive[1:]:
        expected = layers(f, batch=batch, **given, replayed=False)[1]
        assert layers(f, batch=batch, **given) == (True, expected)


def test_a_layer_that_differs_is_checked(layers):
    batch = fm.host_batch([20, 5], [20, 5], [[0, 1], [2]])
    base = first_prompts() | {"f": fm.mla(0.1), "batch": batch}
    q, cache, weights, out = (base[name] for name in ("q", "cache", "weights", "out"))
    layers(**base)
    accepted = [
        {"f": fm.mla(0.2)},
        {"q": strided(q)},
        {"out": strided(out)},
        {"out": q.view(-1)[: out.numel()].view_as(out)},
        {"cache": replace(cache, pages=strided(cache.pages))},
        first_prompts(stored=torch.float8_e4m3fn, scale=0.5),
        first_prompts(value=128),
        first_prompts(heads=2),
    ]
    for change in accepted:
        assert layers(**base)[0] and not layers(**base | change)[0]
    refused = [
        ({"q": q[1:]}, "q has 24 tokens"),
        ({"q": q.clone().requires_grad_()}, "cannot be differentiated"),
        ({"out": out.float()}, "out has dtype"),
        ({"out": out.to("meta")}, "out is on device"),
        ({"cache": replace(cache, latent_dim=288, rope_dim=32)}, "wide"),
        ({"cache": replace(cache, pages=cache.pages[:2])}, "is not a page"),
        ({"weights": fm.Weights(weights.uk.half(), weights.uv.half())}, "weights has dtype"),
        ({"weights": fm.Weights(weights.uk[:2], weights.uv[:2])}, "weights has 2 heads"),
    ]
    for change, error in refused:
        with pytest.raises((TypeError, ValueError), match=error):
            layers(**base | change)
    with torch.autocast("cpu", torch.float16):
        assert not layers(**base)[0]


@pytest.mark.parametrize(
    ("options", "query_lens", "seq_lens"),
    [
        ({"max_keys": 16}, [20, 5], [20, 5]),
        ({"mask_mod": fm.sliding_window(9)}, [20, 5], [20, 5]),
        ({}, [24, 1], [24, 64]),
    ],
    ids=["chunks", "a mod", "a decode"],
)
def test_only_one_plain_chunk_has_a_shortcut(layers, options, query_lens, seq_lens):
    f, batch = fm.mla(0.1, **options), fm.host_batch(query_lens, seq_lens, [[0, 1, 2, 3]] * 2)
    assert not any(layers(f, batch=batch, **first_prompts())[0] for _ in range(3))


def strided(x):
    return x.new_empty(*x.shape[:-1], 2 * x.shape[-1])[..., : x.shape[-1]]


def calls_that_differ():
    """A call, and for each field of `Decode` and of `Paged`, changes to it that reach the field."""
    q, cache = layer(dtype=torch.float8_e4m3fn, scale=0.5)
    q, batch = q.split([256, 64], -1), decodes()

    def with_cache(**fields):
        return {"cache": replace(cache, **fields)}

    other_widths = with_cache(latent_dim=288, rope_dim=32) | {"q": torch.cat(q, -1)}
    fewer_heads = {"q": [part[:, :2] for part in q]}
    return {"q": q, "cache": cache, "batch": batch, "score_mod": fm.alibi(8)}, {
        "q_latent": [{"q": (q[0].clone(), q[1])}, {"q": (strided(q[0]), q[1])}],
        "q_rope": [{"q": (q[0], strided(q[1]))}],
        "requests": [{"causal": False}, fewer_heads, {"batch": batch.from_head(4)}],
        "table": [with_cache(pages=cache.pages[:3])],
        "scale": [{"scale": 0.2}],
        "rows": [fewer_heads],
        "dtype": [{"dtype": torch.float32}],
        "mods": [{"score_mod": None}, {"score_mod": fm.soft_cap(5)}],
        "cache.pages": [
            with_cache(pages=cache.pages.clone()),
            with_cache(pages=strided(cache.pages)),
        ],
        "cache.latent": [other_widths],
        "cache.rope": [other_widths],
        "cache.format": [with_cache(pages=cache.pages.view(torch.float8_e4m3fnuz))],
        "cache.scale": [with_cache(scale=0.25), with_cache(scale=torch.ones(1))],
    }


def test_each_field_of_decode_is_in_a_replays_key_or_among_its_inputs(driver):
    base, changes = calls_that_differ()
    # `empty` is the replay's own allocator.
    fields = {*Decode._fields, *(f"cache.{name}" for name in Paged._fields)} - {"cache", "empty"}
    fields.remove("cache.packing")  # it excludes a scale, and so has the next test
    fields.remove("keys")  # it follows from the batch and the table
    fields -= {"float8_products", "invariant"}  # they are the interpreter's, which is in the key
    assert set(changes) == fields, "put the new field in replays.decode, and a change to it here"
    ops, full = driver.ops("triton"), driver.ops("triton", gpu=None)
    driver.call(ops, **base)
    for field, change in ((name, each) for name in changes for each in changes[name]):
        replayed, before = driver.call(ops, **base)
        expected = driver.call(full, **base | change)[1]
        assert replayed and driver.call(ops, **base | change)[1] == expected != before, field


@pytest.mark.parametrize("promise", [{"products": "float8"}, {"invariant": True}], ids=str)
def test_each_promise_has_a_replay_of_its_own(driver, promise):
    ops, arguments = driver.ops(), (*layer(dtype=torch.float8_e4m3fn), decodes())
    plain, kept = (
        [driver.call(ops.keeping(backends.Promises(**options)), *arguments) for _ in range(2)]
        for options in ({}, promise)
    )
    assert [replayed for replayed, _ in plain + kept] == [False, True] * 2
    assert kept[0][1] == kept[1][1] != plain[1][1]


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("shard", [fm.Shard(), fm.Shard(1, 2)])
def test_a_replay_follows_each_layers_selection_and_packing(driver, backend, shard):
    ops, full, alive = driver.ops(backend), driver.ops(backend, gpu=None), []
    batch, q = replace(decodes(), shard=shard), torch.empty(2, 32, 576, dtype=torch.bfloat16)

    def launches(ops, cache, chosen):
        """Each launch's kernel and grid, and how often it is given the list's address."""
        replayed, (made, *_) = driver.call(ops, q, cache, chosen)
        address = None if chosen.selected is None else chosen.selected.data_ptr()
        return replayed, [x[:5] for x in made], address and tree_leaves(made).count(address)

    for spec, k in itertools.product(
        [fm.BlockScaled(), fm.BlockScaled(scales="page")], [None, 300, 400]
    ):
        for i in range(3):
            pages = torch.empty(4, 16, 656, dtype=torch.uint8)
            cache = fm.Cache(pages, latent_dim=512, rope_dim=64, format=spec)
            alive.append(fm.select(batch, torch.zeros(2, k, dtype=torch.int32)) if k else batch)
            replayed, *found = launches(ops, cache, alive[-1])
            assert replayed == (i > 0) and found[1] == (k and 1)
            assert found == [*launches(full, cache, alive[-1])[1:]]


@pytest.mark.parametrize(
    "why", ["copied q", "copied lengths", "moved lengths", "misaligned", "hook", "other device"]
)
def test_a_call_that_may_differ_is_not_replayed(driver, monkeypatch, why):
    ops, (q, cache) = driver.ops(), layer()
    batch = decodes(step=2 if why == "copied lengths" else 1)
    if why == "copied q":
        q = q.mT.contiguous().mT
    warm = [driver.call(ops, q, cache, batch)[0] for _ in range(3)]
    assert warm == [False] + [not why.startswith("copied")] * 2
    if why == "moved lengths":
        batch._lengths.seq_lens.set_(torch.ones(2, dtype=torch.int32))
    elif why == "misaligned":
        q = q.new_empty(q.numel() + 1)[1:].view(q.shape)
    elif why == "hook":
        monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    elif why == "other device":
        driver.device = 1
    driver.call(ops, q, cache, batch)
    assert driver.built == 2


@pytest.mark.parametrize("work", ["none", "write", "derive", "allocate", "alias"])
def test_a_wrapper_that_does_more_than_launch_has_no_replay(driver, work):
    x = torch.zeros(4, 16, 128)
    kernel = SimpleNamespace(fn=lambda value: None, arg_names=["value"])

    def wrapper(start, empty):
        out = (torch.empty if work == "allocate" else empty)(4, dtype=x.dtype, device=x.device)
        if work == "write":
            out.zero_()
        number = replay.ANY_NUMBER * 2 if work == "derive" else replay.ANY_NUMBER
        start(Launch(kernel, (1, 1), {"value": (x, out, number)}, {}))
        return [out]

    with torch.inference_mode():
        found = replay.prepare(wrapper, (x, replay.ANY_NUMBER), [x] * (work == "alias"), 0)
    assert (found is not None) == (work == "none")


def test_a_replay_keeps_no_tensor_of_a_call_and_no_batch(driver):
    ops, batch = driver.ops(), decodes()
    gc.disable()
    try:
        for dtype, scale in [(torch.bfloat16, None)] * 3 + [(torch.float8_e4m3fn, 1)] * 3:
            q, cache = layer(dtype=dtype, scale=scale and torch.ones(1))
            state = fm.attention(0.1).evaluate(ops, checked_call(q, cache, batch, None))
            tensors = [x for x in (q, cache.pages, cache.scale, *state) if x is not None]
            alive = [weakref.ref(x.untyped_storage()) for x in tensors]
            del q, cache, state, tensors
            assert not any(ref() is not None for ref in alive)
        table = weakref.ref(batch.block_table)
        del batch
        assert table() is None
    finally:
        gc.enable()


def test_a_batch_that_has_passed_mla_s_checks_is_checked_again_for_other_arguments():
    batch, weights = fm.host_batch([1], [1], [[0]]), fm.Weights(*torch.zeros(2, 1, 16, 32))
    q, cache = torch.zeros(1, 1, 32), fm.Cache(torch.zeros(1, 16, 48), latent_dim=32, rope_dim=16)
    wider = fm.Cache(torch.zeros(1, 32, 48), latent_dim=32, rope_dim=16)
    mla = fm.mla(0.1, max_keys=16, backend="triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("needs Triton's interpreter")
    mla(q, cache, batch, weights)
    for f, other in ((mla, wider), (fm.mla(0.1, max_keys=8, backend="triton"), cache)):
        with pytest.raises(ValueError, match="max_keys"):
            f(q, other, batch, weights)


@pytest.mark.parametrize("with_mods", [False, True])
def test_a_training_step_is_replayed_on_other_tensors(driver, monkeypatch, with_mods):
    def step(ops, tensors, scale=0.1):
        """Whether it was replayed, and its launches, with whatever the step allocated unnamed."""
        monkeypatch.setattr(backends, "_for_device", lambda *_: ops)
        driver.launched, driver.built = [], 0
        d_out, *qkv = tensors
        starts, options = torch.tensor([0, 3, 8]), {"max_query_len": 8, "causal": True}
        if with_mods:
            options["mask_mod"] = lambda request, head, q, k: starts[q % 3] == starts[k % 3]
        out, _ = fm.varlen_attention(*qkv, starts, starts, scale=scale, **options)
        torch.autograd.grad(out, qkv, d_out)
        spans = [range(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

        def named(value):
            if isinstance(value, tuple):
                return tuple(map(named, value))
            address = type(value) is int and value > 2**20
            return "other" if address and not any(value in span for span in spans) else value

        return not driver.built, named(tuple(driver.launched))

    def tensors():
        shapes = [(8, 2, width) for width in (128, 192, 192, 128)]
        return [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]

    ops, first, other = driver.ops(), tensors(), tensors()
    assert [step(ops, first)[0] for _ in range(2)] == [False, True]
    assert step(ops, other) == (True, step(driver.ops(gpu=None), other)[1])
    assert not step(ops, other, scale=0.2)[0]
