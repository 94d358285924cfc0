"""Tiny random sparse and hybrid models, for the tests of `patch`."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny_models import SIZES

K = 6
# With few index heads, keys that all of them score 0 would tie at the cut.
INDEXER = {"index_topk": K, "index_n_heads": 24, "index_head_dim": 16}
LINEAR = {"linear_head_dim": 8, "linear_num_heads": 2}
SHARED = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
SLIDING = {
    "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 48,
    "head_dim": 24, "qk_nope_head_dim": 16, "v_head_dim": 8,
}  # fmt: skip
SPARSE = {
    "axk2": {},
    "deepseek_v32": {},
    "dots3_note_text": {
        "layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": 5,
        "head_dim": 16, "shared_experts_intermediate_size": 16,
    } | {f"swa_{name}": size for name, size in SLIDING.items()},
    "glm5_next": LINEAR | {
        "num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"], "index_kpool": 4,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
        "index_topk": 8, "qk_rope_head_dim": 0, "hc_sinkhorn_iters": 2,
    },
    "glm_moe_dsa": SHARED,
    "hy_v4": SHARED,
    "hy_v4_vl": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "mistral_large4": {
        "num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0], "kv_source_layers": [0, 1, 0, 1],
        "indexer_types": ["full", "full", "shared", "full"],
    },
}  # fmt: skip
LAYER_TYPES = {"layer_types": ["linear_attention", "full_attention"]}
HYBRID = {
    "bailing_hybrid": LAYER_TYPES | {"head_dim": 8, "num_local_experts": 4},
    "kimi_linear": LAYER_TYPES | LINEAR | {"num_local_experts": 4},
}
SEEING = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VISION = {
    "glm5_next": SEEING | {"depth": 1, "out_hidden_size": 32, "projection_intermediate_size": 16},
    "hy_v4_vl": SEEING | {"num_hidden_layers": 1, "out_hidden_size": 32, "max_image_size": 64},
    "mistral_large4": SEEING | {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 8},
}


def build(kind="deepseek_v32", device="cpu", **changes):
    if kind in SPARSE:
        pytest.importorskip("transformers", minversion="5.27")
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    entries = SIZES | (INDEXER | SPARSE[kind] if kind in SPARSE else HYBRID[kind]) | changes
    if kind in VISION:
        config = AutoConfig.for_model(kind, text_config=entries, vision_config=dict(VISION[kind]))
        config.image_token_id = 97
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **entries))
    # These start as constants, which would hide their own misuse.
    for name, weight in model.named_parameters():
        if any(word in name for word in ("sinks", "_norm.", "kpool", "softmax_scaling")):
            weight.data += torch.randn_like(weight) / 4
    # The padding token can be generated, and with an embedding of zeros all its scores would tie.
    model.get_input_embeddings().weight.data[0].normal_(std=0.1)
    return model.to(device).eval()
