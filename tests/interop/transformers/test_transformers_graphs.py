"""Replayed decode steps equal eager ones, whatever changes between them."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers")

from transformers import DynamicCache

from tests.tiny_models import (
    KINDS,
    RENAMED_ARGUMENTS,
    assert_close,
    assert_same_tokens,
    build,
    feed,
    inputs,
    models,
    patched,
    without_gradients,
)

__all__ = ["models", "without_gradients"]  # fixtures
pytestmark = [RENAMED_ARGUMENTS, pytest.mark.gpu]


@pytest.fixture
def replays(monkeypatch):
    """One entry for each replay."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(1), replay(g)))
    return seen


def in_step(models, device):
    """`step(*stops)` feeds both models and compares them. Both caches come with it."""
    (ids, mask), caches = inputs("left", device), (DynamicCache(), DynamicCache())
    ids, mask = ids[:2], mask[:2]

    def step(*stops):
        expected, found = (
            feed(*pair, ids, mask, *stops) for pair in zip(models, caches, strict=True)
        )
        assert_close(found[:, -1], expected[:, -1])

    return step, caches


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_replays_while_its_pages_grow(kind, device, replays):
    stock = build(kind, device)
    ids, mask = inputs("left", device)
    for beams in (1, 3):
        options = {"attention_mask": mask, "num_beams": beams, "max_new_tokens": 24}
        assert_same_tokens((stock, patched(stock)), ids, **options)
    assert len(replays) > 2 * 2 * 15


def test_a_dense_layer_is_one_graph_and_experts_stay_eager(models, device, replays, monkeypatch):
    step, called = in_step(models, device)[0], []
    for kind in {type(layer.mlp) for layer in models[1].model.layers}:

        def forward(mlp, *args, stock=kind.forward):
            called.append(mlp)
            return stock(mlp, *args)

        monkeypatch.setattr(kind, "forward", forward)
    step(13, 14)
    called.clear()
    step(15)
    assert [layer.mlp in called for layer in models[1].model.layers] == [False, True]
    assert len(replays) == 2


def test_hidden_states_are_still_reported(models, device):
    options = {"output_hidden_states": True, "max_new_tokens": 5, "return_dict_in_generate": True}
    expected, found = (model.generate(inputs("none", device)[0], **options) for model in models)
    assert_close(found.hidden_states, expected.hidden_states)


def test_graphs_can_be_turned_off(device, replays):
    stock = build(device=device)
    in_step((stock, patched(stock, cuda_graphs=False)), device)[0](10, 11, 12, 13)
    assert not replays


def test_a_table_that_outgrows_its_buffer(device, replays):
    stock, ids = build(device=device), torch.randint(2, 97, (2, 250), device=device)
    assert_same_tokens((stock, patched(stock, max_keys=256)), ids, max_new_tokens=12)
    assert replays


def test_changes_to_the_model_are_seen(models, device, replays):
    step, _ = in_step(models, device)
    step(10, 11, 12)
    modules, called = [model.model.layers[0].self_attn for model in models], []
    for module in modules:
        module.o_proj.weight.mul_(2)
    step(13)
    for module in modules:
        module.o_proj.weight = torch.nn.Parameter(module.o_proj.weight * -3)
    step(14)
    for module in modules:
        module.scaling *= 5
    step(15, 16)
    modules[1].o_proj.register_forward_hook(lambda *_: called.append(1))
    step(17, 18)
    assert len(called) == 2 and replays


def test_changes_to_the_cache_and_the_mode_are_seen(models, device, replays):
    step, caches = in_step(models, device)
    with torch.inference_mode():
        step(10, 11, 12)
    step(13, 14, 17, 18)
    for cache in caches:
        cache.crop(-6)
    step(13)
    with torch.enable_grad():
        step(14)
    step(15, 16)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step(17, 18)
    assert replays


def test_a_cache_with_graphs_is_copied_and_freed_like_any_other(models, device):
    (stock, model), (ids, mask), cache = models, inputs("none", device), DynamicCache()
    feed(model, cache, ids, mask, 10, 11, 12)
    expected = stock(ids).logits[:, 12:15]
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert_close(feed(model, each, ids, mask, 13, 14, 15), expected)
    pages = weakref.ref(cache.history.layers[0].pages)
    gc.disable()
    try:
        del cache, each
        assert pages() is None
    finally:
        gc.enable()


def test_many_generations_reserve_no_more_memory(models, device):
    ids, reserved = inputs("none", device)[0], []
    for _ in range(12):
        models[1].generate(ids, max_new_tokens=4)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


def test_threads_may_sample_at_once(models, device):
    ids = inputs("none", device)[0]
    expected = models[0].generate(ids, max_new_tokens=12, do_sample=False)

    def sample(_):
        return models[1].generate(ids, max_new_tokens=12, do_sample=True, top_k=1)

    with ThreadPoolExecutor(3) as pool:
        assert all(tokens.equal(expected) for tokens in pool.map(sample, range(9)))
