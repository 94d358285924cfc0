"""A projection under peft's LoRA, as the one weight that it comes to."""

from typing import Any

import torch
from torch import Tensor, nn


def is_lora(projection: nn.Module) -> bool:
    kind = type(projection)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")


def why_not_linear(lora: Any) -> str | None:
    """Returns what keeps it from being one linear map of every token, apart from its base layer."""
    applied = [] if lora.merged or lora.disable_adapters else lora.active_adapters
    for name in (name for name in applied if name in lora.lora_A):
        variant = getattr(lora, "lora_variant", {}).get(name)
        if variant is not None and type(variant).__name__ != "DoraLinearVariant":
            return f"has a LoRA adapter of the kind {type(variant).__name__}"
        if lora.lora_B[name].bias is not None:
            return "has a LoRA adapter with a bias"
        if (dropout := lora.lora_dropout[name]).training and getattr(dropout, "p", 0):
            return "has LoRA dropout, and is training"
    for part in lora.modules():
        # peft itself uses hooks to give each request its own adapter.
        if part._forward_hooks or part._forward_pre_hooks:
            return "has forward hooks, or an adapter for each request"
        # accelerate's replacement only moves tensors between devices.
        if "forward" in vars(part) and "_hf_hook" not in vars(part):
            return "has had a forward replaced"
    return None


def effective_weight(lora: Any, like: Tensor) -> Tensor:
    """Returns its result for the identity, so peft decides which adapters count, and how."""
    identity = torch.eye(lora.in_features, dtype=like.dtype, device=like.device)
    weight: Tensor = lora(identity).T.contiguous()
    return weight
