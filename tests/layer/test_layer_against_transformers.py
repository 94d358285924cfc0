"""The layer equals transformers' attention modules, given the same config.json and weights."""

import copy
import importlib

import pytest
import torch

import funcmla as fm
from funcmla.layer.hf_models import MODELS

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:This mistral4")

SIZES = {
    "hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 20,
    "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 24,
    "max_position_embeddings": 163840, "rms_norm_eps": 1e-2,
}  # fmt: skip
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
V3_YARN = YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
DIVISORS = [1.06, 1.12, 1.26, 1.54, 2.09, 3.14, 4.94, 7.52]
# transformers 5.17 fails without a factor.
LONGROPE = {"type": "longrope", "factor": 1.0, "short_factor": DIVISORS, "long_factor": DIVISORS}
MISTRAL = V3_YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.1}
CASES = {
    "v2": ("deepseek_v2", {"attention_bias": True}),
    "v2-lite": (
        "deepseek_v2",
        {"q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "v3": ("deepseek_v3", {"rope_scaling": V3_YARN, "rope_theta": 10000}),
    "v3-halves": ("deepseek_v3", {"rope_interleave": False, "rope_scaling": None}),
    "v3-bias-no-rank": ("deepseek_v3", {"attention_bias": True, "q_lora_rank": None}),
    "v3-bare-yarn": ("deepseek_v3", {"rope_scaling": YARN}),
    "v3-unequal-mscales": ("deepseek_v3", {"rope_scaling": V3_YARN | {"mscale_all_dim": 0.5}}),
    "v3-one-mscale": ("deepseek_v3", {"rope_scaling": YARN | {"mscale_all_dim": 0.8}}),
    "v3-new-style": (
        "deepseek_v3",
        {
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 3e5, "factor": 2.5, "attention_factor": 0.9,
                "truncate": False, "beta_fast": 8, "beta_slow": 2, "mscale_all_dim": 1.0,
            }
        },
    ),
    "kimi-k2": (
        "kimi_k2",
        {"rope_theta": 50000.0, "rope_scaling": V3_YARN | {"factor": 32.0, "beta_fast": 1.0}},
    ),
    "minicpm3": ("minicpm3", {"v_head_dim": None, "rope_scaling": LONGROPE}),
    "minicpm3-stretched": (
        "minicpm3",
        {"rope_scaling": LONGROPE | {"factor": 4.0, "original_max_position_embeddings": 16}},
    ),
    "minicpm3-yarn": ("minicpm3", {"attention_bias": True, "rope_scaling": V3_YARN}),
    "glm": ("glm4_moe_lite", {"rope_theta": 1e6}),
    "youtu": ("youtu", {}),
    "axk1": ("axk1", {"rope_scaling": V3_YARN}),
    "mistral4": ("mistral4", {"rope_parameters": MISTRAL}),
    "longcat": ("longcat_flash", {"head_dim": 16}),
    "sarvam": ("sarvam_mla", {"rope_scaling": V3_YARN | {"type": "deepseek_yarn"}}),
}  # fmt: skip


def stock(kind, entries, device):
    """transformers' config, and its attention over a whole sequence at given positions."""
    known_as = "deepseek_v3" if kind == "kimi_k2" else kind
    if known_as not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    config = transformers.AutoConfig.for_model(known_as, **copy.deepcopy(entries))
    config._attn_implementation = "eager"
    family = "deepseek_v3" if kind == "sarvam_mla" else known_as
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")

    def find(*endings):
        (found,) = (value for name, value in vars(code).items() if name.endswith(endings))
        return found

    torch.manual_seed(0)
    module, rotary = find("Attention", "MLA")(config, 0), find("RotaryEmbedding")(config)
    for parameter in module.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += torch.randn_like(parameter) / 4
        else:
            parameter.normal_(std=parameter.shape[1] ** -0.5)
    module.to(device).eval(), rotary.to(device)

    def attend(hidden, first_position):
        positions = first_position + torch.arange(len(hidden), device=device)[None]
        return module(
            hidden[None],
            attention_mask=hidden.new_full((1, 1, len(hidden), len(hidden)), -torch.inf).triu(1),
            position_embeddings=rotary(hidden, positions),
            position_ids=positions,
        )[0][0]

    return config, module.state_dict(), attend


def zeros(config, pages, page_size, device):
    rows = torch.zeros(pages, page_size, config.latent_dim + config.rope_dim, device=device)
    return fm.Cache(rows, latent_dim=config.latent_dim, rope_dim=config.rope_dim)


@pytest.mark.parametrize("name", CASES)
def test_chunked_prefill_then_decode(device, name):
    kind, changes = CASES[name]
    their_config, state, theirs = stock(kind, SIZES | changes, device)
    config = fm.LayerConfig.from_hf({"model_type": kind} | SIZES | changes)
    assert fm.LayerConfig.from_hf(their_config) == config
    params = fm.LayerParams.from_state_dict(config, state)
    sequences = torch.randn(2, 30, 48, device=device)
    expected = [theirs(sequence, 0) for sequence in sequences]

    cache, table = zeros(config, 8, 8, device), [[5, 0, 3, 6], [2, 7, 1, 4]]
    chunked, done = fm.chunked(fm.attention(config.scale), 8), [0, 0]
    for stops, attend in ([17, 4], chunked), ([28, 21], None), ([29, 22], None), ([30, 23], None):
        spans = list(map(slice, done, stops))
        batch = fm.host_batch([span.stop - span.start for span in spans], stops, table)
        hidden, wanted = (
            torch.cat([x[span] for x, span in zip(whole, spans, strict=True)])
            for whole in (sequences, expected)
        )
        out, cache = fm.mla_layer(params, hidden, cache, batch, attend=attend)
        torch.testing.assert_close(out, wanted, atol=1e-5, rtol=0)
        done = stops


@pytest.mark.parametrize("name", ["v2", "v3", "v3-new-style", "kimi-k2", "minicpm3", "mistral4"])
def test_large_positions(device, name):
    """One bit's difference in a frequency would show here. A mask hides the keys before `first`."""
    (kind, changes), first = CASES[name], 131_072
    their_config, state, theirs = stock(kind, SIZES | changes, device)
    params = fm.LayerParams.from_state_dict(fm.LayerConfig.from_hf(their_config), state)
    hidden = torch.randn(6, 48, device=device)
    recent = fm.attention(params.config.scale, mask_mod=lambda r, h, q_pos, k_pos: k_pos >= first)
    batch = fm.host_batch([6], [first + 6], [[0] * (first // 1024) + [1]])
    cache = zeros(params.config, 2, 1024, device)
    out, _ = fm.mla_layer(params, hidden, cache, batch, attend=fm.absorb(recent))
    torch.testing.assert_close(out, theirs(hidden, first), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_a_sparse_models_layers_match_past_k_keys(device, tmp_path, kind):
    """With few index heads, keys that all of them score 0 would tie at the cut."""
    entries = SIZES | {
        "vocab_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "initializer_range": 0.15,
        "index_topk": 6, "index_n_heads": 24, "index_head_dim": 32, "rope_scaling": dict(V3_YARN),
    }  # fmt: skip
    entries |= {"index_topk_pattern": "FSF"} if kind == "glm_moe_dsa" else {}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **entries))
    for vector in (x for x in model.requires_grad_(False).parameters() if x.ndim == 1):
        vector += torch.randn_like(vector) / 4
    model.save_pretrained(tmp_path)
    seen = []
    for layer in model.layers:
        layer.self_attn.register_forward_hook(
            lambda _, __, named, out: seen.append((named["hidden_states"][0], out[0][0])),
            with_kwargs=True,
        )
    model.to(device).eval()(inputs_embeds=torch.randn(1, 30, 48, device=device))

    layers = [fm.load_layer(tmp_path, i, device=device) for i in range(3)]
    assert (layers[1].config.index_heads is None) == (kind == "glm_moe_dsa")
    caches = [zeros(params.config, 4, 8, device) for params in layers]
    index_caches = [fm.Cache(x.pages[..., :32].clone(), latent_dim=32, rope_dim=0) for x in caches]
    for start, stop in (0, 4), (4, 17), (17, 29), (29, 30):
        batch = fm.host_batch([stop - start], [stop], [[2, 0, 3, 1]])
        for params, cache, keys, pair in zip(layers, caches, index_caches, seen, strict=True):
            hidden, expected = (x[start:stop] for x in pair)
            if params.config.index_heads:
                batch, _ = fm.index_layer(params, hidden, keys, batch, donate=True)
            out, _ = fm.mla_layer(params, hidden, cache, batch, donate=True)
            torch.testing.assert_close(out, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "entries",
    [
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 0},
        {"index_topk_freq": 2, "index_topk_pattern": "FFSSFSSSF"},
        {"index_topk_pattern": "F" * 9, "indexer_types": ["full"] + ["shared"] * 8},
    ],
)
def test_the_same_layers_share_a_selection(entries):
    entries = {"model_type": "glm_moe_dsa", "num_hidden_layers": 9} | entries
    types = transformers.AutoConfig.for_model(**entries).indexer_types
    found = [fm.LayerConfig.from_hf(entries, layer=i).index_heads for i in range(10)]
    assert found == [32 if kind == "full" else None for kind in [*types, "full"]]


@pytest.mark.parametrize("kind", ["deepseek_v3", "longcat_flash"])
def test_what_save_pretrained_writes_is_loaded(tmp_path, kind):
    rest = {
        "vocab_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_layers": 2,
        "first_k_dense_replace": 4, "ffn_hidden_size": 8, "expert_ffn_hidden_size": 8,
        "n_routed_experts": 2, "zero_expert_num": 1, "head_dim": 16, "rope_scaling": dict(V3_YARN),
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(kind, **SIZES | rest)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    params = fm.load_layer(tmp_path, 3)
    module = [module for module in model.modules() if hasattr(module, "kv_b_proj")][3]
    assert params.config == fm.LayerConfig.from_hf(config)
    assert torch.equal(params.q_b, module.q_b_proj.weight)


@pytest.mark.parametrize("kind", MODELS)
def test_an_absent_entry_means_what_it_does_to_transformers(kind):
    known_as = "deepseek_v3" if kind == "kimi_k2" else kind
    if known_as not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    # Without a factor, YaRN depends on max_position_embeddings.
    stretched = {
        "rope_scaling": {"type": "yarn", "factor": None, "original_max_position_embeddings": 64}
    }
    for entries in [{}, stretched][: 1 + (kind != "mistral4")]:
        theirs = transformers.AutoConfig.for_model(known_as, **copy.deepcopy(entries))
        config = fm.LayerConfig.from_hf({"model_type": kind} | entries)
        assert config == fm.LayerConfig.from_hf(theirs)
        named = {"architectures": [f"{MODELS[kind].architecture}ForCausalLM"]}
        assert config == fm.LayerConfig.from_hf(named | entries)
        assert type(theirs).__name__ == f"{MODELS[kind].architecture}Config"
