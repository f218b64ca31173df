"""Keep the work of loading an adapter on a GPU apart from the steps that run meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def on_the_loading_stream(device: torch.device) -> Iterator[None]:
    """Inside it, reading a tensor back waits for no step of the engine."""
    if device.type != "cuda":
        yield
        return
    stream = _loading_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


def wait_for_this_stream(device: torch.device) -> None:
    """A step must end on the card too, or a load could reuse memory that it still reads."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@cache
def _loading_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since the allocator keeps freed memory for each."""
    return torch.cuda.Stream(device)
