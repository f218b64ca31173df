"""Record a decode step for each size at start-up, then replay it with a single launch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serve_app.adapters.adapter import Adapter
from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.plain.kernels import Kernels, Pass
from serve_app.engine.kernels.weights import MAX_PARTS, DeviceAdapter
from serve_app.engine.model.batch import Batch

logger = logging.getLogger(__name__)

_LARGEST_RANK = MAX_PARTS * 512  # only scratch memory grows with it


@dataclass(frozen=True)
class _Graph:
    embeddings: Tensor
    packed_batch: Tensor
    replay: Pass


class DecodeGraphs:
    """The kernels find adapters through the batch's tensors, so one graph serves any of them."""

    def __init__(self, kernels: Kernels, tables: BlockTables, spare_block: int) -> None:
        self._kernels, self._tables, self._spare = kernels, tables, [spare_block]
        self._graphs: dict[int, _Graph] = {}

    @property
    def recorded(self) -> int:
        return len(self._graphs)

    def record(
        self,
        most_tokens: int,
        base: tuple[Adapter, DeviceAdapter],
        embed: Callable[[Batch], Tensor],
        forward: Callable[[Tensor, Batch], Tensor],
    ) -> None:
        """The largest comes first, so that the smaller ones fit into its scratch memory."""
        record = self._kernels.recorder()
        for size in reversed(self._kernels.graph_sizes(most_tokens)):
            batch = self._lay_out([Chunk(base[0], [0], 0, self._spare, 1)] * size, [base[1]] * size)
            batch.largest_rank, batch.scales_inputs = _LARGEST_RANK, True
            embeddings = embed(batch)
            try:
                replay = record(partial(forward, embeddings, batch))
            except torch.OutOfMemoryError:
                logger.warning("There is no memory to record a graph of %d tokens.", size)
                continue
            if replay is None:
                logger.info("Decode steps are not replayed, because PyTorch computes part of them.")
                return
            self._graphs[size] = _Graph(embeddings, batch.packed, replay)

    def replay(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        """The tokens' hidden states, or None if this step is not one to replay."""
        size = min((size for size in self._graphs if size >= batch.size), default=0)
        is_decoding = all(chunk.outputs == len(chunk.tokens) for chunk in batch.chunks)
        if (
            not (size and is_decoding)
            or batch.has_peft_layers
            or batch.largest_rank > _LARGEST_RANK
        ):
            return None
        # Every token becomes a chunk of its own, a draft's too. Further chunks only pad.
        chunks, adapters = [], []
        for chunk, adapter in zip(batch.chunks, batch.adapters, strict=True):
            for position, token in enumerate(chunk.tokens, chunk.start):
                chunks.append(Chunk(chunk.adapter, [token], position, chunk.blocks, 1))
                adapters.append(adapter)
        chunks += [Chunk(chunks[-1].adapter, [0], 0, self._spare, 1)] * (size - batch.size)
        adapters += adapters[-1:] * (size - batch.size)
        graph = self._graphs[size]
        graph.embeddings[: batch.size] = embeddings
        graph.packed_batch.copy_(self._lay_out(chunks, adapters).packed)
        return graph.replay()[: batch.size]

    def _lay_out(self, chunks: list[Chunk], adapters: list[DeviceAdapter]) -> Batch:
        return Batch(chunks, adapters, self._tables, self._kernels.tile_tokens, fixed_shape=True)
