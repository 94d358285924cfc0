"""What the portable and the Hopper backward kernels are both given, and the steps around them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcmla.kernels.arguments import Requests, View, view
from funcmla.kernels.device.prefill_work import Packed
from funcmla.kernels.generated import PLAIN_ATTENTION, ModFunctions
from funcmla.kernels.portable.mask_scan import with_scanned_spans
from funcmla.kernels.portable.row_sums import sum_rows
from funcmla.kernels.prefill_call import heads_in_l2
from funcmla.kernels.runtime.launch import Launcher
from funcmla.kernels.tiles import cheapest_split


class Parts(NamedTuple):
    """Of queries, `[tokens, heads, width]`, and of keys, `[keys, groups, width]`.

    The queries' `value` is the gradient of `out`. The keys' is None if their content serves for it,
    and their `rope` has the others' groups or only one.
    """

    content: Tensor
    rope: Tensor
    value: Tensor | None


class Listed(NamedTuple):
    """Under a selection, each token is a request, and this is what its mods see. All are int32."""

    request: Tensor
    q_pos: Tensor
    k_pos: Tensor  # of each packed key, or negative if it is hidden


class Backward(NamedTuple):
    queries: Parts
    keys: Parts
    key_start: Tensor
    requests: Requests
    scale: float
    out: Tensor
    lse: Tensor
    d_lse: Tensor
    d_queries: Parts | None  # where the gradients go, if they are wanted; its `value` is None
    d_keys: Parts | None  # every part has the content's groups
    mods: ModFunctions = PLAIN_ATTENTION
    listed: Listed | None = None

    @property
    def widths(self) -> tuple[int, int, int]:
        content, rope, value = self.queries
        assert value is not None
        return content.shape[2], rope.shape[2], value.shape[2]

    @property
    def width_multiplied(self) -> int:
        """Returns the sum of the widths of all the products of one query and one key."""
        (content, rope, value), wanted = self.widths, (self.d_queries, self.d_keys)
        by_query, by_key = (gradients is not None for gradients in wanted)
        return (by_query + by_key) * (2 * (content + rope) + value) + by_key * value

    @property
    def bytes_moved(self) -> int:
        parts = *self.queries, *self.keys, *(self.d_queries or ()), *(self.d_keys or ()), self.out
        return sum(part.numel() * part.itemsize for part in parts if part is not None)

    @property
    def sharing(self) -> int:
        """Returns the query heads to one head of the keys."""
        return self.requests.heads // self.keys.content.shape[1]


def in_cheapest_parts(call: Backward) -> Backward:
    """Returns the call with whole keys cut as `cheapest_split` says, and with some content."""
    content, rope, _ = call.widths
    if call.keys.value is None or (content and (content, rope) == cheapest_split(content, rope)):
        return call

    def cut(parts: Any) -> Any:
        if parts is None:
            return None
        if content:
            return Parts(*parts.content.split(cheapest_split(content, rope), -1), parts.value)
        return Parts(parts.rope.expand(*parts.content.shape[:2], -1), parts.content, parts.value)

    names = "queries", "keys", "d_queries", "d_keys"
    return call._replace(**{name: cut(getattr(call, name)) for name in names})


def views(parts: Parts) -> tuple[View | None, ...]:
    return tuple(view(part) if part is not None and part.shape[2] else None for part in parts)


def _packed(key_start: Tensor, keys: int, band: int = 1, *sharing: int) -> Packed:
    return Packed(key_start, keys, band, *(sharing or (1, 1)), 1, 0, 0, None)


def launch_both(
    launch: Launcher,
    call: Backward,
    held: Callable[[bool], tuple[int, int]],
    start: Callable[[bool, int, dict[str, Any]], None],
) -> None:
    """Runs a backward kernel for the queries and for the keys.

    Given whether it is by key, `held` says how many tokens or keys a program holds, and how many
    query heads it takes. `start` is also given the count of programs, and the shared arguments.
    """
    requests, d_out, keys = call.requests, call.queries.value, len(call.keys.content)
    assert d_out is not None
    sums = sum_rows(launch, call.out, d_out, call.lse, call.d_lse)
    sharing = call.sharing, requests.heads // call.keys.rope.shape[1]
    for by_key, gradients in enumerate((call.d_queries, call.d_keys)):
        if gradients is None:
            continue
        (count, heads), own = held(bool(by_key)), requests
        rows, walked = (keys, requests.tokens) if by_key else (requests.tokens, keys)
        walked_bytes = walked // requests.size * sum(call.widths) * d_out.itemsize
        packed = _packed(
            call.key_start, keys, heads_in_l2(requests.heads // heads, walked_bytes), *sharing
        )
        if call.mods.mask is not None and call.listed is None:
            own = with_scanned_spans(launch, requests, packed, call.mods, count, bool(by_key))
        arguments = {
            "sums": sums,
            "gradients": views(gradients),
            "requests": own,
            "packed": packed,
            "scale": call.scale,
            "MODS": call.mods,
            "BY_KEY": bool(by_key),
        }
        arguments |= zip(("CONTENT", "ROPE", "VALUE"), call.widths, strict=True)
        slots = -(-rows // count) + requests.size
        start(bool(by_key), slots * (requests.heads // heads), arguments)


def seen_keys(
    launch: Launcher, requests: Requests, key_start: Tensor, keys: int, mods: ModFunctions
) -> Tensor:
    """Returns, for each packed key, whether any head of any query sees it."""
    seen = key_start.new_zeros(keys, dtype=torch.uint8)
    with_scanned_spans(launch, requests, _packed(key_start, keys), mods, 128, seen=seen)
    return seen.view(torch.bool)
