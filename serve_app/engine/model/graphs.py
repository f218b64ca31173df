"""Record a decode step once for each shape, then replay it with a single launch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.batching.blocks import BLOCK_SIZE
from serve_app.engine.batching.sequence import Chunk
from serve_app.engine.kernels.batch import Batch
from serve_app.engine.kernels.plain import Kernels, Pass

logger = logging.getLogger(__name__)

_NARROWEST_TABLE = 4096 // BLOCK_SIZE
_SMALLEST_RANK = 64


@dataclass(frozen=True)
class _Graph:
    embeddings: Tensor
    packed_batch: Tensor
    replay: Pass


class DecodeGraphs:
    """The kernels find adapters through the batch's tensors, so one graph serves any of them."""

    def __init__(
        self, forward: Callable[[Tensor, Batch], Tensor], kernels: Kernels, spare_block: int
    ) -> None:
        assert kernels.make_recorder
        self._forward, self._kernels, self._spare_block = forward, kernels, spare_block
        self._record = kernels.make_recorder()
        self._graphs: dict[object, _Graph | None] = {}

    @property
    def recorded(self) -> int:
        return sum(graph is not None for graph in self._graphs.values())

    def replay(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        """The tokens' hidden states, or None if this step is not one to replay."""
        size = self._kernels.graph_size(batch.size)
        is_decoding = all(chunk.outputs == len(chunk.tokens) for chunk in batch.chunks)
        if size is None or batch.has_peft_layers or not is_decoding:
            return None
        table_width = _power_of_two(max(_NARROWEST_TABLE, batch.table_width))
        rank = _power_of_two(max(_SMALLEST_RANK, batch.largest_rank))
        shape = (size, table_width, rank, batch.scales_inputs)
        if shape in self._graphs and self._graphs[shape] is None:
            return None
        padded = self._padded(batch, size, table_width)
        if shape not in self._graphs:
            padded.largest_rank = rank
            self._graphs[shape] = self._try_to_record(embeddings, padded)
        if (graph := self._graphs[shape]) is None:
            return None
        graph.embeddings[: batch.size] = embeddings
        graph.packed_batch.copy_(padded.packed)
        return graph.replay()[: batch.size]

    def _padded(self, batch: Batch, size: int, table_width: int) -> Batch:
        """Every token as a chunk of its own, a draft's too, and then chunks that only pad."""
        chunks, adapters = [], []
        for chunk, adapter in zip(batch.chunks, batch.adapters, strict=True):
            for position, token in enumerate(chunk.tokens, chunk.start):
                chunks.append(Chunk(chunk.adapter, [token], position, chunk.blocks, 1))
                adapters.append(adapter)
        chunks += [Chunk(chunks[-1].adapter, [0], 0, [self._spare_block], 1)] * (size - batch.size)
        adapters += adapters[-1:] * (size - batch.size)
        return Batch(chunks, adapters, self._kernels.tile_tokens, self._kernels.device, table_width)

    def _try_to_record(self, embeddings: Tensor, batch: Batch) -> _Graph | None:
        inputs = embeddings.new_zeros(batch.size, embeddings.shape[1])
        try:
            replay = self._record(lambda: self._forward(inputs, batch))
        except torch.OutOfMemoryError:
            logger.warning("There is no memory to record a graph of %d tokens.", batch.size)
            return None
        return _Graph(inputs, batch.packed, replay) if replay else None


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
