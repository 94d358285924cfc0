"""Forward and backward together, against cuDNN and FlexAttention, with their peak memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention

import funcmla as fm
from benchmarks import command
from benchmarks.inputs import ints
from benchmarks.peers import SCALE
from benchmarks.prefill_peers import Prefill, in_pytorch
from benchmarks.results import is_wrong, relative_error

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
HEADS, CAP, GIB = 16, 30.0, 2**30
# name: (tokens, the mean length of a document or None for plain causal attention)
ROWS = {
    "B1": (4096, None),
    "B2": (16384, None),
    "B3": (65536, None),
    "B4": (16384, 1024),
    "B5": (32768, 8192),
}
NEW, CACHED = 8192, 131072  # of row B6


def ours(backend: str, tokens: int, mods: Mapping[str, Any]) -> Attend:
    starts, options = ints([0, tokens]), {"max_query_len": tokens, "scale": SCALE, "causal": True}
    attend: Any = partial(fm.varlen_attention, **options, **mods, backend=backend)
    return lambda q, k, v: attend(q, k, v, starts, starts).out


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return in_pytorch(SDPBackend.CUDNN_ATTENTION, Prefill(q, k, v, [len(q)], [len(k)], True))()


def documents_and_cap(tokens: int, mean: int) -> dict[str, Any]:
    document = (torch.rand(tokens, device="cuda") < 1 / mean).cumsum(0, dtype=torch.int32)
    return {
        "mask_mod": lambda request, head, q_pos, k_pos: document[q_pos] == document[k_pos],
        "score_mod": lambda s, request, head, q_pos, k_pos: CAP * torch.tanh(s / CAP),
    }


def flex(tokens: int, mods: Mapping[str, Any]) -> Attend:
    """Its block mask is built ahead, and is not timed."""
    causal = flex_attention.and_masks(mods["mask_mod"], lambda request, head, q, k: q >= k)
    blocks = flex_attention.create_block_mask(causal, None, None, tokens, tokens)
    compiled: Any = torch.compile(flex_attention.flex_attention, dynamic=False)

    def attend(*qkv: Tensor) -> Tensor:
        by_head = (x.transpose(0, 1)[None] for x in qkv)
        out: Tensor = compiled(*by_head, mods["score_mod"], blocks, SCALE)
        return out[0].transpose(0, 1)

    return attend


def gradients(attend: Callable[..., Tensor], d_out: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(attend(*leaves), leaves, d_out)


def peak_bytes(step: Callable[[], object]) -> int:
    """Returns the most that a step holds beyond its inputs, once it has been run before."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def milliseconds(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Returns the medians of eager steps, interleaved. Each starts on an idle card."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            step()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop))
    return {name: median(found) for name, found in times.items()}


def measure(tokens: int, document: int | None, backends: Sequence[str]) -> dict[str, Any]:
    """An error is the worst of the three gradients' in the first head, against float64."""
    mods = documents_and_cap(tokens, document) if document else {}
    entrants = {backend: ours(backend, tokens, mods) for backend in backends}
    entrants |= {"FlexAttention": flex(tokens, mods)} if mods else {"cuDNN": cudnn}
    shapes = [(tokens, HEADS, width) for width in (128, 192, 192, 128)]
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    exact = gradients(ours("torch", tokens, mods), *(x[:, :1].double() for x in tensors))
    steps = {name: partial(gradients, attend, *tensors) for name, attend in entrants.items()}
    errors = {
        name: max(relative_error(x[:, :1], y) for x, y in zip(step(), exact, strict=True))
        for name, step in steps.items()
    }
    peaks = {name: peak_bytes(step) for name, step in steps.items()}
    return {
        "times": milliseconds(steps, 7 if tokens > 2**15 else 21),
        "errors": errors,
        "peaks": peaks,
    }


def chunked(backend: str) -> dict[str, float]:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    length, mla = NEW + CACHED, fm.mla(SCALE, backend=backend)
    batch = fm.host_batch([NEW], [length], ints([range(length // 64)]))
    weights = [normal(HEADS, 128, 512) / 512**0.5 for _ in range(2)]
    inputs = normal(NEW, HEADS, 192), normal(length // 64, 64, 576), *weights

    def arguments(q: Tensor, pages: Tensor, uk: Tensor, uv: Tensor) -> tuple[Any, ...]:
        return q, fm.Cache(pages, latent_dim=512, rope_dim=64), batch, fm.Weights(uk, uv)

    def step() -> object:
        return gradients(lambda *x: mla(*arguments(*x)).out, normal(NEW, HEADS, 128), *inputs)

    lowered = mla.lower(*arguments(*(x.detach().requires_grad_() for x in inputs)))
    peaks = {"peak": peak_bytes(step), "predicted": lowered.workspace_bytes}
    return peaks | milliseconds({"time": step}, 3)


def main() -> None:
    parser = command.new_parser("benchmarks.training", __doc__)
    parser.add_argument("rows", nargs="*", help="such as B1; default: B1 to B6")
    parser.add_argument("--backend", action="append", choices=["auto", "triton", "hopper"])
    options, report = parser.parse_args(), {}
    if unknown := [row for row in options.rows if row not in (*ROWS, "B6")]:
        parser.error(f"no row {unknown[0]}; the rows are B1 to B6")
    machine, backends = command.start(), options.backend or ["auto"]
    command.print_header("Row", "Tokens", "Entrant", "ms", "Peer ÷ this", "GiB", "Error")
    for row, (tokens, document) in ROWS.items():
        if row in (options.rows or ROWS):
            torch.manual_seed(0)
            times, errors, peaks = (
                report.setdefault(row, measure(tokens, document, backends))
            ).values()
            for name, time in times.items():
                ratio, memory = [*times.values()][-1] / time, peaks[name] / GIB
                cells = f"{time:.2f}", f"{ratio:.2f}", f"{memory:.2f}", f"{errors[name]:.1e}"
                command.print_row(row, f"{tokens:,}", name, *cells)
    wrong = [row for row, x in report.items() if is_wrong(map(x["errors"].get, backends))]
    if "B6" in (options.rows or ["B6"]):
        found = report["B6"] = chunked(backends[0])
        print(
            f"\nB6, {NEW:,} new tokens on {CACHED:,}: {found['time']:.1f} ms, and a peak of "
            f"{found['peak'] / GIB:.3f} GiB where lower predicts {found['predicted'] / GIB:.3f}"
        )
    command.save(options.json, {"machine": machine, "rows": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
