"""What a warm call keeps must never be stale, shared by unlike calls, or hold a tensor alive."""

import gc
import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import funcmla as fm
from funcmla.core import lengths
from funcmla.core.call import checked_call

triton = pytest.importorskip("triton")

from funcmla.compiler import kernel_arguments  # noqa: E402
from funcmla.compiler.kernel_primitives import KernelPrimitives  # noqa: E402
from funcmla.kernels.arguments import Paged, Scale, view  # noqa: E402
from funcmla.kernels.decode_call import Decode  # noqa: E402
from funcmla.kernels.hopper.descriptors import describable, describe  # noqa: E402
from funcmla.kernels.runtime import direct_launch, replay  # noqa: E402
from funcmla.kernels.runtime.launch import Launch  # noqa: E402
from funcmla.kernels.targets import TARGETS  # noqa: E402

pytestmark = pytest.mark.kernels


def pages(count=4, width=128, dtype=torch.bfloat16):
    return torch.zeros(count, 16, width, dtype=dtype)


def launch(value, size=1):
    kernel = SimpleNamespace(fn=_kernel, arg_names=["value", "SIZE"])
    return Launch(kernel, (1, 1), {"value": value, "SIZE": size}, {})


def _kernel(value, SIZE):
    pass


def test_launches_share_a_variant_exactly_when_they_compile_alike():
    x = pages()
    alike = [
        [None],
        [0, 1, 16, 2**31 - 1],
        [2**31, 2**40],
        [0.5, 1.0],
        [x, x[..., 1:]],
        [x.float(), torch.nn.Parameter(x.float())],
        [view(x), view(pages(9, 256))],
        [view(x[..., 1:])],
        [view(x[..., ::2])],
        [view(pages(width=24))],
        [view(x.half())],
        [Scale(1.0, None), Scale(2.0, None)],
        [Scale(1.0, x)],
        [((1,), 1)],
        [((1, 1),)],
        [(1, (1,))],
        [describe(x, 1, 16, 64), describe(pages(9, 256), 0, 16, 64, first=64)],
        [describe(x, 1, 16, 128)],
        [describe(x.view(torch.uint8), 1, 16, 128)],
    ]
    variants = [{launch(value).variant for value in values} for values in alike]
    assert [len(found) for found in variants] == [1] * len(alike)
    assert len(set.union(*variants)) == len(alike)
    assert launch(x, size=1).variant != launch(x, size=2).variant
    for values, found in zip(alike, variants, strict=True):
        assert {launch(values[0]).without_tensors()._replace(options={}).variant} == found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16, torch.uint8])
def test_a_range_of_columns_is_described_as_its_view_would_be(dtype):
    def fields(descriptor):
        return vars(descriptor) | {"base": (descriptor.base.data_ptr(), descriptor.base.dtype)}

    x = pages(width=512, dtype=dtype)
    for first, width in [(0, None), (0, 128), (128, None), (128, 256)]:
        sliced = x[..., first:][..., :width]
        found = describe(x, 1, 16, 128, first, width)
        assert fields(found) == fields(describe(sliced, 1, 16, 128))
        assert (found.base.data_ptr(), found.shape[-1]) == (sliced.data_ptr(), sliced.shape[2])
    assert describe(x, 1, 16, 128, 512) is None
    assert describable(x) and not describable(x[..., 1:])
    assert describable(pages(width=136, dtype=dtype)) == (dtype.itemsize == 2)
    with pytest.raises(AssertionError, match="aligned"):
        describe(x, 1, 16, 128, 1, 128)


def test_an_encoding_serves_only_the_same_address_shape_and_strides():
    def fields(descriptor):
        return [descriptor.base.data_ptr(), *descriptor.shape, *descriptor.strides]

    x, encoded = pages(width=256), []
    encoder = direct_launch.Encoder(lambda descriptor: encoded.append(1) or fields(descriptor))
    tensors = [x, x[1:], x[:2], x[..., :128], x[:, ::2], x.view(8, 8, 256), x.clone()]
    for tensor in tensors * 2:
        descriptor = describe(tensor, 1, 16, 64)
        assert encoder(descriptor) == fields(descriptor)
    assert len(encoded) == len(tensors)


def test_a_descriptor_holds_its_tensor_but_the_bounded_caches_do_not(monkeypatch):
    monkeypatch.setattr(direct_launch, "MAX_ENCODED", 3)
    encoder = direct_launch.Encoder(lambda descriptor: [descriptor.base.data_ptr()])
    for count in range(1, 9):
        x = pages(count)
        descriptor, alive = describe(x, 1, 16, 64), weakref.ref(x)
        assert encoder(descriptor) and launch(descriptor).variant and len(encoder.known) <= 3
        del x
        assert alive() is not None
        del descriptor
        assert alive() is None


@pytest.mark.parametrize("way", ["short", "hooked", "unknown release"])
def test_the_public_launch_serves_profilers_and_unknown_releases(monkeypatch, way):
    calls = []

    class Compiled:
        function, packed_metadata, metadata = "function", "metadata", None

        def __getitem__(self, grid):
            return lambda *values: calls.append((grid, values))

        def run(self, *values):
            calls.append(values)

    driver = SimpleNamespace(get_current_stream=lambda device: f"stream of {device}")
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(direct_launch, "KNOWN_RELEASE", way != "unknown release")
    kernel = direct_launch.Loaded(Compiled(), [3])
    if way == "hooked":
        monkeypatch.setattr(triton.knobs.runtime.launch_exit_hook, "calls", [print])
    kernel.start(4, 2, 1, [7])
    short = (4, 2, 1, "stream of 1", "function", "metadata", None, None, None, 7)
    assert calls == [short if way == "short" else ((4, 2, 1), (7,))]


