"""Record a forward pass as a CUDA graph."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels.contract import Pass, Workload
from serve_app.engine.process import check_once_for_waits

_SMALL_SIZES = (5, 6, 7)  # from 8 tokens on, bitsandbytes unpacks whole weights
MIXED_SIZE_STEP = 64
LARGEST_MIXED_SIZE = 512
"""A larger step keeps the card busy for longer than Python takes to launch it."""


class CudaRecorder:
    """Turns a pass into a replay that writes to the same output tensor each time."""

    def __init__(self, records_prompts: bool) -> None:
        self._records_prompts = records_prompts
        self._pool: Any = None  # graphs never run at once, so they share their scratch memory

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Graphs that share their scratch memory must all be recorded on one."""
        return torch.cuda.Stream()

    def sizes(self, most_tokens: int) -> list[int]:
        powers = [2**power for power in range((most_tokens - 1).bit_length() + 1)]
        return sorted(powers + [size for size in _SMALL_SIZES if size < powers[-1]])

    def mixed_sizes(self, most_tokens: int) -> list[int]:
        largest = min(most_tokens, LARGEST_MIXED_SIZE) if self._records_prompts else 0
        return list(range(MIXED_SIZE_STEP, largest + MIXED_SIZE_STEP, MIXED_SIZE_STEP))

    def workloads(self) -> list[Workload]:
        """A launch takes time even if it finds nothing to do."""
        return list(Workload)

    def record(self, run: Pass) -> Pass:
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles kernels and sizes workspaces, which a recording may not do
            check_once_for_waits(run)  # a wait would spoil a recording
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # Only this thread is held to the rules of recording: another may be loading an adapter.
        recording = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), recording:  # a failed recording leaves its stream current
            output = run()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
