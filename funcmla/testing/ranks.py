"""Trying decode context parallelism on one device."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcmla.core import checks
from funcmla.core.batch import Batch, host_batch, on_host, viewed_like
from funcmla.core.cache import Cache, stored, with_stored_rows
from funcmla.core.groups import Group, Wait
from funcmla.core.paging import bound_to, read_rows
from funcmla.core.prefixes import Prefix, whole_pages
from funcmla.core.shard import Shard
from funcmla.core.torch_modes import is_in_torch_func

T = TypeVar("T")


class _Abandoned(RuntimeError):
    """A rank waited for another that had ended. If that one raised, its error is the cause."""


@dataclass
class _Meeting:
    """`rounds[n]` holds what each rank brought to its n-th collective."""

    world: int
    changed: threading.Condition = field(default_factory=threading.Condition)
    rounds: dict[int, dict[int, tuple[str, Tensor]]] = field(default_factory=dict)
    ended: set[int] = field(default_factory=set)


class SimulatedGroup(Group):
    """`collectives` lists the name and the bytes sent of each collective that this rank joined."""

    def __init__(self, meeting: _Meeting, rank: int) -> None:
        self._meeting, self._rank = meeting, rank
        self.collectives: list[tuple[str, int]] = []

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._meeting.world

    def all_gather(self, received: Tensor, message: Tensor) -> Wait:
        torch.stack(self._meet("all_gather", message), out=received)
        return lambda: None

    def all_to_all(self, received: Tensor, messages: Tensor) -> None:
        torch.stack([sent[self._rank] for sent in self._meet("all_to_all", messages)], out=received)

    def shift(self, received: Tensor, message: Tensor) -> None:
        received.copy_(self._meet("shift", message)[self._rank - 1])

    def _meet(self, name: str, message: Tensor) -> list[Tensor]:
        meeting, number = self._meeting, len(self.collectives)
        self.collectives.append((name, message.numel()))
        with meeting.changed:
            brought = meeting.rounds.setdefault(number, {})
            brought[self._rank] = name, message.clone()
            if len(brought) == meeting.world:
                del meeting.rounds[number]
                meeting.changed.notify_all()
            while len(brought) < meeting.world:
                if absent := meeting.ended - brought.keys():
                    raise _Abandoned(
                        f"rank {min(absent)} ended without joining rank {self._rank}'s {name}"
                    )
                meeting.changed.wait()
        kinds = [(brought[rank][0], list(brought[rank][1].shape)) for rank in range(meeting.world)]
        if any(kind != kinds[0] for kind in kinds):
            raise RuntimeError(f"the ranks disagree on a collective and its bytes: {kinds}")
        return [brought[rank][1] for rank in range(meeting.world)]


def simulate_ranks(world: int, fn: Callable[[SimulatedGroup], T]) -> list[T]:
    """Calls `fn(group)` for every rank, in threads of this process, and returns the results.

    Ranks take turns, changing over at collectives, so `fn` need not be thread-safe. It re-raises a
    rank's error. A rank that ends while another waits for it is an error too.
    """
    meeting = _Meeting(checks.integer("world", world, 1))
    if not callable(fn):
        raise TypeError(f"fn must be a function of a group, got {type(fn).__name__}")
    if is_in_torch_func():
        raise ValueError(
            "simulate_ranks runs threads, which torch.func cannot follow; call it outside"
        )
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    # A thread inherits none of these.
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def play(rank: int) -> None:
        on_stream: Any = nullcontext() if stream is None else torch.cuda.stream(stream)
        # The lock is given up only to wait in a collective. Triton's interpreter needs that.
        with meeting.changed:
            try:
                if stream is not None:
                    torch.cuda.set_device(stream.device)
                with (
                    torch.inference_mode(inference),
                    torch.set_grad_enabled(grad),
                    # Otherwise all ranks' backward passes share the GPU's one thread, and block it.
                    torch.autograd.set_multithreading_enabled(False),
                    on_stream,
                ):
                    results[rank] = fn(SimulatedGroup(meeting, rank))
            except BaseException as error:
                error.add_note(f"Raised on simulated rank {rank} of {world}.")
                errors.append(error)
            finally:
                meeting.ended.add(rank)
                meeting.changed.notify_all()

    # Inside a function under `jit`, the ranks keep its interpreter.
    threads = [
        threading.Thread(target=copy_context().run, args=(play, rank), daemon=True)
        for rank in range(world)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise next((error for error in errors if not isinstance(error, _Abandoned)), errors[0])
    return [results[rank] for rank in range(world)]


def shard_cache(
    cache: Cache, batch: Batch, world: int, interleave: int = 1
) -> list[tuple[Cache, Batch]]:
    """Each rank's cache and batch, from a whole cache and the `host_batch` that reads it.

    The shards are copies, bit for bit, with one new block table that serves all ranks. Each
    rank's batch keeps any selection and prefixes.
    """
    batch = bound_to(cache, batch)
    shards = [Shard(rank, world, interleave) for rank in range(checks.integer("world", world, 1))]
    if (lengths := on_host(batch)) is None or batch.shard.world > 1:
        raise ValueError(f"batch must be an unsharded host_batch, got {batch}")
    query_lens, seq_lens = lengths.query_lens.tolist(), lengths.seq_lens.tolist()
    needed = [-(-shards[0].local_len(n) // cache.page_size) for n in seq_lens]
    firsts = list(accumulate(needed, initial=0))
    table = [list(range(first, stop)) for first, stop in pairwise(firsts)]
    unit, groups = whole_pages(cache.page_size, shards[0]), defaultdict(list)
    for i, (leader, length) in enumerate(zip(*lengths.groups or ((), ()), strict=True)):
        shared = length // unit * unit // world // cache.page_size
        table[i][:shared] = table[leader][:shared]
        groups[leader, length].append(i)
    prefixes = [Prefix(requests, length) for (_, length), requests in groups.items()]
    sequences = read_rows(cache, batch, None).rows.split(seq_lens)
    pieces = []
    for shard in shards:
        pages = stored(cache).new_zeros((firsts[-1], *cache.pages.shape[1:]))
        for first, rows in zip(firsts, sequences, strict=False):
            held = shard.position(torch.arange(shard.local_len(len(rows)), device=rows.device))
            pages[first:].flatten(0, 1)[: len(held)] = rows[held]
        own = host_batch(query_lens, seq_lens, table, shard=shard, prefixes=prefixes)
        own_cache = with_stored_rows(cache, pages)
        pieces.append((own_cache, viewed_like(bound_to(own_cache, own), batch)))
    return pieces
