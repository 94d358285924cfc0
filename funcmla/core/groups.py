"""The ranks that share a context, and the collectives between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from funcmla.core.shard import Shard

Wait = Callable[[], object]


class Group(ABC):
    """Messages are contiguous bytes, which every backend can move, whatever they encode."""

    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def all_gather(self, received: Tensor, message: Tensor) -> Wait:
        """Starts filling `received[r]` with rank r's message. Call the result before reading it."""

    @abstractmethod
    def all_to_all(self, received: Tensor, messages: Tensor) -> None:
        """Fills `received[r]` with rank r's `messages[self.rank()]`."""

    def shift(self, received: Tensor, message: Tensor) -> None:
        """Fills `received` with the previous rank's message. Rank 0's previous is the last."""
        raise NotImplementedError(f"{type(self).__name__} cannot send to a single rank")

    def __repr__(self) -> str:
        return f"<rank {self.rank()} of {self.size()}>"


@dataclass(frozen=True, repr=False)
class Distributed(Group):
    group: Any

    def rank(self) -> int:
        return int(self.group.rank())

    def size(self) -> int:
        return int(self.group.size())

    def all_gather(self, received: Tensor, message: Tensor) -> Wait:
        # PyTorch 2.13 renamed this call.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work: Any = gather(received.view(-1), message, group=self.group, async_op=True)
        wait: Wait = work.wait
        return wait

    def all_to_all(self, received: Tensor, messages: Tensor) -> None:
        dist.all_to_all_single(received, messages, group=self.group)

    def shift(self, received: Tensor, message: Tensor) -> None:
        rank, world = self.rank(), self.size()
        if world == 1:
            received.copy_(message)
            return
        send = dist.P2POp(dist.isend, message, group=self.group, group_peer=(rank + 1) % world)
        receive = dist.P2POp(dist.irecv, received, group=self.group, group_peer=(rank - 1) % world)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()


def check_rank(shard: Shard, group: Group) -> None:
    if (shard.rank, shard.world) != (group.rank(), group.size()):
        raise ValueError(
            f"batch has {shard}, but this is rank {group.rank()} of a group of {group.size()}; "
            f"build it with shard=Shard({group.rank()}, {group.size()}, interleave)"
        )


def as_group(group: object) -> Group:
    if isinstance(group, Group):
        return group
    if dist.is_available():
        from torch.distributed.device_mesh import DeviceMesh

        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"group is a DeviceMesh of {group.ndim} dimensions; pass the slice that shares "
                    'the context, such as mesh["dcp"]'
                )
            group = group.get_group()
        if isinstance(group, dist.ProcessGroup):
            return Distributed(group)
    raise TypeError(
        "group must be a torch.distributed process group that this rank is in, a 1-D DeviceMesh, "
        f"or a group from simulate_ranks, got {group!r}"
    )
