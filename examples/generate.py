"""Generates text on funcmla: chunked prefill of a prompt, then greedy decode.

python examples/generate.py
python examples/generate.py --model deepseek-ai/DeepSeek-V2-Lite-Chat --prompt "Hello"
"""

import argparse
import inspect
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

try:
    from funcmla.interop.transformers import patch
except ImportError as error:
    sys.exit(f"error: {error}")

import transformers
from as_mla import SMOLLM2, llama_as_mla

PROMPT = (
    "A lighthouse keeper climbs the tower every evening to light the lamp, and writes the weather "
    "in a logbook before going to sleep. Ships that pass the rocks at night steer by the beam. "
    "In two or three sentences, explain why lighthouses were so important to sailors."
)
REWRITE_NOTE = (
    "This is a Llama model rewritten exactly as MLA. It shows correctness on trained weights, "
    "and says nothing about DeepSeek's accuracy."
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], exit_on_error=False)
    add = parser.add_argument
    add("--model", default=SMOLLM2, help="a dense MLA or Llama checkpoint: hub name or folder")
    add("--prompt", default=PROMPT, help="goes through the chat template, if there is one")
    add("--max-new-tokens", type=positive, default=64)
    add("--chunk", type=positive, default=32, help="prompt tokens per prefill step")
    add("--max-keys", type=positive, default=16384, help="keys expanded at a time")
    add("--page-size", type=positive, default=64)
    add("--backend", default="auto", choices=("auto", "torch", "triton", "hopper"))
    dtypes = ("float32", "bfloat16", "float16")
    add("--dtype", choices=dtypes, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(argv)


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {name}: {error}") from error


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    """The patched model on its device, and its tokenizer."""
    device = usable_device(args.device)
    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    options = {"page_size": args.page_size, "max_keys": args.max_keys, "backend": args.backend}
    try:
        config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load --model {args.model}: {error}") from error
    # Mistral 4 and the multimodal wrappers are listed only among the image-and-text models.
    text_only = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    models: Any = transformers.AutoModelForImageTextToText
    models = transformers.AutoModelForCausalLM if text_only else models
    rewrite = llama_as_mla if config.model_type == "llama" else lambda model: model
    # A model without weights finds any refusal before the checkpoint is downloaded.
    with torch.device("meta"):
        patch(rewrite(models.from_config(config, trust_remote_code=False)), **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    model = rewrite(models.from_pretrained(args.model, dtype=dtype, trust_remote_code=False))
    if config.model_type == "llama":
        print(REWRITE_NOTE)
    return patch(model.to(device), **options), tokenizer


def encode(tokenizer: Any, prompt: str) -> Int[Tensor, "1 tokens"]:
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template).input_ids
    if not ids:
        raise ValueError("the prompt has no tokens; check that the checkpoint has a tokenizer")
    return torch.tensor([ids])


@torch.inference_mode()
def generate(model: Any, ids: Int[Tensor, "1 tokens"], chunk: int, limit: int) -> list[int]:
    """At most `limit` greedy tokens. The model pages the cache in place."""
    cache = transformers.DynamicCache()
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]

    def next_token(new: Tensor) -> int:
        logits = model(new.to(model.device), logits_to_keep=1, **{name: cache}).logits
        return int(logits[0, -1].argmax())

    start = time.perf_counter()
    predictions = [next_token(piece) for piece in ids.split(chunk, 1)]  # type: ignore[no-untyped-call]
    tokens, prefilled = predictions[-1:], time.perf_counter()
    while len(tokens) < limit and tokens[-1] not in ends:
        tokens.append(next_token(torch.tensor([tokens[-1:]])))
    print(f"prefill: {ids.shape[1]} tokens in {len(predictions)} chunks, {prefilled - start:.2f} s")
    print(f"decode: {len(tokens) - 1} steps, {time.perf_counter() - prefilled:.2f} s")
    print(f"{model.dtype} on {model.device}, {cache}")
    return tokens


def main(argv: Sequence[str] | None = None) -> None:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        args = parse(argv)
        if not args.prompt.strip():
            raise ValueError("--prompt is empty; give it some text")
        model, tokenizer = load(args)
        tokens = generate(model, encode(tokenizer, args.prompt), args.chunk, args.max_new_tokens)
    except (argparse.ArgumentError, OSError, ValueError) as error:
        sys.exit(f"error: {str(error).strip().splitlines()[0]}")
    print(f"\n{tokenizer.decode(tokens, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
