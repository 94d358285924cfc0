"""Small trained models, rewritten exactly as Multi-head Latent Attention.

They show correctness on trained weights. They say nothing about DeepSeek's accuracy.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

import funcmla as fm

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama_as_mla(llama: Any) -> Any:
    """A `DeepseekV3ForCausalLM` with the logits of a Llama model, whose other weights it shares.

    The latent is every group's value and the rope key is every group's key, so nope is 0.
    The result has no checkpoint form, because its latent norm and RoPE frequencies are replaced.
    """
    source, rotary = llama.config, llama.model.rotary_emb
    if source.attention_bias or rotary.rope_type in ("dynamic", "longrope"):
        raise ValueError(
            "only a Llama model with fixed RoPE and no attention bias can be rewritten"
        )
    groups, width = source.num_key_value_heads, source.head_dim
    shared = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "pad_token_id")
    sizes: dict[str, Any] = {name: getattr(source, name) for name in shared}
    sizes |= dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads"), source.num_attention_heads
    )
    config = DeepseekV3Config(
        **sizes,
        max_position_embeddings=source.max_position_embeddings,
        first_k_dense_replace=source.num_hidden_layers,
        q_lora_rank=None,
        kv_lora_rank=groups * width,
        qk_nope_head_dim=0,
        qk_rope_head_dim=groups * width,
        v_head_dim=width,
        rope_interleave=True,
    )
    with torch.device("meta"):
        model: Any = DeepseekV3ForCausalLM(config)
    model.lm_head, model.generation_config = llama.lm_head, copy.deepcopy(llama.generation_config)
    model.model.embed_tokens, model.model.norm = llama.model.embed_tokens, llama.model.norm
    model.model.rotary_emb.inv_freq = rotary.inv_freq.repeat(groups)
    model.model.rotary_emb.original_inv_freq = rotary.inv_freq.repeat(groups)
    model.model.rotary_emb.attention_scaling = rotary.attention_scaling
    for layer, original in zip(model.model.layers, llama.model.layers, strict=True):
        for name in ("mlp", "input_layernorm", "post_attention_layernorm"):
            setattr(layer, name, getattr(original, name))
        _rewrite_attention(layer.self_attn, original.self_attn, groups, width)
    return model.eval()


@torch.no_grad()
def _rewrite_attention(mla: Any, gqa: Any, groups: int, width: int) -> None:
    # Llama rotates the pairs (i, i + width / 2), and DeepSeek the pairs (2i, 2i + 1).
    pairs = "(head half i) hidden -> head (i half) hidden"
    q, k = (rearrange(p.weight, pairs, half=2, i=width // 2) for p in (gqa.q_proj, gqa.k_proj))
    like = {"dtype": q.dtype, "device": q.device}
    group_of = torch.eye(groups, **like).repeat_interleave(len(q) // groups, 0)
    own_slice = einsum(group_of, q, "head group, head i hidden -> head group i hidden")
    mla.q_proj.weight = nn.Parameter(own_slice.flatten(0, 2))
    mla.kv_a_proj_with_mqa.weight = nn.Parameter(torch.cat([gqa.v_proj.weight, k.flatten(0, 1)]))
    mla.kv_b_proj.weight = nn.Parameter(torch.kron(group_of, torch.eye(width, **like)))
    mla.kv_a_layernorm, mla.o_proj, mla.scaling = nn.Identity(), gqa.o_proj, gqa.scaling


class LatentGPT2Attention(nn.Module):
    """GPT-2's attention with the layer's input as the latent, and no rope key.

    The key bias shifts all of a query's scores alike, so it drops out. The softmax sums to one,
    so the value bias can be added afterwards.
    """

    def __init__(self, original: Any, attend: Callable[..., fm.State]) -> None:
        super().__init__()
        self.c_attn, self.c_proj = original.c_attn, original.c_proj
        self.heads, self.attend = original.num_heads, attend

    def forward(
        self, hidden: Float[Tensor, "requests length hidden"], **unused: Any
    ) -> tuple[Float[Tensor, "requests length hidden"], None]:
        requests, length, width = hidden.shape
        split = "latent (part head i) -> part head i latent"
        uq, uk, uv = rearrange(self.c_attn.weight, split, part=3, head=self.heads)
        q_bias, _, v_bias = self.c_attn.bias.view(3, self.heads, -1)
        q = einsum(hidden.flatten(0, 1), uq, "token latent, head i latent -> token head i") + q_bias
        # The input is already a paged cache, with one page per request.
        cache = fm.Cache(hidden, latent_dim=width, rope_dim=0)
        lengths = [length] * requests
        batch = fm.host_batch(lengths, lengths, torch.arange(requests)[:, None])
        out = self.attend(q, cache, batch, fm.Weights(uk, uv)).out + v_bias
        return self.c_proj(out.reshape(hidden.shape)), None


def gpt2_as_mla(gpt2: Any, attend: Callable[..., fm.State]) -> Any:
    """A copy of GPT-2 that scores whole, unpadded sequences with the attention function given."""
    model = copy.deepcopy(gpt2)
    model.config.use_cache = model.generation_config.use_cache = False
    for block in model.transformer.h:
        block.attn = LatentGPT2Attention(block.attn, attend)
    return model


class Activations(NamedTuple):
    """One Llama layer's attention inputs, after RoPE."""

    q: Float[Tensor, "tokens heads width"]
    k: Float[Tensor, "tokens groups width"]
    v: Float[Tensor, "tokens groups width"]


@torch.no_grad()
def capture(llama: Any, ids: Int[Tensor, " tokens"], layers: Sequence[int]) -> list[Activations]:
    """What these layers attend over when the model reads `ids`."""
    inputs = llama.model(ids[None], output_hidden_states=True, use_cache=False).hidden_states
    positions = torch.arange(len(ids), device=ids.device)
    cos, sin = (x[0, :, None] for x in llama.model.rotary_emb(inputs[0], positions[None]))

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        turned: Tensor = x * cos + torch.cat([-second, first], -1) * sin
        return turned

    found = []
    for index in layers:
        layer = llama.model.layers[index]
        hidden, attention = layer.input_layernorm(inputs[index][0]), layer.self_attn
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (p(hidden).unflatten(1, (-1, attention.head_dim)) for p in projections)
        found.append(Activations(rotated(q), rotated(k), v))
    return found


class Problem(NamedTuple):
    q: Float[Tensor, "tokens heads rope"]
    rows: Float[Tensor, "tokens latent+rope"]
    uk: Float[Tensor, "heads 0 latent"]
    uv: Float[Tensor, "heads value latent"]


def group_as_mla(activations: Activations, group: int, latent_dim: int = 512) -> Problem:
    """One KV group at DeepSeek's row widths, in float32.

    The rope key is the group's key. The latent is its value, lifted by an orthonormal map that
    `uv` undoes.
    """
    q, k, v = (x.float() for x in activations)
    heads = q.shape[1] // k.shape[1]
    noise = torch.randn(latent_dim, v.shape[2], generator=torch.Generator().manual_seed(group))
    lift = torch.linalg.qr(noise).Q.T.to(v.device)
    uv = repeat(lift, "value latent -> head value latent", head=heads).contiguous()
    rows = torch.cat([v[:, group] @ lift, k[:, group]], -1)
    return Problem(q[:, group * heads : (group + 1) * heads].contiguous(), rows, uv[:, :0], uv)
