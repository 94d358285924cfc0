"""A vLLM engine in this process, which uses no network beyond loopback."""

import json
import os
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.engine.model import VOCABULARY

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
DECODE_GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


def start_engine(model: Path, backend: str, **options: Any) -> Any:
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM, ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # `LLM` checks the names in `attention_config` before it does this
    # Otherwise a child process imports all of vLLM again, to inspect the class.
    (name,) = json.loads((model / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    # Where the cache's size is given, the share of memory is only checked against what is free.
    defaults = {"dtype": "bfloat16", "gpu_memory_utilization": 0.02, "skip_tokenizer_init": True}
    return LLM(str(model), attention_backend=backend, **defaults | options)


def random_tokens(random: Random, count: int) -> list[int]:
    return random.choices(range(3, VOCABULARY), k=count)


def greedy(new: int, **options: Any) -> Any:
    from vllm import SamplingParams

    fixed = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return SamplingParams(max_tokens=new, **fixed, **options)


def generate(llm: Any, prompts: list[list[int]], sampling: Any) -> Any:
    return llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
