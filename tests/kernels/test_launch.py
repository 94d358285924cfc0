"""What a warm call keeps must never be stale, shared by unlike calls, or hold a tensor alive."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import funcmla as fm
from funcmla.core import lengths

triton = pytest.importorskip("triton")

from funcmla.compiler import kernel_arguments  # noqa: E402
from funcmla.kernels.arguments import Scale, view  # noqa: E402
from funcmla.kernels.hopper.descriptors import describable, describe  # noqa: E402
from funcmla.kernels.runtime import direct_launch  # noqa: E402
from funcmla.kernels.runtime.launch import Launch  # noqa: E402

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
