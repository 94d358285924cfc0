"""Prefill and decode of a transformers model with DeepSeek-V3.2's attention, stock and patched."""

import argparse
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import command
from benchmarks.model import decode, patch, positive, transformers
from benchmarks.results import is_wrong, relative_error

ATTENTION = {
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}


class Timed(NamedTuple):
    prefill_seconds: float
    prefill_peak_bytes: int | None  # weights and cache included; counted only on a GPU
    decode_milliseconds: float
    decode_peak_bytes: int | None


def parse() -> argparse.Namespace:
    parser = command.new_parser("benchmarks.sparse_model", __doc__)
    for name, default, meaning in (
        ("--layers", 3, "decoder layers"),
        ("--tokens", 32768, "tokens in the prompt"),
        ("--chunk", 1024, "tokens in a step of a chunked prefill"),
        ("--mlp", 18432, "the width of each layer's dense MLP"),
        ("--vocabulary", 129280, "tokens"),
        ("--steps", 31, "timed decode steps"),
    ):
        parser.add_argument(name, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    return parser.parse_args()


def new_model(options: argparse.Namespace) -> Any:
    """Every MLP is dense, and as wide as the experts that V3.2 gives a token."""
    config = transformers.AutoConfig.for_model(
        "deepseek_v32",
        **ATTENTION,
        num_hidden_layers=options.layers,
        first_k_dense_replace=options.layers,
        intermediate_size=options.mlp,
        vocab_size=options.vocabulary,
    )
    with torch.device(options.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def prefill(model: Any, ids: Tensor, chunk: int) -> Any:
    """Returns the filled cache."""
    cache = transformers.DynamicCache(config=model.config)
    for piece in ids.split(chunk, 1):
        model(piece, cache=cache, logits_to_keep=1)
    return cache


def warm_up(model: Any, ids: Tensor, chunk: int) -> Tensor:
    """Returns the first attention's output for the last tokens.

    Its input is the same in every model, and with random weights the logits would hide its errors.
    """
    seen = {}
    hook = model.model.layers[0].self_attn.register_forward_hook(
        lambda module, arguments, result: seen.update(out=result[0][:, -256:].clone())
    )
    prefill(model, ids, chunk)
    hook.remove()
    return seen["out"].cpu()


def measure(model: Any, ids: Tensor, chunk: int, steps: int) -> tuple[Timed, Tensor]:
    """Returns the figures, and the logits of the decode step."""
    on_gpu = ids.is_cuda
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    wait()
    start = time.perf_counter()
    cache = prefill(model, ids, chunk)
    wait()
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    step = decode(model, ids[:, :1], cache, steps)
    return Timed(seconds, peak, step.milliseconds, step.peak_bytes), step.logits


def gibibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**30:.2f}"


def main() -> None:
    options = parse()
    machine = command.start() if options.device == "cuda" else f"CPU, PyTorch {torch.__version__}"
    torch.manual_seed(0)
    model = new_model(options)
    # Patched first, so that a release of transformers that is too old is refused at once.
    stock_attention = model.config._attn_implementation
    patch(model)
    ids = torch.randint(options.vocabulary, (1, options.tokens), device=options.device)
    print(
        f"transformers {transformers.__version__} ({stock_attention}), bfloat16: "
        f"{options.layers} layers, {options.tokens:,} tokens, in chunks of {options.chunk:,}"
    )
    command.print_header("Model", "Prefill s", "Peak GiB", "Decode ms", "Peak GiB")
    # Stock scores every token, index head and key at once, so it cannot take the prompt whole.
    ways = {
        "patched, in one step": options.tokens,
        "patched": options.chunk,
        "stock": options.chunk,
    }
    times, attended, logits = {}, {}, {}
    for name, chunk in ways.items():
        if name == "stock":
            model.set_attn_implementation(stock_attention)
        attended[name] = warm_up(model, ids, chunk)
        times[name], logits[name] = measure(model, ids, chunk, options.steps)
        seconds, prefill_peak, milliseconds, decode_peak = times[name]
        cells = f"{seconds:.3f}", gibibytes(prefill_peak), f"{milliseconds:.2f}"
        command.print_row(name, *cells, gibibytes(decode_peak))
    stock, patched = times["stock"], times["patched"]
    errors = {
        name: relative_error(found["patched"], found["stock"].double())
        for name, found in (("attention", attended), ("logits", logits))
    }
    print(
        f"\nStock ÷ patched: {stock.prefill_seconds / patched.prefill_seconds:.2f} in prefill, "
        f"{stock.decode_milliseconds / patched.decode_milliseconds:.2f} in decode. Relative error: "
        f"{errors['attention']:.1e} in the first attention, {errors['logits']:.1e} in the logits"
    )
    sizes = {name: getattr(options, name) for name in ("layers", "tokens", "chunk")}
    figures = {name: found._asdict() for name, found in times.items()}
    command.save(options.json, {"machine": machine, **sizes, **figures, "errors": errors})
    # Later layers' inputs differ by rounding, so their indexers choose other keys near the cut.
    command.exit_if_wrong(["the patched model's attention"] * is_wrong([errors["attention"]]))


if __name__ == "__main__":
    main()
