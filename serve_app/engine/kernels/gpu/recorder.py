"""Record a forward pass as a CUDA graph."""

import threading
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels.plain.kernels import Pass

_has_recorded = threading.Event()


class CudaRecorder:
    """Turns a pass into a replay that writes to the same output tensor each time."""

    def __init__(self) -> None:
        # Graphs never run at once, so they share their scratch memory. For that they must all be
        # recorded on one stream.
        self._pool: Any = None
        self._stream = torch.cuda.Stream()

    def __call__(self, run: Pass) -> Pass:
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles kernels and sizes workspaces, which a recording may not do
            # This check affects every thread, so only the start-up probe's first graph gets it.
            if not _has_recorded.is_set():
                _has_recorded.set()
                _run_without_waiting(run)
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


def _run_without_waiting(run: Pass) -> None:
    """Raises if the pass waits for the card, which would spoil a recording."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
