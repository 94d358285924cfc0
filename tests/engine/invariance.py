"""Gives one request several lives in an engine that has vLLM's batch-invariant switch on.

`lives` runs this file in a process of its own.
"""

import json
import sys
from pathlib import Path
from random import Random

import torch

from benchmarks.engine.start import generate, greedy, random_tokens, start_engine
from tests.engine.log_probs import DEFAULTS, finish, kernels_loaded, report_of


def lives(model, length, other_lengths, new, options, environment):
    job = [str(model), length, other_lengths, new, options]
    return report_of(__name__, job, {"VLLM_BATCH_INVARIANT": "1"} | environment)


def assert_invariant(report, model, mean_error):
    """Every life has the first's log-probs, and those are near transformers' in float32."""
    from transformers import AutoModelForCausalLM

    alone, unequal = torch.tensor(report["alone"], dtype=torch.float64), []
    for name, found in report["others"].items():
        gaps = (torch.tensor(found, dtype=alone.dtype) - alone[-len(found) :]).abs()
        places = (gaps.nonzero()[:, 0] + len(alone) - len(found)).tolist()
        print(f"{name}: {len(places)} of {len(found)} differ, by {gaps.max():.1e}", places[:20])
        unequal += [name] * bool(places)
    tokens = torch.tensor(report["tokens"])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(tokens[None])[0]
    error = (logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0] - alone).abs().mean()
    print(f"mean error {error:.1e},", {x: report[x] for x in ("cached", "compiled late")})
    assert not unequal, f"the log-probs differ: {unequal}"
    assert error < mean_error and report["cached"] > 0


def log_probs(result):
    """Returns those of the prompt's tokens, if they were asked for, and of the answer's."""
    answer = result.outputs[0]
    tokens = [*result.prompt_token_ids, *answer.token_ids]
    steps = [*(result.prompt_logprobs or [])[1:], *answer.logprobs]
    return [step[token].logprob for step, token in zip(steps, tokens[-len(steps) :], strict=True)]


def main(model, length, other_lengths, new, options):
    llm = start_engine(Path(model), "FUNCMLA", **DEFAULTS | options)
    random, warm = Random(0), kernels_loaded()
    prompt = random_tokens(random, length)

    def among_others(sampling):
        others = [random_tokens(random, n) for n in other_lengths]
        return generate(llm, [*others[:2], prompt, *others[2:]], sampling)[2]

    # Asking for a prompt's log-probs skips the prefix cache.
    scored = {"logprobs": 0, "prompt_logprobs": 0}
    (alone,) = generate(llm, [prompt], greedy(new, **scored))
    tokens = [*prompt, *alone.outputs[0].token_ids]
    crowded, hit = among_others(greedy(new, **scored)), among_others(greedy(new, logprobs=0))
    (as_prompt,) = generate(llm, [tokens], greedy(1, **scored))
    others = {
        "among others": log_probs(crowded),
        "after a prefix hit": log_probs(hit),
        "as a prompt": log_probs(as_prompt)[:-1],
    }
    report = {"tokens": tokens, "alone": log_probs(alone), "others": others}
    report |= {"cached": hit.num_cached_tokens, "compiled late": kernels_loaded() - warm}
    finish(llm, report)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
