"""The processes that train one run together. A single process is a group of one, and takes the same path."""

import datetime
import itertools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from staticfire.config.errors import StaticfireError
from staticfire.engine.stopping import Stop

T = TypeVar("T")


class ProcessGroup:
    def __init__(self, rank: int = 0, world_size: int = 1, store: Any = None) -> None:
        self.rank = rank
        self.world_size = world_size
        self._store = store
        self._messages = itertools.count()

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        """Joins the process group, in a process that torchrun started."""
        store, rank, size = next(dist.rendezvous("env://", timeout=datetime.timedelta(hours=1)))
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.PrefixStore("collectives", store), rank=rank, world_size=size)
        return cls(rank, size, store)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def follow(self, decide: Callable[[], T]) -> T:
        """Calls `decide` on rank 0 alone. Every rank returns its value, or raises its Stop or its expected error.

        The answer travels through the rendezvous store, so that no device has to synchronise for it.
        """
        if self.world_size == 1:
            return decide()
        key = f"decision/{next(self._messages)}"
        answer: Any
        if self.leads:
            try:
                answer = decide()
            except (Stop, StaticfireError) as error:
                answer = error
            for rank in range(1, self.world_size):
                self._store.set(f"{key}/{rank}", pickle.dumps(answer))
        else:
            answer = pickle.loads(self._store.get(f"{key}/{self.rank}"))
            self._store.delete_key(f"{key}/{self.rank}")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor := tensor.clone())
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            dist.broadcast(tensor, 0)


# Under FSDP2 a parameter is a DTensor, of which each process holds some rows. These accept either kind.


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_part_of(values: Tensor, like: Any) -> Tensor:
    """Returns this process's shard of `values`, sharded as `like` is."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None).to_local()
