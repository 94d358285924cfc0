"""A change to what a patched model skips gives stock's logits, or an error that names it."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize

pytest.importorskip("transformers")

import transformers

from funcmla.interop.transformers import expansion, patch, patching
from funcmla.interop.transformers.models import DENSE, attention_modules
from funcmla.interop.transformers.replayable import contents
from funcmla.layer import hf_models
from tests.tiny_models import (
    KINDS,
    RENAMED_ARGUMENTS,
    assert_close,
    build,
    cache_of,
    inputs,
    models,
    patched,
    without_gradients,
)

__all__ = ["models", "without_gradients"]  # fixtures
pytestmark = RENAMED_ARGUMENTS


def times(factor, function):
    @functools.wraps(function)
    def changed(*arguments):
        result = function(*arguments)
        return (result[0], result[1] * factor) if type(result) is tuple else result * factor

    return changed


def change(how, attention, factor, monkeypatch, request):
    linear = attention.kv_b_proj
    if how in ("instance forward", "instance _call_impl"):
        name = how.split()[1]
        setattr(linear, name, times(factor, getattr(linear, name)))
    elif how == "class forward":
        monkeypatch.setattr(nn.Linear, "forward", times(factor, nn.Linear.forward))
    elif how == "functional":
        monkeypatch.setattr(nn.functional, "linear", times(factor, nn.functional.linear))
    elif how == "subclass __call__":
        linear.__class__ = type(
            "Own", (nn.Linear,), {"__call__": times(factor, nn.Linear.__call__)}
        )
    elif how == "global hook":
        hook = register_module_forward_hook(lambda m, x, y: y * factor if m is linear else None)
        request.addfinalizer(hook.remove)
    elif how == "global pre-hook":
        hook = register_module_forward_pre_hook(lambda m, x: x[0] * factor if m is linear else None)
        request.addfinalizer(hook.remove)
    elif how == "instance expand_kv":
        attention.expand_kv = times(factor, attention.expand_kv)
    else:
        kind = type(attention)
        monkeypatch.setattr(kind, "expand_kv", times(factor, kind.expand_kv))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.parametrize(
    "how",
    [
        "instance forward", "instance _call_impl", "class forward", "functional", "global hook",
        "global pre-hook", "subclass __call__", "instance expand_kv", "class expand_kv",
    ],
)  # fmt: skip
def test_a_change_is_refused_on_a_past_unless_it_only_watches(
    device, how, factor, when, monkeypatch, request
):
    model, ids = build(device=device), inputs("none", device)[0][:, :5]
    expected, layer = model(ids).logits, model.model.layers[0]
    if when == "after":
        assert contents(patch(model).model.layers[0]) is not None
    change(how, layer.self_attn, factor, monkeypatch, request)
    if when == "before":
        patch(model)
    assert contents(layer) is None, "a CUDA graph would skip the comparison"
    if factor == 1:
        assert_close(model(ids).logits, expected)
        return
    with pytest.raises(ValueError, match=r"kv_b_proj of layer 0 .*changes the keys or values"):
        first = model(ids)
        assert (how, when) != ("instance expand_kv", "after"), "it would have been applied twice"
        model(ids[:, :1], past_key_values=cache_of(first))
    if (how, when) != ("instance expand_kv", "after"):
        model.set_attn_implementation("sdpa")
        assert not torch.equal(model(ids).logits, expected)
        assert_close(first.logits, model(ids).logits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:This mistral4")
def test_every_model_may_be_watched_in_bfloat16(device, kind):
    model, ids = patched(build(kind, device)), inputs("none", device)[0][:, :5]
    assert not any(map(expansion.change_to, attention_modules(model)))
    with torch.autocast(device, torch.bfloat16):
        expected = model(ids).logits
        with register_module_forward_hook(lambda *_: None):
            assert torch.equal(model(ids).logits, expected)


def test_a_parametrisation_is_followed(models, device):
    for model in models:
        linear = model.model.layers[0].self_attn.kv_b_proj
        parametrize.register_parametrization(linear, "weight", nn.Softsign())
    ids = inputs("none", device)[0]
    assert_close(models[1](ids).logits, models[0](ids).logits)


def test_an_expansion_that_is_put_back_is_named(models, device):
    del models[1].model.layers[1].self_attn.expand_kv
    with pytest.raises(ValueError, match=r"kv_b_proj of layer 1 .*expand_kv"):
        models[1](inputs("none", device)[0])


def test_what_changes_only_gradients_is_named(models, device):
    model, ids = models[1], inputs("none", device)[0]
    linear = model.model.layers[1].self_attn.kv_b_proj
    with torch.enable_grad():
        calls = []
        with linear.register_full_backward_hook(lambda *_: calls.append(1)):
            (first := model(ids)).logits.sum().backward()
            assert calls == [1]
            with pytest.warns(UserWarning, match="kv_b_proj.*backward hooks"):
                model(ids, past_key_values=cache_of(first))
            linear.forward = lambda x: (x @ linear.weight.T).detach()
        with pytest.raises(ValueError, match="kv_b_proj of layer 1 has had its forward replaced"):
            model(ids, past_key_values=cache_of(first))


@pytest.mark.parametrize("name", ["attention_mask", "position_bias", "is_causal"])
def test_another_pattern_for_one_layer_is_named(models, device, name):
    attention = models[1].model.layers[1].self_attn
    if name == "is_causal":
        attention.is_causal = False
    else:
        given = {name: torch.zeros(3, 1, 21, 21, device=device)}
        attention.register_forward_pre_hook(
            lambda m, a, named: (a, named | given), with_kwargs=True
        )
    with pytest.raises(ValueError, match=f"self_attn of layer 1 .*{name}"):
        models[1](inputs("none", device)[0])


def test_a_layer_from_another_model_must_be_patched_too(models, device):
    (stock, model), (ids, mask) = models, inputs("holes", device)
    expected = model(ids, attention_mask=mask).logits
    model.model.layers[1] = copy.deepcopy(stock.model.layers[1])
    with pytest.raises(ValueError, match=r"self_attn of layer 1 .*patch\(model\) again"):
        model(ids, attention_mask=mask)
    assert_close(patch(model)(ids, attention_mask=mask).logits, expected)


def test_a_graph_does_not_outlive_a_change_to_a_class(models, monkeypatch):
    layer = models[1].model.layers[0]
    before, kind = contents(layer), type(layer.mlp)
    assert contents(layer) == before
    monkeypatch.setattr(kind, "forward", times(2, kind.forward))
    assert contents(layer) != before


def test_the_name_in_the_first_releases_pickles_is_still_there():
    stored = f"c{patching.__name__}\n_keep_latent\n.".encode()
    assert pickle.loads(stored) is expansion.keep_latent


@pytest.mark.parametrize("kind", ["deepseek_v4", "llama", "t5", "vit", "llava"])
def test_other_configs_are_refused_by_name(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    model = nn.Module()
    model.config = transformers.AutoConfig.for_model(kind)
    with pytest.raises(ValueError, match=f"cannot patch Module: model type .*{DENSE[0]}"):
        patch(model)


def test_mistrals_scale_is_warned_of_once_unless_it_has_been_set(recwarn):
    warnings.simplefilter("always")
    hf_models._warn_of_scales.cache_clear()
    model = build("mistral4")
    modules = attention_modules(model)
    for scale in (0.25, 0.5, 0.5):
        for module in modules:
            module.scaling = scale
        patch(model)
    (message,) = (str(found.message) for found in recwarn if "mistral4" in str(found.message))
    assert "is 0.500000" in message and "use 0.250000" in message
