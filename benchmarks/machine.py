"""What this machine can do at best, to set the figures against."""

import time
from collections.abc import Callable

import torch


def best_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    """The shortest of several runs, each waited for on the GPU too."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def read_bytes_per_s(device: str = "cpu") -> float:
    data = torch.ones(2**28, device=device)
    return data.nbytes / best_seconds(data.sum)
