"""What vLLM chooses, refuses and warns of before it loads any weights."""

import json
import re
import subprocess
import sys

import pytest

from tests.engine.sparse_models import save_deepseek
from tests.project.test_docs import PAGES, commands

pytestmark = pytest.mark.engine

REFUSED = {
    "--kv-cache-dtype is fp8_e5m2": {"engine": {"kv_cache_dtype": "fp8_e5m2"}},
    "--enable-lora": {"engine": {"enable_lora": True}},
    "--additional-config": {"engine": {"additional_config": {"funcmla": {"max_keys": "many"}}}},
    "the only sparse models served": {"layer": {"use_sparse": True}},
    "--kv-cache-dtype is fp8_ds_mla": {"engine": {"kv_cache_dtype": "fp8_ds_mla"}},
    "sliding window": {"layer": {"has_sliding_window": True}},
    "attention_backend in --speculative-config": {"layer": {"use_mla": False}},
    "not MLA": {"layer": {"use_mla": False}},
}
WARNED = {
    "use_prefill_query_quantization": {
        "engine": {"attention_config": {"use_prefill_query_quantization": True}}
    },
    r"tested with vLLM 0\.35, not 0\.99": {"release": "0.99.0"},
}


def start_up(model, environment, platform, settings):
    command = [sys.executable, "-m", "tests.engine.start_up", model, platform, json.dumps(settings)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert not child.returncode, child.stderr[-5000:]
    return json.loads(child.stdout.rpartition("REPORT ")[2]), child.stdout + child.stderr


def test_rocm_selects_both_backends_and_refusals_name_their_cause(small_model, on_cpu):
    accepted = [{}, {"engine": {"kv_cache_dtype": "fp8"}}, *WARNED.values()]
    report, log = start_up(small_model, on_cpu, "gfx942", [*REFUSED.values(), *accepted])
    assert not report["imported funcmla before it was needed"]
    refusals, choices = report["outcomes"][: len(REFUSED)], report["outcomes"][len(REFUSED) :]
    for cause, message in zip(REFUSED, refusals, strict=True):
        assert cause in message
    assert choices == [["FUNCMLA", "FUNCMLA"]] * len(accepted)
    for warning in WARNED:
        assert len(re.findall(f"--attention-backend FUNCMLA .*{warning}", log)) == 1


def test_the_batch_invariant_switch_is_accepted_unless_dcp_uses_all_to_all(small_model, on_cpu):
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    settings = [{"engine": ranks | {"dcp_comm_backend": x}} for x in ("ag_rs", "a2a")]
    report, _ = start_up(small_model, on_cpu | {"VLLM_BATCH_INVARIANT": "1"}, "cpu", settings)
    accepted, refusal = report["outcomes"]
    assert accepted == ["FUNCMLA", "FUNCMLA"] and "use --dcp-comm-backend ag_rs" in refusal


@pytest.mark.thorough
def test_sparse_models_name_what_they_refuse_and_other_backends_get_vllms(on_cpu, tmp_path):
    refused = {
        "indexer_kv_dtype": {"attention_config": {"indexer_kv_dtype": "mxfp4"}},
        "index_head_dim is 64": {"hf_overrides": {"index_head_dim": 64}},
        "first layer has no indexer": {"hf_overrides": {"index_topk_pattern": "SF"}},
        "--convert": {"runner": "pooling", "convert": "embed"},
    }
    engines = [{"attention_backend": None}, *refused.values()]
    model = save_deepseek(tmp_path, k=32, heads=4, index_heads=16)
    report, _ = start_up(model, on_cpu, "cpu", [{"engine": x, "model": True} for x in engines])
    theirs, *refusals = report["outcomes"]
    assert theirs == {"is vLLM's": True, "imported funcmla": False}
    for cause, message in zip(refused, refusals, strict=True):
        assert cause in message


def test_vllm_accepts_the_manuals_commands(on_cpu):
    found = [words[2:] for page in PAGES for words in commands(page) if words[0] == "vllm"]
    code = f"""
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
assert {{parser.parse_args(words).attention_backend for words in {found}}} == {{"FUNCMLA"}}
"""
    subprocess.run([sys.executable, "-c", code], env=on_cpu, check=True, timeout=600)
