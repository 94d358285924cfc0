"""A decode step of a transformers model with DeepSeek-V2-Lite's attention, stock and patched."""

import argparse
import inspect
import sys
import time
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import command
from benchmarks.results import is_wrong, relative_error

try:
    from funcmla.interop.transformers import patch
except ImportError as error:
    sys.exit(str(error))

import transformers

ATTENTION = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# The first step pages the cache and compiles the kernels.
WARM_UP = 3
# Rows of unit size would be attended almost evenly, and their mean is too small to move the logits.
ROW_SIZE = 4.0


class Decoded(NamedTuple):
    milliseconds: float
    host_milliseconds: float  # until the forward returns, with its work still queued
    peak_bytes: int | None  # weights and cache included; PyTorch counts them only on a GPU
    logits: Tensor


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = command.new_parser("benchmarks.model", __doc__)
    for name, default, meaning in (
        ("--layers", 6, "decoder layers"),
        ("--batch", 8, "requests"),
        ("--cached", 32768, "cached tokens in each request"),
        ("--mlp", 10944, "the width of each layer's dense MLP"),
        ("--vocabulary", 102400, "tokens"),
        ("--steps", 31, "timed steps"),
    ):
        parser.add_argument(name, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--beams", action="store_true", help="the requests share the cached tokens")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    return parser.parse_args()


def new_model(options: argparse.Namespace) -> Any:
    """Every MLP is dense, and about as wide as the experts that V2-Lite gives a token."""
    config = transformers.AutoConfig.for_model(
        "deepseek_v2",
        **ATTENTION,
        num_hidden_layers=options.layers,
        first_k_dense_replace=options.layers,
        intermediate_size=options.mlp,
        vocab_size=options.vocabulary,
        max_position_embeddings=options.cached + 1,
    )
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # The default embeddings are so small that the first layer's attention would decide the logits.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model.eval()


def filled_cache(model: Any, batch: int, cached: int) -> Any:
    """The same random rows at every call."""
    cache, config = transformers.DynamicCache(), model.config
    like = {"dtype": model.dtype, "device": model.device}
    generator = torch.Generator(model.device).manual_seed(0)
    for layer in range(config.num_hidden_layers):
        latent, rope = (
            torch.empty(batch, 1, cached, width, **like).normal_(0, ROW_SIZE, generator=generator)
            for width in (config.kv_lora_rank, config.qk_rope_head_dim)
        )
        cache.update(latent, rope, layer)
    return cache


@torch.no_grad()
def beams_cache(model: Any, ids: Tensor, cached: int) -> Any:
    """One request's cache, repeated once a patched model has paged it."""
    cache = filled_cache(model, 1, cached)
    model(ids[:1], **{_cache_argument(model): cache})
    cache.crop(-1)
    cache.batch_repeat_interleave(len(ids))
    return cache


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@torch.no_grad()
def decode(model: Any, ids: Tensor, cache: Any, steps: int) -> Decoded:
    """Medians of eager steps. As in `generate`, each has a mask and starts on an idle device."""
    on_gpu, cached = ids.is_cuda, cache.get_seq_length()
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    arguments = {
        _cache_argument(model): cache,
        "attention_mask": ids.new_ones(len(ids), cached + 1),
    }
    times = []
    for step in range(WARM_UP + steps):
        if on_gpu and step == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        wait()
        start = time.perf_counter()
        logits = model(ids, **arguments).logits
        returned = time.perf_counter()
        wait()
        times.append((time.perf_counter() - start, returned - start))
        # At one length throughout, stock never pays for cuDNN or the allocator to meet a new shape.
        cache.crop(-1)
    whole, host = (median(column) * 1e3 for column in zip(*times[WARM_UP:], strict=True))
    return Decoded(whole, host, torch.cuda.max_memory_allocated() if on_gpu else None, logits.cpu())


def main() -> None:
    options = parse()
    machine = command.start() if options.device == "cuda" else f"CPU, PyTorch {torch.__version__}"
    torch.manual_seed(0)
    model = new_model(options)
    ids = torch.randint(options.vocabulary, (options.batch, 1), device=options.device)
    sizes = {name: getattr(options, name) for name in ("layers", "batch", "cached")}
    print(
        f"transformers {transformers.__version__} ({model.config._attn_implementation}), bfloat16: "
        f"{options.layers} layers, batch {options.batch}, {options.cached:,} cached tokens"
    )
    command.print_header("Model", "ms a step", "Of which the host's", "Peak GiB")
    results = {}
    ways = {
        "stock": lambda model: model,
        "patched": patch,
        "patched, cuda_graphs=False": partial(patch, cuda_graphs=False),
    }
    for name, prepare in ways.items():
        prepare(model)
        fill = (
            partial(beams_cache, model, ids)
            if options.beams
            else partial(filled_cache, model, options.batch)
        )
        results[name] = whole, host, peak, _ = decode(
            model, ids, fill(options.cached), options.steps
        )
        memory = "" if peak is None else f"{peak / 2**30:.2f}"
        command.print_row(name, f"{whole:.2f}", f"{host:.2f}", memory)
    stock, patched, _ = results.values()
    ratio = stock.milliseconds / patched.milliseconds
    error = relative_error(patched.logits, stock.logits.double())
    print(f"\nStock ÷ patched: {ratio:.2f}. Relative error of the logits: {error:.1e}")
    figures = {
        name: {field: value for field, value in found._asdict().items() if field != "logits"}
        for name, found in results.items()
    }
    command.save(options.json, {"machine": machine, **sizes, **figures, "error": error})
    command.exit_if_wrong(["the patched model's logits"] * is_wrong([error]))


if __name__ == "__main__":
    main()
