"""Patched models under autograd, inference mode and half precision."""

import copy

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

from transformers import DynamicCache

from tests.tiny_models import (
    RENAMED_ARGUMENTS,
    assert_close,
    build,
    feed,
    inputs,
    models,
    patched,
    without_gradients,
)

__all__ = ["models", "without_gradients"]  # fixtures
pytestmark = RENAMED_ARGUMENTS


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
