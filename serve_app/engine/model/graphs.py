"""Record a decode step for each size at start-up, then replay it without the model's Python."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.contract import Kernels, Pass
from serve_app.engine.kernels.weights import MAX_PARTS, DeviceAdapter
from serve_app.engine.model.batch import CONTINUES, Batch
from serve_app.errors import summary

logger = logging.getLogger(__name__)

_LARGEST_RANK = MAX_PARTS * 512  # only scratch memory grows with it


@dataclass(frozen=True)
class _Graph:
    embeddings: Tensor
    packed_batch: Tensor
    replay: Pass


class DecodeGraphs:
    """The kernels find adapters through the batch's tensors, so one graph serves any of them."""

    def __init__(self, kernels: Kernels, tables: BlockTables, padding: Chunk) -> None:
        """`padding` is one token of the base, in the cache's spare block."""
        self._kernels = kernels
        self._tables = tables
        self._padding = padding
        self._graphs: dict[int, _Graph] = {}

    @property
    def recorded(self) -> int:
        return len(self._graphs)

    def record(
        self,
        most_tokens: int,
        base: DeviceAdapter,
        embed: Callable[[Batch], Tensor],
        forward: Callable[[Tensor, Batch], Tensor],
    ) -> None:
        """Steps also run without graphs, so a recording that fails costs only speed."""
        try:
            self._graphs = self._record_each_size(most_tokens, base, embed, forward)
        except Exception as error:
            # No earlier graph is kept: a failed one frees a workspace that they point to.
            # This raises in turn if the card no longer runs anything.
            torch.ones(1, device=self._kernels.device).add(1).item()
            logger.warning("Decode steps are not replayed: recording raised %s", summary(error))

    def replay(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        """The tokens' hidden states, or None if this step is not one to replay."""
        size = min((size for size in self._graphs if size >= batch.size), default=0)
        is_decoding = all(chunk.outputs == len(chunk.tokens) for chunk in batch.chunks)
        fits = size and batch.largest_rank <= _LARGEST_RANK
        if not (fits and is_decoding) or batch.has_peft_layers:
            return None
        # Every token becomes a chunk of its own, a draft's too. Further chunks only pad.
        chunks = []
        adapters = []
        for chunk, adapter in zip(batch.chunks, batch.adapters, strict=True):
            chunks += _single_tokens(chunk)
            adapters += [adapter] * len(chunk.tokens)
        chunks += [self._padding] * (size - batch.size)
        adapters += adapters[-1:] * (size - batch.size)
        graph = self._graphs[size]
        graph.embeddings[: batch.size] = embeddings
        graph.packed_batch.copy_(self._lay_out(chunks, adapters).packed)
        return graph.replay()[: batch.size]

    def _record_each_size(
        self,
        most_tokens: int,
        base: DeviceAdapter,
        embed: Callable[[Batch], Tensor],
        forward: Callable[[Tensor, Batch], Tensor],
    ) -> dict[int, _Graph]:
        """The largest comes first, so that the smaller ones fit into its scratch memory."""
        recorder = self._kernels.recorder()
        if recorder is None:
            return {}
        graphs = {}
        for size in reversed(recorder.sizes(most_tokens)):
            batch = self._lay_out([self._padding] * size, [base] * size)
            batch.largest_rank = _LARGEST_RANK
            batch.scales_inputs = True
            embeddings = embed(batch)
            replay = recorder.record(partial(forward, embeddings, batch))
            if replay is None:
                logger.info("Decode steps are not replayed, because what they do varies.")
                return {}
            graphs[size] = _Graph(embeddings, batch.packed, replay)
        return graphs

    def _lay_out(self, chunks: list[Chunk], adapters: list[DeviceAdapter]) -> Batch:
        return Batch(chunks, adapters, self._tables, self._kernels.tile_tokens, fixed_shape=True)


def _single_tokens(chunk: Chunk) -> list[Chunk]:
    if len(chunk.tokens) == 1:
        return [chunk]
    first, *others = chunk.tokens
    chunks = [replace(chunk, tokens=[first])]
    for position, token in enumerate(others, chunk.start + 1):
        chunks.append(replace(chunk, tokens=[token], start=position, state=CONTINUES))
    return chunks
