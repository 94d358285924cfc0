"""Patched models give the logits and tokens of stock ones."""

import pytest

pytest.importorskip("transformers")

import transformers
from transformers import DynamicCache

from funcmla.interop.transformers import PagedCache, table
from funcmla.transforms import fold as folding
from funcmla.transforms import sharing_cost
from tests.tiny_models import (
    KINDS,
    MASKS,
    RENAMED_ARGUMENTS,
    assert_close,
    assert_same_tokens,
    build,
    cache_of,
    feed,
    inputs,
    models,
    patched,
    without_gradients,
)

__all__ = ["models", "without_gradients"]  # fixtures
pytestmark = RENAMED_ARGUMENTS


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


@pytest.mark.parametrize("prompts", [1, 2])
def test_beams_attend_to_their_prompt_once_and_samples_do_not(models, prompts, device, monkeypatch):
    """Launches are made free, since no batch this small would be worth sharing."""
    monkeypatch.setattr(sharing_cost, "LAUNCHES", -1.0)
    monkeypatch.setattr(sharing_cost, "IDLE_LAUNCHES", -1.0)
    monkeypatch.setattr(table, "FEWEST_PAIRS", 0)
    monkeypatch.setattr(table, "FEWEST_PAIRS_IN_GRAPHS", 0)
    tasks, fold = [], folding.fold

    def spy(ops, call, planned, *rest):
        if call.weights is None:  # decode has two tasks only if it uses a prefix
            tasks.append(sum(not task.takes(folding.NO_TOKENS) for task in planned))
        return fold(ops, call, planned, *rest)

    for module in ("fold", "shared_prefix"):
        monkeypatch.setattr(f"funcmla.transforms.{module}.fold", spy)
    ids, stock = inputs("none", device)[0][:prompts], models[0]
    models = stock, patched(stock, cuda_graphs=prompts == 1)
    assert_same_tokens(models, ids, do_sample=True, num_return_sequences=3)
    assert 2 not in tasks
    assert_same_tokens(models, ids, num_beams=4, max_new_tokens=14)
    assert 2 in tasks
