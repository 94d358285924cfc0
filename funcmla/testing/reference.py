"""MLA as the paper writes it, in float64. It shares no code with the library that it judges."""

import math
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Float64
from torch import Tensor


def oracle(
    q: Float[Tensor, "tokens heads nope+rope"],
    sequences: Sequence[Float[Tensor, "keys latent+rope"]],
    query_lens: Sequence[int],
    *,
    scale: float,
    latent_dim: int,
    uk: Float[Tensor, "heads nope latent"] | None = None,
    uv: Float[Tensor, "heads value latent"] | None = None,
    causal: bool = True,
    mask_mod: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
) -> tuple[Float64[Tensor, "tokens heads value"], Float64[Tensor, "tokens heads"]]:
    """`(out, lse)`, given each request's cache rows in order of position.

    Without `uk` and `uv`, the up-projections are the identity.
    """
    heads, device = q.shape[1], q.device
    outs = [q.new_zeros((0, heads, latent_dim if uv is None else uv.shape[1]), dtype=torch.float64)]
    lses = [q.new_zeros((0, heads), dtype=torch.float64)]
    queries = q.double().split(list(query_lens))
    for request, (query, rows) in enumerate(zip(queries, sequences, strict=True)):
        latent, rope = rows.double()[:, :latent_dim], rows.double()[:, latent_dim:]
        content = latent[None] if uk is None else latent @ uk.double().mT
        value = latent[None] if uv is None else latent @ uv.double().mT
        key = torch.cat([content, rope.expand(len(content), -1, -1)], -1)
        scores = scale * query.transpose(0, 1) @ key.mT

        head = torch.arange(heads, device=device)[:, None, None]
        k_pos = torch.arange(len(rows), device=device)[None, None, :]
        q_pos = torch.arange(len(rows) - len(query), len(rows), device=device)[None, :, None]
        indices = torch.full_like(head[:1], request), head, q_pos, k_pos
        visible = (k_pos <= q_pos) | (not causal)
        if mask_mod is not None:
            visible = visible & _call(mask_mod, *indices)
        if score_mod is not None:
            changed = torch.zeros_like(scores) + _call(score_mod, scores, *indices)
            if changed.requires_grad:
                # Only the visible pairs may be in the graph, since zero times NaN is NaN.
                pairs = visible.expand(scores.shape).nonzero(as_tuple=True)
                seen = [x.expand(scores.shape)[pairs] for x in (scores, *indices)]
                changed = scores.index_put(pairs, torch.zeros_like(seen[0]) + score_mod(*seen))
            scores = changed
        scores = torch.where(visible, scores, -math.inf)

        blind = scores.isneginf().all(-1, keepdim=True)
        scores = torch.where(blind, 0.0, scores)
        outs.append(torch.where(blind, 0.0, scores.softmax(-1) @ value).transpose(0, 1))
        lses.append(torch.where(blind[..., 0], -math.inf, scores.logsumexp(-1)).T)
    return torch.cat(outs), torch.cat(lses)


def _call(mod: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Calls a mod on copies, which are of full size if its operators in place need that."""
    try:
        return mod(*[x.clone() for x in arguments])
    except RuntimeError:
        return mod(*[x.clone() for x in torch.broadcast_tensors(*arguments)])
