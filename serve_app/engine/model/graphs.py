"""Record a step for each size at start-up, then replay it without the model's Python."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.images.spans import overlapping
from serve_app.engine.kernels.contract import Kernels, Pass, Workload
from serve_app.engine.kernels.weights import MAX_PARTS, DeviceAdapter
from serve_app.engine.model.batch import CONTINUES, Batch, StepShape
from serve_app.errors import summary

logger = logging.getLogger(__name__)

_LARGEST_RANK = MAX_PARTS * 512  # only scratch memory grows with it


@dataclass(frozen=True)
class Graph:
    shape: StepShape
    workload: Workload
    embeddings: Tensor
    packed_batch: Tensor
    recorded: Pass

    def replay(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """The hidden states of a batch that `lay_out` has made for this graph."""
        self.embeddings.copy_(embeddings)
        self.packed_batch.copy_(batch.packed)
        return self.recorded()


class StepGraphs:
    """The kernels find adapters through the batch's tensors, so one graph serves any of them."""

    def __init__(self, kernels: Kernels, tables: BlockTables, padding: Chunk) -> None:
        """`padding` is one token of the base, in the cache's spare block."""
        self._kernels = kernels
        self._tables = tables
        self._padding = padding
        self._graphs: list[Graph] = []  # the smallest first
        self.least_workload = Workload.BASE
        """The probe raises it, to check the other graphs too."""

    @property
    def shapes(self) -> list[StepShape]:
        return list(dict.fromkeys(graph.shape for graph in self._graphs))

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
        shapes.sort(key=lambda shape: shape.tokens)
        try:
            # The largest comes first, so that the smaller ones fit into its scratch memory.
            for shape, workload in reversed(list(product(shapes, recorder.workloads()))):
                batch = self.lay_out([], [base], shape)
                batch.largest_rank = _LARGEST_RANK if workload >= Workload.TERMS else 0
                batch.scales_inputs = workload is Workload.SCALED_INPUTS
                embeddings = embed(batch)
                replay = recorder.record(partial(forward, embeddings, batch))
                if replay is None:
                    logger.info("Steps are not replayed, because what they do varies.")
                    self.drop()
                    return
                self._graphs.insert(0, Graph(shape, workload, embeddings, batch.packed, replay))
        except Exception as error:
            self.drop()  # a failed recording frees a workspace that the earlier ones point to
            # This raises in turn if the card no longer runs anything.
            torch.ones(1, device=self._kernels.device).add(1).item()
            logger.warning("Steps are not replayed: recording raised %s", summary(error))

    def drop(self) -> None:
        self._graphs = []

    def find(self, chunks: list[Chunk], adapters: list[DeviceAdapter]) -> Graph | None:
        """The smallest that can run this step."""
        distinct = set(adapters)
        if any(each.layers or each.largest_rank > _LARGEST_RANK for each in distinct):
            return None
        with_images = (chunk for chunk in chunks if chunk.spans)
        if any(list(overlapping(each.spans, each.start, each.end)) for each in with_images):
            return None
        workload = max(self.least_workload, *map(_workload_of, distinct))
        size = sum(len(chunk.tokens) for chunk in chunks)
        reads_prompts = any(len(chunk.tokens) > (chunk.outputs or 1) for chunk in chunks)
        for graph in self._graphs:
            is_large_enough = graph.shape.tokens >= size and graph.workload >= workload
            if is_large_enough and _only_decodes(graph.shape) != reads_prompts:
                return graph
        return None

    def lay_out(
        self, chunks: list[Chunk], adapters: list[DeviceAdapter], shape: StepShape
    ) -> Batch:
        """Padding fills the step, and runs with the last adapter."""
        if _only_decodes(shape) and any(len(chunk.tokens) > 1 for chunk in chunks):
            pairs = zip(chunks, adapters, strict=True)
            adapters = [adapter for chunk, adapter in pairs for _ in chunk.tokens]
            chunks = [single for chunk in chunks for single in _single_tokens(chunk)]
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


def _workload_of(adapter: DeviceAdapter) -> Workload:
    if adapter.scales_inputs:
        return Workload.SCALED_INPUTS
    return Workload.TERMS if adapter.terms or adapter.parts else Workload.BASE


def _single_tokens(chunk: Chunk) -> list[Chunk]:
    first, *others = chunk.tokens
    chunks = [replace(chunk, tokens=[first])]
    for position, token in enumerate(others, chunk.start + 1):
        chunks.append(replace(chunk, tokens=[token], start=position, state=CONTINUES))
    return chunks
