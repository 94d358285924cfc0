"""A LoRA training step of a model with DeepSeek-V2-Lite's attention, stock and patched."""

import argparse
import sys
import time
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import command
from benchmarks.model import new_model, patch, positive, transformers
from benchmarks.results import relative_error

try:
    import peft
except ImportError as error:
    sys.exit(f"This benchmark needs peft ({error}): pip install '.[test]'")

# Of a row, where the packed documents end.
ENDS = (0.0625, 0.25, 0.375, 0.875, 1.0)
# Both models round to bfloat16 at every step of several layers, and each in its own order.
MOST_ERROR = 0.1


class Timed(NamedTuple):
    milliseconds: float
    peak_bytes: int | None  # above the weights; PyTorch counts them only on a GPU


def parse() -> argparse.Namespace:
    parser = command.new_parser("benchmarks.finetune", __doc__)
    for name, default, meaning in (
        ("--layers", 3, "decoder layers"),
        ("--tokens", 16384, "tokens in a batch"),
        ("--short", 512, "tokens in a short row"),
        ("--long", 8192, "tokens in a long row"),
        ("--mlp", 10944, "the width of each layer's dense MLP"),
        ("--vocabulary", 1024, "tokens; few, or the logits would hide attention's memory"),
        ("--steps", 3, "timed steps"),
    ):
        parser.add_argument(name, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    return parser.parse_args()


def batches(options: argparse.Namespace, length: int) -> dict[str, dict[str, Tensor]]:
    rows, device = max(options.tokens // length, 1), options.device
    ids = torch.randint(options.vocabulary, (rows, length), device=device)
    column = torch.arange(length, device=device)
    mask = column < torch.linspace(length // 2, length, rows, device=device)[:, None]
    starts = torch.tensor([0, *(int(end * length) for end in ENDS)], device=device)
    positions = column - starts[torch.searchsorted(starts, column, right=True) - 1]
    labels = ids.where(positions > 0, -100)
    return {
        "plain": {"input_ids": ids, "labels": ids},
        "padded": {"input_ids": ids, "labels": ids.where(mask, -100), "attention_mask": mask},
        "packed": {"input_ids": ids, "labels": labels, "position_ids": positions.repeat(rows, 1)},
    }


def measure(model: Any, batch: dict[str, Tensor], steps: int) -> tuple[Timed, Tensor]:
    """Returns the figures of a forward and a backward pass, and `kv_b_proj`'s gradients."""
    on_gpu, times = batch["input_ids"].is_cuda, []
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    for _ in range(1 + steps):  # The first compiles the kernels.
        model.zero_grad()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if on_gpu else 0
        wait()
        start = time.perf_counter()
        model(**batch, use_cache=False).loss.backward()
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    peak = torch.cuda.max_memory_allocated() - before if on_gpu else None
    found = [x.grad.flatten() for name, x in model.named_parameters() if "kv_b_proj.lora" in name]
    return Timed(median(times[1:]), peak), torch.cat(found).cpu()


def memory_cells(stock: int | None, patched: int | None) -> list[str]:
    if stock is None or patched is None:
        return [""] * 3
    return [f"{x:.2f}" for x in (stock / 2**30, patched / 2**30, patched / stock)]


def main() -> None:
    options = parse()
    machine = command.start() if options.device == "cuda" else f"CPU, PyTorch {torch.__version__}"
    torch.manual_seed(0)
    model = new_model(argparse.Namespace(**vars(options), cached=options.long))
    stock_attention = model.config._attn_implementation
    if options.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # Not "all-linear", which peft may rewrite for this model type's experts.
    lora = peft.LoraConfig(r=16, target_modules=r".*_proj(_with_mqa)?")
    model = peft.get_peft_model(model, lora).train()
    print(
        f"transformers {transformers.__version__} ({stock_attention}), peft {peft.__version__}, "
        f"bfloat16: {options.layers} layers. Peaks leave out the weights."
    )
    timing, memory = ("Stock ms", "Patched ms", "Speed-up"), ("Stock GiB", "Patched GiB", "Ratio")
    command.print_header("Batch", *timing, *memory, "Gradients differ by")
    report, wrong = {}, []
    for length in (options.short, options.long):
        for kind, batch in batches(options, length).items():
            name = f"{kind}, {len(batch['input_ids'])} × {length}"
            patched, found = measure(patch(model), batch, options.steps)
            model.set_attn_implementation(stock_attention)
            stock, expected = measure(model, batch, options.steps)
            error = relative_error(found, expected.double())
            times = stock.milliseconds, patched.milliseconds
            cells = *(f"{x:.1f}" for x in times), f"{times[0] / times[1]:.2f}"
            peaks = memory_cells(stock.peak_bytes, patched.peak_bytes)
            command.print_row(name, *cells, *peaks, f"{error:.1e}")
            report[name] = {"stock": stock._asdict(), "patched": patched._asdict(), "error": error}
            wrong += [name] * (not error < MOST_ERROR)
    command.save(options.json, {"machine": machine, "layers": options.layers, "rows": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
