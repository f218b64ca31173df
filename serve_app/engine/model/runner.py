"""Chunks in, logits out."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.peft.lowering import base_adapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.specs import AttentionSpec, PagedCache
from serve_app.engine.cache.tables import BlockTables, upload
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.decoders.llama import LlamaDecoder, is_llama_family
from serve_app.engine.decoders.transformers import TransformersDecoder
from serve_app.engine.kernels.plain.kernels import Draw, Kernels
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.engine.model.adapter_cache import AdapterCache
from serve_app.engine.model.batch import Batch, Segment, segments_of
from serve_app.engine.model.ends import Embedding
from serve_app.engine.model.graphs import DecodeGraphs
from serve_app.engine.model.modules import AdaptableModules


class Decoder(Protocol):
    attention_specs: list[AttentionSpec]

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        """Run every layer, and write the tokens' keys and values to `cache`."""

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor: ...


class Model:
    """The base's weights, ready for one set of kernels. Several runners can share it."""

    @torch.inference_mode()
    def __init__(self, base: PreTrainedModel, kernels: Kernels) -> None:
        self.kernels = kernels
        self.modules = AdaptableModules(base, kernels)
        self.embedding = Embedding(self.modules)
        decoder = LlamaDecoder if is_llama_family(base) else TransformersDecoder
        self.decoder: Decoder = decoder(self.modules)

    @property
    def kv_bytes_per_token(self) -> int:
        values = sum(2 * spec.kv_heads * spec.head_size for spec in self.decoder.attention_specs)
        return values * self.kernels.model_dtype.itemsize


@dataclass(frozen=True)
class RunnerLimits:
    blocks: int
    rows: int
    context_length: int
    adapters: int
    adapter_bytes: int


class Runner:
    """A model with a KV cache and adapters of its own. It is used by one thread."""

    @torch.inference_mode()
    def __init__(self, model: Model, limits: RunnerLimits) -> None:
        self.model = model
        kernels, specs = model.kernels, model.decoder.attention_specs
        self.cache = PagedCache(specs, limits.blocks, kernels.model_dtype, kernels.device)
        self.adapters = AdapterCache(model.modules.to_device, limits.adapters, limits.adapter_bytes)
        width = min(limits.blocks, blocks_for(limits.context_length))
        self._tables = BlockTables(limits.rows + 1, width, kernels.device)  # one row pads graphs
        self.graphs = DecodeGraphs(kernels, self._tables, self.cache.spare_block)

    @torch.inference_mode()
    def warm_up(self, most_tokens: int) -> None:
        """Record the graphs and compile the kernels, so that no request has to wait for either."""
        base, kernels = base_adapter(self.model.modules.model), self.model.kernels
        [placed], spare = self.adapters.fetch([base]), [self.cache.spare_block]
        self.graphs.record(most_tokens, (base, placed), self.model.embedding, self._hidden_states)
        chunks = [Chunk(base, [0], 0, spare, 1), Chunk(base, [0, 0], 0, spare, 1)]
        batch = Batch(chunks, [placed] * 2, self._tables, kernels.tile_tokens)
        batch.largest_rank, batch.scales_inputs = 1, True
        hidden = self._hidden_states(self.model.embedding(batch), batch)
        kernels.sample(self._logits(hidden[:1], [placed], [1]), [Draw(base.vocabulary_size, 1)])

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits of each chunk's outputs, in order. Running the same chunks again is harmless.

        The result is [outputs, largest vocabulary], with -inf past a row's own vocabulary. A
        classifier's row begins with the logits of its labels.
        """
        kernels = self.model.kernels
        adapters = self.adapters.fetch([chunk.adapter for chunk in chunks])
        order = []
        for index, (chunk, adapter) in enumerate(zip(chunks, adapters, strict=True)):
            if adapter.prefix is not None and chunk.start < len(adapter.prefix):
                self._write_prefix(chunk, adapter.prefix)
            else:
                order.append(index)
        if not order:
            return torch.empty(0, 0)
        # Single tokens come first, then prompts. Within each, an adapter's chunks lie together.
        order.sort(key=lambda i: (len(chunks[i].tokens) > 1, chunks[i].adapter.digest))
        ordered = [chunks[i] for i in order], [adapters[i] for i in order]
        batch = Batch(*ordered, self._tables, kernels.tile_tokens)

        ends = {index: span.stop for index, span in zip(order, batch.spans, strict=True)}
        wanted = [ends[i] - back for i, c in enumerate(chunks) for back in range(c.outputs, 0, -1)]
        embeddings = self.model.embedding(batch)
        hidden = self.graphs.replay(embeddings, batch)
        if hidden is None:
            hidden = self._hidden_states(embeddings, batch)
        if not wanted:
            return torch.empty(0, 0)
        hidden = hidden[upload(array("q", wanted), kernels.device)]
        return self._logits(hidden, adapters, [chunk.outputs for chunk in chunks])

    def _hidden_states(self, embeddings: Tensor, batch: Batch) -> Tensor:
        return self.model.decoder.hidden_states(embeddings, batch, self.cache)

    def _logits(self, hidden: Tensor, adapters: list[DeviceAdapter], counts: list[int]) -> Tensor:
        segments = segments_of(adapters, counts)
        logits = self.model.decoder.logits(hidden, segments).float()
        for segment in segments:
            if segment.adapter.vocabulary_size < logits.shape[1]:
                logits[segment.tokens, segment.adapter.vocabulary_size :] = -torch.inf
            if classifier := segment.adapter.classifier:
                if (lacking := len(classifier.labels) - logits.shape[1]) > 0:
                    logits = torch.nn.functional.pad(logits, (0, lacking), value=-torch.inf)
                own = classifier(hidden[segment.tokens])
                logits[segment.tokens, : own.shape[1]] = own
        return logits

    def _write_prefix(self, chunk: Chunk, prefix: Tensor) -> None:
        """Prefix tuning trains keys and values themselves, so its tokens need no forward pass."""
        positions = torch.arange(chunk.start, chunk.end, device=prefix.device)
        blocks = positions.new_tensor(chunk.blocks)[positions // BLOCK_SIZE]
        for layer, own in zip(self.cache.layers, prefix[positions].unbind(1), strict=True):
            keys, values = own.unflatten(-1, (layer.spec.kv_heads, layer.spec.head_size)).unbind(1)
            layer.write(blocks, positions % BLOCK_SIZE, keys, values)
