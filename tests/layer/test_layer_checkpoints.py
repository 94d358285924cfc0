"""Published models' configs, and tiny checkpoints in their layouts.

The files in data/configs hold the entries that bear on attention, and lack those that the published
files lack. They were written from third parties' accounts of those files and from memory.
"""

import json
import math
import pickle
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves

import funcmla as fm
from funcmla.layer import hf_models
from tests.layer.test_layer import CONFIG, make_params
from tests.layer.test_layer_loading import PREFIX, write

CONFIGS = Path(__file__).parents[1] / "data/configs"
# Every matrix has a partial last block, and most have several blocks.
SMALL = {"hidden_size": 300, "num_attention_heads": 2, "kv_lora_rank": 136}
pytestmark = pytest.mark.filterwarnings("error:The layer ignores", "ignore:This mistral4")


def small(name):
    whole = json.loads((CONFIGS / f"{name}.json").read_text())
    text = whole.get("text_config", whole)
    shrunk = SMALL | {"num_key_value_heads": 2, "q_lora_rank": 130}
    text.update({key: value for key, value in shrunk.items() if key in text})
    return whole


def random(entries):
    return fm.LayerParams.random(fm.LayerConfig.from_hf(entries), dtype=torch.bfloat16)


def assert_same(found, expected):
    assert found.config == expected.config
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "rank", "value", "theta", "scale"),
    [
        ("DeepSeek-V3", 1536, 128, 1e4, 0.135234),
        ("Kimi-K2", 1536, 128, 5e4, 0.130861),
        ("Kimi-K2.5", 1536, 128, 5e4, (1 + 0.1 * math.log(64)) ** 2 / 192**0.5),
        ("sarvam-105b", None, 128, 1e4, 0.135234),
        ("LongCat-Flash-Chat", 1536, 128, 1e7, 2 / 192**0.5),
        ("LongCat-Flash-Lite", 1536, 128, 5e6, (1 + 0.1 * math.log(10)) ** 2 / 96**0.5),
        ("MiniCPM3-4B", 768, 64, 1e4, 96**-0.5),
        ("Mistral-Small-4", 1024, 128, 1e4, 0.194969),
    ],
)
def test_published_configs(name, rank, value, theta, scale):
    config = fm.LayerConfig.from_hf(CONFIGS / f"{name}.json")
    assert (config.query_rank, config.value_dim, config.rope.theta) == (rank, value, theta)
    assert config.scale == pytest.approx(scale, abs=1e-6)
    assert (config.rope.amplitude, config.norm_eps) == (1, 1e-6)


def test_mistrals_scale_is_warned_of_once_with_both_values(recwarn):
    warnings.simplefilter("always")
    hf_models._warn_of_scales.cache_clear()
    for _ in range(2):
        fm.LayerConfig.from_hf(CONFIGS / "Mistral-Small-4.json")
    (warning,) = recwarn
    assert "is 0.194969" in str(warning.message) and "scale=0.088388" in str(warning.message)


