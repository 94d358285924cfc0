"""A decode step of one DeepSeek-V2-Lite layer: in a CUDA graph, and on the host without one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import funcmla as fm
from benchmarks import command
from benchmarks.host import BURST, ROUNDS, timed
from benchmarks.inputs import ints, normal, paged
from benchmarks.results import is_wrong, relative_error
from funcmla.doctor.timing import race

REQUESTS, KEYS, PAGE_SIZE = {"L1": 1, "L2": 32}, 2048, 64
YARN = fm.Yarn(40, 4096)
CONFIG = fm.LayerConfig(
    hidden_dim=2048,
    heads=16,
    latent_dim=512,
    nope_dim=128,
    value_dim=128,
    rope=fm.Rope(64, stretch=YARN),
    scale=192**-0.5 * YARN.mscale(0.707) ** 2,
)


class Timing(NamedTuple):
    """Times are in microseconds. `attention` is without the two projections that absorb `kv_b`."""

    in_graph: float
    attention: float
    host: float
    error: float


def kernels_of(call: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and the microseconds of all that one call runs on the GPU, copies included."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    on_gpu = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return [(event.name, event.time_range.elapsed_us()) for event in on_gpu]


def error_of(
    params: fm.LayerParams, hidden: torch.Tensor, cache: fm.Cache, batch: fm.Batch
) -> float:
    """The greater of the output's error and the new rows', which weigh little in the output."""
    state, slots = params.to_state_dict(), fm.slots(batch, PAGE_SIZE)
    wide = fm.LayerParams.from_state_dict(CONFIG, state, dtype=torch.float64)
    cache.pages.flatten(0, 1)[slots] = 0
    exact, stored = fm.mla_layer(
        wide, hidden.double(), replace(cache, pages=cache.pages.double()), batch
    )
    out, _ = fm.mla_layer(params, hidden, cache, batch, donate=True)
    rows, exact_rows = (x.pages.flatten(0, 1)[slots] for x in (cache, stored))
    # Unlike Python's, this maximum keeps a NaN.
    return torch.tensor([relative_error(out, exact), relative_error(rows, exact_rows)]).max().item()


def measure(requests: int, kind: str) -> tuple[Timing, Callable[[], object]]:
    """Also returns the step itself."""
    params = fm.LayerParams.random(CONFIG, dtype=torch.bfloat16, device="cuda")
    hidden, lengths = normal(requests, CONFIG.hidden_dim), [KEYS] * requests
    pages, table = paged(lengths, PAGE_SIZE)
    cache = fm.Cache(pages, latent_dim=CONFIG.latent_dim, rope_dim=CONFIG.rope_dim)
    batch = fm.host_batch([1] * requests, lengths, table)
    if kind == "device_batch":
        starts = ints([*range(requests + 1)])
        batch = fm.device_batch(starts, ints(lengths), table, tokens=requests, max_query_len=1)
    layer = partial(fm.mla_layer, params, hidden, cache, batch, donate=True)
    q = normal(requests, CONFIG.heads, pages.shape[2])
    times = race({"layer": layer, "attention": partial(fm.mla(CONFIG.scale), q, cache, batch)})
    host = median(timed(layer, BURST)[0] for _ in range(ROUNDS))
    return Timing(*times.values(), host, error_of(params, hidden, cache, batch)), layer


def main() -> None:
    options = command.new_parser("benchmarks.layer", __doc__).parse_args()
    machine, report, wrong = command.start(), {}, []
    rows = [(row, kind) for row in REQUESTS for kind in ("device_batch", "host_batch")]
    # The profiler comes last, as launches may stay slower once it has been attached.
    measured = [measure(REQUESTS[row], kind) for row, kind in rows]
    columns = "In a CUDA graph µs", "Attention alone µs", "Kernels", "Host µs, no graph", "Error"
    command.print_header("Row", "Batch", *columns)
    for (row, kind), (found, layer) in zip(rows, measured, strict=True):
        name, kernels = f"{row}, {kind}", kernels_of(layer)
        report[name] = found._asdict() | {"kernels": kernels}
        wrong += [name] * is_wrong([found.error])
        on_gpu = f"{found.in_graph:,.1f}", f"{found.attention:,.1f}", len(kernels)
        batch = f"{REQUESTS[row]} × {KEYS:,}, `{kind}`"
        command.print_row(row, batch, *on_gpu, f"{found.host:,.0f}", f"{found.error:.1e}")
    command.save(options.json, {"machine": machine, "rows": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
