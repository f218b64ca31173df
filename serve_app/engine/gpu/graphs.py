"""Record a decode step once for each batch size, then replay it with a single launch."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.blocks import BLOCK_SIZE
from serve_app.engine.cache import PagedCache
from serve_app.engine.layout import NO_ADAPTER, Layout, lay_out
from serve_app.engine.lora import LoraBank
from serve_app.engine.row import Weights
from serve_app.engine.scheduler import Chunk

logger = logging.getLogger(__name__)

Pass = Callable[[], Tensor]

_PADDING = Weights("padding")
_NARROWEST_TABLE = 4096 // BLOCK_SIZE


class CudaRecorder:
    """Turns a pass into a replay that writes to the same output tensor each time."""

    def __init__(self) -> None:
        self._pool: Any = None  # graphs never run at once, so they share their scratch memory
        self._stream = torch.cuda.Stream()  # which only graphs of one stream can do

    def __call__(self, run: Pass, strict: bool) -> Pass:
        """With `strict`, a pass that waits for the host raises before it can spoil a recording."""
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles kernels and sizes workspaces, which a recording may not do
            if strict:
                _run_without_waiting(run)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # Only this thread is held to the rules of recording: another may be loading an adapter.
        recording = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), recording:  # a failed recording leaves its stream current
            logits = run()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def _run_without_waiting(run: Pass) -> None:
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")


class DecodeGraphs:
    def __init__(
        self, compute: Callable[[Layout], Tensor], cache: PagedCache, bank: LoraBank
    ) -> None:
        self._compute, self._cache, self._bank = compute, cache, bank
        self._record = CudaRecorder()
        self._recorded: dict[tuple[int, int], tuple[Layout, Pass] | None] = {}
        self._is_first = True
        self._memory = (bank.version, cache.blocks)

    @property
    def recorded(self) -> int:
        return len(self._recorded)

    def replay(self, chunks: list[Chunk], slots: list[int], device: torch.device) -> Tensor | None:
        """The chunks' logits, or None if this step is not one to replay."""
        if any(len(chunk.tokens) > 1 for chunk in chunks):
            return None
        if self._memory != (memory := (self._bank.version, self._cache.blocks)):
            self._recorded.clear()  # they point at tensors that have moved
            self._memory, self._record = memory, CudaRecorder()

        size = _power_of_two(len(chunks))
        width = _power_of_two(max(_NARROWEST_TABLE, *(len(chunk.blocks) for chunk in chunks)))
        extra = size - len(chunks)
        padded = chunks + [Chunk(_PADDING, [0], 0, [self._cache.spare_block], False)] * extra
        layout = lay_out(padded, slots + [NO_ADAPTER] * extra, device, width)
        if (size, width) not in self._recorded:
            self._recorded[size, width] = self._try_to_record(layout)
        if (recorded := self._recorded[size, width]) is None:
            return None
        inputs, replay = recorded
        torch._foreach_copy_(inputs.tensors(), layout.tensors())
        return replay()[: len(chunks)]

    def _try_to_record(self, layout: Layout) -> tuple[Layout, Pass] | None:
        # Strictness holds for every thread, so it is kept to the first recording: the probe's.
        strict, self._is_first = self._is_first, False
        try:
            return layout, self._record(lambda: self._compute(layout), strict)
        except torch.OutOfMemoryError:
            logger.warning("No memory to record a CUDA graph of %d rows.", len(layout.chunks))
            return None


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
