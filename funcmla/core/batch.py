"""Which queries see which keys."""

import weakref
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Int, Int32, Int64
from numpy.typing import NDArray
from torch import Tensor

from funcmla.core import checks
from funcmla.core.lengths import (
    DeviceLengths,
    HostLengths,
    Integers,
    Ranges,
    ragged_indices,
    send_ranges,
)
from funcmla.core.memo import IDLE, INT64_TABLE, LOCATED, ON_STREAM, OTHER_RANK, memo_of, memoised
from funcmla.core.prefixes import Prefix, checked_groups
from funcmla.core.pytree import describe, node
from funcmla.core.shard import Shard
from funcmla.core.torch_modes import outliving_the_call, outside_the_graph, raw_stream, untracked

UNSHARDED = Shard()
BY_HANDLE: weakref.WeakValueDictionary[int, "Batch"] = weakref.WeakValueDictionary()


@node("block_table", "_lengths", "selected")
@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """One step's requests, for all layers. Build it with `host_batch` or `device_batch`.

    Request i's queries sit at the last positions of its sequence. Transforms narrow a batch to
    fewer tokens and keys, but never renumber its requests: those left out have no tokens.
    """

    block_table: Int32[Tensor, "requests table_width"]
    shard: Shard
    first_head: int
    _lengths: HostLengths | DeviceLengths
    selected: Int32[Tensor, "tokens k"] | None = None  # from `select`
    _handle: Tensor = field(init=False, compare=False)  # a host batch's key in BY_HANDLE
    _view_of: InitVar["Batch | None"] = None
    # Of a view, the batch whose memo and handle it shares. A copy with other fields shares neither.
    _base: ClassVar["Batch | None"] = None

    def __post_init__(self, _view_of: "Batch | None") -> None:
        if _view_of is not None:
            object.__setattr__(self, "_base", _view_of)
        elif isinstance(self._lengths, HostLengths):
            BY_HANDLE[id(self)] = self
            with outliving_the_call():
                object.__setattr__(self, "_handle", torch.from_numpy(np.array([id(self)])))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self.block_table, self.shard, self.first_head, self._lengths, self.selected)

    def from_head(self, n: int) -> "Batch":
        """Returns the batch for `q[:, n:]`, so that mods still see the caller's head numbers.

        It adds `n` to `first_head`, and shares this batch's plans.
        """
        first_head = self.first_head + checks.integer("n", n)
        if first_head >= checks.MAX_LENGTH:
            raise ValueError(f"n is {n}, but head numbers must stay below 2**30")
        return with_first_head(self, first_head)

    def for_rank(self, rank: int) -> "Batch":
        """Returns the batch that reads another rank's shard, for use with that rank's pages."""
        if torch.compiler.is_compiling():
            return outside_the_graph(self.for_rank, rank)
        shard = replace(self.shard, rank=rank)
        other = partial(replace, self, shard=shard, selected=None)
        return viewed_like(memoised(self, (OTHER_RANK, shard), other), self)

    @property
    def query_lens(self) -> tuple[int, ...] | Int32[Tensor, " requests"]:
        """Each request's number of queries: integers on a `host_batch`, else a tensor."""
        if traced_on_host(self):
            return outside_the_graph(lambda: self.query_lens)
        if isinstance(lengths := self._lengths, HostLengths):
            return lengths.all_query_lens()
        return lengths.query_start.diff()

    @property
    def seq_lens(self) -> tuple[int, ...] | Int32[Tensor, " requests"]:
        """Each request's whole length, even where a transform has narrowed its range of keys."""
        if traced_on_host(self):
            return outside_the_graph(lambda: self.seq_lens)
        if isinstance(lengths := self._lengths, HostLengths):
            return tuple(lengths.all_seq_lens().tolist())
        return lengths.seq_lens.clone()

    @property
    def query_start(self) -> Int32[Tensor, " requests+1"]:
        """Request i's queries are tokens `query_start[i]` to `query_start[i + 1]`."""
        if traced_on_host(self):
            return outside_the_graph(lambda: self.query_start)
        return for_all_requests(self, ranges(on_this_stream(self)).query_start)

    @property
    def requests(self) -> Int64[Tensor, " tokens"]:
        """Each token's request, or -1 past the last request."""
        return _own_copy(self, 0)

    @property
    def positions(self) -> Int64[Tensor, " tokens"]:
        """Each token's global position, or -1 for padding."""
        return _own_copy(self, 1)

    def __repr__(self) -> str:
        lengths = self._lengths
        if isinstance(lengths, HostLengths):
            sizes = f"query_lens={_brief(lengths.query_lens)}, seq_lens={_brief(lengths.seq_lens)}"
            sizes += f", prefix_lens={_brief(lengths.groups.length)}" if lengths.groups else ""
        else:
            sizes = f"tokens={lengths.tokens}, max_query_len={lengths.max_query_len}"
            if lengths.prefix_len is not None:
                sizes += f", prefix_len={describe(lengths.prefix_len)}"
        shard = "" if self.shard == UNSHARDED else f", shard={self.shard}"
        head = f", first_head={self.first_head}" if self.first_head else ""
        chosen = "" if self.selected is None else f", selected={describe(self.selected)}"
        return f"Batch({sizes}, block_table={describe(self.block_table)}{shard}{head}{chosen})"


