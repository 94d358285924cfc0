"""Configs and checkpoints: what is read, and what is refused."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves

import funcmla as fm

save_file = pytest.importorskip("safetensors.torch").save_file

CONFIG = {
    "model_type": "deepseek_v2", "hidden_size": 12, "num_attention_heads": 2, "q_lora_rank": None,
    "kv_lora_rank": 8, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "v_head_dim": 5,
    "max_position_embeddings": 64,
}  # fmt: skip
SHAPES = {
    "q_proj.weight": (12, 12), "kv_a_proj_with_mqa.weight": (12, 12), "kv_a_layernorm.weight": (8,),
    "kv_b_proj.weight": (14, 8), "o_proj.weight": (12, 10),
}  # fmt: skip
PREFIX = "model.layers.1.self_attn."


def layer(prefix=PREFIX):
    return {prefix + name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}


def write(directory, *shards, config=CONFIG):
    (directory / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        return save_file(shards[0], directory / "model.safetensors")
    for i, shard in enumerate(shards):
        save_file(shard, directory / f"{i}.safetensors")
    index = {name: f"{i}.safetensors" for i, shard in enumerate(shards) for name in shard}
    return (directory / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": index})
    )


def assert_holds(params, state, dtype=torch.bfloat16):
    expected = [tensor.to(params.o.device, dtype) for tensor in state.values()]
    torch.testing.assert_close(tree_leaves(params), expected, atol=0, rtol=0)


@pytest.mark.parametrize("root", ["", "model.", "language_model.model."])
def test_one_file(tmp_path, device, root):
    wanted = layer(prefix := f"{root}layers.1.self_attn.")
    stale = {prefix + "rotary_emb.inv_freq": torch.ones(2)}
    write(tmp_path, layer(f"{root}layers.11.self_attn.") | wanted | stale)
    assert_holds(fm.load_layer(str(tmp_path), 1), wanted)
    params = fm.load_layer(tmp_path, 1, dtype=torch.float32, device=device)
    assert params.o.device.type == device
    assert_holds(params, wanted, torch.float32)


def test_only_the_layers_own_shards_are_opened(tmp_path):
    wanted = list(layer().items())
    write(tmp_path, dict(wanted[:2]), dict(wanted[2:]), layer("model.layers.0.self_attn."))
    (tmp_path / "2.safetensors").unlink()
    assert_holds(fm.load_layer(tmp_path, 1), dict(wanted))
    with pytest.raises(FileNotFoundError, match=r"2\.safetensors"):
        fm.load_layer(tmp_path, 0)


def test_parameters_outlive_their_file(tmp_path):
    write(tmp_path, wanted := layer())
    params = fm.load_layer(tmp_path, 1)
    with (path := tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_holds(params, wanted)
    with pytest.raises(ValueError, match=r"cannot read .*model\.safetensors"):
        fm.load_layer(tmp_path, 1)


def test_a_state_dict_is_not_copied_and_takes_one_dtype():
    state = layer() | {PREFIX + "kv_a_layernorm.weight": torch.ones(8)}
    params = fm.LayerParams.from_state_dict(fm.LayerConfig.from_hf(CONFIG), state, PREFIX[:-1])
    assert params.o is state[PREFIX + "o_proj.weight"]
    assert_holds(params, state)


def test_a_text_model_inside_another_and_a_config_of_ones_own(tmp_path):
    whole = {"model_type": "kimi_k25", "text_config": CONFIG | {"model_type": "kimi_k2"}}
    config = fm.LayerConfig.from_hf(whole)
    assert config == fm.LayerConfig.from_hf(CONFIG)
    write(tmp_path, wanted := layer(), config=whole | {"quantization_config": {"bits": 4}})
    assert_holds(fm.load_layer(tmp_path, 1), wanted)
    (tmp_path / "config.json").unlink()
    assert_holds(fm.load_layer(tmp_path, 1, config=config), wanted)


@pytest.mark.parametrize(("original", "amplitude"), [(64, 1), (8, 2**0.5)])
def test_longrope_without_a_factor_takes_the_ratio_of_the_lengths(original, amplitude):
    scaling = {"type": "longrope", "short_factor": [1, 3], "long_factor": [1, 3]}
    scaling["original_max_position_embeddings"] = original
    rope = fm.LayerConfig.from_hf(CONFIG | {"model_type": "minicpm3", "rope_scaling": scaling}).rope
    assert (rope.pairing, rope.stretch) == ("halves", (1, 3))
    assert rope.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("o_proj.weight", torch.ones(12, 10).to(torch.float8_e4m3fn), "float8_e4m3fn.*quantised"),
        ("o_proj.weight", torch.ones(12, 5, dtype=torch.uint8), "uint8.*quantised"),
        ("o_proj.weight_scale_inv", torch.ones(1, 1), "quantised"),
        ("o_proj.qweight", torch.ones(1, 1, dtype=torch.int32), "quantised"),
        ("o_proj.bias", torch.ones(12), "would ignore"),
        ("indexer.wk.weight", torch.ones(4, 12), "would ignore"),
        ("o_proj.weight", torch.ones(10, 12), r"\[10, 12\].*needs \[12, 10\]"),
        ("o_proj.weight", None, "check the prefix"),
    ],
)
def test_tensors_are_refused_by_name(tmp_path, name, tensor, message):
    state = layer() | {PREFIX + name: tensor}
    write(tmp_path, {key: value for key, value in state.items() if value is not None})
    with pytest.raises(ValueError, match=f"{PREFIX}{name}.*{message}"):
        fm.load_layer(tmp_path, 1, dtype=torch.float32)


def test_what_is_not_there_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing is downloaded"):
        fm.load_layer(tmp_path / "deepseek-ai/DeepSeek-V2-Lite", 0)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        fm.load_layer(tmp_path, 0)
    write(tmp_path, layer() | layer("draft.layers.1.self_attn."))
    with pytest.raises(ValueError, match=r"layer is 2.*layers \[1\]"):
        fm.load_layer(tmp_path, 2)
    with pytest.raises(ValueError, match=r"could be draft\..* or model\."):
        fm.load_layer(tmp_path, 1)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="from_state_dict"):
        fm.load_layer(tmp_path, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"transform_config": {"R1": {}}}}, "has a transform_config"),
        ({"rope_scaling": {"factor": 40, "beta_fast": 32}}, "has factor, beta_fast but no type"),
        ({"rope_parameters": {"short_factor": [1, 2]}}, "has short_factor but no type"),
        ({"attention_method": "LSA"}, "attention_method is 'LSA'"),
        ({"model_type": None, "architectures": ["HYV4ForCausalLM"]}, "HYV4"),
        ({"model_type": ["deepseek_v2"]}, "model_type"),
        ({"model_type": "hy_v4"}, "'hy_v4' is sparse"),
        ({"model_type": "kimi_linear"}, "'kimi_linear' is sparse, hybrid"),
        ({"index_topk": 2048}, "index_topk is 2048.*sparse"),
        ({"sliding_window": 128}, "sliding_window is 128"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling .*'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters .*'llama3'"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "has llama_4_scaling_beta"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "has full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [1, 2]}},
            "'longrope' has a short_factor that differs",
        ),
        ({"model_type": "mistral4", "rope_parameters": {}}, "no llama_4_scaling_beta"),
        (
            {"model_type": "longcat_flash", "q_lora_rank": 4, "mla_scale_q_lora": False},
            "mla_scale_q_lora is False",
        ),
        ({"kv_lora_rank": None}, "no kv_lora_rank"),
    ],
)
def test_configs_are_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        fm.LayerConfig.from_hf(CONFIG | change)


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"rope_interleave": "false"}, "rope_interleave"),
        ({"attention_bias": "False"}, "attention_bias"),
        ({"rope_scaling": YARN | {"truncate": "no"}}, "truncate"),
        ({"rope_scaling": YARN | {"mscale_all_dim": "1.0"}}, "mscale_all_dim"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"partial_rotary_factor": "1"}, "partial_rotary_factor"),
        ({"text_config": "config.json"}, "text_config"),
        ({"quantization_config": {"weight_block_size": 128}}, "weight_block_size"),
    ],
)
def test_entries_of_the_wrong_type_are_named(change, name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        fm.LayerConfig.from_hf(CONFIG | change)


def test_text_that_can_mean_only_one_thing_is_read():
    assert fm.LayerConfig.from_hf(
        CONFIG | {"attention_bias": "True", "attention_method": "mla"}
    ).bias


@pytest.mark.parametrize(
    ("kept", "ignored", "name"),
    [
        ({}, {"rope_interleave": False}, "rope_interleave"),
        ({}, {"rope_scaling": YARN | {"type": "default"}}, "rope_scaling = .*factor"),
        ({"rope_parameters": {"rope_theta": 500}}, {"rope_theta": 9}, "rope_theta = 9"),
        ({"rope_scaling": YARN}, {"rope_parameters": {"rope_theta": 9}}, "rope_parameters"),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"mscale": 0.7}}, "mscale = 0.7"),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"long_factor": [2]}}, "long_factor"),
        ({}, {"rope_scaling": {"rope_type": "default", "type": "yarn"}}, "type = 'yarn'"),
        (
            {"rope_scaling": YARN | {"original_max_position_embeddings": 32}},
            {"rope_scaling": YARN, "original_max_position_embeddings": 32},
            "rope_scaling.original_max_position_embeddings = 16",
        ),
        ({}, {"num_key_value_heads": 1}, "num_key_value_heads"),
        ({}, {"qk_head_dim": 7}, "qk_head_dim"),
        ({}, {"attn_logit_softcapping": 30}, "attn_logit_softcapping"),
        ({}, {"mla_scale_q_lora": True}, "mla_scale_q_lora"),
        ({}, {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({}, {"is_causal": False}, "is_causal = False.*causal=False"),
        ({}, {"per_layer_config": {"1": {"rope_theta": 5}}}, "per_layer_config"),
    ],
)
def test_an_entry_that_the_layer_passes_over_is_warned_of(kept, ignored, name):
    with pytest.warns(UserWarning, match=f"ignores the config's .*{name}") as caught:
        config = fm.LayerConfig.from_hf(CONFIG | kept | ignored)
    assert len(caught) == 1 and config == fm.LayerConfig.from_hf(CONFIG | kept)
