"""Runs an engine, and measures its log-probs against those of transformers in float32.

The reference is given the engine's own tokens, so a near tie cannot make the two drift apart.
`measure` runs this file in a process of its own.
"""

import contextlib
import gc
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from random import Random

import torch

from benchmarks.engine.start import generate, greedy, random_tokens, start_engine
from tests.engine.sparse_models import float8_index_cache

DEFAULTS = {"max_model_len": 4096, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**26}


def measure(model, backend, lengths, new, options, environment, reference=None):
    """Returns the mean and the greatest error in prefill and in decode, and what the engine did."""
    job = [str(model), str(reference or model), backend, lengths, new, options]
    return report_of(__name__, job, environment)


def report_of(module, job, environment):
    command = [sys.executable, "-m", module, json.dumps(job)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    reports = [x[7:] for x in child.stdout.splitlines() if x.startswith("REPORT ")]
    assert reports, child.stdout[-3000:] + child.stderr[-5000:]
    return json.loads(reports[0]) | {"log": child.stdout + child.stderr}


def errors(reference, results):
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    load = partial(AutoModelForCausalLM.from_pretrained, reference, dtype=torch.float32)
    model = load().to(device)
    error, position, decoded = differences(model, results)
    found = {"prefill": error[~decoded], "decode": error[decoded]}
    if k := getattr(model.config, "index_topk", None):
        dense = load(index_topk=DEFAULTS["max_model_len"]).to(device)
        without = differences(dense, results)[0]
        found["within k"] = error[position < k]
        for phase, own in ("prefill", ~decoded), ("decode", decoded):
            found[f"{phase} past k"] = error[own & (position >= k)]
            found[f"{phase} past k, against dense"] = without[own & (position >= k)]
        if "INDEX_KEYS" in os.environ:
            found["against float8 index keys"] = differences(model, results, float8_index_cache)[0]
    return {name: {"mean": x.mean().item(), "max": x.max().item()} for name, x in found.items()}


def differences(model, results, new_cache=lambda config: None):
    """Returns each log-prob's error, its query's position, and whether that query was decoded."""
    found = []
    for result in results:
        prompt, answer = result.prompt_token_ids, result.outputs[0]
        tokens = torch.tensor([prompt + list(answer.token_ids)], device=model.device)
        with torch.no_grad():
            logits = model(tokens, past_key_values=new_cache(model.config)).logits
        truth = logits[0].log_softmax(-1).cpu()
        steps = (result.prompt_logprobs or [None] * len(prompt))[1:] + answer.logprobs
        for position, step in enumerate(steps):
            for token, entry in (step or {}).items():
                error = abs(entry.logprob - truth[position, token].item())
                found.append((error, position, position >= len(prompt)))
    return [*map(torch.tensor, zip(*found, strict=True))]


def kernels_loaded():
    return len(getattr(sys.modules.get("funcmla.kernels.runtime.launch"), "_loaded", ()))


def last_common_prefix():
    gc.unfreeze()  # vLLM has hidden all that it made at start-up
    kind = getattr(sys.modules.get("funcmla_vllm.metadata"), "MetadataBuilder", None)
    found = [x.prefix_len for x in gc.get_objects() if type(x) is kind]
    return max((int(length) for length in found if length is not None), default=0)


def main(model, reference, backend, lengths, new, options):
    copies = options.pop("copies", 1)  # of each prompt, in the second round
    llm = start_engine(Path(model), backend, disable_log_stats=False, **DEFAULTS | options)
    random, warm = Random(0), kernels_loaded()
    prompts = [random_tokens(random, length) for length in lengths]
    results = generate(llm, prompts, greedy(new, logprobs=5, prompt_logprobs=0))
    # Asking for a prompt's log-probs skips the prefix cache, so this round does not.
    longer = [prompt + random_tokens(random, 9) for prompt in prompts * copies]
    results += generate(llm, longer, greedy(new, logprobs=5))
    drafts, accepted = (
        sum(x.value for x in llm.get_metrics() if x.name.endswith(f"num_{kind}_tokens"))
        for kind in ("draft", "accepted")
    )
    report = errors(reference, results) | {
        "cached": sum(result.num_cached_tokens for result in results),
        "shared": last_common_prefix(),
        "drafts": drafts,
        "accepted": accepted,
        "compiled late": kernels_loaded() - warm,
        "imported funcmla": "funcmla" in sys.modules,
    }
    finish(llm, report)


def finish(llm, report):
    print("REPORT", json.dumps(report), flush=True)
    with contextlib.suppress(RuntimeError):  # without a GPU, its last step raises
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
