"""Patched sparse and hybrid models give the logits and tokens of stock ones, past k keys."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("transformers")

import transformers
from transformers import DynamicCache

from funcmla.interop.transformers import PagedCache, models, patch
from funcmla.interop.transformers.replayable import contents
from funcmla.testing import simulate_ranks
from tests.tiny_models import (
    MASKS,
    RENAMED_ARGUMENTS,
    assert_close,
    assert_same_tokens,
    cache_of,
    feed,
    inputs,
    patched,
    without_gradients,
)
from tests.tiny_sparse_models import HYBRID, SPARSE, K, build

__all__ = ["without_gradients"]  # a fixture
pytestmark = RENAMED_ARGUMENTS
KINDS = [*SPARSE, *HYBRID]


def each_kind(*always, without=()):
    """Runs the other kinds only in the thorough profile."""
    kinds = [
        pytest.param(kind, marks=[pytest.mark.thorough] * (kind not in always))
        for kind in KINDS
        if kind not in without
    ]
    return pytest.mark.parametrize("kind", kinds)


def new_cache(model):
    return DynamicCache(config=model.config)


def test_every_type_has_a_tiny_model():
    assert {x.removesuffix("_text") for x in KINDS} == {
        x.removesuffix("_text") for x in models.SPARSE + models.HYBRID
    }


@each_kind(*KINDS)
def test_every_kind_matches_stock_with_left_padding_and_beams(kind, device):
    stock = build(kind, device)
    model, (ids, mask) = patched(stock), inputs("left", device)
    expected = stock(ids, attention_mask=mask).logits[mask == 1]
    output = model(ids, attention_mask=mask)
    assert isinstance(cache_of(output), PagedCache)
    assert_close(output.logits[mask == 1], expected)
    options = {"attention_mask": mask, "num_beams": 2, "max_new_tokens": 5, "output_logits": True}
    results = [
        each.generate(ids, return_dict_in_generate=True, **options) for each in (stock, model)
    ]
    assert results[1].sequences.equal(results[0].sequences)
    assert_close(results[1].logits, results[0].logits)


@each_kind("glm_moe_dsa", "glm5_next")
@pytest.mark.parametrize(
    "padding", [pytest.param(x, marks=[pytest.mark.thorough] * (x != "holes")) for x in MASKS]
)
def test_any_padding_matches_stock_whole_and_in_pieces(kind, padding, device):
    stock = build(kind, device)
    model, (ids, mask) = patched(stock), inputs(padding, device)
    if (kind, padding) == ("dots3_note_text", "holes"):
        with pytest.raises(ValueError, match=r"row 0 .* padding between real tokens"):
            model(ids, attention_mask=mask)
        return
    # Stock gives a padding query in a sliding window some keys.
    compared = mask == 1 if kind == "dots3_note_text" else mask.cumsum(1) > 0
    whole = model(ids, attention_mask=mask, use_cache=False).logits
    assert_close(whole[compared], stock(ids, attention_mask=mask).logits[compared])
    # A linear layer's results depend on which steps have a single token.
    expected, found = (feed(x, new_cache(x), ids, mask, 2, 5, 6, 18, 21) for x in (stock, model))
    assert_close(found[compared], expected[compared])


@pytest.mark.kernels
@each_kind(without=HYBRID)
def test_portable_kernels_match_stock(kind, device):
    stock, (ids, mask) = build(kind, device), (x[:2] for x in inputs("left", device))
    both = stock, patched(stock, backend="triton", page_size=16, max_keys=32)
    expected, found = (feed(x, new_cache(x), ids, mask, 20, 21)[mask == 1] for x in both)
    assert_close(found, expected)


def test_pools_without_their_tail(device):
    stock = build("glm5_next", device, index_kpool_always_select_tail=False)
    model, (ids, mask) = patched(stock), inputs("none", device)
    assert_close(feed(model, DynamicCache(), ids, mask, 3, 7, 21), stock(ids).logits)


@each_kind("mistral_large4", "kimi_linear")
def test_a_cache_that_stock_filled_is_continued(kind, device):
    stock = build(kind, device)
    model, (ids, mask), cache = patched(stock), inputs("left", device), new_cache(stock)
    feed(stock, cache, ids, mask, 9, 13)
    if kind in ("dots3_note_text", "glm5_next"):
        with pytest.raises(ValueError, match="dropped or pooled"):
            feed(model, cache, ids, mask, 21)
        return
    expected, real = feed(stock, copy.deepcopy(cache), ids, mask, 21), mask[:, 13:] == 1
    assert_close(feed(model, cache, ids, mask, 21)[real], expected[real])


@each_kind("deepseek_v32", "glm5_next")
def test_speculative_decoding_crops_the_cache(kind, device):
    if kind in HYBRID:
        pytest.importorskip("transformers", minversion="5.27")
    stock, ids = build(kind, device), inputs("none", device)[0][:1, :7].repeat(1, 3)
    # Stock does not speculate here: its crop loses the index keys of a layer that shares its rows.
    found = patched(stock).generate(ids, max_new_tokens=7, prompt_lookup_num_tokens=5)
    assert found.equal(stock.generate(ids, max_new_tokens=7))


@each_kind("kimi_linear")
def test_requests_can_be_repeated_and_the_cache_reset(kind, device):
    stock = build(kind, device)
    model, (ids, mask), cache = patched(stock), inputs("none", device), DynamicCache()
    expected = stock(ids).logits
    feed(model, cache, ids, mask, 10)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0, 1]))
    found = feed(model, pickle.loads(pickle.dumps(cache)), ids[[2, 0, 0]], mask, 21)
    assert_close(found, expected[[2, 0, 0], 10:])
    cache.reset()
    assert_close(feed(model, cache, ids, mask, 21), expected)


def test_layers_store_only_what_they_own(device):
    model = patched(build("mistral_large4", device))
    stored = cache_of(model(inputs("none", device)[0])).history.layers
    assert set(stored) == {0, 1, *(("index keys", layer) for layer in (0, 1, 3))}


class Largest(TorchDispatchMode):
    """Finds the largest length that two axes of one tensor both reach."""

    side = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.ndim > 1:
                self.side = max(self.side, sorted(x.shape)[-2])
        return result


@each_kind("glm_moe_dsa", "dots3_note_text")
def test_no_tensor_has_an_entry_for_each_token_and_key(kind, device):
    stock, sides = build(kind, device, index_head_dim=8, index_n_heads=16), []
    ids = torch.randint(2, 97, (1, 200), device=device)
    mask = (torch.arange(200, device=device) > 2)[None]
    for model in (stock, patched(stock, max_keys=64)):
        with Largest() as largest:
            model(ids, attention_mask=mask)
        sides.append(largest.side)
    assert sides[0] >= 200 and sides[1] < 197


@each_kind("hy_v4")
@pytest.mark.parametrize("checkpointing", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_gradients_match_stock(kind, checkpointing, device):
    stock, (ids, mask), gradients = build(kind, device), inputs("left", device), []
    for model in (stock, patched(stock)):
        if checkpointing:
            model.train().gradient_checkpointing_enable()
        with torch.enable_grad():
            logits = model(ids, attention_mask=mask, use_cache=not checkpointing).logits
            logits[mask == 1].square().mean().backward()
        gradients.append({name: x.grad for name, x in model.named_parameters()})
    assert_close(gradients[1], gradients[0])


@each_kind("hy_v4", without=["glm5_next"])
def test_ranks_give_the_logits_of_stock(kind, device):
    stock, (ids, mask) = build(kind, device), inputs("left", device)

    @torch.no_grad()
    def run(model):
        return feed(model, new_cache(model), ids, mask, 4, 19, 20, 21)[mask == 1]

    on_ranks = simulate_ranks(2, lambda group: run(patched(stock, group=group)))
    assert_close(on_ranks, [run(stock)] * 2)


@each_kind("hy_v4", without=HYBRID)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_chooses_the_keys_that_stock_does(kind, autocast, device):
    stock, (ids, _), chosen = build(kind, device), inputs("none", device), []
    if not autocast:
        stock.bfloat16()
    for model in (stock, patched(stock)):
        indexer = models.attention_modules(model)[0].indexer
        indexer.register_forward_hook(lambda *given: chosen.append(given[2].sort().values))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert model(ids).logits.isfinite().all()
    # Stock rounds its scores under autocast, and leaves dots3's rotated keys unrounded.
    least = 0.9 if autocast or kind == "dots3_note_text" else 1
    assert (chosen[0] == chosen[1]).all(2).float().mean() >= least


def test_going_back_to_stock_and_copying(device):
    stock, (ids, _) = build("glm_moe_dsa", device), inputs("none", device)
    model, expected = patch(patched(stock), page_size=8), stock(ids).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other(ids).logits, expected)
    model.set_attn_implementation("sdpa")
    assert model(ids).logits.equal(expected)


def test_an_indexers_submodules_are_run_and_other_changes_refused(device):
    stock, (ids, _) = build(device=device), inputs("none", device)
    indexer = stock.model.layers[0].self_attn.indexer
    indexer.wk.register_forward_hook(lambda module, arguments, out: out.flip(-1))
    model = patched(stock)
    assert_close(model(ids).logits, stock(ids).logits)
    model.model.layers[0].self_attn.indexer = indexer
    with pytest.raises(ValueError, match=r"indexer of layer 0 .* patch\(model\) again"):
        model(ids)
    indexer.forward = partial(type(indexer).forward, indexer)
    with pytest.raises(ValueError, match="indexer has had its forward replaced"):
        patch(stock)
    assert stock.config._attn_implementation != "funcmla"


def test_an_indexer_that_accelerate_has_wrapped(device):
    stock, (ids, _), calls = build(device=device), inputs("none", device), []
    expected, indexer = stock(ids).logits, stock.model.layers[0].self_attn.indexer
    indexer._old_forward = indexer.forward
    indexer.forward = lambda **named: calls.append(1) or indexer._old_forward(**named)
    assert_close(patch(stock)(ids).logits, expected)
    assert calls == [1]


def test_what_cannot_be_honoured_raises(device):
    stock, (ids, mask) = build(device=device), inputs("none", device)
    model = patched(stock)
    with pytest.raises(ValueError, match="no index keys"):
        model(ids, past_key_values=DynamicCache(cache_of(model(ids))))
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, named: (args, named | {"attention_mask": mask}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="indexer of layer 1 is given an attention_mask"):
        model(ids)


def test_what_pools_cannot_do_is_refused(device):
    stock, (ids, mask) = build("glm5_next", device), inputs("none", device)
    with pytest.raises(ValueError, match="multiple of this model's index_kpool = 4"):
        patch(stock, page_size=2)
    with pytest.raises(ValueError, match="without a group"):
        simulate_ranks(1, lambda group: patch(stock, group=group))
    feed(model := patched(stock), cache := DynamicCache(), ids, mask, 10)
    with pytest.raises(ValueError, match="has pooled"):
        feed(model, cache, ids, mask * (torch.arange(21, device=device) != 3), 11)


def test_a_release_before_5_27_is_refused_for_sparse_models(monkeypatch):
    model = torch.nn.Module()
    model.config = transformers.AutoConfig.for_model("deepseek_v32")
    monkeypatch.setattr(models.transformers, "__version__", "5.17.0")
    with pytest.raises(ValueError, match=r"'deepseek_v32' is sparse.*5\.27 or later.* 5\.17\.0"):
        patch(model)


def test_graphs_cover_index_keys_but_neither_pools_nor_linear_attention():
    layers = patched(build("glm_moe_dsa")).model.layers
    written = [contents(layer.self_attn).layers for layer in layers[:2]]
    assert written == [[0, ("index keys", 0)], [1]]
    layers = patched(build("glm5_next")).model.language_model.layers
    assert [contents(layer.self_attn) is None for layer in layers] == [True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_decode_is_replayed_from_below_k_keys_to_beyond(kind, device, monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(1), replay(g)))
    stock, ids = build(kind, device), inputs("none", device)[0][:, : K - 3]
    for beams in (1, 3):
        assert_same_tokens((stock, patched(stock)), ids, num_beams=beams, max_new_tokens=24)
    assert bool(seen) == (kind != "mistral_large4")
