"""Patched models train as stock ones do: under peft's LoRA, on padded and on packed batches."""

import copy
import warnings

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import transformers
from transformers import DataCollatorWithFlattening, DynamicCache

import funcmla as fm
from funcmla.interop.transformers import patch, unpaged
from funcmla.testing import simulate_ranks
from tests import tiny_sparse_models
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
    patched,
)

pytestmark = [RENAMED_ARGUMENTS, pytest.mark.filterwarnings("ignore:This mistral4")]

DOCUMENTS = [{"input_ids": [(7 * i + n) % 95 + 2 for i in range(n)]} for n in (13, 1, 5, 9)]
TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
OFFSETS = {"return_flash_attn_kwargs": True}


def lora(**options):
    # Random, as an adapter of zeros would hide its own absence.
    defaults = {"r": 4, "target_modules": r".*\.(self_attn|mlps?)(\.\d)?\.\w*proj\w*"}
    return peft.LoraConfig(**defaults | options, init_lora_weights=False)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora(**options))


def both(device, kind="youtu", **options):
    stock = adapted(build(kind, device), **options).train()
    return stock, patched(stock)


def packed(device, **options):
    batch = DataCollatorWithFlattening(**options)(DOCUMENTS)
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def padded(padding, device):
    """The padding has labels too, so its attention counts."""
    ids, mask = inputs(padding, device)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return found | {"loss": loss.detach()}


def step(model, batch, **options):
    torch.manual_seed(3)
    return gradients(model, model(**batch, **options).loss)


def one_by_one(model, device):
    """The packed batch's step, from a forward for each document."""
    losses = []
    for document in DOCUMENTS:
        ids = torch.tensor(document["input_ids"], device=device)
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
    return gradients(model, torch.cat(losses).mean())


@pytest.mark.parametrize("kind", KINDS)
def test_every_model_trains_lora_on_a_packed_batch(kind, device):
    stock, model = both(device, kind)
    expected = one_by_one(stock, device)
    assert any("kv_b_proj.lora_A" in name and x.any() for name, x in expected.items())
    assert_close(step(model, packed(device), use_cache=False), expected)


@pytest.mark.parametrize("padding", MASKS)
def test_padded_batches_with_the_default_cache(padding, device):
    stock, model = both(device)
    assert_close(step(model, padded(padding, device)), step(stock, padded(padding, device)))


@pytest.mark.kernels
def test_padded_and_packed_batches_on_kernels(device):
    stock = adapted(build("youtu", device, num_hidden_layers=1, **TWO_HEADS)).train()
    model, batch = patched(stock, backend="triton"), padded("none", device)
    batch["attention_mask"][0, 5:9] = batch["attention_mask"][1, 17:] = 0
    batch["attention_mask"][2, :20] = 0
    for each in (batch, packed(device) | {"use_cache": False}):
        assert_close(step(model, each), step(stock, each))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.3},
        {"use_dora": True, "lora_dropout": 0.3},
        {"lora_bias": True, "bias": "all"},
    ],
    ids=["dropout", "dora", "bias"],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_kinds_of_lora_added_after_patching(options, device):
    stock = build("youtu", device, attention_bias=True)
    stock, model = (adapted(x, **options).train() for x in (stock, patched(stock)))
    assert_close(step(model, padded("right", device)), step(stock, padded("right", device)))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("state", ["one", "two", "disabled", "merged"])
