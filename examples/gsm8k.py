"""5-shot GSM8K with stock attention, and with funcmla's: unchunked, chunked and at DCP 4.

python examples/gsm8k.py --data gsm8k/test.jsonl --limit 8
python examples/gsm8k.py --model deepseek-ai/DeepSeek-Coder-V2-Lite-Instruct
"""

import argparse
import copy
import sys
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

import funcmla as fm
from funcmla.testing import simulate_ranks

try:
    import transformers
    from gsm8k_answers import Answer, Encoded, answer, encode
    from gsm8k_task import Accuracy, Exam
    from tqdm import tqdm
except ImportError as error:
    sys.exit(f"error: {error}; this needs lm-eval and transformers: pip install '.[gsm8k]'")

from as_mla import SMOLLM2
from generate import load, positive

from funcmla.interop.transformers import patch

PAGE_SIZE = 64
UNBOUNDED = 2**30
FLOAT32_BOUND = 1e-3


class Way(NamedTuple):
    name: str
    max_keys: int | None  # None for stock attention
    world: int = 1


class Outcome(NamedTuple):
    answers: list[Answer]
    accuracies: dict[str, Accuracy]
    chunks: int  # of expanded keys, that one layer prefills on one rank over all the batches
    seconds: float


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], exit_on_error=False)
    add = parser.add_argument
    add("--model", default=SMOLLM2, help="a dense MLA or Llama checkpoint: hub name or folder")
    add("--data", type=Path, help="a test file, or a folder of test and train files; default: hub")
    add("--limit", type=positive, help="only the first so many problems")
    add("--batch-size", type=positive, default=16)
    add("--max-new-tokens", type=positive, default=256, help="default: 256, as in lm-eval")
    add("--max-keys", type=positive, default=256, help="keys in a chunk, for chunked and DCP")
    add("--backend", default="auto", choices=("auto", "torch", "triton", "hopper"))
    dtypes = ("float32", "bfloat16", "float16")
    add("--dtype", choices=dtypes, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(page_size=PAGE_SIZE)
    return parser.parse_args(argv)


def replica(stock: Any, way: Way, group: object, backend: str) -> Any:
    """One rank's model. It has its own modules, but the tensors are `stock`'s."""
    if way.max_keys is None:
        return stock
    shared = {id(tensor): tensor for tensor in chain(stock.parameters(), stock.buffers())}
    own = copy.deepcopy(stock, shared)
    return patch(own, page_size=PAGE_SIZE, max_keys=way.max_keys, group=group, backend=backend)


def count_chunks(model: Any, batch: Sequence[Encoded], way: Way, group: Any) -> int:
    """Asks the compiler, because `route` may absorb a prompt, and then nothing is chunked."""
    if way.max_keys is None:
        return 0
    config, lengths = model.config.get_text_config(), [problem.length for problem in batch]
    heads, latent, rope = config.num_attention_heads, config.kv_lora_rank, config.qk_rope_head_dim
    nope, pages = config.qk_nope_head_dim, -(-max(lengths) // PAGE_SIZE)
    shard = fm.Shard(group.rank(), group.size()) if group else fm.Shard()
    lowered = fm.mla(1.0, max_keys=way.max_keys, group=group, backend="torch").lower(
        torch.empty(sum(lengths), heads, nope + rope),
        fm.Cache(torch.empty(1, PAGE_SIZE, latent + rope), latent_dim=latent, rope_dim=rope),
        fm.host_batch(lengths, lengths, [[0] * pages] * len(batch), shard=shard),
        fm.Weights(torch.empty(heads, nope, latent), torch.empty(heads, config.v_head_dim, latent)),
    )
    return sum(step.name == "expand" for step in lowered.steps)


def sit(exam: Exam, stock: Any, tokenizer: Any, way: Way, args: argparse.Namespace) -> Outcome:
    """Every problem of the exam, answered in one way."""
    problems = [encode(tokenizer, problem) for problem in exam.problems]
    # Rows of like length need little padding, and the longest show at once whether memory lasts.
    order = sorted(range(len(problems)), key=lambda index: -problems[index].length)
    progress = tqdm(total=len(problems), desc=way.name, unit="problem", mininterval=1, miniters=0)

    def on_rank(group: Any) -> tuple[list[Answer], int]:
        model, chunks = replica(stock, way, group, args.backend), 0
        answers: dict[int, Answer] = {}

        def show(tokens: int, finished: int) -> None:
            if group is None or group.rank() == 0:
                progress.set_postfix(token=tokens, refresh=False)
                progress.update(len(answers) + finished - progress.n)

        for first in range(0, len(order), args.batch_size):
            indices = order[first : first + args.batch_size]
            batch = [problems[index] for index in indices]
            chunks += count_chunks(model, batch, way, group)
            found = answer(model, tokenizer, batch, args.max_new_tokens, show)
            answers.update(zip(indices, found, strict=True))
        return [answers[index] for index in range(len(problems))], chunks

    start = time.perf_counter()
    with progress:
        ranks = simulate_ranks(way.world, on_rank) if way.world > 1 else [on_rank(None)]
    answers, chunks = ranks[0]
    generations = [[found.generation for found in own] for own, _ in ranks]
    if any(own != generations[0] for own in generations):
        raise RuntimeError(f"the ranks of {way.name} generated different texts")
    return Outcome(answers, exam.mark(generations[0]), chunks, time.perf_counter() - start)


def largest_difference(found: Outcome, stock: Outcome) -> float:
    """NaN if any log-likelihood is, which Python's `max` would hide."""
    pairs = zip(found.answers, stock.answers, strict=True)
    differences = [a.log_likelihood - b.log_likelihood for a, b in pairs]
    return float(torch.tensor(differences, dtype=torch.float64).abs().max())


def table(outcomes: dict[str, Outcome]) -> str:
    stock = outcomes["stock"]
    against_stock = "Identical generations", "Largest log-likelihood difference"
    rows = [["Way", *stock.accuracies, *against_stock, "Chunks", "Seconds"]]
    for name, found in outcomes.items():
        pairs = zip(found.answers, stock.answers, strict=True)
        same, count = sum(a.generation == b.generation for a, b in pairs), len(stock.answers)
        compared = [
            f"{same / count:.1%} ({same} of {count})",
            f"{largest_difference(found, stock):.1e}",
            str(found.chunks),
        ]
        accuracies = map(str, found.accuracies.values())
        cells = [""] * len(compared) if found is stock else compared
        rows.append([name, *accuracies, *cells, f"{found.seconds:.0f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main(argv: Sequence[str] | None = None) -> None:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    outcomes: dict[str, Outcome] = {}
    try:
        args = parse(argv)
        exam = Exam(args.data, args.limit)
        stock, tokenizer = load(args)
        stock.set_attn_implementation("sdpa")
        print(
            f"{args.model}, {stock.dtype} on {stock.device}: {len(exam.problems)} problems, "
            f"{exam.shots} examples each from the {exam.shots_split} split, "
            f"at most {args.max_new_tokens} new tokens",
            flush=True,
        )
        ways = [Way("stock", None), Way("unchunked", UNBOUNDED), Way("chunked", args.max_keys)]
        for way in [*ways, Way("DCP 4", args.max_keys, world=4)]:
            outcomes[way.name] = sit(exam, stock, tokenizer, way, args)
    except (argparse.ArgumentError, OSError, ValueError) as error:
        sys.exit(f"error: {str(error).strip().splitlines()[0]}")
    finally:
        # A way can take an hour, so those that finished outlive an interruption.
        if outcomes:
            print(f"\n{table(outcomes)}")
    # Two empty generations are identical, and show little.
    answers = outcomes["stock"].answers
    tokens, empty = sum(a.tokens for a in answers), sum(not a.generation.strip() for a in answers)
    print(f"\nStock generated {tokens:,} tokens, and {empty} of its generations are empty.")
    if outcomes["chunked"].chunks <= outcomes["unchunked"].chunks:
        print("No prefill was split: the prompts fit in --max-keys, or route absorbed them.")
    for name, found in outcomes.items():
        close = largest_difference(found, outcomes["stock"]) <= FLOAT32_BOUND
        if stock.dtype == torch.float32 and not close:
            sys.exit(f"error: {name} is not within {FLOAT32_BOUND} of stock's log-likelihoods")


if __name__ == "__main__":
    main()
