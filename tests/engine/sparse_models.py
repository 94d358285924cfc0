"""Random sparse models with the real attention widths, and how closely an engine must follow them.

vLLM stores index keys in float8, and transformers does not. So their selections differ near the
cut, and their log-probs differ past k keys, though by far less than if the selection were ignored.
"""

import json
import os
from pathlib import Path
from uuid import uuid4

import torch
from safetensors.torch import load_file, save_file

from benchmarks.engine.model import VOCABULARY, save_random


def save_deepseek(folder, *, layers=2, **sizes):
    from transformers import DeepseekV32Config, DeepseekV32ForCausalLM

    config = DeepseekV32Config(**settings(layers, **sizes))
    return save_random(DeepseekV32ForCausalLM, config, folder)


def save_glm(folder, **sizes):
    """The second of its three layers reuses the first's selection."""
    from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

    own = {"indexer_types": ["full", "shared", "full"], "indexer_rope_interleave": True}
    config = GlmMoeDsaConfig(**settings(3, **sizes), **own)
    return save_random(GlmMoeDsaForCausalLM, config, folder)


def settings(layers, k, heads, index_heads):
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": layers,
        "first_k_dense_replace": layers + 1,  # an MTP head's MLP is dense too
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": 128,
        "index_topk": k,
        "index_n_heads": index_heads,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,  # transformers' latent norms use this, whatever the config says
    }


def add_mtp_head(folder):
    """Gives a one-layer model a head that copies its layer, and so mostly guesses right."""
    tensors = load_file(folder / "model.safetensors")
    head = {
        name.removeprefix("model.layers.0."): tensor
        for name, tensor in tensors.items()
        if name.startswith("model.layers.0.")
    }
    embedding, ones = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
    head |= {f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = torch.eye(len(ones), 2 * len(ones), dtype=ones.dtype)
    head["embed_tokens.weight"] = embedding
    head["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.1.{name}": tensor.clone() for name, tensor in head.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def record_index_keys(keys):
    if folder := os.environ.get("INDEX_KEYS"):
        torch.save(keys.float(), Path(folder) / uuid4().hex)


def float8_index_cache(config):
    """Returns a cache for transformers that rounds index keys to bfloat16, and then to float8.

    A value on the edge of two roundings may go either way, and so change a selection. So where the
    engine recorded a key that is a rounding of transformers', that one is taken.
    """
    from transformers import DynamicCache

    recorded = torch.cat([*map(torch.load, Path(os.environ["INDEX_KEYS"]).iterdir())])
    if getattr(config, "indexer_rope_interleave", False):
        # transformers' RoPE leaves each pair's first column in the first half.
        recorded = torch.cat([recorded[:, :64:2], recorded[:, 1:64:2], recorded[:, 64:]], 1)

    class Rounding(DynamicCache):
        def update_indexer(self, keys, layer):
            nearest = recorded[torch.cdist(keys[0], recorded).argmin(1)]
            is_rounding = torch.isclose(nearest, keys, rtol=2**-8, atol=1e-5).all(-1, keepdim=True)
            keys = torch.where(is_rounding, nearest, keys.bfloat16().float())
            scale = (keys.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
            rounded = (keys / scale).to(torch.float8_e4m3fn).float() * scale
            return super().update_indexer(rounded, layer)

    return Rounding(config=config)


def summary(report):
    return "\n".join(f"{name}: {value}" for name, value in report.items() if name != "log")


def assert_follows_transformers(report, within_k, share):
    """Past k keys, the mean error must be under `share` of that against dense attention."""
    assert report["within k"]["mean"] < within_k, summary(report)
    for phase in ("prefill", "decode"):
        error, unselected = (report[f"{phase} past k{x}"]["mean"] for x in ("", ", against dense"))
        assert error < share * unselected, f"{phase} past k is wrong:\n{summary(report)}"
