"""What `patch` changes, and what it refuses."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from funcmla.interop.transformers import PagedCache, patch
from tests.tiny_models import (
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


@pytest.mark.parametrize("kind", ["llama", "deepseek_v4"])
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
def test_kv_b_proj_must_be_a_plain_weight_to_attend_to_a_past(models, fault, device):
    ids = inputs("none", device)[0]
    cache = cache_of(models[1](ids))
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
        models[1](ids, past_key_values=cache)
    if fault != "dtype":
        expected = models[0](ids).logits
        assert_close(patch(models[0])(ids).logits, expected)


def test_what_cannot_be_honoured_raises(models, device):
    model, (ids, mask) = models[1], inputs("none", device)
    for message, arguments in {
        "2-D padding mask": {"attention_mask": mask[:, None, None].expand(3, 1, 21, 21).bool()},
        r"must be \[3, 21\]": {"attention_mask": mask[:, :5]},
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
    root = Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert "ImportError" in result.stderr
    assert "funcmla[transformers]" in result.stderr
