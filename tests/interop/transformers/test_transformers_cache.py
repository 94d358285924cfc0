"""The paged cache behind the cache interface of transformers."""

import copy

import pytest
import torch

pytest.importorskip("transformers")

from transformers import DynamicCache

from funcmla.interop.transformers import PagedCache, table
from tests.tiny_models import (
    RENAMED_ARGUMENTS,
    assert_close,
    cache_of,
    feed,
    inputs,
    models,
    without_gradients,
)

__all__ = ["models", "without_gradients"]  # fixtures
pytestmark = RENAMED_ARGUMENTS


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
    # The stock expansion reshapes by this width, so it would now raise.
    model.model.layers[0].self_attn.v_head_dim = None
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
