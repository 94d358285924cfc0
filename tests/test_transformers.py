"""Patched models against stock ones: tiny, with random weights."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers")

from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache  # noqa: E402

from funcmla.interop.transformers import PagedCache, patch, table  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`(past_key_values|gradient_checkpointing_enable)`")

KINDS = [
    "axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "longcat_flash", "minicpm3", "mistral4",
    "sarvam_mla", "youtu",
]  # fmt: skip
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


@pytest.mark.parametrize("kind", KINDS)
def test_every_dense_kind_matches_stock(kind, device):
    stock = build(kind, device)
    model = patched(stock)
    ids, mask = inputs("left", device)
    assert model.config._attn_implementation == "funcmla"
    output = model(ids, attention_mask=mask)
    assert isinstance(cache_of(output), PagedCache)
    assert_close(output.logits[mask == 1], stock(ids, attention_mask=mask).logits[mask == 1])
    for beams in (1, 3):
        result = assert_same_tokens((stock, model), ids, attention_mask=mask, num_beams=beams)
        assert isinstance(cache_of(result), PagedCache)


@pytest.mark.parametrize("padding", MASKS)
def test_any_padding_matches_stock_whole_and_in_pieces(models, padding, device):
    stock, model = models
    ids, mask = inputs(padding, device)
    sees_a_key = mask.cumsum(1) > 0
    expected = stock(ids, attention_mask=mask).logits[sees_a_key]
    whole = model(ids, attention_mask=mask, use_cache=False)
    assert list(whole) == ["logits"]
    assert whole.logits.isfinite().all()
    assert_close(whole.logits[sees_a_key], expected)
    assert_close(feed(model, DynamicCache(), ids, mask, 1, 5, 6, 18, 21)[sees_a_key], expected)
    assert_same_tokens(models, ids, attention_mask=mask)


def test_a_first_chunk_of_nothing_but_padding(models, device):
    stock, model = models
    ids, mask = (x[1:] for x in inputs("left", device))
    expected = stock(ids, attention_mask=mask).logits[mask == 1]
    assert_close(feed(model, DynamicCache(), ids, mask, 3, 5, 21)[mask == 1], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 5},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 14},
    ],
    ids=str,
)
def test_generate_options(models, options, device):
    ids, mask = inputs("left", device)
    assert_same_tokens(models, ids, attention_mask=mask, **options)


def test_embeddings_and_positional_arguments(models, device):
    stock, model = models
    ids, mask = inputs("right", device)
    assert_close(model.model(ids, mask)[0], stock.model(ids, mask)[0])
    assert_close(model(ids, return_dict=False)[0], stock(ids).logits)
    assert_same_tokens(models, inputs_embeds=stock.model.embed_tokens(ids), attention_mask=mask)


def test_speculative_decoding_crops_the_cache(models, device):
    ids = inputs("none", device)[0][:1, :7].repeat(1, 3)
    assert_same_tokens(models, ids, prompt_lookup_num_tokens=5, max_new_tokens=16)
    assistant = patched(build("youtu", device))
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assert_same_tokens(models, ids, assistant_model=assistant)


@pytest.mark.parametrize("filled", [0, 13])
def test_a_users_cache_is_paged_in_place(models, filled, device):
    stock, model = models
    ids, mask = inputs("holes", device)
    cache, reference = DynamicCache(config=stock.config), DynamicCache()
    expected = feed(stock, reference, ids, mask, 21)
    if filled:
        feed(stock, cache, ids, mask, filled)
    assert_close(feed(model, cache, ids, mask, 20, 21)[:, 13 - filled :], expected[:, 13:])
    assert isinstance(cache, PagedCache)
    assert cache.get_seq_length() == 21
    for mine, theirs in zip(cache.layers, reference.layers, strict=True):
        assert_close(mine.keys, theirs.keys * mask[:, None, :, None])
        assert_close(mine.values, theirs.values * mask[:, None, :, None])


def test_generate_continues_from_a_copied_cache(models, device):
    stock, model = models
    ids, mask = inputs("left", device)
    cache = cache_of(model(ids[:, :10], attention_mask=mask[:, :10]))
    for user, given in ((model, copy.deepcopy(cache)), (stock, DynamicCache(cache))):
        fresh = DynamicCache()
        feed(stock, fresh, ids, mask, 10)
        options = {"attention_mask": mask, "max_new_tokens": 6}
        expected = stock.generate(ids, past_key_values=fresh, **options)
        assert torch.equal(user.generate(ids, past_key_values=given, **options), expected)
    assert cache.get_seq_length() == 10
    with pytest.raises(ValueError, match="only a patched model"):
        feed(stock, cache, ids, mask, 21)


def test_repeats_share_full_pages_and_diverge_after_a_crop(models, device):
    ids, mask = inputs("none", device)
    logits = []
    for model in models:
        cache = DynamicCache()
        feed(model, cache, ids[:2], mask[:2], 14)
        cache.batch_repeat_interleave(3)
        cache.batch_select_indices(torch.tensor([5, 0, 4]))
        if isinstance(cache, PagedCache):
            pages = cache.history.table.pages
            assert (pages[0] == pages[2]).tolist() == [True, True, True, False]
        cache.crop(-8)
        logits.append(feed(model, cache, ids, mask, 7, 21))
    assert_close(logits[1], logits[0])
    cache.reset()
    assert_close(feed(model, cache, ids[:1], mask[:1], 9), models[0](ids[:1, :9]).logits)


def test_a_mask_may_hide_cached_tokens_but_not_reveal_them(models, device):
    ids, mask = inputs("none", device)
    hiding = mask.clone()
    hiding[1, 2:7] = 0
    logits = []
    for model in models:
        cache = DynamicCache()
        feed(model, cache, ids, mask, 10)
        logits.append(feed(model, cache, ids, hiding, 15))
    assert_close(logits[1], logits[0])
    with pytest.raises(ValueError, match="column 2 of row 1 was masked earlier"):
        feed(model, cache, ids, mask, 21)


def test_decode_builds_one_batch_a_step_and_rarely_moves_the_pages(models, device, monkeypatch):
    model, batches, buffers = models[1], [], []
    real = table.host_batch
    monkeypatch.setattr(table, "host_batch", lambda *a, **k: batches.append(a) or real(*a, **k))
    model.model.layers[0].self_attn.kv_b_proj.forward = lambda _: pytest.fail("history expanded")
    ids = inputs("none", device)[0].repeat(1, 4)
    cache = cache_of(model(ids))
    for step in range(60):
        model(ids[:, step : step + 1], past_key_values=cache)
        buffers.append(cache.history.layers[0].pages)
    assert len(batches) == 61
    assert len({pages.data_ptr() for pages in buffers}) <= 3


def test_a_failed_forward_leaves_the_cache_as_it_was(models, device):
    stock, model = models
    ids, mask = inputs("none", device)
    cache = DynamicCache()
    feed(model, cache, ids, mask, 6)
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feed(model, cache, ids.flip(0), mask, 21)
    hook.remove()
    assert_close(feed(model, cache, ids, mask, 21), stock(ids).logits[:, 6:])


@pytest.mark.parametrize("how", ["no cache", "cache", "checkpointing"])
def test_gradients_match_stock(models, how, device):
    ids, mask = inputs("right", device)
    for model in models:
        if how == "checkpointing":
            model.train().gradient_checkpointing_enable()
        with torch.enable_grad():
            if how == "cache":
                logits = feed(model, DynamicCache(), ids, mask, 6, 7, 21)
            else:
                logits = model(ids, attention_mask=mask, use_cache=how != "no cache").logits
            nn.functional.cross_entropy(logits.transpose(1, 2), ids).backward()
    expected, found = ({n: p.grad for n, p in model.named_parameters()} for model in models)
    assert expected["model.layers.0.self_attn.kv_b_proj.weight"].abs().max() > 1e-3
    assert_close(found, expected)


def test_one_cache_passes_through_every_autograd_mode(models, device):
    stock, model = models
    ids, mask = inputs("none", device)
    cache, expected = DynamicCache(), stock(ids).logits
    modes = [torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode] * 2
    for column, mode in enumerate(modes):
        with mode():
            assert_close(feed(model, cache, ids, mask, column + 1)[:, 0], expected[:, column])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_no_more_than_stock(dtype, autocast, device):
    # No experts: one flipped routing decision would outweigh all the rounding.
    stock = build("youtu", device)
    ids, mask = inputs("right", device)
    exact, errors = stock(ids, attention_mask=mask).logits, []
    for model in (copy.deepcopy(stock), patched(stock)):
        with torch.autocast(device, dtype, enabled=autocast):
            logits = feed(model if autocast else model.to(dtype), DynamicCache(), ids, mask, 20, 21)
        assert logits.dtype == dtype
        errors.append((logits - exact).norm())
    assert errors[1] < 1.5 * errors[0]


def test_patching_touches_no_other_model(device):
    model = build(device=device)
    sibling = type(model)(model.config).to(device).eval()
    sibling.load_state_dict(model.state_dict())
    ids = inputs("none", device)[0]
    expected = sibling(ids).logits
    assert patch(patch(model), page_size=2) is model
    output = model(ids)
    assert cache_of(output).history.table.page_size == 2
    assert_close(output.logits, expected)
    assert type(cache_of(sibling(ids))) is DynamicCache
    assert torch.equal(sibling(ids).logits, expected)
    model.set_attn_implementation("sdpa")
    assert torch.equal(model(ids).logits, expected)


def test_copies_and_checkpoints_of_a_patched_model(models, device, tmp_path):
    stock, model = models
    ids = inputs("none", device)[0]
    model.save_pretrained(tmp_path)
    assert not any(b"funcmla" in path.read_bytes() for path in tmp_path.iterdir())
    torch.save(model, pickled := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    model.model.layers[0].self_attn.kv_b_proj.weight.zero_()
    for other in copies:
        assert isinstance(cache_of(other(ids)), PagedCache)
    for other in (*copies, AutoModelForCausalLM.from_pretrained(tmp_path).to(device)):
        assert_close(other(ids).logits, stock(ids).logits)


def test_a_multimodal_wrapper_has_its_text_model_patched(device):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = transformers.Mistral3Config(
        text_config=build("mistral4").config,
        vision_config=transformers.PixtralVisionConfig(**vision, num_attention_heads=2),
        image_token_index=1,
    )
    stock = transformers.Mistral3ForConditionalGeneration(config).to(device).eval()
    ids, mask = inputs("left", device)
    result = assert_same_tokens((stock, patched(stock)), ids, attention_mask=mask)
    assert isinstance(cache_of(result), PagedCache)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v32", "kimi_linear", "mistral_large4_text"])
def test_other_models_are_refused_by_name_and_unchanged(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(AutoConfig.for_model(kind))
    config, before = model.config, [set(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=f"model type '{kind}'"):
        patch(model)
    assert model.config is config
    assert config._attn_implementation != "funcmla"
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    "options", [{"page_size": 0}, {"max_keys": 63}, {"backend": "cuda"}, {"page_size": 1.5}]
)
def test_bad_options_are_refused_before_any_change(options):
    model = build()
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        patch(model, **options)
    assert type(cache_of(model(inputs("none", "cpu")[0]))) is DynamicCache


@pytest.mark.parametrize("fault", ["is a .*Sequential", "has a bias", "dtype", "forward hooks"])
def test_kv_b_proj_must_be_a_plain_weight_at_patch_and_after(models, fault, device):
    for model in models:
        attention = model.model.layers[1].self_attn
        linear = attention.kv_b_proj
        if fault == "has a bias":
            linear.bias = nn.Parameter(linear.weight[:, 0].clone())
        elif fault == "dtype":
            linear.to(torch.float8_e4m3fn)
        elif fault == "forward hooks":
            linear.register_forward_hook(lambda module, args, out: 2 * out)
        else:
            attention.kv_b_proj = nn.Sequential(linear)
    with pytest.raises(ValueError, match=f"kv_b_proj of layer 1 .*{fault}"):
        patch(models[0])
    assert models[0].config._attn_implementation != "funcmla"
    with pytest.raises(ValueError, match=f"kv_b_proj of layer 1 .*{fault}"):
        models[1](inputs("none", device)[0])


def test_what_cannot_be_honoured_raises(models, device):
    model, (ids, mask) = models[1], inputs("none", device)
    restarting = torch.arange(21, device=device)[None] % 8
    for message, arguments in {
        "2-D padding mask": {"attention_mask": mask[:, None, None].expand(3, 1, 21, 21).bool()},
        r"must be \[3, 21\]": {"attention_mask": mask[:, :5]},
        "packed sequences .position_ids": {"position_ids": restarting, "use_cache": False},
        "packed sequences .cu_seq": {"cu_seq_lens_q": torch.tensor([0, 8, 21])},
        "is_causal=False": {"is_causal": False},
        "output_attentions": {"output_attentions": True},
        "holds 2 sequences": {"past_key_values": cache_of(model(ids[:2]))},
        "this model filled": {"past_key_values": cache_of(models[0](ids[:2]))},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **arguments)
    with pytest.raises(TypeError, match="cannot use a StaticCache"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ValueError, match="attention dropout"):
        patched(build(device=device, attention_dropout=0.1)).train()(ids)
    with pytest.raises(ValueError, match="only inside a patched model"):
        type(model)(model.config).to(device)(ids)
    with pytest.raises(TypeError, match="must be a transformers model"):
        patch(nn.Linear(2, 2))


def test_the_import_names_the_extra_when_transformers_is_missing():
    code = "import sys; sys.modules['transformers'] = None; import funcmla.interop.transformers"
    root = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert "ImportError" in result.stderr
    assert "funcmla[transformers]" in result.stderr