def quantised(state, block):
    """Returns float8 weights with their scales, and the exact values that they stand for."""
    stored, exact = dict(state), {name: tensor.double() for name, tensor in state.items()}
    for name, tensor in state.items():
        if tensor.ndim == 2:
            stored[name] = (tensor * 100).to(torch.float8_e4m3fn)
            rows, columns = (torch.arange(n) // k for n, k in zip(tensor.shape, block, strict=True))
            scales = stored[f"{name}_scale_inv"] = torch.rand(rows[-1] + 1, columns[-1] + 1) / 50
            exact[name] = stored[name].double() * scales[rows[:, None], columns]
    return stored, exact


@pytest.mark.parametrize(
    ("name", "block"), [("DeepSeek-V3", [128, 128]), ("Kimi-K2", [128, 128]), ("Kimi-K2", [1, 100])]
)
def test_block_scaled_float8_is_widened(tmp_path, device, name, block):
    entries = small(name)
    entries["quantization_config"]["weight_block_size"] = block
    config = fm.LayerConfig.from_hf(entries)
    stored, exact = quantised(random(entries).to_state_dict(PREFIX), block)
    scales = {key: stored[key] for key in stored.keys() - exact.keys()}
    stale = {PREFIX + "rotary_emb.inv_freq": torch.ones(56)}
    write(tmp_path, {key: stored[key] for key in exact} | stale, scales, config=entries)
    for dtype in (None, torch.float32, torch.float64):
        rounded = exact if dtype == torch.float64 else {k: x.float() for k, x in exact.items()}
        place = {"dtype": dtype or torch.bfloat16, "device": device}
        expected = fm.LayerParams.from_state_dict(config, rounded, PREFIX, **place)
        place["dtype"] = dtype
        assert_same(fm.load_layer(tmp_path, 1, **place), expected)
        assert_same(fm.LayerParams.from_state_dict(config, stored, PREFIX, **place), expected)
    own = replace(config, weight_block_size=(128, 128))
    assert_same(fm.load_layer(tmp_path, 1, config=own, **place), expected)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexers_float8_is_widened(tmp_path, kind):
    """As published, the gates' projection is bfloat16 and the key's norm is float32."""
    entries = {"model_type": kind, "q_lora_rank": 130, "index_n_heads": 3} | SMALL
    state = random(entries).to_state_dict(PREFIX)
    gates = state.pop(name := PREFIX + "indexer.weights_proj.weight")
    state |= {key: torch.randn(128) for key in state if "indexer.k_norm" in key}
    stored, exact = quantised(state, (128, 128))
    assert stored[PREFIX + "indexer.wk.weight_scale_inv"].shape == (1, 3)
    write(tmp_path, stored | {name: gates}, config=entries)
    config, rounded = fm.LayerConfig.from_hf(entries), {k: x.float() for k, x in exact.items()}
    expected = fm.LayerParams.from_state_dict(
        config, rounded | {name: gates}, PREFIX, dtype=torch.bfloat16
    )
    assert_same(fm.load_layer(tmp_path, 1), expected)


def test_a_layer_that_shares_a_selection_needs_no_indexer_and_passes_over_one(tmp_path):
    entries = {"model_type": "glm_moe_dsa", "q_lora_rank": 8, "index_topk_pattern": "FS"} | SMALL
    state = random(entries).to_state_dict(PREFIX)
    write(tmp_path, state, config=entries)
    params = fm.load_layer(tmp_path, 1)
    assert (params.config.top_k, type(params)) == (2048, fm.LayerParams)
    with pytest.raises(ValueError, match=r"lacks indexer\.wq_b.*layer=\.\.\."):
        fm.LayerParams.from_state_dict(fm.LayerConfig.from_hf(entries), params.to_state_dict())


@pytest.mark.parametrize("entry", [{"indexer_rope_interleave": True}, {"index_topk_freq": 4}])
def test_indexer_settings_that_transformers_passes_over_are_warned_of(entry):
    with pytest.warns(UserWarning, match=f"ignores the config's {next(iter(entry))}"):
        config = fm.LayerConfig.from_hf({"model_type": "deepseek_v32"} | entry, layer=2)
    assert (config.index_pairing, config.index_heads) == ("halves", 64)


def test_one_scale_may_serve_a_whole_matrix():
    params = make_params()
    stored = params.o.to(torch.float8_e4m3fn)
    scales = {
        "o_proj.weight_scale_inv": torch.tensor(0.5),
        "o_proj.activation_scale": torch.ones(()),
    }
    state = params.to_state_dict() | {"o_proj.weight": stored} | scales
    assert_same(
        fm.LayerParams.from_state_dict(CONFIG, state), replace(params, o=stored.float() / 2)
    )


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (torch.ones(2, 3), r"has shape \[2, 3\], but blocks of 128 × 128 .* need \[3, 2\]"),
        (torch.ones(1, 1), r"has shape \[1, 1\]"),
        (torch.ones(3, 2, dtype=torch.uint8), "has dtype torch.uint8"),
    ],
)
def test_scales_that_do_not_fit_are_named(scales, message):
    params = random(small("DeepSeek-V3"))
    state = quantised(params.to_state_dict(), [128, 128])[0] | {"o_proj.weight_scale_inv": scales}
    with pytest.raises(ValueError, match=f"o_proj.weight_scale_inv {message}"):
        fm.LayerParams.from_state_dict(params.config, state)


@pytest.mark.parametrize(
    ("name", "prefix", "other"),
    [
        (
            "Kimi-K2.5",
            "language_model.model.layers.0.self_attn.",
            "mlp.experts.0.up_proj.weight_packed",
        ),
        ("sarvam-105b", "model.layers.0.self_attn.", "mlp.gate.weight"),
        ("LongCat-Flash-Lite", "model.layers.0.self_attn.0.", "1.kv_b_proj.weight"),
    ],
)
def test_unquantised_attention_loads_from_among_other_tensors(tmp_path, name, prefix, other):
    params = random(entries := small(name))
    beside = prefix.removesuffix(".").rpartition(".")[0] + "." + other
    others = {
        beside: torch.ones(2).int(),
        "model.mtp.layers.0.self_attn.kv_b_proj.weight": torch.ones(2),
    }
    write(tmp_path, params.to_state_dict(prefix), others, config=entries)
    assert_same(fm.load_layer(tmp_path, 0), params)


