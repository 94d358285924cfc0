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

    The queries' `value` is room for `d_out` in their dtype. The keys' is None if their content
    serves for it, and their `rope` has the others' groups or only one.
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
    lse: Tensor  # contiguous, like its gradient
    d_out: Tensor
    d_lse: Tensor
    d_queries: Parts | None  # where the gradients go, if they are wanted; its `value` is None
    d_keys: Parts | None  # every part has the content's groups
    mods: ModFunctions = PLAIN_ATTENTION
    listed: Listed | None = None
    empty: Callable[..., Tensor] = torch.empty  # a replay repeats only the allocations made with it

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
    """Returns the call in the form that kernels take."""
    if call.keys.value is None:
        return call
    queries, keys, d_queries, d_keys = call.queries, call.keys, call.d_queries, call.d_keys
    gradients: Any = {"d_queries": d_queries and _cut(d_queries), "d_keys": d_keys and _cut(d_keys)}
    return call._replace(queries=_cut(queries), keys=_cut(keys), **gradients)


def _cut(parts: Parts) -> Parts:
    """Returns whole rows cut as `cheapest_split` says, and rows without content as all content."""
    content, rope, value = parts
    if not content.shape[2]:
        return Parts(rope.expand(*content.shape[:2], -1), content, value)
    widths = cheapest_split(content.shape[2], rope.shape[2])
    if widths[1] == rope.shape[2]:
        return parts
    content, rope = content.split_with_sizes(widths, 2)
    return Parts(content, rope, value)


def views(parts: Parts) -> tuple[View | None, ...]:
    return tuple(view(part) if part is not None and part.shape[2] else None for part in parts)


def _packed(starts: Tensor, keys: int, band: int = 1, sharing: tuple[int, int] = (1, 1)) -> Packed:
    return Packed(starts, keys, band, *sharing, parts=1, least=0, scheduled=0, schedule=None)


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
    requests, d_out, keys = call.requests, call.queries.value, call.keys.content.shape[0]
    assert d_out is not None
    content, rope, value = call.widths
    sharing = call.sharing, requests.heads // call.keys.rope.shape[1]
    shared = {
        "sums": sum_rows(launch, (call.out, call.lse), (call.d_out, call.d_lse), d_out, call.empty),
        "scale": call.scale,
        "CONTENT": content,
        "ROPE": rope,
        "VALUE": value,
        "MODS": call.mods,
    }
    # The longer launch goes first, and hides the host's work for the other.
    for by_key, gradients in ((True, call.d_keys), (False, call.d_queries)):
        if gradients is None:
            continue
        (count, heads), own = held(by_key), requests
        rows, walked = (keys, requests.tokens) if by_key else (requests.tokens, keys)
        walked_bytes = walked // requests.size * (content + rope + value) * d_out.itemsize
        band = heads_in_l2(requests.heads // heads, walked_bytes)
        packed = _packed(call.key_start, keys, band, sharing)
        if call.mods.mask is not None and call.listed is None:
            own = with_scanned_spans(launch, requests, packed, call.mods, count, call.empty, by_key)
        side = {"gradients": views(gradients), "requests": own, "packed": packed, "BY_KEY": by_key}
        start(
            by_key, (-(-rows // count) + requests.size) * (requests.heads // heads), shared | side
        )


def seen_keys(
    launch: Launcher, requests: Requests, key_start: Tensor, keys: int, mods: ModFunctions
) -> Tensor:
    """Returns, for each packed key, whether any head of any query sees it."""
    seen = key_start.new_zeros(keys, dtype=torch.uint8)
    with_scanned_spans(
        launch, requests, _packed(key_start, keys), mods, 128, torch.empty, seen=seen
    )
    return seen.view(torch.bool)