@pytest.mark.parametrize("step", [1, 2])
def test_a_device_batch_s_records_follow_its_values_and_the_cache(step):
    starts, seq_lens, table = (
        torch.zeros(*shape, dtype=torch.int32)[..., ::step]
        for shape in ([3 * step], [2 * step], [2, 2 * step])
    )
    batch = fm.device_batch(starts, seq_lens, table, tokens=2, max_query_len=1)
    for n in (1, 2, 3):
        for tensor in (starts, seq_lens, table):
            tensor.fill_(n)
        cache = fm.Cache(pages(n), latent_dim=64, rope_dim=64)
        for heads, causal in ((1, True), (1, False), (2, True)):
            requests, found = (
                kernel_arguments.requests(batch, heads, causal),
                kernel_arguments.table(cache, batch),
            )
            assert (requests.heads, requests.causal, found.pages) == (heads, causal, n)
            assert all((x == n).all() for x in (*requests[:2], found.entries))
        assert (
            kernel_arguments.table(
                fm.Cache(pages(4), latent_dim=64, rope_dim=64), batch
            ).entries.min()
            == n
        )


@pytest.mark.parametrize(
    ("query_lens", "uploads"), [([1, 1, 1], 1), ([40, 40, 40], 1), ([1, 40, 1], 3)]
)
def test_a_step_uploads_little_and_is_freed_without_the_collector(monkeypatch, query_lens, uploads):
    sent, upload = [], lengths.upload
    for module in ("core.lengths", "transforms.route"):
        monkeypatch.setattr(f"funcmla.{module}.upload", lambda *x: sent.append(1) or upload(*x))
    cache = fm.Cache(pages(9, 40, torch.float32), latent_dim=32, rope_dim=8)
    weights = fm.Weights(torch.zeros(1, 8, 32), torch.zeros(1, 8, 32))
    table = torch.arange(9, dtype=torch.int32).view(3, 3)
    batch, alive = fm.host_batch(query_lens, [40] * 3, table), weakref.ref(table)
    for _ in range(2):
        fm.mla(0.1, max_keys=16)(torch.zeros(sum(query_lens), 1, 16), cache, batch, weights)
    assert len(sent) == uploads
    gc.disable()
    try:
        del batch, table
        assert alive() is None
    finally:
        gc.enable()


def test_compiled_code_can_build_and_read_a_host_batch():
    cache = fm.Cache(torch.randn(4, 4, 8), latent_dim=8, rope_dim=0)

    def step(length):
        batch = fm.host_batch([1, 3], [length, 5], [[0, 1], [2, 3]])
        return batch.query_start, batch.positions, fm.slots(batch, 4), *fm.gather(cache, batch)

    for length in (3, 7):
        torch.testing.assert_close(torch.compile(step, backend="eager")(length), step(length))


class Driver:
    """Stands for a GPU: notes what each launch hands over, with tensors as their addresses."""

    def __init__(self):
        self.launched, self.built, self.stream, self.device = [], 0, 1, 0

    def load(self, launch, device):
        kernel = object.__new__(direct_launch.Loaded)
        metadata = SimpleNamespace(target=SimpleNamespace(backend="cuda"))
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
        self.built += 1
        kernel, names = self.load(launch, 0), launch.kernel.arg_names
        if not direct_launch.is_hooked():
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
        space = self.launched[-1][9][-1][0]
        names = {out.data_ptr(): "out", lse.data_ptr(): "lse", space: "space"}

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
    ("backend", "target"), [("hopper", "sm_90"), ("triton", "sm_90"), ("triton", "sm_80")]
)
@pytest.mark.parametrize("kind", ["tiles", "rows", "number", "tensor"])
def test_a_replay_launches_what_the_full_path_would(driver, backend, target, kind):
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
    assert set(changes) == fields, "put the new field in replays.decode, and a change to it here"
    ops, full = driver.ops("triton"), driver.ops("triton", gpu=None)
    driver.call(ops, **base)
    for field, change in ((name, each) for name in changes for each in changes[name]):
        replayed, before = driver.call(ops, **base)
        expected = driver.call(full, **base | change)[1]
        assert replayed and driver.call(ops, **base | change)[1] == expected != before, field


@pytest.mark.parametrize(
    "why", ["copied q", "copied lengths", "moved lengths", "misaligned", "hook", "other device"]
)
def test_a_call_that_may_differ_is_not_replayed(driver, monkeypatch, why):
    ops, (q, cache) = driver.ops(), layer()
    batch = decodes(step=2 if why == "copied lengths" else 1)
    if why == "copied q":
        q = q.transpose(0, 1).contiguous().transpose(0, 1)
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
    x = pages()

    def wrapper(start, empty):
        out = (torch.empty if work == "allocate" else empty)(4, dtype=x.dtype, device=x.device)
        if work == "write":
            out.zero_()
        start(launch((x, out, replay.ANY_NUMBER * 2 if work == "derive" else replay.ANY_NUMBER)))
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