def _own_copy(batch: Batch, which: int) -> Tensor:
    """Returns one of `locate`'s results, such that the caller may write to it."""
    if traced_on_host(batch):
        return outside_the_graph(_own_copy, batch, which)
    return locate(on_this_stream(batch))[which].clone()


def locate(batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns each token's request and position. They may be memoised, so never write to them."""
    lengths = batch._lengths
    # Kept for every chunk, they would take memory in proportion to tokens × chunks.
    if isinstance(lengths, HostLengths) and lengths.whole_seq_lens is None:
        return memoised(batch, LOCATED, lambda: _locate(batch))
    return _locate(batch)


def _locate(batch: Batch) -> tuple[Tensor, Tensor]:
    found, lengths = ranges(batch), batch._lengths
    token = torch.arange(lengths.tokens, device=batch.block_table.device)
    if not lengths.count:
        return torch.full_like(token, -1), torch.full_like(token, -1)
    stops = found.query_start[1:].clamp(0, lengths.tokens).long()
    request = torch.searchsorted(stops, token, right=True)
    padding, request = request == lengths.count, request.clamp(max=lengths.count - 1)
    position = found.seq_lens.clamp(0, checks.MAX_LENGTH)[request] - stops[request] + token
    request = (request + lengths.first).masked_fill(padding, -1)
    return request, position.clamp(min=-1).masked_fill(padding, -1)


def on_this_stream(batch: Batch, device: torch.device | None = None) -> Batch:
    """Returns the batch whose uploads to `device` (by default its table's) are this stream's.

    An upload is ordered, and its memory is reused, with respect to one stream alone. So every
    stream but a host batch's first gets a copy of the batch, with a memo of its own.
    """
    lengths, device = batch._lengths, device or batch.block_table.device
    if device.type != "cuda" or not isinstance(lengths, HostLengths):
        return batch
    streams, stream = lengths.__dict__.setdefault("_streams", {}), raw_stream(device.index)
    # A graph cannot capture an upload, so it uses those of the warm-up call before it.
    if stream != streams.get("last", stream) and torch.cuda.is_current_stream_capturing():
        stream = streams["last"]
    streams["last"] = stream
    if stream == streams.setdefault("first", stream):
        return batch

    def copy() -> Batch:
        table = _as_int32(memo_of(batch).get(INT64_TABLE, batch.block_table))
        own = replace(lengths)
        own.__dict__["_streams"] = {"first": stream, "last": stream}
        return Batch(table, batch.shard, 0, own)

    return viewed_like(memoised(batch, (ON_STREAM, stream), copy), batch)


def _brief(numbers: Integers) -> str:
    return f"[{', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)}]"


def host_batch(
    query_lens: Sequence[int],
    seq_lens: Sequence[int],
    block_table: Int[Tensor, "requests table_width"] | Sequence[Sequence[int]],
    *,
    shard: Shard = UNSHARDED,
    prefixes: Sequence[Prefix] = (),
) -> Batch:
    """A batch whose lengths the host knows, as `chunked` and `route` need.

    `seq_lens` are global and include the new tokens; 0 is legal. The batch memoises plans and
    uploads, so `block_table` must not change while it is in use. A table on the CPU is checked
    against the cache, and copied to the cache's device once.

    `prefixes` promises that groups of requests begin with the same pages, which `mla` and
    `shared_prefix` then attend to once. A table on the CPU is checked against that too.
    """
    if torch.compiler.is_compiling():
        arguments = query_lens, seq_lens, block_table
        return outside_the_graph(host_batch, *arguments, shard=shard, prefixes=prefixes)
    new, whole = _as_array("query_lens", query_lens), _as_array("seq_lens", seq_lens)
    if len(new) != len(whole):
        raise ValueError(
            f"query_lens has {len(new)} entries and seq_lens has {len(whole)}; "
            "give one of each per request"
        )
    if (excess := new > whole).any():
        i = excess.argmax()
        raise ValueError(
            f"query_lens[{i}] = {new[i]} exceeds seq_lens[{i}] = {whole[i]}; "
            "seq_lens must include the new tokens"
        )
    if (tokens := new.sum()) > checks.MAX_LENGTH:
        raise ValueError(f"query_lens add up to {tokens}; a batch holds at most 2**30 tokens")
    row_lens = None
    if isinstance(block_table, list | tuple):
        block_table, row_lens = _table_from_lists(block_table)
    table = _checked_table(block_table, len(new), (torch.int32, torch.int64))
    zeros, groups = np.zeros_like(new), checked_groups(prefixes, new, whole)
    lengths = HostLengths(
        new, whole, zeros, whole, origins=zeros, total=len(new), row_lens=row_lens, groups=groups
    )
    # A batch built inside `torch.func.grad` may outlive it, and kernels need the table's address.
    batch = Batch(untracked(_as_int32(table)), checks.instance("shard", shard, Shard), 0, lengths)
    if table.is_cuda and table.dtype == torch.int64:
        # The conversion is ordered on this stream alone, so another must make its own.
        memo_of(on_this_stream(batch))[INT64_TABLE] = untracked(table)
    return batch


def device_batch(
    query_start: Int32[Tensor, " requests+1"],
    seq_lens: Int32[Tensor, " requests"],
    block_table: Int32[Tensor, "requests table_width"],
    *,
    tokens: int,
    max_query_len: int,
    shard: Shard = UNSHARDED,
    prefix_len: Int32[Tensor, ""] | None = None,
) -> Batch:
    """A batch whose lengths are never read on the host, so a CUDA graph can replay it after
    they change. Out-of-range lengths and page numbers are clamped.

    `query_start` rises from 0, by at most `max_query_len` a request. Tokens past its last entry,
    or before their request's position 0, are padding: slot -1 and state `(0, -inf)`.

    `prefix_len` promises that all the requests share the pages of that many first keys. It too
    may change between replays, and may be 0.
    """
    checks.tensor("query_start", query_start, ("requests + 1",), (torch.int32,))
    checks.tensor("seq_lens", seq_lens, ("requests",), (torch.int32,))
    if len(query_start) != len(seq_lens) + 1:
        raise ValueError(
            f"query_start has {len(query_start)} entries; for the {len(seq_lens)} requests of "
            f"seq_lens it needs {len(seq_lens) + 1}"
        )
    table = _checked_table(block_table, len(seq_lens), (torch.int32,))
    checks.same_device("query_start", query_start, "block_table", table)
    checks.same_device("seq_lens", seq_lens, "block_table", table)
    if prefix_len is not None:
        checks.tensor("prefix_len", prefix_len, (), (torch.int32,))
        checks.same_device("prefix_len", prefix_len, "block_table", table)
    tokens = checks.integer("tokens", tokens)
    if tokens > checks.MAX_LENGTH:
        raise ValueError(f"tokens is {tokens}; a batch holds at most 2**30")
    longest = checks.integer("max_query_len", max_query_len, min(tokens, len(seq_lens), 1))
    lengths = DeviceLengths(query_start, seq_lens, tokens, min(longest, tokens), prefix_len)
    return Batch(table, checks.instance("shard", shard, Shard), 0, lengths)


def _as_array(name: str, values: object) -> Integers:
    if type(values) is list and set(map(type, values)) == {int}:
        # NumPy finds the bounds many times faster than `checks` does.
        array = np.array(values)
        if array.dtype == np.int64 and array.min() >= 0 and array.max() <= checks.MAX_LENGTH:
            return array
    found = checks.lengths(name, values)
    return np.fromiter(found, np.int64, len(found))


def _table_from_lists(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Integers]:
    """Returns the table, with short rows filled up with -1, and each row's own length."""
    if not all(isinstance(row, Sequence) for row in rows):
        raise TypeError("block_table must be a tensor, or one list of page numbers per request")
    row_lens = np.fromiter(map(len, rows), np.int64, len(rows))
    # Only the entries that were given pass through Python, however wide the longest row is.
    table = np.full((len(rows), row_lens.max(initial=0)), -1, np.int32)
    if table.size:
        try:
            entries = torch.tensor([*chain.from_iterable(rows)], device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"block_table's lists must hold page numbers: {error}") from error
        checks.tensor("block_table", entries, ("pages",), (torch.int32, torch.int64))
        table[ragged_indices(row_lens)] = _as_int32(entries).tolist()
    return torch.from_numpy(table), row_lens


def _as_int32(table: Tensor) -> Tensor:
    return table if table.dtype == torch.int32 else table.clamp(-(2**31), 2**31 - 1).int()


def _checked_table(value: object, requests: int, dtypes: Sequence[torch.dtype]) -> Tensor:
    table = checks.tensor("block_table", value, ("requests", "table_width"), dtypes)
    if len(table) != requests:
        raise ValueError(f"block_table has {len(table)} rows; give one per request, {requests}")
    return table


def on_host(batch: Batch) -> HostLengths | None:
    """Returns the lengths of a `host_batch`, or None for a `device_batch`."""
    lengths = batch._lengths
    return lengths if isinstance(lengths, HostLengths) else None


def token_count(batch: Batch) -> int:
    return batch._lengths.tokens


def request_window(batch: Batch) -> range:
    """Returns the caller's numbers for the requests that a narrowed batch still spans."""
    lengths = batch._lengths
    return range(lengths.first, lengths.first + lengths.count)


def max_query_len(batch: Batch) -> int:
    return batch._lengths.max_query_len


def with_lengths(batch: Batch, lengths: HostLengths) -> Batch:
    return Batch(batch.block_table, batch.shard, batch.first_head, lengths)


def view_of(batch: Batch, first_head: int, selected: Tensor | None) -> Batch:
    """Returns a view of the batch, which shares its memo."""
    if first_head == batch.first_head and selected is None and batch.selected is None:
        return batch
    table, lengths = batch.block_table, batch._lengths
    return Batch(table, batch.shard, first_head, lengths, selected, base_of(batch))


def viewed_like(batch: Batch, other: Batch) -> Batch:
    """Returns a memoised batch with what no memo holds: the other's first head and selection."""
    return view_of(batch, other.first_head, other.selected)


def with_first_head(batch: Batch, first_head: int) -> Batch:
    return view_of(batch, first_head, batch.selected)


def base_of(batch: Batch) -> Batch:
    return batch if batch._base is None else batch._base


def ranges_are_copies(batch: Batch) -> bool:
    """Whether `ranges` copies strided device lengths, and so would miss their later values."""
    lengths = batch._lengths
    return isinstance(lengths, DeviceLengths) and not (
        lengths.query_start.is_contiguous() and lengths.seq_lens.is_contiguous()
    )


def traced_on_host(batch: Batch) -> bool:
    """Whether `torch.compile` is about to trace host lengths, whose arrays it takes for tensors."""
    return torch.compiler.is_compiling() and isinstance(batch._lengths, HostLengths)


def ranges(batch: Batch) -> Ranges:
    return batch._lengths.ranges(batch.shard, batch.block_table.device)


def send_together(parts: Sequence[Batch]) -> None:
    """Uploads the `ranges` of narrowings of one batch in a single copy."""
    windows = [part._lengths for part in parts if isinstance(part._lengths, HostLengths)]
    send_ranges(windows, parts[0].shard, parts[0].block_table.device)


def for_all_requests(batch: Batch, starts: Tensor) -> Tensor:
    """Returns a copy of offsets over the batch's window, widened to the caller's numbering."""
    lengths = batch._lengths
    if lengths.count == lengths.total:
        return starts.clone()
    index = torch.arange(lengths.total + 1, device=starts.device) - lengths.first
    return starts[index.clamp(0, lengths.count)]


def narrow(
    batch: Batch, window: slice, query_lens: Integers, key_from: Integers, key_to: Integers
) -> Batch:
    """Returns the batch of a `window` of this one's requests, with these tokens and key ranges."""
    old = batch._lengths
    assert isinstance(old, HostLengths)
    columns = query_lens, old.seq_lens[window], key_from, key_to, old.origins[window]
    first = old.first + window.start
    kept: dict[str, Any] = {"groups": old.groups, "joined": old.joined}
    new = HostLengths(*columns, old.total, first, old.padded, old.all_seq_lens(), **kept)
    return with_lengths(batch, new)


def only_requests(batch: Batch, wanted: NDArray[np.bool_]) -> Batch:
    """Returns the batch in which only the `wanted` requests of the window have tokens and keys."""
    old = batch._lengths
    assert isinstance(old, HostLengths)
    (kept,) = wanted.nonzero()
    if len(kept) == old.count > 0:
        # It shares the uploads. `batch` itself, memoised on itself, would wait for the collector.
        return with_lengths(batch, old)
    window = slice(kept.item(0), kept.item(-1) + 1) if len(kept) else slice(0, 0)
    wanted, key_from = wanted[window], old.key_from[window]
    key_to = np.where(wanted, old.key_to[window], key_from)
    return narrow(batch, window, old.query_lens[window] * wanted, key_from, key_to)


def idle(batch: Batch) -> Batch:
    """Returns the batch without any of its requests."""
    return memoised(batch, IDLE, lambda: only_requests(batch, np.zeros(batch._lengths.count, bool)))
