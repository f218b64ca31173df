"""Record a step for each size at start-up, then replay it without the model's Python."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.contract import Kernels, Pass
from serve_app.engine.kernels.weights import MAX_PARTS, DeviceAdapter
from serve_app.engine.model.batch import CONTINUES, Batch, StepShape
from serve_app.errors import summary

logger = logging.getLogger(__name__)

_LARGEST_RANK = MAX_PARTS * 512  # only scratch memory grows with it


@dataclass(frozen=True)
class _Graph:
    shape: StepShape
    embeddings: Tensor
    packed_batch: Tensor
    replay: Pass


class StepGraphs:
    """The kernels find adapters through the batch's tensors, so one graph serves any of them."""

    def __init__(self, kernels: Kernels, tables: BlockTables, padding: Chunk) -> None:
        """`padding` is one token of the base, in the cache's spare block."""
        self._kernels = kernels
        self._tables = tables
        self._padding = padding
        self._graphs: list[_Graph] = []  # the smallest first

    @property
    def shapes(self) -> list[StepShape]:
        return [graph.shape for graph in self._graphs]

    def record(
        self,
        rows: int,
        prompt_tokens: int,
        base: DeviceAdapter,
        embed: Callable[[Batch], Tensor],
        forward: Callable[[Tensor, Batch], Tensor],
    ) -> None:
        """Steps also run without graphs, so a recording that fails costs only speed."""
        recorder = self._kernels.recorder()
        if recorder is None:
            return
        shapes = [StepShape(size, chunks=size, decoding=size) for size in recorder.sizes(rows)]
        for size in recorder.mixed_sizes(prompt_tokens):
            padding_chunks = blocks_for(size)
            shapes.append(
                StepShape(size, chunks=rows + padding_chunks, decoding=min(rows, size - 1))
            )
        try:
            # The largest comes first, so that the smaller ones fit into its scratch memory.
            for shape in sorted(shapes, key=lambda each: -each.tokens):
                batch = self._lay_out([], [base], shape)
                batch.largest_rank = _LARGEST_RANK
                batch.scales_inputs = True
                embeddings = embed(batch)
                replay = recorder.record(partial(forward, embeddings, batch))
                if replay is None:
                    logger.info("Steps are not replayed, because what they do varies.")
                    self.drop()
                    return
                self._graphs.insert(0, _Graph(shape, embeddings, batch.packed, replay))
        except Exception as error:
            self.drop()  # a failed recording frees a workspace that the earlier ones point to
            # This raises in turn if the card no longer runs anything.
            torch.ones(1, device=self._kernels.device).add(1).item()
            logger.warning("Steps are not replayed: recording raised %s", summary(error))

    def drop(self) -> None:
        self._graphs = []

    def replay(self, embeddings: Tensor, batch: Batch) -> Tensor | None:
        """The tokens' hidden states, or None if this step is not one to replay."""
        if batch.has_peft_layers or batch.images or batch.largest_rank > _LARGEST_RANK:
            return None
        graph = next((each for each in self._graphs if _takes(each.shape, batch)), None)
        if graph is None:
            return None
        chunks = []
        adapters = []
        for chunk, adapter in zip(batch.chunks, batch.adapters, strict=True):
            pieces = _single_tokens(chunk) if _only_decodes(graph.shape) else [chunk]
            chunks += pieces
            adapters += [adapter] * len(pieces)
        graph.embeddings[: batch.size] = embeddings
        graph.packed_batch.copy_(self._lay_out(chunks, adapters, graph.shape).packed)
        return graph.replay()[: batch.size]

    def _lay_out(
        self, chunks: list[Chunk], adapters: list[DeviceAdapter], shape: StepShape
    ) -> Batch:
        """Padding fills the step, and runs with the last adapter."""
        missing = shape.tokens - sum(len(chunk.tokens) for chunk in chunks)
        if _only_decodes(shape):
            padding = [self._padding] * missing
        else:
            lengths = [min(BLOCK_SIZE, left) for left in range(missing, 0, -BLOCK_SIZE)]
            padding = [replace(self._padding, tokens=[0] * length) for length in lengths]
        chunks = chunks + padding
        adapters = adapters + adapters[-1:] * (len(chunks) - len(adapters))
        return Batch(chunks, adapters, self._tables, self._kernels.tile_sizes, shape)


def _only_decodes(shape: StepShape) -> bool:
    """In such a step every token is a chunk of its own, a draft's too."""
    return shape.decoding == shape.tokens


def _takes(shape: StepShape, batch: Batch) -> bool:
    reads_prompts = any(len(chunk.tokens) > max(chunk.outputs, 1) for chunk in batch.chunks)
    if _only_decodes(shape):
        return batch.size <= shape.tokens and not reads_prompts
    return batch.size <= shape.tokens and reads_prompts


def _single_tokens(chunk: Chunk) -> list[Chunk]:
    if len(chunk.tokens) == 1:
        return [chunk]
    first, *others = chunk.tokens
    chunks = [replace(chunk, tokens=[first])]
    for position, token in enumerate(others, chunk.start + 1):
        chunks.append(replace(chunk, tokens=[token], start=position, state=CONTINUES))
    return chunks
