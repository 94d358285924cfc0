"""Tiny random models, inputs and fixtures for the tests of `patch`."""

import copy

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from funcmla.interop.transformers import patch

RENAMED_ARGUMENTS = pytest.mark.filterwarnings(
    "ignore:`(past_key_values|gradient_checkpointing_enable)`"
)

SIZES = {
    "vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1,
    "kv_lora_rank": 32, "q_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8,
    "v_head_dim": 12, "moe_intermediate_size": 16, "n_routed_experts": 4, "n_group": 1,
    "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
EXTRA = {
    "longcat_flash": {
        "num_layers": 1, "head_dim": 8, "expert_ffn_hidden_size": 16, "zero_expert_num": 2,
    },
    "minicpm3": {"dim_model_base": 32},
}  # fmt: skip
MASKS = {
    "none": ["1" * 21] * 3,
    "left": ["1" * 21, "0" * 6 + "1" * 15, "0" * 20 + "1"],
    "right": ["1" * 21, "1" * 15 + "0" * 6, "11" + "0" * 19],
    "holes": ["110011101111100001111", "001010101010101010110", "0" * 12 + "110111011"],
}


def build(kind="deepseek_v3", device="cpu", **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | EXTRA.get(kind, {}) | changes)
    make = (
        transformers.Mistral4ForCausalLM if kind == "mistral4" else AutoModelForCausalLM.from_config
    )
    return make(config).to(device).eval()


def patched(stock, **options):
    return patch(copy.deepcopy(stock), **{"page_size": 4, "max_keys": 8} | options)


def inputs(padding, device):
    mask = torch.tensor([[int(bit) for bit in row] for row in MASKS[padding]])
    ids = torch.randint(2, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return (ids * mask).to(device), mask.to(device)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def assert_same_tokens(models, *args, **options):
    options = {"max_new_tokens": 9, "do_sample": False, "return_dict_in_generate": True} | options
    results = []
    for model in models:
        torch.manual_seed(2)
        results.append(model.generate(*args, **options))
    assert results[1].sequences.tolist() == results[0].sequences.tolist()
    return results[1]


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, DynamicCache))


def feed(model, cache, ids, mask, *stops):
    """The logits of the columns from the cache's length on, one forward per stop."""
    logits = []
    for stop in stops:
        new = ids[:, cache.get_seq_length() : stop]
        logits.append(model(new, attention_mask=mask[:, :stop], past_key_values=cache).logits)
    return torch.cat(logits, 1)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def models(device):
    stock = build(device=device)
    return stock, patched(stock)


KINDS = [
    "axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "longcat_flash", "minicpm3", "mistral4",
    "sarvam_mla", "youtu",
]  # fmt: skip
