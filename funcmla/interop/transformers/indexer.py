"""A sparse model's indexer: its own projections, then funcmla's scores and top-k."""

import sys
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int32
from torch import Tensor

from funcmla.interop.transformers import pools
from funcmla.interop.transformers.attention import Forward
from funcmla.interop.transformers.history import INDEX_KEYS, without_rope
from funcmla.interop.transformers.options import Options
from funcmla.interop.transformers.replayable import OwnForward
from funcmla.layer.positions import keeps_all


class Rotary(NamedTuple):
    function: str  # in the model's file. It decides the pairing, and the order of the result
    last: bool = False  # whether the last columns turn, and not the first


_HALVES, _ADJACENT = "apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"
ROTARY = {
    "axk2": Rotary(_HALVES),
    "deepseek_v32": Rotary(_HALVES),
    "dots3_note_text": Rotary(_ADJACENT),
    "glm5_next_text": None,
    "glm_moe_dsa": Rotary(_ADJACENT),
    "hy_v4": Rotary(_ADJACENT, last=True),
    "hy_v4_vl_text": Rotary(_ADJACENT, last=True),
    "mistral_large4_text": Rotary(_ADJACENT),
}


def indexer_of(attention: Any) -> Any:
    return attention._modules.get("indexer")


def check_indexer(indexer: Any, options: Options) -> None:
    """Raises if replacing its `forward` would drop someone's change, or the options do not suit."""
    kind = type(indexer)
    if not kind.__module__.startswith("transformers.models."):
        found = f"is a {kind.__module__}.{kind.__name__}"
    elif _slot(indexer) in vars(indexer) and not _is_plain(vars(indexer)[_slot(indexer)], indexer):
        found = "has had its forward replaced"
    else:
        return pools.check(indexer, options) if pools.has_pools(indexer) else None
    raise ValueError(
        f"an indexer {found}, but funcmla runs only an indexer's submodules; change those instead"
    )


def _slot(indexer: Any) -> str:
    # accelerate wraps `forward` to move tensors between devices, and keeps the original there.
    return "_old_forward" if "_old_forward" in vars(indexer) else "forward"


def _is_plain(forward: Any, indexer: Any) -> bool:
    return is_replaced(indexer) or getattr(forward, "__func__", None) is type(indexer).forward


def is_replaced(indexer: Any) -> bool:
    return type(vars(indexer).get(_slot(indexer))) is OwnForward


def replace_forward(indexer: Any) -> None:
    vars(indexer)[_slot(indexer)] = OwnForward(stock_or_select, indexer)


def stock_or_select(indexer: Any, *args: Any, **named: Any) -> Any:
    if (forward := named.get("funcmla_forward")) is None:
        return type(indexer).forward(indexer, *args, **named)
    if named["attention_mask"] is not None:
        raise ValueError(
            f"the indexer of layer {indexer.layer_idx} is given an attention_mask of its own, but "
            "funcmla applies only the causal mask and the model's 2-D padding mask; call "
            'model.set_attn_implementation("eager")'
        )
    return _select(indexer, forward, named)


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def _select(
    indexer: Any, forward: Forward, named: dict[str, Any]
) -> Int32[Tensor, "requests columns k"]:
    """Returns positions among each request's real tokens, or none if all keys would be kept."""
    options, step, hidden = forward.options, forward.step, named["hidden_states"]
    q, keys, gates = _project(indexer, hidden, named)
    q, gates = (step.real.pack(x.flatten(0, 1)) for x in (q, gates))
    if pools.has_pools(indexer):
        chosen = pools.select(indexer, forward, hidden, q, keys, gates)
    else:
        name, k = (INDEX_KEYS, indexer.layer_idx), indexer.index_topk
        cache = forward.pages().write(name, step, without_rope(keys), options.backend)
        if keeps_all(step.real.batch, k):
            chosen = q.new_empty(len(q), 0, dtype=torch.int32)
        else:
            chosen = options.indexer(k)(q, cache, step.real.batch, gates).positions
    requests, columns = hidden.shape[:2]
    return step.real.unpack(chosen, requests * columns, -1).view(requests, columns, chosen.shape[1])


def _project(
    indexer: Any, hidden: Float[Tensor, "requests columns hidden"], named: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, the keys and the gates, each with axes of requests and columns."""
    heads, width = indexer.n_heads, indexer.head_dim
    if hasattr(indexer, "q_input_norm"):  # Mistral Large 4 has no low-rank query.
        q = indexer.wq_b(indexer.q_input_norm(hidden)).unflatten(2, (heads, width))
        q = indexer.softmax_scaling(q, named["position_ids"], head_dim_first=False)
    else:
        q = indexer.wq_b(named["q_resid"]).unflatten(2, (heads, width))
    # A model may keep the norm and the gates' projection in float32.
    keys = indexer.wk(hidden)
    dtype = keys.dtype
    keys = indexer.k_norm(keys.to(indexer.k_norm.weight.dtype)).to(dtype)
    gates = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
    rotary = ROTARY[type(indexer.config).model_type]
    if rotary is not None and getattr(indexer, "use_rope", True):
        rope_dim = indexer.qk_rope_head_dim
        turning = slice(width - rope_dim, width) if rotary.last else slice(rope_dim)
        turn = getattr(sys.modules[type(indexer).__module__], rotary.function)
        # Copies, since a hook may have kept what a submodule returned.
        q, keys = q.clone(), keys[:, :, None].clone()
        q[..., turning], keys[..., turning] = turn(
            q[..., turning], keys[..., turning], *named["position_embeddings"], unsqueeze_dim=2
        )
        keys = keys[:, :, 0]
    return q.to(dtype), keys, gates * (indexer.softmax_scale * heads**-0.5)
