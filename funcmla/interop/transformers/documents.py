"""Finding the documents of a packed batch, such as `DataCollatorWithFlattening` makes."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcmla.interop.transformers.table import Integers, Mask


def has_offsets(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seq_lens_k") is not None


def find_documents(
    config: Any, kwargs: dict[str, Any], real: Mask, *, cached: bool, training: bool
) -> Integers | None:
    """Returns the documents' lengths, row after row, or None if each row is one sequence.

    As in stock attention, positions divide a row only if there is neither a mask nor a cache.
    """
    if has_offsets(kwargs):
        starts = _from_offsets(kwargs, real, cached)
    elif cached or kwargs.get("attention_mask") is not None:
        if training and real.all():
            _warn_if_packed(kwargs, ("position_ids", "seq_idx"))
        return None
    elif (steps := _steps(kwargs.get("position_ids"))) is None or (steps == 1).all():
        if training:
            _warn_if_packed(kwargs, ("seq_idx",))
        return None
    else:
        first = np.ones(real.shape, np.bool_)
        first[:, 1:] = steps != 1
        starts = np.append(np.flatnonzero(first), real.size)
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        raise ValueError(
            "this model's linear attention would carry its state across packed sequences; "
            "give each sequence its own row and an attention_mask"
        )
    return np.diff(starts)


def _steps(numbers: object) -> Integers | None:
    """A multimodal model's positions have three axes, and do not count tokens."""
    if not isinstance(numbers, Tensor) or numbers.ndim != 2 or numbers.shape[1] < 2:
        return None
    return np.array(numbers.diff().tolist())


def _from_offsets(kwargs: dict[str, Any], real: Mask, cached: bool) -> Integers:
    if cached or not real.all():
        raise ValueError(
            f"packed sequences (cu_seq_lens_q) cannot have {'a cache' if cached else 'padding'}; "
            "leave that out, or give each sequence its own row and an attention_mask"
        )
    of_q, of_k = (
        None if kwargs.get(name) is None else torch.as_tensor(kwargs[name]).flatten().tolist()
        for name in ("cu_seq_lens_q", "cu_seq_lens_k")
    )
    if of_q != of_k or not of_q or (of_q[0], of_q[-1]) != (0, real.size) or of_q != sorted(of_q):
        raise ValueError(
            "for packed sequences, cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 "
            f"to the input's {real.size} tokens; got {of_q} and {of_k}"
        )
    return np.array(of_q, np.int64)


def _warn_if_packed(kwargs: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        steps = _steps(kwargs.get(name))
        if steps is not None and (steps != 0 if name == "seq_idx" else steps < 0).any():
            warnings.warn(
                f"{name} shows packed sequences, but they will attend to each other, as in stock "
                "sdpa attention. Pass position_ids with use_cache=False and no attention_mask, or "
                "use DataCollatorWithFlattening(return_flash_attn_kwargs=True).",
                stacklevel=2,
            )
            return
