"""Record a decode step once for each shape, then replay it with a single launch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serve_app.engine.batching.blocks import BLOCK_SIZE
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
        return len(self._graphs)

    def replay(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        """The tokens' hidden states, or None if this step is not one to replay."""
        if batch.has_peft_layers or any(c.outputs < len(c.tokens) for c in batch.chunks):
            return None
        padded = self._padded(batch)
        shape = (padded.size, padded.table_width, padded.largest_rank, padded.scales_inputs)
        if shape not in self._graphs:
            self._graphs[shape] = self._try_to_record(embeddings, padded)
        if (graph := self._graphs[shape]) is None:
            return None
        graph.embeddings[: batch.size] = embeddings
        graph.packed_batch.copy_(padded.packed)
        return graph.replay()[: batch.size]

    def _padded(self, batch: Batch) -> Batch:
        """Every token as a chunk of its own, a draft's too, with each size rounded up."""
        chunks, adapters = [], []
        for chunk, adapter in zip(batch.chunks, batch.adapters, strict=True):
            for position, token in enumerate(chunk.tokens, chunk.start):
                chunks.append(replace(chunk, tokens=[token], start=position))
                adapters.append(adapter)
        extra = _power_of_two(batch.size) - batch.size
        chunks += [replace(chunks[-1], start=0, blocks=[self._spare_block])] * extra
        adapters += adapters[-1:] * extra
        width = _power_of_two(max(_NARROWEST_TABLE, batch.table_width))
        padded = Batch(chunks, adapters, self._kernels.tile_tokens, self._kernels.device, width)
        padded.largest_rank = _power_of_two(max(_SMALLEST_RANK, batch.largest_rank))
        return padded

    def _try_to_record(self, embeddings: Tensor, batch: Batch) -> _Graph | None:
        inputs = embeddings.new_zeros(batch.size, embeddings.shape[1])
        try:
            replay = self._record(lambda: self._forward(inputs.clone(), batch))
        except torch.OutOfMemoryError:
            logger.warning("There is no memory to record a graph of %d tokens.", batch.size)
            return None
        return _Graph(inputs, batch.packed, replay)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
