"""What is worked out once for a batch, and then serves every layer of its step.

A batch's memo is a plain dictionary, which is freed with the batch. A batch never changes, so an
entry goes stale only as its row says. No value may refer to the batch itself, or the batch would
wait for the garbage collector. A key is one of these constants, or a tuple that begins with one.

Views from `from_head` and `select` share their batch's memo. So an entry that depends on
`first_head` has it in its key, none holds a selection, and a memoised batch goes through
`viewed_like` before it is used, as in `Call.on`.

| Key | Value | Stale |
|---|---|---|
| LOCATED | each token's request and position | never: whole host batches only |
| ON_STREAM, stream | the batch's copy for a stream that is not its first | never |
| INT64_TABLE | the GPU table from which `block_table` was converted | if that is written to |
| IDLE | the batch without its requests | never |
| OTHER_RANK, shard | the batch with that shard | never |
| FITS, pages, page size, rank | None, once the table is checked | if the table is written to |
| UPLOADED, device | the batch with its table there | if the table is written to |
| CHUNKS, max_keys, planner, page size | each chunk's batch and tokens | if the planner is impure |
| PARTS, the expression, page size | a partition's tasks | if its planner is impure |
| SPLIT, rule | `route`'s two sides | if the rule is impure |
| SHARING, a number of positions | which requests share keys in range, or None | never |
| PREFIX_SPLIT, page size | a host batch's own keys, its groups, and their tokens | never |
| PREFIX_BUFFER, the cut, stream | a device batch's two halves | each call rewrites them |
| WORTH_SHARING, the shapes | whether `mla` uses the prefixes | never |
| NEW_ROWS | where the tokens' own rows lie among the gathered ones | never |
| EXCHANGE | the batches that `dcp` sends and receives | never |
| RECEIVED, runs, page size | the batch over `dcp`'s received keys | never: whole batches only |
| SHOWN, the mask's bounds, first head, heads | the batch less hidden keys, or None | never |
| GREATEST_INDICES | the greatest request and position that a mod sees | never |
| PASSED | the facts of the last call that passed `mla`'s checks | compared at each call |
| LAYER_PASSED | the same, for the check before a layer writes its cache | compared at each call |
| REQUESTS, heads, causal | the kernels' `Requests` | never: a copy of lengths is not kept |
| TABLE, pages, page size | the kernels' `Table` | never: a copy of the table is not kept |
| REPLAY, the launches' facts | a replay, None, or a marker to try next time | checks itself |
| SHORTCUT | the first `mla` that wrote to an `out`, and its shortcut or None | checks itself |
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from funcmla.core.torch_modes import outliving_the_call

if TYPE_CHECKING:
    from funcmla.core.batch import Batch

T = TypeVar("T")

LOCATED = "located"
ON_STREAM = "on stream"
INT64_TABLE = "int64 table"
IDLE = "idle"
OTHER_RANK = "other rank"
FITS = "fits"
UPLOADED = "uploaded"
CHUNKS = "chunks"
PARTS = "parts"
SPLIT = "split"
SHARING = "sharing"
PREFIX_SPLIT = "prefix split"
PREFIX_BUFFER = "prefix buffer"
WORTH_SHARING = "worth sharing"
NEW_ROWS = "new rows"
EXCHANGE = "exchange"
RECEIVED = "received"
SHOWN = "shown"
GREATEST_INDICES = "greatest indices"
PASSED = "passed"
LAYER_PASSED = "layer passed"
REQUESTS = "requests"
TABLE = "table"
REPLAY = "replay"
SHORTCUT = "shortcut"

_MISSING = object()


def memo_of(batch: "Batch") -> dict[Hashable, Any]:
    memo: dict[Hashable, Any] = (batch._base or batch).__dict__.setdefault("_memo", {})
    return memo


def memoised(batch: "Batch", key: Hashable, make: Callable[[], T]) -> T:
    """Returns `make()`, which is computed once for this batch and key."""
    memo = memo_of(batch)
    found: T = memo.get(key, _MISSING)
    if found is _MISSING:
        with outliving_the_call():
            found = memo.setdefault(key, make())
    return found
