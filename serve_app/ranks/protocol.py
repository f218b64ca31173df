"""What rank 0 and a follower say to each other, over a socket pair that only they hold."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

BEAT_S = 1
"""A follower sends None this often, to show that it lives."""


@dataclass(frozen=True)
class Broadcast:
    """Stands for a tensor among the arguments, which follows from device to device."""

    shape: Sequence[int]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    key: Hashable | None
    """If it is set, the result is a twin of this key."""
    freed: Sequence[Hashable]


@dataclass(frozen=True)
class Done:
    collectives: int
    error: str | None = None
