"""A random DeepSeek-V2 with the real attention widths, and dense MLPs."""

from pathlib import Path
from typing import Any

import torch

VOCABULARY = 1024


def save_model(folder: Path, layers: int, hidden: int, heads: int) -> Path:
    from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

    config = DeepseekV2Config(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        num_experts_per_tok=2,
        max_position_embeddings=131072,
    )
    return save_random(DeepseekV2ForCausalLM, config, folder)


def save_random(architecture: type, config: Any, folder: Path) -> Path:
    with torch.device("meta"):
        model = architecture(config).bfloat16()
    model.to_empty(device="cpu").requires_grad_(False)
    draws = torch.Generator().manual_seed(0)
    # With the usual initialisation, attention is flat and adds little, so a lost key is not seen.
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1)
            continue
        gain = 2.0 if "q_proj" in name or "o_proj" in name else 1.0
        std = 1.0 if "embed" in name else gain * weight.shape[1] ** -0.5
        weight.copy_(torch.randn(weight.shape, generator=draws) * std)
    model.save_pretrained(folder)
    return folder
