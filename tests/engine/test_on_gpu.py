"""With each of vLLM's features, FUNCMLA errs hardly more than the backend that vLLM would choose.
Sparse models follow transformers, as vLLM's own backends for them need DeepGEMM.

The engines all start at once, and each needs about 2 GB of GPU memory.
"""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.engine.model import save_model
from benchmarks.engine.start import DECODE_GRAPHS
from tests.engine.invariance import assert_invariant, lives
from tests.engine.log_probs import measure
from tests.engine.sparse_models import assert_follows_transformers, save_deepseek, save_glm, summary

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

LENGTHS = [1, 17, 64, 200, 333, 1500, 3000]
EAGER = {"enforce_eager": True, "enable_prefix_caching": False, "max_num_batched_tokens": 8192}
CHUNKED = {
    "max_num_batched_tokens": 300,
    "enable_prefix_caching": True,
    "additional_config": {"funcmla": {"max_keys": 1024}},
}
# Many requests follow one long prompt.
SHARED = {"enable_prefix_caching": True, "max_model_len": 65536, "max_num_seqs": 40, "copies": 37}
SHARED |= {"max_num_batched_tokens": 8192, "kv_cache_memory_bytes": 2**28}
FLOAT8_CACHE = {"kv_cache_dtype": "fp8"}
DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FEATURES = {
    "plain": EAGER,
    "chunked prefill and prefix caching": EAGER | CHUNKED,
    "float8 cache": EAGER | FLOAT8_CACHE,
    "float8 weights": EAGER,
    "drafts": EAGER | {"speculative_config": DRAFTS},
    "graphs": CHUNKED | DECODE_GRAPHS,
    "shared prompt": SHARED | DECODE_GRAPHS,
    "shared prompt with drafts": SHARED
    | DECODE_GRAPHS
    | FLOAT8_CACHE
    | {"speculative_config": DRAFTS | {"num_speculative_tokens": 1}},
    "compiler": CHUNKED,
    "all together": CHUNKED | FLOAT8_CACHE | {"speculative_config": DRAFTS},
}
IN_FLOAT8 = "float8 weights", "all together"
PREFILL_ALONE = {"attention_config": {"mla_prefill_backend": "FUNCMLA"}}

SPARSE_SIZES = {"k": 256, "heads": 16, "index_heads": 32}
SPARSE_LENGTHS = [1, 17, 250, 333, 700, 1100]
PACKED_WITH_DRAFTS = {"kv_cache_dtype": "fp8_ds_mla", "speculative_config": DRAFTS}
# The model, the engine's options, and the greatest mean error within k keys. vLLM captures these
# models in CUDA graphs by default, whole for decode and in pieces for other steps.
SPARSE = {
    "deepseek": (save_deepseek, CHUNKED, 0.02),
    "glm_packed_drafts": (save_glm, CHUNKED | PACKED_WITH_DRAFTS, 0.06),
    # As on Ampere, the indexer's queries are not rounded to float8.
    "float16_eager": (save_deepseek, CHUNKED | {"dtype": "float16", "enforce_eager": True}, 0.02),
}


def save_in_float8(model, folder):
    """Copies a model into DeepSeek-V3's layout: e4m3, with a scale for each 128 × 128 block."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        (rows, columns), weight = tensors[name].shape, tensors[name].float()
        scales = torch.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def selected_values(request, parameter):
    items = [x for x in request.session.items if x.path == request.path]
    return {x.callspec.params.get(parameter) for x in items if hasattr(x, "callspec")}


@pytest.fixture(scope="module")
def reports(request, environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model = save_model(folder / "plain", layers=2, hidden=256, heads=16)
    float8 = save_in_float8(model, folder / "float8")
    selected = selected_values(request, "feature")
    jobs = {
        (feature, backend): (float8 if feature in IN_FLOAT8 else model, backend, options)
        for feature, options in FEATURES.items()
        for backend in ("FUNCMLA", None)
        if feature in selected
    }
    if "graphs" in selected:
        jobs["graphs", "prefill alone"] = model, None, FEATURES["graphs"] | PREFILL_ALONE
    with ThreadPoolExecutor(len(jobs) if os.cpu_count() >= 8 else 2) as pool:
        yield {
            key: pool.submit(
                measure,
                saved,
                backend,
                [9000] if "copies" in options else LENGTHS,
                32,
                options,
                environment,
                model,
            )
            for key, (saved, backend, options) in jobs.items()
        }


@pytest.mark.parametrize("feature", FEATURES)
def test_it_errs_no_more_than_vllms_own_backend(feature, reports):
    found = {name: job.result() for (its, name), job in reports.items() if its == feature}
    theirs, ours = found.pop(None), found["FUNCMLA"]
    for name, report in found.items():
        for phase in ("prefill", "decode"):
            error, their_error = report[phase]["mean"], theirs[phase]["mean"]
            print(f"{feature}, {name}, {phase}: {error:.2e} against {their_error:.2e}")
            assert error <= 1.2 * their_error
    assert not theirs["imported funcmla"]
    assert "funcmla is compiling" in ours["log"] and ours["compiled late"] == 0
    assert (ours["cached"] > 0) == FEATURES[feature]["enable_prefix_caching"]
    assert (ours["drafts"] > 0) == ("speculative_config" in FEATURES[feature])
    assert ours["shared"] == (9000 // 64 * 64 if "copies" in FEATURES[feature] else 0)


def test_vllms_batch_invariant_switch_gives_equal_bits(environment, tmp_path):
    model = save_model(tmp_path, layers=2, hidden=256, heads=16)
    report = lives(model, 2600, [1, 1100, 70, 17, 555], 24, CHUNKED | DECODE_GRAPHS, environment)
    assert_invariant(report, model, mean_error=0.02)
    assert "Graph capturing finished" in report["log"]
    assert report["compiled late"] == 0, "the warm-up missed a kernel"


@pytest.fixture(scope="module")
def sparse_reports(request, environment, tmp_path_factory):
    cases, jobs = selected_values(request, "case") & SPARSE.keys(), {}
    with ThreadPoolExecutor(len(cases)) as pool:
        for case in cases:
            save, options, _ = SPARSE[case]
            model = save(tmp_path_factory.mktemp(case), **SPARSE_SIZES)
            job = model, "FUNCMLA", SPARSE_LENGTHS, 16, options, environment
            jobs[case] = pool.submit(measure, *job)
        yield jobs


@pytest.mark.parametrize("case", SPARSE)
def test_a_sparse_model_follows_transformers_past_k_keys(case, sparse_reports):
    report, (_, options, within_k) = sparse_reports[case].result(), SPARSE[case]
    own = [line for line in report["log"].splitlines() if re.search("funcmla|Captur", line)]
    print(case, summary(report), *(line[-200:] for line in own[:20]), sep="\n")
    assert_follows_transformers(report, within_k, share=0.4)
    assert report["cached"] > 0
    assert (report["drafts"] > 0) == ("speculative_config" in options)
    assert ("Graph capturing finished" in report["log"]) != ("enforce_eager" in options)
    assert report["compiled late"] == 0, "the warm-up missed a kernel"
