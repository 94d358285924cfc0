"""Trained models rewritten exactly as MLA. They say nothing about DeepSeek's accuracy.

FUNCMLA_GSM8K names a GSM8K jsonl file, whose first 8 questions replace the word problems here.
FUNCMLA_ACTIVATIONS names a file of activations, which is written first if it does not exist.
"""

import copy
import importlib
import json
import math
import os
from pathlib import Path

import pytest
import torch

import funcmla as fm
from funcmla.testing import oracle, simulate_ranks
from funcmla.transforms import fold

transformers = pytest.importorskip("transformers")

from funcmla.interop.transformers import patch  # noqa: E402

pytestmark = pytest.mark.hub

PROBLEMS = [
    "A ferry makes 6 crossings a day and carries 45 cars on each. On Sunday it makes only half as "
    "many crossings, and 12 of the places on each stay empty. How many cars cross on Sunday?",
    "Noor plants 7 rows of 9 tulips. Rabbits eat 11 of them. How many tulips are left?",
]
STORY = (
    "The village of Harrow Bend had one bridge, and every spring the river tried to take it away. "
    "The miller kept a record of the floods on the wall of his storeroom: a line of chalk for each "
    "year, with the date beside it. His daughter Ines noticed that the highest lines all followed "
    "winters in which the snow had stayed on the northern ridge until April. She began to walk up "
    "there each March with a marked pole, and wrote the depths in a notebook. After nine years she "
    "could tell the council, three weeks ahead, how high the water would come. At first nobody "
    "listened. Then, in the year of the long frost, she said that the river would rise four feet "
    "above the oldest line on the wall, and the baker, who owed her a favour, moved his flour "
    "upstairs. It rose four feet and two inches. The baker had bread to sell when no one else had, "
    "and the council bought Ines a second pole and a better pair of boots.\n\n"
)
LAYERS = (0, 5, 11, 17, 23, 29)


def example(name):
    with pytest.MonkeyPatch.context() as context:
        context.syspath_prepend(Path(__file__).parents[3] / "examples")
        return importlib.import_module(name)


as_mla = example("as_mla")