@pytest.mark.parametrize("layout", ["zip", "legacy", "sharded"])
def test_pytorch_files(tmp_path, layout):
    params = random(entries := small("MiniCPM3-4B"))
    (tmp_path / "config.json").write_text(json.dumps(entries))
    state = params.to_state_dict(PREFIX)
    files = dict.fromkeys(state, "pytorch_model.bin")
    if layout == "sharded":
        files = {key: f"pytorch_model-0000{i % 2 + 1}-of-00003.bin" for i, key in enumerate(state)}
        index = files | {"lm_head.weight": "pytorch_model-00003-of-00003.bin"}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    for file in set(files.values()):
        shard = {key: state[key] for key in state if files[key] == file}
        torch.save(shard, tmp_path / file, _use_new_zipfile_serialization=layout != "legacy")
    loaded = fm.load_layer(tmp_path, 1)
    for file in files.values():
        (tmp_path / file).write_bytes(b"")
    assert_same(loaded, params)


def saved(value):
    return lambda path: torch.save(value, path)


def text(value):
    return lambda path: path.write_text(value)


def cut_short(path):
    (torch.save if path.suffix == ".bin" else save_file)({"x": torch.ones(99)}, path)
    path.write_bytes(path.read_bytes()[:-30])


NAMES = random(small("MiniCPM3-4B")).to_state_dict(PREFIX).keys()


@pytest.mark.parametrize(
    ("file", "make"),
    [
        ("pytorch_model.bin", text("")),
        ("pytorch_model.bin", text("version 1\noid sha256:0\nsize 9\n")),
        ("pytorch_model.bin", cut_short),
        ("pytorch_model.bin", saved(torch.nn.Linear(1, 1))),
        ("pytorch_model.bin", saved([1])),
        ("pytorch_model.bin", saved({1: 2})),
        ("pytorch_model.bin", saved(dict.fromkeys(NAMES, 1))),
        ("model.safetensors", text("")),
        ("model.safetensors", cut_short),
        ("model.safetensors.index.json", text("{")),
        ("model.safetensors.index.json", text("{}")),
        ("model.safetensors.index.json", text('{"weight_map": {"x": null}}')),
        (
            "model.safetensors.index.json",
            text(json.dumps({"weight_map": dict.fromkeys(NAMES, "0.safetensors")})),
        ),
        ("config.json", text("[" * 100_000)),
        ("config.json", lambda path: path.write_bytes(b'{"\xff": 1}')),
    ],
)
def test_a_broken_file_is_named(tmp_path, file, make):
    (tmp_path / "config.json").write_text(json.dumps(small("MiniCPM3-4B")))
    save_file({"x": torch.ones(1)}, tmp_path / "0.safetensors")
    make(tmp_path / file)
    with pytest.raises(ValueError, match=rf"{file}|0\.safetensors, which lacks"):
        fm.load_layer(tmp_path, 1)


@pytest.mark.parametrize("prefix", ["", "model.layers.3.self_attn"])
@pytest.mark.parametrize("change", [{}, {"query_rank": None}, {"bias": False}])
def test_a_state_dict_goes_round(prefix, change):
    params = make_params(config=replace(CONFIG, **change))
    state = params.to_state_dict(prefix)
    assert_same(fm.LayerParams.from_state_dict(params.config, state, prefix), params)
    assert any(tensor is params.o for tensor in state.values())


def test_a_rank_without_the_output_bias_gives_zeros():
    share = fm.split_heads(make_params(), 1, 2)
    back = fm.LayerParams.from_state_dict(share.config, share.to_state_dict())
    assert_same(back, replace(share, o_bias=torch.zeros(24)))


def test_a_config_that_was_pickled_without_a_block_size_has_the_usual_one():
    old = replace(CONFIG)
    del vars(old)["weight_block_size"]
    restored = pickle.loads(pickle.dumps(old))
    assert replace(restored).weight_block_size == (128, 128) and repr(restored) == repr(CONFIG)
