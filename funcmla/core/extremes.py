"""Making every rank fail alike when a mod indexes past the end of a tensor that it captures.

Otherwise only the rank with the last key or head would raise, and the others would wait for it.
"""

import torch

from funcmla.core.batch import locate
from funcmla.core.call import Call
from funcmla.core.scoring import Scoring, apply_mod
from funcmla.core.state import wide


def try_extremes(scoring: Scoring, call: Call) -> None:
    """Calls the mods for the last head, with each query and its first and last causal key."""
    # On a GPU, an index out of range ends the process, and the group with it.
    if call.device.type != "cpu" or not call.batch.block_table.is_cpu or not call.out_shape[1]:
        return
    request, q_pos = (x[:, None, None] for x in locate(call.batch))
    real = q_pos.flatten() >= 0
    request, q_pos = request[real], q_pos[real]
    head = torch.full((1, 1, 1), call.batch.first_head + call.out_shape[1] - 1)
    indices = request, head, q_pos, q_pos * torch.arange(2)
    if scoring.mask_mod is not None:
        apply_mod("mask_mod", scoring.mask_mod, *indices)
    if scoring.score_mod is not None:
        scores = torch.zeros(indices[-1].shape, dtype=wide(call.dtype))
        apply_mod("score_mod", scoring.score_mod, scores, *indices)
