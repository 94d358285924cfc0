"""Real vLLM engines on the CPU, with sparse models whose contexts reach several times k."""

from tempfile import TemporaryDirectory

import pytest

from tests.engine.invariance import assert_invariant
from tests.engine.log_probs import measure
from tests.engine.sparse_models import (
    add_mtp_head,
    assert_follows_transformers,
    save_deepseek,
    save_glm,
    summary,
)
from tests.engine.test_on_cpu import CASES, CHUNKED, run_lives

pytestmark = pytest.mark.engine

SIZES = {"k": 32, "heads": 4, "index_heads": 16}


@pytest.fixture(scope="module")
def deepseek(environment, tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("deepseek"), **SIZES)


def run(model, environment, new=4, **options):
    with TemporaryDirectory() as folder:
        environment = environment | {"INDEX_KEYS": folder}
        return measure(model, "FUNCMLA", [1, 30, 70, 150], new, CHUNKED | options, environment)


def assert_exact(report):
    """In float32, the one difference from transformers is that index keys are rounded."""
    assert report["against float8 index keys"]["max"] < 1e-4, summary(report)
    assert_follows_transformers(report, within_k=1e-5, share=0.5)
    assert report["cached"] > 0


def test_deepseek_v32_equals_transformers_past_k_keys(deepseek, on_cpu):
    assert_exact(run(deepseek, on_cpu))


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["one_rank", "dcp"])
def test_glm_5_with_a_shared_selection_equals_transformers(case, on_cpu, tmp_path):
    assert_exact(run(save_glm(tmp_path, **SIZES), on_cpu, **CASES[case]))


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["one_rank", "interleave_4"])
def test_an_mtp_head_that_copies_the_model_has_its_drafts_accepted(case, on_cpu, tmp_path):
    """A fault in the head's attention spoils no log-prob, but its drafts would be rejected."""
    model = add_mtp_head(save_deepseek(tmp_path, layers=1, **SIZES))
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    report = run(model, on_cpu, new=12, **CASES[case], speculative_config=drafts)
    assert_exact(report)
    # The second draft follows only a right first one, so over half needs both steps to work.
    assert report["accepted"] > report["drafts"] / 2, summary(report)


@pytest.mark.thorough
@pytest.mark.parametrize("stored, within_k", [("auto", 0.02), ("fp8", 0.06), ("fp8_ds_mla", 0.06)])
def test_each_kind_of_cache_follows_transformers(stored, within_k, deepseek, on_cpu):
    report = run(deepseek, on_cpu, dtype="bfloat16", kv_cache_dtype=stored)
    assert_follows_transformers(report, within_k, share=0.5)


@pytest.mark.thorough
def test_packed_rows_are_refused_where_vllm_would_write_another_dtype(deepseek, on_cpu):
    with pytest.raises(AssertionError, match="fp8_ds_mla needs --dtype bfloat16"):
        run(deepseek, on_cpu, dtype="float16", kv_cache_dtype="fp8_ds_mla")


@pytest.mark.thorough
def test_vllms_batch_invariant_switch_gives_equal_bits_past_k_keys(deepseek, on_cpu):
    assert_invariant(run_lives(deepseek, on_cpu, length=60), deepseek, mean_error=0.05)


@pytest.mark.thorough
def test_a_lost_index_key_is_seen(deepseek, on_cpu):
    report = run(deepseek, on_cpu | {"LOSE_A_KEY": "1"})
    assert report["against float8 index keys"]["mean"] > 1e-2
