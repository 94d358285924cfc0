"""Patched models whose cache is spread over ranks."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")

from transformers import DynamicCache

import funcmla as fm
from funcmla.interop.transformers import patch
from funcmla.testing import simulate_ranks
from tests.tiny_models import (
    RENAMED_ARGUMENTS,
    assert_close,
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

# With pages of 4, the interleave divides a page, equals it, straddles it, or covers two.
layouts = pytest.mark.parametrize(("world", "interleave"), [(2, 1), (3, 2), (3, 4), (2, 3), (3, 8)])


def on_ranks(stock, run, world=2, interleave=1):
    options = {"max_keys": 24, "interleave": interleave}
    return simulate_ranks(world, lambda group: run(patched(stock, group=group, **options)))


@layouts
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_equals_one_rank(models, world, interleave, beams, device):
    ids, mask = inputs("left", device)
    options = {"max_new_tokens": 9, "num_beams": beams, "output_logits": True}

    def generate(model):
        return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)

    alone, ranks = generate(models[1]), on_ranks(models[0], generate, world, interleave)
    for rank, found in enumerate(ranks):
        assert found.sequences.tolist() == alone.sequences.tolist()
        assert_close(found.logits, alone.logits)
        # Ranks that differed in one bit could choose different tokens.
        assert torch.equal(torch.stack(found.logits), torch.stack(ranks[0].logits))
        assert cache_of(found).history.table.shard == fm.Shard(rank, world, interleave)


@pytest.mark.parametrize("padding", ["right", "holes"])
def test_any_padding_in_pieces_without_a_cache_and_from_a_stock_cache(models, padding, device):
    stock, (ids, mask) = models[0], inputs(padding, device)
    expected = models[1](ids, attention_mask=mask).logits

    def run(model):
        filled = DynamicCache()
        feed(stock, filled, ids, mask, 13)
        assert_close(feed(model, filled, ids, mask, 20, 21), expected[:, 13:])
        assert_close(model(ids, attention_mask=mask, use_cache=False).logits, expected)
        return feed(model, DynamicCache(), ids, mask, 1, 5, 6, 18, 21)

    assert_close(on_ranks(stock, run, world=3), [expected] * 3)


@layouts
@pytest.mark.parametrize("cropped", [0, 5])
def test_repeats_diverge_without_touching_each_others_pages(
    models, world, interleave, cropped, device
):
    ids = inputs("none", device)[0].repeat(1, 3)
    mask = torch.ones_like(ids)

    def run(model):
        cache = DynamicCache()
        feed(model, cache, ids[:1], mask[:1], 35)
        cache.batch_repeat_interleave(3)
        if cropped:
            cache.crop(-cropped)
        return feed(model, cache, ids, mask, 36, 63)

    assert_close(on_ranks(models[0], run, world, interleave), [run(models[0])] * world)


def test_a_rank_stores_only_its_share(models, device):
    ids = inputs("none", device)[0].repeat(1, 4)

    def rows_stored(model):
        pages = cache_of(model(ids)).history.layers[0].pages
        return int(pages.any(2).sum()), len(pages)

    rows, pages = rows_stored(models[1])
    assert on_ranks(models[0], rows_stored, world=3) == [(rows // 3, pages // 3)] * 3


def test_what_needs_the_other_ranks_keys_is_refused_and_the_cache_survives(models, device):
    ids, mask = inputs("none", device)
    hiding = mask.clone()
    hiding[1, 2:7] = 0

    def run(model):
        cache = DynamicCache()
        feed(model, cache, ids, mask, 10)
        for name in ("keys", "values"):
            with pytest.raises(ValueError, match="spread over 2 ranks"):
                getattr(cache.layers[0], name)
        with pytest.raises(ValueError, match="hides column 2 of row 1"):
            feed(model, cache, ids, hiding, 15)
        with pytest.raises(ValueError, match="of 2, but the model runs as rank 0 of 1"):
            feed(models[1], cache, ids, mask, 15)
        with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
            feed(model, cache, ids, mask, 15)
        return feed(model, copy.deepcopy(cache), ids, mask, 21)

    assert_close(on_ranks(models[0], run), [models[0](ids).logits[:, 10:]] * 2)


def test_a_copy_shares_the_group_and_a_pickle_leaves_it_behind(models, device):
    ids = inputs("none", device)[0]

    def run(model):
        model(ids)
        return copy.deepcopy(model)(ids), pickle.loads(pickle.dumps(model))(ids)

    for outputs in on_ranks(models[0], run):
        assert [cache_of(output).history.table.shard.world for output in outputs] == [2, 1]
        assert_close([output.logits for output in outputs], [models[0](ids).logits] * 2)


def test_a_real_process_group_runs_and_survives_copying(tmp_path, monkeypatch):
    stock, ids = build(), inputs("none", "cpu")[0]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        model = patched(stock, group=dist.group.WORLD)
        assert_close(model(ids).logits, stock(ids).logits)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(other(ids).logits, stock(ids).logits)
    finally:
        dist.destroy_process_group()


def test_bad_options_are_refused_before_any_change():
    model = build()
    with pytest.raises(TypeError, match="group must be"):
        patch(model, group=4)
    with pytest.raises(ValueError, match="interleave"):
        simulate_ranks(2, lambda group: patch(model, group=group, interleave=0))
    with pytest.raises(ValueError, match="use 192 or more"):
        simulate_ranks(3, lambda group: patch(model, group=group, max_keys=128))
    assert model.config._attn_implementation != "funcmla"
