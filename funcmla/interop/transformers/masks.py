"""The masks that a sparse model's decoder is given, so that it builds none of its own."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers import masking_utils

from funcmla.interop.transformers.table import Mask


def sparse_masks(
    config: Any, inputs: Tensor, kwargs: dict[str, Any], real: Mask
) -> dict[str, Tensor | None]:
    """Returns one for each type of layer. Only linear attention needs more than the step.

    A stock indexer's mask grows at each step, so no CUDA graph could take it.
    """
    masks: dict[str, Tensor | None] = dict.fromkeys(config.layer_types)
    if "sliding_attention" in masks:
        _check_no_gaps(real)
    if "linear_attention" in masks:
        masks["linear_attention"] = masking_utils.create_recurrent_attention_mask(
            config, inputs, kwargs.get("attention_mask")
        )
    return masks


def _check_no_gaps(real: Mask) -> None:
    runs = real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if len(rows := np.flatnonzero(runs > 1)):
        raise ValueError(
            f"row {rows[0]} of attention_mask has padding between real tokens, which this model's "
            "sliding window would count but funcmla does not store; pad on the left"
        )
