"""What waits for what on a GPU: loading stays apart from the steps, and reading behind them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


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


def download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Start to copy them to the host. The result gives their lists, and waits for no later work."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = None
    if tensors[0].is_cuda:
        copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def read() -> list[Any]:
        if copied:
            copied.synchronize()
        return [each.tolist() for each in copies]

    return read


@cache
def _loading_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since the allocator keeps freed memory for each."""
    return torch.cuda.Stream(device)