def test_adapters_in_each_state_train_and_generate(state, dora, device):
    stock = adapted(build("youtu", device), use_dora=dora)
    if state == "two":
        stock.add_adapter("other", lora(r=2))
        stock.base_model.set_adapter(["default", "other"])
    elif state == "disabled":
        stock.base_model.disable_adapter_layers()
    elif state == "merged":
        stock.merge_adapter()
    stock.get_input_embeddings().requires_grad_()
    models, (ids, mask) = (stock.eval(), patched(stock)), inputs("left", device)
    assert_same_tokens(models, ids, attention_mask=mask, max_new_tokens=3)
    expected, found = (
        gradients(model, feed(model, DynamicCache(), ids, mask, 15, 21).square().mean())
        for model in models
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lora_dropout": 0.1}, "LoRA dropout"), ({"lora_bias": True}, "adapter with a bias")],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lora_that_is_no_weight_is_refused_on_a_past(options, message, device):
    model, (ids, mask) = both(device, **options)[1], inputs("none", device)
    with pytest.raises(ValueError, match=f"kv_b_proj of layer 0 .*{message}.*cached tokens"):
        feed(model, DynamicCache(), ids, mask, 15, 21)


@torch.no_grad()
def test_an_adapter_for_each_request_runs_only_without_a_past(device):
    (stock, model), ids = (x.eval() for x in both(device)), inputs("none", device)[0]
    names = {"adapter_names": ["default", "__base__", "default"]}
    assert_close((first := model(ids, **names)).logits, stock(ids, **names).logits)
    with pytest.raises(ValueError, match="an adapter for each request"):
        model(ids, past_key_values=cache_of(first), **names)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    stock, model = both(device, lora_dropout=0.3)
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        each.enable_input_require_grads()
    for batch in (packed(device), padded("holes", device)):
        assert_close(step(model, batch), step(stock, batch))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bfloat16_gradients_err_no_more_than_stocks(weights, device):
    models, batch, errors = both(device), packed(device) | {"use_cache": False}, []
    exact = copy.deepcopy(step(models[0], batch))
    for model in models:
        with torch.autocast(device, torch.bfloat16, enabled=weights == torch.float32):
            loss = model.to(weights)(**batch).loss
        found = gradients(model, loss)
        errors.append(torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm())
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize(
    ("options", "use_cache"),
    [
        (OFFSETS, None),
        (OFFSETS | {"return_position_ids": False}, None),
        (OFFSETS | {"return_seq_idx": True}, False),
        ({"return_seq_idx": True}, False),
    ],
)
def test_the_collators_options_keep_documents_apart(options, use_cache, device):
    stock, batch = build("youtu", device), packed(device, **options)
    model, expected = patched(stock), one_by_one(stock, device)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close(step(model, batch, use_cache=use_cache), expected)
    with torch.no_grad():
        output = model(**batch, use_cache=use_cache)
    assert_close(output.loss, expected["loss"])
    assert not any(isinstance(value, DynamicCache) for value in output.values())


def test_several_rows_may_each_be_packed(device):
    (stock, model), ids = both(device), inputs("none", device)[0]
    column = torch.arange(21, device=device)
    for positions in (column[None] % 8, torch.stack([column % 5, column, column % 20])):
        batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
        assert_close(step(model, batch), step(stock, batch))


@pytest.mark.parametrize("cause", ["cache", "mask", "seq_idx"])
def test_documents_that_stock_would_mix_are_mixed_with_a_warning(cause, device):
    stock, model = both(device)
    batch = packed(device, return_position_ids=cause != "seq_idx", return_seq_idx=True)
    batch["use_cache"] = cause == "cache"
    batch["attention_mask"] = torch.ones_like(batch["input_ids"]) if cause == "mask" else None
    with pytest.warns(UserWarning, match="packed sequences.*attend to each other"):
        assert_close(step(model, batch), step(stock, batch))


def test_packing_that_cannot_be_honoured_is_refused(device):
    model, batch = patched(build(device=device)), packed(device, **OFFSETS)
    short = batch["cu_seq_lens_q"][:-1]
    for message, change in {
        "cannot have a cache": {"past_key_values": DynamicCache()},
        "cannot have padding": {"attention_mask": batch["position_ids"] > 0},
        "must be equal": {"cu_seq_lens_k": None},
        "input's 28 tokens": {"cu_seq_lens_q": short, "cu_seq_lens_k": short},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(**batch | change)


@pytest.mark.parametrize("kind", ["kimi_linear", "glm5_next"])
def test_a_hybrid_refuses_packing(kind, device):
    model = patched(tiny_sparse_models.build(kind, device))
    with pytest.raises(ValueError, match="linear attention would carry its state"):
        model(**packed(device, **OFFSETS))


@pytest.mark.parametrize("kind", sorted(set(tiny_sparse_models.SPARSE) - {"glm5_next"}))
def test_sparse_models_train_lora_on_a_packed_batch(kind, device):
    stock = tiny_sparse_models.build(kind, device)
    stock = adapted(stock, target_modules=["kv_a_proj_with_mqa", "kv_b_proj", "wq_b"])
    found = step(patched(stock), packed(device), use_cache=False)
    assert_close(found, one_by_one(stock, device))


@torch.no_grad()
def test_ranks_score_a_packed_batch_under_lora(device):
    stock, batch = both(device)[0], packed(device) | {"use_cache": False}
    for logits in simulate_ranks(2, lambda group: patched(stock, group=group)(**batch).logits):
        assert_close(logits, stock(**batch).logits)


def test_trainer_reaches_stocks_weights(device, tmp_path):
    stock, model = both(device)
    before = copy.deepcopy(stock.state_dict())
    for each in (stock, model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=3, optim="sgd", learning_rate=0.5,
            save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=device == "cpu",
        )  # fmt: skip
        collate = DataCollatorWithFlattening()
        transformers.Trainer(each, arguments, collate, DOCUMENTS).train()
    assert_close(model.state_dict(), stock.state_dict())
    assert max((x - before[name]).abs().max() for name, x in model.state_dict().items()) > 1e-3


class KeepsWhatTheKernelKeeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        ctx.save_for_backward(q, k, v, out.float().clone(), out[..., 0].float().clone())
        return out


def kept_bytes(model, batch):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        model(**batch)
    for weight in model.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def test_padding_keeps_no_more_for_the_backward_pass(device, monkeypatch):
    def stand_in(q, k, v, *starts, **options):
        return fm.State(KeepsWhatTheKernelKeeps.apply(q, k, v), q[..., 0])

    monkeypatch.setattr(unpaged, "varlen_attention", stand_in)
    stock = adapted(build("youtu", device, v_head_dim=16))  # so that sdpa keeps no scores
    expected, model = kept_bytes(stock, padded("none", device)), patch(stock)
    plain, *others = (kept_bytes(model, padded(padding, device)) for padding in MASKS)
    assert max(others) <= plain < 1.2 * expected
