"""What each rank knows of the others, and the collectives that join their results."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from serve_app.errors import LoadError
from serve_app.private.torch import collective_backend
from serve_app.ranks.twins import Twins

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class RankError(LoadError):
    """A rank has died or fallen out of step, so the replica can compute nothing more."""


class Ranks:
    """By itself it is a single process, or a follower. `Leader` also commands the others."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.device = torch.device("cpu")
        self.twins = Twins()
        self.twins.add(self, "ranks")
        self.collectives = 0
        """How many it has begun. Ranks that agree on this are in step."""
        self._backend: Any = None

    @property
    def pids(self) -> list[int]:
        return [os.getpid()]

    def call(self, function: Callable[..., Returned], *args: Any) -> Returned:
        """Run it on every rank, and return this rank's result."""
        return function(*args)

    def mirror(self, make: Callable[..., Returned], *args: Any) -> Returned:
        """As `call`, and each rank keeps its result. In later calls, each gets its own."""
        return make(*args)

    def share(self, constant: object) -> None:
        """Send it to the other ranks once, and not again with each call that holds it."""
        if self.is_commanding and constant not in self.twins:
            self.mirror(_itself, constant)

    @property
    def is_commanding(self) -> bool:
        """Whether this thread must pass a call on. Inside a call, all ranks are already at work."""
        return False

    def connect(self, meeting_file: str, device: torch.device) -> None:
        self.device = device
        self._backend = collective_backend(meeting_file, self.rank, self.size, device)

    def own_heads(self, count: int) -> slice:
        """With more ranks than heads, several ranks hold the same one."""
        first = self.rank * count // self.size
        return slice(first, first + max(1, count // self.size))

    def sum(self, x: Tensor) -> Tensor:
        """Add up every rank's contiguous `x`, in place."""
        self.collectives += 1
        self._backend.allreduce(x).wait()
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first axis."""
        self.collectives += 1
        out = x.new_empty(self.size, *x.shape)
        self._backend.allgather([list(out)], [x.contiguous()]).wait()
        return out

    def gather_columns(self, x: Tensor) -> Tensor:
        """Every rank's `x`, side by side."""
        return self.gather(x).movedim(0, -2).flatten(-2).contiguous()

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite the contiguous `x` with rank 0's."""
        self.collectives += 1
        self._backend.broadcast(x, 0).wait()
        return x

    def least(self, number: int) -> int:
        if self.size == 1:
            return number
        return int(self.gather(torch.tensor([number], device=self.device)).min())


ALONE = Ranks()


def _itself(value: object) -> object:
    return value


class _OnRanks(Protocol):
    ranks: Ranks


Owner = TypeVar("Owner", bound=_OnRanks)


def on_every_rank(
    method: Callable[Concatenate[Owner, Arguments], Returned],
) -> Callable[Concatenate[Owner, Arguments], Returned]:
    """For a method of an object that `Ranks.mirror` has made. It takes no keywords."""

    @wraps(method)
    def everywhere(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if self.ranks.is_commanding:
            returned: Returned = self.ranks.call(getattr(self, method.__name__), *args, **kwargs)
            return returned
        return method(self, *args, **kwargs)

    return everywhere