def load(name, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    return model.to(device).requires_grad_(False), tokenizer


@pytest.fixture(scope="module")
def smollm2(device):
    return load(as_mla.SMOLLM2, device)


@pytest.fixture(scope="module")
def original(smollm2, device):
    """The arguments of `generate`, and what the Llama model makes of them."""
    llama, tokenizer = smollm2
    questions = PROBLEMS
    if path := os.environ.get("FUNCMLA_GSM8K"):
        lines = Path(path).read_text(encoding="utf-8").splitlines()[:8]
        questions = [json.loads(line)["question"] for line in lines]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    arguments = {**prompts.to(device), "min_new_tokens": 32, "max_new_tokens": 32}
    arguments |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return arguments, llama.generate(**arguments)


@pytest.mark.parametrize("chunked", [False, True], ids=["whole", "chunked"])
def test_smollm2_gives_the_original_greedy_tokens(smollm2, original, chunked, monkeypatch):
    arguments, expected = original
    folds, fold_in = [], fold._fold_in
    monkeypatch.setattr(fold, "_fold_in", lambda *args: folds.append(1) or fold_in(*args))
    options = {"page_size": 16, "max_keys": 32} if chunked else {}
    model = patch(as_mla.llama_as_mla(smollm2[0]), **options)
    found = model.generate(**arguments, prefill_chunk_size=64 if chunked else None)
    error = (torch.stack(found.logits) - torch.stack(expected.logits)).abs().max()
    print(f"{len(found.sequences)} prompts, {len(folds)} chunks, largest logit error {error:.1e}")
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert bool(folds) == chunked
    assert error < 1e-3


@pytest.mark.thorough
def test_smollm2_at_dcp_4_gives_one_ranks_greedy_tokens(smollm2, original):
    # Four simulated ranks each run the whole model, so this takes two prompts.
    arguments, llama = original[0] | {"prefill_chunk_size": 64}, original[1].sequences[:2]
    arguments |= {name: arguments[name][:2] for name in ("input_ids", "attention_mask")}
    model = as_mla.llama_as_mla(smollm2[0])

    def generate(group):
        own = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        return patch(own, page_size=16, max_keys=32, group=group).generate(**arguments)

    alone, ranks = generate(None), simulate_ranks(4, generate)
    logits = torch.stack([torch.stack(found.logits) for found in ranks])
    error = (logits - torch.stack(alone.logits)).abs().max()
    print(f"{list(llama.shape)} tokens at DCP 4: largest logit error {error:.1e}")
    assert arguments["input_ids"].shape[1] > 64
    for found in (alone, *ranks):
        assert found.sequences.tolist() == llama.tolist()
    assert error < 1e-3


def test_gpt2_matches_through_trained_key_projections(device):
    gpt2, tokenizer = load("openai-community/gpt2", device)
    ids = tokenizer(STORY, return_tensors="pt").input_ids[:, :96].view(2, 48).to(device)
    expected, attend = gpt2(ids).logits, fm.attention(64**-0.5)
    for f in (fm.absorb(attend), fm.chunked(attend, 48)):
        found = as_mla.gpt2_as_mla(gpt2, fm.jit(f))(ids).logits
        error, largest = (found - expected).abs().max(), expected.abs().max()
        print(f"{f}: largest logit error {error:.1e}, largest logit {largest:.0f}")
        assert torch.equal(found.argmax(-1), expected.argmax(-1))
        # GPT-2's logits are in the hundreds, so the usual 1e-5 is taken relative to them.
        assert error < 1e-5 * largest


@pytest.fixture(scope="module")
def activations(request, device):
    path = os.environ.get("FUNCMLA_ACTIVATIONS")
    if path and Path(path).exists():
        layers = torch.load(path)
    else:
        llama, tokenizer = request.getfixturevalue("smollm2")
        ids = torch.tensor(tokenizer(STORY + "\n".join(PROBLEMS)).input_ids, device=device)
        captured = as_mla.capture(llama, ids, LAYERS)
        layers = [[x.to("cpu", torch.bfloat16) for x in layer] for layer in captured]
        if path:
            torch.save(layers, path)
    return [as_mla.Activations(*layer) for layer in layers]


def test_a_group_as_mla_is_the_groups_own_attention(activations):
    q, k, v = (x.double().transpose(0, 1) for x in activations[1])
    expected = torch.nn.functional.scaled_dot_product_attention(
        q[3:6], k[1:2].expand(3, -1, -1), v[1:2].expand(3, -1, -1), is_causal=True
    )
    q, rows, uk, uv = as_mla.group_as_mla(activations[1], 1)
    found, _ = oracle(q, [rows], [len(q)], scale=1 / 8, latent_dim=512, uk=uk, uv=uv)
    torch.testing.assert_close(found, expected.transpose(0, 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("new", [1, 4, None], ids=["decode 1", "decode 4", "prefill"])
def test_trained_activations_at_deepseek_widths(activations, new, backend, device):
    attend = fm.attention(1 / 8)
    f = fm.jit(fm.absorb(attend) if new else attend, backend=backend)
    problems = [(layer, group) for layer in activations for group in range(layer.k.shape[1])]
    if backend != "torch" and device == "cpu":
        problems = problems[4::9]  # Triton's interpreter is slow.
    out_errors, lse_errors, lse_sizes = [], [], []
    for problem in problems:
        q, rows, uk, uv = (x.to(device, torch.bfloat16) for x in as_mla.group_as_mla(*problem))
        length, q = len(rows), q[-(new or len(q)) :]
        pages = rows.new_full((-(-length // 64), 64, 576), math.nan)
        table = [list(reversed(range(len(pages))))]
        cache = fm.Cache(pages, latent_dim=512, rope_dim=64)
        cache = fm.append(cache, fm.host_batch([length], [length], table), rows, donate=True)
        call = q, cache, fm.host_batch([len(q)], [length], table), fm.Weights(uk, uv)
        if backend == "hopper":
            kernel = "hopper.paged_decode" if new else "hopper.ragged_prefill"
            assert kernel in f.lower(*call).kernels
        found = f(*call)
        out, lse = oracle(q, [rows], [len(q)], scale=1 / 8, latent_dim=512, uk=uk, uv=uv)
        out_errors.append((found.out - out).norm() / out.norm())
        lse_errors.append((found.lse - lse).abs().max())
        lse_sizes.append(lse.abs().max())
    out_error, lse_error, lse_size = (
        torch.stack(x).max() for x in (out_errors, lse_errors, lse_sizes)
    )
    print(
        f"{len(problems)} groups of {length} tokens: relative L2 error {out_error:.1e}, "
        f"lse error {lse_error:.1e}, largest |lse| {lse_size:.0f}"
    )
    # The oracle has the same rounded inputs. Three roundings remain, each of at most 2**-8 of a
    # number: the softmax weights, the latent output or value, and the output.
    assert out_error < 3 * 2**-8
    # With nope 0 the scores are exact products summed in float32, whatever their size.
    assert lse_error < 2e-5 * lse_size.clamp(min=1)


def test_the_example_continues_as_the_original_model_does(smollm2, device, capsys):
    generate, (llama, tokenizer) = example("generate"), smollm2
    generate.main(["--prompt", PROBLEMS[1], "--max-new-tokens", "6", "--dtype", "float32"])
    ids = generate.encode(tokenizer, PROBLEMS[1]).to(device)
    expected = llama.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)
    printed = capsys.readouterr().out
    assert printed.endswith(f"\n{tokenizer.decode(expected[0, -6:])}\n")
    assert "says nothing about DeepSeek's accuracy" in printed
    assert "in 2 chunks" in printed


@pytest.mark.parametrize("name", ["DeepseekV3", "Mistral4"])
def test_the_example_runs_an_mla_checkpoint_from_a_folder(smollm2, name, tmp_path, capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "q_lora_rank": 16}
    sizes["first_k_dense_replace"] = 1
    config = getattr(transformers, f"{name}Config")(
        **sizes, vocab_size=len(smollm2[1]), num_attention_heads=2, num_key_value_heads=2
    )
    getattr(transformers, f"{name}ForCausalLM")(config).save_pretrained(tmp_path)
    smollm2[1].save_pretrained(tmp_path)
    example("generate").main(["--model", str(tmp_path), "--max-new-tokens", "3"])
    printed = capsys.readouterr().out
    assert "PagedCache(layers=1" in printed
    assert "rewritten" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chunk", "0"], "--chunk: must be a positive integer"),
        (["--prompt", " "], "--prompt is empty"),
        (["--device", "abacus"], "cannot use --device abacus"),
        (["--max-keys", "8"], "max_keys=8 is below"),
        (["--model", str(Path(__file__).parent)], "cannot load --model"),
        (["--model", "openai-community/gpt2"], "'gpt2' is not MLA"),
    ],
)
def test_the_example_refuses_bad_input_in_one_line(arguments, message):
    with pytest.raises(SystemExit, match=message) as caught:
        example("generate").main(arguments)
    assert "\n" not in str(caught.value)
