"""Real vLLM engines on the CPU, in float32."""

import json
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import pytest

from tests.engine.invariance import assert_invariant, lives
from tests.engine.log_probs import measure

pytestmark = pytest.mark.engine

# Prompts are cut across steps of 48 tokens, and their keys into chunks of 64.
CHUNKED = {
    "dtype": "float32",
    "block_size": 16,
    "enforce_eager": True,
    "max_num_batched_tokens": 48,
    "enable_prefix_caching": True,
    "additional_config": {"funcmla": {"max_keys": 64}},
}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
CASES = {
    "one_rank": {},
    "dcp": DCP,
    "interleave_4": DCP | {"cp_kv_cache_interleave_size": 4},
}


def worst(report):
    return max(report["prefill"]["max"], report["decode"]["max"])


def run(model, environment, **options):
    return measure(model, "FUNCMLA", [1, 17, 70, 150], 4, CHUNKED | options, environment)


@pytest.mark.parametrize("case", CASES)
def test_chunked_prefill_with_prefix_hits_equals_transformers(case, small_model, on_cpu):
    report = run(small_model, on_cpu, **CASES[case])
    assert worst(report) < 1e-4 and report["cached"] > 0


@pytest.mark.parametrize("options", [{}, CASES["interleave_4"]], ids=["one_rank", "dcp"])
def test_drafts_equal_transformers(options, small_model, on_cpu):
    """A fault in the drafts' attention spoils no log-prob, but a model would reject its own."""
    drafts = {"model": str(small_model), "num_speculative_tokens": 3}
    drafts["draft_decode_context_parallel_size"] = 1
    report = run(small_model, on_cpu, **options, speculative_config=drafts)
    assert worst(report) < 1e-4 and report["accepted"] == report["drafts"] > 0


def test_a_draft_model_that_would_see_one_shard_is_refused(small_model, on_cpu):
    drafts = {"model": str(small_model), "num_speculative_tokens": 3}
    with pytest.raises(AssertionError, match="draft_decode_context_parallel_size"):
        run(small_model, on_cpu, **DCP, speculative_config=drafts)


def test_a_float8_cache_does_not_round_a_prompts_own_keys(small_model, on_cpu):
    options = CHUNKED | {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 256}
    options |= {"enable_prefix_caching": False}
    report = measure(small_model, "FUNCMLA", [70, 100], 4, options, on_cpu)
    assert report["prefill"]["max"] < 1e-4 < report["decode"]["mean"] < 0.1


def test_the_prefill_backend_alone_equals_transformers(small_model, on_cpu):
    options = CHUNKED | {"attention_config": {"mla_prefill_backend": "FUNCMLA"}}
    report = measure(small_model, "TRITON_MLA", [17, 70], 2, options, on_cpu)
    assert worst(report) < 1e-4 and report["cached"] > 0


def test_decodes_on_a_shared_prompt_equal_transformers(small_model, on_cpu):
    options = CHUNKED | {"max_num_seqs": 20, "max_num_batched_tokens": 512, "copies": 18}
    report = measure(small_model, "FUNCMLA", [70], 4, options, on_cpu | {"ALWAYS_SHARE": "1"})
    assert worst(report) < 1e-4 and report["shared"] == 64


def run_lives(model, environment, length=140, **options):
    return lives(model, length, [1, 21], 3, CHUNKED | options, environment | {"AS_ON_A_GPU": "1"})


@pytest.mark.parametrize(
    ("options", "mean_error"),
    [
        pytest.param({}, 1e-5, id="one_rank"),
        pytest.param(CASES["interleave_4"], 1e-5, id="dcp", marks=pytest.mark.thorough),
        pytest.param({"kv_cache_dtype": "fp8"}, 0.1, id="float8", marks=pytest.mark.thorough),
    ],
)
def test_vllms_batch_invariant_switch_gives_equal_bits(options, mean_error, small_model, on_cpu):
    assert_invariant(run_lives(small_model, on_cpu, **options), small_model, mean_error)


@pytest.mark.thorough
def test_without_the_switch_the_bits_differ(small_model, on_cpu):
    report = run_lives(small_model, on_cpu | {"VLLM_BATCH_INVARIANT": "0"})
    with pytest.raises(AssertionError, match="log-probs differ"):
        assert_invariant(report, small_model, 1e-5)


def test_a_lost_key_is_seen(small_model, on_cpu):
    assert run(small_model, on_cpu | {"LOSE_A_KEY": "1"})["prefill"]["mean"] > 1e-2


def post(port, path, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return json.load(connection.getresponse())


def test_vllm_serve_answers_a_request(small_model, on_cpu):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"""--attention-backend FUNCMLA --host 127.0.0.1 --port {port} --tokens-only
        --dtype float32 --max-model-len 4096 --max-num-seqs 8 --max-num-batched-tokens 256
        --enforce-eager --kv-cache-memory-bytes {2**26} --gpu-memory-utilization 0.02"""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(small_model)]
    # A spawned engine must unpickle the backend's name before it has loaded any plugin.
    environment = on_cpu | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    sampling = {"max_tokens": 8, "detokenize": False, "ignore_eos": True}
    request = {"token_ids": list(range(3, 700)), "sampling_params": sampling}
    answer, deadline = None, time.monotonic() + 600
    with subprocess.Popen(command + flags.split(), env=environment) as server:
        try:
            while answer is None and server.poll() is None and time.monotonic() < deadline:
                try:
                    answer = post(port, "/inference/v1/generate", request)
                except ConnectionError:
                    time.sleep(1)
        finally:
            server.terminate()
    assert len(answer["choices"][0]["token_ids"]) == 8
