"""Fine-tunes with LoRA on packed batches, patched and then stock, and compares their losses.

python examples/finetune.py
python examples/finetune.py --text notes.txt --steps 100 --tokens 4096
"""

import argparse
import copy
import random
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

try:
    import peft
    import transformers
except ImportError as error:
    sys.exit(f"error: {error}; in a clone, run pip install '.[transformers]' peft")

from as_mla import SMOLLM2
from generate import load, positive

Batch = dict[str, torch.Tensor]
SHORTEST = 8  # tokens; a shorter paragraph is a heading or a rule


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], exit_on_error=False)
    add = parser.add_argument
    add("--model", default=SMOLLM2, help="a dense MLA or Llama checkpoint: hub name or folder")
    add("--text", type=Path, help="paragraphs between blank lines; default: Python's reference")
    add("--steps", type=positive, default=10)
    add("--tokens", type=positive, default=192, help="the most tokens in a batch")
    add("--rank", type=positive, default=8, help="of each adapter")
    add("--learning-rate", type=float, default=1e-3)
    dtypes = ("float32", "bfloat16")
    add("--dtype", choices=dtypes, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(page_size=64, max_keys=16384, backend="auto")
    return parser.parse_args(argv)


def batches(text: str, tokenizer: Any, tokens: int) -> Iterator[Batch]:
    """Each is one row of shuffled paragraphs, whose `position_ids` restart at each paragraph."""
    paragraphs = sorted({" ".join(part.split()) for part in text.split("\n\n")})
    random.Random(0).shuffle(paragraphs)
    collate, row = transformers.DataCollatorWithFlattening(), list[list[int]]()
    for paragraph in paragraphs:
        if len(ids := tokenizer(paragraph).input_ids) < SHORTEST:
            continue
        if row and sum(map(len, row)) + len(ids) > tokens:
            yield collate([{"input_ids": document} for document in row])
            row = []
        row.append(ids[:tokens])
    if row:
        yield collate([{"input_ids": document} for document in row])


def loss_on(model: Any, batch: Batch) -> Any:
    # With a cache, transformers takes the whole row for one sequence.
    return model(**{name: x.to(model.device) for name, x in batch.items()}, use_cache=False).loss


def train(model: Any, data: list[Batch], held_out: Batch, rate: float) -> list[float]:
    """Returns the held-out loss, each step's loss, and the held-out loss again."""
    optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate)
    evaluate = torch.no_grad()(loss_on)
    losses = [evaluate(model.eval(), held_out).item()]
    for batch in data:
        (loss := loss_on(model.train(), batch)).backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return [*losses, evaluate(model.eval(), held_out).item()]


def compare(args: argparse.Namespace) -> None:
    if args.tokens < SHORTEST:
        raise ValueError(f"--tokens must be at least {SHORTEST}")
    text = args.text.read_text("utf-8") if args.text else "\n\n".join(topics.values())
    model, tokenizer = load(args)  # already patched
    found = list(islice(batches(text, tokenizer, args.tokens), args.steps + 1))
    if len(found) < 2:
        raise ValueError("the text must fill two batches; give more of it, or fewer --tokens")
    held_out, data = found[0], list(islice(cycle(found[1:]), args.steps))
    torch.manual_seed(0)
    # Every linear layer but the head. For "all-linear", peft would also look for experts.
    lora = peft.LoraConfig(r=args.rank, target_modules=r".*_proj(_with_mqa)?")
    model = peft.get_peft_model(model, lora)
    untrained, losses = copy.deepcopy(peft.get_peft_model_state_dict(model)), []
    for name in ("patched", "stock"):
        if name == "stock":
            peft.set_peft_model_state_dict(model, untrained)
            model.set_attn_implementation("sdpa")
        start = time.perf_counter()
        losses.append(train(model, data, held_out, args.learning_rate))
        print(f"{name}: {args.steps} steps in {time.perf_counter() - start:.1f} s", flush=True)
    print(f"\n{'loss':16} {'patched':>8} {'stock':>8}")
    rows = ["held out, before", *(f"step {i + 1}" for i in range(args.steps)), "held out, after"]
    for row, ours, theirs in zip(rows, *losses, strict=True):
        print(f"{row:16} {ours:8.4f} {theirs:8.4f}")
    gap = max(abs(ours - theirs) for ours, theirs in zip(*losses, strict=True))
    print(f"\nlargest difference: {gap:.1e}, in {model.dtype} on {model.device}")


def main(argv: Sequence[str] | None = None) -> None:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        compare(parse(argv))
    except (argparse.ArgumentError, OSError, ValueError) as error:
        sys.exit(f"error: {str(error).strip().splitlines()[0]}")


if __name__ == "__main__":
    main()
