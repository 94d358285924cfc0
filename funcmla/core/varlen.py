"""`varlen_attention`'s arguments: their checks, and the call that its mods are bound to."""

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import device_batch
from funcmla.core.cache import Cache
from funcmla.core.call import Call, checked_call
from funcmla.core.scoring import Keys, Query


def checked_varlen(
    q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, key_start: Tensor, max_query_len: int
) -> tuple[Query, Keys]:
    checks.tensor("q", q, ("tokens", "heads", "width"))
    checks.alike("k", checks.tensor("k", k, ("keys", "groups", "width")), "q", q)
    checks.alike("v", checks.tensor("v", v, ("keys", "groups", "value")), "q", q)
    if rule := _broken_rule(q.shape, k.shape, v.shape):
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"q, k and v have shapes {shapes}; {rule}")
    for name, starts in (("query_start", query_start), ("key_start", key_start)):
        checks.tensor(name, starts, ("requests + 1",), (torch.int32, torch.int64))
        checks.same_device(name, starts, "q", q)
    if len(query_start) != len(key_start) or not len(key_start):
        raise ValueError(
            f"query_start has {len(query_start)} entries and key_start has {len(key_start)}; "
            "each needs one more than there are requests"
        )
    max_query_len = checks.integer("max_query_len", max_query_len)
    if q.device.type == "cpu":
        _check_offsets("key_start", key_start, len(k))
        if (longest := _check_offsets("query_start", query_start, len(q))) > max_query_len:
            raise ValueError(
                f"max_query_len is {max_query_len}, but a request has {longest} queries"
            )
    # New, and not slices, which autograd would record.
    no_rope = [x.new_empty((*x.shape[:2], 0)) for x in (q, k)]
    return Query(q, no_rope[0]), Keys(k, no_rope[1], v)


def _broken_rule(q: torch.Size, k: torch.Size, v: torch.Size) -> str | None:
    if k[2] != q[2] or v[0] != k[0] or v[1] != k[1]:
        return "q and k must be equally wide, and k and v differ only in width"
    if 0 in (q[1], q[2], v[1], v[2]) or q[1] % k[1]:
        return "no width may be 0, and k's head count must divide q's"
    return "a batch holds at most 2**30 tokens" if max(q[0], k[0]) > checks.MAX_LENGTH else None


def without_keys(q: Query, query_start: Tensor) -> Call:
    """Returns a call of the same requests and heads, which is all that binding a mod reads."""
    (tokens, _, width), requests = q.content.shape, len(query_start) - 1
    cache = Cache(q.content.new_empty(0, 1, width), latent_dim=width, rope_dim=0)
    table = query_start.new_empty(requests, 0)
    batch = device_batch(query_start, query_start[1:], table, tokens=tokens, max_query_len=tokens)
    return checked_call(q, cache, batch, None)


def _check_offsets(name: str, starts: Tensor, rows: int) -> int:
    """Returns the longest request's length."""
    lengths = starts.diff().tolist()
    if starts[0] != 0 or starts[-1] > rows or min(lengths, default=0) < 0:
        raise ValueError(f"{name} must rise from 0 to at most {rows}, got {starts}")
    return int(max(lengths, default=0))
