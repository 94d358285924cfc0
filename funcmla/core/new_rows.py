"""Attending to a step's own rows as they were before a float8 cache rounded them."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from funcmla.core.batch import UNSHARDED, on_host
from funcmla.core.cache import Cache
from funcmla.core.call import Call
from funcmla.core.lengths import HostLengths, ragged_indices, upload
from funcmla.core.memo import NEW_ROWS, memoised

if TYPE_CHECKING:
    from funcmla.core.primitives import Primitives


def restore_new_rows(ops: "Primitives", call: Call, gathered: Tensor) -> None:
    """Writes `call.rows` over their copies among the gathered rows, if the host can place them."""
    batch, cache, lengths = call.batch, call.cache, on_host(call.batch)
    if call.rows is None or lengths is None or batch.shard.world > 1:
        return
    if found := memoised(batch, NEW_ROWS, lambda: _places(lengths, gathered.device)):
        tokens, places = found
        rows = Cache(gathered[:, None], latent_dim=cache.latent_dim, rope_dim=cache.rope_dim)
        ops.write_slots(rows, places, call.rows[0][tokens], call.rows[1][tokens])


def _places(lengths: HostLengths, device: torch.device) -> tuple[slice, Tensor] | None:
    """Returns a run of tokens, and each one's gathered row or -1. It is None if none has a row."""
    request, index = ragged_indices(lengths.query_lens)
    position = (lengths.seq_lens - lengths.query_lens)[request] + index
    offset = position - lengths.key_from[request]
    in_range = (offset >= 0) & (position < lengths.key_to[request])
    if not len(kept := np.flatnonzero(in_range)):
        return None
    tokens = slice(kept.item(0), kept.item(-1) + 1)
    places = np.where(in_range, lengths.key_starts(UNSHARDED)[request] + offset, -1)
    return tokens, upload(torch.from_numpy(places[tokens].copy()), device)
